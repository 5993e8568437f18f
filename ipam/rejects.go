package ipam

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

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
// ones matter, for the others are obstacles anyway.
func (d decider) rejected(stops func(host.Obstacle) bool) *ranges.Set {
	return ranges.Of(host.Prefixes(slices.DeleteFunc(slices.Clone(d.Waived), func(o host.Obstacle) bool { return !stops(o) }))...)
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

// A rejectLoop holds the blocks that some engines reject and that have no address
// yet, with the time of their grant. The engine asks for a gateway as soon as it
// accepts a block, so these are either rejects or a burst of new networks.
type rejectLoop map[netip.Prefix]time.Time

// spinning reports whether they are rejects. A burst is neither huge nor slow.
func (l rejectLoop) spinning(now time.Time) bool {
	const (
		huge, several = 256, 3
		slow, stale   = 8 * time.Second, time.Minute
	)
	maps.DeleteFunc(l, func(_ netip.Prefix, since time.Time) bool { return now.Sub(since) > stale })
	return len(l) >= huge || len(l) >= several && now.Sub(slices.MinFunc(slices.Collect(maps.Values(l)), time.Time.Compare)) >= slow
}
