package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/codes"
	"safe-ipam/plugin/store"
)

// applySettings puts the given settings in force with no restart, if the driver can be
// reached. Otherwise it returns the settings that are not in force.
func (in *installer) applySettings(ctx context.Context, driver spec, r *Result) (stale []settings.Name, _ error) {
	found, err := in.find(ctx, driver.name)
	if err != nil || found.current == nil {
		return nil, errors.Join(err,
			fmt.Errorf("plugin %s is gone again, as if someone had removed it meanwhile; run this again", driver.name))
	}
	if running := in.reach(ctx, *found.current); running != nil {
		defer running.Close()
		return nil, in.setLive(ctx, running, r)
	}
	if len(in.Settings) == 0 {
		return nil, nil
	}
	c, err := in.read(ctx, driver, *found.current, keepRunning)
	if err == nil {
		found, err = in.find(ctx, docker.AgentName)
	}
	if err != nil {
		return nil, err
	}
	var stored settings.Stored
	onlyRead := func(s settings.Stored) settings.Stored {
		stored = s
		return s
	}
	if _, err := store.EditSettings(c.state, onlyRead); err != nil {
		return nil, err
	}

	inForce := stored.StartedWith(c.env).StartedWith(cmp.Or(found.current, &docker.Plugin{}).Settings).InForce()
	for name, value := range in.Settings {
		if !name.Same(value, inForce[name]) || stored.Lost && name == settings.Exclude {
			stale = append(stale, name)
		}
	}
	return stale, nil
}

// reach returns a client of this very plugin, or nil. The sockets here may lead to the
// driver of another dockerd, or to a host process.
func (in *installer) reach(ctx context.Context, p docker.Plugin) *client.Client {
	const callTimeout = 10 * time.Second
	for _, socket := range []string{in.Socket, api.AgentSocket(in.Engine.Socket())} {
		driver := client.New(socket).Within(callTimeout)
		if activity, err := driver.Activity(ctx); err == nil && activity.Installation == idOf(p) {
			return driver
		}
		driver.Close()
	}
	return nil
}

func (in *installer) setLive(ctx context.Context, driver *client.Client, r *Result) error {
	result, err := driver.Set(ctx, in.Settings.Assignments())
	if err != nil && (len(in.Settings) > 0 || codes.Of(err) != codes.BadState) { // A bad state is reported below.
		return err
	}
	r.Changed = result.Changed
	if result.Changed {
		r.Set = result.Settings
	}
	_, _ = dockerd.Tell(driver, in.Engine) // Each command that chooses a block does so again.
	status, err := client.Call(ctx, driver, api.SampledMethod, api.None{})
	r.Driver.Problem = cmp.Or(status.Problems()...)
	return err
}
