package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
)

// repairCluster brings the global address space in line with Swarm's records, and returns the
// overlays that those show to be held. It restores nothing: the Engine API does not show the address
// that each node has in an overlay, so only a replay can.
func (r *repair) repairCluster(swarm api.SwarmRecords) (held []*overlay) {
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
		case len(listed[id]) > 0:
			listed[id], held = listed[id][1:], append(held, o)
			r.events = append(r.events, o.revival()...)
			if len(twins[id]) == 1 {
				r.freeOverlayLeases(o, twins[id][0])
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
func (r *repair) noteLost(id state.GrantID, n api.Overlay) {
	switch {
	case r.journal.grants[id] || n.Unsure:
	case r.recent(r.started):
		r.keepYoung(id.Subnet, netip.Addr{}, youngGrant)
	default:
		r.step(api.Keep, id.Subnet, netip.Addr{}, "the driver has no record of "+networkNames([]string{n.Network})+", so it gets no addresses; "+replayAdvice)
		r.steps[len(r.steps)-1].Lost = true
	}
}

// freeOverlayLeases frees what no task or service has, and can be no node's own address. Swarm
// itself leaks the address of a task that is removed while it waits for the driver.
//
// An address has to be missing from two repairs, well apart. Swarm records it only after it has
// been given, and releases it only after its task has ended, which would hit the next owner.
func (r *repair) freeOverlayLeases(o *overlay, n api.Overlay) {
	const absence = 2 * api.Grace
	if n.Partial || n.Unsure {
		return
	}
	inUse := ranges.Of(n.InUse...)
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
func (o *overlay) freeable(n api.Overlay, inUse *ranges.Set) func(overlayLease) bool {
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
func (r *repair) addPart(s api.EngineSubnet) {
	id, _ := state.NewGrantID(s.Subnet, s.Range)
	c := cmp.Or(r.parts[id], &claim{inUse: map[netip.Addr]bool{}})
	for _, addr := range s.InUse {
		c.inUse[addr] = true
	}
	c.names, c.unlisted = append(c.names, s.Network), c.unlisted+s.Unlisted
	r.parts[id] = c
}

func (r *repair) isPart(e *entry) bool {
	return e.Overlay && r.parts[e.ID] != nil && r.claims[e.ID] == nil
}

// freeFormerHolders frees the holds on a node's part that a killed engine left. Its successor
// has asked again, so the latest are the live ones.
func (r *repair) freeFormerHolders(e *entry, c *claim) {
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
