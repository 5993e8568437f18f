package engine

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/plugin"
	"github.com/moby/moby/client"

	"safe-ipam/internal/settings"
)

// A Plugin is a managed plugin.
type Plugin struct {
	ID, Name string
	// Reference is where it was pulled from, if it was.
	Reference  string
	Enabled    bool
	Settings   settings.Raw
	Entrypoint []string
	// Authorizes says that it can be an authorization plugin.
	Authorizes bool

	socket string
}

// AnswersTo reports whether the engine would take a reference to mean this plugin.
func (p Plugin) AnswersTo(reference string) bool {
	name := strings.TrimPrefix(strings.TrimPrefix(reference, "docker.io/"), "library/")
	return p.Name == name || p.Name == name+":latest" || reference != "" && strings.HasPrefix(p.ID, reference)
}

// AllPlugins returns every managed plugin, as of one moment.
func (e *Engine) AllPlugins(ctx context.Context) (plugins []Plugin, _ error) {
	result, err := e.api.PluginList(ctx, client.PluginListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's plugins: %w", err)
	}
	for _, p := range result.Items {
		env := settings.Raw{}
		for _, entry := range p.Settings.Env {
			name, value, _ := strings.Cut(entry, "=")
			env[settings.Name(name)] = value
		}
		authorizes := slices.ContainsFunc(p.Config.Interface.Types, func(t plugin.CapabilityID) bool { return t.Capability == "authz" })
		plugins = append(plugins, Plugin{p.ID, p.Name, p.PluginReference, p.Enabled, env, p.Config.Entrypoint, authorizes, p.Config.Interface.Socket})
	}
	return plugins, nil
}

// Plugins returns the installations of the driver, under whatever name.
func (e *Engine) Plugins(ctx context.Context) ([]Plugin, error) {
	plugins, err := e.AllPlugins(ctx)
	return slices.DeleteFunc(plugins, func(p Plugin) bool { return p.socket != DriverName+".sock" }), err
}

// A PluginSpec is all that a new plugin is born with.
type PluginSpec struct {
	// Config is its config.json, which the next three amend.
	Config  []byte
	Args    []string          // added to the entrypoint
	Env     settings.Raw      // for the variables that Config has
	Sources map[string]string // of mounts, by name
	// Files is its root file system.
	Files map[string][]byte
}

// CreatePlugin makes a plugin, disabled. It comes to exist whole or not at all.
func (e *Engine) CreatePlugin(ctx context.Context, name string, spec PluginSpec) error {
	archive, err := spec.archive()
	if err == nil {
		_, err = e.api.PluginCreate(ctx, archive, client.PluginCreateOptions{RepoName: name})
	}
	return doing("creating", name, err)
}

func (s PluginSpec) archive() (*bytes.Buffer, error) {
	var config plugin.Config
	if err := json.Unmarshal(s.Config, &config); err != nil {
		return nil, err
	}
	config.Entrypoint = append(config.Entrypoint, s.Args...)
	for i, env := range config.Env {
		if value, ok := s.Env[settings.Name(env.Name)]; ok {
			config.Env[i].Value = &value
		}
	}
	for i, mount := range config.Mounts {
		if source, ok := s.Sources[mount.Name]; ok {
			config.Mounts[i].Source = &source
		}
	}
	content, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}

	// The engine refuses a root file system that another plugin has, or had a moment ago.
	files := map[string][]byte{"config.json": content, "rootfs/.unique": []byte(rand.Text())}
	for path, content := range s.Files {
		files["rootfs"+path] = content
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := w.WriteHeader(&tar.Header{Name: path, Mode: 0o700, Size: int64(len(files[path])), ModTime: time.Now()}); err != nil {
			return nil, err
		}
		if _, err := w.Write(files[path]); err != nil {
			return nil, err
		}
	}
	return &archive, w.Close()
}

// ErrStuck is what the engine makes of a plugin if it has once stopped while enabling it.
// containerd still has the plugin's id, so only a new plugin can be enabled.
var ErrStuck = errors.New("containerd has its id already in use")

// stuckWords are for what is left: a container, a task, or a shim's directory.
var stuckWords = regexp.MustCompile(`id already in use|task \w+: already exists|start shim: mkdir \S+: file exists`)

// Enable starts a plugin. This and the next two go by its id, so that they cannot hit
// another that has taken its name.
func (e *Engine) Enable(ctx context.Context, p Plugin) error {
	const asTheDockerCommand = 30 // seconds for each of the engine's calls to the plugin
	_, err := e.api.PluginEnable(ctx, p.ID, client.PluginEnableOptions{Timeout: asTheDockerCommand})
	if err != nil && stuckWords.MatchString(err.Error()) {
		err = ErrStuck
	}
	return doing("enabling", p.Name, err)
}

// Disable stops a plugin, even if networks use it.
func (e *Engine) Disable(ctx context.Context, p Plugin) error {
	_, err := e.api.PluginDisable(ctx, p.ID, client.PluginDisableOptions{Force: true})
	return doing("disabling", p.Name, err)
}

// Remove deletes a plugin and its state, if it is still there.
func (e *Engine) Remove(ctx context.Context, p Plugin) error {
	_, err := e.api.PluginRemove(ctx, p.ID, client.PluginRemoveOptions{Force: true})
	if errdefs.IsNotFound(err) {
		return nil
	}
	return doing("removing", p.Name, err)
}

func doing(what, plugin string, err error) error {
	if err != nil {
		return fmt.Errorf("%s plugin %s: %w", what, plugin, err)
	}
	return nil
}
