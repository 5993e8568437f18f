package main

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
	"safe-ipam/routes"
)

// A survey is what check could learn of the place of deployment.
type survey struct {
	compose.Site
	// blind says why a deployment might not go as the check did.
	blind      []string
	swarmPools []netip.Prefix
}

// survey asks the engine only if askEngine is set. Subnets alone do not need it.
func (c *cli) survey(cmd *cobra.Command, askEngine bool) (s survey, err error) {
	ctx, installed := cmd.Context(), false
	elsewhere := c.engine.Elsewhere()
	if elsewhere == nil && askEngine {
		if installed, elsewhere, err = c.surveyEngine(ctx, &s); err != nil {
			c.notef("Docker cannot be reached, so a project that is already up may seem to collide with itself: %v", err)
		}
	}
	if elsewhere != nil {
		s.blind = append(s.blind, "the engine's host: "+elsewhere.Error())
	}
	if s.Advisor, s.IsPlugin, err = c.advisor(cmd); err != nil {
		return s, err
	}
	if !s.IsPlugin && c.socket != "" && (installed || driverListens()) {
		s.blind = append(s.blind, "the installed plugin's settings: run this as root, or in the docker group with the agent installed, and see that the plugin is enabled")
	}
	s.Covered = sync.OnceValue(func() bool { return elsewhere == nil && len(s.Existing) > 0 && c.covered(ctx, s.Site) })
	s.SwarmCovered = sync.OnceValue(func() bool { return elsewhere == nil && areSafe(s.Site, s.swarmPools, true) })
	s.Dropping = sync.OnceValue(func() string { return compose.Dropping(ctx) })
	return s, nil
}

func (c *cli) surveyEngine(ctx context.Context, site *survey) (installed bool, elsewhere, _ error) {
	docker, err := engine.Connect(ctx, c.engine)
	if err != nil {
		return false, nil, err
	}
	defer docker.Close()
	if site.Existing, err = docker.Networks(ctx); err != nil {
		return false, nil, err
	}
	site.TakesHostBits = docker.TakesHostBits()
	if slices.ContainsFunc(site.Existing, func(n engine.Network) bool { return n.Global }) {
		standing, _ := docker.Standing(ctx) // Without it, no pool is known to be safe.
		site.swarmPools = standing.Swarm.Pools
	}
	if snap, err := routes.Interfaces(); err == nil && !engine.AreHere(site.Existing, snap.Links) {
		elsewhere = fmt.Errorf("the bridges of the engine at %s are not on this host; run this where they are", docker.Host())
	}
	plugins, err := docker.Plugins(ctx)
	return len(plugins) > 0, elsewhere, err
}

// driverListens reports whether a driver runs here. Only root can look into its socket's
// directory, but the kernel lists the socket for everyone.
func driverListens() bool {
	sockets, _ := os.ReadFile("/proc/net/unix")
	return regexp.MustCompile(`(?m)/docker/plugins/(\w+/)?safe-ipam\.sock$`).Match(sockets)
}

// covered reports whether the guard is in force, or dockerd has been given pools that are safe.
func (c *cli) covered(ctx context.Context, site compose.Site) bool {
	direct := c.engine.Direct()
	defer direct.Close()
	if direct.Probe(ctx).Passage == engine.Guarded {
		return true
	}
	pools, _ := direct.Pools(ctx)
	return !engine.AreBuiltIn(pools) && areSafe(site, settings.Settings{Pools: pools}.Bases(), false)
}

// areSafe reports whether there are pools, and they hold nothing but Docker's own networks.
func areSafe(site compose.Site, pools []netip.Prefix, overlay bool) bool {
	if len(pools) == 0 {
		return false
	}
	var pins []api.Pin
	for _, pool := range pools {
		pin := engine.Occupied(site.Existing)
		pin.Subnet, pin.Overlay = pool.String(), overlay
		pins = append(pins, pin)
	}
	verdicts, err := site.Advisor.Check(pins)
	return err == nil && !slices.ContainsFunc(verdicts, func(v api.Verdict) bool { return !v.Accepted || v.Hinted })
}
