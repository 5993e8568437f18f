package agent

import (
	"context"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/replica"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/systemd/watchdog"
	"safe-ipam/plugin"
)

// keepSettle follows a change of the plugins. Whoever has removed the driver may be about to install another.
const keepSettle = 3 * time.Second

// A Reinstall puts a managed driver back if it is gone.
// It returns what it has done to the driver, such as "enabled", or nothing.
type Reinstall func(context.Context, *docker.Client, KeptDriver) (done string, _ error)

// A KeptDriver is what the agent knows of the driver that it keeps.
type KeptDriver struct {
	// Settings are the values that the driver last had, or nil unless it was a managed plugin.
	Settings settings.Raw
	// Started says that dockerd or the agent has just started.
	Started bool
	// Gone is to be called before a driver is installed in place of one that has left no trace.
	Gone func()
}

// A keeper is the service's part that keeps a managed driver running, and dockerd from waiting for one that is not.
type keeper struct {
	log       logrus.FieldLogger
	socket    string // the driver's
	driver    *client.Client
	replica   *replica.Replica
	reinstall Reinstall

	job *job.Job
	// sessions gets, from each session that begins, the channel that is closed at its end.
	sessions chan (<-chan struct{})
}

func newKeeper(cfg Config, log logrus.FieldLogger, driver *client.Client, copied *replica.Replica) *keeper {
	return &keeper{
		log:       log,
		socket:    cfg.Socket,
		driver:    driver,
		replica:   copied,
		reinstall: cfg.Reinstall,
		job:       job.New(job.Pace{Settle: keepSettle, Rest: job.UsualRest}),
		sessions:  make(chan (<-chan struct{})),
	}
}

// keepDriver puts a managed driver back whenever it is gone, for as long as one connection to dockerd lasts.
func (k *keeper) keepDriver(ctx context.Context, engine *docker.Client) {
	select {
	case k.sessions <- ctx.Done():
	case <-ctx.Done():
	}
	started := true
	k.job.Run(ctx, func(ctx context.Context) error {
		values, instance := k.replica.ManagedDriver()
		done, err := k.reinstall(ctx, engine, KeptDriver{Settings: values, Started: started, Gone: func() { k.endOrphan(ctx, instance) }})
		if err == nil {
			started = false
		}
		if done != "" {
			k.log.Warnf(
				"the driver was gone or disabled, and is %s with the same settings; to be rid of it, run 'sudo safe-ipam uninstall'", done)
			debug.FreeOSMemory() // The install has held the whole program.
		}
		return err
	}, func(err error) { k.log.Errorf("the driver is not put back: %v; run 'sudo safe-ipam install'", err) })
}

// endOrphan ends a run of the driver that dockerd has left behind, as it does under live-restore or in a crash.
func (k *keeper) endOrphan(ctx context.Context, instance string) {
	if now, err := k.driver.Within(driverPatience).Activity(ctx); err != nil || now.Instance != instance {
		return
	}
	if err := watchdog.Kill(k.socket); err != nil {
		k.log.Errorf("a driver that Docker has left behind still has the name safe-ipam: %v; reboot to end it", err)
		return
	}
	k.log.Info("a driver that Docker has left behind is ended")
}

// prepareStart ends a managed driver that the next dockerd would find running, and would not keep. That dockerd
// would unmount the driver's state while it mounts it for the next run, and it panics when the unmount comes second.
func (k *keeper) prepareStart(ctx context.Context) {
	values, instance := k.replica.ManagedDriver()
	if values == nil {
		return
	}
	afresh, err := startsAfresh(ctx)
	if err != nil {
		k.log.Warnf("a driver that Docker may have left behind is not looked for: %v", err)
	}
	if afresh {
		k.endOrphan(ctx, instance)
	}
}

// startsAfresh reports whether docker.service is stopped, and will start without live-restore.
func startsAfresh(ctx context.Context) (bool, error) {
	services, err := systemd.ReadServices(ctx)
	if err != nil || !systemd.Booted() || services.DockerRuns() {
		return false, err
	}
	hasLiveRestore := func(c dockerd.Config) bool { return c.IsOn(dockerd.LiveRestore) }
	return !slices.ContainsFunc(dockerd.NextConfigs(services.DockerCommand()), hasLiveRestore), nil
}

// holdForStarts keeps dockerd's start from waiting for a managed driver that is disabled or gone, and so
// works between one session and the next. The containers that it refuses are started once the driver is back.
func (k *keeper) holdForStarts(ctx context.Context) {
	for ctx.Err() == nil {
		between, stop := context.WithCancel(ctx)
		var wg sync.WaitGroup
		if values, _ := k.replica.ManagedDriver(); values != nil {
			wg.Go(func() { _ = plugin.HoldForStart(between, k.socket) }) // Without the hold, dockerd's start is only slow.
		}
		ended := ctx.Done()
		select {
		case ended = <-k.sessions:
		case <-ended:
		}
		stop()
		wg.Wait()
		<-ended
	}
}

// watchDriver ends a driver that hangs, and so has it started again. dockerd's own start would wait for it for ever.
func (k *keeper) watchDriver(ctx context.Context) {
	watchdog.Watch(ctx, k.socket, watchdog.DriverPace, func(health watchdog.Health) {
		if health == watchdog.Killed {
			k.log.Error("the driver has hung, and is killed so that it is started again")
		}
	})
}
