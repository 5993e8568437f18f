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
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/ipam"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file reads the engine, the driver and the host. Each takes milliseconds, so they are read side by side.

func (a *audit) read(ctx context.Context, opts Options) error {
	asked := job.Go(func() (api.None, error) { a.askPlugin(ctx, opts); return api.None{}, nil })
	listing, engineErr := a.askEngine(ctx, opts)
	if err := (<-asked).Err; err != nil {
		return err
	}
	if a.plugin == nil && (len(a.installed) > 0 || errors.Is(a.unreachable, fs.ErrPermission)) {
		a.Skipped = append(a.Skipped, fmt.Sprintf("the plugin's state, pools and memory: %v", a.unreachable))
	}
	if err := a.readSettings(ctx, opts); err != nil {
		return err
	}
	if a.infoErr == nil && len(a.enginePools) == 0 {
		a.enginePools = opts.EnginePools
	}

	a.listed = listing.All
	if err := a.readHost(a.listed); err != nil {
		return err
	}
	switch {
	case engineErr != nil:
	case opts.Brief:
		engineErr = a.countContainers(ctx)
	default:
		a.networks, engineErr = listing.Networks(ctx)
	}
	if engineErr != nil && opts.Docker != nil {
		return engineErr
	}
	if engineErr != nil {
		a.closeEngine(opts)
		a.Skipped, a.Inconclusive = append(a.Skipped, fmt.Sprintf("Docker's networks, apart from their bridges: %v", engineErr)), true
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

func (a *audit) close(opts Options) {
	a.closeEngine(opts)
	if a.plugin != nil {
		a.plugin.Close()
	}
}

// closeEngine leaves open a connection that the caller has given.
func (a *audit) closeEngine(opts Options) {
	if a.docker != nil && opts.Docker == nil {
		a.docker.Close()
	}
	a.docker = nil
}

func (a *audit) askEngine(ctx context.Context, opts Options) (listing docker.Listing, err error) {
	if opts.Stopped {
		return listing, errors.New("dockerd is not running")
	}
	if a.docker = opts.Docker; a.docker == nil {
		if a.docker, err = docker.Connect(ctx, opts.Engine); err != nil {
			return listing, err
		}
	}
	var calls errgroup.Group
	calls.Go(func() (err error) {
		if opts.Brief {
			listing.All, err = a.docker.ListNetworks(ctx)
		} else {
			listing, err = a.docker.BeginListing(ctx)
		}
		return err
	})
	calls.Go(func() (err error) { a.installed, err = a.docker.Plugins(ctx); return err })
	if a.info, a.infoErr = a.docker.Info(ctx); a.infoErr == nil {
		a.enginePools, a.InSwarm, a.SwarmPools = a.info.Pools(), a.info.InSwarm(), a.info.SwarmPools()
	}
	err = calls.Wait()
	return listing, err
}

func (a *audit) askPlugin(ctx context.Context, opts Options) {
	if a.plugin, a.unreachable = plugin.Dial(opts.Socket); a.unreachable == nil {
		if opts.Sampled {
			a.status, a.unreachable = plugin.Call(ctx, a.plugin, api.SampledMethod, api.None{})
		} else {
			a.status, a.unreachable = plugin.Call(ctx, a.plugin, api.StatusMethod, api.Asker{})
		}
		if a.unreachable != nil {
			a.plugin.Close()
		}
	}
	if a.unreachable != nil {
		a.plugin = nil
	}
}

// readSettings takes the plugin's from the plugin, or else from what is known of it.
func (a *audit) readSettings(ctx context.Context, opts Options) (err error) {
	var files settings.Files
	switch {
	case opts.Wanted != nil:
		a.settings = *opts.Wanted
	case a.plugin == nil && opts.LastKnown != nil:
		a.settings = opts.LastKnown(a.installed)
	case a.plugin == nil:
		values, files := site.Load(docker.Environment(a.installed), files)
		a.settings = settings.Parse(values).With(files)
	case opts.AddFiles != nil:
		a.settings = opts.AddFiles(a.status.Settings)
	default:
		_, files, err = a.plugin.Stored(ctx)
		a.settings = a.status.Settings.With(files)
	}
	if a.plugin == nil && a.settings.Err != nil {
		a.status.BadSetting, a.status.BadNames, a.status.Settings = a.settings.Err.Error(), a.settings.Bad, a.settings
	}
	a.stored, a.settings = a.settings, a.settings.Plus(opts.Given)
	return err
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
	query := host.Query{Settings: a.settings, Subnets: subnetsIn(networks), Areas: settings.Settings{Pools: a.enginePools}.Neighbourhoods().Prefixes()}
	query.Firewall = slices.ContainsFunc(networks.Where(docker.Network.IsBridge).Prefixes(), host.BenchmarkRange().Overlaps)
	for _, n := range networks {
		if n.Bridge() != "" {
			query.Bridges = append(query.Bridges, n.Bridge())
		}
	}
	a.traffic = readTraffic(cidr.SetOf(query.Subnets...))
	a.snap, err = routes.NewTracker().Snapshot(query)
	return err
}

// noteHost takes from the snapshot what the whole audit needs.
func (a *audit) noteHost() {
	a.snap.EnginePools = settings.Bases(a.enginePools)
	a.room = ipam.RoomIn(a.enginePools, a.snap, a.status.Hints, a.networks.BuiltIn().Prefixes(), routes.ReadFirewall)
	a.Skipped, a.excluded = append(a.Skipped, a.snap.Skipped...), a.settings.Excluded.Set()
	if why := a.snap.Firewall.Unreadable; why != "" {
		a.Skipped = append(a.Skipped, "whether the firewall covers "+host.BenchmarkRange().String()+": "+why)
	}
	for _, o := range a.snap.Obstacles {
		if o.Kind == host.KindResolver {
			a.Resolvers = append(a.Resolvers, o.Prefix.Addr())
		}
	}
}
