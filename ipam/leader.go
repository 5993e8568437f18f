package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
)

// This file answers a Swarm's leader. Nobody sees its refusals, and a replay looks like a new
// pin, so the host has a say only in the blocks that the driver chooses.

// ChooseOverlay gives out a block of the global address space. Snap is as for RequestPool.
func (a *Allocator) ChooseOverlay(req Request, snap *host.Snapshot) (Grant, error) {
	req.others = slices.Concat(a.cluster.subnets(false), snap.Overlays)
	grant, err := a.decider(snap).decide(req)
	if a.cluster.replaying = false; err == nil {
		grant.ID, err = a.holdOverlay(grant.ID.GrantID)
	}
	return grant, err
}

// PinOverlay gives out the subnet that a request names, unless it is plainly another overlay's.
func (a *Allocator) PinOverlay(req Request) (state.PoolID, error) {
	if rival := a.cluster.rival(state.PoolID{GrantID: req.pin}); rival != nil && !a.cluster.replaying {
		return state.PoolID{}, overlayTaken(req.pin.Subnet, rival.id.Subnet)
	}
	return a.holdOverlay(req.pin)
}

func overlayTaken(subnet, rival netip.Prefix) error {
	return refuse(api.SubnetTaken, "subnet %s overlaps %s, a subnet given out to an overlay; create the network again with no subnet, or if that overlay is gone, %s",
		subnet, rival, repairCommand)
}

func (a *Allocator) holdOverlay(grant state.GrantID) (state.PoolID, error) {
	id := state.PoolID{GrantID: grant}
	for id.Tag == 0 || a.cluster.overlays[id] != nil {
		id.Tag = newTag(state.Grant{})
	}
	if err := a.record(state.Event{Op: state.OpHold, ID: id}); err != nil {
		return state.PoolID{}, err
	}
	a.overlay(id)
	return id, nil
}

// overlay returns the book that a call names, which shows it to be held.
func (a *Allocator) overlay(id state.PoolID) *overlay {
	o := a.cluster.overlays[id]
	if o != nil {
		o.confirmed, o.used = true, a.cfg.Now()
	}
	return o
}

// replayAdvice is the cure for a lost book. The Engine API does not show all that was in it.
const replayAdvice = "restart Docker on this manager, so that Swarm tells the next leader's driver what it holds"

// RequestOverlayAddress gives out an address of the global address space.
func (a *Allocator) RequestOverlayAddress(req AddressRequest) (addr netip.Addr, err error) {
	c, o, subnet := a.cluster, a.overlay(req.Pool), req.Pool.Subnet
	c.replaying = c.replaying && req.Gateway && req.Addr.IsValid()
	if o == nil {
		return addr, refuse(api.StateLost, "safe-ipam has no record of overlay subnet %s, as happens after the plugin is reinstalled, and cannot tell which addresses are free; %s", subnet, replayAdvice)
	}
	if req.Gateway && !req.Addr.IsValid() { // A replay names its gateway, so this network is new.
		if rival := c.rival(o.id); rival != nil {
			return addr, overlayTaken(subnet, rival.id.Subnet)
		}
	}
	if addr, err = o.address(req); err != nil {
		return addr, err
	}

	given := o.event(state.OpGive, addr)
	if req.Gateway && !o.gateway.IsValid() {
		given.Op = state.OpGateway
	} else if !req.Addr.IsValid() {
		given.Chosen = a.cfg.Now()
	}
	events := append(o.revival(), given)
	if c.replaying && !c.replayed {
		for _, former := range c.overlays {
			if !former.confirmed {
				events = append(events, former.retirement())
			}
		}
	}
	if err := a.record(events...); err != nil {
		return netip.Addr{}, err
	}
	if c.replayed = c.replayed || c.replaying; !req.Addr.IsValid() {
		o.cursor = addr.Next()
	}
	return addr, nil
}

func (o *overlay) address(req AddressRequest) (netip.Addr, error) {
	addr, subnet := req.Addr, o.id.Subnet
	switch {
	case !addr.IsValid():
		if free, _, ok := firstFreeAddress(o.id.GrantID, o.cursor, req.Serial, &o.taken); ok {
			return free, nil
		}
		return addr, refuse(api.NoAddress, noAddress+"%s; run fewer tasks on this overlay, or create it again with the IPAM option size=22 or less", o.id.Range)
	case !subnet.Contains(addr):
		return addr, refuse(api.BadRequest, "address %s is outside subnet %s; choose one inside it", addr, subnet)
	case !usable(subnet).Contains(addr):
		return addr, refuse(api.BadRequest, "address %s is the network or broadcast address of %s; choose another", addr, subnet)
	case o.taken.Contains(addr):
		return addr, refuse(api.AddressTaken, "address %s is already in use in overlay subnet %s; choose another", addr, subnet)
	}
	return addr, nil
}

// ReleaseOverlayAddress takes an address back, and reports whether the overlay held it. A
// gateway goes with its subnet.
func (a *Allocator) ReleaseOverlayAddress(id state.PoolID, addr netip.Addr) (known bool, err error) {
	o := a.overlay(id)
	if o == nil {
		return false, nil
	}
	if _, held := o.leases[addr]; !held {
		return addr == o.gateway, nil
	}
	return true, a.record(append(o.revival(), o.event(state.OpFree, addr))...)
}

// ReleaseOverlay takes a subnet back, and reports whether it was held.
func (a *Allocator) ReleaseOverlay(id state.PoolID) (known bool, err error) {
	o := a.overlay(id)
	if a.repairs.touchGrant(id.GrantID, a.cfg.Now()); o == nil {
		return false, nil
	}
	return true, a.record(o.event(state.OpDrop, netip.Addr{}))
}

// Leads reports whether a request names a subnet that this driver has given out as a leader.
func (a *Allocator) Leads(req Request) bool {
	return slices.Contains(a.cluster.subnets(false), req.pin.Subnet)
}

// overlaySubnets returns those that this driver knows of, as a leader or as a node.
func (a *Allocator) overlaySubnets() []netip.Prefix {
	subnets := a.cluster.subnets(false)
	for id, e := range a.local.grants {
		if e.Overlay {
			subnets = append(subnets, id.Subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}
