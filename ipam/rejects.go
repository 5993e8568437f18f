package ipam

import (
	"fmt"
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

// engines says whether a route must stop every engine to count, or only some.
type engines bool

const (
	everyEngine engines = false
	someEngine  engines = true
)

func (e engines) stoppedBy(o host.Obstacle) bool {
	return o.OnLink && (e == someEngine || !o.Prefix.Addr().IsUnspecified())
}

// rejected returns where those engines reject a block. Only waived routes
// matter, for the others are obstacles anyway.
func rejected(snap *host.Snapshot, by engines) *ranges.Set {
	var set ranges.Set
	for _, o := range snap.Waived {
		if by.stoppedBy(o) {
			set.Add(o.Prefix)
		}
	}
	return &set
}

// rejectingRoute returns a route that makes those engines reject block.
func rejectingRoute(snap *host.Snapshot, block netip.Prefix, by engines) (host.Obstacle, bool) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		if by.stoppedBy(o) && o.Prefix.Overlaps(block) {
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
	var longest time.Duration
	for subnet, since := range l {
		if age := now.Sub(since); age > stale {
			delete(l, subnet)
		} else {
			longest = max(longest, age)
		}
	}
	return len(l) >= huge || len(l) >= several && longest >= slow
}
