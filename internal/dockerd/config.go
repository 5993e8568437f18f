// Package dockerd knows the daemon as a process on this machine: which one it is, what its
// flags and its daemon.json say, and how it is made to read that again. None of it needs
// the Engine API, which is what a broken guard takes away.
package dockerd

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/engine"
)

// DefaultConfigFile is the file that dockerd reads unless it is told otherwise.
const DefaultConfigFile = "/etc/docker/daemon.json"

// A Config is what dockerd would start with now.
type Config struct {
	Flags Flags
	Path  string
	// File is empty if it does not exist, or if FileErr says why it cannot be read.
	File    *daemonjson.File
	FileErr error
}

// ReadConfig reads the file at path, or else the one that the flags name.
func ReadConfig(flags Flags, path string) Config {
	c := Config{Flags: flags}
	c.Path, _ = filepath.Abs(cmp.Or(path, last(flags.Values(configFile)), DefaultConfigFile))
	if c.File, c.FileErr = daemonjson.Read(c.Path); errors.Is(c.FileErr, fs.ErrNotExist) {
		c.FileErr = nil
	}
	if c.FileErr == nil {
		_, c.FileErr = c.File.List(string(Authorizers))
	}
	if c.FileErr != nil {
		c.File = &daemonjson.File{}
	}
	return c
}

// InFile returns the values that the file gives a setting that is text, or a list of text.
func (c Config) InFile(s Setting) []string {
	if value := c.File.Text(string(s)); value != "" {
		return []string{value}
	}
	values, _ := c.File.List(string(s))
	return values
}

// Values is InFile with those of the flags too.
func (c Config) Values(s Setting) []string {
	return slices.Concat(c.InFile(s), c.Flags.Values(s))
}

// Has reports whether a setting is given at all. dockerd refuses one that is given in both places.
func (c Config) Has(s Setting) bool {
	return c.File.Has(string(s)) || len(c.Flags.Values(s)) > 0
}

// Guard returns the name under which it has the agent as an authorization plugin, if it does.
func (c Config) Guard() string {
	names := c.Values(Authorizers)
	if i := slices.IndexFunc(names, engine.NamesAgent); i >= 0 {
		return names[i]
	}
	return ""
}

// Flagged reports whether the authorization plugins are given as flags.
func (c Config) Flagged() bool {
	return len(c.Flags.Values(Authorizers)) > 0
}

// Sockets returns the Unix sockets that it listens on, taking systemd's for the usual one.
func (c Config) Sockets() (sockets []string) {
	hosts := c.Values(Hosts)
	if len(hosts) == 0 {
		return []string{engine.DefaultSocket}
	}
	for _, host := range hosts {
		if path, ok := strings.CutPrefix(host, "unix://"); ok {
			sockets = append(sockets, cmp.Or(path, engine.DefaultSocket))
		} else if strings.HasPrefix(host, "fd://") {
			sockets = append(sockets, engine.DefaultSocket)
		}
	}
	return sockets
}

// Unloadable returns the authorization plugins that dockerd would not find, given its managed
// plugins. With any such, it does not start, and a reload ends it.
func (c Config) Unloadable(managed []engine.Plugin) []string {
	return slices.DeleteFunc(c.Values(Authorizers), func(name string) bool {
		if i := slices.IndexFunc(managed, func(p engine.Plugin) bool { return p.AnswersTo(name) }); i >= 0 {
			return managed[i].Enabled && managed[i].Authorizes
		}
		return !strings.Contains(name, ":") && isRegistered(name)
	})
}

// isRegistered reports whether a plugin that is a host process has a file where dockerd looks.
func isRegistered(name string) bool {
	for dir, kinds := range map[string][]string{
		"/run/docker/plugins/": {".sock"}, "/etc/docker/plugins/": {".spec", ".json"}, "/usr/lib/docker/plugins/": {".spec", ".json"},
	} {
		for _, kind := range kinds {
			for _, path := range []string{dir + name + kind, dir + name + "/" + name + kind} {
				if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) { // Only root sees them all.
					return true
				}
			}
		}
	}
	return false
}

// PauseFile returns the file that exists while an upgrade has the guard off.
func (c Config) PauseFile() string {
	return c.Path + ".safe-ipam-paused"
}

// Paused reports whether that exists.
func (c Config) Paused() bool {
	_, err := os.Stat(c.PauseFile())
	return err == nil
}
