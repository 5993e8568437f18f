package protect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/systemd"
	"safe-ipam/ipam/state"
)

// Plan returns what Apply would do, and changes nothing.
func Plan(ctx context.Context, opts Options) (Result, error) {
	if err := opts.Settings.Check(); err != nil {
		return Result{}, fmt.Errorf("%w; nothing was changed", err)
	}
	s := &session{Options: opts}
	defer s.close()
	if err := s.survey(ctx); err != nil {
		return Result{}, err
	}
	plan := s.plan(opts.Restart)
	plan.refuseIfFailed()
	return plan, nil
}

// begin waits for its turn. End gives it up.
func begin(ctx context.Context, opts Options, command string) (_ *session, end func(), _ error) {
	unlock, err := socket.Lock{Name: "safe-ipam-protect"}.Take(ctx, func() { opts.Progress("waiting for another run to end") })
	s := &session{Options: opts, command: command}
	end = func() {
		s.close()
		unlock()
	}
	return s, end, err
}

// Apply does what is missing, as far as a plan that was confirmed has shown it.
// Ending ctx does not stop it, since a lost terminal ends ctx.
func Apply(ctx context.Context, opts Options, confirmed Result) (result Result, _ error) {
	s, end, err := begin(ctx, opts, "protect")
	if err != nil {
		return result, err
	}
	defer end()
	ctx = context.WithoutCancel(ctx)
	if err := s.connect(ctx); err != nil {
		return result, err
	}
	isFirst := !s.record.exists()
	s.confirmed = confirmed.choices
	plan := func() ([]Step, error) {
		if err := s.survey(ctx); err != nil {
			return nil, err
		}
		result.Notes = append(result.Notes, s.notes...)
		return s.plan(s.Restart).Steps, nil
	}
	do := func(p *Step) error { return s.do(ctx, p) }
	result.Steps, err = (&runner{plan: plan, do: do, objection: confirmed.objectionTo, ended: s.StepEnded}).run()
	result.Changed = result.Has(Done)
	switch {
	case errors.Is(err, errPutBack):
		err = s.giveUp(ctx, &result, isFirst)
	case err == nil && s.running() && !result.Has(Failed):
		err = s.conclude(ctx)
	}
	result.Notes = slices.Compact(slices.Sorted(slices.Values(append(result.Notes, s.lastingNotes...))))
	result.Protection = s.report.Protection
	return result, err
}

// do does the work of one of protect's steps.
func (s *session) do(ctx context.Context, p *Step) error {
	switch p.task {
	case finishRestart:
		return s.finishRestart(ctx)
	case installParts:
		return s.install(ctx)
	case writeRanges:
		return s.writeRanges()
	case turnGuardOn:
		return s.turnGuardOn(ctx)
	case restartDocker:
		return s.restartDocker(ctx, p, s.putBackRanges)
	case moveNetwork:
		return s.moveNetwork(ctx, p)
	}
	return fmt.Errorf("protect has no work for the step %s", p.Name)
}

// save changes the record, and writes it.
func (s *session) save(change func(*record)) error {
	change(&s.record)
	return s.record.write(s.daemon.Config)
}

func (s *session) installOptions() install.Options {
	return install.Options{Engine: s.daemon.Engine, Socket: s.Socket, Progress: s.Progress}
}

func (s *session) install(ctx context.Context) error {
	if !s.running() {
		return s.deferInstall(ctx)
	}
	if err := s.save(func(r *record) {
		r.Driver = part{r.Driver.Added || s.parts.installation.Driver.Action == install.Installed, true}
		r.Agent = part{r.Agent.Added || s.parts.installation.Agent.Action == install.Installed, true}
		for _, name := range s.values.unset() {
			if _, given := s.wanted.Settings[name]; given { // The settings file is not protect's to take back.
				r.noteSetting(name, s.values.inForce[name], s.values.applied[name])
			}
		}
	}); err != nil {
		return err
	}
	if s.parts.driver == api.HostProcess {
		return s.set(ctx, s.values.applied)
	}
	opts := s.installOptions()
	opts.Settings = s.values.applied
	switch r, err := install.Run(ctx, opts); {
	case err != nil:
		return err
	case r.Driver.Problem != "":
		return errors.New("the driver refuses requests: " + r.Driver.Problem)
	case r.Agent.Problem != "":
		return errors.New("the agent does not work: " + r.Agent.Problem)
	}
	return nil
}

func (s *session) set(ctx context.Context, values settings.Raw) error {
	_, err := s.driver.Set(ctx, values.Assignments())
	return err
}

func (s *session) deferInstall(ctx context.Context) error {
	if err := s.save(func(r *record) { r.Deferred = &s.wanted }); err != nil || !s.parts.canDefer {
		return err
	}
	flags := []string{"--config-file=" + s.daemon.Path}
	if s.Restart == Never {
		flags = append(flags, "--no-restart")
	}
	return systemd.Defer(ctx, flags)
}

