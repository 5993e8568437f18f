package guard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/ipam"
)

// Swarm allocates after it has answered, so these calls get one look only, and by this node's
// view. What that misses is doctor's to find.

func (g *Guard) beforeOverlay(spec engine.Spec) string {
	ruling, err := inTime(func(ctx context.Context) (api.Ruling, error) {
		listing := g.listing(ctx)
		pins := overlayPins(spec, listing.Overlays())
		if pins == nil || listing.Has(spec.Name) {
			return api.Ruling{}, nil
		}
		if _, err := ipam.ParsePin(pins[0]); err != nil {
			return api.Ruling{Refusal: err.Error(), Code: api.BadRequest}, nil
		}
		return g.cfg.Vet(ctx, api.Vetting{Pins: pins})
	})
	if err != nil {
		g.noteUnjudged(g.logFor(spec), "an overlay", err)
	}
	return g.pronounce(spec, ruling)
}

// overlayPins returns its subnets, and for one that safe-ipam is to choose, that request.
func overlayPins(spec engine.Spec, others []netip.Prefix) (pins []api.Pin) {
	ours, subnets := engine.NamesPlugin(spec.IPAM.Driver), spec.Subnets()
	options := ipam.ForeignOptions(spec.IPAM.Options, spec.Labels)
	if ours {
		maps.Insert(options, maps.All(spec.IPAM.Options))
	}
	for _, s := range subnets {
		if ours || !s.Subnet.Addr().IsUnspecified() {
			pins = append(pins, api.Pin{Subnet: s.Subnet.String(), Options: options, Overlay: true, Others: others})
		}
	}
	if ours && len(spec.IPAM.Config) == 0 {
		pins = append(pins, api.Pin{Options: options, Overlay: true, Others: others})
	}
	return pins
}

// beforeInit judges the whole of each pool, since that cannot be changed later.
func (g *Guard) beforeInit(c call) string {
	pools, isNew := engine.ReadInit(c.RequestBody)
	if !isNew && !c.withheld() {
		return ""
	}
	ruling, err := inTime(func(ctx context.Context) (api.Ruling, error) {
		if c.withheld() {
			return api.Ruling{}, errors.New("the engine did not show the request")
		}
		// Programs act on the engine's own words for a node that is in a Swarm already.
		if member, err := g.cfg.Engine.InSwarm(ctx); member || err != nil {
			return api.Ruling{}, err
		}
		return g.cfg.Vet(ctx, api.Vetting{Pins: poolPins(pools, g.listing(ctx))})
	})
	if err != nil {
		g.noteUnjudged(g.cfg.Log, "a Swarm", err)
	}
	if ruling.Refusal == "" {
		return ""
	}
	refusal := fmt.Sprintf("%s, in the Swarm's address pool, %s; add the flags that 'safe-ipam daemon-config --swarm' prints", ruling.Subnet, ruling.Cause)
	g.cfg.Log.WithField("code", ruling.Code).Warn("refused: " + refusal)
	return refusal
}

// poolPins lets this node's own networks lie in a pool, as safe-ipam's do in Swarm's default
// one, but not where its first overlays will go.
func poolPins(pools []netip.Prefix, listing engine.Listing) (pins []api.Pin) {
	for _, pool := range pools {
		whole := listing.Occupied()
		whole.Subnet, whole.Overlay = pool.String(), true
		pins = append(pins, whole)
	}
	first := netip.PrefixFrom(pools[0].Addr(), max(pools[0].Bits(), 16))
	return append(pins, api.Pin{Subnet: first.String(), Overlay: true})
}
