package agent

import (
	"cmp"
	"context"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/guard"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/systemd/watchdog"
)

// A guardHost serves the guard. Only one process can have the guard's socket, so that process keeps the steering routes too.
// A nil one stands for an agent that has neither.
type guardHost struct {
	*guard.Guard
	routes     *steering.Routes
	pools      *docker.PoolCache
	authorizer *authorizer

	listener   *socket.Listener
	path       string
	supervised bool // The guard fails open.
}

// hostGuard listens, and takes over the steering routes. Standing says that they are a protected host's.
// It returns nil if another process has the usual socket.
func hostGuard(cfg Config, authorizer *authorizer, standing bool, log logrus.FieldLogger) (*guardHost, error) {
	g := &guardHost{
		authorizer: authorizer,
		path:       cmp.Or(cfg.GuardSocket, fallback.Path()),
		supervised: cfg.GuardSocket != "" && cfg.Deployment != api.ManagedPlugin,
	}
	var err error
	g.listener, err = socket.Listen(g.path)
	if err != nil && g.path != fallback.Path() {
		return nil, err
	}
	if err != nil {
		log.Warnf("this agent cannot be the guard: %v", err)
		return nil, nil
	}

	engine := docker.NewClient(cfg.Engine)
	g.pools = &docker.PoolCache{Engine: engine}
	g.routes = steering.TakeOver(log, standing)
	g.Guard = guard.New(guard.Config{
		Deployment: cfg.Deployment,
		Engine:     engine,
		Pools:      g.pools,
		Routes:     g.routes,
		Authorize:  authorizer.authorize,
		Log:        log,
	})
	go func() { _ = g.Serve(g.listener) }()
	if !g.isLinked() {
		_ = fallback.Link(fallback.Socket) // The supervisor then turns the link to this agent.
	}
	return g, nil
}

// close ends the guard, and removes the steering routes or leaves the standing ones for the next agent.
func (g *guardHost) close(leaveStanding bool) {
	g.listener.Release()
	g.routes.Close(leaveStanding)
}

// isLinked reports whether dockerd has a way to a supervised guard.
// If someone has deleted the link, a restart makes it anew.
func (g *guardHost) isLinked() bool {
	return !g.supervised || socket.IsLink(fallback.Path())
}

func (g *guardHost) isHealthy() bool {
	return g == nil || watchdog.Reaches(g.path) && g.isLinked()
}

// isActive reports whether dockerd's calls pass through the guard.
func (g *guardHost) isActive() bool {
	return g != nil && g.Counts().Active
}

// stopped is as in reconcile.Healer.
func (g *guardHost) stopped(id, name string) (stopped, watched bool) {
	if g == nil {
		return false, false
	}
	return g.Stopped(id, name)
}

// observing has the guard learn from each audit's calls whether it is still in force.
func (g *guardHost) observing(examine examination) examination {
	if g == nil {
		return examine
	}
	return func(ctx context.Context) (report audit.Report, err error) {
		g.Observe(func() error {
			report, err = examine(ctx)
			return err
		})
		return report, err
	}
}
