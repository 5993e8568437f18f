package protect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/plugin"
	"safe-ipam/routes/host"
)

// patience is how long dockerd may take to stop and to start.
const patience = 10 * time.Minute

var errPutBack = errors.New("its settings are put back")

func (s *session) doRestart(ctx context.Context, p *Step) error {
	if p.method == onlyTidy && s.running() {
		return s.tidy(ctx)
	}
	start := s.record.Restart.starter()
	if p.method != onlyTidy {
		var err error
		if start, err = s.prepareRestart(ctx, p.method); err != nil {
			return errors.Join(fmt.Errorf("%w; Docker was not restarted", err), s.tidy(ctx))
		}
	}
	ended := s.record.Restart.Of
	failure := s.startWith(ctx, start, ended)
	if failure == nil {
		return s.tidy(ctx)
	}
	err := s.putBack(ctx, ended)
	if err == nil {
		err = s.startWith(ctx, start, ended)
	}
	if err != nil {
		return fmt.Errorf("dockerd did not come back (%w); %w, but it does not start with those either (%w); see its log, as with 'journalctl -u docker'", failure, errPutBack, err)
	}
	return errors.Join(fmt.Errorf("dockerd did not come back (%w); %w, and it runs again; its log has the reason, as in 'journalctl -u docker'", failure, errPutBack), s.tidy(ctx))
}

// A starter restarts dockerd, or starts one that has stopped.
type starter func(context.Context) error

func (r *restart) starter() starter {
	if r == nil {
		return nil
	}
	return r.Unit.Restart
}

// prepareRestart does all that comes before dockerd is stopped.
func (s *session) prepareRestart(ctx context.Context, method restartMethod) (starter, error) {
	report := s.report
	report.AddDaemon(ctx, s.daemon)
	if i := slices.IndexFunc(report.Findings, func(f api.Finding) bool { return f.Code == api.BadDaemonConfig }); i >= 0 {
		return nil, fmt.Errorf("%s; 'safe-ipam doctor' prints the fix", report.Findings[i].Message)
	}
	start := s.unit.Restart
	if s.unit == "" {
		command, err := s.daemon.Command()
		if err != nil {
			return nil, err
		}
		start = command.Restart
	}
	running, tasks, err := s.engine.Running(ctx)
	if err != nil {
		return nil, err
	}
	if method == plainly && len(running) > 0 && s.Restart != Always {
		return nil, errors.New("a container has just been started, so run this again")
	}
	begun := restart{Of: s.run, Unit: s.unit}
	if s.record.Restart != nil {
		begun.Stopped = s.record.Restart.Stopped
	}
	if method == plainly {
		begun.Stopped = append(begun.Stopped, slices.DeleteFunc(slices.Clone(running), func(id string) bool { return slices.Contains(tasks, id) })...)
	}
	if err := s.save(func(r *record) { r.Restart = &begun }); err != nil {
		return nil, err
	}
	switch {
	case method == liveRestore:
		return start, s.borrowLiveRestore(ctx)
	case s.swarmBridge == onlyIngress:
		return start, s.moveSwarmBridge(ctx)
	case s.liveRestore: // They would run on, and keep docker0 where it is.
		var wg sync.WaitGroup
		for _, id := range running {
			// After a failure the restart must go on: the others are down, and it may be what ends a deadlock of Docker 20.10's.
			wg.Go(func() { _ = s.engine.Stop(ctx, id) })
		}
		wg.Wait()
	}
	return start, nil
}

func (s *session) moveSwarmBridge(ctx context.Context) error {
	if err := s.save(func(r *record) { r.Due = s.run }); err != nil {
		return err
	}
	for _, n := range s.report.Seen.Named(host.SwarmBridge) {
		_ = s.engine.RemoveEndpoint(ctx, n, ingressEndpoint) // If there is one still, the move says so.
	}
	result := s.mover().Move(ctx, move.Request{Network: host.SwarmBridge, Leave: move.Colliding(s.report.Findings)[host.SwarmBridge], SwarmBridge: true})
	if result.Problem != "" { // The restart must go on, for it brings ingress back.
		s.Progress(step(Move, Failed, "network %s: %s", host.SwarmBridge, result.Problem))
	}
	return nil
}

