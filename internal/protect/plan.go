// Package protect takes a host from any state to protected, and back. It judges nothing itself: it
// surveys the host, makes a plan of what is missing, and has install, daemon-config, the guard and move carry that out.
// It surveys again after each step, so a run that was killed is finished like any other.
package protect

import (
	"fmt"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// Options say what is wanted.
type Options struct {
	Request
	Restart RestartMode
	// LeaveFile says whether daemon.json is its owner's to edit. Without it, that stays as the last run had it.
	LeaveFile *bool
	Daemon    dockerd.Search
	// Socket is the driver's.
	Socket string
	// LastSettings returns the settings of a driver that does not answer.
	LastSettings func() settings.Record
	// Progress is told what the work has come to or waits for, and StepEnded of each step's outcome. Neither may block.
	Progress  func(doing string)
	StepEnded func(Step)
}

// A Request is the part of the options that can wait for dockerd's start.
type Request struct {
	// Settings holds the settings that were given. The others stay as they are.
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

// plan returns the steps that the host calls for.
func (f facts) plan(mode RestartMode) Result {
	steps := []Step{f.planInstall(), f.planDaemonConfig()}
	if f.wanted.Guard {
		steps = append(steps, f.planGuard())
	}
	steps = slices.Concat(steps, []Step{f.planRestart(mode)}, f.planMoves())
	nameNetworks := f.report.Seen.BridgeNamer()
	for i, s := range steps {
		steps[i].Detail = nameNetworks(s.Detail)
	}
	for i, s := range steps {
		onlyRecords := s.task == writeRanges && f.beginsToLeaveFile()
		// Each other step would change how a request ends.
		if f.values.target.Warns() && s.State != OK && s.Name != Install && s.Name != Guard && !onlyRecords {
			steps[i] = s.leftUndone("MODE is warn")
			steps[i].State = OK
		}
	}
	chosen := choices{ranges: f.config.ranges, file: f.daemon.File, moves: map[string]move.Result{}}
	for _, m := range f.moves.planned {
		chosen.moves[m.Network] = m.Result
	}
	return Result{Protection: f.report.Protection, Steps: append(f.planUnfinishedRestart(), steps...), Notes: f.notes, choices: chosen}
}

// planUnfinishedRestart returns the step that ends a restart of an earlier run's, if there is one.
func (f facts) planUnfinishedRestart() []Step {
	const lead = "finish the restart that was begun"
	switch {
	case f.record.Restart == nil:
		return nil
	case !f.running() && f.record.Restart.Unit == "":
		return []Step{step(finishRestart, Pending, "%s: start Docker, and run this again", lead)}
	case !f.running():
		return []Step{step(finishRestart, Todo, "%s: start Docker, and the containers that ran before", lead)}
	case len(f.restart.unstarted) > 0:
		return []Step{step(finishRestart, Todo, "%s: start %s", lead, strings.Join(f.restart.unstarted.Names(), ", "))}
	}
	return []Step{step(finishRestart, Todo, lead)}
}

func (f facts) planInstall() Step {
	if !f.running() {
		return f.planDeferral()
	}
	var parts []string
	verbs := map[install.Action]string{install.Installed: "install", install.Replaced: "upgrade", install.Enabled: "enable"}
	describe := func(part string, o install.Outcome) {
		if verb := verbs[o.Action]; verb != "" {
			parts = append(parts, fmt.Sprintf("%s the %s (%s)", verb, part, o.Name))
		}
	}
	describe("driver", f.parts.installation.Driver)
	describe("agent", f.parts.installation.Agent)
	for _, name := range f.values.unset() {
		switch {
		case name != settings.ProtectHost:
			parts = append(parts, fmt.Sprintf("set %s to %s", name, text.Quote(f.values.target[name])))
		case f.values.target.Warns():
			parts = append(parts, "have the agent log what it would do")
		default:
			parts = append(parts, "have the agent steer Docker and watch the gateway")
		}
	}
	parts = append(parts, f.values.unloaded()...)
	switch {
	case f.parts.driver == api.HostProcess && !f.parts.agentHeard:
		return step(installParts, Failed, "the driver runs as a host process, and has no agent; "+
			"start one, as with 'sudo systemctl enable --now safe-ipam-agent', and run this again")
	case parts != nil:
		return step(installParts, Todo, "%s", strings.Join(parts, "; ")).with(f.effectsOfSteering()...)
	case !f.parts.agentHeard || f.parts.deferred || f.record.Deferred != nil:
		return step(installParts, Todo, "see that the driver and the agent work")
	}
	return step(installParts, OK, "the driver and the agent are installed, with these settings")
}

// effectsOfSteering says what it means that the agent begins to steer.
func (f facts) effectsOfSteering() []string {
	if !f.config.presumesLAN || f.values.target.Warns() || f.values.inForce.IsOn(settings.ProtectHost) {
		return nil
	}
	return []string{
		fmt.Sprintf("Docker no longer chooses a subnet in %s, where this host's site probably has other LANs", host.LowerLANRange()),
	}
}

// planDeferral leaves the install to the start of a dockerd that is not running.
func (f facts) planDeferral() Step {
	waiting := f.record.Deferred != nil && f.record.Deferred.equal(f.wanted)
	needsGuard := f.wanted.Guard && !f.guard.Configured && f.config.withheld == ""
	settled := f.record.Deferred == nil && f.record.Agent.InUse && len(f.values.unset())+len(f.values.unloaded()) == 0 && !needsGuard
	switch {
	case settled:
		return step(installParts, OK, "the driver and the agent were installed when Docker last ran")
	case f.parts.canDefer && (!waiting || !f.parts.deferred):
		return step(installParts, Todo, "add a unit that installs the driver and the agent when Docker starts").
			with(f.effectsOfSteering()...)
	case f.parts.canDefer:
		return step(installParts, Pending, "the driver and the agent are installed when Docker starts")
	case !waiting:
		return step(installParts, Todo, "keep the settings until Docker runs").with(f.effectsOfSteering()...)
	}
	return step(installParts, Pending, "the driver and the agent need a running Docker; start it, and run 'sudo safe-ipam protect' again")
}

func (f facts) planDaemonConfig() Step {
	switch {
	case f.beginsToLeaveFile():
		return f.withKeys(step(writeRanges, Todo, "leave %s to its owner from now on", f.daemon.Path))
	case f.takesFileBack() && f.config.withheld != "":
		return step(writeRanges, Todo, "write %s again from now on, when it can be", f.daemon.Path)
	case f.config.awaitsOwner() && f.config.rangesErr != nil:
		return step(writeRanges, Pending, "%s %s; %v", f.daemon.Path, f.config.withheld, f.config.rangesErr)
	case f.config.awaitsOwner():
		return f.withKeys(step(writeRanges, Pending, "%s %s, so the agent steers Docker in its present pools", f.daemon.Path,
			f.config.withheld))
	case f.config.rangesErr != nil:
		return step(writeRanges, Failed, "%v", f.config.rangesErr)
	case len(f.config.ranges.Changes) > 0:
		return step(writeRanges, Todo, "in %s, %s", f.daemon.Path, strings.Join(f.config.ranges.Changes, "; ")).
			with(f.config.ranges.Effects...).within(f.config.ranges.Changes...)
	case f.takesFileBack():
		return step(writeRanges, Todo, "write %s again from now on", f.daemon.Path)
	}
	return step(writeRanges, OK, "Docker's settings give it safe ranges")
}

// beginsToLeaveFile reports whether this run is the first with --no-daemon-config.
func (f facts) beginsToLeaveFile() bool {
	return f.config.leavesFile && !f.record.LeavesFile
}

// takesFileBack reports whether this run ends --no-daemon-config.
func (f facts) takesFileBack() bool {
	return !f.config.leavesFile && f.record.LeavesFile
}

// withKeys adds to a step the keys that daemon.json's owner should set, if there are any.
func (f facts) withKeys(s Step) Step {
	if f.config.rangesErr != nil || len(f.config.ranges.Changes) == 0 {
		return s
	}
	s.Detail += "; to give Docker safe ranges of its own, set these keys where that file comes from"
	s.DaemonJSON = f.daemon.File.KeysFor(f.config.ranges.Edited)
	return s.with(f.config.ranges.Effects...)
}

func (f facts) planGuard() Step {
	switch {
	case f.config.withheld != "" && !f.guard.Configured:
		return step(turnGuardOn, Pending,
			"the guard needs %s in %s, which %s; to set it, or to see its value if it cannot be set, run: sudo safe-ipam guard on",
			dockerd.Authorizers, f.daemon.Path, f.config.withheld)
	case !f.running() && f.guard.Configured:
		return step(turnGuardOn, OK, "the guard is on from Docker's start")
	case !f.running():
		return step(turnGuardOn, Pending, "the guard is turned on together with the install")
	case f.guard.Active && f.guard.Configured && (f.guard.Supervised || !f.guard.canSupervise):
		return step(turnGuardOn, OK, "the guard is on")
	case f.guardWaits():
		return step(turnGuardOn, Pending, "the guard is on from Docker's next start, since %v", f.guard.damage)
	case !f.guard.canSupervise && !f.wanted.Unsupervised && !f.guard.Configured:
		return step(turnGuardOn, Failed, "%v", install.ErrUnsupervised)
	}
	return step(turnGuardOn, Todo, "turn on the guard, which refuses harmful pins")
}

func (f facts) guardWaits() bool {
	return f.wanted.Guard && f.guard.Configured && !f.guard.Active && f.guard.damage != ""
}

// restartReasons returns what dockerd has yet to take of protect's changes.
func (f facts) restartReasons() (reasons restartReasons) {
	if len(f.config.pending.Pools) > 0 {
		reasons.live = append(reasons.live, "the new address pools")
	}
	cannotReload := f.wanted.Guard && !f.guard.Active && f.guard.damage != ""
	if cannotReload && (f.guard.Configured || f.planGuard().State == Todo) {
		reasons.live = append(reasons.live, "the guard")
	}
	if len(f.config.pending.Docker0) > 0 {
		reasons.cold = append(reasons.cold, "docker0's new subnet "+text.List(f.config.pending.Docker0))
	}
	if f.moves.swarmBridge == onlyIngress || f.record.Due == f.run {
		reasons.cold = append(reasons.cold, "the new subnet of docker_gwbridge")
	}
	return reasons
}

// planRestartFor returns the restart step of a command, protect or unprotect.
func (f facts) planRestartFor(reasons restartReasons, mode RestartMode, command string) Step {
	switch {
	case !f.running():
		return step(restartDocker, OK, "Docker is not running, and takes its settings when it starts")
	case reasons.all() == nil:
		return step(restartDocker, OK, "Docker runs with its settings")
	}
	return f.restart.plan(reasons, mode, command)
}

func (f facts) planRestart(mode RestartMode) Step {
	s := f.planRestartFor(f.restartReasons(), mode, "protect")
	if s.State != Pending || len(f.config.pending.Pools) == 0 {
		return s
	}
	if room := f.report.CountRoom(); room != nil {
		return s.with("until then the agent steers Docker, which has room for " + text.Count(*room, "more network"))
	}
	return s
}

func (f facts) planMoves() (steps []Step) {
	add := func(network string, state State, format string, args ...any) {
		s := step(moveNetwork, state, "network %s: %s", network, fmt.Sprintf(format, args...))
		s.Network = network
		steps = append(steps, s)
	}
	for _, m := range f.moves.planned {
		switch command := strings.Join(m.finding.Fix, "; "); {
		case m.carriesSession:
			add(m.Network, Pending, "%s, but this SSH session passes through it; from another, run: %s", m.finding.Message, command)
		case m.Outcome == move.Planned:
			add(m.Network, Todo, "%s, because %s", strings.TrimPrefix(m.String(), "would "), m.finding.Message)
			steps[len(steps)-1] = steps[len(steps)-1].with(m.Notes...).within(m.scope()...)
		case m.NeedsRenumber:
			add(m.Network, Pending, "%s, but it is not moved: %s; run: %s", m.finding.Message, m.Problem,
				move.Command("--renumber ", m.Network))
			steps[len(steps)-1].Effects = m.Notes
		case m.Outcome != move.Unchanged:
			add(m.Network, Pending, "%s, but it is not moved: %s; run: %s", m.finding.Message, m.Problem, command)
		}
	}
	if f.moves.swarmBridge == inUse {
		add(host.SwarmBridge, Pending, "it collides, and the Swarm's containers use it; "+
			"drain this node with 'docker node update --availability drain NODE', and run this again")
	}
	listed := map[string]bool{"bridge": true, host.SwarmBridge: true}
	for _, m := range f.moves.planned {
		listed[m.Network] = true
	}
	for _, finding := range f.report.Findings {
		switch command := strings.Join(finding.Fix, "; "); {
		case listed[finding.Network]:
			continue
		case finding.Code == codes.OverlayShadowed && finding.Severity != api.Note:
			add(finding.Network, Pending, "%s, and an overlay cannot be moved; run: %s", finding.Message, command)
		case finding.Code == codes.SubnetPublic:
			add(finding.Network, Pending, "%s; run: %s", finding.Message, command)
		case finding.Code == codes.HintShadowed || finding.Unproven:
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
		return []Step{step(moveNetwork, OK, "networks are looked at once Docker runs")}
	}
	return []Step{step(moveNetwork, OK, "no network has to be moved")}
}
