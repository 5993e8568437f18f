package setup

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"debug/elf"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	managed "github.com/moby/moby/api/types/plugin"
	"github.com/sethvargo/go-retry"

	safeipam "safe-ipam"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin/store"
)

// Upgrading a plugin in place takes a registry, and removing one deletes its state. So while
// a plugin is replaced, its settings and its state live in one place, its backup. That is a
// plugin too, since no prune removes one. The engine makes each step whole or not at all:
//
//  1. The old plugin is disabled, and the backup is made of it.
//  2. The old plugin is removed.
//  3. The new one is created with the backup's contents, and enabled.
//  4. The backup is removed.
//
// So a plugin under the real name is always fit to be enabled, and the backup counts
// only while there is none.

//go:embed agent.json
var agentConfig []byte

const (
	// IDFlag gives a plugin its id: a digest of what it was made from, a dot, and a random part.
	IDFlag = "installation"
	// InheritedDir is where a backup has the state, and where a new driver finds it.
	InheritedDir = "/inherited"
	// predecessorFile holds the id of the plugin that a new one replaces.
	predecessorFile = "/predecessor"
)

// FormerSocket returns, to a new driver and only once, where the one that it replaces listened.
// Alias is its own socket in the host's plugin directory.
func FormerSocket(alias string) string {
	id, err := os.ReadFile(predecessorFile)
	if err != nil || os.Remove(predecessorFile) != nil {
		return ""
	}
	return path.Join(path.Dir(alias), string(id), path.Base(alias))
}

// idOf returns the id of a plugin that this package made.
func idOf(p docker.Plugin) string {
	for _, arg := range p.Entrypoint {
		if id, ok := strings.CutPrefix(arg, "--"+IDFlag+"="); ok {
			return id
		}
	}
	return ""
}

// A spec is one of the two plugins, as it should be.
type spec struct {
	name     string
	settings []settings.Name
	config   []byte
	binary   []byte
	// engineSocket is the agent's, as the engine's own machine names it.
	engineSocket string
}

func driverSpec(binary []byte) spec {
	return spec{name: docker.PluginName, settings: settings.Names(), config: safeipam.DriverConfig, binary: binary}
}

func agentSpec(binary []byte, engineSocket string) spec {
	return spec{name: docker.AgentName, settings: settings.AgentNames(), config: agentConfig, binary: binary, engineSocket: engineSocket}
}

func (s spec) hasState() bool {
	return s.name == docker.PluginName
}

func (s spec) digest() string {
	return fmt.Sprintf("%.12x", sha256.Sum256(slices.Concat(s.binary, s.config, []byte(s.engineSocket))))
}

func (s spec) isBuildOf(p *docker.Plugin) bool {
	return p != nil && strings.HasPrefix(idOf(*p), s.digest()+".")
}

// configWith returns the config.json of a new plugin that has these settings.
func (s spec) configWith(env settings.Raw) (config managed.Config, _ error) {
	err := json.Unmarshal(s.config, &config)
	config.Entrypoint = append(config.Entrypoint, "--"+IDFlag+"="+s.digest()+"."+rand.Text()[:8])
	for i, variable := range config.Env {
		if config.Env[i].Value = new(env[settings.Name(variable.Name)]); variable.Name == "DOCKER_HOST" {
			config.Env[i].Value = new("unix:///run/engine/" + path.Base(s.engineSocket))
		}
	}
	for i, mount := range config.Mounts {
		if mount.Name == "engine" {
			config.Mounts[i].Source = new(path.Dir(s.engineSocket))
		}
	}
	return config, err
}

// backupConfig returns that of a plugin which has the settings and no program, and so cannot be enabled.
func (s spec) backupConfig(env settings.Raw) managed.Config {
	config := managed.Config{Description: "Run 'safe-ipam install' to finish an upgrade"}
	for _, name := range s.settings {
		config.Env = append(config.Env, managed.Env{Name: string(name), Value: new(env[name])})
	}
	return config
}

func backupName(plugin string) string {
	return strings.Replace(plugin, ":", "-upgrade:", 1)
}

// An installation is a plugin and its backup. Each is nil if it does not exist.
type installation struct {
	current, backup *docker.Plugin
}

func (in *installer) find(ctx context.Context, name string) (found installation, _ error) {
	plugins, err := in.docker.AllPlugins(ctx)
	for _, p := range plugins {
		switch p.Name {
		case name:
			found.current = &p
		case backupName(name):
			found.backup = &p
		}
	}
	return found, err
}

// plan says what it takes to bring a plugin in line, from wherever an earlier run stopped.
// It has even the right build made anew if renew is set.
func (s spec) plan(found installation, renew bool) Action {
	switch {
	case found.current == nil && found.backup == nil:
		return Installed
	case renew || !s.isBuildOf(found.current):
		return Replaced
	case !found.current.Enabled:
		return Enabled
	}
	return Unchanged
}

var errTooNew = errors.New("the installed driver's state is too new for this version, so nothing was changed; " +
	"to go back all the same, see 'Roll back' in the operations manual")

