// Package agent looks after a driver from beside it, with the Engine API that the
// driver never gets. It heals leaks, reports findings, serves metrics, lets in the
// engine's users, moves networks and protects the host if asked to, and hosts the guard. It keeps no state
// but a copy of the settings, and until the guard is turned on no call waits for it.
package agent

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/guard"
	"safe-ipam/internal/job"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/systemd/watchdog"
	"safe-ipam/plugin"
)

// Config says what to look after.
type Config struct {
	// Socket is the driver's.
	Socket string
	Engine docker.Target
	Start  settings.Start
	// StateDir is where it keeps its copy of the driver's settings.
	StateDir string

	// KeepDriver has it put back a managed driver that is gone, and end one that hangs.
	KeepDriver bool
	// Wrapped says that wrap has started it, together with the driver and the engine.
	Wrapped bool

	// SupervisedSocket is where to listen as a guard that fails open, if this is one.
	SupervisedSocket string
	// PluginSocket is where the engine expects a managed plugin to listen, if this is one.
	PluginSocket    string
	Version, Commit string
}

type agent struct {
	Config
	log      *logrus.Logger
	driver   *plugin.Client
	healing  *job.Job
	keeping  *job.Job
	sessions chan (<-chan struct{}) // Each sends what is closed at its end, if the driver is kept.
	watcher  *audit.Watcher
	proxy    *proxy
	guard    *guard.Guard // nil if another process has its socket
	moving   *autoMover
	steering *job.Job
	rescuing *job.Job

	healer atomic.Pointer[reconcile.Healer] // nil while the engine cannot be reached
	report atomic.Pointer[audit.Report]
	// proven says that the engine uses this driver. Until then, nothing passes between them.
	proven      atomic.Bool
	enginePools atomic.Pointer[[]netip.Prefix] // those that are configured
	// protecting follows PROTECT_HOST. While it is on, stopRescue ends the watch on the gateway.
	protecting atomic.Bool
	stopRescue context.CancelFunc
	// hasSuspects says that the rescue has a bridge to judge, and so has to hear of each change of the containers.
	hasSuspects atomic.Bool
	unenforced  unenforced

	// These are for judging without the driver.
	settings *settingsCopy
	files    filesCopy
	serving  atomic.Pointer[[]netip.Addr] // the containers that have been seen as name servers
}

// Run does the agent's work until ctx ends. It outlasts the engine and the driver.
func Run(ctx context.Context, cfg Config, log *logrus.Logger) error {
	a := &agent{Config: cfg, log: log, driver: plugin.NewClient(cfg.Socket), healing: job.New(time.Second/2, 20)}
	a.moving = newAutoMover(log, &a.report, &a.unenforced)
	a.keeping = job.New(3*time.Second, 20) // Whoever has removed the driver may be about to install another.
	a.sessions = make(chan (<-chan struct{}))
	a.report.Store(&audit.Report{})
	a.serving.Store(new([]netip.Addr))
	a.enginePools.Store(new([]netip.Prefix))
	a.settings = readSettingsCopy(cfg.StateDir, log)
	a.files.Follower = site.NewFollower()
	a.files.latest.Store(new(LastFiles(cfg.StateDir)))
	a.unenforced.warns.Store(a.settings.inForce(a.Start.Values).Warns())
	a.steering = job.New(0, 20)
	a.rescuing = job.New(rescueSettle, 20)
	a.rescuing.Idle = 5000
	a.protecting.Store(a.settings.inForce(a.Start.Values).IsOn(settings.ProtectHost))
	a.watcher = audit.NewWatcher(a.logEvent, func(err error) { log.Warnf("the findings may be out of date: %v", err) })
	source := metrics.Source{Version: a.Version, Commit: a.Commit, Driver: a.driver, WouldAct: a.unenforced.counts, Latest: func() (audit.Report, bool) {
		return *a.report.Load(), a.healer.Load() != nil
	}}

	// This comes before any work, because the engine's start waits for it.
	guardSocket := cmp.Or(cfg.PluginSocket, cfg.SupervisedSocket, fallback.Path())
	switch l, err := socket.Listen(guardSocket); {
	case err == nil:
		a.guard = guard.New(guard.Config{Engine: docker.NewClient(cfg.Engine), Authorize: a.authorize, WouldSteer: a.wouldSteer, Managed: cfg.PluginSocket != "", Standing: a.protecting.Load(), Log: log})
		source.Guard = a.guard.Counts
		defer func() { a.guard.Close(a.protecting.Load()) }()
		defer l.Release()
		go func() { _ = a.guard.Serve(l) }()
		go a.guard.FollowBridges(ctx, a.steering.Kick)
	case guardSocket != fallback.Path():
		return err
	default:
		log.Warnf("this agent cannot be the guard: %v", err)
	}
	if !isLinked(cfg.SupervisedSocket) {
		_ = fallback.Link(fallback.Socket) // Whoever supervises it then has that lead here.
	}
	if cfg.KeepDriver {
		a.prepareStart(ctx)
	}
	go watchdog.Notify(ctx, func() bool { return a.guard == nil || watchdog.Reaches(guardSocket) && isLinked(cfg.SupervisedSocket) })
	if cfg.KeepDriver {
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { a.holdForStarts(ctx) })
		go a.watchDriver(ctx)
	}

	a.protect(ctx, a.protecting.Load()) // This cannot wait for the engine, whose start gives each bridge its address again.

	scrapes := source.Handler()
	a.proxy = newProxy(a, scrapes)
	defer a.proxy.close()
	go job.Poll(ctx, 4*time.Second, func() { a.proxy.keepOpen() })

	follower := docker.Follower{
		Session: a.session,
		Changed: func() { a.watcher.Kick(); a.keeping.Kick() },
		Lost:    func(err error) { log.Infof("waiting for Docker: %v", err) },
	}
	go follower.Follow(ctx, cfg.Engine) // It may be in a call to the driver, and the engine's stop waits for ours.
	go a.followFiles(ctx)
	a.followDriver(ctx, &exporter{log: log, metrics: scrapes})
	a.moving.finish(8 * time.Second) // The engine kills us after ten.
	return nil
}

