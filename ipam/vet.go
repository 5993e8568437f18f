package ipam

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
)

// overlapLabel is allow-overlap for a network of another IPAM driver. Unlike an IPAM
// option, a label gets through every client.
const overlapLabel = "safe-ipam." + overlapOption

// ForeignOptions returns the options by which a network of another IPAM driver is judged.
// Its other IPAM options are that driver's business.
func ForeignOptions(options, labels map[string]string) map[string]string {
	kept := map[string]string{}
	if driver, ok := options[driverOption]; ok {
		kept[driverOption] = driver
	}
	for _, value := range []string{options[overlapOption], labels[overlapLabel]} {
		if allowed, _ := strconv.ParseBool(strings.TrimSpace(value)); allowed {
			kept[overlapOption] = "true"
		}
	}
	return kept
}

// A Vetting is an api.Vetting that has been parsed.
type Vetting struct {
	pins   []Request
	demand *api.Demand
}

// ParseVetting reads the guard's question. It is about an overlay, or a network that puts a route on
// the host, whatever its options claim.
func ParseVetting(asked api.Vetting) (Vetting, error) {
	v := Vetting{demand: asked.Demand}
	for _, pin := range asked.Pins {
		pin.Options = maps.Clone(pin.Options)
		delete(pin.Options, driverOption)
		req, err := ParsePin(pin)
		if err != nil {
			return v, err
		}
		v.pins = append(v.pins, req)
	}
	badPool := func(p settings.Pool) bool { return !p.Base.Addr().Is4() || p.Size < p.Base.Bits() || p.Size > 32 }
	if d := v.demand; d != nil && (d.Size < 0 || d.Size > 32 || slices.ContainsFunc(d.Pools, badPool)) {
		return v, errors.New("only IPv4 pools can be steered, with sizes that fit them")
	}
	return v, nil
}

// Focus says what a snapshot must hold for the vetting.
func (v Vetting) Focus(a *Allocator, s settings.Settings) host.Focus {
	s.Err = nil // It stops the driver's networks, which others have no part in.
	focus := a.Focus(s, v.pins...)
	switch {
	case v.demand == nil:
	case len(v.demand.Pools) == 0:
		focus.Areas = append(focus.Areas, netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	default:
		focus.Areas = append(focus.Areas, settings.Settings{Pools: v.demand.Pools}.Neighbourhoods().Prefixes()...)
	}
	return focus
}

// Vet decides on another IPAM driver's network as on one of its own, and reserves nothing.
func (a *Allocator) Vet(v Vetting, snap *host.Snapshot) (ruling api.Ruling) {
	d := a.decider(snap)
	for _, req := range v.pins {
		grant, err := d.decide(req)
		if refused, ok := errors.AsType[*refusal](err); ok {
			cause, _ := refused.explain()
			return api.Ruling{Refusal: refused.forGuard(len(req.network.Current) > 0), Code: refused.Code, Cause: cause, Subnet: refused.Subnet}
		}
		if refused, ok := errors.AsType[api.Refusal](err); ok && req.network.IsOverlay() { // The leader's would go unseen.
			return api.Ruling{Refusal: refused.Error(), Code: refused.Code}
		}
		ruling.Warnings = append(ruling.Warnings, grant.Warnings...)
	}
	if v.demand == nil {
		return ruling
	}
	steering := d.steer(*v.demand)
	steering.Warnings = append(ruling.Warnings, steering.Warnings...)
	return steering
}
