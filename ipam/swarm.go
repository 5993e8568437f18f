package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/ipam/state"
)

// This file joins the ledger of a Swarm's leader, which package overlay keeps, with the host's own.

// storeOverlays takes a change of the leader's ledger.
func (a *Allocator) storeOverlays(log state.Log) {
	a.unstored = append(a.unstored, state.Change{Overlays: log})
	changesSubnets := func(e state.Event) bool { return e.Op == state.OpHold || e.Op == state.OpDrop }
	if slices.ContainsFunc(log.Events, changesSubnets) {
		a.noteLed()
	}
}

// noteLed brings the durable list of overlays in line with the leader's ledger.
func (a *Allocator) noteLed() {
	led := a.leader.IDs()
	if slices.Equal(led, a.meta.Led) && (led == nil || a.meta.LedBoot == a.boot) {
		return
	}
	meta := a.meta
	meta.Led = led
	meta.LedBoot = a.boot
	a.commit(state.Change{Put: state.Records{Meta: &meta}})
}

// ChooseOverlay gives out a block of the global address space. Snap is as for RequestPool.
func (a *Allocator) ChooseOverlay(req Request, snap *Snapshot) (Grant, error) {
	a.leader.EndReplay()
	held, _ := a.leader.Subnets()
	req.others = slices.Concat(held, snap.Overlays)
	grant, err := a.decider(snap).decide(req)
	if err != nil {
		return grant, err
	}
	grant.ID = a.leader.Hold(grant.ID.GrantID)
	return grant, nil
}

// PinOverlay gives out the subnet that a request names, unless it is plainly another overlay's.
func (a *Allocator) PinOverlay(req Request) (state.PoolID, error) {
	return a.leader.Pin(req.pin)
}

// RequestOverlayAddress gives out an address of the global address space.
func (a *Allocator) RequestOverlayAddress(req state.AddressRequest) (netip.Addr, error) {
	return a.leader.RequestAddress(req)
}

// ReleaseOverlayAddress takes an address back, and reports whether the overlay held it.
func (a *Allocator) ReleaseOverlayAddress(id state.PoolID, addr netip.Addr) (known bool) {
	a.repairs.NoteOverlayRelease(addr, a.clock())
	return a.leader.ReleaseAddress(id, addr)
}

// ReleaseOverlay takes a subnet back, and reports whether it was held.
func (a *Allocator) ReleaseOverlay(id state.PoolID) (known bool) {
	a.repairs.NoteGrant(id.GrantID, a.clock())
	return a.leader.Release(id)
}

// Leads reports whether a request names a subnet that this driver has given out as a leader.
func (a *Allocator) Leads(req Request) bool {
	return slices.ContainsFunc(a.meta.Led, func(id state.GrantID) bool { return id.Subnet == req.pin.Subnet })
}

// overlaySubnets returns the subnets of the overlays that this driver knows of, as a leader or as a node.
func (a *Allocator) overlaySubnets() []netip.Prefix {
	subnets, _ := a.leader.Subnets()
	for id, e := range a.local.grants {
		if e.Overlay {
			subnets = append(subnets, id.Subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// ConfirmAddress notes that Swarm has given an address of a node's part to a new endpoint. A lease that is left on
// the address, as by a killed dockerd, passes to that endpoint. Otherwise a repair that is under way would free the
// address, and its release would not.
func (a *Allocator) ConfirmAddress(req state.AddressRequest) {
	l, recorded := a.local.leases[req.Addr]
	if !recorded || l.owner.ID != req.Pool.GrantID {
		return
	}
	record := l.record(req.Addr)
	record.Pool = req.Pool
	record.Held = true
	record.Boot = a.boot
	record.Since = a.clock()
	a.commit(state.Change{Put: state.Records{Leases: []state.Lease{record}}})
	a.repairs.NoteAddress(req.Pool.GrantID, req.Addr, false, record.Since)
}

// IsLocal reports whether id names a network that has shown itself to be no overlay.
func (a *Allocator) IsLocal(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && !e.Overlay && e.serves(id.Tag)
}
