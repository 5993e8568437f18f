package ipam

import (
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// A macvlan or ipvlan network shares its subnet with the host and its routers.
// This file keeps their addresses from containers.

// neighbours returns the host's addresses and next hops inside subnet, and the
// one that a LAN's gateway should be.
func neighbours(subnet netip.Prefix, snap *host.Snapshot) (all []netip.Addr, router netip.Addr) {
	for _, o := range host.Overlapping(snap.Obstacles, subnet) {
		if o.Kind == host.KindGateway || o.Kind == host.KindNextHop {
			all = append(all, o.Prefix.Addr())
			if !router.IsValid() || o.Kind == host.KindGateway && o.Table == host.TableMain {
				router = o.Prefix.Addr()
			}
		}
	}
	for _, own := range snap.Addresses {
		if subnet.Contains(own.Addr) {
			all = append(all, own.Addr)
		}
	}
	return all, router
}

// withNeighbours brings a LAN grant's record up to date. Old neighbours stay in
// it, since a link that is down for a moment shows none.
func withNeighbours(record state.Grant, snap *host.Snapshot) (_ state.Grant, changed bool) {
	const maxFormer = 64
	if !record.LAN {
		return record, false
	}
	current, router := neighbours(record.ID.Subnet, snap)
	if router.IsValid() && router != record.Router {
		record.Router, changed = router, true
	}
	if known := addrSet(record.Reserved); slices.ContainsFunc(current, func(addr netip.Addr) bool { return !known.Contains(addr) }) {
		former := slices.DeleteFunc(slices.Clone(record.Reserved), addrSet(current).Contains)
		slices.SortFunc(current, netip.Addr.Compare)
		record.Reserved, changed = append(slices.Compact(current), former[:min(len(former), maxFormer)]...), true
	}
	return record, changed
}

func addrSet(addrs []netip.Addr) *ranges.Set {
	var set ranges.Set
	for _, addr := range addrs {
		set.Add(ranges.Single(addr))
	}
	return &set
}

// auxiliary reports whether req is for an --aux-address, which may well be the
// host's own, and not for a container's --ip, which must not be.
//
// Docker 20.10 words the two alike. But it asks for auxiliary addresses right
// after the subnet and the gateway, sooner than it can finish the network and
// create a container.
func (e *entry) auxiliary(req AddressRequest, now time.Time) bool {
	const setUpWindow = 30 * time.Millisecond
	return req.Addr.IsValid() && !req.Gateway && !req.Endpoint && now.Sub(e.setUp) < setUpWindow
}

// lanGateway returns the gateway that a LAN already has, if any is known.
func (l *ledger) lanGateway(e *entry) netip.Addr {
	if e.Router.IsValid() {
		return e.Router
	}
	for _, other := range l.overlapping(e.ID.Subnet) {
		if i := slices.IndexFunc(other.Gateways, usable(e.ID.Subnet).Contains); i >= 0 && other.LAN {
			return other.Gateways[i]
		}
	}
	return netip.Addr{}
}

// isNeighbour reports whether addr is the host's or a next hop on the grant's LAN.
func (e *entry) isNeighbour(addr netip.Addr) bool {
	return slices.Contains(e.Reserved, addr) && (len(e.neighbours) == 0 || addr == e.Router || slices.Contains(e.neighbours, addr))
}
