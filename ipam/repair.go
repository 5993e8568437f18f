package ipam

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A repair works out the change that brings the state in line with the engine.
type repair struct {
	alloc   *Allocator // It is only read.
	held    *ledger
	now     time.Time
	journal *journal
	snap    *host.Snapshot
	own     map[netip.Addr]bool
	claims  map[state.GrantID]*claim
	parts   map[state.GrantID]*claim // of overlays, on this node
	users   map[netip.Addr][]string  // the networks that have each address
	unsure  []netip.Prefix
	// unattended is as in the request.
	unattended bool

	change state.Change
	events []state.Event
	steps  []api.Step
}

// RepairQuery says what a snapshot must hold for Repair: the next hops on each LAN,
// and all that a network may have been allowed to overlap.
func (a *Allocator) RepairQuery(s settings.Settings, req api.RepairRequest) host.Query {
	query := host.Query{Settings: s, Granted: a.Query(s).Granted}
	for _, claimed := range req.Subnets {
		subnet := claimed.Subnet.Masked()
		if subnet.IsValid() && (claimed.LAN || Network{Options: claimed.Options}.mayOverlap(subnet, s)) {
			query.Areas = append(query.Areas, subnet)
		}
	}
	return query
}

// Repair frees what has leaked and restores what was lost, in one change. Snap
// must be fresh, and taken with RepairQuery.
func (a *Allocator) Repair(req api.RepairRequest, snap *host.Snapshot) ([]api.Step, error) {
	if !a.Issued(req.Token) {
		return nil, api.Refuse(api.RepairOvertaken, "the plugin was restarted or repaired since this repair began, so nothing was changed; %s again", repairCommand)
	}
	r := &repair{
		alloc: a, held: a.local, now: a.cfg.Now(), journal: a.repairs[req.Token], snap: snap, own: snap.Own(),
		claims: map[state.GrantID]*claim{}, parts: map[state.GrantID]*claim{},
		users: map[netip.Addr][]string{}, unsure: req.Unsure, unattended: req.Unattended, steps: []api.Step{},
	}
	for _, subnet := range req.Subnets {
		if err := r.addClaim(subnet); err != nil {
			return nil, err
		}
	}
	for _, e := range a.local.sorted() {
		if c := cmp.Or(r.claims[e.ID], r.parts[e.ID]); c == nil {
			r.freeGrant(e)
		} else {
			r.freeLeases(e, c)
			r.freeFormerHolders(e, c)
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(r.claims), state.GrantID.Compare) {
		if r.repairGrant(id) {
			r.restoreLeases(id)
		}
	}
	var held []*overlay
	if req.Swarm != nil {
		held = r.repairCluster(*req.Swarm)
	}
	if req.DryRun {
		return r.steps, nil
	}
	a.record(r.events...)
	for _, o := range held {
		o.confirmed = true
	}

	mended := !r.change.Empty()
	if meta := a.meta; meta.SetAside != "" || !meta.Reconciled {
		meta.SetAside, meta.Reconciled = "", true
		r.change.Put.Meta = &meta
	}
	a.commit(r.change)
	delete(a.repairs, req.Token)
	if mended {
		clear(a.repairs) // Their journals know nothing of this change.
	}
	return r.steps, nil
}

func (r *repair) step(action api.Action, subnet netip.Prefix, addr netip.Addr, reason string) {
	r.steps = append(r.steps, api.Step{Action: action, Subnet: subnet, Address: addr, Reason: reason})
}

// keepYoung keeps something for a reason that time alone removes.
func (r *repair) keepYoung(subnet netip.Prefix, addr netip.Addr, reason string) {
	r.steps = append(r.steps, api.Step{Action: api.Keep, Subnet: subnet, Address: addr, Reason: reason + "; repair again later", Young: true})
}

const youngGrant = "it was in use under 10 s ago"

func (r *repair) recent(since time.Time) bool {
	return r.journal.began.Sub(since) < api.Grace
}

// doubt says why something of e's that the engine does not list must stay.
func (r *repair) doubt(e *entry) string {
	if slices.ContainsFunc(r.unsure, func(shown netip.Prefix) bool { return api.CouldBe(shown, e.ID.Subnet) }) {
		return "it may belong to a network that cannot be matched for certain"
	}
	if r.unattended && !r.isPart(e) && r.beingMade(e) {
		return "its network may still be in the making"
	}
	return ""
}

// beingMade reports whether a network that holds e may be missing from the records
// only because the engine is slow. Nothing in the Engine API waits for a create.
func (r *repair) beingMade(e *entry) bool {
	const patience = 10 * time.Minute
	c := r.claims[e.ID]
	return (c == nil || len(c.names) < len(e.Holders)) && slices.ContainsFunc(e.Holders, func(h state.Holder) bool { return h.New }) &&
		e.Since.After(r.alloc.started) && r.now.Sub(e.Since) < patience
}

func (r *repair) freeGrant(e *entry) {
	subnet, leases := e.ID.Subnet, r.held.leasesOf(e)
	busy := func(l state.Lease) bool { return r.journal.addrs[l.Addr] || r.recent(l.Since) }
	// The host's place on a LAN says nothing about a network on that LAN.
	link := slices.IndexFunc(r.snap.Addresses, func(own host.Address) bool { return subnet.Contains(own.Addr) && (e.Bridged() || own.Container) })
	switch {
	case link >= 0:
		r.step(api.Keep, subnet, netip.Addr{},
			fmt.Sprintf("no network has it, but it is still on interface %s; if that is a leftover, delete it and repair again", text.Plain(r.snap.Addresses[link].Link)))
	case r.journal.grants[e.ID] || r.recent(e.Since) || slices.ContainsFunc(leases, busy):
		r.keepYoung(subnet, netip.Addr{}, youngGrant)
	case r.doubt(e) != "":
		r.step(api.Keep, subnet, netip.Addr{}, r.doubt(e))
	default:
		r.change.Delete.Grants = append(r.change.Delete.Grants, e.Grant)
		r.change.Delete.Leases = append(r.change.Delete.Leases, leases...)
		r.step(api.Free, subnet, netip.Addr{}, "no network has it")
	}
}

func (r *repair) freeLeases(e *entry, c *claim) {
	unclaimed := slices.DeleteFunc(r.held.leasesOf(e), func(l state.Lease) bool {
		return !l.Held && l.Use != state.UseKept || c.inUse[l.Addr] || r.journal.addrs[l.Addr]
	})
	if len(unclaimed) <= c.unlisted {
		return
	}
	for _, l := range unclaimed {
		switch {
		case r.recent(l.Since):
			r.keepYoung(e.ID.Subnet, l.Addr, "it was given out under 10 s ago")
		case r.own[l.Addr]:
			r.step(api.Keep, e.ID.Subnet, l.Addr, "no container has it, but it is still on a host interface")
		case r.doubt(e) != "":
			r.step(api.Keep, e.ID.Subnet, l.Addr, r.doubt(e))
		default:
			free(&r.change, l)
			r.step(api.Free, e.ID.Subnet, l.Addr, "no container has it")
		}
	}
}

// repairGrant brings one grant's record in line, and reports whether it then exists.
func (r *repair) repairGrant(id state.GrantID) bool {
	c, e := r.claims[id], r.held.grants[id]
	if r.journal.grants[id] {
		return e != nil
	}
	record := state.Grant{ID: id, LAN: c.lan}
	if e != nil {
		record = e.Grant
	} else if !c.lan {
		record.Tolerated = tolerated(Judge(c.network, ViewOf(r.snap)))
	}
	record, _, _ = r.alloc.withNeighbours(record, r.snap)
	before, mayFree := len(r.steps), e != nil && !r.recent(e.Since) && r.doubt(e) == ""

	holders, surplus := slices.Clone(record.Holders), len(record.Holders)-len(c.names)
	if surplus < 0 {
		holders = append(holders, make([]state.Holder, -surplus)...)
		r.step(api.Restore, id.Subnet, netip.Addr{}, c.networks()+" has it")
	} else if surplus > 0 && mayFree {
		holders = make([]state.Holder, len(c.names)) // The engine does not show whose tags are left.
		r.step(api.Free, id.Subnet, netip.Addr{}, overcounted(record, c))
	}
	if assignGateways(holders, r.gateways(record, c, mayFree)); len(r.steps) > before || record.Overlay {
		record.Overlay = false
		record.Holders, record.Since = holders, cmp.Or(record.Since, r.now)
		r.change.Put.Grants = append(r.change.Put.Grants, record)
	}
	return true
}

func overcounted(record state.Grant, c *claim) string {
	return fmt.Sprintf("it was counted for %d networks, and only %s has it", len(record.Holders), c.networks())
}

// gateways returns those that a grant should have, the surest first.
func (r *repair) gateways(record state.Grant, c *claim, mayFree bool) []netip.Addr {
	subnet, wanted, spare := record.ID.Subnet, slices.Clone(c.gateways), record.Gateways()
	for _, gateway := range wanted {
		if i := slices.Index(spare, gateway); i >= 0 {
			spare = slices.Delete(spare, i, i+1)
		} else {
			r.step(api.Restore, subnet, gateway, "it is the gateway of "+c.networks())
		}
	}
	for mayFree && len(spare) > c.hidden && !r.own[spare[0]] {
		r.step(api.Free, subnet, spare[0], "no network has it as its gateway")
		spare = spare[1:]
	}
	// A lost gateway that the engine hides is the one that we would have given.
	if guess := cmp.Or(record.Router, dynamic(record.ID).From()); subnet.Contains(guess) && !c.inUse[guess] {
		for range min(c.hidden-len(spare), len(c.names)-len(record.Holders)) {
			r.step(api.Restore, subnet, guess, "it is the gateway of "+c.networks())
			spare = append(spare, guess)
		}
	}
	return append(wanted, spare...)
}

// assignGateways gives the holders these gateways and no others. Each stays where it is.
func assignGateways(holders []state.Holder, gateways []netip.Addr) {
	for i, h := range holders {
		if at := slices.Index(gateways, h.Gateway); at >= 0 {
			gateways = slices.Delete(gateways, at, at+1)
		} else {
			holders[i].Gateway = netip.Addr{}
		}
	}
	for i, h := range slices.Backward(holders) { // Restored holders come last.
		if withoutGateway(h) && len(gateways) > 0 {
			holders[i].Gateway, gateways = gateways[0], gateways[1:]
		}
	}
}

func (r *repair) restoreLeases(id state.GrantID) {
	c := r.claims[id]
	addrs := slices.AppendSeq(slices.Collect(maps.Keys(c.inUse)), maps.Keys(c.fixed))
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, addr := range slices.Compact(addrs) {
		if r.journal.addrs[addr] || !id.Subnet.Contains(addr) {
			continue
		}
		l, recorded := r.held.leases[addr]
		record := state.Lease{Addr: addr, Pool: state.PoolID{GrantID: id}, Held: c.inUse[addr], Fixed: c.fixed[addr] || l.fixed, Boot: r.alloc.cfg.Boot, Since: r.now}
		switch users := r.users[addr]; {
		case !record.Held && (recorded || len(users) > 0 || r.held.gateways[addr] > 0):
			continue
		case !record.Held:
			if r.held.grants[id] == nil { // Otherwise nothing is lost: the container has never run.
				r.step(api.Restore, id.Subnet, addr, "a stopped container of "+c.networks()+" asks for it")
			}
		case len(users) > 1:
			r.step(api.Keep, id.Subnet, addr, fmt.Sprintf("it is in use twice, on %s; restart one of those containers, or give it another address, and repair again", networkNames(users)))
			r.steps[len(r.steps)-1].Doubled = true
			if record.Use = state.UseDoubled; l.use == record.Use {
				continue
			}
		case l.held && l.owner.ID == id:
			// Learning what has the address mends nothing, so it takes no step.
			if record.Use = c.use(addr); l.use == record.Use || record.Use == state.UseUnsure && l.use != state.UseDoubled {
				continue
			}
			if record.Since = l.record(addr).Since; l.use != state.UseDoubled {
				record.Pool.Tag = l.tag
			}
		default:
			record.Use = c.use(addr)
			r.step(api.Restore, id.Subnet, addr, c.networks()+" uses it")
		}
		r.change.Put.Leases = append(r.change.Put.Leases, record)
	}
}
