package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

const (
	day      = 24 * time.Hour
	hintLife = 30 * day
	maxHints = 2048
)

// hints holds the ranges that the host was seen to use.
type hints map[netip.Prefix]state.Hint

// current returns the hints that count now.
func (hs hints) current(now time.Time, policy Policy) []state.Hint {
	all := slices.AppendSeq(make([]state.Hint, 0, len(hs)), maps.Values(hs))
	return slices.DeleteFunc(all, func(h state.Hint) bool { return outdated(h, now, policy) })
}

func lowestFirst(h, k state.Hint) int { return h.Prefix.Compare(k.Prefix) }

func outdated(hint state.Hint, now time.Time, policy Policy) bool {
	return now.Sub(hint.Seen) > hintLife || hint.Kind.Ignorable() && policy.IgnoreRoutes.Has(hint.Prefix)
}

// SampleQuery says what a snapshot must hold for Observe, Networks and Status.
func (a *Allocator) SampleQuery(policy Policy) Query {
	query := a.Query(policy)
	query.Subnets = slices.Concat(query.Granted, a.overlaySubnets())
	query.Areas = localSpace(query.Policy)
	for id, e := range a.local.grants {
		if e.LAN {
			query.Areas = append(query.Areas, id.Subnet) // for all of its next hops
		}
	}
	return query
}

// Observe remembers what a sample of the host shows, and writes only if the sample is news.
func (a *Allocator) Observe(snap *Snapshot) {
	var onLink []netip.Prefix
	// A bridge with a name of its own shows itself to be Docker's only when its
	// first container starts, and may be remembered by then.
	bridges := map[string]bool{}
	for _, own := range snap.Addresses {
		onLink = append(onLink, own.Subnet)
		bridges[own.Link] = own.Container
	}
	links := cidr.SetOf(onLink...)

	var seen []state.Hint
	servers, copies := a.servers(snap), map[netip.Prefix]bool{}
	for _, o := range snap.Obstacles {
		if o.Copy {
			copies[o.Prefix] = true
		}
		if !a.local.isHint(o, servers) || o.Kind != host.KindInterface && links.Covers(o.Prefix) {
			continue
		}
		if o.Kind == host.KindPeer {
			o.Prefix = host.PeerRange(o.Prefix.Addr())
			o.Kind = host.KindFlow
		}
		seen = append(seen, state.Hint{Prefix: o.Prefix, Kind: o.Kind, Link: o.Link})
	}
	change := a.hints.remember(seen, a.clock(), snap.Policy, func(h state.Hint) bool {
		return bridges[h.Link] || copies[h.Prefix] || h.Prefix.IsSingleIP() && slices.Contains(servers, h.Prefix.Addr())
	})
	a.NoteServing(slices.DeleteFunc(servers, func(addr netip.Addr) bool { return a.occupantOf(addr) != automaticContainer }))

	for _, e := range a.local.grants {
		record, lan, changed := a.withNeighbours(e.Grant, snap)
		e.lan = lan
		if changed {
			change.Put.Grants = append(change.Put.Grants, record)
		}
	}
	a.commit(change)
	maps.DeleteFunc(a.departed, func(_ netip.Addr, left time.Time) bool { return left.Before(snap.Taken) })
}

// ObserveFlows is Observe for the outside ends of the flows of the host in snap.
func (a *Allocator) ObserveFlows(outsiders []netip.Prefix, snap *Snapshot) {
	var seen []state.Hint
	for _, p := range outsiders {
		seen = append(seen, state.Hint{Prefix: p, Kind: host.KindFlow})
	}
	a.commit(a.hints.remember(seen, a.clock(), snap.Policy, func(state.Hint) bool { return false }))
}

// isHint reports whether o says anything about the world outside this host. The
// tracker cannot know of a subnet that was granted while the snapshot was taken.
func (l *ledger) isHint(o host.Obstacle, servers []netip.Addr) bool {
	if o.Container || o.Copy || o.Prefix.IsSingleIP() && slices.Contains(servers, o.Prefix.Addr()) {
		return false
	}
	return !slices.ContainsFunc(l.overlapping(o.Prefix), func(e *entry) bool {
		return e.Bridged() && cidr.Covers(e.ID.Subnet, o.Prefix) && (o.Link == "" || o.Prefix == e.ID.Subnet)
	})
}

// remember returns the change that adds what was seen, and drops what is outdated
// or has turned out to be Docker's own.
func (hs hints) remember(seen []state.Hint, now time.Time, policy Policy, dockers func(state.Hint) bool) (change state.Change) {
	areas := cidr.SetOf(localSpace(policy)...)
	next := maps.Clone(hs)
	maps.DeleteFunc(next, func(_ netip.Prefix, hint state.Hint) bool { return outdated(hint, now, policy) || dockers(hint) })
	for _, hint := range seen {
		if old, known := next[hint.Prefix]; areas.Overlaps(hint.Prefix) && (!known || now.Sub(old.Seen).Abs() >= day) {
			hint.Seen = now
			next[hint.Prefix] = hint
		}
	}
	if len(next) > maxHints {
		for _, hint := range slices.SortedFunc(maps.Values(next), hs.byWorth(now, policy))[maxHints:] {
			delete(next, hint.Prefix)
		}
	}

	for p, hint := range hs {
		if _, kept := next[p]; !kept {
			change.Delete.Hints = append(change.Delete.Hints, hint)
		}
	}
	for p, hint := range next {
		if hs[p] != hint {
			change.Put.Hints = append(change.Put.Hints, hint)
		}
	}
	return change
}

