package install

import (
	"context"
	"errors"
	"fmt"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
)

// applySettings puts the given settings in force: with no restart if the driver can be
// reached, and else by replacing the plugins.
func (in *installer) applySettings(ctx context.Context, driver, agent part, r *Result) error {
	installed, _, err := in.find(ctx, driver.name)
	if err != nil || installed == nil {
		return errors.Join(err, fmt.Errorf("plugin %s is gone again", driver.name))
	}
	if client := in.reach(*installed); client != nil {
		defer client.Close()
		return in.setLive(client, r)
	}
	if len(in.Settings) == 0 {
		return nil
	}
	inForce, err := in.settingsInForce(ctx, driver, *installed)
	if err != nil {
		return err
	}
	var stale []settings.Name
	for name, value := range in.Settings {
		if !name.Same(value, inForce[name]) {
			stale = append(stale, name)
		}
	}
	if stale == nil {
		return nil
	}
	return in.putInPlace(ctx, driver, agent, stale, r)
}

// reach returns a client of this very plugin, or nil. The sockets here may lead to the
// driver of another engine, or to a host process.
func (in *installer) reach(p engine.Plugin) *control.Client {
	for _, socket := range []string{in.Socket, api.DoorBeside(in.Engine.Socket())} {
		client := control.New(socket).Within(10 * time.Second)
		if pulse, err := client.Pulse(api.PulseRequest{}); err == nil && pulse.Installation == idOf(p) {
			return client
		}
		client.Close()
	}
	return nil
}

func (in *installer) setLive(client *control.Client, r *Result) error {
	var edits []settings.Edit
	for name, value := range in.Settings {
		edits = append(edits, settings.Edit{Name: name, Op: settings.Assign, Value: value})
	}
	if edits != nil {
		result, err := client.Set(edits)
		if err != nil {
			return err
		}
		if result.Changed {
			r.Set = result.Settings
		}
	}
	status, err := client.Sampled()
	if r.Driver.Problem = status.BadSetting; status.BadState != "" {
		r.Driver.Problem = status.BadState
	}
	return err
}

// settingsInForce works them out from the engine's records and the driver's file.
func (in *installer) settingsInForce(ctx context.Context, driver part, installed engine.Plugin) (settings.Raw, error) {
	c, err := in.unload(ctx, driver, installed, func() error { return nil })
	if err != nil {
		return nil, err
	}
	stored, _ := c.stored()
	stored = stored.StartedWith(installed.Settings)
	agent, _, err := in.find(ctx, engine.AgentName)
	if agent != nil {
		stored = stored.StartedWith(agent.Settings)
	}
	return stored.InForce(), err
}