// startWith returns once a run of dockerd answers that is not the one which has ended.
func (s *session) startWith(ctx context.Context, start starter, ended string) error {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := start(limited); err != nil {
		return err
	}
	if err := s.findDaemon(ctx, ended); err != nil {
		return err
	}
	if !s.running() {
		return errors.New("it has exited")
	}
	return s.connect(ctx)
}

// putBack takes out of daemon.json what the run of dockerd that has ended did without.
func (s *session) putBack(ctx context.Context, ended string) error {
	unread, read := s.record.during(ended)
	if err := s.record.undo(s.daemon.Config, unread); err != nil {
		return err
	}
	if s.daemon.Config = dockerd.ReadConfig(s.daemon.Flags, s.daemon.Path); s.record.Guard && s.daemon.Guard() != "" {
		if _, err := setup.GuardOff(ctx, dockerd.Daemon{Config: s.daemon.Config, Engine: s.daemon.Engine}, true); err != nil {
			s.Progress(step(Guard, Failed, "%v", err))
		}
	}
	return s.save(func(r *record) { r.Edits = read })
}

// tidy does all that comes after a restart, or after one that was given up.
func (s *session) tidy(ctx context.Context) (failure error) {
	if s.record.Restart == nil {
		return nil
	}
	s.awaitAgent(ctx)
	for _, id := range s.record.Restart.Stopped {
		if err := s.engine.Start(ctx, id); err != nil && !docker.IsGone(err) {
			failure = errors.Join(failure, fmt.Errorf("container %.12s ran before the restart, and does not start: %w", id, err))
		}
	}
	if err := s.returnLiveRestore(ctx); err != nil {
		return errors.Join(failure, err)
	}
	return errors.Join(failure, s.save(func(r *record) { r.Restart, r.LiveRestore = nil, false }))
}

// awaitAgent waits until that has reached this run of dockerd, and so has seen its pools. A reload hides them.
func (s *session) awaitAgent(ctx context.Context) {
	agent := plugin.NewClient(api.AgentSocket(s.daemon.Engine.Socket()))
	defer agent.Close()
	_ = retry.Do(ctx, retry.WithMaxDuration(30*time.Second, retry.NewConstant(200*time.Millisecond)), func(ctx context.Context) error { // The last audit says if it has not.
		_, err := plugin.Call(ctx, agent, audit.Method, audit.Caller{})
		return retry.RetryableError(err)
	})
}

// borrowLiveRestore turns that on for one restart. Left on, it would keep a Swarm from being made, and containers from stopping with Docker.
func (s *session) borrowLiveRestore(ctx context.Context) error {
	if !s.daemon.IsOn(dockerd.LiveRestore) {
		if err := s.save(func(r *record) { r.LiveRestore = true }); err != nil {
			return err
		}
		if err := s.writeLiveRestore(new(true)); err != nil {
			return err
		}
	}
	return s.reloadUntil(ctx, true)
}

func (s *session) returnLiveRestore(ctx context.Context) error {
	if !s.record.LiveRestore {
		return nil
	}
	if s.running() { // A reload leaves alone what the file does not name.
		if err := s.writeLiveRestore(new(false)); err != nil {
			return err
		}
		if err := s.reloadUntil(ctx, false); errors.As(err, new(dockerd.Damage)) {
			s.Progress(step(Restart, OK, "live-restore stays on until Docker's next restart, since %v", err))
		} else if err != nil {
			return err
		}
	}
	return s.writeLiveRestore(nil)
}

func (s *session) writeLiveRestore(on *bool) error {
	config := dockerd.ReadConfig(s.daemon.Flags, s.daemon.Path)
	content, err := config.File.WithSwitch(dockerd.LiveRestore, on)
	if err = errors.Join(config.FileErr, err); err != nil {
		return err
	}
	return config.File.Write(content)
}

func (s *session) reloadUntil(ctx context.Context, liveRestore bool) error {
	isSo := func(ctx context.Context) error {
		info, err := s.engine.Info(ctx)
		if err == nil && info.LiveRestoreEnabled != liveRestore {
			err = fmt.Errorf("dockerd has not taken up live-restore from %s; its log has the reason", s.daemon.Path)
		}
		return retry.RetryableError(err)
	}
	if isSo(ctx) == nil {
		return nil
	}
	if err := s.asItRuns().Reload(ctx); err != nil {
		return err
	}
	return retry.Do(ctx, retry.WithMaxDuration(30*time.Second, retry.NewConstant(100*time.Millisecond)), isSo)
}
