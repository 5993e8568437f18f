package protect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/move"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// patience is how long dockerd may take to stop and to start.
const patience = 10 * time.Minute

// A restarter restarts dockerd, or starts one that has stopped.
type restarter func(context.Context) error

// restartDocker restarts it, and brings back the containers. PutBack undoes the changes that the restart is for.
func (s *session) restartDocker(ctx context.Context, p *Step, putBack func(context.Context) error) error {
	restart, err := s.prepareRestart(ctx, *p)
	if errors.As(err, new(postponed)) {
		return err
	} else if err != nil {
		return fmt.Errorf("%w; Docker was not restarted", err)
	}
	stopping := s.restart.stopping(p.reasons)
	if len(stopping) > 0 {
		s.Progress("stopping " + strings.Join(stopping.Names(), ", "))
	}
	if s.restart.leavesRunning { // Otherwise dockerd stops them, and they keep their restart policies in case this process is killed.
		stopAll(ctx, s.engine, stopping)
	}
	if s.moves.swarmBridge == onlyIngress {
		s.moveSwarmBridge(ctx)
	}
	s.Progress("restarting Docker")
	// dockerd has just started some of the containers by their restart policies, so any that is down now has failed.
	err = s.bringUp(ctx, restart, putBack, func(r restartRecord, all docker.Containers) docker.Containers { return all.Where(r.hasEnded) })
	if err != nil || len(stopping) == 0 {
		return err
	}
	return s.compareContainers(ctx, p, stopping)
}

// compareContainers rewords the step of a restart, by what has become of the containers that it has stopped.
func (s *session) compareContainers(ctx context.Context, p *Step, stopping docker.Containers) error {
	now, err := s.engine.Containers(ctx, stopping.IDs())
	back := now.Where(func(c docker.Container) bool { return c.Running })
	p.Detail = fmt.Sprintf("Docker has %s, with %s running again", p.reasons, text.Count(len(back), "container"))
	p.Effects = nil
	for _, c := range stopping.Where(func(c docker.Container) bool { return !slices.Contains(back.IDs(), c.ID) }) {
		if c.Task {
			p.Effects = append(p.Effects, fmt.Sprintf("the Swarm replaces its task %s", c.Name))
		} else {
			p.Effects = append(p.Effects, fmt.Sprintf("container %s has ended without an error, or someone has removed it", c.Name))
		}
	}
	return err
}

// prepareRestart makes all checks, and records the restart.
func (s *session) prepareRestart(ctx context.Context, p Step) (restarter, error) {
	report := s.report
	report.AddDaemon(ctx, s.daemon)
	if i := slices.IndexFunc(report.Findings, func(f api.Finding) bool { return f.Code == codes.BadDaemonConfig }); i >= 0 {
		return nil, fmt.Errorf("%s; 'safe-ipam doctor' prints the fix", report.Findings[i].Message)
	}
	restart := s.restart.service.Unit.Restart
	if s.restart.service.Unit == "" {
		command, err := s.daemon.Command()
		if err != nil {
			return nil, err
		}
		restart = command.Restart
	}

	// This look at the containers comes as late as it can.
	var err error
	if s.restart.containers, err = s.engine.Running(ctx); err != nil {
		return nil, err
	}
	if now := s.restart.plan(p.reasons, s.Restart, s.command); now.State != Todo {
		return nil, postponed(now.Detail)
	} else if !p.covers(now) {
		return nil, postponed(now.leftUndone(outdated).Detail)
	}
	return restart, s.save(func(r *record) {
		r.Restart = new(s.restart.record(p.reasons, s.run))
		if s.moves.swarmBridge == onlyIngress {
			r.Due = s.run
		}
	})
}

// record returns the record of a restart which is about to end a run of dockerd.
func (f restartFacts) record(reasons restartReasons, run string) restartRecord {
	r := restartRecord{Of: run, Unit: f.service.Unit, Time: time.Now()}
	stopping := f.stopping(reasons).IDs()
	for _, c := range f.containers.Where(func(c docker.Container) bool { return !c.Task }) {
		if slices.Contains(stopping, c.ID) {
			r.Stopped = append(r.Stopped, c.ID)
		} else {
			r.Carried = append(r.Carried, c.ID)
		}
		if c.Paused {
			r.Paused = append(r.Paused, c.ID)
		}
	}
	return r
}

// moveSwarmBridge reports a failure as a note. The restart must go on, for it brings ingress back.
func (s *session) moveSwarmBridge(ctx context.Context) {
	for _, n := range s.report.Seen.Named(host.SwarmBridge) {
		_ = s.engine.RemoveEndpoint(ctx, n, ingressEndpoint) // If there is one still, the move says so.
	}
	result := s.mover().Move(ctx, move.Request{
		Network:     host.SwarmBridge,
		Leave:       move.Colliding(s.report.Findings)[host.SwarmBridge],
		SwarmBridge: true,
	})
	if result.Problem != "" {
		s.lastingNotes = append(s.lastingNotes, fmt.Sprintf("network %s is not moved: %s", host.SwarmBridge, result.Problem))
	}
}

