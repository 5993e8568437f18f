package overlay

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

// A Plan brings the ledger in line with Swarm's records. It restores no record that is gone: the Engine API
// does not show the address that each node has in an overlay, so only a replay can.
type Plan struct {
	Steps []repair.Step

	ledger  *Ledger
	swarm   Swarm
	journal *repair.Journal
	events  []state.Event
	held    []*record // the records that Swarm has shown to be held
}

// PlanRepair compares the ledger with Swarm's records. Started is when the driver or dockerd last started.
func (l *Ledger) PlanRepair(swarm Swarm, journal *repair.Journal, started time.Time) *Plan {
	p := &Plan{ledger: l, swarm: swarm, journal: journal}
	listed := map[state.GrantID][]Network{}
	for _, n := range swarm.Overlays {
		id, _ := state.NewGrantID(n.Subnet, n.Range)
		listed[id] = append(listed[id], n)
	}

	unmatched := maps.Clone(listed)
	for _, r := range l.likeliestFirst() {
		id := r.id.GrantID
		switch {
		case len(unmatched[id]) == 0:
			p.letGo(r)
		case !r.lost():
			unmatched[id] = unmatched[id][1:]
			p.keep(r, listed[id])
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(unmatched), state.GrantID.Compare) {
		for _, n := range unmatched[id] {
			p.reportLost(id, n, started)
		}
	}
	return p
}

// Apply changes the ledger as planned.
func (p *Plan) Apply() {
	p.ledger.commit(p.events...)
	for _, r := range p.held {
		r.confirmed = true
	}
	for _, n := range p.swarm.Overlays {
		id := state.GrantID{Subnet: n.Subnet, Range: cmp.Or(n.Range, n.Subnet)}
		p.ledger.shown[n.Subnet] = !p.journal.Grants[id] // The overlay may have just gone.
	}
}

// likeliestFirst orders the records for matching.
// Of several for one network, the present leader's is in use, or else the latest.
func (l *Ledger) likeliestFirst() []*record {
	var confirmed, doubted []*record
	for _, r := range slices.Backward(l.sorted()) {
		if r.confirmed {
			confirmed = append(confirmed, r)
		} else {
			doubted = append(doubted, r)
		}
	}
	return append(confirmed, doubted...)
}

func (p *Plan) add(step repair.Step) {
	p.Steps = append(p.Steps, step)
}

// keep holds on to a record that Swarm lists, and mends its leases if exactly one network has its subnet.
func (p *Plan) keep(r *record, networks []Network) {
	p.held = append(p.held, r)
	p.events = append(p.events, r.revival()...)
	if n := networks[0]; len(networks) == 1 && !n.Unsure {
		p.reportDoubled(r, n)
		p.restoreLeases(r, n)
		p.freeLeases(r, n)
	}
}

// letGo retires or drops a record that Swarm does not list.
func (p *Plan) letGo(r *record) {
	if p.journal.IsRecent(r.used) {
		if !r.retired {
			p.add(repair.KeepYoungGrant(r.id.Subnet))
		}
		return
	}
	p.events = append(p.events, r.retirement())
	if r.retired {
		return
	}
	reason := "this node no longer leads the Swarm"
	if p.swarm.Leader {
		reason = "no overlay has it"
	}
	p.add(repair.Step{Action: repair.Free, Subnet: r.id.Subnet, Reason: reason})
}

// name names the network, for use inside a sentence.
func (n Network) name() string {
	return "network " + text.Plain(n.Network)
}

// reportLost reports an overlay that has no record, unless it is about to get one or has just gone.
func (p *Plan) reportLost(id state.GrantID, n Network, started time.Time) {
	switch {
	case p.journal.Grants[id] || n.Unsure:
	case p.journal.IsRecent(started):
		p.add(repair.KeepYoungGrant(id.Subnet))
	default:
		reason := "the driver has no record of " + n.name() + ", so it gets no addresses; " + replayAdvice
		p.add(repair.Step{Action: repair.Keep, Subnet: id.Subnet, Reason: reason, Lost: true})
	}
}

func (p *Plan) reportDoubled(r *record, n Network) {
	for _, addr := range n.Doubled {
		if p.journal.Released[addr] { // The address may have passed on while Swarm's records were read.
			continue
		}
		reason := "it is in use twice, on " + n.name() + "; update one of those services with --force"
		p.add(repair.Step{Action: repair.Keep, Subnet: r.id.Subnet, Address: addr, Reason: reason, Doubled: true})
	}
}

// restoreLeases makes up for a replay that the driver has missed some of. It reserves what Swarm shows,
// and suspends the overlay until Swarm has asked for the nodes' addresses, which it does not show.
func (p *Plan) restoreLeases(r *record, n Network) {
	subnet := r.id.Subnet
	var reservations []state.Event
	for _, inUse := range n.InUse {
		for addr := inUse.Addr(); inUse.Contains(addr) && subnet.Contains(addr); addr = addr.Next() {
			if !r.taken.Contains(addr) && !p.journal.Released[addr] {
				reservations = append(reservations, r.addressEvent(state.OpReserve, addr))
			}
		}
	}
	p.events = append(p.events, reservations...)

	missed := "the driver has missed some of the replay of " + n.name()
	switch {
	case len(reservations) == 0 && !r.suspended:
	case n.Partial:
		p.add(repair.Step{
			Action: repair.Keep,
			Subnet: subnet,
			Reason: missed + ", which is too large to repair; " + replayAdvice,
			Lost:   true,
		})
	case p.swarm.NodesReplayed && r.since.Before(p.journal.Began):
		p.events = append(p.events, r.event(state.OpResume))
		p.add(repair.Step{Action: repair.Restore, Subnet: subnet, Reason: "all addresses of " + n.name() + " are known again"})
	default:
		p.events = append(p.events, r.event(state.OpSuspend))
		reason := missed + ", so new tasks wait until all its addresses are known"
		p.add(repair.Step{Action: repair.Restore, Subnet: subnet, Reason: reason, Suspended: true})
	}
}

// freeLeases frees each address that no task or service has, and that can be no node's own. Swarm
// itself leaks the address of a task that is removed while it waits for the driver.
//
// An address has to be missing from two repairs, well apart. Swarm records an address only after it has
// been given, and releases it only after its task has ended, which would hit the next owner.
func (p *Plan) freeLeases(r *record, n Network) {
	const absence = 2 * repair.Grace
	if n.Partial {
		return
	}
	inUse := cidr.SetOf(n.InUse...)
	mayFree := r.freeable(n, inUse)
	for _, addr := range r.addresses() {
		l := r.leases[addr]
		switch {
		case !l.since.Before(p.journal.Began): // Swarm's records may be about the last owner.
		case inUse.Contains(addr):
			l.missing = time.Time{}
			if !l.listed {
				p.events = append(p.events, r.addressEvent(state.OpList, addr))
			}
		case !mayFree(l):
			l.missing = time.Time{}
		case l.missing.IsZero() || p.journal.Began.Sub(l.missing) < absence:
			l.missing = cmp.Or(l.missing, p.ledger.clock())
			p.add(repair.KeepYoung(r.id.Subnet, addr, "it was first found without a task or service under 20 s ago"))
		default:
			p.events = append(p.events, r.addressEvent(state.OpFree, addr))
			p.add(repair.Step{Action: repair.Free, Subnet: r.id.Subnet, Address: addr, Reason: "no task or service has it"})
		}
		r.leases[addr] = l
	}
}

// freeable returns a test for a lease that cannot be a node's own: one that Swarm has shown
// as a task's or a service's, or that was chosen when every node already had its address.
func (r *record) freeable(n Network, inUse *cidr.Set) func(lease) bool {
	tooLate := func(l lease) bool { return n.Nodes == 0 || !n.Joined.IsZero() && l.chosen.After(n.Joined) }
	candidates := 0
	for addr, l := range r.leases {
		if !inUse.Contains(addr) && !l.listed && !tooLate(l) {
			candidates++
		}
	}
	// If the nodes are left too few candidates, a clock has been set.
	return func(l lease) bool { return l.listed || tooLate(l) && candidates >= n.Nodes }
}
