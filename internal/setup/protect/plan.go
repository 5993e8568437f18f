// Package protect takes a host from any state to protected, and back. It judges nothing itself: it
// surveys the host, makes a plan of what is missing, and has install, daemon-config, the guard and move carry that out.
// It surveys again after each step, so a run that was killed is finished like any other.
package protect

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

// Options say what is wanted.
type Options struct {
	Request
	Restart RestartMode
	Daemon  dockerd.Search
	// Socket is the driver's.
	Socket string
	// LastSettings returns those of a driver that does not answer.
	LastSettings func() (settings.Raw, settings.Files)
	// Waiting is called if another run has to end first, and Progress with each step that has been tried.
	Waiting  func()
	Progress func(Step)
}

// A Request is the part of the options that can wait for dockerd's start.
type Request struct {
	// Settings holds those that were given. The others stay as they are.
	Settings settings.Raw `json:"settings,omitempty"`
	Guard    bool         `json:"guard,omitempty"`
	// Unsupervised allows a guard that could not fail open.
	Unsupervised bool `json:"unsupervised,omitempty"`
}

// A RestartMode says when dockerd may be restarted.
type RestartMode int

// The modes.
const (
	IfHarmless RestartMode = iota
	Always
	Never
)

// A Name says what a step is about.
type Name string

// The names, in the order of the work.
const (
	Install      Name = "install"
	DaemonConfig Name = "daemon-config"
	Guard        Name = "guard"
	Restart      Name = "restart"
	Move         Name = "move"
)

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

	method restartMethod
}

func step(name Name, state State, format string, args ...any) Step {
	return Step{Name: name, State: state, Detail: fmt.Sprintf(format, args...)}
}

func (s Step) with(effects ...string) Step {
	s.Effects = append(s.Effects, effects...)
	return s
}

// A Result is a plan, or what became of it.
type Result struct {
	Changed bool `json:"changed"`
	audit.Protection
	Steps []Step `json:"steps"`
	// Notes say what else there is to know.
	Notes []string `json:"notes,omitempty"`
}

// AsAsked reports whether the host is protected, or is set up to warn and so was not meant to be.
func (r Result) AsAsked() bool {
	return r.Protected || r.WarnOnly && !r.Has(Todo, Failed)
}

// Has reports whether a step is in one of the states.
func (r Result) Has(states ...State) bool {
	return slices.ContainsFunc(r.Steps, func(s Step) bool { return slices.Contains(states, s.State) })
}

// plan returns the steps that the host calls for.
func (f facts) plan(mode RestartMode) Result {
	steps := []Step{f.planInstall(), f.planDaemonConfig()}
	if f.wanted.Guard {
		steps = append(steps, f.planGuard())
	}
	steps = slices.Concat(steps, []Step{f.planRestart(mode)}, f.planMoves())
	for i, s := range steps {
		// Each of these would change how a request ends.
		if f.target.Warns() && s.State != OK && s.Name != Install && s.Name != Guard {
			steps[i].State, steps[i].Detail, steps[i].Effects = OK, "MODE is warn, so this is left undone: "+s.Detail, nil
		}
		if s.Name == Restart && steps[i].State != Todo && f.record.Restart != nil && (f.running() || f.record.Restart.Unit != "") {
			steps[i] = step(Restart, Todo, "finish the restart that was begun")
		}
	}
	return Result{Protection: f.report.Protection, Steps: steps, Notes: f.notes}
}

func (f facts) planInstall() Step {
	if !f.running() {
		return f.planDeferral()
	}
	var parts []string
	for i, o := range []setup.Outcome{f.install.Driver, f.install.Agent} {
		if verb := map[setup.Action]string{setup.Installed: "install", setup.Replaced: "upgrade", setup.Enabled: "enable"}[o.Action]; verb != "" {
			parts = append(parts, fmt.Sprintf("%s the %s (%s)", verb, []string{"driver", "agent"}[i], o.Name))
		}
	}
	for _, name := range f.unset() {
		switch {
		case name != settings.ProtectHost:
			parts = append(parts, fmt.Sprintf("set %s to %s", name, text.Quote(f.target[name])))
		case f.target.Warns():
			parts = append(parts, "have the agent log what it would do")
		default:
			parts = append(parts, "have the agent steer Docker and watch the gateway")
		}
	}
	parts = append(parts, f.unloaded()...)
	switch {
	case f.hostDriver && !f.agentHeard:
		return step(Install, Failed, "the driver runs as a host process, and has no agent; start one, as with 'sudo systemctl enable --now safe-ipam-agent', and run this again")
	case parts != nil:
		return step(Install, Todo, "%s", strings.Join(parts, "; ")).with(f.effectsOfSteering()...)
	case !f.agentHeard || f.deferred || f.record.Deferred != nil:
		return step(Install, Todo, "see that the driver and the agent work")
	}
	return step(Install, OK, "the driver and the agent are installed, with these settings")
}

