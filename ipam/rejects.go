package ipam

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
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

// spinning reports whether the engine is rejecting block after block. It asks for
// a gateway as soon as it accepts one, and no burst of new networks has this many
// waiting. An isolated network asks for none, but has a bridge to show for it.
func (d decider) spinning() bool {
	return d.contested()-d.BareBridges(false) >= 256
}
