package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
	"safe-ipam/internal/text"
)

// grace is how long the engine may take to record what it was given.
const grace = 10 * time.Second

// A claim is what the engine's records say of one grant.
type claim struct {
	names    []string
	gateways []netip.Addr // fewer than names if the engine does not show them all
	lan      bool
	inUse    map[netip.Addr]bool
	fixed    map[netip.Addr]bool
}

func (c *claim) networks() string {
	return "network " + text.Plain(strings.Join(c.names, ", "))
}

// A repair works out the change that brings the state in line with the engine.
type repair struct {
	held    *ledger
	boot    state.Boot
	now     time.Time
	journal *journal
	snap    *host.Snapshot
	own     map[netip.Addr]bool
	claims  map[state.GrantID]*claim
	unsure  []netip.Prefix

	change state.Change
	steps  []api.Step
}

// Repair frees what has leaked and restores what was lost, in one change. Snap
// must be fresh, and have the request's subnets in its focus.
func (a *Allocator) Repair(req api.RepairRequest, snap *host.Snapshot) ([]api.Step, error) {
	if !a.Issued(req.Token) {
		return nil, errors.New("the plugin was restarted or repaired since this repair began, so nothing was changed; " + repairCommand + " again")
	}
	r := &repair{
		held: a.local, boot: a.cfg.Boot, now: a.cfg.Now(), journal: a.repairs[req.Token], snap: snap, own: snap.Own(),
		claims: map[state.GrantID]*claim{}, unsure: req.Unsure, steps: []api.Step{},
	}
	for _, subnet := range req.Subnets {
		if err := r.addClaim(subnet); err != nil {
			return nil, err
		}
	}
	for _, e := range a.local.sorted() {
		if r.claims[e.ID] == nil {
			r.freeGrant(e)
		} else {
			r.freeLeases(e)
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(r.claims), state.GrantID.Compare) {
		if r.mendGrant(id) {
			r.restoreLeases(id)
		}
	}
	if req.DryRun {
		return r.steps, nil
	}

	if meta := a.meta; meta.SetAside != "" {
		meta.SetAside = ""
		r.change.Put.Meta = &meta
	}
	if err := a.commit(r.change); err != nil {
		return nil, err
	}
	delete(a.repairs, req.Token)
	if !r.change.Empty() {
		clear(a.repairs) // Their journals know nothing of this change.
	}
	return r.steps, nil
}

func (r *repair) step(action api.Action, subnet netip.Prefix, addr netip.Addr, reason string) {
	r.steps = append(r.steps, api.Step{Action: action, Subnet: subnet, Address: addr, Reason: reason})
}

func (r *repair) addClaim(s api.EngineSubnet) error {
	if !s.Subnet.IsValid() {
		return fmt.Errorf("network %s has no subnet in this repair request", text.Quote(s.Network))
	}
	if s = s.Completed(r.snap.Addresses); s.Subnet.Addr().IsUnspecified() {
		r.unsure = append(r.unsure, s.Subnet)
		r.step(api.Keep, s.Subnet, netip.Addr{}, fmt.Sprintf("Docker does not show the subnet of network %s; if its containers cannot start, create it again", text.Plain(s.Network)))
		return nil
	}
	id, err := state.NewGrantID(s.Subnet, s.Range)
	if err != nil {
		return fmt.Errorf("network %s: %w", text.Quote(s.Network), err)
	}
	c := r.claims[id]
	if c == nil {
		c = &claim{lan: s.LAN, inUse: map[netip.Addr]bool{}, fixed: map[netip.Addr]bool{}}
		r.claims[id] = c
	}
	c.names = append(c.names, s.Network)
	if id.Subnet.Contains(s.Gateway) {
		c.gateways = append(c.gateways, s.Gateway)
	}
	for _, addr := range s.InUse {
		c.inUse[addr] = true
	}
	for _, addr := range s.Fixed {
		c.fixed[addr] = true
	}
	return nil
}

func (r *repair) recent(since time.Time) bool {
	return r.journal.began.Sub(since) < grace
}

// doubt says why something of e's that the engine does not list must stay.
func (r *repair) doubt(e *entry) string {
	if slices.ContainsFunc(r.unsure, func(shown netip.Prefix) bool { return api.CouldBe(shown, e.ID.Subnet) }) {
		return "it may belong to a network that cannot be matched for certain"
	}
	return ""
}

func (r *repair) freeGrant(e *entry) {
	leases, doubt := r.held.leasesOf(e), r.doubt(e)
	busy := func(l state.Lease) bool { return r.journal.addrs[l.Addr] || r.recent(l.Since) }
	if r.journal.grants[e.ID] || r.recent(e.Since) || slices.ContainsFunc(leases, busy) {
		doubt = "it was in use under 10 s ago; repair again later"
	}
	for _, own := range r.snap.Addresses {
		// The host's place on a LAN says nothing about a network on that LAN.
		if e.ID.Subnet.Contains(own.Addr) && (!e.LAN || own.Container) {
			doubt = fmt.Sprintf("no network has it, but it is still on interface %s; if that is a leftover, delete it and repair again", text.Plain(own.Link))
		}
	}
	if doubt != "" {
		r.step(api.Keep, e.ID.Subnet, netip.Addr{}, doubt)
		return
	}
	r.change.Delete.Grants = append(r.change.Delete.Grants, e.Grant)
	r.change.Delete.Leases = append(r.change.Delete.Leases, leases...)
	r.step(api.Free, e.ID.Subnet, netip.Addr{}, "no network has it")
}

func (r *repair) freeLeases(e *entry) {
	for _, l := range r.held.leasesOf(e) {
		if !l.Held || r.claims[e.ID].inUse[l.Addr] || r.journal.addrs[l.Addr] {
			continue
		}
		doubt := r.doubt(e)
		if r.recent(l.Since) {
			doubt = "it was given out under 10 s ago; repair again later"
		} else if r.own[l.Addr] {
			doubt = "no container has it, but it is still on a host interface"
		}
		if doubt != "" {
			r.step(api.Keep, e.ID.Subnet, l.Addr, doubt)
			continue
		}
		release(&r.change, l)
		r.step(api.Free, e.ID.Subnet, l.Addr, "no container has it")
	}
}

// mendGrant brings one grant's record in line, and reports whether it then exists.
func (r *repair) mendGrant(id state.GrantID) bool {
	c, e := r.claims[id], r.held.grants[id]
	if r.journal.grants[id] {
		return e != nil
	}
	record := state.Grant{ID: id, LAN: c.lan}
	if e != nil {
		record = e.Grant
	}
	before := len(r.steps)
	mayFree := e != nil && !r.recent(e.Since) && r.doubt(e) == ""
	if n := len(c.names); n > record.Networks {
		record.Networks = n
		r.step(api.Restore, id.Subnet, netip.Addr{}, c.networks()+" has it")
	} else if n < record.Networks && mayFree {
		r.step(api.Free, id.Subnet, netip.Addr{}, fmt.Sprintf("it was counted for %d networks, and only %s has it", record.Networks, c.networks()))
		record.Networks = n
	}
	record, _ = withNeighbours(record, r.snap)

	wanted := c.gateways
	if e == nil && len(wanted) == 0 {
		// The engine shows none, so it is absent or the one that we would have given.
		if guess := cmp.Or(record.Router, dynamic(id).From()); id.Subnet.Contains(guess) && !c.inUse[guess] {
			wanted = []netip.Addr{guess}
		}
	}
	spare := slices.Clone(record.Gateways)
	for _, gateway := range wanted {
		if i := slices.Index(spare, gateway); i >= 0 {
			spare = slices.Delete(spare, i, i+1)
		} else {
			r.step(api.Restore, id.Subnet, gateway, "it is the gateway of "+c.networks())
		}
	}
	for mayFree && len(spare) > 0 && len(wanted)+len(spare) > record.Networks && !r.own[spare[0]] {
		r.step(api.Free, id.Subnet, spare[0], "it was the gateway of a network that is gone")
		spare = spare[1:]
	}
	if record.Gateways = slices.Concat(wanted, spare); len(r.steps) > before {
		record.Since = cmp.Or(record.Since, r.now)
		r.change.Put.Grants = append(r.change.Put.Grants, record)
	}
	return true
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
		record := state.Lease{Addr: addr, Grant: id, Held: c.inUse[addr], Fixed: c.fixed[addr] || l.fixed, Boot: r.boot, Since: r.now}
		switch {
		case !record.Held && !recorded && r.held.gateways[addr] == 0:
			r.step(api.Restore, id.Subnet, addr, "a stopped container of "+c.networks()+" asks for it")
		case !record.Held || l.held && l.owner.ID == id:
			continue
		case l.held && r.claims[l.owner.ID] != nil && r.claims[l.owner.ID].inUse[addr]:
			r.step(api.Keep, id.Subnet, addr, fmt.Sprintf("both %s and %s use it; restart the container on one of them", c.networks(), r.claims[l.owner.ID].networks()))
			continue
		default:
			r.step(api.Restore, id.Subnet, addr, c.networks()+" uses it")
		}
		r.change.Put.Leases = append(r.change.Put.Leases, record)
	}
}
