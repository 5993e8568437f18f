package install

import (
	"context"
	"errors"
	"slices"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
)

// A Keeper is the part of the agent's service that keeps a managed driver in place.
type Keeper struct {
	Engine docker.Target
	// Settings are the values that the driver last had, if it was a managed plugin.
	Settings settings.Raw
	// Started says that dockerd or the service has just done so. Only then is a disabled driver enabled:
	// dockerd disables one that is slow to start, and at other times someone may be changing its settings.
	Started bool
	// Gone is called before a driver is installed in place of one that has left no trace.
	Gone func()
}

// Keep puts the driver back if it is gone, and removes a managed agent that the service has made needless.
// It returns what it has done to the driver.
func (k Keeper) Keep(ctx context.Context, engine *docker.Client) (Action, error) {
	if plugins, err := engine.AllPlugins(ctx); err != nil || k.isContent(plugins) {
		return Unchanged, err
	}
	in, end, err := begin(ctx, Options{Engine: k.Engine, Progress: func(string) {}})
	if err != nil {
		return Unchanged, err
	}
	defer end()
	outcome := Outcome{Action: Unchanged}
	if k.Settings != nil {
		err = k.keepDriver(ctx, in, &outcome)
	}
	return outcome.Action, errors.Join(err, in.removeManagedAgent(ctx))
}

// isContent spares the usual case the lock, and all further calls.
func (k Keeper) isContent(plugins []docker.Plugin) bool {
	driver := slices.IndexFunc(plugins, docker.Plugin.IsDriver)
	return (k.Settings == nil || driver >= 0 && !k.Started) &&
		!slices.ContainsFunc(plugins, func(p docker.Plugin) bool { return p.Name == docker.AgentName })
}

func (k Keeper) keepDriver(ctx context.Context, in *installer, outcome *Outcome) error {
	drivers, listing := in.docker.Plugins(ctx)
	found, err := in.find(ctx, docker.PluginName)
	err = errors.Join(listing, err)
	switch {
	case err != nil || len(drivers) > 0 && (!k.Started || found.current == nil):
		return err
	case found.current != nil && found.current.Enabled:
		return in.removeLeftovers(ctx, found)
	case found.current != nil && in.docker.Enable(ctx, *found.current) == nil:
		outcome.Action = Enabled
		return in.removeLeftovers(ctx, found)
	case found.current == nil && found.backup == nil:
		k.Gone()
		// The settings become its environment, and so are in force from its first request.
		in.Settings = settings.Raw{}
		for _, name := range settings.Names() {
			in.Settings[name] = k.Settings[name]
		}
	}
	binary, err := in.readBinary(ctx)
	if err != nil {
		return err
	}
	return in.converge(ctx, driverSpec(binary), true, outcome)
}
