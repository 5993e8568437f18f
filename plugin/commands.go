package plugin

import (
	"cmp"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file answers safe-ipam's own calls: those of the command line, the guard and the agent.

// onHost runs decide under the lock, on a fresh snapshot.
func onHost[T any](d *Driver, query queryFunc, decide func(*ipam.Allocator, *host.Snapshot) T) (answer T, _ error) {
	snap, err := d.snapshot(query)
	if err == nil {
		err = d.do(func(a *ipam.Allocator) { answer = decide(a, snap) })
	}
	return answer, err
}

// Pick implements api.Advisor.
func (d *Driver) Pick(req api.PickRequest) (api.Verdict, error) {
	return onHost(d, queryFor().withFirewall(true).by(req.Asker), func(a *ipam.Allocator, snap *host.Snapshot) api.Verdict { return a.Pick(req, snap) })
}

// Check implements api.Advisor.
func (d *Driver) Check(pins []api.Pin) ([]api.Verdict, error) {
	return d.check(api.CheckRequest{Pins: pins})
}

func (d *Driver) check(asked api.CheckRequest) ([]api.Verdict, error) {
	verdicts, requests := make([]api.Verdict, len(asked.Pins)), make([]ipam.Request, len(asked.Pins))
	for i, pin := range asked.Pins {
		var err error
		if requests[i], err = ipam.ParsePin(pin); err != nil {
			verdicts[i].Refusal = err.Error()
		}
	}
	chooses := slices.ContainsFunc(asked.Pins, func(pin api.Pin) bool { return pin.Subnet == "" })
	return onHost(d, queryFor(requests...).withFirewall(chooses).by(asked.Asker), func(a *ipam.Allocator, snap *host.Snapshot) []api.Verdict {
		for i, req := range requests {
			if verdicts[i].Refusal == "" {
				verdicts[i] = a.Check(req, snap)
			}
		}
		return verdicts
	})
}

// Space implements api.Advisor.
func (d *Driver) Space() (api.Space, error) {
	return d.space(api.Asker{})
}

func (d *Driver) space(asker api.Asker) (api.Space, error) {
	snap, err := d.snapshot(queryFunc((*ipam.Allocator).SpaceQuery).by(asker))
	if err != nil {
		return api.Space{}, err
	}
	return transact(d, func(a *ipam.Allocator) (api.Space, error) { return a.Space(snap) })
}

// Authorize answers the guard. Its refusals count as the driver's do.
func (d *Driver) Authorize(asked api.ForeignRequest) (api.Verdict, error) {
	pins, err := ipam.ParseForeign(asked)
	if err != nil {
		return api.Verdict{}, err
	}
	query := func(a *ipam.Allocator, s settings.Settings) host.Query {
		return a.ForeignQuery(s, pins, asked.Automatic)
	}
	snap, err := d.snapshot(queryFunc(query).by(asked.Asker))
	if err != nil {
		return api.Verdict{}, err
	}
	var needsFirewall bool
	if asked.Automatic != nil {
		_ = d.do(func(a *ipam.Allocator) { needsFirewall = a.NeedsFirewall(*asked.Automatic, snap) }) // The next call fails too.
	}
	if needsFirewall {
		snap.Firewall = routes.ReadFirewall()
	}
	var verdict api.Verdict
	err = d.do(func(a *ipam.Allocator) { verdict = a.Authorize(pins, asked.Automatic, snap) })
	if verdict.Refusal != "" {
		d.activity.refused(verdict.Code, verdict.Unenforced)
	}
	return verdict, err
}

// NoteEngine implements api.Advisor.
func (d *Driver) NoteEngine(engine state.EngineRanges) error {
	return d.do(func(a *ipam.Allocator) {
		if a.NoteEngine(engine) {
			d.log.WithFields(logrus.Fields{"docker0": engine.Docker0, "pools": engine.Pools}).Info("noted the ranges of dockerd's next start")
		}
	})
}

// Status implements api.Advisor.
func (d *Driver) Status() (api.Status, error) {
	return d.status(api.Asker{})
}

// status answers even when the state cannot be read, because that is when people ask.
func (d *Driver) status(asker api.Asker) (api.Status, error) {
	everything := func(a *ipam.Allocator, s settings.Settings) host.Query {
		query := a.SampleQuery(s)
		query.Elsewhere = 256
		return query
	}
	status, err := onHost(d, queryFunc(everything).by(asker), (*ipam.Allocator).Status)
	if api.CodeOf(err) == api.BadState {
		problem := err.Error()
		c := d.config.Load()
		status, err = StandIn(settings.Start{Values: c.stored.InForce()}, c.Files).Status()
		status.BadState = problem
	}
	return d.completed(status), err
}

// sampled is Status as of the last sample, and so reads no routes. Of the obstacles it
// lists only the peers, which no later snapshot can tell from containers.
func (d *Driver) sampled(api.None) (status api.Status, _ error) {
	latest := d.sampler.latest.Load()
	if latest == nil {
		return d.Status()
	}
	snap := *latest
	snap.Obstacles, snap.Bulk = slices.Clone(snap.Obstacles), slices.Clip(snap.Bulk)
	if err := d.do(func(a *ipam.Allocator) {
		snap.Settings = a.Query(d.config.Load().Settings).Settings
		status = a.Status(d.agent.addForeign(&snap))
	}); err != nil {
		return d.Status()
	}
	status.Obstacles = slices.DeleteFunc(status.Obstacles, func(o host.Obstacle) bool { return o.Kind != host.KindPeer })
	return d.completed(status), nil
}

// completed adds what the allocator does not know.
func (d *Driver) completed(status api.Status) api.Status {
	status.Version, status.Agent, status.Values = d.cfg.Version, d.agent.alive(), d.values()
	status.FilesFollowed = d.cfg.ReadsFiles || status.Agent && d.agent.latest().ReadsFiles
	if err := d.writeProblem(); err != nil {
		status.BadState = cmp.Or(status.BadState, err.Error())
	}
	if skipped := d.sampler.flowsSkipped.Load(); skipped != nil {
		status.Skipped = append(status.Skipped, *skipped)
	}
	return status
}

func (d *Driver) beginRepair(api.None) (token api.Token, err error) {
	err = d.do(func(a *ipam.Allocator) { token = a.BeginRepair() })
	return token, err
}

// challenge returns the refusal for a pool request with api.ChallengeOption.
func (d *Driver) challenge(token api.Token) error {
	var issued bool
	switch err := d.do(func(a *ipam.Allocator) { issued = a.Issued(token) }); {
	case err != nil:
		return err
	case issued:
		return api.Refuse(api.OwnChallenge, "safe-ipam answered its own check; no network is made")
	}
	return api.Refuse(api.OtherChallenge, "this check was begun with another safe-ipam")
}

// repair brings the state in line with the engine's records. It first tries without the routes,
// since the agent makes one each minute, only a change depends on them, and they may be a million.
func (d *Driver) repair(req api.RepairRequest) ([]api.Step, error) {
	snap, err := d.tracker.Interfaces()
	if err != nil {
		return nil, err
	}
	trial := req
	trial.DryRun = true
	steps, err := transact(d, func(a *ipam.Allocator) ([]api.Step, error) {
		if steps, err := a.Repair(trial, snap); err != nil || req.DryRun || slices.ContainsFunc(steps, api.Step.Changes) {
			return steps, err
		}
		return a.Repair(req, snap)
	})
	if !slices.ContainsFunc(steps, api.Step.Changes) {
		return steps, err
	}
	if snap, err = d.snapshot(func(a *ipam.Allocator, s settings.Settings) host.Query { return a.RepairQuery(s, req) }); err != nil {
		return nil, err
	}
	steps, err = transact(d, func(a *ipam.Allocator) ([]api.Step, error) { return a.Repair(req, snap) })
	for _, step := range steps {
		if step.Changes() && !req.DryRun {
			d.activity.repaired(step)
			d.log.Info("repair: " + step.String())
		}
	}
	return steps, err
}
