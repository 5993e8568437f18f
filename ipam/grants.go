package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// RequestPool decides on a request and gives the subnet out. Snap must be fresh,
// and taken with the request's Focus.
func (a *Allocator) RequestPool(req Request, snap *host.Snapshot) (Grant, error) {
	// An engine that is killed forgets its overlays, releases nothing, and asks again.
	if e := a.local.grants[req.pin]; req.part && e != nil && e.Overlay {
		req.network.Current, req.network.Bridges, req.network.Fixed = []netip.Prefix{req.pin.Subnet}, []string{""}, []netip.Addr{}
	}
	grant, err := a.decider(snap).decide(req)
	if err != nil {
		return Grant{}, err
	}
	now := a.cfg.Now()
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
	// While the engine rejects one block after another, the key keeps its first.
	if first := a.local.grants[whole(a.keys[keyName{req.key, req.v6}].Subnet)]; req.key != "" && (first == nil || !first.contested) {
		change = a.keys.tie(state.Key{Name: req.key, Subnet: subnet, Used: now}, &a.local.subnets)
	}
	pinned := req.pin.Subnet.IsValid()
	if (pinned && !req.part || subnet == req.prefer) && slices.ContainsFunc(snap.Settings.Bases(), subnet.Overlaps) {
		a.history.add(&change, state.WasPinned, now, subnet)
	}
	change.Put.Grants = []state.Grant{record}
	if err := a.commit(change); err != nil {
		return Grant{}, err
	}
	a.repairs.touchGrant(record.ID, now)
	e := a.local.grants[record.ID]
	if record.LAN {
		e.lan = lan
	} else {
		e.contested, e.unused = grant.mayBeRejected, !pinned
	}
	// A lost LAN network leaves no trace on the host.
	if record.LAN && !a.meta.Reconciled {
		grant.Warnings = append(grant.Warnings, "if safe-ipam was installed here before, a macvlan or ipvlan network from then may have the same addresses; "+
			"to rule that out, "+repairCommand+" before you start a container")
	}
	return grant, nil
}

// tolerated returns what a network was allowed to overlap. No peer's address is
// ever stored.
func tolerated(conflicts []Conflict) []netip.Prefix {
	lifted := slices.DeleteFunc(slices.Clone(conflicts), func(c Conflict) bool { return !c.Lifted || c.With.Kind == host.KindPeer })
	return host.Prefixes(inWay(lifted))
}

// ReleasePool takes a subnet back from one network, and reports whether that
// network held it. Addrs are the host's addresses, if Unused asks for them.
func (a *Allocator) ReleasePool(id state.PoolID, addrs []host.LinkAddress) (known bool, err error) {
	e, now := a.local.grants[id.GrantID], a.cfg.Now()
	a.repairs.touchGrant(id.GrantID, now)
	if e == nil {
		return false, nil
	}
	i := e.holder(id.Tag, withoutGateway)
	if i < 0 {
		return false, nil
	}

	var change state.Change
	last := len(e.Holders) == 1
	if last {
		change.Delete.Grants = []state.Grant{e.Grant}
	} else {
		change.Put.Grants = e.withoutHolder(i, id.Tag)
	}
	var fixed []netip.Prefix
	for _, l := range a.local.leasesOf(e) {
		if !last && (l.Pool.Tag != id.Tag || id.Tag == 0 || l.Use == state.UseDoubled) {
			continue
		}
		if heir := a.local.heir(l, e); heir != nil {
			l.Pool = state.PoolID{GrantID: heir.ID}
			change.Put.Leases = append(change.Put.Leases, l)
			continue
		}
		if change.Delete.Leases = append(change.Delete.Leases, l); l.Fixed {
			fixed = append(fixed, ranges.Single(l.Addr))
		}
	}
	a.history.add(&change, state.WasFixed, now, fixed...)
	if a.Unused(id) {
		a.noteReturned(&change, e, addrs)
	}
	return true, a.commit(change)
}

// heir returns another grant whose container may have a doubled address of e's.
func (l *ledger) heir(lease state.Lease, e *entry) *entry {
	if lease.Use == state.UseDoubled {
		for _, other := range l.overlapping(ranges.Single(lease.Addr)) {
			if other != e {
				return other
			}
		}
	}
	return nil
}

// IsLocal reports whether id is that of a network which has shown itself to be no overlay.
func (a *Allocator) IsLocal(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && !e.Overlay && e.serves(id.Tag)
}

// ContainerSubnets returns the subnets given out, less those that are a LAN's or an overlay's.
func (a *Allocator) ContainerSubnets() []netip.Prefix {
	subnets := make([]netip.Prefix, 0, len(a.local.grants))
	for id, e := range a.local.grants {
		if e.Bridged() {
			subnets = append(subnets, id.Subnet)
		}
	}
	return subnets
}

// allTolerated returns all that the grants were allowed to overlap.
func (l *ledger) allTolerated() (prefixes []netip.Prefix) {
	for _, e := range l.grants {
		prefixes = append(prefixes, e.Tolerated...)
	}
	return prefixes
}

// Networks describes the grants for Judge: overlays, those on a LAN, and those on the given
// subnets. Of their addresses it lists the ones that snap has as obstacles.
func (a *Allocator) Networks(subnets []netip.Prefix, snap *host.Snapshot) (networks []Network) {
	fixed := a.residents(snap)
	wanted := ranges.Of(subnets...)
	for _, e := range a.local.sorted() {
		if subnet := []netip.Prefix{e.ID.Subnet}; e.LAN {
			networks = append(networks, Network{Subnets: subnet, Driver: "macvlan"})
		} else if e.Bridged() && wanted.Covers(e.ID.Subnet) {
			networks = append(networks, Network{Subnets: subnet, Current: subnet, Fixed: fixed, Tolerated: e.Tolerated})
		}
	}
	for _, subnet := range a.overlaySubnets() {
		networks = append(networks, Network{Subnets: []netip.Prefix{subnet}, Driver: OverlayDriver})
	}
	return networks
}
