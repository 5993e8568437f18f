package routes

import (
	"cmp"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// A Tracker says which bridges and connections are Docker's own. One snapshot
// cannot always tell, so it also goes by earlier samples and by events. It is
// safe for concurrent use.
type Tracker struct {
	mu    sync.Mutex // guards all below
	links map[int]trackedLink
	// networks gives the last time that each container subnet existed. Samples renew
	// only the networks of other drivers, for safe-ipam's own are in each query until their release.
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

// classify makes a snapshot of what b has taken. Only a sample changes the tracker.
func (t *Tracker) classify(b *builder) *host.Snapshot {
	query := b.kept.query
	sockets := newPass(b.started, query.Granted, len(b.sockets))
	bridges := t.dockerBridges(b, sockets.granted, query.Bridges)
	snap := b.finish(bridges, func(snap *host.Snapshot) []netip.Addr { return t.livePeers(b.sockets, snap, sockets) })
	copies := t.markCopies(b, snap, sockets.granted)
	snap.Captures = b.captures(snap)
	if !query.Sample {
		return snap
	}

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
		sockets.subnets = t.sockets.subnets
		sockets.lingering = t.sockets.lingering
	}
	t.sockets = sockets
	t.copies = copies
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
// It reports whether the event is worth a new sample, which the events of a starting
// or stopping container are not.
func (t *Tracker) notice(m syscall.NetlinkMessage) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch kind := m.Header.Type; {
	// Messages of the bridge family are about a port, not about the link.
	case (kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK) && len(m.Data) >= unix.SizeofIfInfomsg && m.Data[0] == unix.AF_UNSPEC:
		return t.noticeLink(parseLink(m.Data), kind == unix.RTM_DELLINK)
	case (kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR) && len(m.Data) >= unix.SizeofIfAddrmsg:
		return t.noticeAddress(parseAddress(m.Data))
	}
	return false
}

func (t *Tracker) noticeLink(l host.Link, removed bool) bool {
	// A container's end of a veth pair is renamed as it leaves the host.
	old := t.links[l.Index]
	routine := isContainerPort(l.Name) || isContainerPort(old.Name) || trackedLink{l, old.served}.isDocker()
	if removed {
		delete(t.links, l.Index)
		return !routine
	}
	wasDocker := t.links[l.Master].isDocker()
	t.noteLink(l, false)
	return !routine || t.links[l.Master].isDocker() != wasDocker
}

func (t *Tracker) noticeAddress(a linkAddress) bool {
	if t.links[a.Link].isDocker() && !host.LinkLocal6(a.Addr) {
		t.networks[a.Subnet] = time.Now()
	}
	return !host.LinkLocal6(a.Addr)
}

func (t *Tracker) noteLink(l host.Link, served bool) {
	t.links[l.Index] = trackedLink{l, served || t.links[l.Index].served}
	if l.Master != 0 && isContainerPort(l.Name) {
		t.links[l.Master] = trackedLink{t.links[l.Master].Link, true}
	}
}

func (l trackedLink) isDocker() bool {
	return l.Bridge && (l.served || HasDockerName(l.Name))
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
		named, given := HasDockerName(l.Name), hasGrant[l.Name]
		hasServed := containerPort[l.Index] || t.links[l.Index].served || hasFormer[l.Name]
		isWayOut := func(way host.Obstacle) bool { return way.Link == l.Name && way.Table == host.TableMain }
		weak := hasServed && !slices.ContainsFunc(b.defaults, isWayOut)
		isCertain := named && given
		isLikely := !otherPort[l.Index] && (named || given || weak)
		bridges[l.Name] = l.Bridge && (isCertain || isLikely)
	}
	for _, name := range recorded {
		bridges[name] = true
	}
	return bridges
}

// JoinsLAN reports whether a bridge is the host's own way to a network, with a default route and a port
// that is no container's.
func JoinsLAN(snap *host.Snapshot, bridge string) bool {
	i := slices.IndexFunc(snap.Links, func(l host.Link) bool { return l.Name == bridge })
	return i >= 0 && hasHostPort(snap, snap.Links[i]) && hasGateway(snap, snap.Links[i])
}

// ServesOnlyContainers reports whether a link is a bridge with no default route, and with no port but containers'.
func ServesOnlyContainers(snap *host.Snapshot, l host.Link) bool {
	return l.Bridge && !hasHostPort(snap, l) && !hasGateway(snap, l)
}

// ContainerPorts counts the containers on each bridge, by its name.
func ContainerPorts(snap *host.Snapshot) map[string]int {
	byIndex, byName := map[int]int{}, map[string]int{}
	for _, l := range snap.Links {
		if isContainerPort(l.Name) {
			byIndex[l.Master]++
		}
	}
	for _, l := range snap.Links {
		byName[l.Name] = byIndex[l.Index]
	}
	return byName
}

func hasHostPort(snap *host.Snapshot, bridge host.Link) bool {
	return slices.ContainsFunc(snap.Links, func(port host.Link) bool { return port.Master == bridge.Index && !isContainerPort(port.Name) })
}

