package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/control"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/job"
	"safe-ipam/internal/steer"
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
}

// A Refusal is the error for what must not be done as things are. Nothing has been changed.
type Refusal string

func (r Refusal) Error() string { return string(r) }

func probe(ctx context.Context, target engine.Target) engine.Probe {
	direct := target.Direct()
	defer direct.Close()
	return direct.Probe(ctx)
}

func guardOf(config dockerd.Config, p engine.Probe) Guard {
	g := Guard{Active: p.Passage == engine.Guarded, Plugin: p.Plugin, ConfigFile: config.Path, PoolsUnknown: p.PoolsUnknown}
	if config.File != nil && config.Guard() != "" {
		g.Configured, g.Plugin = true, config.Guard()
	}
	if p.Passage == engine.Blocked {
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
	p := probe(ctx, d.Engine)
	if p.Passage == engine.Unknown {
		return Guard{}, fmt.Errorf("cannot reach Docker: %w", p.Err)
	}
	return guardOf(d.Config, p), nil
}

// GuardOn has dockerd send every call through the agent, or else leaves all as it was.
func GuardOn(ctx context.Context, d dockerd.Daemon, waiting func()) (Guard, error) {
	if d.PID == 0 {
		return Guard{}, errors.New("no running dockerd is found; start Docker, or name its pid file with --pidfile")
	}
	if p := probe(ctx, d.Engine); p.Passage == engine.Blocked {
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
	if p := probe(ctx, d.Engine); p.Plugin == name && d.Guard() == name {
		return guardOf(d.Config, p), unpause(d)
	}
	if d.Flagged() {
		return Guard{}, Refusal(fmt.Sprintf("dockerd has --authorization-plugin as a flag, and would not start with that setting in %s too; "+
			"start it with --authorization-plugin=%s as well, or move the setting into that file, and restart Docker", d.Path, name))
	}
	if err := reloadable(d, plugins); err != nil {
		return Guard{}, err
	}

	// It goes last, so that it steers no create that another plugin then refuses.
	if err := writeAuthorizers(d, append(others(d), name)); err != nil {
		return Guard{}, err
	}
	p, err := reload(ctx, d, func(p engine.Probe) bool { return p.Plugin == name || p.Passage == engine.Blocked })
	if err == nil && p.Passage == engine.Guarded {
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
		_, err = reload(ctx, d, func(p engine.Probe) bool { return p.Passage != engine.Blocked })
	}
	if err != nil {
		return fmt.Errorf("%w; undoing that failed too: %w; run 'sudo safe-ipam guard off'", cause, err)
	}
	return fmt.Errorf("%w; %s", cause, done)
}

// guardName returns the name of an agent that can be the guard.
func guardName(plugins []engine.Plugin) (string, error) {
	if i := slices.IndexFunc(plugins, func(p engine.Plugin) bool { return engine.NamesAgent(p.Name) && p.Enabled && p.Authorizes }); i >= 0 {
		return plugins[i].Name, nil
	}
	hidden := slices.ContainsFunc(plugins, func(p engine.Plugin) bool { return p.AnswersTo(engine.HostAgentName) })
	if agent, err := control.Dial(engine.SocketOf(engine.HostAgentName)); err == nil && !hidden {
		agent.Close()
		return engine.HostAgentName, nil
	}
	return "", Refusal("the guard runs in the agent, which is missing, disabled or too old; run 'safe-ipam install' first, or for the .deb's service 'sudo systemctl enable --now safe-ipam-agent'")
}

func others(d dockerd.Daemon) []string {
	return slices.DeleteFunc(d.InFile(dockerd.Authorizers), engine.NamesAgent)
}

func reloadable(d dockerd.Daemon, plugins []engine.Plugin) error {
	if missing := slices.DeleteFunc(d.Unloadable(plugins), engine.NamesAgent); len(missing) > 0 {
		return Refusal(fmt.Sprintf("%s names the authorization plugin %s, which is missing or disabled, so a reload would end dockerd; enable it or take it out first",
			d.Path, strings.Join(missing, ", ")))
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
func reload(ctx context.Context, d dockerd.Daemon, done func(engine.Probe) bool) (engine.Probe, error) {
	if err := d.Reload(); err != nil {
		return engine.Probe{}, err
	}
	for deadline := time.Now().Add(10 * time.Second); ; {
		job.Sleep(ctx, 100*time.Millisecond)
		switch p := probe(ctx, d.Engine); {
		case done(p):
			return p, nil
		case time.Now().Before(deadline) && ctx.Err() == nil:
		case p.Err != nil:
			return p, fmt.Errorf("after a reload, Docker's API fails: %w; dockerd's log has the reason", p.Err)
		default:
			return p, fmt.Errorf("dockerd has not taken up %s; its log has the reason, unless it reads another file", d.Path)
		}
	}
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
	g = Guard{ConfigFile: d.Path, Changed: slices.ContainsFunc(d.InFile(dockerd.Authorizers), engine.NamesAgent)}
	if g.Changed {
		if err := writeAuthorizers(d, others(d)); err != nil {
			return g, err
		}
	}
	if slices.ContainsFunc(d.Flags.Values(dockerd.Authorizers), engine.NamesAgent) {
		return g, Refusal(fmt.Sprintf("dockerd has the guard as the flag --authorization-plugin; take that out of its command line, and restart Docker; "+
			"until then, 'sudo kill -HUP %d' drops every plugin that a flag names", d.PID))
	}
	reloaded, err := leave(ctx, d)
	if g.Changed, g.Stopped = g.Changed || reloaded, !d.Running(); err == nil {
		err = steer.Sweep() // A dead agent cannot.
	}
	return g, err
}

// leave has a running dockerd follow a file that no longer names the guard.
func leave(ctx context.Context, d dockerd.Daemon) (reloaded bool, _ error) {
	direct := d.Engine.Direct()
	defer direct.Close()
	if d.PID == 0 {
		return false, withoutProcess(ctx, d, direct)
	}
	starting, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for !direct.Serving(starting) {
		if job.Sleep(starting, 200*time.Millisecond); !d.Running() {
			return false, nil
		}
		if starting.Err() != nil {
			return false, fmt.Errorf("the guard is out of %s, but dockerd is still starting or cannot be reached; once it has started, run 'sudo kill -HUP %d'", d.Path, d.PID)
		}
	}
	switch p := direct.Probe(ctx); {
	case p.Passage == engine.Unguarded || d.Flagged(): // A reload would drop the plugins of the flag.
		return false, nil
	case p.Passage == engine.Guarded && len(others(d)) > 0:
		if err := othersLoadable(ctx, d); err != nil {
			return false, err
		}
	}
	_, err := reload(ctx, d, func(p engine.Probe) bool {
		return p.Passage == engine.Unguarded || p.Passage == engine.Unknown && d.Running()
	})
	return true, err
}

// withoutProcess checks that a daemon that was not found is not running either.
func withoutProcess(ctx context.Context, d dockerd.Daemon, direct *engine.Direct) error {
	if d.Engine.IsDefault() && !dockerd.AnyRunning() {
		return nil // A call would have systemd start it.
	}
	if p := direct.Probe(ctx); p.Passage == engine.Guarded || p.Passage == engine.Blocked {
		return errors.New("the engine still has the guard, and its dockerd is not found; run this on the engine's host, name its pid file with --pidfile, or send it SIGHUP yourself")
	}
	return nil
}

func othersLoadable(ctx context.Context, d dockerd.Daemon) error {
	docker, err := engine.Connect(ctx, d.Engine)
	if err != nil {
		return nil // The way out must not hang on this.
	}
	defer docker.Close()
	if plugins, err := docker.AllPlugins(ctx); err == nil {
		return reloadable(d, plugins)
	}
	return nil
}

func unpause(d dockerd.Daemon) error {
	if !d.Paused() {
		return nil
	}
	if err := os.Remove(d.PauseFile()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
