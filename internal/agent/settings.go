package agent

import (
	"encoding/json"
	"errors"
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
	// HostProcess says that the driver is one, and so does not have a managed plugin's environment.
	HostProcess bool `json:"host_process,omitempty"`
}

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

func (c *settingsCopy) update(driver api.Activity) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lost = driver.Stored.Lost; c.lost || c.known.Stored.Equal(*driver.Stored) && c.known.HostProcess != driver.Managed {
		return
	}
	c.known = knownSettings{*driver.Stored, !driver.Managed}
	content, _ := json.Marshal(c.known) // Text cannot fail.
	if err := errors.Join(os.MkdirAll(filepath.Dir(c.path), 0o700), file.Replace(c.path, content, 0o600)); err != nil {
		c.log.Warnf("the settings will be forgotten if the agent restarts while the driver is off: %v", err)
	}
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
	if c.known.HostProcess {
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
