package compose

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Site is what is known of where a project would be deployed.
type Site struct {
	Advisor api.Advisor
	// IsPlugin says that the advisor is the one that will decide on the networks that name it.
	IsPlugin bool
	// Existing holds dockerd's networks. The project's own are not in its way.
	Existing docker.Networks
	// TakesHostBits says that dockerd is known to be older than Docker 25.
	TakesHostBits bool
	// Covered reports whether steering or safe pools look after Docker's own choice.
	Covered func() bool
	// SwarmCovered reports whether the pool of a Swarm's own driver is known to be safe.
	SwarmCovered func() bool
	// Compose returns the version that is installed.
	Compose func() Version
	// BuiltInPools holds the pools of the built-in driver, which are taken to be its defaults if dockerd is not asked.
	BuiltInPools []cidr.Pool
	// IsAutomatic reports whether one of Existing has its subnet by Docker's choice, and can be moved with no more ado.
	IsAutomatic func(docker.Network) bool
	// Elsewhere says why dockerd is not on this host, if it is not.
	Elsewhere error
	// Installed says that a driver is installed here, whether or not it answers.
	Installed bool
}

// Survey returns the site of a dockerd, for the caller to add the advisor. It asks dockerd
// only if askEngine is set, and is of use even if dockerd does not answer.
func Survey(ctx context.Context, target docker.Target, askEngine bool) (*Site, error) {
	s := &Site{Elsewhere: target.Elsewhere(), Installed: client.Listens(), BuiltInPools: docker.DefaultPools()}
	s.Compose = sync.OnceValue(func() Version { return installedVersion(ctx) })
	s.IsAutomatic = func(n docker.Network) bool { return isAutomatic(ctx, target, n, s) }
	var info docker.Info
	s.SwarmCovered = sync.OnceValue(func() bool { return s.areSafe(info.SwarmPools(), true) })
	s.Covered = sync.OnceValue(func() bool {
		if s.Elsewhere != nil || len(s.Existing) == 0 {
			return false
		}
		if status, err := s.Advisor.Status(); err == nil && status.Agent && status.InForce().IsOn(settings.ProtectHost) {
			return true
		}
		return docker.ProbeGuard(ctx, target).State == docker.Guarded ||
			len(info.DefaultAddressPools) > 0 && s.areSafe(cidr.Bases(info.Pools()), false)
	})
	if s.Elsewhere != nil || !askEngine {
		return s, nil
	}
	engine, err := docker.Connect(ctx, target)
	if err != nil {
		return s, err
	}
	defer engine.Close()
	if s.Existing, err = engine.Networks(ctx); err != nil {
		return s, err
	}
	if info, err = engine.Info(ctx); err == nil { // Without it, no pool is known to be safe.
		s.BuiltInPools = info.Pools()
	}
	if snap, err := routes.NewTracker().Interfaces(); err == nil && !s.Existing.AreHere(snap.Links) {
		s.Elsewhere = fmt.Errorf("the bridges of Docker at %s are not on this host; run this where they are", engine.Target.Host())
	}
	plugins, err := engine.Plugins(ctx)
	s.TakesHostBits = engine.TakesHostBits()
	s.Installed = s.Installed || len(plugins) > 0
	return s, err
}

// areSafe reports whether there are pools, and they hold nothing but Docker's own networks.
func (s *Site) areSafe(pools []netip.Prefix, overlay bool) bool {
	if len(pools) == 0 || s.Elsewhere != nil {
		return false
	}
	var pins []ipam.Pin
	for _, pool := range pools {
		pin := s.Existing.Occupied()
		pin.Subnet = pool.String()
		pin.Overlay = overlay
		pins = append(pins, pin)
	}
	verdicts, err := s.Advisor.Check(pins)
	return err == nil && !slices.ContainsFunc(verdicts, func(v ipam.Verdict) bool {
		return !v.Accepted || v.Hinted || v.Public || v.Presumed && host.LowerLANRange().Overlaps(v.Subnet)
	})
}

// Judge returns the verdict on another subnet for one of a project's networks.
func (s *Site) Judge(project *Project, n Network, subnet netip.Prefix) (ipam.Verdict, error) {
	verdicts, err := s.Advisor.Check([]ipam.Pin{project.pin(n, Subnet{Subnet: subnet.String()}, s.Existing)})
	if err != nil {
		return ipam.Verdict{}, err
	}
	return verdicts[0], nil
}
