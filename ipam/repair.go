package ipam

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/overlay"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A repairer works out the change that brings the state in line with dockerd.
type repairer struct {
	*Allocator // It is only read.
	req        RepairRequest
	now        time.Time
	journal    *repair.Journal
	snap       *Snapshot
	own        map[netip.Addr]bool
	claims     map[state.GrantID]*claim
	parts      map[state.GrantID]*claim // of overlays, on this node
	users      map[netip.Addr][]string  // the networks that have each address
	unsure     []netip.Prefix

	change state.Change

	steps []repair.Step
}

// RepairQuery says what a snapshot must hold for Repair: the next hops on each LAN,
// and all that a network may have been allowed to overlap.
func (a *Allocator) RepairQuery(policy Policy, req RepairRequest) Query {
	query := policy.Query()
	query.Granted = a.Query(policy).Granted
	for _, claimed := range req.Subnets {
		subnet := claimed.Subnet.Masked()
		if subnet.IsValid() && (claimed.LAN || Network{Options: claimed.Options}.mayOverlap(subnet, policy)) {
			query.Areas = append(query.Areas, subnet)
		}
	}
	return query
}

// Repair frees what has leaked and restores what was lost, in one change. Snap
// must be fresh, and taken with RepairQuery.
func (a *Allocator) Repair(req RepairRequest, snap *Snapshot) ([]repair.Step, error) {
	if !a.Issued(req.Token) {
		return nil, codes.Refuse(codes.RepairOvertaken,
			"the plugin was restarted or repaired since this repair began, so nothing was changed; %s again", codes.RepairAdvice)
	}
	r := &repairer{
		Allocator: a,
		req:       req,
		now:       a.clock(),
		journal:   a.repairs[req.Token],
		snap:      snap,
		own:       snap.Own(),
		claims:    map[state.GrantID]*claim{},
		parts:     map[state.GrantID]*claim{},
		users:     map[netip.Addr][]string{},
		unsure:    req.Unsure,
		steps:     []repair.Step{},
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
	if req.Swarm != nil {
		plan := a.leader.PlanRepair(*req.Swarm, r.journal, a.started)
		r.steps = append(r.steps, plan.Steps...)
		if !req.DryRun {
			plan.Apply()
		}
	}
	if req.DryRun {
		return r.steps, nil
	}
	mended := !r.change.Empty()
	if meta := a.meta; meta.SetAside != "" || !meta.Reconciled {
		meta.SetAside = ""
		meta.Reconciled = true
		r.change.Put.Meta = &meta
	}
	a.commit(r.change)
	delete(a.repairs, req.Token)
	if mended {
		clear(a.repairs) // Their journals know nothing of this change.
	}
	return r.steps, nil
}

func (r *repairer) step(action repair.Action, subnet netip.Prefix, addr netip.Addr, reason string) {
	r.steps = append(r.steps, repair.Step{Action: action, Subnet: subnet, Address: addr, Reason: reason})
}

// doubt says why something of e's that dockerd does not list must stay.
func (r *repairer) doubt(e *entry) string {
	if slices.ContainsFunc(r.unsure, func(shown netip.Prefix) bool { return CouldBe(shown, e.ID.Subnet) }) {
		return "it may belong to a network that cannot be matched for certain"
	}
	if r.req.Unattended && !r.isPart(e) && r.beingMade(e) {
		return "its network may still be in the making"
	}
	return ""
}

// beingMade reports whether a network that holds e may be missing from the records
// only because dockerd is slow. Nothing in the Engine API waits for a create.
func (r *repairer) beingMade(e *entry) bool {
	const patience = 10 * time.Minute
	c := r.claims[e.ID]
	isUnlisted := c == nil || len(c.names) < len(e.Holders)
	hasNewHolder := slices.ContainsFunc(e.Holders, func(h state.Holder) bool { return h.New })
	isRecent := e.Since.After(r.started) && r.now.Sub(e.Since) < patience
	return isUnlisted && hasNewHolder && isRecent
}

func (r *repairer) freeGrant(e *entry) {
	subnet, leases := e.ID.Subnet, r.local.leasesOf(e)
	busy := func(l state.Lease) bool { return r.journal.Addrs[l.Addr] || r.journal.IsRecent(l.Since) }
	// The host's place on a LAN says nothing about a network on that LAN.
	link := slices.IndexFunc(r.snap.Addresses, func(own host.Address) bool {
		return subnet.Contains(own.Addr) && (e.Bridged() || own.Container)
	})
	switch {
	case link >= 0:
		r.step(repair.Keep, subnet, netip.Addr{},
			fmt.Sprintf("no network has it, but it is still on interface %s; if that is a leftover, delete it and repair again",
				text.Plain(r.snap.Addresses[link].Link)))
	case r.journal.Grants[e.ID] || r.journal.IsRecent(e.Since) || slices.ContainsFunc(leases, busy):
		r.steps = append(r.steps, repair.KeepYoungGrant(subnet))
	case r.doubt(e) != "":
		r.step(repair.Keep, subnet, netip.Addr{}, r.doubt(e))
	default:
		r.change.Delete.Grants = append(r.change.Delete.Grants, e.Grant)
		r.change.Delete.Leases = append(r.change.Delete.Leases, leases...)
		r.step(repair.Free, subnet, netip.Addr{}, "no network has it")
	}
}

func (r *repairer) freeLeases(e *entry, c *claim) {
	unclaimed := slices.DeleteFunc(r.local.leasesOf(e), func(l state.Lease) bool {
		return !l.Held && l.Use != state.UseKept || c.inUse[l.Addr] || r.journal.Addrs[l.Addr]
	})
	if len(unclaimed) <= c.unlisted {
		return
	}
	for _, l := range unclaimed {
		switch {
		case r.journal.IsRecent(l.Since):
			r.steps = append(r.steps, repair.KeepYoung(e.ID.Subnet, l.Addr, "it was given out under 10 s ago"))
		case r.own[l.Addr]:
			r.step(repair.Keep, e.ID.Subnet, l.Addr, "no container has it, but it is still on a host interface")
		case r.doubt(e) != "":
			r.step(repair.Keep, e.ID.Subnet, l.Addr, r.doubt(e))
		default:
			free(&r.change, l)
			r.step(repair.Free, e.ID.Subnet, l.Addr, "no container has it")
		}
	}
}

// repairGrant brings one grant's record in line, and reports whether it then exists.
func (r *repairer) repairGrant(id state.GrantID) bool {
	c, e := r.claims[id], r.local.grants[id]
	if r.journal.Grants[id] {
		return e != nil
	}
	record := state.Grant{ID: id, LAN: c.lan}
	if e != nil {
		record = e.Grant
	} else if !c.lan {
		record.Tolerated = tolerated(Judge(c.network, ViewOf(r.snap)))
	}
	record, _, _ = r.withNeighbours(record, r.snap)
	before := len(r.steps)
	mayFree := e != nil && !r.journal.IsRecent(e.Since) && r.doubt(e) == ""

	holders := slices.Clone(record.Holders)
	surplus := len(record.Holders) - len(c.names)
	if surplus < 0 {
		holders = append(holders, make([]state.Holder, -surplus)...)
		r.step(repair.Restore, id.Subnet, netip.Addr{}, c.networks()+" has it")
	} else if surplus > 0 && mayFree {
		holders = make([]state.Holder, len(c.names)) // dockerd does not show whose tags are left.
		r.step(repair.Free, id.Subnet, netip.Addr{}, overcounted(record, c))
	}
	assignGateways(holders, r.gateways(record, c, mayFree))
	if len(r.steps) > before || record.Overlay {
		record.Overlay = false
		record.Holders = holders
		record.Since = cmp.Or(record.Since, r.now)
		r.change.Put.Grants = append(r.change.Put.Grants, record)
	}
	return true
}

func overcounted(record state.Grant, c *claim) string {
	return fmt.Sprintf("it was counted for %d networks, and only %s has it", len(record.Holders), c.networks())
}

// gateways returns the gateways that a grant should have, the surest first.
func (r *repairer) gateways(record state.Grant, c *claim, mayFree bool) []netip.Addr {
	subnet := record.ID.Subnet
	wanted := slices.Clone(c.gateways)
	spare := record.Gateways()
	for _, gateway := range wanted {
		if i := slices.Index(spare, gateway); i >= 0 {
			spare = slices.Delete(spare, i, i+1)
		} else {
			r.step(repair.Restore, subnet, gateway, "it is the gateway of "+c.networks())
		}
	}
	for mayFree && len(spare) > c.hidden && !r.own[spare[0]] {
		r.step(repair.Free, subnet, spare[0], "no network has it as its gateway")
		spare = spare[1:]
	}
	// A lost gateway that dockerd hides is the one that we would have given.
	if guess := cmp.Or(record.Router, record.ID.Dynamic().From()); subnet.Contains(guess) && !c.inUse[guess] {
		for range min(c.hidden-len(spare), len(c.names)-len(record.Holders)) {
			r.step(repair.Restore, subnet, guess, "it is the gateway of "+c.networks())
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
			holders[i].Gateway = gateways[0]
			gateways = gateways[1:]
		}
	}
}

func (r *repairer) restoreLeases(id state.GrantID) {
	c := r.claims[id]
	addrs := slices.AppendSeq(slices.Collect(maps.Keys(c.inUse)), maps.Keys(c.fixed))
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, addr := range slices.Compact(addrs) {
		if r.journal.Addrs[addr] || !id.Subnet.Contains(addr) {
			continue
		}
		l, recorded := r.local.leases[addr]
		record := state.Lease{
			Addr:  addr,
			Pool:  state.PoolID{GrantID: id},
			Held:  c.inUse[addr],
			Fixed: c.fixed[addr] || l.fixed,
			Boot:  r.boot,
			Since: r.now,
		}
		switch users := r.users[addr]; {
		case !record.Held && (recorded || len(users) > 0 || r.local.gateways[addr] > 0):
			continue
		case !record.Held:
			if r.local.grants[id] == nil { // Otherwise nothing is lost: the container has never run.
				r.step(repair.Restore, id.Subnet, addr, "a stopped container of "+c.networks()+" asks for it")
			}
		case len(users) > 1:
			r.step(repair.Keep, id.Subnet, addr,
				fmt.Sprintf("it is in use twice, on %s; restart one of those containers, or give it another address, and repair again",
					networkNames(users)))
			r.steps[len(r.steps)-1].Doubled = true
			record.Use = state.UseDoubled
			if l.use == record.Use {
				continue
			}
		case l.held && l.owner.ID == id:
			// Learning what has the address mends nothing, so it takes no step.
			record.Use = c.use(addr)
			if l.use == record.Use || record.Use == state.UseUnsure && l.use != state.UseDoubled {
				continue
			}
			record.Since = l.record(addr).Since
			if l.use != state.UseDoubled {
				record.Pool.Tag = l.tag
			}
		default:
			record.Use = c.use(addr)
			r.step(repair.Restore, id.Subnet, addr, c.networks()+" uses it")
		}
		r.change.Put.Leases = append(r.change.Put.Leases, record)
	}
}

// A claim is what dockerd's records say of one grant.
type claim struct {
	names    []string
	gateways []netip.Addr
	hidden   int // how many further gateways dockerd asked for, and does not show
	unlisted int // how many endpoints it has, and does not show
	lan      bool
	network  Network // the first, for Judge

	inUse, fixed map[netip.Addr]bool
	auxiliary    map[netip.Addr]bool // nil if the records do not say
}

func networkNames(names []string) string {
	return "network " + text.Plain(strings.Join(names, ", "))
}

func (c *claim) networks() string { return networkNames(c.names) }

// use returns the use of an address that is in use once.
func (c *claim) use(addr netip.Addr) state.Use {
	switch {
	case c.auxiliary[addr]:
		return state.UseAuxiliary
	case c.auxiliary == nil && c.fixed[addr]:
		return state.UseUnsure
	}
	return state.UseContainer
}

func (r *repairer) addClaim(s NetworkSubnet) error {
	if !s.Subnet.IsValid() {
		return fmt.Errorf("network %s has no subnet in this repair request", text.Quote(s.Network))
	}
	if s.Overlay {
		r.addPart(s)
		return nil
	}
	s = s.Completed(r.snap.Addresses)
	if s.Subnet.Addr().IsUnspecified() {
		r.unsure = append(r.unsure, s.Subnet)
		r.step(repair.Keep, s.Subnet, netip.Addr{}, fmt.Sprintf(
			"Docker does not show the subnet of network %s; if its containers cannot start, create it again", text.Plain(s.Network)))
		return nil
	}
	id, err := state.NewGrantID(s.Subnet, s.Range)
	if err != nil {
		return fmt.Errorf("network %s: %w", text.Quote(s.Network), err)
	}
	c := r.claims[id]
	if c == nil {

		c = &claim{
			lan: s.LAN,
			network: Network{
				Subnet:  id.Subnet,
				Options: s.Options,
				Current: []netip.Prefix{id.Subnet},
				Bridges: []string{s.Bridge},
				Fixed:   s.Addresses(),
			},
			inUse: map[netip.Addr]bool{},
			fixed: map[netip.Addr]bool{},
		}
		r.claims[id] = c
		if s.Auxiliary != nil {
			c.auxiliary = map[netip.Addr]bool{}
		}
	}
	c.names = append(c.names, s.Network)
	if id.Subnet.Contains(s.Gateway) {
		c.gateways = append(c.gateways, s.Gateway)
	} else if !s.NoGateway {
		c.hidden++
	}

	counted := map[netip.Addr]bool{}
	for _, addr := range s.InUse {
		// dockerd can list a dead endpoint beside the live one that took its address.
		if !counted[addr] || slices.Contains(s.Auxiliary, addr) {
			r.users[addr] = append(r.users[addr], s.Network)
		}
		c.inUse[addr] = true
		counted[addr] = true
	}
	for _, addr := range s.Fixed {
		c.fixed[addr] = true
	}
	for _, addr := range s.Auxiliary {
		if c.auxiliary != nil {
			c.auxiliary[addr] = true
		}
	}
	return nil
}

// BeginRepair starts a journal. Call it before reading dockerd's records.
func (a *Allocator) BeginRepair() repair.Token {
	return a.repairs.Begin(a.clock())
}

// Issued reports whether token names a repair of this allocator's.
func (a *Allocator) Issued(token repair.Token) bool {
	return a.repairs.Has(token, a.clock())
}

// A RepairRequest holds dockerd's records, read after the token was issued.
type RepairRequest struct {
	Token   repair.Token    `json:"token"`
	DryRun  bool            `json:"dry_run"`
	Subnets []NetworkSubnet `json:"subnets"`
	// Unsure holds the subnets of networks whose driver may or may not be this
	// plugin.
	Unsure []netip.Prefix `json:"unsure,omitempty"`
	// Swarm is nil if it is not known what a Swarm holds. All of that is then left alone.
	Swarm *overlay.Swarm `json:"swarm,omitempty"`
	// Unattended says that no person has judged dockerd to be at rest.
	Unattended bool `json:"unattended,omitempty"`
}
