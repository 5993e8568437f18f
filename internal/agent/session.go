package agent

import (
	"context"
	"sync"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/reconcile"
)

// session heals, audits, steers and moves for as long as one connection to dockerd lasts.
func (a *agent) session(ctx context.Context, engine *docker.Client) {
	healer := a.newHealer(engine)
	a.view.healer.Store(healer)
	defer a.view.healer.Store(nil)
	a.proxy.keepOpen() // dockerd's socket may be new.

	info, infoErr := engine.Info(ctx)
	if infoErr == nil {
		a.driver.builtInPools.Store(new(info.ConfiguredPools()))
	}
	if a.guard != nil {
		if infoErr == nil {
			a.guard.pools.Keep(info.Pools())
		}
		defer a.guard.pools.Forget()
		a.guard.routes.SetConnected(true)
		defer a.guard.routes.SetConnected(false)
	}

	examine := func(ctx context.Context) (audit.Report, error) {
		return a.auditor.examine(ctx, healer, audit.Dockerd{
			Guarded:      a.guard.isActive(),
			Steered:      a.guard != nil && a.protector.isOn(),
			Protecting:   a.protector.isOn(),
			BuiltInPools: info.Pools(), // A reload may hide them later.
		})
	}

	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { healer.Run(ctx) })
	wg.Go(func() { a.mover.run(ctx, engine, a.driver.Client, examine) })
	if a.keeper != nil {
		wg.Go(func() { a.keeper.keepDriver(ctx, engine) })
	}
	if a.guard != nil {
		wg.Go(func() { a.protector.steer(ctx, a.guard) })
	}
	a.auditor.Run(ctx, a.guard.observing(examine), a.audited)
}

func (a *agent) newHealer(engine *docker.Client) *reconcile.Healer {
	return &reconcile.Healer{
		Reconciler: &reconcile.Reconciler{
			Plugin:     a.driver.Client,
			Socket:     a.Socket,
			Docker:     engine,
			Unattended: true,
			Wrapped:    a.Deployment == api.Wrapped,
			OnProof:    a.noteProof,
		},
		Job:     a.healing,
		Log:     a.log,
		Changed: a.auditor.Kick,
		Stopped: a.guard.stopped,
	}
}

// noteProof takes a repair's word on whether dockerd uses this driver.
func (a *agent) noteProof(proven bool) {
	if proven && !a.driver.proven.Load() {
		a.driver.tell() // At once, or a set that comes first would count as the earlier change.
	}
	if a.driver.proven.Swap(proven) == proven {
		return
	}
	a.auditor.Kick()
	a.driver.files.Kick()
	if proven {
		a.log.Info("Docker uses this driver, and the agent looks after both")
	}
}

// audited passes a report to the parts that go by it, and tells the driver of the other drivers' networks.
func (a *agent) audited(report audit.Report) {
	foreign := foreignSubnets(report)
	a.view.note(report, foreign)
	a.mover.job.Kick()
	a.protector.audited()
	if !a.driver.proven.Load() {
		return
	}
	a.driver.tell()
	if a.Deployment.SeesHostFiles() {
		_, _ = dockerd.Tell(a.driver.Client, a.Engine)
	}
	if err := a.driver.tellForeign(foreign); err != nil {
		a.log.WithError(err).Debug("the driver was not told of Docker's networks") // Its return prompts an audit.
	}
}
