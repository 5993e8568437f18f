// Package steering keeps Docker's built-in IPAM driver away from ranges. That driver skips
// the main table's link-scope routes, so the ranges are listed as such routes, of a kind
// that matches no packet.
//
// The routes are on docker0. dockerd does not start if it has to find a block for docker0 and every block is
// closed, but it looks for one only when it has removed docker0, and the kernel has then removed the routes too.
package steering

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/job"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// metric makes a steering route lose to every route of a routing daemon's. FRR ignores a route's TOS, reads the
// metric's top byte as a distance, and withdraws its own route in favour of a kernel route with a smaller one.
const metric = 255 << 24

// loopback is the index of lo in every network namespace.
const loopback = 1

// A Table is the steering routes that this process answers for, and whether each is known to be there.
// It is not safe for concurrent use.
type Table map[routes.SteeringRoute]bool

// Found returns a table of the routes that an earlier process has left.
func Found() (Table, error) {
	left, err := routes.Steering()
	t := Table{}
	for _, r := range left {
		t[r] = true
	}
	if err != nil {
		err = fmt.Errorf("looking for steering routes: %w", err)
	}
	return t, err
}

// Sweep removes the routes that any process has left.
func Sweep() error {
	t, err := Found()
	return errors.Join(err, t.Set(nil, false))
}

// Ranges returns the destinations of the routes.
func (t Table) Ranges() (ranges []netip.Prefix) {
	for r := range t {
		ranges = append(ranges, r.Dst)
	}
	return ranges
}

// Reconcile takes the routes that the host was just seen to have, so that Set adds again any that someone else has removed.
func (t Table) Reconcile(seen []netip.Prefix) {
	present := make(map[netip.Prefix]bool, len(seen))
	for _, p := range seen {
		present[p] = true
	}
	for r := range t {
		t[r] = t[r] && present[r.Dst]
	}
}

// Set lists these IPv4 ranges and no others. It adds before it removes, so that a range
// of both lists is never uncovered. What it fails to remove, the next call tries again.
//
// A dockerd that runs without docker0 is steered by routes on lo.
// Without docker0 and without a running dockerd, nothing is listed.
func (t Table) Set(ranges []netip.Prefix, dockerdRuns bool) (failure error) {
	if len(ranges) == 0 && len(t) == 0 {
		return nil
	}
	kernel, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("changing steering routes: %w", err)
	}
	defer kernel.Close()

	link := loopback
	switch bridge, err := kernel.LinkByName(host.DefaultBridge); {
	case err != nil && !errors.As(err, new(netlink.LinkNotFoundError)):
		return fmt.Errorf("changing steering routes: %w", err)
	case err == nil && isUp(bridge):
		link = bridge.Attrs().Index
	case !dockerdRuns:
		ranges = nil
	}

	stale := maps.Clone(t)
	for _, p := range ranges {
		wanted := routes.SteeringRoute{Dst: p, Link: link, Metric: metric}
		delete(stale, wanted)
		if t[wanted] {
			continue
		}
		// A plain add would fail while the range is still listed on another link.
		if err := kernel.RouteAppend(route(wanted)); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("adding the steering route %s: %w", p, err)
		}
		t[wanted] = true
	}
	for r := range stale {
		if err := kernel.RouteDel(route(r)); err != nil && !errors.Is(err, unix.ESRCH) {
			failure = fmt.Errorf("removing the steering route %s: %w", r.Dst, err)
		} else {
			delete(t, r)
		}
	}
	return failure
}

func route(r routes.SteeringRoute) *netlink.Route {
	return &netlink.Route{
		Dst:       netipx.PrefixIPNet(r.Dst),
		LinkIndex: r.Link,
		Priority:  int(r.Metric),
		Scope:     netlink.SCOPE_LINK,
		Tos:       routes.SteeringTOS,
		Protocol:  routes.SteeringProtocol,
	}
}

func isUp(link netlink.Link) bool {
	return link.Attrs().Flags&net.FlagUp != 0
}

// watchBridges calls up with the name of each bridge that comes up, until ctx ends.
// Bringing it up is the last thing that dockerd does to a new bridge.
// It does not wait for a burst of changes to end, since the next create may be a moment away.
func watchBridges(ctx context.Context, up func(name string)) {
	const resubscribeAfter = time.Second
	for ; ctx.Err() == nil; job.Sleep(ctx, resubscribeAfter) {
		subscription, end := context.WithCancel(ctx)
		updates := make(chan netlink.LinkUpdate)
		if netlink.LinkSubscribe(updates, subscription.Done()) == nil {
			up(host.DefaultBridge) // It may have come up unseen.
			for update := range updates {
				if update.Type() == "bridge" && update.Change&unix.IFF_UP != 0 && isUp(update.Link) {
					up(update.Attrs().Name)
				}
			}
		}
		end()
	}
}
