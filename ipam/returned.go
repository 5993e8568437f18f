package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// The engine rejects a bridge network that overlaps another, even one that has no
// address on the host, and so shows in no snapshot. All that the plugin learns is
// that its block comes straight back.

// Unused reports whether id is that of a block that the plugin chose, and that no
// container has used. Only then does ReleasePool need the host's addresses.
func (a *Allocator) Unused(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && e.unused && !e.contested
}

// noteReturned notes a block that never got a bridge. The engine releases a subnet
// before it removes the bridge, so that of a network that did exist is in addrs.
func (a *Allocator) noteReturned(change *state.Change, e *entry, addrs []host.LinkAddress) {
	block := e.ID.Subnet
	if slices.ContainsFunc(addrs, func(own host.LinkAddress) bool { return own.Subnet == block }) {
		return
	}
	// The unseen network may be wider than the block, but overlaps no other.
	vacant := func(p netip.Prefix) bool {
		return len(a.local.overlapping(p)) == 1 && !slices.ContainsFunc(addrs, func(own host.LinkAddress) bool { return own.Subnet.Overlaps(p) })
	}
	suspect := ranges.Neighbourhood(block)
	for suspect != block && !vacant(suspect) {
		suspect = ranges.Widen(block, suspect.Bits()+1)
	}
	a.history.add(change, state.WasReturned, a.cfg.Now(), block)
	a.history.add(change, state.WasSuspect, a.cfg.Now(), suspect)
}

// returned gives the blocks that came back unused. While the host has a bridge
// that could be the cause, it also gives the ranges that this may hold.
func (d decider) returned(v6 bool) (blocks, suspects *ranges.Set) {
	blocks, suspects = ranges.Of(d.history.ranges(state.WasReturned, d.now)...), &ranges.Set{}
	if noted := d.history.ranges(state.WasSuspect, d.now); len(noted) > 0 && d.BareBridges(v6) > 0 {
		suspects = ranges.Of(noted...)
	}
	return blocks, suspects
}

// likelyTaken reports whether the engine would reject a subnet again. A network
// that wants this very subnet tries again unless it is.
func (d decider) likelyTaken(subnet netip.Prefix) bool {
	return d.history.has(state.WasReturned, subnet, d.now) && d.BareBridges(subnet.Addr().Is6()) > 0
}