// writeRanges changes daemon.json, or else leaves the record and the driver as they were.
func (s *session) writeRanges() error {
	if s.config.withheld != "" || len(s.config.ranges.Changes) == 0 {
		return s.save(func(r *record) { r.LeavesFile = s.config.leavesFile })
	}
	before := s.record
	if err := s.save(func(r *record) {
		for _, e := range s.daemon.File.EditsTo(s.config.ranges.Edited) {
			r.Edits = append(r.Edits, edit{e, s.run})
		}
		r.Referenced = append(r.Referenced, s.config.referenced...)
		r.LeavesFile = false
	}); err != nil {
		return err
	}
	// The driver hears first, so that it never gives away what the file has promised to docker0.
	err := s.tellDriver(s.config.next)
	if err == nil {
		err = s.config.ranges.Edited.Save()
	}
	if err == nil {
		return nil
	}
	now := dockerd.ReadConfig(s.daemon.Flags, s.daemon.Path)
	if s.daemon.File.EditsTo(now.File) != nil { // The file is replaced and only its sync has failed, so the record must keep the edits.
		return err
	}
	s.tryToTellDriver(s.daemon.NextRanges())
	return errors.Join(err, s.save(func(r *record) { *r = before }))
}

// tellDriver passes on what dockerd takes at its next start, if the driver runs.
func (s *session) tellDriver(next state.DockerdRanges) error {
	if s.driver == nil {
		return nil
	}
	return s.driver.NoteDockerdRanges(next)
}

// tryToTellDriver is tellDriver where a failure does no harm, since each command that chooses a block tells the driver again.
func (s *session) tryToTellDriver(next state.DockerdRanges) {
	_ = s.tellDriver(next)
}

func (s *session) turnGuardOn(ctx context.Context) error {
	if err := s.save(func(r *record) { r.Guard = r.Guard || !s.guard.Configured }); err != nil {
		return err
	}
	_, err := install.GuardOn(ctx, s.daemon, s.wanted.Unsupervised, s.Progress)
	return err
}

// moveNetwork moves one to the subnets that were shown.
func (s *session) moveNetwork(ctx context.Context, p *Step) error {
	request := s.moves.planned[slices.IndexFunc(s.moves.planned, func(m plannedMove) bool { return m.Network == p.Network })].request
	request.DryRun = false
	for _, shift := range s.confirmed.moves[p.Network].Subnets {
		request.Subnets = append(request.Subnets, shift.To)
	}
	result := compose.WithStalePins(ctx, s.mover().Move(ctx, request))
	p.Detail = fmt.Sprintf("network %s: %s", p.Network, result)
	p.Effects = result.Notes
	switch result.Outcome {
	case move.Moved, move.Unchanged:
		return nil
	case move.Refused:
		return postponed(fmt.Sprintf("network %s is not moved: %s", p.Network, result))
	}
	return errors.New(p.Detail)
}

// conclude drops what was deferred, and waits for the agent's steering to be in place.
func (s *session) conclude(ctx context.Context) error {
	const pollInterval = time.Second / 4
	if err := systemd.Undefer(ctx); err != nil {
		return err
	}
	if s.record.Deferred != nil {
		if err := s.save(func(r *record) { r.Deferred = nil }); err != nil {
			return err
		}
	}
	s.tryToTellDriver(s.daemon.NextRanges())
	for deadline := time.Now().Add(agentPatience); !s.isSettled() && time.Now().Before(deadline); {
		job.Sleep(ctx, pollInterval)
		if err := s.review(ctx); err != nil {
			return err
		}
	}
	return nil
}

// agentPatience is how long an agent that has just started may take to reach the driver, and to steer.
const agentPatience = 10 * time.Second

// isSettled reports whether the agent has done all that it can for the host's protection.
func (f facts) isSettled() bool {
	return f.parts.agentHeard && (f.report.Protected || f.report.WarnOnly || f.report.OwnNetworkCollides())
}

// review reads again how the host stands, and none of what only a plan needs.
func (s *session) review(ctx context.Context) error {
	target, files := s.values.target, s.values.files
	if err := s.connect(ctx); err != nil {
		return err
	}
	s.values.target = target
	s.values.files = files
	return s.audit(ctx)
}

// giveUp ends a run whose restart has failed. If it was the first, nothing of it stays.
func (s *session) giveUp(ctx context.Context, result *Result, isFirst bool) error {
	if !isFirst {
		return s.review(ctx)
	}
	s.Restart = Never
	s.StepEnded = func(Step) {}
	undone, err := s.unprotect(ctx)
	result.Changed = undone.Has(Failed, Pending)
	if result.Changed {
		s.lastingNotes = append(s.lastingNotes, "not all could be put back; run 'sudo safe-ipam unprotect'")
	}
	return err
}
