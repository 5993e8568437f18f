package overlay

import (
	"math/rand/v2"
	"net/netip"

	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
)

// This file answers a Swarm's leader. Nobody sees its refusals, and a replay looks like a new
// pin, so the host has a say only in the blocks that the driver chooses.

// replayAdvice is the cure for a lost record. The Engine API does not show all that was in the record.
const replayAdvice = "restart Docker on this manager, so that Swarm tells the next leader's driver what it holds"

// Greet notes dockerd's greeting, which puts every record in doubt.
func (l *Ledger) Greet() {
	l.replaying = true
	l.replayed = false
	l.shown = map[netip.Prefix]bool{}
	for _, r := range l.records {
		r.confirmed = false
	}
}

// EndReplay notes a request that no replay has, such as one for an automatic block.
func (l *Ledger) EndReplay() {
	l.replaying = false
}

// Hold opens a record for a subnet.
func (l *Ledger) Hold(grant state.GrantID) state.PoolID {
	id := state.PoolID{GrantID: grant}
	for id.Tag == 0 || l.records[id] != nil {
		id.Tag = state.Tag(rand.Uint32())
	}
	l.commit(state.Event{Op: state.OpHold, ID: id})
	l.confirm(id)
	return id
}

// Pin is Hold for a subnet that is asked for by value. It refuses one that is plainly another overlay's.
func (l *Ledger) Pin(grant state.GrantID) (state.PoolID, error) {
	if rival := l.rival(state.PoolID{GrantID: grant}); rival != nil && !l.replaying {
		return state.PoolID{}, Taken(grant.Subnet, rival.id.Subnet)
	}
	id := l.Hold(grant)
	if l.shown[id.Subnet] {
		l.commit(state.Event{Op: state.OpSuspend, ID: id})
	}
	return id, nil
}

// Taken returns the refusal of a subnet that overlaps an overlay's.
func Taken(subnet, rival netip.Prefix) error {
	return codes.Refuse(codes.SubnetTaken,
		"subnet %s overlaps %s, a subnet given out to an overlay; create the network again with no subnet, or if that overlay is gone, %s",
		subnet, rival, codes.RepairAdvice)
}

// rival returns a record that is sure to be held, and is in the way of id.
func (l *Ledger) rival(id state.PoolID) *record {
	for _, r := range l.records {
		if r.confirmed && r.id != id && r.id.Subnet.Overlaps(id.Subnet) {
			return r
		}
	}
	return nil
}

// confirm returns the record that a call names, which the call shows to be held.
func (l *Ledger) confirm(id state.PoolID) *record {
	r := l.records[id]
	if r == nil || r.lost() {
		return nil
	}
	r.confirmed = true
	r.used = l.clock()
	return r
}

// RequestAddress gives out an address.
func (l *Ledger) RequestAddress(req state.AddressRequest) (netip.Addr, error) {
	automatic := !req.Addr.IsValid()
	if automatic || !req.Gateway {
		l.EndReplay()
	}
	r := l.confirm(req.Pool)
	if r == nil {
		return netip.Addr{}, codes.Refuse(codes.StateLost,
			"safe-ipam has no record of overlay subnet %s, as after a reinstall or damage to its files, "+
				"and cannot tell which addresses are free; %s", req.Pool.Subnet, replayAdvice)
	}
	if req.Gateway && automatic { // A replay names its gateway, so this network is new.
		if rival := l.rival(r.id); rival != nil {
			return netip.Addr{}, Taken(req.Pool.Subnet, rival.id.Subnet)
		}
	}
	addr, err := r.address(req)
	if err != nil {
		return addr, err
	}

	given := r.addressEvent(state.OpGive, addr)
	if req.Gateway && !r.gateway.IsValid() {
		given.Op = state.OpGateway
	} else if automatic {
		given.Chosen = l.clock()
	}
	events := append(r.revival(), given)
	if l.replaying && !l.replayed {
		l.replayed = true
		events = append(events, l.retireUnconfirmed()...)
	}
	l.commit(events...)
	if automatic {
		r.cursor = addr.Next()
	}
	return addr, nil
}

// retireUnconfirmed returns the events that let go of a former leader's records.
func (l *Ledger) retireUnconfirmed() (events []state.Event) {
	for _, r := range l.records {
		if !r.confirmed {
			events = append(events, r.retirement())
		}
	}
	return events
}

func (r *record) address(req state.AddressRequest) (netip.Addr, error) {
	addr, subnet := req.Addr, r.id.Subnet
	switch {
	case !addr.IsValid() && r.suspended && !req.Gateway:
		return addr, codes.Refuse(codes.StateLost,
			"this leader's driver has missed some of Swarm's replay of overlay subnet %s, "+
				"and cannot tell which addresses are free; without the agent, %s", subnet, codes.RepairAdvice)
	case !addr.IsValid():
		if free, _, ok := r.id.FirstFreeAddress(r.cursor, req.Serial, &r.taken); ok {
			return free, nil
		}
		return addr, codes.Exhausted(r.id.Range, "run fewer tasks on this overlay, or create it again with the IPAM option size=22 or less")
	case r.taken.Contains(addr) && !r.leases[addr].reserved:
		return addr, codes.Refuse(codes.AddressTaken, "address %s is already in use in overlay subnet %s; choose another", addr, subnet)
	}
	return addr, r.id.CheckUsable(addr)
}

// ReleaseAddress takes an address back, and reports whether the overlay held it. A gateway goes with its subnet.
func (l *Ledger) ReleaseAddress(id state.PoolID, addr netip.Addr) (known bool) {
	r := l.confirm(id)
	if r == nil {
		return false
	}
	if _, held := r.leases[addr]; !held {
		return addr == r.gateway
	}
	l.commit(append(r.revival(), r.addressEvent(state.OpFree, addr))...)
	return true
}

// Release takes a subnet back, and reports whether it was held.
func (l *Ledger) Release(id state.PoolID) (known bool) {
	r := l.confirm(id)
	if r == nil {
		return false
	}
	delete(l.shown, id.Subnet)
	l.commit(r.event(state.OpDrop))
	return true
}
