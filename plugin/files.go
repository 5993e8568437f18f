package plugin

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
)

// The driver stores what the administrator's files held when they were last good. A host process reads them
// itself. A managed plugin cannot see them, and is given them by the agent's service or by a command.

func (d *Driver) files(api.None) (settings.Files, error) {
	return d.config.Load().Files, nil
}

func (d *Driver) loadFiles(req api.LoadRequest) (api.None, error) {
	return transact(d, func(*ipam.Allocator) (none api.None, _ error) {
		if d.config.Load().Files.Digest != req.Replaces {
			return none, api.Refuse(api.Unavailable, "the files were loaded by someone else meanwhile; try again")
		}
		return none, d.takeFiles(req.Files)
	})
}

// takeFiles stores a reading, and puts it in force. The caller holds the lock.
func (d *Driver) takeFiles(files settings.Files) error {
	old := d.config.Load()
	stored := old.stored.Filed(files.Settings)
	if err := d.commit(state.Change{Put: state.Records{Settings: &stored, Files: &files}}); err != nil {
		return err
	}
	d.configure(stored, files, true)
	d.logChanges(old.stored)
	changed, dropped := files.Unlike(old.Files)
	for _, f := range changed {
		d.log.WithField("file", f.Path).WithField("ranges", len(f.Ranges)).Info("a range file is loaded")
		for _, note := range f.Notes {
			d.log.WithField("file", f.Path).Info(note)
		}
	}
	for _, path := range dropped {
		d.log.WithField("file", path).Info("a range file counts no more")
	}
	for _, problem := range files.Problems() {
		if !slices.Contains(old.Files.Problems(), problem) {
			d.log.Warnf("what a file had last still holds, because %s", problem)
		}
	}
	if slices.ContainsFunc(changed, func(f settings.RangeFile) bool { return len(f.Ranges) > 1000 }) {
		go func() {
			d.config.Load().Excluded.Sort() // That leaves garbage too.
			debug.FreeOSMemory()
		}()
	}
	return nil
}

// readFilesAtStart has them in force from the first request. The caller holds the lock.
func (d *Driver) readFilesAtStart() {
	c := d.config.Load()
	if files := site.Read(c.stored, c.Files); files.Differ(c.Files.Digest) {
		if err := d.takeFiles(files); err != nil {
			d.log.Warn(err)
		}
	}
}

// followFiles loads them again whenever they have changed, until ctx ends.
func (d *Driver) followFiles(ctx context.Context) {
	go d.follower.Watch(ctx, func() settings.Raw { return d.config.Load().stored.InForce() })
	d.follower.Run(ctx, func(context.Context) error {
		c := d.config.Load()
		if !c.loaded {
			return nil
		}
		files, news := d.follower.Read(c.stored, c.Files)
		if !news {
			return nil
		}
		_, err := d.loadFiles(api.LoadRequest{Files: files, Replaces: c.Files.Digest})
		return err
	}, func(err error) { d.log.Warnf("a changed file is not loaded yet: %v", err) })
}

// Stored returns the driver's settings, and what it has of the files.
func (c *Client) Stored(ctx context.Context) (stored settings.Stored, files settings.Files, _ error) {
	activity, err := Call(ctx, c, api.ActivityMethod, api.ActivityRequest{})
	if err == nil && activity.Files != "" {
		files, err = Call(ctx, c, api.FilesMethod, api.None{})
	}
	if activity.Stored != nil {
		stored = *activity.Stored
	}
	return stored, files, err
}

// Set changes settings, and gives the driver the files as this process sees them. Those come first, so that
// the edits are the later change, and last, since the edits may name other files.
func (c *Client) Set(ctx context.Context, edits []settings.Edit) (result api.SetResult, err error) {
	if err = c.loadFiles(ctx, &result); err != nil || len(edits) == 0 {
		return result, err
	}
	loaded := result.Changed
	if result, err = Call(ctx, c, api.SetMethod, edits); err != nil {
		return result, err
	}
	result.Changed = result.Changed || loaded
	return result, c.loadFiles(ctx, &result)
}

func (c *Client) loadFiles(ctx context.Context, result *api.SetResult) error {
	return retry.Do(ctx, retry.WithMaxRetries(3, retry.NewConstant(drainTime)), func(ctx context.Context) error {
		stored, last, err := c.Stored(ctx)
		if err != nil {
			return err
		}
		files := site.Read(stored, last)
		if !files.Differ(last.Digest) {
			return nil
		}
		if _, err = Call(ctx, c, api.LoadFilesMethod, api.LoadRequest{Files: files, Replaces: last.Digest}); errors.As(err, new(api.Refusal)) {
			return retry.RetryableError(err)
		}
		result.Changed = true
		return err
	})
}
