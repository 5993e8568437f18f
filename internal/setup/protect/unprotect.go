package protect

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/internal/setup/systemd"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
)

// Unprotect takes back what protect has changed, and nothing else. It restarts nothing, and leaves moved networks where they are.
func Unprotect(ctx context.Context, opts Options, dryRun bool) (Result, error) {
	s, end, err := begin(ctx, opts)
	if err != nil {
		return Result{}, err
	}
	defer end()
	ctx = context.WithoutCancel(ctx)
	if err := s.connect(ctx); err != nil {
		return Result{}, err
	}
	return s.unprotect(ctx, dryRun)
}

// An undoing is a step of unprotect, with its work if there is any.
type undoing struct {
	Step
	do func(context.Context) error
}

func (s *session) unprotect(ctx context.Context, dryRun bool) (result Result, err error) {
	var networks docker.Networks
	if s.running() {
		if networks, err = s.engine.ListNetworks(ctx); err != nil {
			return result, err
		}
	}
	s.deferred = systemd.IsDeferred()
	result.Steps = []Step{}
	for _, u := range slices.Concat(s.undoRestart(), s.undoGuard(), s.undoDaemonConfig(networks), s.undoInstall(networks)) {
		if u.State == Todo && !dryRun {
			u.State = Done
			if err := u.do(ctx); api.CodeOf(err) == api.Declined {
				u.State, u.Detail = Pending, err.Error()+"; then run this again"
			} else if err != nil {
				u.State, u.Detail = Failed, err.Error()
			}
		}
		result.Steps = append(result.Steps, u.Step)
	}
	if result.Changed = result.Has(Done); !dryRun && !result.Has(Failed, Pending) {
		if err := os.Remove(s.daemon.ProtectFile()); !errors.Is(err, fs.ErrNotExist) {
			if result.Changed = true; err != nil {
				return result, err
			}
		}
	}
	if err = s.connect(ctx); err == nil {
		err = s.audit(ctx)
	}
	result.Protection = s.report.Protection
	return result, err
}

func (s *session) undoRestart() []undoing {
	if s.record.Restart == nil {
		return nil
	}
	do := s.tidy
	if !s.running() {
		do = s.returnLiveRestore
	}
	return []undoing{{step(Restart, Todo, "undo what a restart that was killed has left"), do}}
}

func (s *session) undoGuard() []undoing {
	if !s.record.Guard {
		return nil
	}
	return []undoing{{step(Guard, Todo, "turn the guard off"), func(ctx context.Context) error {
		d := s.daemon
		d.Config = dockerd.ReadConfig(d.Flags, d.Path)
		_, err := setup.GuardOff(ctx, d, true)
		return err
	}}}
}

func (s *session) undoDaemonConfig(networks docker.Networks) []undoing {
	undone, _, err := without(s.daemon.Config, s.record.Edits)
	if err != nil {
		return []undoing{{Step: step(DaemonConfig, Failed, "%v", err)}}
	}
	var keys []string
	for _, e := range s.daemon.File.EditsTo(undone.File) {
		keys = append(keys, e.Key)
	}
	for _, n := range networks.Where(func(n docker.Network) bool { return n.IsBridge() && n.Name != "bridge" }) {
		if i := slices.IndexFunc(undone.NextRanges().Docker0, ranges.Of(n.Prefixes()...).Overlaps); i >= 0 && keys != nil {
			return []undoing{{Step: step(DaemonConfig, Pending, "dockerd would not start with docker0 on %s again, since network %s is there now; run 'safe-ipam move %s', and this again",
				undone.NextRanges().Docker0[i], n.Name, text.ShellWord(n.Name))}}
		}
	}
	do := func(context.Context) error {
		if s.driver != nil {
			_ = s.driver.NoteEngine(undone.NextRanges()) // Each command that chooses a block does so again.
		}
		return s.record.undo(s.daemon.Config, s.record.Edits)
	}
	switch {
	case keys != nil:
		return []undoing{{step(DaemonConfig, Todo, "in %s, put back %s; a running Docker keeps its ranges until its next restart", s.daemon.Path, strings.Join(keys, " and ")), do}}
	case s.record.exists() && s.record.NoFile && !s.daemon.File.IsAbsent():
		return []undoing{{step(DaemonConfig, Todo, "remove %s, if it sets nothing", s.daemon.Path), do}}
	}
	return []undoing{{Step: step(DaemonConfig, OK, "%s has nothing of protect's", s.daemon.Path)}}
}

func (s *session) undoInstall(networks docker.Networks) (all []undoing) {
	add := func(do func(context.Context) error, format string, args ...any) {
		all = append(all, undoing{step(Install, Todo, format, args...), do})
	}
	if s.deferred {
		add(systemd.Undefer, "remove the unit that would install the driver and the agent")
	}
	former := settings.Raw{}
	for name, c := range s.record.Settings {
		if name.Same(s.inForce[name], c.After) {
			former[name] = c.Before
		}
	}
	if s.inForce.IsOn(settings.ProtectHost) {
		former[settings.ProtectHost] = ""
	}
	users := setup.Users(networks)
	removesDriver := s.record.Driver.Added && s.record.Agent.Added && len(users) == 0
	switch {
	case !s.running() && s.record.Agent.InUse:
		return append(all, undoing{Step: step(Install, Pending, "the driver and the agent can be changed only while Docker runs; start it, and run this again")})
	case removesDriver || len(former) == 0:
	case s.driver == nil:
		return append(all, undoing{Step: step(Install, Pending, "the driver does not answer, and so keeps its settings; run 'sudo safe-ipam install', and this again")})
	default:
		add(func(ctx context.Context) error { return s.set(ctx, former) }, "put back the settings %v", slices.Sorted(maps.Keys(former)))
	}
	uninstall := func(ctx context.Context) error {
		opts := s.installOptions()
		opts.KeepDriver = !removesDriver
		_, err := setup.Uninstall(ctx, opts)
		return err
	}
	switch left, _ := steering.Found(); {
	case removesDriver:
		add(uninstall, "remove the driver and the agent")
	case s.record.Agent.Added && s.record.Driver.Added:
		add(uninstall, "remove the agent; the driver stays, since %s uses it, and 'safe-ipam uninstall' removes it later", strings.Join(users, ", "))
	case s.record.Agent.Added:
		add(uninstall, "remove the agent")
	case len(left) > 0 && (s.record.exists() || len(former) > 0 || !s.agentHeard):
		add(sweep, "remove the steering routes")
	}
	if all == nil {
		return []undoing{{Step: step(Install, OK, "nothing that is installed is protect's")}}
	}
	return all
}

// sweep gives an agent the time to remove its routes, since it puts back any that it takes to be wanted.
func sweep(ctx context.Context) error {
	for deadline := time.Now().Add(3 * time.Second); time.Now().Before(deadline); job.Sleep(ctx, 100*time.Millisecond) {
		if left, err := steering.Found(); err != nil || len(left) == 0 {
			return err
		}
	}
	if err := steering.Sweep(); err != nil {
		return fmt.Errorf("%w; run this again", err)
	}
	return nil
}
