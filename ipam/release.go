package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// ReleasePool takes a subnet back from one network, and reports whether that
// network held it. OnHost holds the host's addresses, if Unused asks for them.
func (a *Allocator) ReleasePool(id state.PoolID, onHost []host.Address) (known bool) {
	e, now := a.local.grants[id.GrantID], a.clock()
	a.repairs.NoteGrant(id.GrantID, now)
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
		change.Delete.Leases = append(change.Delete.Leases, l)
		if l.Fixed {
			fixed = append(fixed, cidr.Single(l.Addr))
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
		for _, other := range l.overlapping(cidr.Single(lease.Addr)) {
			if other != e {
				return other
			}
		}
	}
	return nil
}

// ReleaseAddress takes an address back, and reports whether that network held it.
func (a *Allocator) ReleaseAddress(id state.PoolID, addr netip.Addr) (known bool) {
	e := a.local.grants[id.GrantID]
	l := a.local.leases[addr]
	now := a.clock()
	gateway := e != nil && slices.Contains(e.Gateways(), addr)
	a.repairs.NoteAddress(id.GrantID, addr, gateway, now)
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
	// The host may rely on it. The same goes for a bridge's gateway too, which is the
	// host itself, and may well be its own name server.
	isLANsRouter := gateway && e.LAN
	if !l.fixed && !e.Overlay && !e.tolerates(addr) && !isLANsRouter {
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
	l.Held = false
	if l.Use == state.UseKept {
		change.Put.Leases = append(change.Put.Leases, l)
	} else {
		free(change, l)
	}
}

// free ends every use of an address.
func free(change *state.Change, l state.Lease) {
	l.Held = false
	l.Use = state.UseContainer
	if l.Fixed {
		change.Put.Leases = append(change.Put.Leases, l)
	} else {
		change.Delete.Leases = append(change.Delete.Leases, l)
	}
}

// afterBoot returns the change that frees the addresses of an earlier boot's
// containers. None survives a reboot, but dockerd's record of one can be lost
// in a power cut, and then no release ever comes.
func (l *ledger) afterBoot(boot state.Boot) (change state.Change) {
	for addr, lease := range l.leases {
		if !lease.held || !lease.boot.Predates(boot) {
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
