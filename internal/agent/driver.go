package agent

import (
	"context"
	"net/netip"
	"runtime/debug"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
)

// driverPatience is how long the agent waits for an answer that takes the driver no work.
const driverPatience = 5 * time.Second

// A driverLink is the agent's connection to the driver.
type driverLink struct {
	*client.Client
	start      settings.Start
	deployment api.Deployment // the agent's
	files      *site.Loader

	// proven says that dockerd uses this driver. Until then, nothing passes between them.
	proven       atomic.Bool
	builtInPools atomic.Pointer[[]netip.Prefix] // the built-in driver's, if they are configured
}

func newDriverLink(cfg Config, driver *client.Client) *driverLink {
	d := &driverLink{Client: driver, start: cfg.Start, deployment: cfg.Deployment, files: site.NewLoader()}
	d.builtInPools.Store(new([]netip.Prefix))
	return d
}

// tell gives the driver the agent's news, and reports whether the driver has heard.
func (d *driverLink) tell() bool {
	_, err := client.Call(context.Background(), d.Within(driverPatience), api.AgentMethod, api.AgentNews{
		Start:        d.start,
		NameServers:  d.Asker().NameServers,
		BuiltInPools: *d.builtInPools.Load(),
		ReadsFiles:   d.deployment.SeesHostFiles(),
	})
	return err == nil
}

func (d *driverLink) tellForeign(foreign []api.ForeignSubnet) error {
	_, err := client.Call(context.Background(), d.Client, api.ForeignMethod, foreign)
	return err
}

// followDriver acts on what the driver does, and on the settings that it stores, until ctx ends.
func (a *agent) followDriver(ctx context.Context, exporter *exporter) {
	address := a.replica.ForAgent(a.Start.Values)[settings.Metrics]
	exporter.listen(address)
	defer exporter.listen("")

	var last api.Activity
	var obeyed api.Cursor // of the last answer, if its settings were taken
	for ctx.Err() == nil {
		var req api.ActivityRequest
		heard := a.driver.proven.Load() && a.driver.tell()
		if heard {
			req.After = obeyed
		}
		now, _ := a.driver.NextActivity(ctx, req) // That there is no answer is news too.
		if now.Stored != nil {
			a.copySettings(ctx, now, heard)
		}
		a.kickFor(last, now)
		last = now

		obeyed = api.Cursor{}
		if heard && now.Stored != nil {
			values := now.Stored.InForce()
			a.obey(ctx, values)
			address = values[settings.Metrics]
			obeyed = now.Cursor
		}
		exporter.listen(address)
	}
}

// copySettings updates the replica, or gives a driver with a new state the values from the set command
// that its last state had.
func (a *agent) copySettings(ctx context.Context, now api.Activity, heard bool) {
	missing, err := a.replica.Follow(now, a.Start.Values, heard)
	if err != nil {
		a.log.Warnf("the settings will be forgotten if the agent restarts while the driver is off: %v", err)
	}
	if missing == nil || !heard {
		return
	}
	if _, err := client.Call(ctx, a.driver.Client, api.SetMethod, missing); err != nil {
		a.log.WithError(err).Debug("the driver has not taken its settings back yet")
		return
	}
	a.log.Warn("the driver has started with a new state, and is given its values from 'safe-ipam set' again")
}

// kickFor starts the jobs that have to look at what the driver has done between two answers.
func (a *agent) kickFor(last, now api.Activity) {
	if reconcile.MayHaveFailed(last, now) {
		a.healing.Kick()
	}
	if now.Instance != last.Instance || now.Revision != last.Revision {
		a.auditor.Kick()
		a.protector.steering.Kick()
		a.driver.files.Kick()
	}
}

// obey puts the driver's values in force for the agent's parts.
func (a *agent) obey(ctx context.Context, values settings.Raw) {
	a.mover.obey(values[settings.AutoMove])
	a.log.SetLevel(settings.Parse(settings.Raw{settings.LogLevel: values[settings.LogLevel]}).LogLevel)

	kept := a.replica.ForAgent(a.Start.Values) // The copy outlasts a loss of the driver's state.
	modeChanged := a.enforcer.obey(kept)
	if on := kept.IsOn(settings.ProtectHost); modeChanged || on != a.protector.isOn() {
		a.protector.turn(ctx, on)
		a.auditor.Kick()
	}
}

// followFiles keeps the replica's files up to date, and a managed driver's too, until ctx ends.
func (a *agent) followFiles(ctx context.Context) {
	if a.Deployment.SeesHostFiles() {
		go a.driver.files.Watch(ctx, func() settings.Raw { return a.replica.ForAgent(a.Start.Values) })
	}
	a.driver.files.Run(ctx, a.copyFiles, func(err error) { a.log.WithError(err).Debug("the driver has not taken the files yet") })
}

func (a *agent) copyFiles(ctx context.Context) error {
	if !a.driver.proven.Load() {
		return nil
	}
	activity, err := a.driver.Activity(ctx)
	if err != nil || activity.Stored == nil {
		return err
	}
	send := func(req api.LoadRequest) error { return a.driver.SendFiles(ctx, req) }
	copied := a.replica.Files()
	if activity.Files == "" && copied.Digest != "" { // The driver's state is new, and a file that is bad now must hold all the same.
		if err := send(api.LoadRequest{Files: copied}); err != nil {
			return err
		}
	}
	record, err := a.driver.Settings(ctx, copied)
	if err == nil && a.Deployment.SeesHostFiles() && !activity.Deployment().SeesHostFiles() {
		record.Files, err = a.driver.files.Load(record, send)
	}
	if err != nil || record.Files.Digest == "" { // The driver may have been replaced between two calls.
		return err
	}

	changed, err := a.replica.FollowFiles(record.Files)
	if err != nil {
		a.log.Warnf("the range files will be forgotten if the agent restarts while the driver is off: %v", err)
	}
	if changed {
		a.auditor.Kick()
		debug.FreeOSMemory() // A list may have been long.
	}
	return nil
}
