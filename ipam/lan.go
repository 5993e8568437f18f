package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A macvlan or ipvlan network shares its subnet with the host and its routers.
// This file keeps their addresses from containers.

// A lanView is what one snapshot shows of a LAN.
type lanView struct {
	own, hops []netip.Addr
	router    netip.Addr // the hop that a network's gateway should be
}

func (a *Allocator) viewLAN(subnet netip.Prefix, snap *host.Snapshot) (v lanView) {
	for _, o := range host.Overlapping(snap.Obstacles, subnet) {
		if !o.Kind.IsHop() {
			continue
		}
		v.hops = append(v.hops, o.Prefix.Addr())
		if a.occupantOf(o.Prefix.Addr()) == otherMachine && (!v.router.IsValid() || o.Kind == host.KindGateway && o.Table == host.TableMain) {
			v.router = o.Prefix.Addr()
		}
	}
	for _, own := range snap.Addresses {
		if subnet.Contains(own.Addr) {
			v.own = append(v.own, own.Addr)
		}
	}
	return v
}

// withNeighbours brings a LAN grant's record up to date, and returns the view that
// it went by. Old neighbours stay in it, since a link that is down for a moment
// shows none.
func (a *Allocator) withNeighbours(record state.Grant, snap *host.Snapshot) (_ state.Grant, v lanView, changed bool) {
	const maxFormer = 64
	if !record.LAN {
		return record, v, false
	}
	v = a.viewLAN(record.ID.Subnet, snap)
	if v.router != record.Router && (v.router.IsValid() || a.occupantOf(record.Router) != otherMachine) {
		record.Router, changed = v.router, true
	}
	comesBack := func(addr netip.Addr) bool {
		return a.occupantOf(addr) == automaticContainer && !slices.Contains(v.own, addr)
	}
	current, known := slices.DeleteFunc(slices.Concat(v.own, v.hops), comesBack), addrSet(record.Reserved)
	if slices.ContainsFunc(current, func(addr netip.Addr) bool { return !known.Contains(addr) }) || slices.ContainsFunc(record.Reserved, comesBack) {
		former := slices.DeleteFunc(slices.DeleteFunc(slices.Clone(record.Reserved), addrSet(current).Contains), comesBack)
		slices.SortFunc(current, netip.Addr.Compare)
		record.Reserved, changed = append(slices.Compact(current), former[:min(len(former), maxFormer)]...), true
	}
	return record, v, changed
}

func addrSet(addrs []netip.Addr) *ranges.Set {
	var set ranges.Set
	for _, addr := range addrs {
		set.Add(ranges.Single(addr))
	}
	return &set
}

// lanGateway returns the gateway that a LAN already has, if any is known.
func (l *ledger) lanGateway(e *entry) netip.Addr {
	if e.Router.IsValid() {
		return e.Router
	}
	for _, other := range l.overlapping(e.ID.Subnet) {
		gateways := other.Gateways()
		if i := slices.IndexFunc(gateways, usable(e.ID.Subnet).Contains); i >= 0 && other.LAN {
			return gateways[i]
		}
	}
	return netip.Addr{}
}

// takenOnLAN says why a container cannot have addr, if that is the host's or
// another machine's on the grant's LAN.
func (a *Allocator) takenOnLAN(e *entry, addr netip.Addr) string {
	unseen := len(e.lan.own)+len(e.lan.hops) == 0
	switch {
	case slices.Contains(e.lan.own, addr):
		return "belongs to this host, and is never given to a container; choose another"
	case slices.Contains(e.Reserved, addr) && (unseen || addr == e.Router || slices.Contains(e.lan.hops, addr)) && a.occupantOf(addr) == otherMachine:
		return "belongs to this host or to a router on its LAN; choose another, or if this container is to be that router, start it before you add the route"
	}
	return ""
}
