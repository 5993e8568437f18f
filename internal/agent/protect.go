package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/agent/rescue"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file is what PROTECT_HOST has the agent do. Both jobs must be prompt, so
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
	watcher := routes.Watcher{Job: job.New(time.Second/4, 20), Tracker: routes.NewTracker()}
	watcher.Idle = 5000
	go watcher.RunOnEvents(ctx, func(ctx context.Context) error {
		a.steering.Kick()
		return a.rescue(ctx, watcher.Tracker)
	}, func(err error) {
		a.log.Errorf("the default gateway may not be rescued: %v; see 'safe-ipam doctor'", err)
	})
}

// steer keeps the standing routes, for as long as one connection to the engine lasts. A guarded node of a Swarm needs
// them too. There dockerd makes a network of --scope swarm --driver bridge when a task first needs it, with no call for the guard to see.
func (a *agent) steer(ctx context.Context) {
	a.steering.Run(ctx, func(ctx context.Context) error {
		latest := a.report.Load()
		return a.guard.KeepSteering(ctx, a.protecting.Load() || latest.InSwarm && a.guard.Counts().Active, latest.Seen)
	}, func(err error) { a.log.Warnf("Docker's choice of subnets may not be steered: %v", err) })
}

func (a *agent) rescue(ctx context.Context, tracker *routes.Tracker) error {
	snap, err := tracker.Snapshot(host.Query{})
	if err != nil {
		return err
	}
	culprits, failure := rescue.Culprits(snap)
	if len(culprits) > 0 {
		job.Sleep(ctx, time.Second/4) // dockerd checks an address just after it has added it, and does not start if that of docker0 is gone.
	}
	var undone []string
	for _, b := range culprits {
		if !b.Dockers && !a.isNetworks(ctx, b.Name) || ctx.Err() != nil {
			continue
		} else if a.unenforced.warns.Load() {
			undone = append(undone, fmt.Sprintf("%s, by taking the address %s off %s", b.Gateway, b.Address, b.Name))
			continue
		}
		if err := b.Isolate(); err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		a.log.WithField("bridge", b.Name).Errorf("the address %s has cut off %s, and is taken off the host; that network reaches nothing outside until 'safe-ipam move --colliding' is run", b.Address, b.Gateway)
	}
	a.unenforced.would(a.log, metrics.Rescue, undone...)
	for _, b := range rescue.Harmless(snap) {
		if err := b.Restore(); err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		a.log.WithField("bridge", b.Name).Infof("the address %s is in nobody's way any more, and is given back", b.Address)
	}
	return failure
}

// isNetworks reports whether a bridge is a Docker network's. One with a name of its own and no container looks like any other.
func (a *agent) isNetworks(ctx context.Context, bridge string) bool {
	networks := a.report.Load().Seen
	if healer := a.healer.Load(); healer != nil {
		briefly, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if now, err := healer.Docker.ListNetworks(briefly); err == nil {
			networks = now
		}
	}
	return slices.ContainsFunc(networks, func(n docker.Network) bool { return n.Bridge() == bridge })
}
