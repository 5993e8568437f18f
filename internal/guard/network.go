package guard

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/docker/go-plugins-helpers/authorization"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// A create is judged before dockerd acts, and what that did not cover is judged afterwards,
// when the cure is to remove the network. So the first look may miss: an IPv6 subnet cannot be
// steered, dockerd does not show all of some requests, and a crash loses what was under way.

// An approval is what the first look has found to be safe.
type approval struct {
	pins []netip.Prefix
	// left is where the built-in driver was left to choose, if it was steered.
	left *cidr.Set
	// complete says that dockerd showed the whole request.
	complete bool
}

func (c approval) covers(subnet netip.Prefix) bool {
	return slices.Contains(c.pins, subnet) || c.complete && c.left != nil && c.left.Covers(subnet)
}

// asked returns the network that a call asks for, and whether the network may need judging.
func (c call) asked() (_ docker.Network, concerns bool) {
	n, ok := docker.ReadCreate(c.RequestBody, c.version)
	return n, c.withheld || ok && n.IsForeignBridge()
}

func (g *Guard) beforeCreate(c call) string {
	n, concerns := c.asked()
	if n.IsOverlay() {
		return g.beforeOverlay(n)
	}
	if !concerns {
		return ""
	}
	verdict, err := inTime(func(ctx context.Context) (verdict api.Ruling, err error) {
		cr := g.creates.open(c.RequestBody, n.Name)
		var approved approval
		defer func() {
			if verdict.Refuses() || ctx.Err() != nil {
				g.creates.close(cr)
			} else {
				g.creates.admit(cr, approved)
			}
		}()
		verdict, approved, err = g.firstLook(ctx, cr, n, c.withheld)
		return verdict, err
	})
	if err != nil {
		g.logFor(n).WithError(err).Info("a create is let through, to be judged once it is made")
	}
	return g.logVerdict(n, verdict)
}

// networks returns dockerd's, if it is quick. Without them, the host still shows most.
func (g *Guard) networks(ctx context.Context) docker.Networks {
	briefly, cancel := context.WithTimeout(ctx, engineTimeout)
	defer cancel()
	existing, _ := g.cfg.Engine.ListNetworks(briefly)
	return existing
}

func (g *Guard) firstLook(ctx context.Context, cr *create, n docker.Network, withheld bool) (api.Ruling, approval, error) {
	briefly, cancel := context.WithTimeout(ctx, engineTimeout)
	defer cancel()
	existing := g.networks(briefly)
	n, whole := existing.Resolve(n)
	approved := approval{complete: whole && !withheld}
	exists := func(name string) bool { return len(existing.Named(name)) > 0 }
	if exists(n.Name) { // Programs act on dockerd's own words for a name that is taken.
		return api.Ruling{}, approval{}, nil
	}
	req := ipam.ForeignRequest{Automatic: automatic(n, existing)}
	for _, c := range n.ForeignPins() {
		approved.pins = append(approved.pins, c.Subnet)
		req.Pins = append(req.Pins, n.Pin(c))
	}
	if req.Automatic != nil {
		req.Automatic.Blocks = g.creates.wantBlock(cr, exists)
		req.Automatic.Pools = g.cfg.Pools.Get(briefly)
	} else if req.Pins == nil {
		return api.Ruling{}, approved, nil
	}
	verdict, err := g.cfg.Authorize(ctx, req)
	switch {
	case err != nil || leavesToDockerd(verdict, existing, approved.complete):
		return api.Ruling{}, approval{}, err
	case verdict.Refuses() || req.Automatic == nil:
		return verdict, approved, nil
	}
	if err := g.creates.steer(cr, verdict.Verdict); err != nil {
		return api.Ruling{}, approval{}, err
	}
	approved.left = left(req.Automatic.Pools, verdict.Avoid)
	if len(verdict.Avoid) > 0 {
		g.steered.Add(1)
		g.logFor(n).WithField("ranges", len(verdict.Avoid)).Info("steering Docker's choice of a subnet")
	}
	return verdict, approved, nil
}

// automatic returns the start of a request, if the built-in driver is to choose an IPv4 subnet that
// the host will route. A Swarm's bridge is made later, and is steered by the standing routes.
func automatic(n docker.Network, existing docker.Networks) *ipam.BuiltInRequest {
	if n.IPAMDriver() != docker.BuiltInDriver || !n.Routes(false) || n.Scope == "swarm" {
		return nil
	}
	req := &ipam.BuiltInRequest{Taken: existing.TakenBlocks()}
	for _, p := range n.Prefixes() {
		if p.Addr() == netip.IPv4Unspecified() {
			req.Size = p.Bits()
		} else if p.Addr().Is4() {
			return nil
		}
	}
	return req
}

