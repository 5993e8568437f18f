// Package dockerd knows dockerd as a process on this machine: which one it is, what its
// flags and its daemon.json say, and how it is made to read that again. None of it needs
// the Engine API, which is what a broken guard takes away.
package dockerd

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"safe-ipam/internal/docker"
)

// DefaultConfigFile is the file that dockerd reads unless it is told otherwise.
const DefaultConfigFile = "/etc/docker/daemon.json"

// A Config is what dockerd would start with now.
type Config struct {
	Flags Flags
	Path  string
	// File is empty if it does not exist, or if FileErr says why it cannot be read.
	File    *File
	FileErr error
}

// ReadConfig reads the file at path, or else the one that the flags name.
func ReadConfig(flags Flags, path string) Config {
	c := Config{Flags: flags}
	c.Path, _ = filepath.Abs(cmp.Or(path, flags.ConfigFile(), DefaultConfigFile))
	c.File, c.FileErr = Read(c.Path)
	if errors.Is(c.FileErr, fs.ErrNotExist) {
		c.FileErr = nil
	}
	if c.FileErr == nil {
		_, c.FileErr = c.File.List(string(Authorizers))
	}
	if c.FileErr != nil {
		c.File = &File{}
	}
	return c
}

// NextConfigs returns what each dockerd that is installed here would start with: the config of docker.service,
// which has this command, and the snap's.
func NextConfigs(command string) (all []Config) {
	const snap = "/var/snap/docker/current/config/daemon.json"
	var args []string
	knownFlag := regexp.MustCompile(`(--config-file|--authorization-plugin|--bip|--bridge|` +
		`--default-address-pool|--default-gateway|--fixed-cidr)[= ]+["']?([^\s"';]+)`)
	for _, flag := range knownFlag.FindAllStringSubmatch(command, -1) {
		args = append(args, flag[1:]...)
	}
	if command != "" {
		all = append(all, ReadConfig(ParseFlags(args), ""))
	}
	if _, err := os.Stat(snap); err == nil {
		all = append(all, ReadConfig(Flags{}, snap))
	}
	return all
}

// InFile returns the values that the file gives a setting that is text, or a list of text.
func (c Config) InFile(s Setting) []string {
	if value := c.File.Text(string(s)); value != "" {
		return []string{value}
	}
	values, _ := c.File.List(string(s))
	return values
}

// Values is InFile with the values of the flags too.
func (c Config) Values(s Setting) []string {
	return slices.Concat(c.InFile(s), c.Flags.Values(s))
}

// Has reports whether a setting is given at all. dockerd refuses one that is given in both places.
func (c Config) Has(s Setting) bool {
	return c.File.Has(string(s)) || len(c.Flags.Values(s)) > 0
}

// Guard returns the name under which it has the agent as an authorization plugin, if it does.
func (c Config) Guard() string {
	if c.Flags.Wrapped() {
		return docker.HostAgentName
	}
	names := c.Values(Authorizers)
	if i := slices.IndexFunc(names, docker.NamesAgent); i >= 0 {
		return names[i]
	}
	return ""
}

// OtherAuthorizers returns the file's authorization plugins, less the guard.
func (c Config) OtherAuthorizers() []string {
	return slices.DeleteFunc(c.InFile(Authorizers), docker.NamesAgent)
}

// Flagged reports whether the authorization plugins are given as flags.
func (c Config) Flagged() bool {
	return len(c.Flags.Values(Authorizers)) > 0
}

// Sockets returns the Unix sockets that it listens on, taking systemd's for the usual one.
func (c Config) Sockets() (sockets []string) {
	hosts := c.Values(Hosts)
	if len(hosts) == 0 {
		return []string{docker.DefaultSocket}
	}
	for _, host := range hosts {
		if path, ok := strings.CutPrefix(host, "unix://"); ok {
			sockets = append(sockets, cmp.Or(path, docker.DefaultSocket))
		} else if strings.HasPrefix(host, "fd://") {
			sockets = append(sockets, docker.DefaultSocket)
		}
	}
	return sockets
}

