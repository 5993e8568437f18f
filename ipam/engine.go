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

// engineRejects returns where every engine rejects a block, and where some do.
// Only waived routes matter, for the others are obstacles anyway.
func engineRejects(snap *host.Snapshot) (certain, doubtful *ranges.Set) {
	certain, doubtful = &ranges.Set{}, &ranges.Set{}
	for _, o := range snap.Waived {
		if o.OnLink && o.Prefix.Addr().IsUnspecified() {
			doubtful.Add(o.Prefix)
		} else if o.OnLink {
			certain.Add(o.Prefix)
		}
	}
	return certain, doubtful
}

// engineRoute returns a route that makes the engine reject block.
func engineRoute(snap *host.Snapshot, block netip.Prefix, evenDoubtful bool) (host.Obstacle, bool) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		if o.OnLink && o.Prefix.Overlaps(block) && (evenDoubtful || !o.Prefix.Addr().IsUnspecified()) {
			return o, true
		}
	}
	return host.Obstacle{}, false
}

func wayIn(route host.Obstacle, bits int) string {
	return fmt.Sprintf("Docker rejects every automatic subnet under %s; ask with --subnet 0.0.0.0/%d (in Compose, subnet: 0.0.0.0/%[2]d), which skips Docker's check but not safe-ipam's",
		route, bits)
}

// engineKeepsRejecting reports whether the engine is in that loop. It asks for a
// gateway as soon as it accepts a block, so doubtful blocks without one are
// either rejects or a burst of new networks. A burst is neither huge nor slow.
func (a *Allocator) engineKeepsRejecting() bool {
	const (
		huge, several = 256, 3
		slow, stale   = 8 * time.Second, time.Minute
	)
	var longest time.Duration
	for subnet, since := range a.unconfirmed {
		if age := a.cfg.Now().Sub(since); age > stale {
			delete(a.unconfirmed, subnet)
		} else {
			longest = max(longest, age)
		}
	}
	return len(a.unconfirmed) >= huge || len(a.unconfirmed) >= several && longest >= slow
}
