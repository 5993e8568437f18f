package agent

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"safe-ipam/internal/api"
	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/plugin"
)

// A filesCopy keeps what the driver has of the administrator's files, for when it is off or has lost its state.
type filesCopy struct {
	*site.Follower
	latest atomic.Pointer[settings.Files]
	added  atomic.Pointer[settings.Settings] // the last that addTo has made
}

const filesCopyName = "driver-files.json"

// LastFiles returns the copy that an agent has left in a directory. If that cannot be read, the driver has another.
func LastFiles(stateDir string) (files settings.Files) {
	if content, err := os.ReadFile(filepath.Join(stateDir, filesCopyName)); err != nil || json.Unmarshal(content, &files) != nil {
		return settings.Files{}
	}
	return files
}

func (c *filesCopy) get() settings.Files { return *c.latest.Load() }

// addTo returns some settings with the copy's ranges. Each audit needs them, and a long list is slow to sort.
func (c *filesCopy) addTo(s settings.Settings) settings.Settings {
	files, last := c.get(), c.added.Load()
	if last == nil || last.Files.Digest != files.Digest || !slices.Equal(last.Exclude, s.Exclude) || !slices.Equal(last.ExcludeExcept, s.ExcludeExcept) {
		last = new(s.With(files))
		c.added.Store(last)
	}
	s.Files, s.Excluded = last.Files, last.Excluded
	return s
}

// readsFiles reports whether this process can see them.
func (a *agent) readsFiles() bool { return a.PluginSocket == "" }

// followFiles keeps the copy up to date, and a managed driver too, until ctx ends.
func (a *agent) followFiles(ctx context.Context) {
	if a.readsFiles() {
		go a.files.Watch(ctx, func() settings.Raw { return a.settings.inForce(a.Start.Values) })
	}
	a.files.Run(ctx, a.passOnFiles, func(err error) { a.log.WithError(err).Debug("the driver has not taken the files yet") })
}

func (a *agent) passOnFiles(ctx context.Context) error {
	if !a.proven.Load() {
		return nil
	}
	driver, err := plugin.Call(ctx, a.driver, api.ActivityMethod, api.ActivityRequest{})
	if err != nil || driver.Stored == nil {
		return err
	}
	files, stored := a.files.get(), *driver.Stored
	if driver.Files == "" { // Its state is new, and a file that is bad now must hold all the same.
		stored = stored.Filed(files.Settings)
	} else if driver.Files != files.Digest {
		if files, err = plugin.Call(ctx, a.driver, api.FilesMethod, api.None{}); err != nil {
			return err
		}
		driver.Files = files.Digest
	}
	if a.readsFiles() && driver.Managed {
		if now, news := a.files.Read(stored, files); news {
			files = now
		}
	}
	if files.Digest != driver.Files {
		if _, err := plugin.Call(ctx, a.driver, api.LoadFilesMethod, api.LoadRequest{Files: files, Replaces: driver.Files}); err != nil {
			return err
		}
	}
	a.keepFiles(files)
	return nil
}

func (a *agent) keepFiles(files settings.Files) {
	if a.files.latest.Swap(&files).Digest == files.Digest {
		return
	}
	a.watcher.Kick()
	content, _ := json.Marshal(files) // None of its types can fail.
	if err := errors.Join(os.MkdirAll(a.StateDir, 0o700), file.Replace(filepath.Join(a.StateDir, filesCopyName), content, 0o600)); err != nil {
		a.log.Warnf("the range files will be forgotten if the agent restarts while the driver is off: %v", err)
	}
	debug.FreeOSMemory() // A list may have been long.
}
