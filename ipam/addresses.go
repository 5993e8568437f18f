package ipam

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/overlay"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// IsBridged reports whether id is a pool whose containers may be on a bridge of this host.
func (a *Allocator) IsBridged(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && e.Bridged()
}

// RequestAddress gives out an address, and says why it is that one.
func (a *Allocator) RequestAddress(req state.AddressRequest) (_ netip.Addr, reason string, _ error) {
	e := a.local.grants[req.Pool.GrantID]
	if e == nil || !e.serves(req.Pool.Tag) {
		return netip.Addr{}, "", a.unknownSubnet(req.Pool.Subnet)
	}
	if e.Overlay && len(e.Holders) > 1 && req.Gateway && !req.Addr.IsValid() {
		return netip.Addr{}, "", overlay.Taken(e.ID.Subnet, e.ID.Subnet)
	}

	if req.Gateway {
		a.reopenGuess(e, req.Pool.Tag)
	}

	// Docker before 29 words an --aux-address, which may well be the host's own, just
	// like a container's --ip. But it asks for all auxiliary addresses before any container's.
	i := e.holder(req.Pool.Tag, withoutGateway)
	mayBeAuxiliary := req.Addr.IsValid() && !req.Gateway && !req.Endpoint && i >= 0 && e.Holders[i].New

	addr, reason := req.Addr, "asked for by value"
	if !addr.IsValid() && req.Gateway && e.LAN {
		addr = a.local.lanGateway(e)
		reason = "the router of this LAN"
	}
	automatic := !addr.IsValid()
	var err error
	if automatic {
		addr, reason, err = a.local.freeAddress(e, req.Serial)
	} else {
		err = a.checkAddress(e, addr, req, mayBeAuxiliary)
	}
	if err != nil {
		return netip.Addr{}, "", err
	}

	var change state.Change
	var gateway netip.Addr
	old, recorded := a.local.leases[addr]
	now := a.clock()
	if req.Gateway && i >= 0 && withoutGateway(e.Holders[i]) {
		gateway = addr
		h := e.Holders[i]
		h.Gateway = addr
		change.Put.Grants = e.withHolder(i, h)
		if recorded {
			change.Delete.Leases = []state.Lease{old.record(addr)}
		}
	} else {
		change.Put.Leases = []state.Lease{{
			Addr:  addr,
			Pool:  req.Pool,
			Use:   old.nextUse(req, mayBeAuxiliary),
			Held:  true,
			Fixed: !automatic && !e.Overlay || old.fixed,
			Boot:  a.boot,
			Since: now,
		}}
		if !mayBeAuxiliary {
			e.settle(&change, i)
		}
	}
	if automatic && e.Overlay { // Swarm names every address.
		record := append(change.Put.Grants, e.Grant)[0]
		record.Overlay = false
		change.Put.Grants = []state.Grant{record}
	}
	a.commitAddress(e, gateway, change)

	a.repairs.NoteAddress(e.ID, addr, req.Gateway, now)
	if automatic {
		e.cursor = addr.Next()
	}
	e.contested = false
	e.unused = e.unused && req.Gateway
	return addr, reason, nil
}

// unknownSubnet returns the refusal of an address in a subnet that has no record.
func (a *Allocator) unknownSubnet(subnet netip.Prefix) error {
	cause := "as happens after the plugin is reinstalled"
	if loss := a.meta.Loss(); loss != "" {
		cause = "because " + loss
	}
	return codes.Refuse(codes.StateLost,
		"safe-ipam has no record of subnet %s, %s, and cannot tell which addresses are free; %s", subnet, cause, codes.RepairAdvice)
}

func (l *ledger) freeAddress(e *entry, serial bool) (addr netip.Addr, reason string, err error) {
	neighbours := addrSet(e.Reserved)
	// A fixed address is left for last, or a sibling that starts first after a
	// reboot would take it.
	if addr, reason, ok := e.ID.FirstFreeAddress(e.cursor, serial, &l.recorded, neighbours); ok {
		return addr, reason, nil
	}
	if addr, _, ok := e.ID.FirstFreeAddress(e.cursor, serial, &l.taken, neighbours); ok {
		return addr, "a stopped container's fixed address, since no other is left", nil
	}
	return addr, "", codes.Exhausted(e.ID.Range,
		"stop some containers or make the network larger, and if fewer are running than it holds, "+codes.RepairAdvice)
}

// checkAddress decides on an address that is asked for by value.
func (a *Allocator) checkAddress(e *entry, addr netip.Addr, req state.AddressRequest, mayBeAuxiliary bool) error {
	subnet := e.ID.Subnet
	occupied := a.local.leases[addr].occupied(req, a.boot)
	var cause string
	switch {
	case req.Gateway && addr == e.Router:
		// The router is a fact of the LAN, even at its first address.
		if occupied != "" {
			cause = "is the router of this LAN, but is in use; remove the container or the auxiliary address that has it, or " +
				codes.RepairAdvice
		}
	case !e.ID.Usable().Contains(addr):
		return e.ID.CheckUsable(addr)
	case a.local.gateways[addr] > 0 && (!req.Gateway || !e.LAN):
		cause = fmt.Sprintf("is already in use as the gateway of %s; choose another, or if that network is gone, %s", subnet,
			codes.RepairAdvice)
	case occupied != "":
		cause = occupied
	case !req.Gateway && !mayBeAuxiliary:
		cause = a.takenOnLAN(e, addr)
	}
	if cause == "" {
		return nil
	}
	return codes.Refusal{Code: codes.AddressTaken, Message: fmt.Sprintf("address %s %s", addr, cause), Wanted: cidr.Single(addr)}
}