// Unloadable returns the authorization plugins that dockerd would not find, given its managed
// plugins. With any such, it does not start, and a reload ends it.
func (c Config) Unloadable(managed []docker.Plugin) []string {
	return slices.DeleteFunc(c.Values(Authorizers), func(name string) bool {
		if i := slices.IndexFunc(managed, func(p docker.Plugin) bool { return p.AnswersTo(name) }); i >= 0 {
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

// Paused reports whether the pause file exists.
func (c Config) Paused() bool {
	_, err := os.Stat(c.PauseFile())
	return err == nil
}

// ProtectFile returns the file that records what the protect command has changed, or would.
func (c Config) ProtectFile() string {
	if _, err := os.Stat(c.protectFileApart()); err == nil {
		return c.protectFileApart()
	}
	return c.Path + ".safe-ipam-protect"
}

// NextProtectFile returns where that record is written. It is not beside daemon.json if nothing can be written there.
func (c Config) NextProtectFile() string {
	if dir := filepath.Dir(c.Path); isReadOnly(dir) || isImmutable(dir) {
		return c.protectFileApart()
	}
	return c.ProtectFile()
}

// protectFileApart is named after the pid file, since on NixOS each build gives daemon.json another path.
func (c Config) protectFileApart() string {
	daemon := strings.TrimSuffix(filepath.Base(cmp.Or(c.given(pidFile), usualPIDFile)), ".pid")
	return "/var/lib/safe-ipam-protect-" + daemon + ".json"
}

// Flags is what a dockerd command line says on the settings that matter here.
type Flags struct {
	set  *pflag.FlagSet
	args []string
}

// A Setting is one of dockerd's, by its key in daemon.json.
type Setting string

// The settings that safe-ipam reads.
const (
	Authorizers    Setting = "authorization-plugins"
	BIP            Setting = "bip"
	BIP6           Setting = "bip6"
	Bridge         Setting = "bridge"
	DefaultGateway Setting = "default-gateway"
	FixedCIDR      Setting = "fixed-cidr"
	FixedCIDR6     Setting = "fixed-cidr-v6"
	Hosts          Setting = "hosts"
	LiveRestore    Setting = "live-restore"
	Pools          Setting = "default-address-pools"

	configFile Setting = "config-file"
	pidFile    Setting = "pidfile"
)

// Flag returns the name of the setting's flag.
func (s Setting) Flag() string {
	if s == Authorizers || s == Hosts || s == Pools {
		return string(s[:len(s)-1])
	}
	return string(s)
}

// ParseFlags reads arguments as dockerd does, and passes over the flags that it does not know.
func ParseFlags(args []string) Flags {
	set := pflag.NewFlagSet("dockerd", pflag.ContinueOnError)
	set.ParseErrorsAllowlist.UnknownFlags = true
	set.SetOutput(io.Discard)
	for setting, short := range map[Setting]string{
		Authorizers:    "",
		BIP:            "",
		BIP6:           "",
		Bridge:         "b",
		DefaultGateway: "",
		FixedCIDR:      "",
		FixedCIDR6:     "",
		Hosts:          "H",
		Pools:          "",
		configFile:     "",
		pidFile:        "p",
		"group":        "G", "log-level": "l", "storage-driver": "s", // A value that follows these letters is no run of other flags.
	} {
		set.StringArrayP(setting.Flag(), short, nil, "")
	}
	set.StringArray(LiveRestore.Flag(), nil, "")
	set.Lookup(LiveRestore.Flag()).NoOptDefVal = "true"
	_ = set.Parse(args) // dockerd will say what is wrong.
	return Flags{set, args}
}

// Values returns all that were given for a setting.
func (f Flags) Values(s Setting) []string {
	if f.set == nil {
		return nil
	}
	return f.set.Lookup(s.Flag()).Value.(pflag.SliceValue).GetSlice()
}

// WrapConfigFile is where wrap gives dockerd its usual file with the guard added. It is a pipe, and for dockerd alone.
const WrapConfigFile = "/run/docker-guard/daemon.json"

// Wrapped reports whether dockerd reads wrap's file.
func (f Flags) Wrapped() bool {
	return last(f.Values(configFile)) == WrapConfigFile
}

// ConfigFile returns the administrator's file, if they name one.
func (f Flags) ConfigFile() string {
	return last(slices.DeleteFunc(f.Values(configFile), func(path string) bool { return path == WrapConfigFile }))
}

// Mentioning returns an argument that holds an address, if any does.
func (f Flags) Mentioning(addr netip.Addr) string {
	for _, arg := range f.args {
		if addressPattern(addr).MatchString(arg) {
			return arg
		}
	}
	return ""
}

func last(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[len(values)-1]
}
