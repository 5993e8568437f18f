package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

// A Grant is a subnet for a network.
type Grant struct {
	// ID gets its tag when the subnet is given out.
	ID state.PoolID
	// Reason says why it is this subnet.
	Reason   string
	Warnings []string

	conflicts     []Conflict // all of them lifted
	mayBeRejected bool       // by some engines: see spinning
}

// A decider says what is safe at one moment. It changes no record, and its only
// settings are the snapshot's.
type decider struct {
	*host.Snapshot
	held      *ledger
	cluster   *cluster
	others    []netip.Prefix // the overlays that the asker knows of
	keys      keys
	hints     []state.Hint
	history   history
	residents []netip.Addr
	setAside  string
	now       time.Time
}

func (a *Allocator) decider(snap *host.Snapshot) decider {
	now := a.cfg.Now()
	return decider{snap, a.local, a.cluster, nil, a.keys, a.hints.current(now, snap.Settings), a.history, a.residents(snap), a.meta.SetAside, now}
}

// Focus says what a snapshot must hold for these requests to be decided under
// these settings.
func (a *Allocator) Focus(s settings.Settings, requests ...Request) host.Focus {
	if !slices.ContainsFunc(s.Pools, func(p settings.Pool) bool { return p.Base.Addr().Is6() }) {
		s.Pools = append(slices.Clip(s.Pools), settings.NewPool(a.meta.ULA))
	}
	focus := host.Focus{Settings: s, Areas: s.Neighbourhoods().Prefixes(), Tolerated: a.local.allTolerated()}
	for _, req := range requests {
		subnet := cmp.Or(req.pin.Subnet, req.prefer)
		if !subnet.IsValid() {
			continue
		}
		focus.Subnets = append(focus.Subnets, subnet)
		// One obstacle is enough to refuse a pin, but an accepted one records them all.
		if req.network.OnLAN() || req.network.mayOverlap(subnet, s) {
			focus.Areas = append(focus.Areas, subnet)
		}
	}
	return focus
}

func (d decider) decide(req Request) (Grant, error) {
	if err := d.Settings.Err; err != nil {
		return Grant{}, refuse(api.BadSetting, "%w; no new network is made until that is mended with 'safe-ipam set' or 'docker plugin set'", err)
	}
	if d.others = req.others; req.pin.Subnet.IsValid() {
		grant, refused := d.pin(req.network, req.pin)
		if refused == nil {
			return grant, nil
		}
		instead := Request{v6: req.v6, bits: req.pin.Subnet.Bits()}
		if req.network.IsOverlay() {
			instead = instead.AsOverlay()
		}
		free, _ := d.choose(instead)
		refused.free = free.ID.Subnet
		return Grant{}, api.Refusal{Code: refused.Code, Err: refused}
	}

	var passedOver string
	if req.prefer.IsValid() {
		grant, refused := d.pin(req.network, whole(req.prefer))
		if refused != nil {
			passedOver, _ = refused.explain()
		} else if route, rejected := d.rejectingRoute(req.prefer, stopsEveryEngine); rejected && req.engineChecks {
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

func (d decider) judge(n Network, subnet netip.Prefix) []Conflict {
	view := ViewOf(d.Snapshot)
	view.Hints, view.Residents, view.GrantsLost = d.hints, d.residents, d.setAside != ""
	for _, g := range d.held.overlapping(subnet) {
		if !g.Overlay || !n.IsOverlay() { // A node keeps its part of one for a while after it is gone.
			view.Grants = append(view.Grants, g.Grant)
		}
	}
	if n.Subnets = []netip.Prefix{subnet}; n.IsOverlay() {
		for _, other := range d.others {
			view.Grants = append(view.Grants, state.Grant{ID: whole(other)})
		}
	}
	return Judge(n, view)
}

func (d decider) pin(n Network, id state.GrantID) (Grant, *refusal) {
	n.Range = id.Range
	conflicts := d.judge(n, id.Subnet)
	if i := slices.IndexFunc(conflicts, func(c Conflict) bool { return !c.Lifted }); i >= 0 {
		return Grant{}, &refusal{
			Conflict: conflicts[i], inWay: inWay(conflicts), setAside: d.setAside,
			mayBeLAN: !n.OnLAN() && !n.IsOverlay() && d.looksLikeLAN(id, conflicts[i]),
		}
	}
	grant := Grant{ID: state.PoolID{GrantID: id}, Reason: "pinned, and clear of every obstacle", Warnings: warnings(conflicts), conflicts: conflicts}
	if n.OnLAN() {
		grant.Reason = "pinned to a LAN with network-driver"
	} else if len(inWay(conflicts)) > 0 {
		grant.Reason = "pinned, with overlap allowed"
	}
	return grant, nil
}

// looksLikeLAN reports whether a refused pin overlaps a network on a LAN, is exactly
// the subnet of one of the host's links, or splits that of a bridge.
func (d decider) looksLikeLAN(id state.GrantID, c Conflict) bool {
	return c.Code == api.SubnetTaken && c.Lift == LiftLAN || slices.ContainsFunc(d.Addresses, func(own host.Address) bool {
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

// Pick returns the block that the next network would get, and reserves nothing.
func (a *Allocator) Pick(pick api.PickRequest, snap *host.Snapshot) api.Verdict {
	req := Request{v6: pick.IPv6, bits: pick.Size, avoid: pick.Avoid, engineChecks: true}
	if pick.Size < 0 || pick.Size > 128 || pick.Size > 32 && !pick.IPv6 {
		return api.Verdict{Refusal: fmt.Sprintf("/%d is not an %s prefix length", pick.Size, req.family()), Skipped: snap.Skipped}
	}
	if pick.Overlay {
		req = req.AsOverlay()
	}
	if verdict := a.Check(req, snap); verdict.Accepted {
		return verdict
	}
	req.engineChecks = false // The engine does not check a block that is then pinned.
	return a.Check(req, snap)
}

// Check decides on a request as RequestPool does, and reserves nothing.
func (a *Allocator) Check(req Request, snap *host.Snapshot) api.Verdict {
	grant, err := a.decider(snap.With(req.seen)).decide(req)
	if err == nil {
		has := func(code api.Code) bool {
			return slices.ContainsFunc(grant.conflicts, func(c Conflict) bool { return c.Code == code })
		}
		return api.Verdict{
			Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings,
			Hinted: has(api.HintShadowed), Captured: has(api.PolicyCapture), Skipped: snap.Skipped,
		}
	}
	verdict := api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error(), Skipped: snap.Skipped}
	if refused, ok := errors.AsType[*refusal](err); ok {
		verdict.Code = refused.Code
	}
	return verdict
}
