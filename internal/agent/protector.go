package agent

import (
	"context"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/job"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// A protector does what PROTECT_HOST asks of the agent: it steers the built-in driver, and rescues the default gateway.
// Both jobs must be prompt, so neither waits for an audit, and neither calls dockerd in the usual case.
type protector struct {
	log      logrus.FieldLogger
	view     *view
	enforcer *enforcer
	mover    *autoMover

	steering, rescuing *job.Job

	on atomic.Bool
	// stopRescue ends the watch on the gateway. It is turn's own.
	stopRescue context.CancelFunc
	// hasSuspects says that the rescue has a bridge to judge, and so has to hear of each change of the containers.
	hasSuspects atomic.Bool
}

func newProtector(log logrus.FieldLogger, view *view, enforcer *enforcer, mover *autoMover) *protector {
	return &protector{
		log:        log,
		view:       view,
		enforcer:   enforcer,
		mover:      mover,
		steering:   job.New(job.Pace{Rest: job.UsualRest}),
		rescuing:   job.New(job.Pace{Settle: rescueSettle, Rest: job.UsualRest, Idle: job.LongIdle}),
		stopRescue: func() {},
	}
}

func (p *protector) isOn() bool {
	return p.on.Load()
}

// turn turns protection on or off. Its calls must not overlap.
func (p *protector) turn(ctx context.Context, on bool) {
	p.on.Store(on)
	p.stopRescue()
	p.steering.Kick()
	if !on {
		return
	}
	if p.enforcer.onlyWarns() {
		p.log.Info("MODE is warn: the agent only logs and counts what it would do to protect this host")
	} else {
		p.log.Info("protecting this host: the agent steers Docker's choice of subnets, and watches the default gateway")
	}
	ctx, p.stopRescue = context.WithCancel(ctx)
	r := &rescuer{protector: p, watcher: routes.Watcher{Job: p.rescuing, Tracker: routes.NewTracker()}}
	go r.run(ctx)
}

// audited has both jobs look at what an audit has found.
func (p *protector) audited() {
	p.steering.Kick()
	if p.hasSuspects.Load() {
		p.rescuing.Kick()
	}
}

// steer keeps the standing routes, for as long as one connection to dockerd lasts.
//
// A guarded node of a Swarm needs them too. There dockerd makes a network of --scope swarm --driver bridge
// when a task first needs it, with no call for the guard to see.
func (p *protector) steer(ctx context.Context, g *guardHost) {
	p.steering.Run(ctx, func(ctx context.Context) error {
		latest := p.view.report()
		isGuardedNode := latest.InSwarm && g.isActive()
		if !p.isOn() && !isGuardedNode {
			return g.routes.Stand(ipam.Verdict{})
		}
		builtIn := ipam.BuiltInRequest{Pools: g.pools.Get(ctx), Taken: latest.Seen.TakenBlocks(), Standing: true}
		ruling, err := g.authorizer.authorize(ctx, ipam.ForeignRequest{Automatic: &builtIn})
		if err != nil {
			return err
		}
		return g.routes.Stand(ruling.Verdict)
	}, func(err error) { p.log.Warnf("Docker's choice of subnets may not be steered: %v", err) })
}
