package ipam

import (
	"fmt"
	"net/netip"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
)

// An AddressRequest asks for an address in a granted subnet.
type AddressRequest struct {
	// Pool names the grant and its holder, as the engine does.
	Pool state.PoolID
	// Addr is the address that is wanted, or invalid for any.
	Addr    netip.Addr
	Gateway bool
	// Serial asks for the next free address after the last one given.
	Serial bool
	// Endpoint says that the engine named a container, as Docker 29 does.
	Endpoint bool
}

// RequestAddress gives out an address, and says why it is that one.
func (a *Allocator) RequestAddress(req AddressRequest) (addr netip.Addr, reason string, err error) {
	e := a.local.grants[req.Pool.GrantID]
	if e == nil || !e.serves(req.Pool.Tag) {
		cause := "as happens after the plugin is reinstalled"
		if a.meta.SetAside != "" {
			cause = "because its state file was damaged and set aside as " + a.meta.SetAside
		}
		return addr, "", api.Refuse(api.StateLost, "safe-ipam has no record of subnet %s, %s, and cannot tell which addresses are free; %s", req.Pool.Subnet, cause, repairCommand)
	}
	if e.Overlay && len(e.Holders) > 1 && req.Gateway && !req.Addr.IsValid() {
		return addr, "", overlayTaken(e.ID.Subnet, e.ID.Subnet)
	}
	// Docker 20.10 words an --aux-address, which may well be the host's own, just
	// like a container's --ip. But it asks for all of those before any container's.
	i := e.holder(req.Pool.Tag, withoutGateway)
	mayBeAuxiliary := req.Addr.IsValid() && !req.Gateway && !req.Endpoint && i >= 0 && e.Holders[i].New

	addr, reason = req.Addr, "asked for by value"
	if !addr.IsValid() && req.Gateway && e.LAN {
		addr, reason = a.local.lanGateway(e), "the router of this LAN"
	}
	automatic := !addr.IsValid()
	if automatic {
		addr, reason, err = a.local.freeAddress(e, req.Serial)
	} else {
		err = a.checkAddress(e, addr, req, mayBeAuxiliary)
	}
	if err != nil {
		return netip.Addr{}, "", err
	}

	var change state.Change
	old, recorded := a.local.leases[addr]
	now := a.cfg.Now()
	if req.Gateway && i >= 0 && withoutGateway(e.Holders[i]) {
		h := e.Holders[i]
		h.Gateway = addr
		if change.Put.Grants = e.withHolder(i, h); recorded {
			change.Delete.Leases = []state.Lease{old.record(addr)}
		}
	} else {
		change.Put.Leases = []state.Lease{{
			Addr: addr, Pool: req.Pool, Use: old.nextUse(req, mayBeAuxiliary), Held: true, Fixed: !automatic && !e.Overlay || old.fixed, Boot: a.cfg.Boot, Since: now,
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
	a.commit(change)
	a.repairs.touchAddress(e.ID, addr, req.Gateway, now)
	if automatic {
		e.cursor = addr.Next()
	}
	e.contested, e.unused = false, e.unused && req.Gateway
	return addr, reason, nil
}

// usable returns the addresses of a subnet that can be given out, as the built-in
// driver has it: all but the first and, in IPv4, the last, except that an IPv4
// /31 or /32 loses none.
func usable(subnet netip.Prefix) netipx.IPRange {
	all := netipx.RangeOfPrefix(subnet)
	switch {
	case subnet.Addr().Is6():
		return netipx.IPRangeFrom(all.From().Next(), all.To())
	case subnet.Bits() < 31:
		return netipx.IPRangeFrom(all.From().Next(), all.To().Prev())
	}
	return all
}

// dynamic returns the addresses that a grant gives out unasked.
func dynamic(id state.GrantID) netipx.IPRange {
	from, to, limits := id.Range.Addr(), netipx.PrefixLastIP(id.Range), usable(id.Subnet)
	if !limits.Contains(from) {
		from = from.Next()
	}
	if !limits.Contains(to) {
		to = to.Prev()
	}
	return netipx.IPRangeFrom(from, to)
}

// firstFreeAddress returns the lowest, or if serial the first from the cursor on, and says which.
func firstFreeAddress(id state.GrantID, cursor netip.Addr, serial bool, avoid ...*ranges.Set) (_ netip.Addr, reason string, ok bool) {
	span, reason := dynamic(id), "the lowest free address"
	spans := []netipx.IPRange{span}
	if serial && span.Contains(cursor) {
		spans, reason = []netipx.IPRange{netipx.IPRangeFrom(cursor, span.To()), span}, "the next free address"
	}
	for _, span := range spans {
		if free, ok := ranges.FirstFree(span, id.Subnet.Addr().BitLen(), avoid...); ok {
			return free.Addr(), reason, true
		}
	}
	return netip.Addr{}, "", false
}

func (l *ledger) freeAddress(e *entry, serial bool) (addr netip.Addr, reason string, err error) {
	neighbours := addrSet(e.Reserved)
	// A fixed address is left for last, or a sibling that starts first after a
	// reboot would take it.
	if addr, reason, ok := firstFreeAddress(e.ID, e.cursor, serial, &l.recorded, neighbours); ok {
		return addr, reason, nil
	}
	if addr, _, ok := firstFreeAddress(e.ID, e.cursor, serial, &l.taken, neighbours); ok {
		return addr, "a stopped container's fixed address, since no other is left", nil
	}
	return addr, "", noAddress(e.ID.Range, "stop some containers or make the network larger, and if fewer are running than it holds, "+repairCommand)
}

// checkAddress decides on an address that is asked for by value.
func (a *Allocator) checkAddress(e *entry, addr netip.Addr, req AddressRequest, mayBeAuxiliary bool) error {
	subnet, occupied := e.ID.Subnet, a.local.leases[addr].occupied(req, a.cfg.Boot)
	var cause string
	code := api.AddressTaken
	switch {
	case !subnet.Contains(addr):
		code, cause = api.BadRequest, fmt.Sprintf("is outside subnet %s; choose one inside it", subnet)
	case req.Gateway && addr == e.Router:
		// The router is a fact of the LAN, even at its first address.
		if occupied != "" {
			cause = "is the router of this LAN, but is in use; remove the container or the auxiliary address that has it, or " + repairCommand
		}
	case !usable(subnet).Contains(addr):
		code, cause = api.BadRequest, fmt.Sprintf("is the network or broadcast address of %s; choose another", subnet)
	case a.local.gateways[addr] > 0 && (!req.Gateway || !e.LAN):
		cause = fmt.Sprintf("is already in use as the gateway of %s; choose another, or if that network is gone, %s", subnet, repairCommand)
	case occupied != "":
		cause = occupied
	case !req.Gateway && !mayBeAuxiliary:
		cause = a.takenOnLAN(e, addr)
	}
	if cause == "" {
		return nil
	}
	return api.Refusal{Code: code, Message: fmt.Sprintf("address %s %s", addr, cause), Wanted: ranges.Single(addr)}
}

func noAddress(within netip.Prefix, advice string) error {
	return api.Refusal{Code: api.NoAddress, Message: fmt.Sprintf("no address is free in %s; %s", within, advice), Wanted: within}
}
