package protect

import (
	"encoding/json"
	"fmt"
	"slices"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/move"
)

// A Name says what a step is about.
type Name string

// The names.
const (
	Install      Name = "install"
	DaemonConfig Name = "daemon-config"
	Guard        Name = "guard"
	Restart      Name = "restart"
	Move         Name = "move"
)

// A task is the work of a step.
type task int

// The tasks of protect and of unprotect, in the order of the work.
const (
	finishRestart task = iota
	turnGuardOff
	undoRanges
	installParts
	writeRanges
	turnGuardOn
	restartDocker
	moveNetwork
	removeUnit
	putBackSettings
	removeBoth
	removeAgent
	removeRoutes
	tasks
)

func (t task) name() Name {
	switch t {
	case finishRestart, restartDocker:
		return Restart
	case turnGuardOn, turnGuardOff:
		return Guard
	case writeRanges, undoRanges:
		return DaemonConfig
	case moveNetwork:
		return Move
	}
	return Install
}

// needs returns the tasks without which this one would be useless, or do harm.
func (t task) needs() []task {
	switch t {
	case writeRanges, turnGuardOn, moveNetwork: // The ranges have a reserve that only the agent closes, and moves go by the new settings.
		return []task{installParts}
	case restartDocker:
		return []task{finishRestart, turnGuardOff, undoRanges, installParts, writeRanges, turnGuardOn}
	case removeBoth, removeAgent:
		return []task{turnGuardOff, putBackSettings}
	case removeRoutes:
		return []task{putBackSettings}
	}
	return nil
}

// A State says how far a step is.
type State string

// The states.
const (
	OK      State = "ok"   // It was not needed.
	Done    State = "done" // by this run
	Todo    State = "todo"
	Pending State = "pending" // It waits for a person, or for dockerd's start.
	Failed  State = "failed"
)

// A Step is one part of the work.
type Step struct {
	Name   Name   `json:"name"`
	State  State  `json:"state"`
	Detail string `json:"detail"`
	// Effects say what a person would notice of it, now or at the next 'compose up'.
	Effects []string `json:"effects,omitempty"`
	// Network is the one that a move is about.
	Network string `json:"network,omitempty"`
	// DaemonJSON holds the keys to set in that file, where protect does not write it.
	DaemonJSON json.RawMessage `json:"daemon_json,omitempty"`

	task task
	// scope lists what the step does to the workloads. A step without one follows from the flags alone.
	scope []string
	// reasons are why a restart is needed.
	reasons restartReasons
}

func step(t task, state State, format string, args ...any) Step {
	return Step{Name: t.name(), State: state, Detail: fmt.Sprintf(format, args...), task: t}
}

func (s Step) with(effects ...string) Step {
	s.Effects = slices.Concat(s.Effects, effects)
	return s
}

func (s Step) within(scope ...string) Step {
	s.scope = scope
	return s
}

// covers reports whether a person who has agreed to this step has agreed to another.
func (s Step) covers(other Step) bool {
	isUnseen := func(item string) bool { return !slices.Contains(s.scope, item) }
	return s.State == Todo && s.task == other.task && s.Network == other.Network && !slices.ContainsFunc(other.scope, isUnseen)
}

// leftUndone returns the step as pending, with the cause.
func (s Step) leftUndone(cause string) Step {
	s.State = Pending
	s.Detail = fmt.Sprintf("%s, so this is left undone: %s", cause, s.Detail)
	s.Effects = nil
	return s
}

// A Result is a plan, or what became of it.
type Result struct {
	Changed bool `json:"changed"`
	audit.Protection
	Steps []Step `json:"steps"`
	// Notes say what else there is to know.
	Notes []string `json:"notes,omitempty"`

	choices choices
}

// The choices of a plan are the results that a later survey could make otherwise, though the host has not changed.
// The driver, once it is installed, knows more than its stand-in did.
type choices struct {
	// ranges is an update of file.
	ranges dockerd.Update
	file   *dockerd.File
	moves  map[string]move.Result
}

// AsAsked reports whether the host is protected, or is set up to warn and so was not meant to be.
func (r Result) AsAsked() bool {
	return r.Protected || r.WarnOnly && !r.Has(Todo, Failed)
}

// Has reports whether a step is in one of the states.
func (r Result) Has(states ...State) bool {
	return slices.ContainsFunc(r.Steps, func(s Step) bool { return slices.Contains(states, s.State) })
}
