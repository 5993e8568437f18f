package audit

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file reads dockerd, the driver and the host. Each takes milliseconds, so they are read side by side.

func (a *audit) read(ctx context.Context) error {
	asked := job.Go(func() (api.None, error) {
		a.askPlugin(ctx)
		return api.None{}, nil
	})
	listing, engineErr := a.askEngine(ctx)
	if err := (<-asked).Err; err != nil {
		return err
	}
	if a.plugin == nil && (len(a.installed) > 0 || errors.Is(a.unreachable, fs.ErrPermission)) {
		a.Skipped = append(a.Skipped, fmt.Sprintf("the plugin's state, pools and memory: %v", a.unreachable))
	}
	if err := a.readSettings(ctx); err != nil {
		return err
	}
	if a.infoErr == nil && len(a.builtInPools) == 0 {
		a.builtInPools = a.request.BuiltInPools
	}

	a.listed = listing.All
	if err := a.readHost(a.listed); err != nil {
		return err
	}
	switch {
	case engineErr != nil:
	case a.request.Brief:
		engineErr = a.countContainers(ctx)
	default:
		a.networks, engineErr = listing.Networks(ctx)
	}
	if engineErr != nil && a.sources.Docker != nil {
		return engineErr
	}
	if engineErr != nil {
		a.closeEngine()
		a.Skipped = append(a.Skipped, fmt.Sprintf("Docker's networks, apart from their bridges: %v", engineErr))
		a.Inconclusive = true
		a.networks = docker.Bridges(a.snap.Addresses)
	}

	// Where the list does not show a subnet, the containers or the bridge's address do.
	read := cidr.SetOf(subnetsIn(a.listed)...)
	a.networks.Complete(a.snap.Addresses)
	if slices.ContainsFunc(subnetsIn(a.networks), func(p netip.Prefix) bool { return !read.Covers(p) }) {
		if err := a.readHost(a.networks); err != nil {
			return err
		}
	}
	a.noteHost()
	return nil
}

func (a *audit) close() {
	a.closeEngine()
	if a.plugin != nil {
		a.plugin.Close()
	}
}

// closeEngine leaves open a connection that the caller has given.
func (a *audit) closeEngine() {
	if a.docker != nil && a.sources.Docker == nil {
		a.docker.Close()
	}
	a.docker = nil
}

func (a *audit) askEngine(ctx context.Context) (listing docker.Listing, err error) {
	if a.request.Stopped {
		return listing, errors.New("dockerd is not running")
	}
	if a.docker = a.sources.Docker; a.docker == nil {
		if a.docker, err = docker.Connect(ctx, a.sources.Engine); err != nil {
			return listing, err
		}
	}
	var calls errgroup.Group
	calls.Go(func() (err error) {
		if a.request.Brief {
			listing.All, err = a.docker.ListNetworks(ctx)
		} else {
			listing, err = a.docker.BeginListing(ctx)
		}
		return err
	})
	calls.Go(func() (err error) {
		a.installed, err = a.docker.Plugins(ctx)
		return err
	})
	if a.info, a.infoErr = a.docker.Info(ctx); a.infoErr == nil {
		a.builtInPools = a.info.Pools()
		a.InSwarm = a.info.InSwarm()
		a.SwarmPools = a.info.SwarmPools()
	}
	err = calls.Wait()
	return listing, err
}

func (a *audit) askPlugin(ctx context.Context) {
	if a.plugin, a.unreachable = client.Dial(a.sources.Socket); a.unreachable == nil {
		if a.sources.Sampled {
			a.status, a.unreachable = client.Call(ctx, a.plugin, api.SampledMethod, api.None{})
		} else {
			a.status, a.unreachable = client.Call(ctx, a.plugin, api.StatusMethod, api.Asker{})
		}
		if a.unreachable != nil {
			a.plugin.Close()
		}
	}
	if a.unreachable != nil {
		a.plugin = nil
	}
}

func (a *audit) readSettings(ctx context.Context) (err error) {
	read := a.sources.Settings
	if read == nil {
		read = usualSettings
	}
	a.stored, err = read(ctx, Driver{Client: a.plugin, Status: a.status, Installed: a.installed})
	if a.plugin == nil && a.stored.Err != nil {
		a.status.BadSetting = a.stored.Err.Error()
		a.status.BadNames = a.stored.Bad
		a.status.Settings = a.stored
	}
	a.settings = a.stored.Plus(a.request.Given)
	return err
}

// usualSettings takes the driver's settings from the driver, or else from its plugin's environment and the files.
func usualSettings(ctx context.Context, driver Driver) (settings.Settings, error) {
	if driver.Client == nil {
		record := settings.RecordOf(docker.Environment(driver.Installed), settings.Files{})
		return site.Reread(record).Parsed(), nil
	}
	record, err := driver.Client.Settings(ctx, settings.Files{})
	return driver.Status.Settings.With(record.Files), err
}

func subnetsIn(networks docker.Networks) (subnets []netip.Prefix) {
	for _, n := range networks {
		for _, s := range subnetsOf(n) {
			subnets = append(subnets, s.Subnet)
		}
	}
	return subnets
}

// readHost takes a snapshot around the subnets of some networks, and reads the traffic in them.
func (a *audit) readHost(networks docker.Networks) (err error) {
	query := a.settings.Policy().Query()
	query.Subnets = subnetsIn(networks)
	query.Areas = cidr.Neighbourhoods(a.builtInPools).Prefixes()
	query.Firewall = slices.ContainsFunc(networks.Where(docker.Network.IsBridge).Prefixes(), host.BenchmarkRange().Overlaps)
	for _, n := range networks {
		if n.Bridge() != "" {
			query.Bridges = append(query.Bridges, n.Bridge())
		}
	}
	a.traffic = readTraffic(cidr.SetOf(query.Subnets...))
	a.snap, err = query.Take(routes.NewTracker().Snapshot)
	return err
}

// noteHost takes from the snapshot what the whole audit needs.
func (a *audit) noteHost() {
	a.snap.BuiltInPools = cidr.Bases(a.builtInPools)
	a.room = ipam.RoomIn(a.builtInPools, a.snap, a.status.Hints, a.networks.BuiltIn().Prefixes(), routes.ReadFirewall)
	a.Skipped = append(a.Skipped, a.snap.Skipped...)
	a.excluded = a.settings.Excluded.Set()
	if why := a.snap.Firewall.Unreadable; why != "" {
		a.Skipped = append(a.Skipped, "whether the firewall covers "+host.BenchmarkRange().String()+": "+why)
	}
	for _, o := range a.snap.Obstacles {
		if o.Kind == host.KindResolver {
			a.Resolvers = append(a.Resolvers, o.Prefix.Addr())
		}
	}
}
