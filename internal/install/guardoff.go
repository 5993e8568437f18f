package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
)

// GuardOff takes the agent out of the way of Docker's calls. It needs nothing of the agent,
// the driver or the Engine API. Named says that dockerd's file was given.
func GuardOff(ctx context.Context, d dockerd.Daemon, named bool) (g Guard, err error) {
	services, unasked := systemd.ReadServices(ctx) // The way out must not depend on systemd's answer.
	unit := services.DockerCommand()
	next := dockerd.NextConfigs(unit)
	if d.PID == 0 && !named && len(next) > 0 {
		d.Config = next[max(0, slices.IndexFunc(next, func(c dockerd.Config) bool { return c.Guard() != "" }))]
	}
	if err := unpause(d); err != nil {
		return g, err
	}
	if g, err = guardOff(ctx, d); err != nil {
		return g, err
	}
	if unasked != nil {
		return g, fmt.Errorf("the guard is out of %s, but %w; mend that and run this again, to check Docker's unit and remove the guard's",
			d.Path, unasked)
	}
	// All that this could not change still needs the fallback.
	for _, c := range dockerd.NextConfigs(unit) {
		if c.Guard() != "" && d.PID == 0 {
			return g, codes.Refuse(codes.Declined,
				"the guard is out of %s, but Docker reads %s, and has it still; run 'sudo safe-ipam guard off --config-file %s'", d.Path,
				c.Path, text.ShellWord(c.Path))
		} else if c.Guard() != "" || c.FileErr != nil {
			return g, nil
		}
	}
	switch {
	case d.PID == 0 && !named && len(next) == 0 && !g.Changed:
		return g, fmt.Errorf("%s does not name the guard, but no running dockerd shows that it reads that file; "+
			"give the one that it does read, with --config-file", d.Path)
	case unit == "":
		return g, nil
	case g.Pending != "" || !services.RunsDocker(d.PID) && services.DockerRuns():
		return g, systemd.UnsuperviseAtBoot(ctx)
	}
	return g, systemd.Unsupervise(ctx)
}

func guardOff(ctx context.Context, d dockerd.Daemon) (g Guard, err error) {
	if d.Flags.Wrapped() {
		return g, codes.Refuse(codes.Declined,
			"under wrap the guard is always on, and fails open by itself; to do without it, start dockerd without wrap")
	}
	if d.FileErr != nil {
		return g, fmt.Errorf("%w; mend that, and run this again", d.FileErr)
	}
	g = Guard{ConfigFile: d.Path, Changed: slices.ContainsFunc(d.InFile(dockerd.Authorizers), docker.NamesAgent)}
	if g.Changed {
		if err := writeAuthorizers(d, d.OtherAuthorizers()); err != nil {
			return g, err
		}
	}
	if slices.ContainsFunc(d.Flags.Values(dockerd.Authorizers), docker.NamesAgent) {
		return g, codes.Refuse(codes.Declined, "dockerd has the guard as the flag --authorization-plugin; "+
			"take that out of its command line, restart Docker, and run this again")
	}
	reloaded, err := leave(ctx, d)
	if errors.As(err, new(dockerd.Damage)) {
		pending := guardOf(dockerd.ReadConfig(d.Flags, d.Path), docker.ProbeGuard(ctx, d.Engine))
		pending.Changed = g.Changed
		pending.Pending = err.Error()
		return pending, nil
	}
	g.Changed = g.Changed || reloaded
	g.Stopped = !d.Running()
	if err != nil {
		return g, err
	}
	if _, unprotected := os.Stat(d.ProtectFile()); unprotected != nil {
		err = steering.Sweep() // A dead agent cannot.
	}
	return g, err
}

// fallbackIsUsed tells a dockerd whose guard is away from one that has none. Both allow the probe.
func fallbackIsUsed(ctx context.Context, d dockerd.Daemon) bool {
	return fallback.Answers(func() { docker.ProbeGuard(ctx, d.Engine) })
}

// leave has a running dockerd follow a file that no longer names the guard.
func leave(ctx context.Context, d dockerd.Daemon) (reloaded bool, _ error) {
	const (
		startPatience = time.Minute // for a dockerd that is still starting
		pollInterval  = 200 * time.Millisecond
		listPatience  = 5 * time.Second
	)
	engine := docker.NewClient(d.Engine)
	defer engine.Close()
	if d.PID == 0 {
		return false, withoutProcess(ctx, d)
	}
	starting, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	for !engine.Serving(starting) {
		job.Sleep(starting, pollInterval)
		if !d.Running() {
			return false, nil
		}
		if starting.Err() != nil {
			return false, fmt.Errorf(
				"the guard is out of %s, but dockerd is still starting or cannot be reached; once it has started, run this again", d.Path)
		}
	}
	switch p := docker.ProbeGuard(ctx, d.Engine); {
	case d.Flagged() || p.State == docker.Unguarded && !fallbackIsUsed(ctx, d):
		return false, nil
	case p.State == docker.Guarded && len(d.OtherAuthorizers()) > 0:
		briefly, cancel := context.WithTimeout(ctx, listPatience) // The way out must not hang on this.
		defer cancel()
		if plugins, err := engine.AllPlugins(briefly); err == nil && reloadable(d, plugins) != nil {
			return false, reloadable(d, plugins)
		}
	}
	_, err := reload(ctx, d, func(p docker.Probe) bool {
		return p.State == docker.Unguarded && !fallbackIsUsed(ctx, d) || p.State == docker.Unknown && d.Running()
	})
	return true, err
}

// withoutProcess checks that a dockerd that was not found is not running either.
func withoutProcess(ctx context.Context, d dockerd.Daemon) error {
	if d.Engine.IsDefault() && !dockerd.AnyRunning() {
		return nil // A call would have systemd start it.
	}
	if p := docker.ProbeGuard(ctx, d.Engine); p.State == docker.Guarded || p.State == docker.Blocked {
		return errors.New("the Engine API still has the guard, and its dockerd is not found; " +
			"run this on Docker's host, name its pid file with --pidfile, or restart it")
	}
	return nil
}
