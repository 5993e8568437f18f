package protect

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
)

// facts are all that a plan rests on. A survey fills them, and a plan only reads them.
type facts struct {
	daemon dockerd.Daemon
	run    string // of dockerd, if it is running
	info   docker.Info
	record record
	wanted Request
	report audit.Report
	notes  []string

	// Each step of a plan has facts of its own.
	values  settingFacts
	parts   partFacts
	config  configFacts
	guard   guardFacts
	restart restartFacts
	moves   moveFacts
	left    leftoverFacts
}

func (f facts) running() bool { return f.run != "" }

// settingFacts say what the driver's settings are, and what they are to become.
type settingFacts struct {
	// loaded is the driver's record, or the last that is known, and inForce holds its values.
	loaded  settings.Record
	inForce settings.Raw
	// applied is what is wanted, laid over the settings file. With it, the values go from inForce to target.
	applied, target settings.Raw
	// files holds the range files as they are now.
	files settings.Files
}

// unset returns the wanted settings that are not in force.
func (v settingFacts) unset() []settings.Name {
	return slices.DeleteFunc(settings.AllNames(), func(name settings.Name) bool {
		_, given := v.applied[name]
		return !given && v.target[name] == v.inForce[name] || name.Same(v.target[name], v.inForce[name])
	})
}

// unloaded says what the driver has yet to be given of the range files.
func (v settingFacts) unloaded() (work []string) {
	changed, dropped := v.files.Unlike(v.loaded.Files)
	for _, file := range changed {
		work = append(work, fmt.Sprintf("load %s from %s", text.Count(len(file.Ranges), "range"), file.Path))
	}
	for _, path := range dropped {
		work = append(work, "let go of the ranges of "+path)
	}
	return work
}

// judged returns the settings that an audit is to go by: the target, or before any survey the values in force.
func (v settingFacts) judged() settings.Settings {
	if v.target == nil {
		return settings.Parse(v.inForce).With(v.loaded.Files)
	}
	return settings.Parse(v.target).With(v.files)
}

// partFacts say how the driver and the agent are installed.
type partFacts struct {
	// driver is empty if the driver does not answer.
	driver     api.Deployment
	agentHeard bool
	// installation is what install would do to the two.
	installation install.Result
	// canDefer says that a unit could install them at dockerd's start, and deferred that one will.
	canDefer, deferred bool
}

// configFacts say what daemon.json lacks.
type configFacts struct {
	// leavesFile says that daemon.json is its owner's to edit.
	// Withheld says why protect does not write it, for that reason or another.
	leavesFile bool
	withheld   string

	ranges    dockerd.Update
	rangesErr error
	// referenced holds the addresses that references name, and that networks may not get again from the new pools.
	referenced []netip.Addr
	// presumesLAN says that the host has a presumed LAN.
	presumesLAN bool
	// next is what dockerd takes at its next start once its file has the ranges, and pending the part that is not in force.
	next, pending state.DockerdRanges
}

// awaitsOwner reports whether daemon.json lacks something that only its owner can give it.
// A restart has to wait for the owner.
func (c configFacts) awaitsOwner() bool {
	return c.withheld != "" && (c.rangesErr != nil || len(c.ranges.Changes) > 0)
}

// guardFacts say how the guard stands, and what turning it on or off would take.
type guardFacts struct {
	install.Guard
	canSupervise bool
	// damage is what a reload of dockerd would cost, if anything.
	damage dockerd.Damage
}

// moveFacts say which networks collide.
type moveFacts struct {
	planned     []plannedMove
	swarmBridge swarmBridge
}

// leftoverFacts say what bears only on unprotect.
type leftoverFacts struct {
	networks     docker.Networks
	steeringLeft bool
}