// isLinked reports whether the engine has a way to a supervised guard. If someone has deleted that, a restart makes it anew.
func isLinked(supervisedSocket string) bool {
	return supervisedSocket == "" || socket.IsLink(fallback.Path())
}

// session heals, audits and moves for as long as one connection to the engine lasts.
func (a *agent) session(ctx context.Context, engine *docker.Client) {
	healer := &reconcile.Healer{
		Reconciler: &reconcile.Reconciler{Plugin: a.driver, Socket: a.Socket, Docker: engine, Unattended: true, Wrapped: a.Wrapped, OnProof: a.noteProof},
		Job:        a.healing, Log: a.log, Changed: a.watcher.Kick, Stopped: a.stopped,
	}
	a.healer.Store(healer)
	defer a.healer.Store(nil)
	a.proxy.keepOpen()        // The engine's socket may be new.
	var pools []settings.Pool // A reload may hide them later.
	var cached *[]settings.Pool
	if info, err := engine.Info(ctx); err == nil {
		pools, cached = info.Pools(), &pools
		a.enginePools.Store(new(info.ConfiguredPools()))
	}
	if a.guard != nil {
		defer a.guard.Connected(cached)()
	}

	// Leaks are healed, and so are not reported.
	examine := func(ctx context.Context) (audit.Report, error) {
		return audit.Run(ctx, audit.Options{
			Caller:  audit.Caller{Guarded: a.guard != nil && a.guard.Counts().Active, EnginePools: pools, Protecting: a.protecting.Load()},
			Steered: a.guard != nil && a.protecting.Load(),
			Socket:  a.Socket, Docker: engine, Sampled: true, Leaks: healer.Unrepaired, LastKnown: a.lastKnown, AddFiles: a.files.addTo,
		})
	}
	var wg sync.WaitGroup
	wg.Go(func() { healer.Run(ctx) })
	if a.KeepDriver {
		wg.Go(func() { a.keepDriver(ctx, engine) })
	}
	wg.Go(func() { a.moving.run(ctx, engine, a.driver, examine) })
	if a.guard != nil {
		wg.Go(func() { a.steer(ctx) })
	}

	a.watcher.Run(ctx, func(ctx context.Context) (report audit.Report, err error) {
		if a.guard == nil {
			return examine(ctx)
		}
		a.guard.Observe(func() error { report, err = examine(ctx); return err })
		return report, err
	}, a.audited)
	wg.Wait()
}

func (a *agent) stopped(id, name string) (stopped, watched bool) {
	if a.guard == nil {
		return false, false
	}
	return a.guard.Stopped(id, name)
}

// tell gives the driver the agent's news, and reports whether it has heard.
func (a *agent) tell() bool {
	news := api.AgentNews{Start: a.Start, NameServers: a.driver.Asker().NameServers, EnginePools: *a.enginePools.Load(), ReadsFiles: a.readsFiles()}
	_, err := plugin.Call(context.Background(), a.driver.Within(5*time.Second), api.AgentMethod, news)
	return err == nil
}

