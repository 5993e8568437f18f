package ipam

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
)

// A Grant is a subnet for a network.
type Grant struct {
	ID state.PoolID
	// Reason says why it is this subnet.
	Reason   string
	Warnings []string

	hinted    bool // it overlaps something remembered
	doubtful  bool // see engineKeepsRejecting
	tolerated []netip.Prefix
}

// Focus says what a snapshot must hold for these requests to be decided.
func (a *Allocator) Focus(requests ...Request) host.Focus {
	focus := host.Focus{Ignore: a.cfg.Settings.IgnoreRoutes}
	for _, base := range a.sourceRanges() {
		focus.Areas = append(focus.Areas, neighbourhood(base))
	}
	for _, req := range requests {
		subnet := cmp.Or(req.pin.Subnet, req.prefer)
		if !subnet.IsValid() {
			continue
		}
		focus.Subnets = append(focus.Subnets, subnet)
		// One obstacle is enough to refuse a pin, but an accepted one records them all.
		if req.lan || a.mayOverlap(req, subnet) {
			focus.Areas = append(focus.Areas, subnet)
		}
	}
	return focus
}

func (a *Allocator) decide(req Request, snap *host.Snapshot) (Grant, error) {
	if err := a.cfg.Settings.Err; err != nil {
		return Grant{}, fmt.Errorf("%w; no new network is made until that is mended with 'docker plugin set', or in the flags of 'safe-ipam serve'", err)
	}
	if req.pinned() {
		return a.judge(req, req.pin, snap)
	}

	var passedOver string
	if req.prefer.IsValid() {
		grant, objection := a.examine(req, state.PoolID{Subnet: req.prefer, Range: req.prefer}, snap)
		if route, rejected := engineRoute(snap, req.prefer, false); objection == nil && rejected && req.engineChecks {
			passedOver = "lies under " + route.String() + ", where Docker rejects it"
		} else if objection != nil {
			passedOver = objection.cause
		} else {
			grant.Reason = "preferred, and safe as a pin"
			return grant, nil
		}
	}
	grant, err := a.choose(req, snap)
	if err == nil && passedOver != "" {
		grant.Reason += "; the preferred " + req.prefer.String() + " " + passedOver
	}
	return grant, err
}

// RequestPool decides on a request and gives the subnet out. Snap must be fresh,
// and taken with the request's Focus.
func (a *Allocator) RequestPool(req Request, snap *host.Snapshot) (Grant, error) {
	grant, err := a.decide(req, snap)
	if err != nil {
		return Grant{}, err
	}
	record := state.Pool{ID: grant.ID, LAN: req.lan, Tolerated: grant.tolerated}
	if shared := a.pools[grant.ID]; shared != nil {
		record = shared.Pool
	}
	record.Networks++
	record.Since = a.cfg.Now()
	record, _ = withNeighbours(record, snap)

	change := a.rememberKey(req.key, grant.ID.Subnet)
	change.Put.Pools = []state.Pool{record}
	if err := a.commit(change); err != nil {
		return Grant{}, err
	}
	a.touchPool(grant.ID)
	a.pools[grant.ID].setUp = a.cfg.Now()
	if req.lan {
		a.latest = nil // It may be older than the record.
	}
	if grant.doubtful && !req.lan {
		a.unconfirmed[grant.ID.Subnet] = a.cfg.Now()
	}
	return grant, nil
}

// ReleasePool takes a subnet back from one network. It reports whether the pool
// was known, and whether that was its last network.
func (a *Allocator) ReleasePool(id state.PoolID) (known, gone bool, err error) {
	a.touchPool(id)
	delete(a.unconfirmed, id.Subnet)
	p := a.pools[id]
	if p == nil {
		return false, false, nil
	}
	if p.Networks > 1 {
		record := p.Pool
		record.Networks--
		// When a network fails half-made, the engine does not release its gateway.
		record.Gateways = record.Gateways[:min(len(record.Gateways), record.Networks)]
		return true, false, a.commit(state.Change{Put: state.Records{Pools: []state.Pool{record}}})
	}
	change := state.Change{Delete: state.Records{Pools: []state.Pool{p.Pool}, Leases: a.leasesOf(p)}}
	// Its connections linger, and a restart may come before the next sample.
	if meta := a.meta; !p.LAN && !slices.Contains(meta.Haunted, id.Subnet) {
		meta.Haunted = append(slices.Clip(meta.Haunted), id.Subnet)
		change.Put.Meta = &meta
	}
	err = a.commit(change)
	return true, err == nil, err
}

// ContainerSubnets returns the subnets given out, less those that are a LAN's.
func (a *Allocator) ContainerSubnets() []netip.Prefix {
	var subnets []netip.Prefix
	for id, p := range a.pools {
		if !p.LAN {
			subnets = append(subnets, id.Subnet)
		}
	}
	return subnets
}

// IsContainerSubnet reports whether id is given out, and not as part of a LAN.
func (a *Allocator) IsContainerSubnet(id state.PoolID) bool {
	return a.pools[id] != nil && !a.pools[id].LAN
}
