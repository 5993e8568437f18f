package host

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"
)

// A Tracker says which bridges and connections are Docker's own. One reading
// cannot always tell, so it also goes by earlier samples and by events. It is
// safe for concurrent use.
type Tracker struct {
	mu    sync.Mutex // guards all below
	links map[int]trackedLink
	// networks gives the last time that each container subnet existed. Samples renew
	// only those of other drivers, for safe-ipam's own are Known until their release.
	networks       map[netip.Prefix]time.Time
	sockets, flows pass
	copies         map[copyKey]bool // as of the last sample; the map itself never changes
}

type trackedLink struct {
	Link
	served bool // it has had a container's port, or has been found to be Docker's
}

// Known holds what records say is Docker's. The names of bridges decide the rest.
type Known struct {
	// Subnets are those that safe-ipam has granted, which may have no bridge.
	Subnets []netip.Prefix
	// Bridges come from the engine.
	Bridges []string
}

// NewTracker returns a tracker that has seen nothing.
func NewTracker() *Tracker {
	return &Tracker{links: map[int]trackedLink{}, networks: map[netip.Prefix]time.Time{}}
}

// Classify makes a snapshot of a reading, and leaves the tracker as it is.
func (t *Tracker) Classify(r *Reading, known Known) *Snapshot {
	snap, _ := t.classify(r, known)
	return snap
}

// A lesson is what a reading could teach the tracker.
type lesson struct {
	bridges map[string]bool
	sockets pass
	copies  map[copyKey]bool
}

func (t *Tracker) classify(r *Reading, known Known) (*Snapshot, lesson) {
	l := lesson{sockets: newPass(r.started, known, len(r.sockets))}
	l.bridges = t.dockerBridges(r, l.sockets.granted, known.Bridges)
	snap := r.finish(l.bridges, func(snap *Snapshot) []netip.Addr { return t.livePeers(r.sockets, snap, l.sockets) })
	l.copies = t.markCopies(r, snap, l.sockets.granted)
	snap.Captures = r.captures(snap)
	return snap, l
}

// Learn is Classify for a sample: the tracker keeps what it shows. Samples must
// not overlap in time.
func (t *Tracker) Learn(r *Reading, known Known) *Snapshot {
	snap, taught := t.classify(r, known)
	sockets := taught.sockets
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.links) > 2*len(r.links)+1024 { // Their removals were lost with a broken subscription.
		maps.DeleteFunc(t.links, func(index int, _ trackedLink) bool { return r.links[index] == Link{} })
	}
	for _, l := range r.links {
		t.noteLink(l, taught.bridges[l.Name])
	}
	for _, p := range snap.Networks() {
		if !sockets.granted.has[p] && t.networks[p].Before(r.started) {
			t.networks[p] = r.started
		}
	}
	if r.sockets == nil { // They could not be read, so the old verdicts stand.
		sockets.subnets, sockets.lingering = t.sockets.subnets, t.sockets.lingering
	}
	t.sockets, t.copies = sockets, taught.copies
	return snap
}

// Existed notes container subnets that no sample can vouch for any more: one
// that is being released, or what Former returned before a restart.
func (t *Tracker) Existed(subnets ...netip.Prefix) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range subnets {
		t.networks[p] = time.Now()
	}
}

// Former returns the container subnets whose connections or copied routes may be left
// over at the next start, and which the grants may not show by then.
func (t *Tracker) Former() []netip.Prefix {
	t.mu.Lock()
	defer t.mu.Unlock()
	subnets := slices.Collect(maps.Keys(t.networks))
	subnets = slices.AppendSeq(slices.AppendSeq(subnets, maps.Keys(t.sockets.lingering)), maps.Keys(t.flows.lingering))
	for key := range t.copies {
		subnets = append(subnets, key.prefix)
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// Notice takes an event, because a network can come and go between two samples.
// It reports whether the event is worth a new sample, which those of a starting
// or stopping container are not.
func (t *Tracker) Notice(e Event) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case e.Link != nil:
		// A container's end of a veth pair is renamed as it leaves the host.
		l, old := *e.Link, t.links[e.Link.Index]
		routine := isContainerPort(l.Name) || isContainerPort(old.Name) || trackedLink{l, old.served}.isDocker()
		if e.Removed {
			delete(t.links, l.Index)
			return !routine
		}
		wasDocker := t.links[l.Master].isDocker()
		t.noteLink(l, false)
		return !routine || t.links[l.Master].isDocker() != wasDocker
	case e.Address != nil:
		if linkLocal6(e.Address.Addr) {
			return false
		}
		if t.links[e.Address.Link].isDocker() {
			t.networks[e.Address.Subnet] = time.Now()
		}
	}
	return true
}

func (t *Tracker) noteLink(l Link, served bool) {
	t.links[l.Index] = trackedLink{l, served || t.links[l.Index].served}
	if l.Master != 0 && isContainerPort(l.Name) {
		t.links[l.Master] = trackedLink{t.links[l.Master].Link, true}
	}
}

func (l trackedLink) isDocker() bool {
	return l.Bridge && (l.served || hasDockerName(l.Name))
}

// dockerBridges names the bridges that are Docker's, and not a br0, vmbr0 or
// br-lan that joins the host to a real network.
func (t *Tracker) dockerBridges(r *Reading, granted *subnetIndex, recorded []string) map[string]bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	containerPort, otherPort := map[int]bool{}, map[int]bool{}
	for _, l := range r.links {
		if isContainerPort(l.Name) {
			containerPort[l.Master] = true
		} else {
			otherPort[l.Master] = true
		}
	}
	hasGrant, hasFormer := map[string]bool{}, map[string]bool{}
	for _, o := range r.kept.obstacles {
		if granted.has[o.Prefix] {
			hasGrant[o.Link] = true
		} else if !t.networks[o.Prefix].IsZero() {
			hasFormer[o.Link] = true
		}
	}

	// A link that came or went during the reading is far more likely Docker's than
	// a VPN's.
	bridges := maps.Clone(r.unlisted)
	for _, l := range r.links {
		// The host may route through a container, so a default route outweighs only the
		// weak signs. A port that is no container's outweighs all but both strong ones.
		named, given := hasDockerName(l.Name), hasGrant[l.Name]
		weak := (containerPort[l.Index] || t.links[l.Index].served || hasFormer[l.Name]) &&
			!slices.ContainsFunc(r.defaults, func(way Obstacle) bool { return way.Link == l.Name && way.Table == TableMain })
		bridges[l.Name] = l.Bridge && (named && given || !otherPort[l.Index] && (named || given || weak))
	}
	for _, name := range recorded {
		bridges[name] = true
	}
	return bridges
}

func isContainerPort(name string) bool {
	return hasHexSuffix(name, "veth", 7)
}

func hasDockerName(name string) bool {
	return name == "docker0" || name == SwarmBridge || hasHexSuffix(name, "br-", 12)
}

func hasHexSuffix(name, prefix string, digits int) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	return ok && len(rest) == digits && strings.Trim(rest, "0123456789abcdef") == ""
}
