package agent

import (
	"fmt"
	"maps"
	"sync"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
)

// An enforcer is the one place where MODE=warn bears on the agent. Each part asks it just
// before it changes the host. What it does not permit, it logs and counts.
type enforcer struct {
	log logrus.FieldLogger

	mu    sync.Mutex // guards all below
	warns bool
	total map[metrics.Action]uint64
	open  map[metrics.Action]map[string]bool // the targets that each action was last denied
}

func newEnforcer(log logrus.FieldLogger) *enforcer {
	return &enforcer{log: log, total: map[metrics.Action]uint64{}, open: map[metrics.Action]map[string]bool{}}
}

// obey follows MODE, and reports whether it has changed.
func (e *enforcer) obey(values settings.Raw) (changed bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	changed = e.warns != values.Warns()
	e.warns = values.Warns()
	return changed
}

// onlyWarns reports whether MODE is warn.
func (e *enforcer) onlyWarns() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.warns
}

// permits reports whether an action may be carried out. The targets are all that call for it now, and may be none.
func (e *enforcer) permits(action metrics.Action, targets ...string) bool {
	if !e.onlyWarns() {
		e.deny(action, nil)
		return true
	}
	e.deny(action, targets)
	return false
}

// limitSteering takes the ranges out of a ruling that is not to be enforced. It goes by the ruling,
// and not by the agent's copy of MODE, so that a create just after a set command gets the new mode.
func (e *enforcer) limitSteering(ruling api.Ruling) api.Ruling {
	const named = 4
	if !ruling.Unenforced {
		return ruling
	}
	var targets []string
	if avoid := ruling.Avoid; len(avoid) > 0 {
		first := text.List(avoid[:min(len(avoid), named)])
		targets = append(targets, fmt.Sprintf("Docker around %s of its pools, starting with %s", text.Count(len(avoid), "range"), first))
	}
	e.deny(metrics.Steer, targets)
	ruling.Avoid = nil
	ruling.Reserve = nil
	return ruling
}

// deny logs and counts each target once, for as long as it calls for the action.
func (e *enforcer) deny(action metrics.Action, targets []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := map[string]bool{}
	for _, target := range targets {
		now[target] = true
		if !e.open[action][target] {
			e.total[action]++
			e.log.Warnf("would %s %s, but MODE is warn", action, target)
		}
	}
	e.open[action] = now
}

func (e *enforcer) counts() map[metrics.Action]uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.total)
}
