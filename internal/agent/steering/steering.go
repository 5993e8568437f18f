// Package steering keeps Docker's built-in IPAM driver away from ranges. That driver skips
// the main table's link-scope routes, so the ranges are listed as such routes, of a kind
// that matches no packet.
package steering

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/routes"
)

// A Table is the steering routes that this process answers for, and whether each is known to be there.
// It is not safe for concurrent use.
type Table map[netip.Prefix]bool

// Found returns a table of the routes that an earlier process has left.
func Found() (Table, error) {
	left, err := routes.Steering()
	t := Table{}
	for _, p := range left {
		t[p] = true
	}
	if err != nil {
		err = fmt.Errorf("looking for steering routes: %w", err)
	}
	return t, err
}

// Sweep removes the routes that any process has left.
func Sweep() error {
	t, err := Found()
	return errors.Join(err, t.Set(nil))
}

// Reconcile takes the routes that the host was just seen to have, so that Set adds again any that someone else has removed.
func (t Table) Reconcile(seen []netip.Prefix) {
	missing := maps.Clone(t)
	for _, p := range seen {
		delete(missing, p)
	}
	for p := range missing {
		t[p] = false
	}
}

// Set lists these IPv4 ranges and no others. It adds before it removes, so that a range
// of both lists is never uncovered. What it fails to remove, the next call tries again.
func (t Table) Set(ranges []netip.Prefix) (failure error) {
	if len(ranges) == 0 && len(t) == 0 {
		return nil
	}
	kernel, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("changing steering routes: %w", err)
	}
	defer kernel.Close()

	stale := maps.Clone(t)
	for _, p := range ranges {
		if delete(stale, p); t[p] {
			continue
		}
		if err := kernel.RouteAdd(route(p)); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("adding the steering route %s: %w", p, err)
		}
		t[p] = true
	}
	for p := range stale {
		if err := kernel.RouteDel(route(p)); err != nil && !errors.Is(err, unix.ESRCH) {
			failure = fmt.Errorf("removing the steering route %s: %w", p, err)
		} else {
			delete(t, p)
		}
	}
	return failure
}

func route(p netip.Prefix) *netlink.Route {
	const loopback = 1 // in every network namespace
	return &netlink.Route{Dst: netipx.PrefixIPNet(p), LinkIndex: loopback, Scope: netlink.SCOPE_LINK, Tos: routes.SteeringTOS, Protocol: routes.SteeringProtocol}
}
