package agent

import (
	"context"

	"safe-ipam/routes"
)

// This file and rescuer.go are what PROTECT_HOST has the agent do. Both jobs must be prompt, so
// neither waits for an audit, and neither calls the engine in the usual case.

// protect turns that on or off. Its calls must not overlap.
func (a *agent) protect(ctx context.Context, on bool) {
	if a.protecting.Store(on); a.stopRescue != nil {
		a.stopRescue()
	}
	a.steering.Kick()
	a.watcher.Kick()
	if !on {
		return
	}
	if a.unenforced.warns.Load() {
		a.log.Info("MODE is warn: the agent only logs and counts what it would do to protect this host")
	} else {
		a.log.Info("protecting this host: the agent steers Docker's choice of subnets, and watches the default gateway")
	}
	ctx, a.stopRescue = context.WithCancel(ctx)
	go (&rescuer{agent: a, watcher: routes.Watcher{Job: a.rescuing, Tracker: routes.NewTracker()}}).run(ctx)
}

// steer keeps the standing routes, for as long as one connection to the engine lasts. A guarded node of a Swarm needs
// them too. There dockerd makes a network of --scope swarm --driver bridge when a task first needs it, with no call for the guard to see.
func (a *agent) steer(ctx context.Context) {
	a.steering.Run(ctx, func(ctx context.Context) error {
		latest := a.report.Load()
		return a.guard.KeepSteering(ctx, a.protecting.Load() || latest.InSwarm && a.guard.Counts().Active, latest.Seen)
	}, func(err error) { a.log.Warnf("Docker's choice of subnets may not be steered: %v", err) })
}
