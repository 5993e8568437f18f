package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/agent/steering"
	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/plugin"
)

// dockerd does not start while daemon.json names a plugin that is missing or disabled. So the
// file names the agent only while that is enabled, and changes in one step. Whatever is then
// killed, the next start works, and running the command again does the rest.

// A Guard is the state of the guard.
type Guard struct {
	// Active says that calls pass through it, and Configured that they will after a restart.
	Active     bool `json:"active"`
	Configured bool `json:"configured"`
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
		g.Configured, g.Plugin = true, config.Guard()
	}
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

// GuardOn has dockerd send every call through the agent, or else leaves all as it was.
func GuardOn(ctx context.Context, d dockerd.Daemon, waiting func()) (Guard, error) {
	if d.PID == 0 {
		return Guard{}, errors.New("no running dockerd is found; start Docker, or name its pid file with --pidfile")
	}
	if p := docker.ProbeGuard(ctx, d.Engine); p.State == docker.Blocked {
		return Guard{}, fmt.Errorf("the Engine API is blocked: %w; if that is the guard, run 'sudo safe-ipam guard off'", p.Err)
	}
	in, end, err := begin(ctx, Options{Engine: d.Engine, Waiting: waiting})
	if err != nil {
		return Guard{}, err
	}
	defer end()
	return in.guardOn(context.WithoutCancel(ctx), d)
}

func (in *installer) guardOn(ctx context.Context, d dockerd.Daemon) (Guard, error) {
	if d.Config = dockerd.ReadConfig(d.Flags, d.Path); d.FileErr != nil { // It may have changed during the wait.
		return Guard{}, d.FileErr
	}
	plugins, err := in.docker.AllPlugins(ctx)
	if err != nil {
		return Guard{}, err
	}
	name, err := guardName(plugins)
	if err != nil {
		return Guard{}, err
	}
	if p := docker.ProbeGuard(ctx, d.Engine); p.Plugin == name && d.Guard() == name {
		return guardOf(d.Config, p), unpause(d)
	}
	if d.Flagged() {
		return Guard{}, api.Refuse(api.Declined, "dockerd has --authorization-plugin as a flag, and would not start with that setting in %s too; "+
			"start it with --authorization-plugin=%s as well, or move the setting into that file, and restart Docker", d.Path, name)
	}
	if err := reloadable(d, plugins); err != nil {
		return Guard{}, err
	}

	// It goes last, so that it steers no create that another plugin then refuses.
	if err := writeAuthorizers(d, append(others(d), name)); err != nil {
		return Guard{}, err
	}
	p, err := reload(ctx, d, func(p docker.Probe) bool { return p.Plugin == name || p.State == docker.Blocked })
	if err == nil && p.State == docker.Guarded {
		g := guardOf(dockerd.ReadConfig(d.Flags, d.Path), p)
		g.Changed = true
		return g, unpause(d)
	}
	if err == nil {
		err = fmt.Errorf("the guard does not answer, and its agent may need a restart: %w", p.Err)
	}
	return Guard{}, putBack(ctx, d, err)
}

func putBack(ctx context.Context, d dockerd.Daemon, cause error) error {
	restore, done := d.File.Restore, "everything is put back"
	if d.Guard() != "" { // It was named but not in force, and no reload can bring that about.
		restore, done = func() error { return writeAuthorizers(d, others(d)) }, "the guard is off"
	}
	err := restore()
	if err == nil {
		_, err = reload(ctx, d, func(p docker.Probe) bool { return p.State != docker.Blocked })
	}
	if err != nil {
		return fmt.Errorf("%w; undoing that failed too: %w; run 'sudo safe-ipam guard off'", cause, err)
	}
	return fmt.Errorf("%w; %s", cause, done)
}

// guardName returns the name of an agent that can be the guard.
func guardName(plugins []docker.Plugin) (string, error) {
	if i := slices.IndexFunc(plugins, func(p docker.Plugin) bool { return docker.NamesAgent(p.Name) && p.Enabled && p.Authorizes }); i >= 0 {
		return plugins[i].Name, nil
	}
	hidden := slices.ContainsFunc(plugins, func(p docker.Plugin) bool { return p.AnswersTo(docker.HostAgentName) })
	if agent, err := plugin.Dial(docker.SocketOf(docker.HostAgentName)); err == nil && !hidden {
		agent.Close()
		return docker.HostAgentName, nil
	}
	return "", api.Refuse(api.Declined, "the guard runs in the agent, which is missing or disabled; run 'safe-ipam install' first, or for the .deb's service 'sudo systemctl enable --now safe-ipam-agent'")
}