func (a *agent) noteProof(proven bool) {
	if proven && !a.proven.Load() {
		a.tell() // At once, or a set that comes first would count as the earlier change.
	}
	if a.proven.Swap(proven) != proven {
		a.watcher.Kick()
		a.files.Kick()
		if proven {
			a.log.Info("the engine uses this driver, and the agent looks after both")
		}
	}
}

// followDriver acts on what the driver does, and on the settings that it stores.
func (a *agent) followDriver(ctx context.Context, exporter *exporter) {
	defer exporter.listen("")
	var obeyed api.Cursor // of the last answer, if its settings were taken
	address := a.settings.inForce(a.Start.Values)[settings.Metrics]
	exporter.listen(address)
	for last := (api.Activity{}); ctx.Err() == nil; {
		var req api.ActivityRequest
		heard := a.proven.Load() && a.tell()
		if heard {
			req.After = obeyed
		}
		now, err := a.driver.NextActivity(ctx, req)
		if err == nil && now.Stored != nil {
			if missing := a.settings.update(now, a.Start.Values, heard); missing != nil && heard {
				a.restoreSettings(ctx, missing)
			}
		}
		if reconcile.MayHaveFailed(last, now) {
			a.healing.Kick()
		}
		if now.Instance != last.Instance || now.Revision != last.Revision {
			a.watcher.Kick()
			a.steering.Kick()
			a.files.Kick()
		}
		if last, obeyed = now, (api.Cursor{}); heard && now.Stored != nil {
			values := now.Stored.InForce()
			address, obeyed = values[settings.Metrics], now.Cursor
			a.moving.obey(values[settings.AutoMove])
			kept := a.settings.inForce(a.Start.Values) // The copy outlasts a loss of the driver's state.
			if on := kept.IsOn(settings.ProtectHost); a.unenforced.warns.Swap(kept.Warns()) != kept.Warns() || on != a.protecting.Load() {
				a.protect(ctx, on)
			}
			a.log.SetLevel(settings.Parse(settings.Raw{settings.LogLevel: values[settings.LogLevel]}).LogLevel)
		}
		exporter.listen(address)
	}
}

// audited keeps a report for the metrics, and tells the driver of the other drivers' networks.
func (a *agent) audited(report audit.Report) {
	a.report.Store(&report)
	a.moving.job.Kick()
	a.steering.Kick()
	if a.hasSuspects.Load() {
		a.rescuing.Kick()
	}
	foreign := []api.ForeignSubnet{}
	all := slices.Clone(*a.serving.Load())
	for _, n := range report.Seen {
		for _, s := range n.Subnets {
			if n.Global() {
				foreign = append(foreign, api.ForeignSubnet{Subnet: s.Subnet, Overlay: true})
			} else if !n.Ours() && !s.Subnet.Addr().IsUnspecified() {
				serving := slices.DeleteFunc(s.Addresses(), func(addr netip.Addr) bool { return !slices.Contains(report.Resolvers, addr) })
				foreign, all = append(foreign, api.ForeignSubnet{Subnet: s.Subnet, Network: n.Name, Bridge: n.Bridge(), Serving: serving}), append(all, serving...)
			}
		}
	}
	slices.SortFunc(all, netip.Addr.Compare)
	a.serving.Store(new(slices.Compact(all)))
	if !a.proven.Load() {
		return
	}
	if a.tell(); a.PluginSocket == "" { // A managed agent cannot read daemon.json.
		_, _ = dockerd.Tell(a.driver, a.Engine)
	}
	if _, err := plugin.Call(context.Background(), a.driver, api.ForeignMethod, foreign); err != nil {
		a.log.WithError(err).Debug("the driver was not told of the engine's networks") // Its return prompts an audit.
	}
}

func (a *agent) logEvent(e audit.Event) {
	log := a.log.WithFields(logrus.Fields{"code": e.Code, "severity": e.Severity})
	if e.Network != "" {
		log = log.WithField("network", e.Network)
	}
	if e.File != "" {
		log = log.WithField("file", e.File)
	}
	if e.Change == audit.Cleared {
		for _, note := range e.Remains {
			log = log.WithField("note", fmt.Sprintf("[%s] %s", note.Code, note.Message))
		}
		log.Info("cleared: " + e.Message)
		return
	}
	level := map[api.Severity]logrus.Level{api.Error: logrus.ErrorLevel, api.Warning: logrus.WarnLevel, api.Note: logrus.InfoLevel}[e.Severity]
	// A fix may take several lines, and one with a comment could not be pasted as one.
	log.Log(level, strings.TrimSuffix(e.Message, ".")+"; 'safe-ipam doctor' prints the fix")
}
