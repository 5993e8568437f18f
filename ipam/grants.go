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
	grant, err := a.decider(snap).decide(req)
	if err != nil {
		return Grant{}, err
	}
	now := a.cfg.Now()
	// No peer's address is ever stored.
	tolerated := slices.DeleteFunc(inWay(grant.conflicts), func(o host.Obstacle) bool { return o.Kind == host.KindPeer })
	record := state.Grant{ID: grant.ID, LAN: req.network.OnLAN(), Tolerated: host.Prefixes(tolerated)}
	if shared := a.local.grants[grant.ID]; shared != nil {
		record = shared.Grant
	}
	record.Networks++
	record.Since = now
	record, _ = withNeighbours(record, snap)

	var change state.Change
	// While the engine rejects one block after another, the key keeps its first.
	if _, retrying := a.loop[a.keys[keyName{req.key, req.v6}].Subnet]; req.key != "" && !retrying {
		change = a.keys.tie(state.Key{Name: req.key, Subnet: grant.ID.Subnet, Used: now}, &a.local.subnets)
	}
	change.Put.Grants = []state.Grant{record}
	if err := a.commit(change); err != nil {
		return Grant{}, err
	}
	a.repairs.touchGrant(grant.ID, now)
	e := a.local.grants[grant.ID]
	e.setUp, e.neighbours = a.cfg.Now(), nil // The last sample may be older than the record.
	if grant.mayBeRejected && !record.LAN {
		a.loop[grant.ID.Subnet] = now
	}
	return grant, nil
}

// ReleasePool takes a subnet back from one network, and reports whether it was held.
func (a *Allocator) ReleasePool(id state.GrantID) (known bool, err error) {
	a.repairs.touchGrant(id, a.cfg.Now())
	delete(a.loop, id.Subnet)
	var change state.Change
	switch e := a.local.grants[id]; {
	case e == nil:
		return false, nil
	case e.Networks > 1:
		record := e.Grant
		record.Networks--
		// When a network fails half-made, the engine does not release its gateway.
		record.Gateways = record.Gateways[:min(len(record.Gateways), record.Networks)]
		change.Put.Grants = []state.Grant{record}
	default:
		change.Delete = state.Records{Grants: []state.Grant{e.Grant}, Leases: a.local.leasesOf(e)}
	}
	return true, a.commit(change)
}

// ContainerSubnets returns the subnets given out, less those that are a LAN's.
func (a *Allocator) ContainerSubnets() []netip.Prefix {
	subnets := make([]netip.Prefix, 0, len(a.local.grants))
	for id, e := range a.local.grants {
		if !e.LAN {
			subnets = append(subnets, id.Subnet)
		}
	}
	return subnets
}

// Networks describes the grants for Judge: those on a LAN, and those on the given
// subnets. Of their addresses it lists the ones that snap has as obstacles.
func (a *Allocator) Networks(subnets []netip.Prefix, snap *host.Snapshot) (networks []Network) {
	fixed := []netip.Addr{}
	for _, o := range snap.Obstacles {
		if o.Prefix.IsSingleIP() && a.local.recorded.Covers(o.Prefix) {
			fixed = append(fixed, o.Prefix.Addr())
		}
	}
	wanted := ranges.Of(subnets...)
	for _, e := range a.local.sorted() {
		if subnet := []netip.Prefix{e.ID.Subnet}; e.LAN {
			networks = append(networks, Network{Subnets: subnet, Driver: "macvlan"})
		} else if wanted.Covers(e.ID.Subnet) {
			networks = append(networks, Network{Subnets: subnet, Current: subnet, Fixed: fixed, Tolerated: e.Tolerated})
		}
	}
	return networks
}
