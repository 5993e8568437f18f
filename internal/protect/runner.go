package protect

import (
	"errors"
	"fmt"
	"slices"
)

// A runner carries out a plan. It plans again after each task, so that no step goes by what an earlier one has changed.
type runner struct {
	// plan surveys the host, and returns the steps that it calls for now.
	plan func() ([]Step, error)
	// do does a step's work, and may reword the step.
	do func(*Step) error
	// objection says why a step must not be done although it is called for, if it must not.
	objection func(Step) string
	// ended is told of each step.
	ended func(Step)

	steps []Step
	// undone holds the tasks that have failed, or were held back.
	undone []task
}

// A postponed is the error of a step that has changed nothing, and waits for a person.
type postponed string

func (p postponed) Error() string { return string(p) }

// errPutBack ends a run, since all that follows was planned for settings that are gone again.
var errPutBack = errors.New("its settings are put back")

// run returns the steps as they have ended. After errPutBack they are only the steps so far.
func (r *runner) run() ([]Step, error) {
	r.steps = []Step{}
	planned, err := r.plan()
	for t := task(0); t < tasks && err == nil; t++ {
		var tried []Step
		tried, err = r.take(stepsOf(t, planned))
		if err != nil || len(tried) == 0 {
			continue
		}
		planned, err = r.plan()
		r.addRemainders(tried, stepsOf(t, planned))
	}
	return r.steps, err
}

func stepsOf(t task, steps []Step) []Step {
	return slices.DeleteFunc(slices.Clone(steps), func(s Step) bool { return s.task != t })
}

// take carries out the steps of one task, and returns the steps whose work it has begun.
func (r *runner) take(steps []Step) (tried []Step, _ error) {
	for _, s := range steps {
		if cause := r.hindrance(s); cause != "" {
			r.undone = append(r.undone, s.task)
			r.add(s.leftUndone(cause))
			continue
		}
		var err error
		if s.State == Todo {
			err = r.try(&s)
			tried = append(tried, s)
		}
		if s.State == Failed || err != nil {
			r.undone = append(r.undone, s.task)
		}
		r.add(s)
		if errors.Is(err, errPutBack) {
			return tried, errPutBack
		}
	}
	return tried, nil
}

// hindrance says why a step that is to do must wait, if it must.
func (r *runner) hindrance(s Step) string {
	if s.State != Todo {
		return ""
	}
	for _, needed := range s.task.needs() {
		if slices.Contains(r.undone, needed) {
			return fmt.Sprintf("the step %s is not done", needed.name())
		}
	}
	return r.objection(s)
}

func (r *runner) try(s *Step) error {
	err := r.do(s)
	switch {
	case err == nil:
		s.State = Done
	case errors.As(err, new(postponed)):
		s.State = Pending
		s.Detail = err.Error()
		s.Effects = nil
	default:
		s.State = Failed
		s.Detail = err.Error()
		s.Effects = nil
	}
	return err
}

// addRemainders adds what is pending of steps that are done, as the rest of an install is while Docker is stopped.
func (r *runner) addRemainders(tried, planned []Step) {
	for _, s := range planned {
		isDone := func(t Step) bool { return t.State == Done && t.Network == s.Network }
		if s.State == Pending && slices.ContainsFunc(tried, isDone) {
			r.add(s)
		}
	}
}

func (r *runner) add(s Step) {
	r.steps = append(r.steps, s)
	r.ended(s)
}

// objectionTo says why a step goes beyond this plan, which a person has confirmed, if it does.
func (r Result) objectionTo(s Step) string {
	switch {
	case slices.ContainsFunc(r.Steps, func(shown Step) bool { return shown.covers(s) }):
		return ""
	case r.Has(Failed):
		return refusal
	case s.scope != nil:
		return outdated
	}
	return ""
}

// The causes for which a step is left undone.
const (
	refusal  = "another step cannot be done"
	outdated = "the host has changed since the plan was shown, and 'sudo safe-ipam protect' has to be run again"
)

// refuseIfFailed leaves all work undone if any step of a plan is bound to fail.
// Containers that are down are started all the same.
func (r *Result) refuseIfFailed() {
	if !r.Has(Failed) {
		return
	}
	for i, s := range r.Steps {
		if s.State == Todo && s.task != finishRestart {
			r.Steps[i] = s.leftUndone(refusal)
		}
	}
}
