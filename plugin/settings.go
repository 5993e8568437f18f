package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/plugin/store"
)

// A configuration is the settings at one moment. It is replaced, never changed.
type configuration struct {
	settings.Settings
	stored settings.Stored
	// unreadable says why the values of the set command are missing, if they are.
	unreadable error
}

func (d *Driver) configure(stored settings.Stored, unreadable error) {
	c := &configuration{settings.Parse(stored.InForce()), stored, unreadable}
	if unreadable != nil && c.Err == nil {
		c.Err = fmt.Errorf("bad setting: %w; give its values again with 'safe-ipam set'", unreadable)
	}
	d.config.Store(c)
	d.log.SetLevel(c.LogLevel)
	d.activity.revise()
	d.sampler.Kick() // A new EXCLUDE may lie over a network.
}

// loadSettings is part of load, which has locked the directory.
func (d *Driver) loadSettings() {
	old, unreadable := store.ReadSettings(d.cfg.StateDir)
	stored := old.StartedWith(d.cfg.Start.Values)
	d.configure(stored, unreadable)
	if unreadable == nil {
		d.keepStart(old, stored)
	}
	if err := d.config.Load().Err; err != nil {
		d.log.Errorf("%v; new networks are refused until that is mended", err)
	}
}

// keepStart stores what a start has changed. If that fails, the next start comes to
// the same result.
func (d *Driver) keepStart(old, stored settings.Stored) {
	for name := range old.Set {
		if _, still := stored.Set[name]; !still {
			d.log.WithField("value", stored.Started[name]).Infof("%s is started with a new value, which replaces the one from 'safe-ipam set'", name)
		}
	}
	if !stored.Equal(old) {
		if err := store.WriteSettings(d.cfg.StateDir, stored); err != nil {
			d.log.WithError(err).Warn("cannot store the settings")
		}
	}
}

// agentStartedWith takes the agent's own settings, for the agent keeps no state.
func (d *Driver) agentStartedWith(start settings.Start) {
	values := settings.Raw{}
	for _, name := range settings.AgentNames() {
		values[name] = start.Values[name]
	}
	if c := d.config.Load(); c.stored.StartedWith(values).Equal(c.stored) {
		return
	}
	_ = d.do(func(*ipam.Allocator) {
		c := d.config.Load()
		stored := c.stored.StartedWith(values)
		if d.configure(stored, c.unreadable); c.unreadable == nil {
			d.keepStart(c.stored, stored)
		}
	})
}

// set changes settings, all or none. A request under way keeps those it began with.
func (d *Driver) set(edits []settings.Edit) (api.SetResult, error) {
	if len(edits) == 0 {
		return api.SetResult{}, errors.New("no setting is named, so nothing was changed")
	}
	return transact(d, func(*ipam.Allocator) (result api.SetResult, _ error) {
		old := d.config.Load()
		stored, err := old.stored.Edited(edits)
		if err != nil {
			return result, err
		}
		if result.Changed = !stored.Equal(old.stored) || old.unreadable != nil; result.Changed {
			if err := store.WriteSettings(d.cfg.StateDir, stored); err != nil {
				return result, fmt.Errorf("safe-ipam cannot store its settings, so nothing was changed: %w%s", err, diskAdvice(err))
			}
			d.configure(stored, nil)
		}
		for _, v := range d.values() {
			if slices.ContainsFunc(edits, func(e settings.Edit) bool { return e.Name == v.Name }) {
				result.Settings = append(result.Settings, v)
			}
			if v.Value != old.stored.InForce()[v.Name] {
				d.log.WithField("value", v.Value).Infof("%s is changed", v.Name)
			}
		}
		return result, nil
	})
}

func (d *Driver) values() []settings.Value {
	agent := cmp.Or(d.agent.start.Load(), &settings.Start{})
	return d.config.Load().stored.Values(slices.Concat(d.cfg.Start.Flagged, agent.Flagged))
}
