package protect

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/job"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/systemd"
	"safe-ipam/ipam/codes"
)

// PlanUnprotect returns what Unprotect would do, and changes nothing.
func PlanUnprotect(ctx context.Context, opts Options) (Result, error) {
	s := &session{Options: opts}
	defer s.close()
	steps, err := s.surveyUndoing(ctx)
	if err == nil {
		err = s.audit(ctx)
	}
	return Result{Protection: s.report.Protection, Steps: steps}, err
}

// Unprotect takes back what protect has changed, and nothing else.
// It leaves moved networks where they are, and restarts Docker only in the mode Always.
func Unprotect(ctx context.Context, opts Options) (Result, error) {
	s, end, err := begin(ctx, opts, "unprotect")
	if err != nil {
		return Result{}, err
	}
	defer end()
	result, err := s.unprotect(context.WithoutCancel(ctx))
	result.Notes = s.lastingNotes
	return result, err
}

func (s *session) unprotect(ctx context.Context) (result Result, err error) {
	u := &undoer{session: s}
	result.Steps, err = (&runner{
		plan:      func() ([]Step, error) { return s.surveyUndoing(ctx) },
		do:        func(p *Step) error { return u.do(ctx, p) },
		objection: func(Step) string { return "" },
		ended:     s.StepEnded,
	}).run()
	if err != nil && !errors.Is(err, errPutBack) {
		return result, err
	}
	result.Changed = result.Has(Done)
	if !result.Has(Failed, Pending) {
		if err := os.Remove(s.daemon.ProtectFile()); err == nil {
			result.Changed = true
		} else if !errors.Is(err, fs.ErrNotExist) {
			return result, err
		}
	}
	err = s.review(ctx)
	result.Protection = s.report.Protection
	return result, err
}

// surveyUndoing reads the host afresh, and returns unprotect's steps.
func (s *session) surveyUndoing(ctx context.Context) (_ []Step, err error) {
	if err := s.connect(ctx); err != nil {
		return nil, err
	}
	left, err := steering.Found()
	if err != nil {
		return nil, err
	}
	s.parts.deferred = systemd.IsDeferred()
	s.left.steeringLeft = len(left) > 0
	if !s.running() {
		return s.planUndoing(s.Restart), nil
	}
	if s.left.networks, err = s.engine.ListNetworks(ctx); err != nil {
		return nil, err
	}
	if err := s.surveyDockerd(ctx); err != nil {
		return nil, err
	}
	if s.Restart == Always {
		if s.guard.Guard, err = install.GuardStatus(ctx, s.Daemon); err != nil {
			return nil, err
		}
		s.guard.damage = s.asItRuns().ReloadDamage(ctx)
		err = s.surveyRestart(ctx, s.reasonsToUndo())
	}
	return s.planUndoing(s.Restart), err
}

// An undoer does the work of unprotect's steps.
type undoer struct {
	*session
	// protected is daemon.json as it was just before this run took the ranges out.
	protected *dockerd.File
}

func (u *undoer) do(ctx context.Context, p *Step) error {
	err := u.work(ctx, p)
	if codes.Of(err) == codes.Declined {
		return postponed(err.Error() + "; then run this again")
	}
	return err
}

func (u *undoer) work(ctx context.Context, p *Step) error {
	switch p.task {
	case finishRestart:
		return u.finishRestart(ctx)
	case turnGuardOff:
		_, err := install.GuardOff(ctx, u.daemon, true)
		return err
	case undoRanges:
		return u.undoRanges()
	case restartDocker:
		return u.restartDocker(ctx, p, u.redoRanges)
	case removeUnit:
		return systemd.Undefer(ctx)
	case putBackSettings:
		return u.set(ctx, u.formerSettings())
	case removeBoth, removeAgent:
		opts := u.installOptions()
		opts.KeepDriver = p.task == removeAgent
		_, err := install.Uninstall(ctx, opts)
		return err
	case removeRoutes:
		return sweep(ctx)
	}
	return fmt.Errorf("unprotect has no work for the step %s", p.Name)
}

func (u *undoer) undoRanges() error {
	u.protected = u.daemon.File
	if err := u.record.undo(u.daemon.Config, u.record.Edits); err != nil {
		return err
	}
	u.tryToTellDriver(dockerd.ReadConfig(u.daemon.Flags, u.daemon.Path).NextRanges())
	return nil
}

// redoRanges is for a dockerd that does not start without protect's ranges.
func (u *undoer) redoRanges(context.Context) error {
	if u.protected == nil {
		return errors.New("an earlier run has changed them")
	}
	return u.protected.Save()
}

// sweepPatience is how long an agent may take to remove its own routes.
const sweepPatience = 3 * time.Second

// sweep leaves the routes to the agent at first, since that puts back any that it takes to be wanted.
func sweep(ctx context.Context) error {
	const pollInterval = 100 * time.Millisecond
	for deadline := time.Now().Add(sweepPatience); time.Now().Before(deadline); job.Sleep(ctx, pollInterval) {
		if left, err := steering.Found(); err != nil || len(left) == 0 {
			return err
		}
	}
	if err := steering.Sweep(); err != nil {
		return fmt.Errorf("%w; run this again", err)
	}
	return nil
}