func others(d dockerd.Daemon) []string {
	return slices.DeleteFunc(d.InFile(dockerd.Authorizers), docker.NamesAgent)
}

func reloadable(d dockerd.Daemon, plugins []docker.Plugin) error {
	if missing := slices.DeleteFunc(d.Unloadable(plugins), docker.NamesAgent); len(missing) > 0 {
		return api.Refuse(api.Declined, "%s names the authorization plugin %s, which is missing or disabled, so a reload would end dockerd; enable it or take it out first",
			d.Path, strings.Join(missing, ", "))
	}
	return nil
}

func writeAuthorizers(d dockerd.Daemon, names []string) error {
	content, err := d.File.WithList(string(dockerd.Authorizers), names)
	if err == nil {
		err = d.File.Write(content)
	}
	if err != nil {
		return fmt.Errorf("%s cannot be replaced: %w; set %q to %q where that file comes from, and reload Docker", d.Path, err, dockerd.Authorizers, names)
	}
	return nil
}

// reload signals dockerd, which gives no answer, and watches its API until done.
func reload(ctx context.Context, d dockerd.Daemon, done func(docker.Probe) bool) (docker.Probe, error) {
	if err := d.Reload(); err != nil {
		return docker.Probe{}, err
	}
	const pause = 100 * time.Millisecond
	job.Sleep(ctx, pause)
	return retry.DoValue(ctx, retry.WithMaxDuration(10*time.Second, retry.NewConstant(pause)), func(ctx context.Context) (docker.Probe, error) {
		p := docker.ProbeGuard(ctx, d.Engine)
		switch {
		case done(p):
			return p, nil
		case p.Err != nil:
			return p, retry.RetryableError(fmt.Errorf("after a reload, Docker's API fails: %w; dockerd's log has the reason", p.Err))
		}
		return p, retry.RetryableError(fmt.Errorf("dockerd has not taken up %s; its log has the reason, unless it reads another file", d.Path))
	})
}

// GuardOff takes the agent out of the way of Docker's calls. It needs nothing of the agent,
// the driver or the Engine API.
func GuardOff(ctx context.Context, d dockerd.Daemon) (Guard, error) {
	if err := unpause(d); err != nil {
		return Guard{}, err
	}
	return guardOff(ctx, d)
}

func guardOff(ctx context.Context, d dockerd.Daemon) (g Guard, err error) {
	if d.FileErr != nil {
		return g, fmt.Errorf("%w; mend that, and run this again", d.FileErr)
	}
	g = Guard{ConfigFile: d.Path, Changed: slices.ContainsFunc(d.InFile(dockerd.Authorizers), docker.NamesAgent)}
	if g.Changed {
		if err := writeAuthorizers(d, others(d)); err != nil {
			return g, err
		}
	}
	if slices.ContainsFunc(d.Flags.Values(dockerd.Authorizers), docker.NamesAgent) {
		return g, api.Refuse(api.Declined, "dockerd has the guard as the flag --authorization-plugin; take that out of its command line, and restart Docker; "+
			"until then, 'sudo kill -HUP %d' drops every plugin that a flag names", d.PID)
	}
	reloaded, err := leave(ctx, d)
	if g.Changed, g.Stopped = g.Changed || reloaded, !d.Running(); err == nil {
		err = steering.Sweep() // A dead agent cannot.
	}
	return g, err
}

// leave has a running dockerd follow a file that no longer names the guard.
func leave(ctx context.Context, d dockerd.Daemon) (reloaded bool, _ error) {
	engine := docker.NewClient(d.Engine)
	defer engine.Close()
	if d.PID == 0 {
		return false, withoutProcess(ctx, d)
	}
	starting, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for !engine.Serving(starting) {
		if job.Sleep(starting, 200*time.Millisecond); !d.Running() {
			return false, nil
		}
		if starting.Err() != nil {
			return false, fmt.Errorf("the guard is out of %s, but dockerd is still starting or cannot be reached; once it has started, run 'sudo kill -HUP %d'", d.Path, d.PID)
		}
	}
	switch p := docker.ProbeGuard(ctx, d.Engine); {
	case p.State == docker.Unguarded || d.Flagged(): // A reload would drop the plugins of the flag.
		return false, nil
	case p.State == docker.Guarded && len(others(d)) > 0:
		briefly, cancel := context.WithTimeout(ctx, 5*time.Second) // The way out must not hang on this.
		defer cancel()
		if plugins, err := engine.AllPlugins(briefly); err == nil && reloadable(d, plugins) != nil {
			return false, reloadable(d, plugins)
		}
	}
	_, err := reload(ctx, d, func(p docker.Probe) bool {
		return p.State == docker.Unguarded || p.State == docker.Unknown && d.Running()
	})
	return true, err
}

