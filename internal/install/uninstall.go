package install

import (
	"context"
	"strings"

	"safe-ipam/internal/engine"
)

// Uninstall removes both plugins and the state, unless a network or dockerd still needs them.
// Docker's own check misses the bare name, and every name after a daemon restart.
func Uninstall(ctx context.Context, opts Options) (r Result, err error) {
	in, end, err := begin(ctx, opts)
	if err != nil {
		return r, err
	}
	defer end()
	if err := in.mayRemoveAgent(ctx); err != nil {
		return r, err
	}
	users, err := in.docker.Using(ctx, engine.DriverName, engine.PluginName)
	if err != nil {
		return r, err
	}
	if len(users) > 0 {
		return r, Refusal("these networks use safe-ipam, and their containers could not start without it: " + strings.Join(users, ", ") +
			". Remove them first, with 'docker network rm' or 'docker compose down'")
	}
	r.Driver.Name, r.Agent.Name = engine.PluginName, engine.AgentName
	if r.Agent.Action, err = in.remove(ctx, engine.AgentName); err == nil {
		r.Driver.Action, err = in.remove(ctx, engine.PluginName)
	}
	r.Changed = r.Driver.changed() || r.Agent.changed()
	return r, err
}

// remove deletes a plugin. Its stash goes first, or that would bring it back.
func (in *installer) remove(ctx context.Context, name string) (Action, error) {
	current, stash, err := in.find(ctx, name)
	action := Absent
	for _, p := range []*engine.Plugin{stash, current} {
		if p != nil && err == nil {
			action, err = Removed, in.docker.Remove(ctx, *p)
		}
	}
	return action, err
}
