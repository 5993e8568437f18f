package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/routes/host"
)

// This file decides as RequestPool does, for those who only ask: nothing is reserved.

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

// Check decides on a request of the command line's.
func (a *Allocator) Check(req Request, snap *host.Snapshot) api.Verdict {
	grant, err := a.decider(snap).decide(req)
	verdict := verdictOn(req, grant, err)
	verdict.Skipped = snap.Skipped
	return verdict
}

func verdictOn(req Request, grant Grant, err error) api.Verdict {
	if refused, ok := errors.AsType[*refusal](err); ok {
		cause, _ := refused.explain()
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error(), Code: refused.Code, Cause: cause}
	}
	if err != nil {
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error()}
	}
	verdict := api.Verdict{Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings}
	for _, c := range grant.conflicts {
		switch c.Code {
		case api.PolicyCapture:
			verdict.Captured, verdict.Cause = true, cmp.Or(verdict.Cause, fmt.Sprintf("lies under %s, which captures its traffic", c.With))
		case api.HintShadowed:
			verdict.Hinted, verdict.Cause = true, cmp.Or(verdict.Cause, "overlaps "+c.With.String())
		}
	}
	return verdict
}

// A ForeignRequest is the guard's question, parsed.
type ForeignRequest struct {
	pins      []Request
	automatic *api.BuiltInRequest
}

// ParseForeignRequest reads the guard's question. It is about an overlay, or a network that puts
// a route on the host, whatever its options claim.
func ParseForeignRequest(asked api.ForeignRequest) (ForeignRequest, error) {
	f := ForeignRequest{automatic: asked.Automatic}
	for _, pin := range asked.Pins {
		pin.Options = maps.Clone(pin.Options)
		delete(pin.Options, DriverOption)
		req, err := ParsePin(pin)
		if err != nil {
			return f, err
		}
		f.pins = append(f.pins, req)
	}
	badPool := func(p settings.Pool) bool { return !p.Base.Addr().Is4() || p.Size < p.Base.Bits() || p.Size > 32 }
	if auto := f.automatic; auto != nil && (auto.Size < 0 || auto.Size > 32 || slices.ContainsFunc(auto.Pools, badPool)) {
		return f, errors.New("only IPv4 pools can be steered, with sizes that fit them")
	}
	return f, nil
}

// ForeignQuery says what a snapshot must hold for Authorize.
func (a *Allocator) ForeignQuery(s settings.Settings, f ForeignRequest) host.Query {
	s.Err = nil // It stops the driver's networks, which others have no part in.
	query := a.Query(s, f.pins...)
	switch {
	case f.automatic == nil:
	case len(f.automatic.Pools) == 0:
		query.Areas = append(query.Areas, netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	default:
		query.Areas = append(query.Areas, settings.Settings{Pools: f.automatic.Pools}.Neighbourhoods().Prefixes()...)
	}
	return query
}

// Authorize decides on another IPAM driver's network as on one of its own.
func (a *Allocator) Authorize(f ForeignRequest, snap *host.Snapshot) (verdict api.Verdict) {
	d := a.decider(snap)
	var warnings []string
	for _, req := range f.pins {
		grant, err := d.decide(req)
		refused, conflicts := errors.AsType[*refusal](err)
		if conflicts {
			refused.foreign, refused.made = true, len(req.network.Current) > 0
		}
		if conflicts || err != nil && req.network.IsOverlay() { // The leader's refusal would go unseen.
			verdict = verdictOn(req, grant, err)
			verdict.Code = api.CodeOf(err)
			return verdict
		}
		warnings = append(warnings, grant.Warnings...)
	}
	if f.automatic != nil {
		verdict = d.steer(*f.automatic)
	}
	verdict.Accepted, verdict.Warnings = verdict.Refusal == "", append(warnings, verdict.Warnings...)
	return verdict
}