// withoutProcess checks that a daemon that was not found is not running either.
func withoutProcess(ctx context.Context, d dockerd.Daemon) error {
	if d.Engine.IsDefault() && !dockerd.AnyRunning() {
		return nil // A call would have systemd start it.
	}
	if p := docker.ProbeGuard(ctx, d.Engine); p.State == docker.Guarded || p.State == docker.Blocked {
		return errors.New("the engine still has the guard, and its dockerd is not found; run this on the engine's host, name its pid file with --pidfile, or send it SIGHUP yourself")
	}
	return nil
}

func unpause(d dockerd.Daemon) error {
	if !d.Paused() {
		return nil
	}
	return os.RemoveAll(d.PauseFile()) // It may have gone meanwhile.
}

// The agent cannot be replaced while daemon.json names it. So an upgrade turns the guard off
// and on again, and a file beside daemon.json says meanwhile that it is meant to be on.

// localDaemon returns the engine's dockerd, if that is seen to run on this machine.
func (in *installer) localDaemon() (_ dockerd.Daemon, found bool) {
	d, err := dockerd.Find(dockerd.Search{Engine: in.Engine})
	return d, err == nil && d.PID != 0
}

// agentIsGuard reports whether dockerd needs the managed agent, now or at its next start.
func (in *installer) agentIsGuard(ctx context.Context) bool {
	managed := func(name string) bool { return name != "" && name != docker.HostAgentName }
	d, found := in.localDaemon()
	return found && managed(d.Guard()) || managed(docker.ProbeGuard(ctx, in.Engine).Plugin)
}

// mayRemoveAgent refuses while the guard is on.
func (in *installer) mayRemoveAgent(ctx context.Context) error {
	if d, found := in.localDaemon(); found && d.Paused() || in.agentIsGuard(ctx) {
		return api.Refuse(api.Declined, "the guard is on, and dockerd would not start without the agent; run 'sudo safe-ipam guard off' first")
	}
	return nil
}

// mustPause reports whether making the agent so takes turning the guard off, and refuses if
// this process cannot do that.
func (in *installer) mustPause(ctx context.Context, agent spec, renew bool) (bool, error) {
	if in.NoAgent {
		return false, in.mayRemoveAgent(ctx)
	}
	found, err := in.find(ctx, agent.name)
	if err != nil || found.current == nil || agent.plan(found, renew) != Replaced || !in.agentIsGuard(ctx) {
		return false, err
	}
	switch d, found := in.localDaemon(); {
	case !found || os.Geteuid() != 0:
		return false, api.Refuse(api.Declined, "the guard is on, and has to be off while the agent is replaced; run this as root on the engine's host, which sees to that")
	case d.Flagged():
		return false, api.Refuse(api.Declined, "dockerd has the guard as the flag --authorization-plugin, so the agent cannot be replaced; "+
			"take that out of its command line, restart Docker, run this again, and then 'sudo safe-ipam guard on'")
	}
	return true, nil
}

func (in *installer) pause(ctx context.Context) error {
	d, _ := in.localDaemon()
	err := os.WriteFile(d.PauseFile(), []byte("An upgrade has turned safe-ipam's guard off. 'sudo safe-ipam install' turns it on again.\n"), 0o644)
	if err == nil {
		_, err = guardOff(ctx, d)
	}
	if err != nil {
		return fmt.Errorf("the guard has to be off while the agent is replaced: %w", err)
	}
	return nil
}

// resume turns the guard on if an upgrade has turned it off, this one or one that was killed.
func (in *installer) resume(ctx context.Context, r *Result) {
	d, found := in.localDaemon()
	if !found || !d.Paused() {
		return
	}
	r.Guard = &Outcome{Name: "the guard", Action: Enabled}
	if os.Geteuid() != 0 {
		r.Guard.Action, r.Guard.Problem = Unchanged, "that takes root; run 'sudo safe-ipam guard on'"
	} else if _, err := in.guardOn(ctx, d); err != nil {
		r.Guard.Action, r.Guard.Problem = Unchanged, err.Error()
	}
}