// byWorth puts first the hints that a full memory keeps: the hints that bear on the
// choice of a block, and the host's own subnets; then the widest, so that a thousand
// host routes cannot push out one VPN; then what is configured before what is only
// traffic; then the most recent by whole days; then the hints already stored, so that a
// steady host causes no writes.
func (hs hints) byWorth(now time.Time, policy Policy) func(h, k state.Hint) int {
	pools := cidr.Neighbourhoods(policy.Pools)
	matters := func(h state.Hint) bool { return h.Kind == host.KindInterface || pools.Overlaps(h.Prefix) }
	length := func(p netip.Prefix) int {
		if p.Addr().Is6() {
			return p.Bits() - 40 // A /64 is worth a /24.
		}
		return p.Bits()
	}
	return func(h, k state.Hint) int {
		_, hStored := hs[h.Prefix]
		_, kStored := hs[k.Prefix]
		return cmp.Or(
			compareBools(matters(k), matters(h)),
			cmp.Compare(length(h.Prefix), length(k.Prefix)),
			compareBools(h.Kind == host.KindFlow, k.Kind == host.KindFlow),
			cmp.Compare(now.Sub(h.Seen)/day, now.Sub(k.Seen)/day),
			compareBools(k.Kind == host.KindInterface, h.Kind == host.KindInterface),
			compareBools(kStored, hStored),
			h.Prefix.Compare(k.Prefix),
		)
	}
}

// Networks describes the grants for Judge: overlays, the grants on a LAN, and the grants on the given
// subnets. Of their addresses it lists the ones that snap has as obstacles.
func (a *Allocator) Networks(subnets []netip.Prefix, snap *Snapshot) (networks []Network) {
	fixed := a.servers(snap)
	wanted := cidr.SetOf(subnets...)
	for _, e := range a.local.sorted() {
		if subnet := e.ID.Subnet; e.LAN {
			networks = append(networks, Network{Subnet: subnet, Driver: "macvlan"})
		} else if e.Bridged() && wanted.Covers(subnet) {
			networks = append(networks, Network{Subnet: subnet, Current: []netip.Prefix{subnet}, Fixed: fixed, Tolerated: e.Tolerated})
		}
	}
	for _, subnet := range a.overlaySubnets() {
		networks = append(networks, Network{Subnet: subnet, Driver: OverlayDriver})
	}
	return networks
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// A host may use a container as its name server or its router, and goes on naming
// that address while the container, or its whole network, is down. Taking it for
// another machine's would keep the container from ever coming back.

// An occupant is what has an address.
type occupant int

const (
	otherMachine       occupant = iota
	automaticContainer          // It comes back only if the address is given out unasked.
	fixedContainer
)

// occupantOf says whose an address is that the host relies on.
func (a *Allocator) occupantOf(addr netip.Addr) occupant {
	p, now := cidr.Single(addr), a.clock()
	l, recorded := a.local.leases[addr]
	_, justLeft := a.departed[addr]
	switch {
	case recorded && (l.use == state.UseAuxiliary || l.owner.Overlay):
		return otherMachine
	case l.fixed:
		return fixedContainer
	case recorded && !l.owner.tolerates(addr) || justLeft || a.history.has(state.WasServing, p, now):
		return automaticContainer
	case a.history.has(state.WasFixed, p, now):
		return fixedContainer
	}
	return otherMachine
}

// tolerates reports whether the host relied on addr before the network was made.
func (e *entry) tolerates(addr netip.Addr) bool {
	return slices.Contains(e.Tolerated, cidr.Single(addr))
}

// servers returns the host's name servers and next hops that are containers.
func (a *Allocator) servers(snap *Snapshot) []netip.Addr {
	found := []netip.Addr{}
	for _, o := range snap.Obstacles {
		if (o.Kind == host.KindResolver || o.Kind.IsHop()) && a.occupantOf(o.Prefix.Addr()) != otherMachine {
			found = append(found, o.Prefix.Addr())
		}
	}
	return found
}

// NoteServing notes that the host relies on these containers, which no record of theirs would outlive.
func (a *Allocator) NoteServing(addrs []netip.Addr) {
	var change state.Change
	var serving []netip.Prefix
	for _, addr := range addrs {
		serving = append(serving, cidr.Single(addr))
	}
	a.history.add(&change, state.WasServing, a.clock(), serving...)
	a.commit(change)
}