// effectsOfSteering says what it means that the agent begins to steer.
func (f facts) effectsOfSteering() []string {
	if !f.presumesLAN || f.target.Warns() || f.inForce.IsOn(settings.ProtectHost) {
		return nil
	}
	return []string{fmt.Sprintf("Docker no longer chooses a subnet in %s, where this host's site probably has other LANs", host.LowerLANRange())}
}

// planDeferral leaves the install to the start of a dockerd that is not running.
func (f facts) planDeferral() Step {
	waiting := f.record.Deferred != nil && f.record.Deferred.equal(f.wanted)
	switch settled := f.record.Deferred == nil && f.record.Agent.InUse && len(f.unset())+len(f.unloaded()) == 0 && (!f.wanted.Guard || f.guard.Configured); {
	case settled:
		return step(Install, OK, "the driver and the agent were installed when Docker last ran")
	case f.canDefer && (!waiting || !f.deferred):
		return step(Install, Todo, "add a unit that installs the driver and the agent when Docker starts").with(f.effectsOfSteering()...)
	case f.canDefer:
		return step(Install, Pending, "the driver and the agent are installed when Docker starts")
	case !waiting:
		return step(Install, Todo, "keep the settings until Docker runs").with(f.effectsOfSteering()...)
	}
	return step(Install, Pending, "the driver and the agent need a running Docker; start it, and run 'sudo safe-ipam protect' again")
}

func (f facts) planDaemonConfig() Step {
	switch {
	case f.rangesErr != nil:
		return step(DaemonConfig, Failed, "%v", f.rangesErr)
	case len(f.ranges.Changes) > 0:
		return step(DaemonConfig, Todo, "in %s, %s", f.daemon.Path, strings.Join(f.ranges.Changes, "; ")).with(f.ranges.Effects...)
	}
	return step(DaemonConfig, OK, "Docker's settings give it safe ranges")
}

func (f facts) planGuard() Step {
	switch {
	case !f.running() && f.guard.Configured:
		return step(Guard, OK, "the guard is on from Docker's start")
	case !f.running():
		return step(Guard, Pending, "the guard is turned on together with the install")
	case f.guard.Active && f.guard.Configured && (f.guard.Supervised || !f.canSupervise):
		return step(Guard, OK, "the guard is on")
	case f.guardWaits():
		return step(Guard, Pending, "the guard is on from Docker's next start, since %v", f.damage)
	case !f.canSupervise && !f.wanted.Unsupervised && !f.guard.Configured:
		return step(Guard, Failed, "%v", setup.ErrUnsupervised)
	}
	return step(Guard, Todo, "turn on the guard, which refuses harmful pins")
}

func (f facts) guardWaits() bool {
	return f.wanted.Guard && f.guard.Configured && !f.guard.Active && f.damage != ""
}

// A restartMethod is how dockerd is restarted.
type restartMethod int

const (
	onlyTidy    restartMethod = iota // what a restart that was killed has left
	plainly                          // No container is running, or they may stop.
	liveRestore                      // They run on, and so docker0 keeps its address.
)

