package ipam

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// The engine tests an automatic block against the IPv4 link-scope routes of the
// main table. If they overlap it keeps the block, asks for another without
// limit, and releases the rejects at the end. Docker 20.10 counts a route that
// starts at 0.0.0.0, such as a VPN's 0.0.0.0/1, and Docker 29 does not. A plugin
// cannot ask which engine is calling.

func stopsSomeEngine(o host.Obstacle) bool  { return o.OnLink }
func stopsEveryEngine(o host.Obstacle) bool { return o.OnLink && !o.Prefix.Addr().IsUnspecified() }

// rejected returns where such routes make the engine reject a block. Only waived
// ones and copies matter, for the others are obstacles to every network.
func (d decider) rejected(stops func(host.Obstacle) bool) *ranges.Set {
	return ranges.Of(host.Prefixes(slices.DeleteFunc(slices.Concat(d.Waived, d.copies()), func(o host.Obstacle) bool { return !stops(o) }))...)
}

// rejectingRoute returns such a route that overlaps block.
func (d decider) rejectingRoute(block netip.Prefix, stops func(host.Obstacle) bool) (host.Obstacle, bool) {
	for _, o := range slices.Concat(d.Waived, d.Obstacles) {
		if stops(o) && o.Prefix.Overlaps(block) {
			return o, true
		}
	}
	return host.Obstacle{}, false
}

func adviseAnySubnet(route host.Obstacle, bits int) string {
	return fmt.Sprintf("Docker rejects every automatic subnet under %s; ask with --subnet 0.0.0.0/%d (in Compose, subnet: 0.0.0.0/%[2]d), which skips Docker's check but not safe-ipam's",
		route, bits)
}

// contested counts the blocks that some engines reject, and in which no address has
// been asked for.
func (d decider) contested() (n int) {
	for _, e := range d.held.grants {
		if e.contested {
			n++
		}
	}
	return n
}

// inRejectLoop reports whether the engine is rejecting block after block. It asks for
// a gateway as soon as it accepts one, and no burst of new networks has this many
// waiting. An isolated network asks for none, but has a bridge to show for it.
func (d decider) inRejectLoop() bool {
	return d.contested()-d.BareBridges(false) >= 256
}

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
// before it removes the bridge, so that of a network that did exist is in onHost.
func (a *Allocator) noteReturned(change *state.Change, e *entry, onHost []netip.Prefix) {
	block := e.ID.Subnet
	if slices.Contains(onHost, block) {
		return
	}
	// The unseen network may be wider than the block, but overlaps no other.
	vacant := func(p netip.Prefix) bool {
		return len(a.local.overlapping(p)) == 1 && !slices.ContainsFunc(onHost, p.Overlaps)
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