// leavesToDockerd reports whether a refusal is better not made: the request may have a pin that
// dockerd has not shown, or dockerd will refuse it for another bridge, in words that programs know.
func leavesToDockerd(v api.Ruling, existing docker.Networks, complete bool) bool {
	switch v.Code {
	case codes.NoBlock:
		return !complete
	case codes.RouteShadowed, codes.SubnetTaken:
		return slices.ContainsFunc(existing.Where(docker.Network.IsBridge).Prefixes(), v.Subnet.Overlaps)
	}
	return false
}

// left returns the pools less what is avoided. Unknown pools may be anywhere.
func left(pools []cidr.Pool, avoid []netip.Prefix) *cidr.Set {
	set := cidr.SetOf(cidr.Bases(pools)...)
	if len(pools) == 0 {
		set.Add(netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	}
	for _, p := range avoid {
		set.Remove(p)
	}
	return set
}

// afterCreate returns why a call that has been made must be reported as failed, if it must.
func (g *Guard) afterCreate(req *authorization.Request) string {
	c := callOf(req)
	if !c.createsNetwork() {
		return ""
	}
	asked, concerns := c.asked()
	if !concerns {
		return ""
	}
	var created struct{ ID string }
	made := c.ResponseStatusCode == http.StatusCreated && json.Unmarshal(c.ResponseBody, &created) == nil
	type outcome struct {
		docker.Network
		api.Ruling
	}
	v, err := inTime(func(ctx context.Context) (v outcome, err error) {
		if approved := g.creates.finish(c.RequestBody); made {
			v.Network, v.Ruling, err = g.secondLook(ctx, created.ID, approved)
		}
		return v, err
	})
	if err != nil && made {
		g.noteUnjudged(g.logFor(asked).WithField("id", created.ID), "a network", err)
	}
	refusal := g.logVerdict(v.Network, v.Ruling)
	if refusal == "" {
		return ""
	}
	ctx, cancel := context.WithTimeout(context.Background(), removalTimeout)
	defer cancel()
	if err := g.cfg.Engine.RemoveNetwork(ctx, v.Network); err != nil {
		g.logFor(v.Network).Errorf("a harmful network could not be removed: %v; remove it yourself", err)
		return fmt.Sprintf("%s; but removing it failed (%v), so first run 'docker network rm %.12s'", refusal, err, created.ID)
	}
	return refusal
}

func (g *Guard) secondLook(ctx context.Context, id string, approved approval) (docker.Network, api.Ruling, error) {
	briefly, cancel := context.WithTimeout(ctx, 2*engineTimeout)
	defer cancel()
	n, err := g.cfg.Engine.InspectNetwork(briefly, id)
	if err != nil && approved.complete {
		return n, api.Ruling{}, nil
	}
	var req ipam.ForeignRequest
	for _, s := range n.ForeignPins() {
		if pin := n.Pin(s); !approved.covers(s.Subnet) {
			pin.Bridge = "" // It has the address now, in any case.
			pin.Replaces = []netip.Prefix{s.Subnet}
			pin.Bridges = []string{n.Bridge()}
			pin.Fixed = []netip.Addr{}
			req.Pins = append(req.Pins, pin)
		}
	}
	if req.Pins == nil {
		return n, api.Ruling{}, err
	}
	verdict, err := g.cfg.Authorize(ctx, req)
	if n.NamedBridge() != "" && !approved.complete && verdict.Refusal != "" && verdict.Code != codes.GatewaySwallowed {
		return n, api.Ruling{}, errors.New("its bridge may have been on that LAN before")
	}
	return n, verdict, err
}

func (g *Guard) noteUnjudged(log logrus.FieldLogger, what string, why error) {
	g.unjudged.Add(1)
	log.Warnf("%s was made unjudged: %v; 'safe-ipam doctor' says whether it does harm", what, why)
}

// logVerdict logs a verdict, and returns its refusal as the user is to see it.
func (g *Guard) logVerdict(n docker.Network, verdict api.Ruling) string {
	for _, warning := range verdict.Warnings {
		g.logFor(n).Warn("allowed, but " + warning)
	}
	logRefusal(g.logFor(n), verdict)
	if !verdict.Refuses() {
		return ""
	}
	return fmt.Sprintf("network %s: %s", text.ShellWord(fmt.Sprintf("%.128s", n.Name)), verdict.Refusal)
}

func logRefusal(log logrus.FieldLogger, verdict api.Ruling) {
	log = log.WithField("code", verdict.Code)
	if verdict.Refuses() {
		log.Warn("refused: " + verdict.Refusal)
	} else if verdict.Refusal != "" {
		log.Warn("would refuse: " + verdict.Refusal)
	}
}

func (g *Guard) logFor(n docker.Network) logrus.FieldLogger {
	return g.cfg.Log.WithField("network", fmt.Sprintf("%.128s", n.Name))
}
