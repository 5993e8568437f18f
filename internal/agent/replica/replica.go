// Package replica is the agent's copy of the driver's settings, for the times when the driver is away or has lost its state.
// The driver owns the settings: the copy only follows it, and is given back only to a driver that has none.
package replica

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"safe-ipam/internal/api"
	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
)

// The copy's two files. The second may be long, and so is written only when it changes.
const (
	settingsName = "driver-settings.json"
	filesName    = "driver-files.json"
)

// A Replica outlasts a restart of the agent. It is safe for concurrent use.
type Replica struct {
	dir        string
	exclusions exclusionCache

	mu     sync.Mutex // guards all below
	driver driver
	files  settings.Files
	lost   bool // The driver has lost its own settings.
}

// A driver is what is known of the one that was last seen.
type driver struct {
	Stored settings.Stored `json:"stored"`
	// Deployment is empty until a driver has been seen.
	Deployment api.Deployment `json:"driver,omitempty"`
	// Proven is the last run of a driver that dockerd was seen to use.
	Proven string `json:"proven,omitempty"`
}

func (d driver) equal(other driver) bool {
	return d.Stored.Equal(other.Stored) && d.Deployment == other.Deployment && d.Proven == other.Proven
}

// Open returns the copy in a directory. With an error it returns an empty one, which the driver will fill.
func Open(dir string) (*Replica, error) {
	r := &Replica{dir: dir}
	if r.read(filesName, &r.files) != nil {
		r.files = settings.Files{} // The files can be read again.
	}
	return r, r.read(settingsName, &r.driver)
}

func (r *Replica) read(name string, into any) error {
	content, err := os.ReadFile(filepath.Join(r.dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return json.Unmarshal(content, into)
}

func (r *Replica) write(name string, value any) error {
	content, _ := json.Marshal(value) // None of the types can fail.
	return errors.Join(os.MkdirAll(r.dir, 0o700), file.Replace(filepath.Join(r.dir, name), content, 0o600))
}

// Follow takes the settings of a driver, as they are once the agent has told it the values in agentStart.
// If the driver's state is new, it returns instead the edits that the driver is missing.
func (r *Replica) Follow(activity api.Activity, agentStart settings.Raw, proven bool) (missing []settings.Edit, _ error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := driver{Stored: *activity.Stored, Deployment: activity.Deployment(), Proven: r.driver.Proven}
	if proven {
		now.Proven = activity.Instance
	}
	r.lost = now.Stored.Lost
	missing = now.Stored.StartedWith(agentStart).Missing(r.driver.Stored)
	if r.lost || missing != nil || now.equal(r.driver) {
		return missing, nil
	}
	r.driver = now
	return nil, r.write(settingsName, now)
}

// FollowFiles takes the driver's files, and reports whether they are new. Its calls must not overlap.
func (r *Replica) FollowFiles(files settings.Files) (changed bool, _ error) {
	r.mu.Lock()
	changed = files.Digest != r.files.Digest
	r.files = files
	r.mu.Unlock()
	if !changed {
		return false, nil
	}
	return true, r.write(filesName, files)
}

// Files returns what the driver last had of the operator's files.
func (r *Replica) Files() settings.Files {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.files
}

// Last returns the values that the driver last had, or nil if no driver has been seen.
func (r *Replica) Last() settings.Raw {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.driver.Deployment == "" {
		return nil
	}
	return r.driver.Stored.InForce()
}

// ManagedDriver returns the values and the last run of the driver, or nothing unless it was a managed
// plugin of this dockerd.
func (r *Replica) ManagedDriver() (_ settings.Raw, instance string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.driver.Deployment != api.ManagedPlugin || r.driver.Proven == "" {
		return nil, ""
	}
	return r.driver.Stored.InForce(), r.driver.Proven
}

// ForAgent returns the values in force for an agent that is started with some of its own.
func (r *Replica) ForAgent(started settings.Raw) settings.Raw {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.driver.Stored.StartedWith(started).InForce()
}

// ForDriver returns the values that the driver would have if it started now, as a managed plugin with this environment.
func (r *Replica) ForDriver(pluginEnv settings.Raw) settings.Raw {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.driver.Deployment == api.HostProcess {
		return r.driver.Stored.InForce()
	}
	return r.driver.Stored.StartedWith(pluginEnv).InForce()
}

// Lost returns the values that the driver has lost, if it has lost any.
func (r *Replica) Lost() settings.Raw {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.lost {
		return nil
	}
	return r.driver.Stored.InForce()
}
