package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/ipam/codes"
)

// dockerd does not start while daemon.json names a plugin that does not answer. So the file names
// the agent only while that or its fallback does, and changes in one step. Whatever is then
// killed, the next start works, and running the command again does the rest.

// ErrUnsupervised refuses a guard that could not fail open.
var ErrUnsupervised = codes.Refuse(codes.Declined,
	"nothing here can supervise the guard, so Docker would stop if the agent hung or was gone; "+
		"run dockerd as systemd's docker.service or under 'safe-ipam wrap', or take that risk with --unsupervised")

// A Guard is the state of the guard.
type Guard struct {
	// Active says that calls pass through it, and Configured that they will after a restart.
	Active     bool `json:"active"`
	Configured bool `json:"configured"`
	// Supervised says that it fails open.
	Supervised bool `json:"supervised"`
	// Pending says why a change waits for dockerd's next start, if one does.
	Pending string `json:"pending,omitempty"`
	// Plugin is the agent's name as an authorization plugin.
	Plugin     string `json:"plugin,omitempty"`
	ConfigFile string `json:"config_file,omitempty"`
	// PoolsUnknown says that it steers without knowing the built-in driver's pools.
	PoolsUnknown bool `json:"pools_unknown,omitempty"`
	// Blocked says why Docker's API is not answering, if an authorization plugin is the cause.
	Blocked string `json:"blocked,omitempty"`
	// Stopped says that dockerd is not running.
	Stopped bool `json:"daemon_stopped,omitempty"`
	Changed bool `json:"changed"`
	// WouldRefuse lists, after 'guard on', the networks whose subnets could not be pinned again.
	WouldRefuse []api.Finding `json:"would_refuse,omitempty"`
	Skipped     []string      `json:"skipped,omitempty"`
}

func guardOf(config dockerd.Config, p docker.Probe) Guard {
	g := Guard{Active: p.State == docker.Guarded, Plugin: p.Plugin, ConfigFile: config.Path, PoolsUnknown: p.PoolsUnknown}
	if config.File != nil && config.Guard() != "" {
		g.Configured = true
		g.Plugin = config.Guard()
	}
	g.Supervised = cmp.Or(p.Plugin, g.Plugin) == docker.HostAgentName && fallback.Ready()
	if p.State == docker.Blocked {
		g.Blocked = p.Err.Error()
	}
	return g
}

// GuardStatus finds out whether calls pass through the guard.
func GuardStatus(ctx context.Context, s dockerd.Search) (Guard, error) {
	s.Engine.Anywhere = true
	d, err := dockerd.Find(s)
	if err != nil {
		d.Engine = s.Engine
	}
	p := docker.ProbeGuard(ctx, d.Engine)
	if p.State == docker.Unknown {
		return Guard{}, fmt.Errorf("cannot reach Docker: %w", p.Err)
	}
	return guardOf(d.Config, p), nil
}

// GuardOn has dockerd send every call through the agent, or else leaves it as it was.
// Unsupervised allows that where the guard could not fail open.
func GuardOn(ctx context.Context, d dockerd.Daemon, unsupervised bool, progress func(doing string)) (Guard, error) {
	if d.PID == 0 {
		return Guard{}, errors.New("no running dockerd is found; start Docker, or name its pid file with --pidfile")
	}
	if p := docker.ProbeGuard(ctx, d.Engine); p.State == docker.Blocked {
		return Guard{}, fmt.Errorf("the Engine API is blocked: %w; if that is the guard, run 'sudo safe-ipam guard off'", p.Err)
	}
	in, end, err := begin(ctx, Options{Engine: d.Engine, Progress: progress})
	if err != nil {
		return Guard{}, err
	}
	defer end()
	if err := in.readServices(ctx); err != nil {
		return Guard{}, err
	}
	return in.guardOn(context.WithoutCancel(ctx), d, unsupervised)
}

func (in *installer) guardOn(ctx context.Context, d dockerd.Daemon, unsupervised bool) (Guard, error) {
	d.Config = dockerd.ReadConfig(d.Flags, d.Path)
	if d.FileErr != nil { // It may have changed during the wait.
		return Guard{}, d.FileErr
	}
	if d.Flags.Wrapped() {
		return guardOf(d.Config, docker.ProbeGuard(ctx, d.Engine)), nil
	}
	supervised := CanSupervise(in.services, d)
	name, err := in.mayGuard(ctx, d, supervised, unsupervised)
	changed := false
	if err == nil && supervised {
		changed, err = in.supervise(ctx)
	}
	if err != nil {
		return Guard{}, err
	}
	g, err := enter(ctx, d, name)
	g.Changed = g.Changed || changed
	if err == nil && supervised && g.Pending == "" {
		_, err = in.uninstall(ctx, docker.AgentName)
	}
	if err == nil {
		err = unpause(d)
	}
	return g, err
}

