package install

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"debug/elf"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	managed "github.com/moby/moby/api/types/plugin"

	safeipam "safe-ipam"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
)

// Upgrading a plugin in place takes a registry, and removing one deletes its state. So while
// a plugin is replaced, its settings and its state live in one place, its backup. The backup is a
// plugin too, since no prune removes one. dockerd makes each step whole or not at all:
//
//  1. A new driver is tried out under another name: see trial.go.
//  2. The old plugin is disabled, and the backup is made of it.
//  3. The old plugin is removed.
//  4. The new one is created with the backup's contents, and enabled. If that fails, the old one is.
//  5. The backup and the trial are removed.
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

	programFile = "/safe-ipam"
	// launcherFile is a plugin's entrypoint, and runs its program. dockerd panics at each start if it cannot
	// make an IPAM plugin's container, as when the entrypoint is gone. If only the program is, the plugin is
	// just disabled. The kernel adds the launcher's path to its line, and a later flag overrules that.
	launcherFile = "/run-safe-ipam"
	launcher     = "#!" + programFile + " --" + IDFlag + "\n"
)

// FormerSocket returns, to a new driver or its trial and only once, where the one that it replaces listened.
// Alias is the bare name's socket in the host's plugin directory.
func FormerSocket(alias string) string {
	id, err := os.ReadFile(predecessorFile)
	if err != nil || os.Remove(predecessorFile) != nil {
		return ""
	}
	return path.Join(path.Dir(alias), string(id), path.Base(alias))
}

// idOf returns the id of a plugin that this package made.
func idOf(p docker.Plugin) string {
	for _, arg := range p.Config.Entrypoint {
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
	// engineSocket is the agent's, as dockerd's own machine names it.
	engineSocket string
	// digest tells this build and its config from any other.
	digest string
}

func driverSpec(binary []byte) spec {
	s := spec{name: docker.PluginName, settings: settings.Names(), config: safeipam.DriverConfig, binary: binary}
	return s.withDigest()
}

func agentSpec(binary []byte, engineSocket string) spec {
	s := spec{name: docker.AgentName, settings: settings.AgentNames(), config: agentConfig, binary: binary, engineSocket: engineSocket}
	return s.withDigest()
}

func (s spec) hasState() bool {
	return s.name == docker.PluginName
}

func (s spec) withDigest() spec {
	hash := sha256.New()
	hash.Write(s.binary)
	hash.Write(s.config)
	hash.Write([]byte(s.engineSocket))
	s.digest = fmt.Sprintf("%.12x", hash.Sum(nil))
	return s
}

func (s spec) isBuildOf(p *docker.Plugin) bool {
	return p != nil && strings.HasPrefix(idOf(*p), s.digest+".")
}

// configWith returns the config.json of a new plugin that has these settings.
func (s spec) configWith(env settings.Raw) (config managed.Config, _ error) {
	err := json.Unmarshal(s.config, &config)
	config.Entrypoint = slices.Concat([]string{launcherFile}, config.Entrypoint[1:],
		[]string{"--" + IDFlag + "=" + s.digest + "." + rand.Text()[:8]})
	config = withEnv(config, env)
	for i, variable := range config.Env {
		if variable.Name == "DOCKER_HOST" {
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

func withEnv(config managed.Config, env settings.Raw) managed.Config {
	config.Env = slices.Clone(config.Env)
	for i, variable := range config.Env {
		config.Env[i].Value = new(env[settings.Name(variable.Name)])
	}
	return config
}

// program returns the files that make a plugin run.
func (s spec) program() map[string][]byte {
	return map[string][]byte{programFile: s.binary, launcherFile: []byte(launcher)}
}

// backupConfig returns the config of a plugin which has the settings and no program, and so cannot be enabled.
func (s spec) backupConfig(env settings.Raw) managed.Config {
	config := managed.Config{Description: "Run 'safe-ipam install' to finish an upgrade"}
	for _, name := range s.settings {
		config.Env = append(config.Env, managed.Env{Name: string(name), Value: new(env[name])})
	}
	return config
}

// helperName returns the name of a plugin's backup or its trial.
func helperName(plugin, suffix string) string {
	return strings.Replace(plugin, ":", suffix+":", 1)
}

const backupSuffix, trialSuffix = "-upgrade", "-trial"

// An installation is a plugin, and the helpers that exist only during its upgrade. Each is nil if it does not exist.
type installation struct {
	current, backup, trial *docker.Plugin
}

func (in *installer) find(ctx context.Context, name string) (found installation, _ error) {
	plugins, err := in.docker.AllPlugins(ctx)
	for _, p := range plugins {
		switch p.Name {
		case name:
			found.current = &p
		case helperName(name, backupSuffix):
			found.backup = &p
		case helperName(name, trialSuffix):
			found.trial = &p
		}
	}
	return found, err
}

func (in *installer) removeLeftovers(ctx context.Context, found installation) error {
	return errors.Join(in.removeBackup(ctx, found), in.docker.Remove(ctx, found.trial))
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

// readBinary returns the program for the plugins, if it can run in one. dockerd
// checks nothing, and would take ten seconds to find out.
func (in *installer) readBinary(ctx context.Context) ([]byte, error) {
	arch, err := in.docker.Arch(ctx)
	if err != nil {
		return nil, err
	}
	path := cmp.Or(in.Binary, "/proc/self/exe")
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, fmt.Errorf("%s is not a Linux program; give a safe-ipam binary", path)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, errors.New(
			"this binary needs shared libraries, and a plugin has none; build it with 'make build', or with CGO_ENABLED=0")
	}
	machines := map[string]elf.Machine{
		"amd64":   elf.EM_X86_64,
		"arm64":   elf.EM_AARCH64,
		"arm":     elf.EM_ARM,
		"ppc64le": elf.EM_PPC64,
		"riscv64": elf.EM_RISCV,
		"s390x":   elf.EM_S390,
	}
	if machine, known := machines[arch]; known && machine != program.Machine {
		return nil, fmt.Errorf("dockerd runs on %s, and this binary does not; give one that does with --binary", arch)
	}
	return content, nil
}
