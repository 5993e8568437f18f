package plugin

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// The driver owns the settings. Whoever starts a part, runs the set command or reads the operator's files
// asks for a change here, and the result is stored with the state.

// manyRecords is how many ranges or records leave garbage that an idle process would keep for minutes.
const manyRecords = 1000

// A configuration is the settings at one moment. It is replaced, never changed.
type configuration struct {
	settings.Settings
	record settings.Record
	// loaded says that the record is the stored one, and not only the values that the driver was started with.
	loaded bool
}

// configure puts a record in force. A request under way keeps the settings that it began with.
func (d *Driver) configure(record settings.Record, loaded bool) {
	if old := d.config.Load(); old != nil && old.loaded && old.record.Equal(record) {
		return // as when the state is loaded again
	}
	c := &configuration{record.Parsed(), record, loaded}
	d.config.Store(c)
	d.log.SetLevel(c.LogLevel)
	if c.Err != nil && loaded {
		d.log.Errorf("%v; new networks are refused until that is mended", c.Err)
	}
	d.activity.revise()
	d.sampler.Kick() // A new EXCLUDE may lie over a network.
	d.loader.Kick()
}

// storeSettings writes the parts of a record that are new. The caller holds the lock.
func (d *Driver) storeSettings(old, next settings.Record) error {
	if old.Equal(next) {
		return nil
	}
	var stored *settings.Stored
	if !next.Stored.Equal(old.Stored) {
		stored = &next.Stored
	}
	var files *settings.Files
	if next.Files.Digest != old.Files.Digest {
		files = &next.Files
	}
	return d.write(func() error { return d.store.CommitSettings(stored, files) })
}

// changeSettings stores a record, puts it in force and logs what is new. It returns the changed settings as they were.
// The caller holds the lock.
func (d *Driver) changeSettings(next settings.Record) (former []settings.Value, _ error) {
	old := d.config.Load().record
	if err := d.storeSettings(old, next); err != nil {
		return nil, err
	}
	d.configure(next, true)
	former = d.logChangedValues(old.InForce())
	if next.Files.Digest != old.Files.Digest {
		d.noteChangedFiles(old.Files, next.Files)
	}
	return former, nil
}

// startWith takes the values that the driver or the agent is started with. They are in force even if
// they cannot be stored, since the next start comes to the same result. The caller holds the lock.
func (d *Driver) startWith(values settings.Raw, old settings.Record) {
	next := old.StartedWith(values)
	d.configure(next, true)
	for name := range old.Stored.Set {
		if _, still := next.Stored.Set[name]; !still {
			log := d.log.WithField("value", next.Stored.Started[name])
			log.Infof("%s is started with a new value, which replaces the one from 'safe-ipam set'", name)
		}
	}
	if err := d.storeSettings(old, next); err != nil {
		d.log.Warn(err)
	}
}

// agentStartedWith takes the agent's own settings, so that one rule holds for all.
func (d *Driver) agentStartedWith(start settings.Start) {
	values := settings.Raw{}
	for _, name := range settings.AgentNames() {
		values[name] = start.Values[name]
	}
	if c := d.config.Load(); c.loaded && c.record.StartedWith(values).Equal(c.record) {
		return
	}
	_ = d.do(func(*ipam.Allocator) { d.startWith(values, d.config.Load().record) })
}

// set changes settings, all or none.
func (d *Driver) set(edits []settings.Edit) (api.SetResult, error) {
	if len(edits) == 0 {
		return api.SetResult{}, errors.New("no setting is named, so nothing was changed")
	}
	isNotNamed := func(v settings.Value) bool {
		return !slices.ContainsFunc(edits, func(e settings.Edit) bool { return e.Name == v.Name })
	}
	return transact(d, func(*ipam.Allocator) (api.SetResult, error) {
		old := d.config.Load().record
		next, err := old.Edited(edits)
		if err != nil {
			return api.SetResult{}, err
		}
		former, err := d.changeSettings(next)
		return api.SetResult{
			Changed:  former != nil || next.Stored.Lost != old.Stored.Lost || next.Files.Digest != old.Files.Digest,
			Settings: slices.DeleteFunc(d.values(), isNotNamed),
			Former:   former,
		}, err
	})
}

func (d *Driver) files(api.None) (settings.Files, error) {
	return d.config.Load().Files, nil
}

// loadFiles takes a reading from a site.Loader, unless another has come between.
func (d *Driver) loadFiles(req api.LoadRequest) error {
	_, err := transact(d, func(*ipam.Allocator) (api.None, error) { return api.None{}, d.takeFiles(req) })
	return err
}

// takeFiles is loadFiles for a caller who holds the lock.
func (d *Driver) takeFiles(req api.LoadRequest) error {
	record := d.config.Load().record
	if record.Files.Digest != req.Replaces {
		return codes.Refuse(codes.Unavailable, "the files were loaded by someone else meanwhile; try again")
	}
	_, err := d.changeSettings(record.WithFiles(req.Files))
	return err
}

// followFiles loads the files again whenever they have changed, until ctx ends.
func (d *Driver) followFiles(ctx context.Context) {
	go d.loader.Watch(ctx, func() settings.Raw { return d.config.Load().record.InForce() })
	load := func(context.Context) (err error) {
		if c := d.config.Load(); c.loaded {
			_, err = d.loader.Load(c.record, d.loadFiles)
		}
		return err
	}
	d.loader.Run(ctx, load, func(err error) { d.log.Warnf("a changed file is not loaded yet: %v", err) })
}

// logChangedValues logs the settings that have changed, and returns them as they were.
func (d *Driver) logChangedValues(former settings.Raw) (changed []settings.Value) {
	for _, v := range d.values() {
		if was := former[v.Name]; was != v.Value && !v.Name.Same(was, v.Value) {
			changed = append(changed, settings.Value{Name: v.Name, Value: was})
			d.log.WithFields(logrus.Fields{"value": v.Value, "was": was}).Infof("%s is changed", v.Name)
		}
	}
	return changed
}

// noteChangedFiles logs what is new in the files, and sorts a long list before a request needs it.
func (d *Driver) noteChangedFiles(old, now settings.Files) {
	changed, dropped := now.Unlike(old)
	for _, f := range changed {
		log := d.log.WithField("file", f.Path)
		log.WithField("ranges", len(f.Ranges)).Info("a range file is loaded")
		for _, note := range f.Notes {
			log.Info(note)
		}
	}
	for _, path := range dropped {
		d.log.WithField("file", path).Info("a range file counts no more")
	}
	for _, problem := range now.Problems() {
		if !slices.Contains(old.Problems(), problem) {
			d.log.Warnf("what a file had last still holds, because %s", problem)
		}
	}
	if slices.ContainsFunc(changed, func(f settings.RangeFile) bool { return len(f.Ranges) > manyRecords }) {
		go func() {
			d.config.Load().Excluded.Sort() // The sort leaves garbage too.
			debug.FreeOSMemory()
		}()
	}
}

func (d *Driver) values() []settings.Value {
	return d.config.Load().record.Stored.Values(slices.Concat(d.cfg.Start.Flagged, d.agent.latest().Start.Flagged))
}
