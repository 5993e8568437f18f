package routes

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"safe-ipam/routes/host"
)

// A Tracker says which bridges and connections are Docker's own. One snapshot
// cannot always tell, so it also goes by earlier samples and by events. It is
// safe for concurrent use.
type Tracker struct {
	mu    sync.Mutex // guards all below
	links map[int]trackedLink
	// networks gives the last time that each container subnet existed. Samples renew
	// only those of other drivers, for safe-ipam's own are in each query until their release.
	networks       map[netip.Prefix]time.Time
	sockets, flows pass
	copies         map[copyKey]bool // as of the last sample; the map itself never changes
}

type trackedLink struct {
	host.Link
	served bool // it has had a container's port, or has been found to be Docker's
}

// NewTracker returns a tracker that has seen nothing.
func NewTracker() *Tracker {
	return &Tracker{links: map[int]trackedLink{}, networks: map[netip.Prefix]time.Time{}}
}

// classify makes a snapshot of what b has taken, and leaves the tracker as it is.
func (t *Tracker) classify(b *builder) (_ *host.Snapshot, bridges map[string]bool, sockets pass, copies map[copyKey]bool) {
	query := b.kept.query
	sockets = newPass(b.started, query.Granted, len(b.sockets))
	bridges = t.dockerBridges(b, sockets.granted, query.Bridges)
	snap := b.finish(bridges, func(snap *host.Snapshot) []netip.Addr { return t.livePeers(b.sockets, snap, sockets) })
	copies = t.markCopies(b, snap, sockets.granted)
	snap.Captures = b.captures(snap)
	return snap, bridges, sockets, copies
}

// learn is classify for a sample: the tracker keeps what it shows.
func (t *Tracker) learn(b *builder) *host.Snapshot {
	snap, bridges, sockets, copies := t.classify(b)
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.links) > 2*len(b.links)+1024 { // Their removals were lost with a broken subscription.
		maps.DeleteFunc(t.links, func(index int, _ trackedLink) bool { return b.links[index] == host.Link{} })
	}
	for _, l := range b.links {
		t.noteLink(l, bridges[l.Name])
	}
	for _, p := range snap.Networks() {
		if !sockets.granted.has[p] && t.networks[p].Before(b.started) {
			t.networks[p] = b.started
		}
	}
	if b.sockets == nil { // They could not be read, so the old verdicts stand.
		sockets.subnets, sockets.lingering = t.sockets.subnets, t.sockets.lingering
	}
	t.sockets, t.copies = sockets, copies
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

// notice takes an event, because a network can come and go between two samples.
// It reports whether the event is worth a new sample, which those of a starting
// or stopping container are not.
func (t *Tracker) notice(e event) bool {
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
		if host.LinkLocal6(e.Address.Addr) {
			return false
		}
		if t.links[e.Address.Link].isDocker() {
			t.networks[e.Address.Subnet] = time.Now()
		}
	}
	return true
}

func (t *Tracker) noteLink(l host.Link, served bool) {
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
func (t *Tracker) dockerBridges(b *builder, granted *subnetIndex, recorded []string) map[string]bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	containerPort, otherPort := map[int]bool{}, map[int]bool{}
	for _, l := range b.links {
		if isContainerPort(l.Name) {
			containerPort[l.Master] = true
		} else {
			otherPort[l.Master] = true
		}
	}
	hasGrant, hasFormer := map[string]bool{}, map[string]bool{}
	for _, o := range b.kept.obstacles {
		if granted.has[o.Prefix] {
			hasGrant[o.Link] = true
		} else if !t.networks[o.Prefix].IsZero() {
			hasFormer[o.Link] = true
		}
	}

	// A link that came or went meanwhile is far more likely Docker's than
	// a VPN's.
	bridges := maps.Clone(b.unlisted)
	for _, l := range b.links {
		// The host may route through a container, so a default route outweighs only the
		// weak signs. A port that is no container's outweighs all but both strong ones.
		named, given := hasDockerName(l.Name), hasGrant[l.Name]
		weak := (containerPort[l.Index] || t.links[l.Index].served || hasFormer[l.Name]) &&
			!slices.ContainsFunc(b.defaults, func(way host.Obstacle) bool { return way.Link == l.Name && way.Table == host.TableMain })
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
	return name == "docker0" || name == host.SwarmBridge || hasHexSuffix(name, "br-", 12)
}

func hasHexSuffix(name, prefix string, digits int) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	return ok && len(rest) == digits && strings.Trim(rest, "0123456789abcdef") == ""
}
