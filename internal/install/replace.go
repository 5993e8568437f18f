package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/store"
)

// Upgrading a plugin in place takes a registry, and removing one deletes its state. So
// a plugin is replaced in steps, each of which the engine makes whole or not at all:
//
//  1. The old plugin is disabled, and its settings and state are read.
//  2. They go into a stash, which is a plugin too: no prune removes one.
//  3. The old plugin is removed.
//  4. The new one is created with them inside, and enabled.
//  5. The stash is removed.
//
// So a plugin under the real name is always fit to be enabled, and the stash counts
// only while there is none.

// A permanent error is not worth another try.
type permanent struct{ error }

func (p permanent) Unwrap() error { return p.error }

var errTooNew = errors.New("the installed driver's state is too new for this version, so nothing was changed; " +
	"to go back all the same, see 'Roll back' in the operations manual")

// converge brings one part in line, from wherever an earlier run stopped. It tries
// again after a failure, which may be a step of such a run that was still under way.
func (in *installer) converge(ctx context.Context, p part, renew bool) (action Action, err error) {
	action = Unchanged
	for try := 1; ; try++ {
		err = in.advance(ctx, p, renew && action != Replaced, &action)
		stuck := errors.Is(err, engine.ErrStuck)
		if err == nil || try == 3 || errors.As(err, new(permanent)) && !stuck {
			return action, err
		}
		renew = renew || stuck
		time.Sleep(time.Second)
	}
}

func (in *installer) advance(ctx context.Context, p part, renew bool, action *Action) error {
	current, stash, err := in.find(ctx, p.name)
	if err == nil && (stash != nil || current != nil && !current.Enabled) {
		// The engine may still be enabling it for a run that was killed, and would botch a second call.
		time.Sleep(2 * time.Second)
		current, stash, err = in.find(ctx, p.name)
	}
	if err != nil {
		return err
	}
	if current == nil || renew || !p.isBuildOf(*current) {
		if err := in.replace(ctx, p, current, stash); err != nil {
			return err
		}
		if *action = Replaced; current == nil && stash == nil {
			*action = Installed
		}
		if current, stash, err = in.find(ctx, p.name); err != nil || current == nil {
			return errors.Join(err, fmt.Errorf("plugin %s is gone again", p.name))
		}
	}
	if !current.Enabled {
		if err = in.docker.Enable(ctx, *current); err != nil {
			err = permanent{err}
		} else if *action == Unchanged {
			*action = Enabled
		}
	}
	if stash != nil {
		err = errors.Join(err, in.docker.Remove(ctx, *stash))
	}
	return err
}

// find returns a plugin and its stash, or nil for one that does not exist.
func (in *installer) find(ctx context.Context, name string) (current, stash *engine.Plugin, _ error) {
	plugins, err := in.docker.AllPlugins(ctx)
	named := func(name string) *engine.Plugin {
		if i := slices.IndexFunc(plugins, func(p engine.Plugin) bool { return p.Name == name }); i >= 0 {
			return &plugins[i]
		}
		return nil
	}
	return named(name), named(stashName(name)), err
}

// replace takes steps 1 to 3, and creates the new plugin.
func (in *installer) replace(ctx context.Context, p part, current, stash *engine.Plugin) (err error) {
	c := cargo{env: settings.Raw{}}
	if current != nil {
		c, err = in.retire(ctx, p, *current, stash)
		c.from = current.ID
	} else if stash != nil {
		c, err = in.unload(ctx, p, *stash, func() error { return nil })
	}
	if err == nil {
		err = in.amend(p, &c)
	}
	if err != nil {
		return err
	}
	return in.docker.CreatePlugin(ctx, p.name, p.loaded(c))
}

// retire removes a plugin once its cargo is stashed, or else leaves it as it was.
func (in *installer) retire(ctx context.Context, p part, old engine.Plugin, staleStash *engine.Plugin) (c cargo, err error) {
	disabled := false
	defer func() {
		if err != nil && disabled {
			err = errors.Join(err, in.docker.Enable(ctx, old))
		}
	}()
	c, err = in.unload(ctx, p, old, func() (err error) {
		if old.Enabled {
			err = in.docker.Disable(ctx, old)
			disabled = err == nil
		}
		return err
	})
	if err != nil {
		return c, err
	}
	if tooNew, _ := store.TooNew(c.state[store.FileName]); tooNew {
		return c, permanent{errTooNew}
	}
	if now, _, err := in.find(ctx, p.name); err != nil || now == nil || now.ID != old.ID || now.Enabled {
		disabled = disabled && err != nil
		return c, errors.Join(err, fmt.Errorf("plugin %s was changed meanwhile", p.name))
	}
	if staleStash != nil {
		if err := in.docker.Remove(ctx, *staleStash); err != nil {
			return c, err
		}
	}
	if err := in.docker.CreatePlugin(ctx, stashName(p.name), p.stash(c)); err != nil {
		return c, err
	}
	return c, in.docker.Remove(ctx, old)
}

// unload reads a plugin's cargo. It calls stop as late as it can.
func (in *installer) unload(ctx context.Context, p part, from engine.Plugin, stop func() error) (c cargo, _ error) {
	c.env = maps.Clone(from.Settings)
	if !p.stateful {
		return c, stop()
	}
	defer in.docker.DismissCourier(ctx)
	courier, err := in.docker.NewCourier(ctx, from)
	if err == nil {
		err = stop()
	}
	if err == nil {
		c.state, err = courier.State(ctx, InheritedDir)
	}
	return c, err
}

// amend puts the given settings into a cargo, in place of any from the set command.
func (in *installer) amend(p part, c *cargo) (err error) {
	maps.Copy(c.env, in.Settings)
	if stored, ok := c.stored(); ok && p.stateful {
		c.state[store.SettingsName], err = json.Marshal(stored.Overruled(in.Settings))
	}
	return err
}

// stored returns the cargo's stored settings. The driver reports a file that is damaged.
func (c cargo) stored() (stored settings.Stored, ok bool) {
	ok = json.Unmarshal(c.state[store.SettingsName], &stored) == nil
	return stored, ok
}
