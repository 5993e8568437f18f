package ipam

import (
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A Grant is a subnet for a network.
type Grant struct {
	// ID gets its tag when the subnet is given out.
	ID state.PoolID
	// Reason says why it is this subnet.
	Reason   string
	Warnings []string

	conflicts     []Conflict // all of them lifted
	mayBeRejected bool       // by some releases of dockerd: see choose
}

// RequestPool decides on a request and gives the subnet out. Snap must be fresh,
// and taken with the request's Query.
func (a *Allocator) RequestPool(req Request, snap *Snapshot) (Grant, error) {
	// A dockerd that is killed forgets its overlays, releases nothing, and asks again.
	if e := a.local.grants[req.pin]; req.part && e != nil && e.Overlay {
		req.network.Current = []netip.Prefix{req.pin.Subnet}
		req.network.Bridges = []string{""}
		req.network.Fixed = []netip.Addr{}
	}
	grant, err := a.decider(snap).decide(req)
	if err != nil {
		return Grant{}, err
	}
	now := a.clock()
	record := state.Grant{ID: grant.ID.GrantID, LAN: req.network.OnLAN(), Overlay: req.part, Tolerated: tolerated(grant.conflicts)}
	if shared := a.local.grants[record.ID]; shared != nil {
		record = shared.Grant
	}
	grant.ID.Tag = newTag(record)
	record.Holders = append(slices.Clip(record.Holders), state.Holder{Tag: grant.ID.Tag, New: true})
	record.Since = now
	record, lan, _ := a.withNeighbours(record, snap)

	var change state.Change
	subnet := record.ID.Subnet
	// While dockerd rejects one block after another, the key keeps its first.
	if first := a.local.grants[whole(a.keys[keyName{req.key, req.v6}].Subnet)]; req.key != "" && (first == nil || !first.contested) {
		change = a.keys.tie(state.Key{Name: req.key, Subnet: subnet, Used: now}, &a.local.subnets)
	}
	pinned := req.pin.Subnet.IsValid()
	if (pinned && !req.part || subnet == req.prefer) && slices.ContainsFunc(cidr.Bases(snap.Policy.Pools), subnet.Overlaps) {
		a.history.add(&change, state.WasPinned, now, subnet)
	}
	change.Put.Grants = []state.Grant{record}
	a.commitWithGateway(change)
	a.repairs.NoteGrant(record.ID, now)
	e := a.local.grants[record.ID]
	e.lan = lan
	if !record.LAN {
		e.contested = grant.mayBeRejected
		e.unused = !pinned
	}
	// A lost LAN network leaves no trace on the host.
	if record.LAN && !a.meta.Reconciled {
		grant.Warnings = append(grant.Warnings,
			"if safe-ipam was installed here before, a macvlan or ipvlan network from then may have the same addresses; "+
				"to rule that out, "+codes.RepairAdvice+" before you start a container")
	}
	return grant, nil
}

// tolerated returns what a network was allowed to overlap. No peer's address is
// ever stored.
func tolerated(conflicts []Conflict) []netip.Prefix {
	lifted := slices.DeleteFunc(slices.Clone(conflicts), func(c Conflict) bool { return !c.Lifted || c.With.Kind == host.KindPeer })
	return host.Prefixes(inWay(lifted))
}

// A decider says what is safe at one moment. It changes no record, and its only
// policy is the snapshot's.
type decider struct {
	*Snapshot
	*Allocator
	now     time.Time
	hints   []state.Hint   // the hints that count now
	servers []netip.Addr   // the containers that the host relies on
	others  []netip.Prefix // the overlays that the asker knows of
}

func (a *Allocator) decider(snap *Snapshot) decider {
	now := a.clock()
	if promised := a.promised(snap); promised != nil {
		snap = new(*snap)
		snap.Obstacles = slices.Concat(snap.Obstacles, promised)
	}
	return decider{Snapshot: snap, Allocator: a, now: now, hints: a.hints.current(now, snap.Policy), servers: a.servers(snap)}
}

func (d decider) decide(req Request) (Grant, error) {
	if err := d.Policy.Fault; err != nil {
		return Grant{}, codes.Refuse(codes.BadSetting,
			"%v; no new network is made until that is mended with 'safe-ipam set' or 'docker plugin set'", err)
	}
	d.others = req.others
	if req.pin.Subnet.IsValid() {
		grant, refused := d.pin(req.network, req.pin)
		if refused == nil {
			return grant, nil
		}
		refused.free = d.instead(req)
		return Grant{}, refused
	}

	var passedOver string
	if req.prefer.IsValid() {
		grant, refused := d.pin(req.network, whole(req.prefer))
		if refused != nil {
			passedOver, _ = refused.explain()
		} else if route, rejected := d.rejectingRoute(req.prefer, stopsEveryDockerd); rejected && req.dockerdChecks {
			passedOver = "lies under " + route.String() + ", where Docker rejects it"
		} else if d.likelyTaken(req.prefer) {
			passedOver = "was rejected by Docker before"
		} else {
			grant.Reason = "preferred, and safe as a pin"
			return grant, nil
		}
	}
	grant, err := d.choose(req)
	if err == nil && passedOver != "" {
		grant.Reason += "; the preferred " + req.prefer.String() + " " + passedOver
	}
	return grant, err
}

// instead returns a subnet to suggest for a pin.
// It has the same size, unless the size would leave a pool of either driver no block.
func (d decider) instead(pin Request) netip.Prefix {
	req := Request{v6: pin.v6, bits: pin.pin.Subnet.Bits()}
	if pin.network.IsOverlay() {
		req = req.AsOverlay()
	}
	free, _ := d.choose(req)
	if slices.ContainsFunc(append(d.builtInPools(), cidr.Bases(d.Policy.Pools)...), func(pool netip.Prefix) bool {
		return cidr.Covers(free.ID.Subnet, pool)
	}) {
		req.bits = 0
		free, _ = d.choose(req)
	}
	return free.ID.Subnet
}

func (d decider) judge(n Network, subnet netip.Prefix) []Conflict {
	view := ViewOf(d.Snapshot)
	view.Hints = d.hints
	view.Servers = d.servers
	view.GrantsLost = d.meta.SetAside != ""
	for _, g := range d.local.overlapping(subnet) {
		if !g.Overlay || !n.IsOverlay() { // A node keeps its part of one for a while after it is gone.
			view.Grants = append(view.Grants, g.Grant)
		}
	}
	n.Subnet = subnet
	if n.IsOverlay() {
		for _, other := range d.others {
			view.Grants = append(view.Grants, state.Grant{ID: whole(other)})
		}
	}
	return Judge(n, view)
}

func (d decider) pin(n Network, id state.GrantID) (Grant, *refusal) {
	n.Range = id.Range
	conflicts := d.judge(n, id.Subnet)
	if i := slices.IndexFunc(conflicts, func(c Conflict) bool { return !c.Lifted && (!d.Policy.lenient || c.isWithNetwork()) }); i >= 0 {
		return Grant{}, &refusal{
			Conflict: conflicts[i],
			inWay:    inWay(conflicts),
			loss:     d.meta.Loss(),
			mayBeLAN: !n.OnLAN() && !n.IsOverlay() && d.looksLikeLAN(id, conflicts[i]),
		}
	}
	grant := Grant{
		ID:        state.PoolID{GrantID: id},
		Reason:    "pinned, and clear of every obstacle",
		Warnings:  warnings(conflicts),
		conflicts: conflicts,
	}
	if n.OnLAN() {
		grant.Reason = "pinned to a LAN with network-driver"
	} else if len(inWay(conflicts)) > 0 {
		grant.Reason = "pinned, with overlap allowed"
	}
	return grant, nil
}

// looksLikeLAN reports whether a refused pin overlaps a network on a LAN, is exactly
// the subnet of one of the host's links, or splits the subnet of a bridge.
func (d decider) looksLikeLAN(id state.GrantID, c Conflict) bool {
	return c.Code == codes.SubnetTaken && c.Lift == LiftLAN || slices.ContainsFunc(d.Addresses, func(own host.Address) bool {
		if own.Container {
			return own.Subnet.Overlaps(id.Subnet) && id.Range != id.Subnet
		}
		return own.Subnet == id.Subnet
	})
}

// whole returns the id of a subnet with no narrower address range.
func whole(subnet netip.Prefix) state.GrantID {
	return state.GrantID{Subnet: subnet, Range: subnet}
}
