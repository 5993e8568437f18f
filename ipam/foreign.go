package ipam

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
)

// A ForeignRequest is the guard's question about one network of another IPAM driver.
type ForeignRequest struct {
	// Pins are judged as the driver's own are. One that replaces itself has been made already.
	Pins []Pin `json:"pins,omitempty"`
	// Automatic is there if the built-in driver is to choose an IPv4 subnet.
	Automatic *BuiltInRequest `json:"automatic,omitempty"`
}

// ParseForeign reads the pins of the guard's question. It is about an overlay, or a network that puts
// a route on the host, whatever its options claim.
func ParseForeign(asked ForeignRequest) (pins []Request, _ error) {
	for _, pin := range asked.Pins {
		pin.Options = maps.Clone(pin.Options)
		delete(pin.Options, DriverOption)
		req, err := ParsePin(pin)
		if err != nil {
			return nil, err
		}
		pins = append(pins, req)
	}

	badPool := func(p cidr.Pool) bool { return !p.Base.Addr().Is4() || p.Size < p.Base.Bits() || p.Size > 32 }
	if auto := asked.Automatic; auto != nil && (auto.Size < 0 || auto.Size > 32 || slices.ContainsFunc(auto.Pools, badPool)) {
		return nil, errors.New("only IPv4 pools can be steered, with sizes that fit them")
	}
	return pins, nil
}

// ForeignQuery says what a snapshot must hold for Authorize.
func (a *Allocator) ForeignQuery(policy Policy, pins []Request, automatic *BuiltInRequest) Query {
	policy.Fault = nil // It stops the driver's networks, which others have no part in.
	query := a.Query(policy, pins...)
	query.Firewall = slices.ContainsFunc(pins, func(req Request) bool { return !req.pin.Subnet.IsValid() })
	switch {
	case automatic == nil:
	case len(automatic.Pools) == 0:
		query.Areas = append(query.Areas, netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	default:
		query.Areas = append(query.Areas, cidr.Neighbourhoods(automatic.Pools).Prefixes()...)
	}
	return query
}

// Authorize decides on another IPAM driver's network as on one of its own.
func (a *Allocator) Authorize(pins []Request, automatic *BuiltInRequest, snap *Snapshot) (verdict Verdict) {
	d := a.decider(snap)
	var warnings []string
	for _, req := range pins {
		grant, err := d.decide(req)
		refused, conflicts := errors.AsType[*refusal](err)
		if conflicts {
			refused.foreign = true
			refused.made = len(req.network.Current) > 0
		}
		if conflicts || err != nil && req.network.IsOverlay() { // The leader's refusal would go unseen.
			verdict = verdictOn(req, grant, err)
			verdict.Code = codes.Of(err)
			return verdict
		}
		warnings = append(warnings, grant.Warnings...)
	}
	if automatic != nil {
		verdict = d.steer(*automatic)
		verdict.Steering = snap.Steering
	}
	verdict.Accepted = verdict.Refusal == ""
	verdict.Warnings = append(warnings, verdict.Warnings...)
	return verdict
}
