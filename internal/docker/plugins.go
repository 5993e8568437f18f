package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/api/types/plugin"
	"github.com/moby/moby/client"
	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/settings"
)

// The names under which the plugin is meant to be installed and used.
const (
	DriverName = "safe-ipam"
	PluginName = "safe-ipam:v1"
	AgentName  = "safe-ipam-agent:v1"
	// HostAgentName is the name of an agent that runs as a host process.
	HostAgentName = "safe-ipam-agent"
)

// AuthorizerCapability is what an authorization plugin says that it implements.
const AuthorizerCapability = "authz"

// BuiltInDriver is the name of Docker's own IPAM driver.
const BuiltInDriver = "default"

// NamesAgent reports whether a plugin's name is the agent's, with or without a registry and a tag.
func NamesAgent(plugin string) bool {
	return bareName(plugin) == HostAgentName
}

func bareName(plugin string) string {
	name, _, _ := strings.Cut(path.Base(plugin), ":")
	return name
}

// SocketOf returns where dockerd looks for a plugin that is a host process.
func SocketOf(plugin string) string {
	return "/run/docker/plugins/" + plugin + ".sock"
}

// A Plugin is a managed plugin.
type Plugin struct {
	ID, Name string
	// Reference is where it was pulled from, if it was.
	Reference string
	Enabled   bool
	Settings  settings.Raw
	Config    plugin.Config
	// Authorizes says that it can be an authorization plugin.
	Authorizes bool
}

// AnswersTo reports whether dockerd would take a reference to mean this plugin.
func (p Plugin) AnswersTo(reference string) bool {
	name := strings.TrimPrefix(strings.TrimPrefix(reference, "docker.io/"), "library/")
	return p.Name == name || p.Name == name+":latest" || reference != "" && strings.HasPrefix(p.ID, reference)
}

// IsDriver reports whether it is safe-ipam's driver, under whatever name.
func (p Plugin) IsDriver() bool {
	return p.Config.Interface.Socket == DriverName+".sock"
}

// AllPlugins returns every managed plugin, as of one moment.
func (c *Client) AllPlugins(ctx context.Context) (plugins []Plugin, _ error) {
	result, err := c.api.PluginList(ctx, client.PluginListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's plugins: %w", err)
	}
	for _, p := range result.Items {
		env := settings.Raw{}
		for _, entry := range p.Settings.Env {
			name, value, _ := strings.Cut(entry, "=")
			env[settings.Name(name)] = value
		}
		authorizes := slices.ContainsFunc(p.Config.Interface.Types, func(t plugin.CapabilityID) bool {
			return t.Capability == AuthorizerCapability
		})
		plugins = append(plugins, Plugin{p.ID, p.Name, p.PluginReference, p.Enabled, env, p.Config, authorizes})
	}
	return plugins, nil
}

// Plugins returns the installations of the driver.
func (c *Client) Plugins(ctx context.Context) ([]Plugin, error) {
	plugins, err := c.AllPlugins(ctx)
	return slices.DeleteFunc(plugins, func(p Plugin) bool { return !p.IsDriver() }), err
}

// Environment returns the settings of the first of the driver's installations, if there is one.
func Environment(installed []Plugin) settings.Raw {
	if len(installed) == 0 {
		return nil
	}
	return installed[0].Settings
}

// PluginName returns the name of the plugin that a name or the start of an id stands for,
// or nothing if there is none.
func (c *Client) PluginName(ctx context.Context, reference string) (string, error) {
	p, err := get[struct{ Name string }](ctx, c, (&url.URL{Path: "/plugins/" + reference + "/json"}).EscapedPath())
	if errdefs.IsNotFound(err) {
		return "", nil
	}
	return p.Name, err
}