func (f facts) planRestart(mode RestartMode) Step {
	// The first two apply under live-restore too.
	var live, cold []string
	if len(f.pending.Pools) > 0 {
		live = append(live, "the new address pools")
	}
	if f.wanted.Guard && !f.guard.Active && f.damage != "" && f.planGuard().State != Failed {
		live = append(live, "the guard")
	}
	if len(f.pending.Docker0) > 0 {
		cold = append(cold, "docker0's new subnet "+text.List(f.pending.Docker0))
	}
	if f.swarmBridge == onlyIngress || f.record.Due == f.run {
		cold = append(cold, "the new subnet of docker_gwbridge")
	}
	what, containers := strings.Join(slices.Concat(live, cold), " and "), text.Count(f.containers, "running container")
	by := func(method restartMethod, format string, args ...any) Step {
		s := step(Restart, Todo, "restart Docker for %s; %s", what, fmt.Sprintf(format, args...))
		s.method = method
		return s
	}
	waits := func(why, advice string) Step {
		return step(Restart, Pending, "Docker must be restarted for %s, and %s; %s", what, why, advice)
	}
	const force = "when it suits you, run 'sudo safe-ipam protect --restart'"
	switch hindrance := f.liveRestoreHindrance(); {
	case !f.running():
		return step(Restart, OK, "Docker is not running, and takes its settings when it starts")
	case what == "":
		return step(Restart, OK, "Docker runs with its settings")
	case mode == Never:
		return waits("--no-restart was given", force)
	case f.unit == "" && (f.daemon.PID == 1 || f.daemon.Flags.Wrapped()):
		return waits("its container would end with it", "restart that container")
	case f.unit == "" && mode != Always:
		return waits("systemd does not run it", "restart it in your usual way, or run 'sudo safe-ipam protect --restart', which starts it again with the same command")
	case f.containers == 0 && (len(f.dependents) == 0 || mode == Always):
		return by(plainly, "no container is running")
	case hindrance == "" && (cold == nil || mode != Always && live != nil):
		what = strings.Join(live, " and ")
		return by(liveRestore, "live-restore carries the %s through it", containers)
	case mode == Always:
		return by(plainly, "that stops the %s for a moment", containers)
	case f.containers == 0:
		return waits(hindrance, force)
	default:
		return waits(fmt.Sprintf("that would stop %s, since %s", containers, cmp.Or(hindrance, "docker0 keeps its subnet while any runs")), force)
	}
}

// liveRestoreHindrance says why that cannot carry the containers through a restart, if it cannot.
func (f facts) liveRestoreHindrance() string {
	switch configured := f.daemon.IsOn(dockerd.LiveRestore); {
	case len(f.dependents) > 0:
		return "systemd would restart " + strings.Join(f.dependents, ", ") + " with it"
	case f.inSwarm:
		return "a Swarm's node cannot have live-restore"
	case !configured && f.daemon.Has(dockerd.LiveRestore) && !f.record.LiveRestore:
		return "its settings turn live-restore off"
	case !configured && len(f.mounting) > 0: // dockerd's first start without it again can fail to mount for them.
		return "live-restore is off, and turning it on for one restart could break the plugin " + strings.Join(f.mounting, ", ")
	case !f.liveRestore && f.damage != "":
		return fmt.Sprintf("live-restore is off, and %v", f.damage)
	}
	return ""
}

func (f facts) planMoves() (steps []Step) {
	add := func(network string, state State, format string, args ...any) {
		s := step(Move, state, "network %s: %s", network, fmt.Sprintf(format, args...))
		s.Network = network
		steps = append(steps, s)
	}
	for _, m := range f.moves {
		switch command := strings.Join(m.finding.Fix, "; "); {
		case m.carriesSession:
			add(m.Network, Pending, "%s, but this SSH session passes through it; from another, run: %s", m.finding.Message, command)
		case m.Outcome == move.Planned:
			add(m.Network, Todo, "%s, because %s", strings.TrimPrefix(m.String(), "would "), m.finding.Message)
		case m.NeedsRenumber:
			add(m.Network, Pending, "%s, but it is not moved: %s; run: %s", m.finding.Message, m.Problem, move.Command("--renumber ", m.Network))
			steps[len(steps)-1].Effects = m.Notes
		case m.Outcome != move.Unchanged:
			add(m.Network, Pending, "%s, but it is not moved: %s; run: %s", m.finding.Message, m.Problem, command)
		}
	}
	if f.swarmBridge == inUse {
		add(host.SwarmBridge, Pending, "it collides, and the Swarm's containers use it; drain this node with 'docker node update --availability drain NODE', and run this again")
	}
	listed := map[string]bool{"bridge": true, host.SwarmBridge: true}
	for _, m := range f.moves {
		listed[m.Network] = true
	}
	for _, finding := range f.report.Findings {
		switch command := strings.Join(finding.Fix, "; "); {
		case listed[finding.Network]:
			continue
		case finding.Code == api.OverlayShadowed && finding.Severity != api.Note:
			add(finding.Network, Pending, "%s, and an overlay cannot be moved; run: %s", finding.Message, command)
		case finding.Code == api.SubnetPublic:
			add(finding.Network, Pending, "%s; run: %s", finding.Message, command)
		case finding.Code == api.HintShadowed || finding.Unproven:
			add(finding.Network, OK, "%s, which proves no collision; to move it all the same, run: %s", finding.Message, command)
		default:
			continue
		}
		listed[finding.Network] = true
	}
	switch {
	case steps != nil:
		return steps
	case !f.running():
		return []Step{step(Move, OK, "networks are looked at once Docker runs")}
	}
	return []Step{step(Move, OK, "no network has to be moved")}
}
