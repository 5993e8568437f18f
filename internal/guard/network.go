package guard

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
)

// A create is judged before the engine acts, and what that did not cover is judged afterwards,
// when the cure is to remove the network. So the first look may miss: an IPv6 subnet cannot be
// steered, the engine does not show all of some requests, and a crash loses what was under way.

// A clearance is what the first look has found to be safe.
type clearance struct {
	pins []netip.Prefix
	// left is where the built-in driver was left to choose, if it was steered.
	left *ranges.Set
	// complete says that the engine showed the whole request.
	complete bool
}

func (c clearance) covers(subnet netip.Prefix) bool {
	return slices.Contains(c.pins, subnet) || c.complete && c.left != nil && c.left.Covers(subnet)
}

// asked returns the network that a call asks for, and whether that may need judging.
func (c call) asked() (_ engine.Spec, concerns bool) {
	spec, ok := engine.ReadCreate(c.RequestBody, c.version)
	return spec, c.withheld() || ok && spec.IsForeignBridge()
}

// withheld reports whether the engine has kept the body to itself, as Docker 20.10 does a chunked one.
func (c call) withheld() bool {
	return len(c.RequestBody) == 0
}

func (g *Guard) beforeCreate(c call) string {
	spec, concerns := c.asked()
	if spec.IsOverlay() {
		return g.beforeOverlay(spec)
	}
	if !concerns {
		return ""
	}
	ruling, err := inTime(func(ctx context.Context) (ruling api.Ruling, err error) {
		t := g.creates.open(c.RequestBody, spec.Name)
		var cleared clearance
		defer func() {
			if ruling.Refusal != "" || ctx.Err() != nil {
				g.creates.close(t)
			} else {
				g.creates.admit(t, cleared)
			}
		}()
		ruling, cleared, err = g.firstLook(ctx, t, spec, c.withheld())
		return ruling, err
	})
	if err != nil {
		g.logFor(spec).WithError(err).Info("a create is let through, to be judged once it is made")
	}
	return g.pronounce(spec, ruling)
}

// listing returns the engine's networks, if it is quick. Without them, the host still shows most.
func (g *Guard) listing(ctx context.Context) engine.Listing {
	briefly, cancel := context.WithTimeout(ctx, enginePatience)
	defer cancel()
	listing, _ := g.cfg.Engine.Networks(briefly)
	return listing
}

func (g *Guard) firstLook(ctx context.Context, t *ticket, spec engine.Spec, withheld bool) (api.Ruling, clearance, error) {
	briefly, cancel := context.WithTimeout(ctx, enginePatience)
	defer cancel()
	listing := g.listing(briefly)
	spec, whole := listing.Resolve(spec)
	whole = whole && !withheld
	// Programs act on the engine's own words for a name that is taken, or a subnet.
	if listing.Has(spec.Name) {
		return api.Ruling{}, clearance{}, nil
	}

	footprint, cleared := spec.Footprint(), clearance{complete: whole}
	var vetting api.Vetting
	for _, s := range footprint.Subnets {
		if cleared.pins = append(cleared.pins, s.Subnet); !hasAddress(spec.NamedBridge(), s) {
			vetting.Pins = append(vetting.Pins, pinOf(spec, s))
		}
	}
	if footprint.Automatic {
		vetting.Demand = &api.Demand{Pools: g.enginePools(briefly), Size: footprint.Size, Taken: listing.Taken(), Blocks: g.creates.demand(t, listing.Has)}
	}
	if vetting.Pins == nil && vetting.Demand == nil {
		return api.Ruling{}, cleared, nil
	}

	ruling, err := g.cfg.Vet(ctx, vetting)
	switch {
	case err != nil:
		return api.Ruling{}, clearance{}, err
	case ruling.Code == api.NoBlock && !whole, (ruling.Code == api.RouteShadowed || ruling.Code == api.SubnetTaken) && listing.Bridges(ruling.Subnet):
		return api.Ruling{}, clearance{}, nil
	case ruling.Refusal != "" || vetting.Demand == nil:
		return ruling, cleared, nil
	}
	if err := g.creates.steer(t, ruling.Avoid); err != nil {
		return api.Ruling{}, clearance{}, err
	}
	if cleared.left = left(vetting.Demand.Pools, ruling.Avoid); len(ruling.Avoid) > 0 {
		g.steered.Add(1)
		g.logFor(spec).WithField("ranges", len(ruling.Avoid)).Info("steering Docker's choice of a subnet")
	}
	return ruling, cleared, nil
}

