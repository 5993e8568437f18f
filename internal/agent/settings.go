package agent

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
)

// A settingsCopy keeps the driver's settings for the times when it is off, across restarts of the agent.
type settingsCopy struct {
	path string
	log  logrus.FieldLogger

	mu    sync.Mutex // guards all below
	known knownSettings
	lost  bool // The driver has lost its own.
}

type knownSettings struct {
	Stored settings.Stored `json:"stored"`
	// Driver is empty until one has been seen.
	Driver driverKind `json:"driver,omitempty"`
	// Proven is the last run of a driver that the engine was seen to use.
	Proven string `json:"proven,omitempty"`
}

type driverKind string

const (
	managedPlugin driverKind = "managed"
	hostProcess   driverKind = "host-process"
)

func readSettingsCopy(dir string, log logrus.FieldLogger) *settingsCopy {
	c := &settingsCopy{path: filepath.Join(dir, "driver-settings.json"), log: log}
	content, err := os.ReadFile(c.path)
	if err == nil {
		err = json.Unmarshal(content, &c.known)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warnf("the values from 'safe-ipam set' are not known until the driver answers: %v", err)
	}
	return c
}

// LastSettings returns those of the copy that an agent has left in a directory, or nil if there is none to be read.
func LastSettings(stateDir string) settings.Raw {
	silent := logrus.New()
	silent.SetOutput(io.Discard)
	if known := readSettingsCopy(stateDir, silent).known; known.Driver != "" {
		return known.Stored.InForce()
	}
	return nil
}

// update takes the settings of a driver, as they are once the agent has told it its own. If the driver's
// state is new, it returns instead what that is missing.
func (c *settingsCopy) update(driver api.Activity, agents settings.Raw, proven bool) (missing []settings.Edit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := knownSettings{*driver.Stored, hostProcess, c.known.Proven}
	if driver.Managed {
		now.Driver = managedPlugin
	}
	if proven {
		now.Proven = driver.Instance
	}
	missing = now.Stored.StartedWith(agents).Missing(c.known.Stored)
	if c.lost = now.Stored.Lost; c.lost || missing != nil || c.known.Stored.Equal(now.Stored) && c.known.Driver == now.Driver && c.known.Proven == now.Proven {
		return missing
	}
	c.known = now
	content, _ := json.Marshal(c.known) // Text cannot fail.
	if err := errors.Join(os.MkdirAll(filepath.Dir(c.path), 0o700), file.Replace(c.path, content, 0o600)); err != nil {
		c.log.Warnf("the settings will be forgotten if the agent restarts while the driver is off: %v", err)
	}
	return nil
}

// ofManagedDriver returns the settings and the last run of the driver, or nothing unless that was a managed plugin of this engine.
func (c *settingsCopy) ofManagedDriver() (_ settings.Raw, instance string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known.Driver != managedPlugin || c.known.Proven == "" {
		return nil, ""
	}
	return c.known.Stored.InForce(), c.known.Proven
}

// inForce returns the settings, if the agent were started with these values.
func (c *settingsCopy) inForce(started settings.Raw) settings.Raw {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known.Stored.StartedWith(started).InForce()
}

// ofDriver returns those that the driver would have, if it were one of these plugins and started now.
func (c *settingsCopy) ofDriver(installed []docker.Plugin) settings.Raw {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known.Driver == hostProcess {
		return c.known.Stored.InForce()
	}
	return c.known.Stored.StartedWith(docker.Environment(installed)).InForce()
}

// missing returns those that the driver has lost.
func (c *settingsCopy) missing() settings.Raw {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.lost {
		return nil
	}
	return c.known.Stored.InForce()
}