// CreatePlugin makes a plugin, disabled, from its config.json and the files of its root
// file system. It comes to exist whole or not at all.
func (c *Client) CreatePlugin(ctx context.Context, name string, config plugin.Config, rootfs map[string][]byte) error {
	const (
		patience = 2 * time.Minute
		pause    = time.Second
	)
	content, err := json.Marshal(config)
	// dockerd refuses a root file system that another plugin has, or had a moment ago.
	files := map[string][]byte{"config.json": content, "rootfs/.unique": []byte(rand.Text())}
	for path, content := range rootfs {
		files["rootfs"+path] = content
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for path, content := range files {
		err = errors.Join(err, w.WriteHeader(&tar.Header{Name: path, Mode: 0o700, Size: int64(len(content)), ModTime: time.Now()}))
		_, _ = w.Write(content) // Close reports what is missing.
	}
	if err = errors.Join(err, w.Close()); err == nil {
		// dockerd may still be creating one of that name, for a process that was killed.
		err = retry.Do(ctx, retry.WithMaxDuration(patience, retry.NewConstant(pause)), func(ctx context.Context) error {
			_, err := c.api.PluginCreate(ctx, bytes.NewReader(archive.Bytes()), client.PluginCreateOptions{RepoName: name})
			if err != nil && strings.Contains(err.Error(), " locked") {
				return retry.RetryableError(err)
			}
			return err
		})
	}
	return doing(err, "creating plugin %s", name)
}

// ErrStuck is what dockerd makes of a plugin if it has once stopped while enabling it.
// containerd still has the plugin's id, so only a new plugin can be enabled.
var ErrStuck = errors.New("containerd has its id already in use")

// stuckWords are for what is left: a container, a task, or a shim's directory.
var stuckWords = regexp.MustCompile(`id already in use|task \w+: already exists|start shim: mkdir \S+: file exists`)

// Enable starts a plugin. This and the next two go by its id, so that they cannot hit
// another that has taken its name.
func (c *Client) Enable(ctx context.Context, p Plugin) error {
	const patience = 120 // seconds for each of dockerd's calls to the plugin, which may wait out an upgrade
	_, err := c.api.PluginEnable(ctx, p.ID, client.PluginEnableOptions{Timeout: patience})
	if err != nil && stuckWords.MatchString(err.Error()) {
		err = ErrStuck
	}
	return doing(err, "enabling plugin %s", p.Name)
}

// Disable stops a plugin, even if networks use it.
func (c *Client) Disable(ctx context.Context, p Plugin) error {
	_, err := c.api.PluginDisable(ctx, p.ID, client.PluginDisableOptions{Force: true})
	return doing(err, "disabling plugin %s", p.Name)
}

// Remove deletes a plugin and its state, if there is one and it is still there.
func (c *Client) Remove(ctx context.Context, p *Plugin) error {
	if p == nil {
		return nil
	}
	if _, err := c.api.PluginRemove(ctx, p.ID, client.PluginRemoveOptions{Force: true}); !errdefs.IsNotFound(err) {
		return doing(err, "removing plugin %s", p.Name)
	}
	return nil
}

// readerName is the name of the container by which PluginFiles reads, and of its empty image.
const readerName = "safe-ipam-upgrade"

// PluginFiles returns the files in a plugin's directory on dockerd, by their paths
// there. Ready is called just before they are read.
//
// It copies them out of a container that is never started, as docker cp would. A copy is the
// only way that takes neither root nor dockerd's own machine. RemoveReader must follow.
func (c *Client) PluginFiles(ctx context.Context, p Plugin, ready func() error) (map[string][]byte, error) {
	id, err := c.createReader(ctx, p)
	if err != nil {
		return nil, doing(err, "making a container to read the state of %s", p.Name)
	}
	if err := ready(); err != nil {
		return nil, err
	}
	// It copies the plugin whole. Asked for one path, dockerd has the same answer for
	// a plugin with no state as for a container that is gone.
	copied, err := c.api.CopyFromContainer(ctx, id, client.CopyFromContainerOptions{SourcePath: "/plugin"})
	if err != nil {
		return nil, doing(err, "reading the state of %s", p.Name)
	}
	defer func() { _ = copied.Content.Close() }()
	files, err := extract(tar.NewReader(copied.Content))
	return files, doing(err, "reading the state of %s", p.Name)
}

func (c *Client) createReader(ctx context.Context, p Plugin) (id string, _ error) {
	_, _ = c.api.ContainerRemove(ctx, readerName, client.ContainerRemoveOptions{Force: true})
	info, err := c.Info(ctx)
	if err != nil {
		return "", err
	}
	emptyArchive := bytes.NewReader(make([]byte, 1024))
	progress, err := c.api.ImageImport(ctx, client.ImageImportSource{Source: emptyArchive, SourceName: "-"}, readerName,
		client.ImageImportOptions{Changes: []string{"LABEL " + readerLabel + "=true"}})
	if err != nil {
		return "", err
	}
	_, err = io.Copy(io.Discard, progress)
	if err := errors.Join(err, progress.Close()); err != nil {
		return "", err
	}
	created, err := c.api.ContainerCreate(ctx, client.ContainerCreateOptions{
		Name:   readerName,
		Config: &container.Config{Image: readerName, Cmd: []string{"none"}},
		HostConfig: &container.HostConfig{NetworkMode: "none", Mounts: []mount.Mount{{
			Type:        mount.TypeBind,
			Source:      path.Join(info.DockerRootDir, "plugins", p.ID),
			Target:      "/plugin",
			BindOptions: &mount.BindOptions{NonRecursive: true},
		}}},
	})
	return created.ID, err
}

// readerLabel marks the reader's image. Each import takes the name from the one before.
const readerLabel = "safe-ipam.reader"

// RemoveReader removes what any PluginFiles has left. That waits for each container that is starting, and so for the driver.
func (c *Client) RemoveReader(ctx context.Context) {
	_, _ = c.api.ContainerRemove(ctx, readerName, client.ContainerRemoveOptions{Force: true})
	_, _ = c.api.ImageRemove(ctx, readerName, client.ImageRemoveOptions{})
	unnamed, _ := c.api.ImageList(ctx, client.ImageListOptions{Filters: client.Filters{}.Add("label", readerLabel)})
	for _, image := range unnamed.Items {
		_, _ = c.api.ImageRemove(ctx, image.ID, client.ImageRemoveOptions{})
	}
}

func extract(archive *tar.Reader) (map[string][]byte, error) {
	for files := (map[string][]byte{}); ; {
		header, err := archive.Next()
		if err == nil && header.Typeflag == tar.TypeReg {
			files[strings.TrimPrefix(header.Name, "plugin/")], err = io.ReadAll(archive)
		}
		switch {
		case errors.Is(err, io.EOF) && files["config.json"] != nil:
			return files, nil
		case errors.Is(err, io.EOF):
			return nil, errors.New("dockerd's copy of its directory is empty")
		case err != nil:
			return nil, err
		}
	}
}