// finishRestart does what is left of one whose run was killed, or has failed.
func (s *session) finishRestart(ctx context.Context) error {
	if s.running() {
		return s.restoreContainers(ctx, restartRecord.due)
	}
	s.Progress("starting Docker")
	return s.bringUp(ctx, s.record.Restart.Unit.Restart, s.putBackRanges, restartRecord.due)
}

// A selector returns the containers that are to be started, of all that ran before a restart.
type selector func(restartRecord, docker.Containers) docker.Containers

// bringUp has dockerd and the containers run, with the old settings if dockerd does not start with the new.
func (s *session) bringUp(ctx context.Context, restart restarter, putBack func(context.Context) error, due selector) error {
	failure := s.startWith(ctx, restart)
	if failure == nil {
		return s.restoreContainers(ctx, due)
	}
	if s.running() && s.daemon.Run() == s.record.Restart.Of { // Its service manager has not taken the order.
		return errors.Join(fmt.Errorf("%w; Docker was not restarted", failure), s.restoreContainers(ctx, due))
	}
	s.Progress("Docker has not come back; starting it with the settings that it had")
	if err := putBack(ctx); err != nil {
		return fmt.Errorf(
			"dockerd did not come back (%w), and its settings cannot be put back (%w); see its log, as with 'journalctl -u docker'",
			failure, err)
	}
	if err := s.startWith(ctx, restart); err != nil {
		return fmt.Errorf("dockerd did not come back (%w); %w, but it does not start with those either (%w); "+
			"see its log, as with 'journalctl -u docker'", failure, errPutBack, err)
	}
	failure = fmt.Errorf("dockerd did not come back (%w); %w, and it runs again; its log has the reason, as in 'journalctl -u docker'",
		failure, errPutBack)
	if err := s.restoreContainers(ctx, due); err != nil {
		return fmt.Errorf("%w; %w", failure, err)
	}
	return failure
}

// startWith returns once a run of dockerd answers that is not the one which the recorded restart ends.
func (s *session) startWith(ctx context.Context, restart restarter) error {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	ended := s.record.Restart.Of
	if err := restart(limited); err != nil {
		return err
	}
	if err := s.findDaemon(ctx, ended); err != nil {
		return err
	}
	if !s.running() {
		return errors.New("it has exited")
	}
	return s.connectEngine(ctx)
}

// putBackRanges takes out of daemon.json what the run of dockerd that has ended did without.
func (s *session) putBackRanges(ctx context.Context) error {
	unread, read := s.record.during(s.record.Restart.Of)
	if err := s.record.undo(s.daemon.Config, unread); err != nil {
		return err
	}
	s.daemon.Config = dockerd.ReadConfig(s.daemon.Flags, s.daemon.Path)
	if s.record.Guard && s.daemon.Guard() != "" {
		if _, err := install.GuardOff(ctx, dockerd.Daemon{Config: s.daemon.Config, Engine: s.daemon.Engine}, true); err != nil {
			s.lastingNotes = append(s.lastingNotes, fmt.Sprintf("the guard is not turned off: %v", err))
		}
	}
	return s.save(func(r *record) { r.Edits = read })
}

// restoreContainers ends the recorded restart. The record keeps the containers that do not run, for the next run to start.
func (s *session) restoreContainers(ctx context.Context, due selector) error {
	r := *s.record.Restart
	all, err := s.engine.Containers(ctx, r.containers())
	if err != nil {
		return err
	}
	starter := &starter{engine: s.engine, progress: s.Progress, all: all, failures: map[string]error{}}
	down, err := starter.bringBack(ctx, due(r, all))
	if err != nil {
		return err
	}
	for _, c := range starter.all {
		if c.Running && !c.Paused && slices.Contains(r.Paused, c.ID) {
			if err := s.engine.Pause(ctx, c.ID); err != nil {
				s.lastingNotes = append(s.lastingNotes, fmt.Sprintf("container %s was paused, and now runs: %v", c.Name, err))
			}
		}
	}
	if s.record.LiveRestore {
		if err := s.turnLiveRestoreOff(ctx); err != nil {
			return err
		}
	}
	if len(down) == 0 {
		return s.save(func(r *record) { r.Restart = nil })
	}
	stillPaused := down.Where(func(c docker.Container) bool { return slices.Contains(r.Paused, c.ID) })
	left := restartRecord{Of: r.Of, Time: time.Now(), Stopped: down.IDs(), Paused: stillPaused.IDs()}
	return errors.Join(starter.explain(down), s.save(func(r *record) { r.Restart = &left }))
}
