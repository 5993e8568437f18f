package install

import (
	"context"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/ipam/codes"
)

// Uninstall removes the driver, its state and the agent, unless a network or dockerd still needs them.
// Docker's own check misses the bare name, and every name after a dockerd restart.
func Uninstall(ctx context.Context, opts Options) (r Result, err error) {
	in, end, err := begin(ctx, opts)
	if err != nil {
		return r, err
	}
	defer end()
	if err := in.readServices(ctx); err != nil {
		return r, err
	}
	if err := in.mayRemoveAgent(ctx); err != nil {
		return r, err
	}
	networks, err := in.docker.ListNetworks(ctx)
	if err != nil {
		return r, err
	}
	if users := Users(networks); len(users) > 0 && !opts.KeepDriver {
		return r, codes.Refuse(codes.Declined, "these networks use safe-ipam, and their containers could not start without it: %s"+
			". Remove them first, with 'docker network rm' or 'docker compose down'", strings.Join(users, ", "))
	}
	r.Agent, err = in.removeAgent(ctx)
	if err == nil && !opts.KeepDriver { // The service goes first, or it would put the driver back.
		r.Driver, err = in.uninstall(ctx, docker.PluginName)
	}
	r.Changed = r.Driver.changed() || r.Agent.changed()
	return r, err
}

// Users returns the names of the networks that need the installed driver.
func Users(networks docker.Networks) []string {
	return networks.Where(func(n docker.Network) bool {
		return n.IPAM.Driver == docker.DriverName || n.IPAM.Driver == docker.PluginName
	}).Names()
}

// uninstall deletes a plugin. Its backup goes first, or that would bring it back.
func (in *installer) uninstall(ctx context.Context, name string) (Outcome, error) {
	found, err := in.find(ctx, name)
	if err != nil || found == (installation{}) {
		return Outcome{Name: name, Action: Absent}, err
	}
	for _, p := range []*docker.Plugin{found.backup, found.trial, found.current} {
		if err := in.docker.Remove(ctx, p); err != nil {
			return Outcome{Name: name, Action: Removed}, err
		}
	}
	return Outcome{Name: name, Action: Removed}, nil
}