func hasGateway(snap *host.Snapshot, l host.Link) bool {
	return slices.ContainsFunc(snap.Obstacles, func(o host.Obstacle) bool { return o.Kind == host.KindGateway && o.Link == l.Name })
}

var (
	isContainerPort  = regexp.MustCompile(`^veth[0-9a-f]{7}$`).MatchString
	dockerBridgeName = regexp.MustCompile(`^(docker0|` + host.SwarmBridge + `|br-[0-9a-f]{12})$`)
)

// HasDockerName reports whether a bridge has a name that only Docker gives.
func HasDockerName(bridge string) bool {
	return dockerBridgeName.MatchString(bridge)
}

// Sockets, and flows for up to five days, outlive the container network that
// they belong to, and then look like peers behind the gateway. So a connection
// is judged once, when a sample first sees it: it is a container's if its far
// end is in a network that existed at any time since the sample before. Ignoring
// the whole subnet instead would hide the real machines that turn up there later.

// A pass is what one look at all sockets, or at all flows, found. Its maps do not
// change once the tracker has it.
type pass struct {
	started time.Time
	granted *subnetIndex
	// subnets gives each connection's container subnet, invalid if it has none.
	subnets map[uint64]netip.Prefix
	// lingering holds the former subnets, less the granted ones.
	lingering map[netip.Prefix]bool
}

func newPass(started time.Time, granted []netip.Prefix, connections int) pass {
	return pass{started, indexOf(granted), make(map[uint64]netip.Prefix, connections), map[netip.Prefix]bool{}}
}

func (p pass) note(connection uint64, subnet netip.Prefix) {
	p.subnets[connection] = subnet
	if subnet.IsValid() && !p.granted.has[subnet] {
		p.lingering[subnet] = true
	}
}

// A subnetIndex finds the subnet around an address.
type subnetIndex struct {
	has     map[netip.Prefix]bool
	lengths []int
}

func indexOf(subnets []netip.Prefix) *subnetIndex {
	index := &subnetIndex{has: make(map[netip.Prefix]bool, len(subnets))}
	for _, p := range subnets {
		index.has[p] = true
		if !slices.Contains(index.lengths, p.Bits()) {
			index.lengths = append(index.lengths, p.Bits())
		}
	}
	return index
}

// around returns the invalid prefix if there is none.
func (index *subnetIndex) around(addr netip.Addr) netip.Prefix {
	for _, bits := range index.lengths {
		if p, _ := addr.Prefix(bits); index.has[p] {
			return p
		}
	}
	return netip.Prefix{}
}

// networksSince returns the tracked networks that existed at any time since then.
func (t *Tracker) networksSince(then time.Time) (subnets []netip.Prefix) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for p, seen := range t.networks {
		if !seen.Before(then) {
			subnets = append(subnets, p)
		}
	}
	return subnets
}

