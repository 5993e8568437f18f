package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
)

// repairCluster brings the global address space in line with Swarm's records, and returns the
// overlays that those show to be held. It restores no record that is gone: the Engine API does not show
// the address that each node has in an overlay, so only a replay can.
func (r *repairer) repairCluster(swarm api.SwarmRecords) (held []*overlay) {
	listed := map[state.GrantID][]api.Overlay{}
	for _, n := range swarm.Overlays {
		id, _ := state.NewGrantID(n.Subnet, n.Range)
		listed[id] = append(listed[id], n)
	}
	// Of several overlays for one network, the present leader's is in use, or else is the latest.
	overlays := r.cluster.sorted()
	slices.SortStableFunc(overlays, func(o, p *overlay) int { return compareBools(o.confirmed, p.confirmed) })
	twins := maps.Clone(listed)
	for _, o := range slices.Backward(overlays) {
		id := o.id.GrantID
		switch {
		case len(listed[id]) > 0 && o.lost():
		case len(listed[id]) > 0:
			listed[id], held = listed[id][1:], append(held, o)
			r.events = append(r.events, o.revival()...)
			if n := twins[id][0]; len(twins[id]) == 1 && !n.Unsure {
				r.reportDoubled(o, n)
				r.restoreOverlayLeases(o, n, swarm.NodesReplayed)
				r.freeOverlayLeases(o, n)
			}
		case r.recent(o.used) && !o.retired:
			r.keepYoung(id.Subnet, netip.Addr{}, youngGrant)
		case r.recent(o.used):
		case o.retired:
			r.events = append(r.events, o.retirement())
		default:
			r.events = append(r.events, o.retirement())
			r.step(api.Free, id.Subnet, netip.Addr{}, map[bool]string{true: "no overlay has it", false: "this node no longer leads the Swarm"}[swarm.Leader])
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(listed), state.GrantID.Compare) {
		for _, n := range listed[id] {
			r.noteLost(id, n)
		}
	}
	return held
}

// noteLost reports an overlay that has no record, unless it is about to get one or has just gone.
func (r *repairer) noteLost(id state.GrantID, n api.Overlay) {
	switch {
	case r.journal.grants[id] || n.Unsure:
	case r.recent(r.started):
		r.keepYoung(id.Subnet, netip.Addr{}, youngGrant)
	default:
		r.step(api.Keep, id.Subnet, netip.Addr{}, "the driver has no record of "+networkNames([]string{n.Network})+", so it gets no addresses; "+replayAdvice)
		r.steps[len(r.steps)-1].Lost = true
	}
}

func (r *repairer) reportDoubled(o *overlay, n api.Overlay) {
	for _, addr := range n.Doubled {
		if !r.journal.released[addr] { // It may have passed on while the records were read.
			r.step(api.Keep, o.id.Subnet, addr, "it is in use twice, on "+networkNames([]string{n.Network})+"; update one of those services with --force")
			r.steps[len(r.steps)-1].Doubled = true
		}
	}
}

// restoreOverlayLeases makes up for a replay that the driver has missed some of. It reserves what Swarm
// shows, and suspends the overlay until Swarm has asked for the nodes' addresses, which it does not show.
func (r *repairer) restoreOverlayLeases(o *overlay, n api.Overlay, nodesReplayed bool) {
	before := len(r.events)
	for _, p := range n.InUse {
		for addr := p.Addr(); p.Contains(addr) && o.id.Subnet.Contains(addr); addr = addr.Next() {
			if !o.taken.Contains(addr) && !r.journal.released[addr] {
				r.events = append(r.events, o.event(state.OpReserve, addr))
			}
		}
	}
	name := networkNames([]string{n.Network})
	switch {
	case len(r.events) == before && !o.suspended:
	case n.Partial:
		r.step(api.Keep, o.id.Subnet, netip.Addr{}, "the driver has missed some of the replay of "+name+", which is too large to repair; "+replayAdvice)
		r.steps[len(r.steps)-1].Lost = true
	case nodesReplayed && o.since.Before(r.journal.began):
		r.events = append(r.events, o.event(state.OpResume, netip.Addr{}))
		r.step(api.Restore, o.id.Subnet, netip.Addr{}, "all addresses of "+name+" are known again")
	default:
		r.events = append(r.events, o.event(state.OpSuspend, netip.Addr{}))
		r.step(api.Restore, o.id.Subnet, netip.Addr{}, "the driver has missed some of the replay of "+name+", so new tasks wait until all its addresses are known")
		r.steps[len(r.steps)-1].Suspended = true
	}
}

// freeOverlayLeases frees what no task or service has, and can be no node's own address. Swarm
// itself leaks the address of a task that is removed while it waits for the driver.
//
// An address has to be missing from two repairs, well apart. Swarm records it only after it has
// been given, and releases it only after its task has ended, which would hit the next owner.
func (r *repairer) freeOverlayLeases(o *overlay, n api.Overlay) {
	const absence = 2 * api.Grace
	if n.Partial {
		return
	}
	inUse := cidr.SetOf(n.InUse...)
	mayFree := o.freeable(n, inUse)
	for _, addr := range slices.SortedFunc(maps.Keys(o.leases), netip.Addr.Compare) {
		l := o.leases[addr]
		switch {
		case !l.since.Before(r.journal.began): // The records may be about its last owner.
		case inUse.Contains(addr):
			l.missing = time.Time{}
			if !l.listed {
				r.events = append(r.events, o.event(state.OpList, addr))
			}
		case !mayFree(l):
			l.missing = time.Time{}
		case l.missing.IsZero() || r.journal.began.Sub(l.missing) < absence:
			l.missing = cmp.Or(l.missing, r.now)
			r.keepYoung(o.id.Subnet, addr, "it was first found without a task or service under 20 s ago")
		default:
			r.events = append(r.events, o.event(state.OpFree, addr))
			r.step(api.Free, o.id.Subnet, addr, "no task or service has it")
		}
		o.leases[addr] = l
	}
}

// freeable returns a test for a lease that cannot be a node's own: one that Swarm has shown
// as a task's or a service's, or that was chosen when every node already had its address.
func (o *overlay) freeable(n api.Overlay, inUse *cidr.Set) func(overlayLease) bool {
	tooLate := func(l overlayLease) bool { return n.Nodes == 0 || !n.Joined.IsZero() && l.chosen.After(n.Joined) }
	candidates := 0
	for addr, l := range o.leases {
		if !inUse.Contains(addr) && !l.listed && !tooLate(l) {
			candidates++
		}
	}
	// If that leaves the nodes too few, a clock has been set.
	return func(l overlayLease) bool { return l.listed || tooLate(l) && candidates >= n.Nodes }
}

// addPart takes a node's part of an overlay. It keeps what is on record from being freed, and
// restores nothing, since a node is given what it asks for with or without a record.
func (r *repairer) addPart(s api.EngineSubnet) {
	id, _ := state.NewGrantID(s.Subnet, s.Range)
	c := cmp.Or(r.parts[id], &claim{inUse: map[netip.Addr]bool{}})
	for _, addr := range s.InUse {
		c.inUse[addr] = true
	}
	c.names, c.unlisted = append(c.names, s.Network), c.unlisted+s.Unlisted
	r.parts[id] = c
}

func (r *repairer) isPart(e *entry) bool {
	return e.Overlay && r.parts[e.ID] != nil && r.claims[e.ID] == nil
}

// freeFormerHolders frees the holds on a node's part that a killed engine left. Its successor
// has asked again, so the latest are the live ones.
func (r *repairer) freeFormerHolders(e *entry, c *claim) {
	switch surplus := len(e.Holders) - len(c.names); {
	case surplus <= 0 || !r.isPart(e):
	case r.journal.grants[e.ID] || r.recent(e.Since):
		r.keepYoung(e.ID.Subnet, netip.Addr{}, youngGrant)
	default:
		record := e.Grant
		record.Holders = slices.Clone(record.Holders[surplus:])
		assignGateways(record.Holders, e.Gateways())
		r.change.Put.Grants = append(r.change.Put.Grants, record)
		r.step(api.Free, e.ID.Subnet, netip.Addr{}, overcounted(e.Grant, c))
	}
}
