package plugin

import (
	"cmp"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file answers safe-ipam's own calls: the calls of the command line, the guard and the agent.

// Pick implements api.Advisor.
func (d *Driver) Pick(req ipam.PickRequest) (ipam.Verdict, error) {
	return d.pick(api.PickRequest{PickRequest: req})
}

func (d *Driver) pick(req api.PickRequest) (ipam.Verdict, error) {
	return onHost(d, req.Asker, queryFor().withFirewall(true), func(a *ipam.Allocator, snap *ipam.Snapshot) ipam.Verdict {
		return a.Pick(req.PickRequest, snap)
	})
}

// Check implements api.Advisor.
func (d *Driver) Check(pins []ipam.Pin) ([]ipam.Verdict, error) {
	return d.check(api.CheckRequest{Pins: pins})
}

func (d *Driver) check(asked api.CheckRequest) ([]ipam.Verdict, error) {
	verdicts := make([]ipam.Verdict, len(asked.Pins))
	requests := make([]ipam.Request, len(asked.Pins))
	for i, pin := range asked.Pins {
		var err error
		if requests[i], err = ipam.ParsePin(pin); err != nil {
			verdicts[i].Refusal = err.Error()
		}
	}
	chooses := slices.ContainsFunc(asked.Pins, func(pin ipam.Pin) bool { return pin.Subnet == "" })
	return onHost(d, asked.Asker, queryFor(requests...).withFirewall(chooses), func(a *ipam.Allocator, snap *ipam.Snapshot) []ipam.Verdict {
		for i, req := range requests {
			if verdicts[i].Refusal == "" {
				verdicts[i] = a.Check(req, snap)
			}
		}
		return verdicts
	})
}

// Space implements api.Advisor.
func (d *Driver) Space() (ipam.Space, error) {
	return d.space(api.Asker{})
}

func (d *Driver) space(asker api.Asker) (ipam.Space, error) {
	snap, err := d.snapshot(asker, (*ipam.Allocator).SpaceQuery)
	if err != nil {
		return ipam.Space{}, err
	}
	return transact(d, func(a *ipam.Allocator) (ipam.Space, error) { return a.Space(snap) })
}

// Authorize answers the guard. Its refusals count as the driver's do.
func (d *Driver) Authorize(asked api.ForeignRequest) (api.Ruling, error) {
	pins, err := ipam.ParseForeign(asked.ForeignRequest)
	if err != nil {
		return api.Ruling{}, err
	}
	snap, err := d.snapshot(asked.Asker, func(a *ipam.Allocator, policy ipam.Policy) ipam.Query {
		return a.ForeignQuery(policy, pins, asked.Automatic)
	})
	if err != nil {
		return api.Ruling{}, err
	}
	var needsFirewall bool
	if asked.Automatic != nil {
		_ = d.do(func(a *ipam.Allocator) { needsFirewall = a.NeedsFirewall(*asked.Automatic, snap) }) // The next call fails too.
	}
	if needsFirewall {
		snap.Firewall = routes.ReadFirewall()
	}
	ruling := api.Ruling{Unenforced: !d.enforces()}
	err = d.do(func(a *ipam.Allocator) { ruling.Verdict = a.Authorize(pins, asked.Automatic, snap) })
	if ruling.Refusal != "" {
		d.activity.refused(ruling.Code, ruling.Unenforced)
	}
	return ruling, err
}

// NoteDockerdRanges implements api.Advisor.
func (d *Driver) NoteDockerdRanges(engine state.DockerdRanges) error {
	return d.do(func(a *ipam.Allocator) {
		if a.NoteDockerdRanges(engine) {
			d.log.WithFields(logrus.Fields{"docker0": engine.Docker0, "pools": engine.Pools}).
				Info("noted the ranges of dockerd's next start")
		}
	})
}

// Status implements api.Advisor.
func (d *Driver) Status() (api.Status, error) {
	return d.status(api.Asker{})
}

// status answers even when the state cannot be read, because that is when people ask.
func (d *Driver) status(asker api.Asker) (api.Status, error) {
	const obstaclesElsewhere = 256
	everything := func(a *ipam.Allocator, policy ipam.Policy) ipam.Query {
		query := a.SampleQuery(policy)
		query.Elsewhere = obstaclesElsewhere
		return query
	}
	status, err := onHost(d, asker, everything, (*ipam.Allocator).Status)
	if codes.Of(err) == codes.BadState {
		c := d.config.Load()
		standIn := StandIn(settings.Start{Values: c.record.InForce()}, c.Files)
		problem := err.Error()
		status, err = onHost(standIn, api.Asker{}, everything, (*ipam.Allocator).Status)
		status.BadState = problem
	}
	return d.completed(status, asker.Given), err
}

// sampled is Status as of the last sample, and so reads no routes. Of the obstacles it
// lists only the peers, which no later snapshot can tell from containers.
func (d *Driver) sampled(api.None) (api.Status, error) {
	latest := d.sampler.latest.Load()
	if latest == nil {
		return d.Status()
	}
	snap := *latest
	snap.Obstacles = slices.Clone(snap.Obstacles)
	snap.Bulk = slices.Clip(snap.Bulk)
	d.agent.addForeign(&snap.Snapshot)
	var status ipam.Status
	if err := d.do(func(a *ipam.Allocator) {
		snap.Policy = a.Query(d.config.Load().Policy()).Policy
		status = a.Status(&snap)
	}); err != nil {
		return d.Status()
	}
	status.Obstacles = slices.DeleteFunc(status.Obstacles, func(o host.Obstacle) bool { return o.Kind != host.KindPeer })
	return d.completed(status, settings.Given{}), nil
}

// completed adds what the allocator does not know.
func (d *Driver) completed(allocator ipam.Status, given settings.Given) api.Status {
	s := d.config.Load().Plus(given)
	s.Pools = nil
	for _, use := range allocator.Pools { // The allocator has added the default pool for IPv6.
		s.Pools = append(s.Pools, use.Pool)
	}
	status := api.Status{
		Version:    d.cfg.Version,
		Agent:      d.agent.alive(),
		Settings:   s,
		Values:     d.values(),
		RangeFiles: []api.RangeFileUse{},
		Status:     allocator,
	}
	status.FilesFollowed = d.cfg.Deployment == api.HostProcess || status.Agent && d.agent.latest().ReadsFiles
	for _, f := range s.Files.Ranges {
		use := api.RangeFileUse{Path: f.Path, Ranges: len(f.Ranges), LeftOut: f.LeftOut, Notes: f.Notes, Problem: f.Problem}
		status.RangeFiles = append(status.RangeFiles, use)
	}
	if s.Err != nil {
		status.BadSetting = s.Err.Error()
		status.BadNames = s.Bad
	}
	if err := d.writeProblem(); err != nil {
		status.BadState = cmp.Or(status.BadState, err.Error())
	}
	if skipped := d.sampler.flowsSkipped.Load(); skipped != nil {
		status.Skipped = append(status.Skipped, *skipped)
	}
	return status
}

func (d *Driver) beginRepair(api.None) (token repair.Token, err error) {
	err = d.do(func(a *ipam.Allocator) { token = a.BeginRepair() })
	return token, err
}

// challenge returns the refusal for a pool request with api.ChallengeOption.
func (d *Driver) challenge(token repair.Token) error {
	var issued bool
	switch err := d.do(func(a *ipam.Allocator) { issued = a.Issued(token) }); {
	case err != nil:
		return err
	case issued:
		return codes.Refuse(codes.OwnChallenge, "safe-ipam answered its own check; no network is made")
	}
	return codes.Refuse(codes.OtherChallenge, "this check was begun with another safe-ipam")
}

// repair brings the state in line with dockerd's records. It first tries without the routes,
// since the agent makes one each minute, only a change depends on them, and they may be a million.
func (d *Driver) repair(req ipam.RepairRequest) ([]repair.Step, error) {
	interfaces, err := d.tracker.Interfaces()
	if err != nil {
		return nil, err
	}
	snap := &ipam.Snapshot{Snapshot: *interfaces}
	trial := req
	trial.DryRun = true
	steps, err := transact(d, func(a *ipam.Allocator) ([]repair.Step, error) {
		if steps, err := a.Repair(trial, snap); err != nil || req.DryRun || slices.ContainsFunc(steps, repair.Step.Changes) {
			return steps, err
		}
		return a.Repair(req, snap)
	})
	if !slices.ContainsFunc(steps, repair.Step.Changes) {
		return steps, err
	}
	query := func(a *ipam.Allocator, policy ipam.Policy) ipam.Query { return a.RepairQuery(policy, req) }
	if snap, err = d.snapshot(api.Asker{}, query); err != nil {
		return nil, err
	}
	steps, err = transact(d, func(a *ipam.Allocator) ([]repair.Step, error) { return a.Repair(req, snap) })
	for _, step := range steps {
		if step.Changes() && !req.DryRun {
			d.activity.repaired(step)
			d.log.Info("repair: " + step.String())
		}
	}
	return steps, err
}