// livePeers returns the remote ends of the sockets that lead off the host, and
// notes each socket in now.
func (t *Tracker) livePeers(sockets []Socket, snap *host.Snapshot, now pass) []netip.Addr {
	t.mu.Lock()
	before := t.sockets
	t.mu.Unlock()
	own := snap.Own()
	others := indexOf(append(t.networksSince(before.started), snap.Networks()...))
	peers := make([]netip.Addr, 0, len(sockets))
	for _, s := range sockets {
		if !own[s.Local] || own[s.Remote] || s.Remote.IsLoopback() || host.LinkLocal6(s.Remote) {
			continue
		}
		subnet, judged := before.subnets[s.Cookie]
		if !judged {
			subnet = cmp.Or(now.granted.around(s.Remote), others.around(s.Remote))
		}
		now.note(s.Cookie, subnet)
		if !subnet.IsValid() {
			peers = append(peers, s.Remote)
		}
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	return slices.Compact(peers)
}

// SampleFlows returns the ranges in the query's areas that hold the outside end of a
// tracked flow. It calls read once, to stream the flows. Snap is the last
// sample, and need not be fresh.
func (t *Tracker) SampleFlows(snap *host.Snapshot, query host.Query, read func(func(Flow)) error) ([]netip.Prefix, error) {
	const maxFound = 4096 // near the pools, and as many again
	now := newPass(time.Now(), query.Granted, 0)
	areas := cidr.SetOf(query.Areas...)
	t.mu.Lock()
	before, sampled := t.flows, t.sockets.started
	t.mu.Unlock()
	// All of them count, since snap may lack some that are older than the last pass.
	others := indexOf(append(t.networksSince(time.Time{}), snap.Networks()...))

	own, networks := snap.Own(), cidr.SetOf(snap.Networks()...)
	found := map[netip.Prefix]netip.Addr{}
	pools := cidr.Neighbourhoods(snap.Pools)
	spent := map[bool]int{}
	err := read(func(f Flow) {
		end, ok := f.outsideEnd(own, networks)
		if !ok || !areas.Contains(end) {
			return
		}
		if subnet := cmp.Or(now.granted.around(end), others.around(end), before.subnets[uint64(f.ID)]); subnet.IsValid() {
			now.note(uint64(f.ID), subnet)
		} else if near := pools.Contains(end); spent[near] < maxFound && !found[host.PeerRange(end)].IsValid() {
			found[host.PeerRange(end)] = end
			spent[near]++
		}
	})
	meanwhile := indexOf(t.networksSince(now.started))
	maps.DeleteFunc(found, func(_ netip.Prefix, end netip.Addr) bool { return meanwhile.around(end).IsValid() })

	t.mu.Lock()
	defer t.mu.Unlock()
	// What was gone by that sample, both kinds of pass have now looked past.
	maps.DeleteFunc(t.networks, func(_ netip.Prefix, seen time.Time) bool { return seen.Before(sampled) })
	if err != nil {
		return nil, err
	}
	t.flows = now
	return slices.Collect(maps.Keys(found)), nil
}

// outsideEnd returns the end of the flow that is not this host or behind its
// NAT, if the flow proves that it exists.
//
// A responder proves that by replying. An initiator can be spoofed, and the
// host's own answer marks the flow as replied, so it needs a TCP handshake.
func (f Flow) outsideEnd(own map[netip.Addr]bool, networks *cidr.Set) (netip.Addr, bool) {
	fromHere, toHere := own[f.ReplyDst], own[f.Dst]
	switch {
	case toHere:
		return f.Src, f.Handshaken && !fromHere
	case fromHere || networks.Contains(f.Src):
		return f.ReplySrc, f.Replied && !own[f.ReplySrc]
	default:
		return f.Src, f.Handshaken && networks.Contains(f.ReplySrc)
	}
}

// Left reports whether the flow was answered from beyond one of the host's
// uplinks: it went out under one of their addresses, to where it was sent.
func (f Flow) Left(uplinkAddrs map[netip.Addr]bool) bool {
	return f.Replied && f.Dst == f.ReplySrc && uplinkAddrs[f.ReplyDst]
}

// Some VPN clients copy the route of every local interface onto their tunnel. Such
// a copy leads to no machine, and may stay for a while after its network has gone.
// It looks just like a real route that collides exactly, so it takes evidence:
// the same exit repeats every container network, or it has taken over a block of the
// pools, which no real network matches by chance.

type exit struct {
	link  string
	table uint32
}

type copyKey struct {
	exit
	prefix netip.Prefix
}

// markCopies marks the copies among the obstacles, and returns them.
func (t *Tracker) markCopies(b *builder, snap *host.Snapshot, granted *subnetIndex) map[copyKey]bool {
	candidate := func(o host.Obstacle) bool { return o.Kind == host.KindRoute && o.Link != "" && !o.Container }
	if !slices.ContainsFunc(snap.Obstacles, candidate) {
		return nil
	}
	t.mu.Lock()
	before, sampled := t.copies, t.sockets.started
	t.mu.Unlock()
	bridges := bridgesBySubnet(snap)
	gone := indexOf(t.networksSince(sampled))

	repeats := map[exit][]*host.Obstacle{}
	for i, o := range snap.Obstacles {
		known := bridges[o.Prefix] != nil || granted.has[o.Prefix] || gone.has[o.Prefix]
		if at := (exit{o.Link, o.Table}); candidate(o) && !b.kept.tolerated[o.Prefix] && (known || before[copyKey{at, o.Prefix}]) {
			repeats[at] = append(repeats[at], &snap.Obstacles[i])
		}
	}
	copies := map[copyKey]bool{}
	for at, routes := range repeats {
		proven := repeatsAll(routes, bridges) || slices.ContainsFunc(routes, func(o *host.Obstacle) bool {
			wins := o.Ahead != 0 || o.Table == host.TableMain && !o.Outranked
			return wins && cidr.IsBlock(snap.Pools, o.Prefix) && (bridges[o.Prefix] != nil || granted.has[o.Prefix])
		})
		for _, o := range routes {
			if key := (copyKey{at, o.Prefix}); proven || before[key] {
				o.Copy = true
				o.Original = bridges[o.Prefix]
				copies[key] = true
			}
		}
	}
	return copies
}

// repeatsAll reports whether there are routes for several subnets, and for every
// bridge's IPv4 one.
func repeatsAll(routes []*host.Obstacle, bridges map[netip.Prefix]*host.Link) bool {
	repeated := map[netip.Prefix]bool{}
	for _, o := range routes {
		repeated[o.Prefix] = true
	}
	for subnet := range bridges {
		if subnet.Addr().Is4() && !repeated[subnet] {
			return false
		}
	}
	return len(bridges) > 0 && len(repeated) > 1
}

// bridgesBySubnet returns the container bridges.
func bridgesBySubnet(s *host.Snapshot) map[netip.Prefix]*host.Link {
	named := map[string]*host.Link{}
	bridges := map[netip.Prefix]*host.Link{}
	for i, l := range s.Links {
		named[l.Name] = &s.Links[i]
	}
	for _, a := range s.Addresses {
		if a.Container && !host.LinkLocal6(a.Addr) && named[a.Link] != nil {
			bridges[a.Subnet] = named[a.Link]
		}
	}
	return bridges
}