// mayGuard returns the name that the guard is to have, or why it cannot be turned on.
func (in *installer) mayGuard(ctx context.Context, d dockerd.Daemon, supervised, unsupervised bool) (string, error) {
	plugins, err := in.docker.AllPlugins(ctx)
	if err != nil {
		return "", err
	}
	name, err := guardName(plugins)
	if supervised && (err == nil || in.services.HasAgent()) {
		name = docker.HostAgentName
		err = nil
	}
	switch {
	case err != nil:
		return "", err
	case name == docker.HostAgentName && hidesHostAgent(plugins):
		return "", codes.Refuse(codes.Declined, "the plugin %s:latest has the name of the agent's service; "+
			"run 'sudo safe-ipam guard off', remove that plugin, and run 'sudo safe-ipam install' and this again", name)
	case !supervised && !unsupervised && d.Guard() == "":
		return "", ErrUnsupervised
	case d.Flagged() && d.Guard() != name:
		return "", codes.Refuse(codes.Declined,
			"dockerd has --authorization-plugin as a flag, and would not start with that setting in %s too; "+
				"move the setting into that file, restart Docker, and run this again", d.Path)
	}
	return name, reloadable(d, plugins)
}

// enter puts an agent that answers among dockerd's authorization plugins.
func enter(ctx context.Context, d dockerd.Daemon, name string) (Guard, error) {
	p := docker.ProbeGuard(ctx, d.Engine)
	changed := d.Guard() != name
	// It goes last, so that it steers no create that another plugin then refuses.
	if changed {
		if err := writeAuthorizers(d, append(d.OtherAuthorizers(), name)); err != nil {
			return Guard{}, err
		}
	}
	written := dockerd.ReadConfig(d.Flags, d.Path)
	g := guardOf(written, p)
	g.Changed = changed
	if p.Plugin == name {
		return g, nil
	}
	p, err := reload(ctx, d, func(p docker.Probe) bool { return p.Plugin == name || p.State == docker.Blocked })
	switch {
	case errors.As(err, new(dockerd.Damage)):
		g.Pending = err.Error()
		return g, nil
	case err == nil && p.State == docker.Guarded:
		g = guardOf(written, p)
		g.Changed = true
		return g, nil
	case err == nil:
		err = fmt.Errorf("the guard does not answer, and its agent may need a restart: %w", p.Err)
	}
	return Guard{}, putBack(ctx, d, err)
}

func putBack(ctx context.Context, d dockerd.Daemon, cause error) error {
	// With no file at all, a reload would reset more of dockerd's settings. So that comes last.
	err := writeAuthorizers(d, d.OtherAuthorizers())
	if err == nil {
		_, err = reload(ctx, d, func(p docker.Probe) bool { return p.State != docker.Blocked })
	}
	done := "the guard is off"
	if err == nil && d.Guard() == "" {
		err = d.File.Save()
		done = "everything is put back"
	}
	if err != nil {
		return fmt.Errorf("%w; undoing that failed too: %w; run 'sudo safe-ipam guard off'", cause, err)
	}
	return fmt.Errorf("%w; %s", cause, done)
}

// guardName returns the name of an agent that can be the guard.
func guardName(plugins []docker.Plugin) (string, error) {
	if i := slices.IndexFunc(plugins, func(p docker.Plugin) bool {
		return docker.NamesAgent(p.Name) && p.Enabled && p.Authorizes
	}); i >= 0 {
		return plugins[i].Name, nil
	}
	if agent, err := client.Dial(docker.SocketOf(docker.HostAgentName)); err == nil && !hidesHostAgent(plugins) {
		agent.Close()
		return docker.HostAgentName, nil
	}
	return "", codes.Refuse(codes.Declined, "the guard runs in the agent, which is missing or disabled; run 'sudo safe-ipam install' first")
}

func hidesHostAgent(plugins []docker.Plugin) bool {
	return slices.ContainsFunc(plugins, func(p docker.Plugin) bool { return p.AnswersTo(docker.HostAgentName) })
}

func reloadable(d dockerd.Daemon, plugins []docker.Plugin) error {
	if missing := slices.DeleteFunc(d.Unloadable(plugins), docker.NamesAgent); len(missing) > 0 {
		return codes.Refuse(codes.Declined, "%s names the authorization plugin %s, which is missing or disabled, "+
			"so a reload would end dockerd; enable it or take it out first",
			d.Path, strings.Join(missing, ", "))
	}
	return nil
}

func writeAuthorizers(d dockerd.Daemon, names []string) error {
	if err := d.File.WithList(string(dockerd.Authorizers), names).Save(); err != nil {
		return fmt.Errorf("%s cannot be replaced: %w; set %q to %q where that file comes from, and restart Docker", d.Path, err,
			dockerd.Authorizers, names)
	}
	return nil
}

// reload signals dockerd, which gives no answer, and watches its API until done.
func reload(ctx context.Context, d dockerd.Daemon, done func(docker.Probe) bool) (docker.Probe, error) {
	const patience = 10 * time.Second // for dockerd to act on the signal
	if err := d.Reload(ctx); err != nil {
		return docker.Probe{}, err
	}
	const pause = 100 * time.Millisecond
	job.Sleep(ctx, pause)
	return retry.DoValue(ctx, retry.WithMaxDuration(patience, retry.NewConstant(pause)), func(ctx context.Context) (docker.Probe, error) {
		p := docker.ProbeGuard(ctx, d.Engine)
		switch {
		case done(p):
			return p, nil
		case p.Err != nil:
			return p, retry.RetryableError(fmt.Errorf("after a reload, Docker's API fails: %w; dockerd's log has the reason", p.Err))
		}
		return p, retry.RetryableError(fmt.Errorf(
			"dockerd has not taken up %s; its log has the reason, unless it reads another file", d.Path))
	})
}