// left returns the pools less what is avoided. Unknown pools may be anywhere.
func left(pools []settings.Pool, avoid []netip.Prefix) *ranges.Set {
	set := ranges.Of(settings.Settings{Pools: pools}.Bases()...)
	if len(pools) == 0 {
		set.Add(netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	}
	for _, p := range avoid {
		set.Remove(p)
	}
	return set
}

// hasAddress reports whether a bridge that is there already has the very address that the
// network would give it, so that nothing on the host changes.
func hasAddress(bridge string, s engine.Subnet) bool {
	if bridge == "" {
		return false
	}
	link, err := net.InterfaceByName(bridge)
	if err != nil {
		return false
	}
	gateway := s.Gateway
	if !gateway.IsValid() && !s.Range.IsValid() {
		gateway = s.Subnet.Addr().Next()
	}
	addrs, _ := link.Addrs()
	return slices.ContainsFunc(addrs, func(a net.Addr) bool { return a.String() == netip.PrefixFrom(gateway, s.Subnet.Bits()).String() })
}

// pinOf leaves out the address range, with which no two bridges can share a subnet.
func pinOf(spec engine.Spec, s engine.Subnet) api.Pin {
	return api.Pin{Subnet: s.Subnet.String(), Options: ipam.ForeignOptions(spec.IPAM.Options, spec.Labels)}
}

func (g *Guard) afterCreate(c call) string {
	asked, concerns := c.asked()
	if !concerns {
		return ""
	}
	var created struct{ ID string }
	made := c.ResponseStatusCode == http.StatusCreated && json.Unmarshal(c.ResponseBody, &created) == nil
	type verdict struct {
		engine.Spec
		api.Ruling
	}
	v, err := inTime(func(ctx context.Context) (v verdict, err error) {
		if cleared := g.creates.finish(c.RequestBody); made {
			v.Spec, v.Ruling, err = g.secondLook(ctx, created.ID, cleared)
		}
		return v, err
	})
	if err != nil && made {
		g.noteUnjudged(g.logFor(asked).WithField("id", created.ID), "a network", err)
	}
	refusal := g.pronounce(v.Spec, v.Ruling)
	if refusal == "" {
		return ""
	}
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second) // The engine gives up after 30.
	defer cancel()
	if err := g.cfg.Engine.RemoveNetwork(ctx, created.ID); err != nil {
		g.logFor(v.Spec).Errorf("a harmful network could not be removed: %v; remove it yourself", err)
		return fmt.Sprintf("%s; but removing it failed (%v), so first run 'docker network rm %.12s'", refusal, err, created.ID)
	}
	return refusal
}

func (g *Guard) secondLook(ctx context.Context, id string, cleared clearance) (engine.Spec, api.Ruling, error) {
	briefly, cancel := context.WithTimeout(ctx, 2*enginePatience)
	defer cancel()
	spec, err := g.cfg.Engine.Network(briefly, id)
	if err != nil && cleared.complete {
		return spec, api.Ruling{}, nil
	}
	var vetting api.Vetting
	for _, s := range spec.Footprint().Subnets {
		if pin := pinOf(spec, s); !cleared.covers(s.Subnet) {
			pin.Replaces, pin.Bridges, pin.Fixed = []netip.Prefix{s.Subnet}, []string{spec.Bridge()}, []netip.Addr{}
			vetting.Pins = append(vetting.Pins, pin)
		}
	}
	if vetting.Pins == nil {
		return spec, api.Ruling{}, err
	}
	ruling, err := g.cfg.Vet(ctx, vetting)
	if spec.NamedBridge() != "" && !cleared.complete && ruling.Refusal != "" && ruling.Code != api.GatewaySwallowed {
		return spec, api.Ruling{}, errors.New("its bridge may have been on that LAN before")
	}
	return spec, ruling, err
}

func (g *Guard) noteUnjudged(log logrus.FieldLogger, what string, why error) {
	g.unjudged.Add(1)
	log.Warnf("%s was made unjudged: %v; 'safe-ipam doctor' says whether it does harm", what, why)
}

// pronounce logs a ruling, and returns its refusal as the user is to see it.
func (g *Guard) pronounce(spec engine.Spec, ruling api.Ruling) string {
	for _, warning := range ruling.Warnings {
		g.logFor(spec).Warn("allowed, but " + warning)
	}
	if ruling.Refusal == "" {
		return ""
	}
	g.logFor(spec).WithField("code", ruling.Code).Warn("refused: " + ruling.Refusal)
	return fmt.Sprintf("network %s: %s", text.ShellWord(shortName(spec)), ruling.Refusal)
}

func (g *Guard) logFor(spec engine.Spec) logrus.FieldLogger {
	return g.cfg.Log.WithField("network", shortName(spec))
}

func shortName(spec engine.Spec) string {
	return fmt.Sprintf("%.128s", spec.Name)
}
