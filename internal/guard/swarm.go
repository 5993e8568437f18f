package guard

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// Swarm allocates after it has answered, so these calls get one look only, and by this node's
// view. What that misses is doctor's to find.

func (g *Guard) beforeOverlay(n docker.Network) string {
	verdict, err := inTime(func(ctx context.Context) (api.Ruling, error) {
		existing := g.networks(ctx)
		pins := overlayPins(n, existing.Overlays())
		if pins == nil || len(existing.Named(n.Name)) > 0 {
			return api.Ruling{}, nil
		}
		if _, bad := ipam.ParsePin(pins[0]); bad != nil {
			ruling, _ := g.cfg.Authorize(ctx, ipam.ForeignRequest{}) // It says only whether refusals are enforced.
			ruling.Verdict = ipam.Verdict{Refusal: bad.Error(), Code: codes.BadRequest}
			return ruling, nil
		}
		return g.cfg.Authorize(ctx, ipam.ForeignRequest{Pins: pins})
	})
	if err != nil {
		g.noteUnjudged(g.logFor(n), "an overlay", err)
	}
	return g.logVerdict(n, verdict)
}

// overlayPins returns its subnets, and for one that safe-ipam is to choose, that request.
func overlayPins(n docker.Network, others []netip.Prefix) (pins []ipam.Pin) {
	pin := ipam.Pin{Options: n.PinOptions(), Overlay: true, Others: others}
	if n.Ours() && len(n.IPAM.Config) == 0 {
		return []ipam.Pin{pin}
	}
	for _, c := range n.IPAM.Config {
		pin.Subnet = c.Subnet.Masked().String()
		if c.Subnet.IsValid() && (n.Ours() || !c.Subnet.Addr().IsUnspecified()) {
			pins = append(pins, pin)
		}
	}
	return pins
}

// beforeInit judges the whole of each pool, since a pool cannot be changed later.
func (g *Guard) beforeInit(c call) string {
	pools, isNew := docker.ReadInit(c.RequestBody)
	if !isNew && !c.withheld {
		return ""
	}
	verdict, err := inTime(func(ctx context.Context) (api.Ruling, error) {
		if c.withheld {
			return api.Ruling{}, errors.New("dockerd did not show the request")
		}
		// Programs act on dockerd's own words for a node that is in a Swarm already.
		if info, err := g.cfg.Engine.Info(ctx); err != nil || info.InSwarm() {
			return api.Ruling{}, err
		}
		return g.cfg.Authorize(ctx, ipam.ForeignRequest{Pins: poolPins(pools, g.networks(ctx))})
	})
	if err != nil {
		g.noteUnjudged(g.cfg.Log, "a Swarm", err)
	}
	if verdict.Refusal == "" {
		return ""
	}
	verdict.Refusal = fmt.Sprintf("%s, in the Swarm's address pool, %s; add the flags that 'safe-ipam daemon-config --swarm' prints",
		verdict.Subnet, verdict.Cause)
	logRefusal(g.cfg.Log, verdict)
	if !verdict.Refuses() {
		return ""
	}
	return verdict.Refusal
}

// poolPins lets this node's own networks lie in a pool, as safe-ipam's do in Swarm's default
// one, but not where its first overlays will go.
func poolPins(pools []netip.Prefix, existing docker.Networks) (pins []ipam.Pin) {
	for _, pool := range pools {
		whole := existing.Where(docker.Network.IsBridge).Occupied()
		whole.Subnet = pool.String()
		whole.Overlay = true
		pins = append(pins, whole)
	}
	first := netip.PrefixFrom(pools[0].Addr(), max(pools[0].Bits(), 16))
	return append(pins, ipam.Pin{Subnet: first.String(), Overlay: true})
}
