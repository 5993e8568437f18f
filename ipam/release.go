package ipam

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
)

// ReleasePool takes a subnet back from one network, and reports whether that
// network held it. OnHost holds the subnets of the host's addresses, if Unused asks for them.
func (a *Allocator) ReleasePool(id state.PoolID, onHost []netip.Prefix) (known bool) {
	e, now := a.local.grants[id.GrantID], a.cfg.Now()
	a.repairs.touchGrant(id.GrantID, now)
	if e == nil {
		return false
	}
	i := e.holder(id.Tag, withoutGateway)
	if i < 0 {
		return false
	}

	var change state.Change
	last := len(e.Holders) == 1
	if last {
		change.Delete.Grants = []state.Grant{e.Grant}
	} else {
		change.Put.Grants = e.withoutHolder(i, id.Tag)
	}
	var fixed []netip.Prefix
	for _, l := range a.local.leasesOf(e) {
		if !last && (l.Pool.Tag != id.Tag || id.Tag == 0 || l.Use == state.UseDoubled) {
			continue
		}
		if heir := a.local.heir(l, e); heir != nil {
			l.Pool = state.PoolID{GrantID: heir.ID}
			change.Put.Leases = append(change.Put.Leases, l)
			continue
		}
		if change.Delete.Leases = append(change.Delete.Leases, l); l.Fixed {
			fixed = append(fixed, ranges.Single(l.Addr))
		}
	}
	a.history.add(&change, state.WasFixed, now, fixed...)
	if a.Unused(id) {
		a.noteReturned(&change, e, onHost)
	}
	a.commit(change)
	return true
}

// heir returns another grant whose container may have a doubled address of e's.
func (l *ledger) heir(lease state.Lease, e *entry) *entry {
	if lease.Use == state.UseDoubled {
		for _, other := range l.overlapping(ranges.Single(lease.Addr)) {
			if other != e {
				return other
			}
		}
	}
	return nil
}

// ReleaseAddress takes an address back, and reports whether that network held it.
func (a *Allocator) ReleaseAddress(id state.PoolID, addr netip.Addr) (known bool) {
	e, l, now := a.local.grants[id.GrantID], a.local.leases[addr], a.cfg.Now()
	gateway := e != nil && slices.Contains(e.Gateways(), addr)
	a.repairs.touchAddress(id.GrantID, addr, gateway, now)
	if e == nil {
		return false
	}

	var change state.Change
	// An untagged holder without a gateway may be this network, releasing it again.
	i := e.holder(id.Tag, withoutGateway)
	if i >= 0 && gateway && e.Holders[i].Gateway.IsValid() {
		i = e.holder(id.Tag, func(h state.Holder) bool { return h.Gateway == addr })
	}
	switch {
	case i >= 0 && e.Holders[i].Gateway == addr:
		h := e.Holders[i]
		h.Gateway = netip.Addr{}
		change.Put.Grants = e.withHolder(i, h)
	case l.owner == e && l.held && l.use != state.UseDoubled && (l.tag == id.Tag || l.tag == 0 && i >= 0):
		vacate(&change, l.record(addr))
		e.settle(&change, i)
	default:
		return false
	}
	// The host may rely on it. That goes for a bridge's gateway too, which is the
	// host itself, and may well be its own name server.
	if !l.fixed && !e.Overlay && !e.tolerates(addr) && (!gateway || !e.LAN) {
		a.departed[addr] = now
	}
	a.commit(change)
	return true
}

// settle notes that the holder at i, if there is one, is past asking for
// auxiliary addresses.
func (e *entry) settle(change *state.Change, i int) {
	if i >= 0 && e.Holders[i].New {
		h := e.Holders[i]
		h.New = false
		change.Put.Grants = e.withHolder(i, h)
	}
}

// vacate ends a container's use of an address.
func vacate(change *state.Change, l state.Lease) {
	if l.Held = false; l.Use == state.UseKept {
		change.Put.Leases = append(change.Put.Leases, l)
	} else {
		free(change, l)
	}
}

// free ends every use of an address.
func free(change *state.Change, l state.Lease) {
	if l.Held, l.Use = false, state.UseContainer; l.Fixed {
		change.Put.Leases = append(change.Put.Leases, l)
	} else {
		change.Delete.Leases = append(change.Delete.Leases, l)
	}
}

func (l lease) predates(boot state.Boot) bool {
	return l.boot != 0 && boot != 0 && l.boot != boot
}

// afterBoot returns the change that frees the addresses of an earlier boot's
// containers. None survives a reboot, but the engine's record of one can be lost
// in a power cut, and then no release ever comes.
func (l *ledger) afterBoot(boot state.Boot) (change state.Change) {
	for addr, lease := range l.leases {
		if !lease.held || !lease.predates(boot) {
			continue
		}
		switch record := lease.record(addr); lease.use {
		case state.UseDoubled:
			record.Use = state.UseKept // One of its users may be no container.
			vacate(&change, record)
		case state.UseContainer, state.UseKept:
			vacate(&change, record)
		}
	}
	return change
}

// occupied says why a request cannot have the address that it names, if its lease
// is the reason.
func (l lease) occupied(req AddressRequest, boot state.Boot) string {
	// An engine that names containers would have named this one. Docker 20.10 never
	// does, and its container must not stay down for a release that was lost.
	mayBeAuxiliary := l.use == state.UseKept && !l.held || l.use == state.UseUnsure && l.predates(boot)
	switch {
	case l.use == state.UseAuxiliary || mayBeAuxiliary && (req.Endpoint || req.Gateway):
		return fmt.Sprintf("is already in use in %s as an auxiliary address; choose another, or if no network has it, %s", req.Pool.Subnet, repairCommand)
	case l.held && !mayBeAuxiliary:
		return fmt.Sprintf("is already in use in %s; choose another, or if no container has it, %s", req.Pool.Subnet, repairCommand)
	}
	return ""
}

// nextUse returns the use of an address that passes from this lease to a request.
func (l lease) nextUse(req AddressRequest, mayBeAuxiliary bool) state.Use {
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
