package ipam

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// A host may use a container as its name server or its router, and goes on naming
// that address while the container, or its whole network, is down. Taking it for
// another machine's would keep the container from ever coming back.

// An occupant is what has an address.
type occupant int

const (
	stranger           occupant = iota
	automaticContainer          // It comes back only if the address is given out unasked.
	fixedContainer
)

// occupantOf says whose an address is that the host relies on.
func (a *Allocator) occupantOf(addr netip.Addr) occupant {
	p, now := ranges.Single(addr), a.cfg.Now()
	l, recorded := a.local.leases[addr]
	_, justLeft := a.departed[addr]
	switch {
	case recorded && (l.use == state.UseAuxiliary || l.owner.Overlay):
		return stranger
	case l.fixed:
		return fixedContainer
	case recorded && !l.owner.tolerates(addr) || justLeft || a.history.has(state.WasServing, p, now):
		return automaticContainer
	case a.history.has(state.WasFixed, p, now):
		return fixedContainer
	}
	return stranger
}

// tolerates reports whether the host relied on addr before the network was made.
func (e *entry) tolerates(addr netip.Addr) bool {
	return slices.Contains(e.Tolerated, ranges.Single(addr))
}

// residents returns the host's name servers and next hops that are containers.
func (a *Allocator) residents(snap *host.Snapshot) []netip.Addr {
	found := []netip.Addr{}
	for _, o := range snap.Obstacles {
		if (o.Kind == host.KindResolver || o.Kind.IsHop()) && a.occupantOf(o.Prefix.Addr()) != stranger {
			found = append(found, o.Prefix.Addr())
		}
	}
	return found
}

// noteResidents notes those of them that no record would outlive.
func (a *Allocator) noteResidents(change *state.Change, residents []netip.Addr) {
	a.noteServing(change, slices.DeleteFunc(slices.Clone(residents), func(addr netip.Addr) bool { return a.occupantOf(addr) != automaticContainer }))
}

func (a *Allocator) noteServing(change *state.Change, addrs []netip.Addr) {
	var serving []netip.Prefix
	for _, addr := range addrs {
		serving = append(serving, ranges.Single(addr))
	}
	a.history.add(change, state.WasServing, a.cfg.Now(), serving...)
}

// NoteServing notes name servers of the host that are containers on other drivers' networks.
func (a *Allocator) NoteServing(addrs []netip.Addr) error {
	var change state.Change
	a.noteServing(&change, addrs)
	return a.commit(change)
}

// departures holds the automatic addresses that have been released, until a later
// sample has shown whether the host relies on them.
type departures map[netip.Addr]time.Time

func (ds departures) sampled(taken time.Time) {
	maps.DeleteFunc(ds, func(_ netip.Addr, left time.Time) bool { return left.Before(taken) })
}