// A macvlan or ipvlan network shares its subnet with the host and its routers.
// What follows keeps their addresses from containers.

// A lanView is what one snapshot shows of a LAN.
type lanView struct {
	own, hops []netip.Addr
	router    netip.Addr // the hop that a network's gateway should be
}

func (a *Allocator) viewLAN(subnet netip.Prefix, snap *Snapshot) (v lanView) {
	for _, o := range host.Overlapping(snap.Obstacles, subnet) {
		if !o.Kind.IsHop() {
			continue
		}
		v.hops = append(v.hops, o.Prefix.Addr())
		if a.occupantOf(o.Prefix.Addr()) == otherMachine &&
			(!v.router.IsValid() || o.Kind == host.KindGateway && o.Table == host.TableMain) {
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
func (a *Allocator) withNeighbours(record state.Grant, snap *Snapshot) (_ state.Grant, v lanView, changed bool) {
	const maxFormer = 64
	if !record.LAN {
		return record, v, false
	}
	v = a.viewLAN(record.ID.Subnet, snap)
	if v.router != record.Router && (v.router.IsValid() || a.occupantOf(record.Router) != otherMachine) {
		record.Router = v.router
		changed = true
	}
	comesBack := func(addr netip.Addr) bool {
		return a.occupantOf(addr) == automaticContainer && !slices.Contains(v.own, addr)
	}
	current := slices.DeleteFunc(slices.Concat(v.own, v.hops), comesBack)
	known := addrSet(record.Reserved)
	if slices.ContainsFunc(current, func(addr netip.Addr) bool { return !known.Contains(addr) }) ||
		slices.ContainsFunc(record.Reserved, comesBack) {
		former := slices.DeleteFunc(slices.DeleteFunc(slices.Clone(record.Reserved), addrSet(current).Contains), comesBack)
		slices.SortFunc(current, netip.Addr.Compare)
		record.Reserved = append(slices.Compact(current), former[:min(len(former), maxFormer)]...)
		changed = true
	}
	return record, v, changed
}

func addrSet(addrs []netip.Addr) *cidr.Set {
	var set cidr.Set
	for _, addr := range addrs {
		set.Add(cidr.Single(addr))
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
		if i := slices.IndexFunc(gateways, e.ID.Usable().Contains); i >= 0 && other.LAN {
			return gateways[i]
		}
	}
	return netip.Addr{}
}

// takenOnLAN says why a container cannot have addr, if addr is the host's or
// another machine's on the grant's LAN.
func (a *Allocator) takenOnLAN(e *entry, addr netip.Addr) string {
	unseen := len(e.lan.own)+len(e.lan.hops) == 0
	switch {
	case slices.Contains(e.lan.own, addr):
		return "belongs to this host, and is never given to a container; choose another"
	case slices.Contains(e.Reserved, addr) && (unseen || addr == e.Router || slices.Contains(e.lan.hops, addr)) &&
		a.occupantOf(addr) == otherMachine:
		return "belongs to this host or to a router on its LAN; " +
			"choose another, or if this container is to be that router, start it before you add the route"
	}
	return ""
}

// occupied says why a request cannot have the address that it names, if its lease
// is the reason.
func (l lease) occupied(req state.AddressRequest, boot state.Boot) string {
	// A dockerd that names containers would have named this one. Docker before 29 never
	// does, and its container must not stay down for a release that was lost.
	mayBeAuxiliary := l.use == state.UseKept && !l.held || l.use == state.UseUnsure && l.boot.Predates(boot)
	switch {
	case l.use == state.UseAuxiliary || mayBeAuxiliary && (req.Endpoint || req.Gateway):
		return fmt.Sprintf("is already in use in %s as an auxiliary address; choose another, or if no network has it, %s", req.Pool.Subnet,
			codes.RepairAdvice)
	case l.held && !mayBeAuxiliary:
		return fmt.Sprintf("is already in use in %s; choose another, or if no container has it, %s", req.Pool.Subnet, codes.RepairAdvice)
	}
	return ""
}

// nextUse returns the use of an address that passes from this lease to a request.
func (l lease) nextUse(req state.AddressRequest, mayBeAuxiliary bool) state.Use {
	switch {
	case req.Gateway:
		return state.UseAuxiliary
	case l.use == state.UseKept || l.use == state.UseUnsure:
		return state.UseKept
	case mayBeAuxiliary:
		return state.UseUnsure
	}
	return state.UseContainer
}
