package routes

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

// Lookup asks the kernel where it would send a packet, rules and all. From may
// be invalid, for the kernel's own choice.
func Lookup(from, to netip.Addr) (host.Way, error) {
	return LookupAmong(nil, from, to)
}

// LookupAmong is Lookup for a caller who knows the links, and so need not ask for one.
func LookupAmong(links []host.Link, from, to netip.Addr) (host.Way, error) {
	found, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	// These are the verdicts of unreachable, prohibit and blackhole.
	for _, verdict := range []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL} {
		if errors.Is(err, verdict) {
			return host.Way{}, nil
		}
	}
	if err != nil || len(found) == 0 {
		return host.Way{}, fmt.Errorf("looking up the route to %s: %w", to, err)
	}
	if i := slices.IndexFunc(links, func(l host.Link) bool { return l.Index == found[0].LinkIndex }); i >= 0 {
		return host.Way{Link: links[i].Name, Table: uint32(found[0].Table)}, nil
	}
	link, err := netlink.LinkByIndex(found[0].LinkIndex)
	if err != nil {
		return host.Way{}, fmt.Errorf("looking up the route to %s: %w", to, err)
	}
	return host.Way{Link: link.Attrs().Name, Table: uint32(found[0].Table)}, nil
}
