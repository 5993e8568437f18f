package protect

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
)

// planUndoing returns the steps that take back what the record holds.
func (f facts) planUndoing(mode RestartMode) []Step {
	steps := f.planUnfinishedRestart()
	if f.record.Guard {
		steps = append(steps, step(turnGuardOff, Todo, "turn the guard off"))
	}
	undoing := f.planUndoRanges(mode)
	steps = append(steps, undoing)
	if mode == Always && undoing.State != Pending {
		steps = append(steps, f.planRestartFor(f.reasonsToUndo(), Always, "unprotect"))
	}
	return append(steps, f.planUninstall()...)
}

func (f facts) planUndoRanges(mode RestartMode) Step {
	undone := without(f.daemon.Config, f.record.Edits)
	var keys []string
	for _, e := range f.daemon.File.EditsTo(undone.File) {
		keys = append(keys, e.Key)
	}
	docker0 := undone.NextRanges().Docker0
	for _, n := range f.left.networks.Where(func(n docker.Network) bool { return n.IsBridge() && n.Name != "bridge" }) {
		if i := slices.IndexFunc(docker0, cidr.SetOf(n.Prefixes()...).Overlaps); i >= 0 && keys != nil {
			return step(undoRanges, Pending,
				"dockerd would not start with docker0 on %s again, since network %s is there now; run 'safe-ipam move %s', and this again",
				docker0[i], n.Name, text.ShellWord(n.Name))
		}
	}
	switch unwritable := f.daemon.File.Unwritable(); {
	case keys != nil && unwritable != "":
		return step(undoRanges, Pending, "%s %s; put back %s where that file comes from, and run this again", f.daemon.Path, unwritable,
			strings.Join(keys, " and "))
	case keys != nil && mode == Always:
		return step(undoRanges, Todo, "in %s, put back %s", f.daemon.Path, strings.Join(keys, " and "))
	case keys != nil:
		return step(undoRanges, Todo, "in %s, put back %s; a running Docker keeps its ranges until its next restart", f.daemon.Path,
			strings.Join(keys, " and "))
	case f.record.exists() && f.record.NoFile && !f.daemon.File.IsAbsent() && unwritable == "" && !f.record.LeavesFile:
		return step(undoRanges, Todo, "remove %s, if it sets nothing", f.daemon.Path)
	}
	return step(undoRanges, OK, "%s has nothing of protect's", f.daemon.Path)
}

// reasonsToUndo returns what the running dockerd has of protect's, by comparing that with its settings
// without protect's edits.
func (f facts) reasonsToUndo() (reasons restartReasons) {
	undone := without(f.daemon.Config, f.record.Edits)
	pools, _ := undone.Pools()
	if len(pools) == 0 {
		pools = docker.DefaultPools()
	}
	// Pools that a reload has hidden may be any.
	if !sameSet(cidr.Bases(pools), cidr.Bases(f.info.Pools())) {
		reasons.live = append(reasons.live, "its former address pools")
	}
	if f.guard.Active && (!f.guard.Configured || f.record.Guard && f.guard.damage != "") {
		reasons.live = append(reasons.live, "the end of the guard")
	}
	inForce := state.DockerdRanges{Docker0: f.left.networks.Named("bridge").Prefixes()}
	if docker0 := undone.NextRanges().Less(inForce).Docker0; docker0 != nil {
		reasons.cold = append(reasons.cold, "docker0's former subnet "+text.List(docker0))
	}
	return reasons
}

func sameSet(a, b []netip.Prefix) bool {
	return slices.Equal(cidr.SetOf(a...).Prefixes(), cidr.SetOf(b...).Prefixes())
}

// formerSettings returns the values to go back to, of the settings that nobody else has changed since.
func (f facts) formerSettings() settings.Raw {
	former := settings.Raw{}
	for name, c := range f.record.Settings {
		if name.Same(f.values.inForce[name], c.After) {
			former[name] = c.Before
		}
	}
	if f.values.inForce.IsOn(settings.ProtectHost) {
		former[settings.ProtectHost] = ""
	}
	return former
}

func (f facts) planUninstall() (steps []Step) {
	if f.parts.deferred {
		steps = append(steps, step(removeUnit, Todo, "remove the unit that would install the driver and the agent"))
	}
	former := f.formerSettings()
	users := install.Users(f.left.networks)
	removesDriver := f.record.Driver.Added && f.record.Agent.Added && len(users) == 0
	switch {
	case !f.running() && f.record.Agent.InUse:
		return append(steps,
			step(putBackSettings, Pending, "the driver and the agent can be changed only while Docker runs; start it, and run this again"))
	case removesDriver || len(former) == 0:
	case f.parts.driver == "":
		return append(steps, step(putBackSettings, Pending,
			"the driver does not answer, and so keeps its settings; run 'sudo safe-ipam install', and this again"))
	default:
		steps = append(steps, step(putBackSettings, Todo, "put back the settings %v", slices.Sorted(maps.Keys(former))))
	}
	// An agent that is the guard has routes of its own, for a create or on a Swarm's node.
	mayBeGuards := !f.record.exists() && len(former) == 0 && f.parts.agentHeard && f.daemon.Guard() != ""
	switch {
	case removesDriver:
		steps = append(steps, step(removeBoth, Todo, "remove the driver and the agent"))
	case f.record.Agent.Added && f.record.Driver.Added:
		steps = append(steps, step(removeAgent, Todo,
			"remove the agent; the driver stays, since %s uses it, and 'safe-ipam uninstall' removes it later", strings.Join(users, ", ")))
	case f.record.Agent.Added:
		steps = append(steps, step(removeAgent, Todo, "remove the agent"))
	case f.left.steeringLeft && !mayBeGuards:
		steps = append(steps, step(removeRoutes, Todo, "remove the steering routes"))
	}
	if steps == nil {
		return []Step{step(removeUnit, OK, "nothing that is installed is protect's")}
	}
	return steps
}
