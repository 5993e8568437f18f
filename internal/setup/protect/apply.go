package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/systemd"
	"safe-ipam/internal/socket"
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
	return s.plan(opts.Restart), nil
}

// begin waits for its turn. End gives it up.
func begin(ctx context.Context, opts Options) (_ *session, end func(), _ error) {
	unlock, err := socket.Lock{Name: "safe-ipam-protect"}.Take(ctx, opts.Waiting)
	s := &session{Options: opts}
	return s, func() { s.close(); unlock() }, err
}

// Apply does what is missing. Ending ctx does not stop it, since that is what a lost terminal does.
func Apply(ctx context.Context, opts Options) (result Result, _ error) {
	s, end, err := begin(ctx, opts)
	if err != nil {
		return result, err
	}
	defer end()
	ctx = context.WithoutCancel(ctx)
	if err := s.survey(ctx); err != nil {
		return result, err
	}
	isFirst := !s.record.exists()
	for _, name := range []Name{Install, DaemonConfig, Guard, Restart, Move} {
		result.Notes = append(result.Notes, s.notes...)
		err := s.take(ctx, name, &result)
		if errors.Is(err, errPutBack) {
			return s.giveUp(ctx, result, isFirst)
		} else if err != nil {
			return result, err
		}
	}
	slices.Sort(result.Notes)
	result.Notes, result.Changed = slices.Compact(result.Notes), result.Has(Done)
	if s.running() && !result.Has(Failed) {
		err = s.conclude(ctx)
	}
	result.Protection = s.report.Protection
	return result, err
}

// take carries out the planned steps of a name, and adds them to a result with what is left of that name afterwards.
func (s *session) take(ctx context.Context, name Name, result *Result) (failure error) {
	planned := func() []Step {
		return slices.DeleteFunc(s.plan(s.Restart).Steps, func(p Step) bool { return p.Name != name })
	}
	add := func(p Step) {
		result.Steps = append(result.Steps, p)
		s.Progress(p)
	}
	work := map[Name]func(context.Context, *Step) error{Install: s.doInstall, DaemonConfig: s.doDaemonConfig, Guard: s.doGuard, Restart: s.doRestart, Move: s.doMove}[name]
	var tried []Step
	for _, p := range planned() {
		if p.State == Todo {
			p.State = Done
			if err := work(ctx, &p); err != nil {
				p.State, p.Detail, failure = Failed, err.Error(), err
			}
			tried = append(tried, p)
		}
		add(p)
	}
	if tried == nil || errors.Is(failure, errPutBack) {
		return failure
	}
	if err := s.survey(ctx); err != nil {
		return err
	}
	for _, p := range planned() {
		if p.State == Pending && slices.ContainsFunc(tried, func(t Step) bool { return t.State == Done && t.Network == p.Network }) {
			add(p)
		}
	}
	return nil
}

// save changes the record, and writes it.
func (s *session) save(change func(*record)) error {
	change(&s.record)
	return s.record.write(s.daemon.Config)
}

func (s *session) installOptions() setup.Options {
	return setup.Options{Engine: s.daemon.Engine, Socket: s.Socket, Waiting: s.Waiting}
}

func (s *session) doInstall(ctx context.Context, _ *Step) error {
	if !s.running() {
		return s.deferInstall(ctx)
	}
	if err := s.save(func(r *record) {
		r.Driver = part{r.Driver.Added || s.install.Driver.Action == setup.Installed, true}
		r.Agent = part{r.Agent.Added || s.install.Agent.Action == setup.Installed, true}
		for _, name := range s.unset() {
			if _, given := s.wanted.Settings[name]; given { // The settings file is not protect's to take back.
				r.noteSetting(name, s.inForce[name], s.applied[name])
			}
		}
	}); err != nil {
		return err
	}
	if s.hostDriver {
		return s.set(ctx, s.applied)
	}
	opts := s.installOptions()
	opts.Settings = s.applied
	switch r, err := setup.Install(ctx, opts); {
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
	if err := s.save(func(r *record) { r.Deferred = &s.wanted }); err != nil || !s.canDefer {
		return err
	}
	flags := []string{"--config-file=" + s.daemon.Path}
	if s.Restart == Never {
		flags = append(flags, "--no-restart")
	}
	return systemd.Defer(ctx, flags)
}

func (s *session) doDaemonConfig(ctx context.Context, _ *Step) error {
	next, err := s.daemon.With(s.ranges.Content)
	if err == nil {
		err = s.daemon.Validate(ctx, s.ranges.Content)
	}
	if err == nil {
		err = s.save(func(r *record) {
			for _, e := range s.daemon.File.EditsTo(next.File) {
				r.Edits = append(r.Edits, edit{e, s.run})
			}
			r.Referenced = append(r.Referenced, s.referenced...)
		})
	}
	if err != nil {
		return err
	}
	// The driver hears first, so that it never gives away what the file has promised to docker0.
	if s.driver != nil {
		err = s.driver.NoteEngine(s.next)
	}
	return cmp.Or(err, s.daemon.File.Write(s.ranges.Content))
}

func (s *session) doGuard(ctx context.Context, _ *Step) error {
	if err := s.save(func(r *record) { r.Guard = r.Guard || !s.guard.Configured }); err != nil {
		return err
	}
	_, err := setup.GuardOn(ctx, s.daemon, s.wanted.Unsupervised, s.Waiting)
	return err
}

func (s *session) doMove(ctx context.Context, p *Step) error {
	request := s.moves[slices.IndexFunc(s.moves, func(m plannedMove) bool { return m.Network == p.Network })].request
	request.DryRun = false
	mover := s.mover()
	for _, m := range s.moves { // A subnet that is left is no place for the next.
		mover.Taken = append(mover.Taken, m.request.Leave...)
	}
	result := mover.Move(ctx, request)
	if p.Detail = strings.Join(append([]string{fmt.Sprintf("network %s: %s", p.Network, result)}, result.Notes...), "; "); result.Outcome != move.Moved && result.Outcome != move.Unchanged {
		return errors.New(p.Detail)
	}
	return nil
}

// conclude drops what was deferred, and waits for the agent's steering to be in place.
func (s *session) conclude(ctx context.Context) error {
	if err := systemd.Undefer(ctx); err != nil {
		return err
	}
	if s.record.Deferred != nil {
		if err := s.save(func(r *record) { r.Deferred = nil }); err != nil {
			return err
		}
	}
	if s.driver != nil {
		_ = s.driver.NoteEngine(s.daemon.NextRanges()) // Each command that chooses a block does so again.
	}
	for deadline := time.Now().Add(10 * time.Second); !s.report.Protected && !s.report.WarnOnly && !s.report.OwnNetworkCollides() && time.Now().Before(deadline); {
		job.Sleep(ctx, time.Second/4)
		if err := s.audit(ctx); err != nil {
			return err
		}
	}
	return nil
}

// giveUp ends a run whose restart has failed. If it was the first, nothing of it stays.
func (s *session) giveUp(ctx context.Context, result Result, isFirst bool) (Result, error) {
	err := s.connect(ctx)
	if err == nil && isFirst {
		var undone Result
		if undone, err = s.unprotect(ctx, false); undone.Has(Failed, Pending) {
			result.Notes = append(result.Notes, "not all could be put back; run 'sudo safe-ipam unprotect'")
		}
	} else if err == nil {
		err = s.audit(ctx)
	}
	result.Changed, result.Protection = !isFirst && result.Has(Done), s.report.Protection
	return result, err
}
