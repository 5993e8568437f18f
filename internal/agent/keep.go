package agent

import (
	"context"
	"runtime/debug"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd/watchdog"
	"safe-ipam/plugin"
)

// keepDriver puts a managed driver back whenever it is gone, for as long as one connection to the engine lasts.
func (a *agent) keepDriver(ctx context.Context, engine *docker.Client) {
	select {
	case a.sessions <- ctx.Done():
	case <-ctx.Done():
	}
	started := true
	a.keeping.Run(ctx, func(ctx context.Context) error {
		values, instance := a.settings.ofManagedDriver()
		keeper := install.Keeper{Engine: a.Engine, Settings: values, Started: started, Gone: func() { a.endOrphan(ctx, instance) }}
		action, err := keeper.Keep(ctx, engine)
		if started = started && err != nil; action != install.Unchanged {
			a.log.Warnf("the driver was gone or disabled, and is %s with the same settings; to be rid of it, run 'sudo safe-ipam uninstall'", action)
			debug.FreeOSMemory() // It has held the whole program.
		}
		return err
	}, func(err error) { a.log.Errorf("the driver is not put back: %v; run 'sudo safe-ipam install'", err) })
}

// endOrphan ends a run of the driver that Docker has left behind, as it does under live-restore or in a crash.
func (a *agent) endOrphan(ctx context.Context, instance string) {
	if now, err := plugin.Call(ctx, a.driver.Within(5*time.Second), api.ActivityMethod, api.ActivityRequest{}); err != nil || now.Instance != instance {
		return
	}
	if err := watchdog.Kill(a.Socket); err != nil {
		a.log.Errorf("a driver that Docker has left behind still has the name safe-ipam: %v; reboot to end it", err)
		return
	}
	a.log.Info("a driver that Docker has left behind is ended")
}

// prepareStart ends a managed driver that the next dockerd would find running, and would not keep. That dockerd
// would unmount the driver's state while it mounts it for the next run, and it panics when the unmount comes second.
func (a *agent) prepareStart(ctx context.Context) {
	values, instance := a.settings.ofManagedDriver()
	if values == nil {
		return
	}
	switch afresh, err := install.StartsAfresh(ctx); {
	case err != nil:
		a.log.Warnf("a driver that Docker may have left behind is not looked for: %v", err)
	case afresh:
		a.endOrphan(ctx, instance)
	}
}

// holdForStarts keeps dockerd's start from waiting for a managed driver that is disabled or gone, and so
// works between one session and the next. The containers that it refuses are started once the driver is back.
func (a *agent) holdForStarts(ctx context.Context) {
	for ctx.Err() == nil {
		between, stop := context.WithCancel(ctx)
		var wg sync.WaitGroup
		if values, _ := a.settings.ofManagedDriver(); values != nil {
			wg.Go(func() { _ = plugin.HoldForStart(between, a.Socket) }) // Without it, that start is only slow.
		}
		ended := ctx.Done()
		select {
		case ended = <-a.sessions:
		case <-ended:
		}
		stop()
		wg.Wait()
		<-ended
	}
}

// watchDriver ends a driver that hangs, and so has it started again. dockerd's own start would wait for it for ever.
func (a *agent) watchDriver(ctx context.Context) {
	watchdog.Watch(ctx, a.Socket, 4*time.Second, 5*time.Second, func(health watchdog.Health) {
		if health == watchdog.Killed {
			a.log.Error("the driver has hung, and is killed so that it is started again")
		}
	})
}

// restoreSettings gives a driver with a new state the values from the set command that its last one had.
func (a *agent) restoreSettings(ctx context.Context, edits []settings.Edit) {
	if _, err := plugin.Call(ctx, a.driver, api.SetMethod, edits); err != nil {
		a.log.WithError(err).Debug("the driver has not taken its settings back yet")
		return
	}
	a.log.Warn("the driver has started with a new state, and is given its values from 'safe-ipam set' again")
}