// converge brings one plugin in line, and notes in the outcome what that took. It tries again
// after a failure, which may be a step of a killed run that was still under way.
func (in *installer) converge(ctx context.Context, s spec, renew bool, outcome *Outcome) error {
	return retry.Do(ctx, retry.WithMaxRetries(2, retry.NewConstant(time.Second)), func(ctx context.Context) error {
		found, err := in.find(ctx, s.name)
		if err == nil && (found.backup != nil || found.current != nil && !found.current.Enabled) {
			// The engine may still be enabling it for a run that was killed, and would botch a second call.
			time.Sleep(2 * time.Second)
			found, err = in.find(ctx, s.name)
		}
		action := s.plan(found, renew)
		if err == nil && (action == Installed || action == Replaced) {
			if found, err = in.create(ctx, s, found); err == nil {
				renew, outcome.Action = false, action
			}
		}
		if errors.Is(err, errTooNew) {
			return err
		} else if err != nil {
			return retry.RetryableError(err)
		}
		if !found.current.Enabled {
			err = in.docker.Enable(ctx, *found.current)
		}
		if err == nil && outcome.Action == Unchanged {
			outcome.Action = action
		}
		renew = errors.Is(err, docker.ErrStuck)
		if removal := in.docker.Remove(ctx, found.backup); removal != nil && err == nil || renew {
			return retry.RetryableError(errors.Join(err, removal))
		}
		return err
	})
}

// The contents of a plugin are what a new one takes over from it.
type contents struct {
	env   settings.Raw
	state map[string][]byte // the files of its state directory
}

// rootfs returns the files by their path in a new plugin.
func (c contents) rootfs() map[string][]byte {
	files := map[string][]byte{}
	for name, content := range c.state {
		files[path.Join(InheritedDir, name)] = content
	}
	return files
}

// overrule gives the contents the settings of this run, in place of any from the set command.
func (c *contents) overrule(given settings.Raw) (err error) {
	if maps.Copy(c.env, given); len(c.state) == 0 {
		return nil
	}
	c.state, err = store.EditSettings(c.state, func(stored settings.Stored) settings.Stored {
		if next := stored.Overruled(given); len(next.Set) < len(stored.Set) || next.Lost != stored.Lost {
			return next
		}
		return stored // The new environment does the rest.
	})
	if errors.Is(err, store.ErrTooNew) {
		return errTooNew
	}
	return err
}

// read reads a plugin's contents. It calls stop as late as it can.
func (in *installer) read(ctx context.Context, s spec, from docker.Plugin, stop func() error) (contents, error) {
	c := contents{env: maps.Clone(from.Settings)}
	if !s.hasState() {
		return c, stop()
	}
	state, err := in.docker.PluginFiles(ctx, from, stop, "rootfs"+InheritedDir, "propagated-mount")
	c.state = state
	return c, err
}

func keepRunning() error { return nil }

// create makes the new plugin, disabled, and returns the installation as it then is.
func (in *installer) create(ctx context.Context, s spec, found installation) (_ installation, err error) {
	c := contents{env: settings.Raw{}}
	if found.current != nil {
		c, err = in.retire(ctx, s, found)
	} else if found.backup != nil {
		c, err = in.read(ctx, s, *found.backup, keepRunning)
	}
	if err == nil && found.current == nil {
		err = c.overrule(in.Settings)
	}
	if err != nil {
		return found, err
	}
	files := c.rootfs()
	if files["/safe-ipam"] = s.binary; found.current != nil && s.hasState() {
		files[predecessorFile] = []byte(found.current.ID)
	}
	config, err := s.configWith(c.env)
	if err == nil {
		err = in.docker.CreatePlugin(ctx, s.name, config, files)
	}
	if err == nil {
		found, err = in.find(ctx, s.name)
	}
	if err == nil && found.current == nil {
		err = fmt.Errorf("plugin %s is gone again", s.name)
	}
	return found, err
}

// retire removes a plugin once it has a backup, or else leaves it as it was.
func (in *installer) retire(ctx context.Context, s spec, found installation) (c contents, err error) {
	old, disabled := *found.current, false
	defer func() {
		if err != nil && disabled {
			err = errors.Join(err, in.docker.Enable(ctx, old))
		}
	}()
	c, err = in.read(ctx, s, old, func() (err error) {
		if old.Enabled {
			err = in.docker.Disable(ctx, old)
			disabled = err == nil
		}
		return err
	})
	if err != nil {
		return c, err
	}
	kept := contents{maps.Clone(c.env), c.state} // A run that finishes this one may have other settings.
	if err := c.overrule(in.Settings); err != nil {
		return c, err
	}
	if now, err := in.find(ctx, s.name); err != nil || now.current == nil || now.current.ID != old.ID || now.current.Enabled {
		disabled = disabled && err != nil
		return c, errors.Join(err, fmt.Errorf("plugin %s was changed meanwhile", s.name))
	}
	if err := in.docker.Remove(ctx, found.backup); err != nil {
		return c, err
	}
	if err := in.docker.CreatePlugin(ctx, backupName(s.name), s.backupConfig(kept.env), kept.rootfs()); err != nil {
		return c, err
	}
	return c, in.docker.Remove(ctx, &old)
}

// readBinary returns the program for the plugins, if it can run in one. The engine
// checks nothing, and would find out only with the old plugin gone.
func readBinary(path, arch string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, fmt.Errorf("%s is not a Linux program; give a safe-ipam binary", path)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, errors.New("this binary needs shared libraries, and a plugin has none; build it with 'make build', or with CGO_ENABLED=0")
	}
	machines := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64, "arm": elf.EM_ARM, "ppc64le": elf.EM_PPC64, "riscv64": elf.EM_RISCV, "s390x": elf.EM_S390}
	if machine, known := machines[arch]; known && machine != program.Machine {
		return nil, fmt.Errorf("the engine runs on %s, and this binary does not; give one that does with --binary", arch)
	}
	return content, nil
}
