package plugin

import (
	"errors"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
)

// A configuration is the settings at one moment. It is replaced, never changed.
type configuration struct {
	settings.Settings
	stored settings.Stored
	// loaded says that it has the values of the set command.
	loaded bool
}

func (d *Driver) configure(stored settings.Stored, files settings.Files, loaded bool) {
	if old := d.config.Load(); old != nil && old.loaded && old.stored.Equal(stored) && old.Files.Digest == files.Digest {
		return // as when the state is loaded again
	}
	c := &configuration{stored.Parsed().With(files), stored, loaded}
	d.config.Store(c)
	if d.log.SetLevel(c.LogLevel); c.Err != nil && loaded {
		d.log.Errorf("%v; new networks are refused until that is mended", c.Err)
	}
	d.activity.revise()
	d.sampler.Kick() // A new EXCLUDE may lie over a network.
	d.follower.Kick()
}

// startWith takes the values that the driver or the agent is started with. If they
// cannot be stored, the next start comes to the same result.
func (d *Driver) startWith(values settings.Raw, old settings.Stored, files settings.Files) {
	stored := old.StartedWith(values)
	if d.configure(stored, files, true); stored.Equal(old) {
		return
	}
	for name := range old.Set {
		if _, still := stored.Set[name]; !still {
			d.log.WithField("value", stored.Started[name]).Infof("%s is started with a new value, which replaces the one from 'safe-ipam set'", name)
		}
	}
	if err := d.commit(state.Change{Put: state.Records{Settings: &stored}}); err != nil {
		d.log.Warn(err)
	}
}

// agentStartedWith takes the agent's own settings, so that one rule holds for all.
func (d *Driver) agentStartedWith(start settings.Start) {
	values := settings.Raw{}
	for _, name := range settings.AgentNames() {
		values[name] = start.Values[name]
	}
	if c := d.config.Load(); !c.loaded || !c.stored.StartedWith(values).Equal(c.stored) {
		_ = d.do(func(*ipam.Allocator) { d.startWith(values, d.config.Load().stored, d.config.Load().Files) })
	}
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
		var change state.Change
		if !stored.Equal(old.stored) {
			change.Put.Settings = &stored
		}
		files := old.Files.Without(edits)
		if files.Digest != old.Files.Digest {
			change.Put.Files = &files
		}
		if !change.Empty() {
			if err := d.commit(change); err != nil {
				return result, err
			}
		}
		d.configure(stored, files, true)
		result.Former = d.logChanges(old.stored)
		result.Changed = result.Former != nil || stored.Lost != old.stored.Lost || change.Put.Files != nil
		result.Settings = slices.DeleteFunc(d.values(), func(v settings.Value) bool {
			return !slices.ContainsFunc(edits, func(e settings.Edit) bool { return e.Name == v.Name })
		})
		return result, nil
	})
}

// logChanges logs the settings that have changed, and returns them as they were.
func (d *Driver) logChanges(old settings.Stored) (changed []settings.Value) {
	former := old.InForce()
	for _, v := range d.values() {
		if was := former[v.Name]; was != v.Value && !v.Name.Same(was, v.Value) {
			changed = append(changed, settings.Value{Name: v.Name, Value: was})
			d.log.WithFields(logrus.Fields{"value": v.Value, "was": was}).Infof("%s is changed", v.Name)
		}
	}
	return changed
}

func (d *Driver) values() []settings.Value {
	return d.config.Load().stored.Values(slices.Concat(d.cfg.Start.Flagged, d.agent.latest().Start.Flagged))
}
