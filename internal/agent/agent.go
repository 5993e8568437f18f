// Package agent looks after a driver from beside it, with the Engine API that the driver never gets. It heals leaks,
// reports findings, serves metrics, lets in Docker's users, moves networks and protects the host if asked to, and hosts
// the guard. It keeps no state but a copy of the settings, and until the guard is turned on no call waits for it.
//
// Each part has a file, and is given only the other parts that it needs. This file joins them.
package agent

import (
	"context"
	"sync"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/agent/replica"
	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd/watchdog"
)

// Config says what to look after.
type Config struct {
	Deployment api.Deployment
	// Socket is the driver's.
	Socket string
	Engine docker.Target
	Start  settings.Start
	// StateDir is where the agent keeps its copy of the driver's settings.
	StateDir string
	// GuardSocket is where a managed plugin or a supervised guard has to listen. Any other agent has none.
	GuardSocket string
	// Reinstall is how the service puts a managed driver back.
	Reinstall       Reinstall
	Version, Commit string
}

type agent struct {
	Config
	log     *logrus.Logger
	replica *replica.Replica
	view    *view
	driver  *driverLink
	healing *job.Job

	enforcer  *enforcer
	auditor   *auditor
	mover     *autoMover
	protector *protector
	guard     *guardHost // nil if another process has the guard's socket
	keeper    *keeper    // nil unless the agent is the service
	proxy     *proxy
}

// Run does the agent's work until ctx ends. It outlasts dockerd and the driver.
func Run(ctx context.Context, cfg Config, log *logrus.Logger) error {
	a := newAgent(cfg, log)
	values := a.replica.ForAgent(cfg.Start.Values)
	a.enforcer.obey(values)

	// The guard comes before any work, because dockerd's start waits for it.
	authorizer := &authorizer{driver: a.driver.Client, replica: a.replica, view: a.view, tracker: a.auditor.Tracker, enforcer: a.enforcer}
	var err error
	if a.guard, err = hostGuard(cfg, authorizer, values.IsOn(settings.ProtectHost), log); err != nil {
		return err
	}
	if a.guard != nil {
		defer func() { a.guard.close(a.protector.isOn()) }()
		go a.guard.routes.FollowBridges(ctx, a.protector.steering.Kick)
	}
	if a.keeper != nil {
		a.keeper.prepareStart(ctx)
	}
	go watchdog.Notify(ctx, a.guard.isHealthy)
	var holding sync.WaitGroup
	defer holding.Wait()
	if a.keeper != nil {
		holding.Go(func() { a.keeper.holdForStarts(ctx) })
		go a.keeper.watchDriver(ctx)
	}
	// Protection cannot wait for dockerd, whose start gives each bridge its address again.
	a.protector.turn(ctx, values.IsOn(settings.ProtectHost))

	scrapes := a.metrics().Handler()
	a.proxy = newProxy(cfg, log, a.driver, a.view, a.auditor, authorizer, scrapes)
	defer a.proxy.close()
	go job.Poll(ctx, accessPoll, func() { a.proxy.keepOpen() })

	follower := docker.Follower{
		Session: a.session,
		Changed: a.dockerdChanged,
		Lost:    func(err error) { log.Infof("waiting for Docker: %v", err) },
	}
	go follower.Follow(ctx, cfg.Engine) // It may be in a call to the driver, and dockerd's stop waits for the agent's.
	go a.followFiles(ctx)
	a.followDriver(ctx, &exporter{log: log, metrics: scrapes})
	a.mover.finish()
	return nil
}

func newAgent(cfg Config, log *logrus.Logger) *agent {
	copied, err := replica.Open(cfg.StateDir)
	if err != nil {
		log.Warnf("the values from 'safe-ipam set' are not known until the driver answers: %v", err)
	}
	a := &agent{
		Config:   cfg,
		log:      log,
		replica:  copied,
		view:     newView(),
		driver:   newDriverLink(cfg, client.New(cfg.Socket)),
		healing:  reconcile.NewHealingJob(),
		enforcer: newEnforcer(log),
	}
	a.auditor = newAuditor(cfg.Socket, copied, log)
	a.mover = newAutoMover(log, a.view, a.enforcer)
	a.protector = newProtector(log, a.view, a.enforcer, a.mover)
	if cfg.Deployment == api.Service {
		a.keeper = newKeeper(cfg, log, a.driver.Client, copied)
	}
	return a
}

func (a *agent) metrics() metrics.Source {
	source := metrics.Source{
		Version:  a.Version,
		Commit:   a.Commit,
		Driver:   a.driver.Client,
		WouldAct: a.enforcer.counts,
		Latest:   func() (audit.Report, bool) { return a.view.report(), a.view.engine() != nil },
	}
	if a.guard != nil {
		source.Guard = a.guard.Counts
	}
	return source
}

func (a *agent) dockerdChanged() {
	a.auditor.Kick()
	if a.keeper != nil {
		a.keeper.job.Kick()
	}
}
