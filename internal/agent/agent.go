// Package agent looks after a driver from beside it, with the Engine API that the
// driver never gets. It heals leaks, reports findings, serves metrics, lets in the
// engine's users, moves networks if asked to, and hosts the guard.
// It keeps no state that matters, and until the
// guard is turned on nothing waits for it.
package agent

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/guard"
	"safe-ipam/internal/job"
	"safe-ipam/internal/metrics"
	"safe-ipam/internal/repair"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/socket"
)

// Config says what to look after.
type Config struct {
	// Socket is the driver's.
	Socket string
	Engine engine.Target
	Start  settings.Start
	// PluginSocket is where the engine expects a managed plugin to listen, if this is one.
	PluginSocket    string
	Version, Commit string
}

type agent struct {
	Config
	log      *logrus.Logger
	driver   *control.Client
	healing  *job.Job
	watcher  *doctor.Watcher
	exporter *exporter
	door     *door
	guard    *guard.Guard // nil if another process has its socket
	notes    notes
	moving   *autoMover

	session atomic.Pointer[session] // nil while the engine cannot be reached
	audit   atomic.Pointer[metrics.Audit]
	// proven says that the engine uses this driver. Until then, nothing passes between them.
	proven atomic.Bool
	// suspicious says that a container may have failed to start since the last look.
	suspicious atomic.Bool
	guarding   bool // as of the last audit; the watcher's own
}

// Run does the agent's work until ctx ends. It outlasts the engine and the driver.
func Run(ctx context.Context, cfg Config, log *logrus.Logger) error {
	a := &agent{Config: cfg, log: log, driver: control.New(cfg.Socket), healing: job.New(time.Second/2, 20), moving: newAutoMover(log)}
	a.audit.Store(&metrics.Audit{})
	a.watcher = doctor.NewWatcher(a.logEvent, func(err error) { log.Warnf("the findings may be out of date: %v", err) })

	// This comes before any work, because the engine's start waits for it.
	switch l, err := socket.Listen(cmp.Or(cfg.PluginSocket, engine.SocketOf(engine.HostAgentName))); {
	case err == nil:
		a.guard = guard.New(guard.Config{Engine: cfg.Engine.Direct(), Vet: a.vet, Managed: cfg.PluginSocket != "", Log: log})
		defer a.guard.Close()
		defer l.Release()
		go func() { _ = a.guard.Serve(l) }()
	case cfg.PluginSocket != "":
		return err
	default:
		log.Warnf("this agent cannot be the guard: %v", err)
	}

	scrapes := metrics.Source{Version: a.Version, Commit: a.Commit, Driver: a.driver, Guard: a.guardCounts, Latest: func() (metrics.Audit, bool) {
		return *a.audit.Load(), a.session.Load() != nil
	}}.Handler()
	a.exporter, a.door = &exporter{log: log, metrics: scrapes}, newDoor(a, scrapes)
	attendant := engine.Attendant{
		Session: a.attend,
		Changed: a.watcher.Kick,
		Lost:    func(err error) { log.Infof("waiting for Docker: %v", err) },
	}
	go attendant.Attend(ctx, cfg.Engine) // It may be in a call to the driver, and the engine's stop waits for ours.
	a.follow(ctx)
	return nil
}

// attend heals and audits for as long as one connection to the engine lasts.
func (a *agent) attend(ctx context.Context, docker *engine.Engine) {
	s := &session{agent: a, docker: docker, tried: map[string]occasion{}}
	s.repairer = &repair.Repairer{Plugin: a.driver, Socket: a.Socket, Docker: docker, Unattended: true, OnProof: a.noteProof}
	s.left.Store(&leftover{})
	a.session.Store(s)
	defer a.session.Store(nil)
	a.suspicious.Store(true)
	a.door.keepOpen() // The engine's socket may be new.

	var wg sync.WaitGroup
	if a.guard != nil {
		wg.Go(func() { a.guard.Attend(ctx) })
	}
	wg.Go(func() {
		a.healing.Run(ctx, job.Retrying(a.healing, func(err error) { a.log.Warnf("nothing is healed for now: %v", err) }, s.heal))
	})
	wg.Go(func() { a.moving.run(ctx, docker, a.driver, s.diagnose) })
	wg.Go(func() { a.watcher.Run(ctx, s.examine, s.audited) })
	wg.Wait()
}

func (a *agent) guardCounts() (counts api.GuardCounts) {
	if a.guard != nil {
		counts = a.guard.Counts()
	}
	return counts
}

func (a *agent) noteProof(proven bool) {
	if proven && !a.proven.Load() {
		// At once, or a set that comes first would count as the earlier change.
		_, _ = a.driver.Pulse(api.PulseRequest{Agent: &a.Start}) // Each later pulse says it again.
	}
	if a.proven.Swap(proven) != proven {
		a.watcher.Kick()
		if proven {
			a.log.Info("the engine uses this driver, and the agent looks after both")
		}
	}
}

// follow takes the driver's pulse, and acts on its news and its settings.
func (a *agent) follow(ctx context.Context) {
	defer a.exporter.listen("")
	defer a.door.close()
	go job.Poll(ctx, func() { a.door.keepOpen() })

	var obeyed api.Mark // of the last pulse, if its settings were taken
	address := a.Start.Values[settings.Metrics]
	a.exporter.listen(address)
	for last := (api.Pulse{}); ctx.Err() == nil; {
		var req api.PulseRequest
		if a.proven.Load() {
			req = api.PulseRequest{Agent: &a.Start, After: obeyed}
		}
		pulse, err := a.driver.NextPulse(ctx, req)
		if err == nil {
			a.notes.setSettings(pulse.Settings)
		}
		if pulse.Instance != last.Instance || !maps.Equal(pulse.Refusals, last.Refusals) || pulse.Repairs != last.Repairs {
			// Any refusal may come of a leak, or cause one: after a refused --ip6, the
			// engine keeps the IPv4 address.
			a.suspicious.Store(true)
			a.healing.Kick()
		}
		if pulse.Instance != last.Instance || pulse.Revision != last.Revision {
			a.watcher.Kick()
		}
		if last, obeyed = pulse, (api.Mark{}); err == nil && req.Agent != nil {
			address, obeyed = pulse.Settings[settings.Metrics], pulse.Mark
			a.moving.obey(pulse.Settings[settings.AutoMove])
			a.log.SetLevel(settings.Parse(settings.Raw{settings.LogLevel: pulse.Settings[settings.LogLevel]}).LogLevel)
		}
		a.exporter.listen(address)
	}
}

// serve answers on l until the server is closed.
func serve(l net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{Handler: handler, ReadTimeout: 30 * time.Second, WriteTimeout: 5 * time.Minute, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(l) }()
	return server
}
