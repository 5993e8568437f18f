package plugin

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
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
	return onHost(d, queryFor(), func(a *ipam.Allocator, snap *host.Snapshot) api.Verdict { return a.Pick(req, snap) })
}

// Check implements api.Advisor.
func (d *Driver) Check(pins []api.Pin) ([]api.Verdict, error) {
	verdicts, requests := make([]api.Verdict, len(pins)), make([]ipam.Request, len(pins))
	for i, pin := range pins {
		var err error
		if requests[i], err = ipam.ParsePin(pin); err != nil {
			verdicts[i].Refusal = err.Error()
		}
	}
	return onHost(d, queryFor(requests...), func(a *ipam.Allocator, snap *host.Snapshot) []api.Verdict {
		for i, req := range requests {
			if verdicts[i].Refusal == "" {
				verdicts[i] = a.Check(req, snap)
			}
		}
		return verdicts
	})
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
	verdict, err := onHost(d, query, func(a *ipam.Allocator, snap *host.Snapshot) api.Verdict {
		return a.Authorize(pins, asked.Automatic, snap)
	})
	if verdict.Refusal != "" {
		d.activity.refused(verdict.Code)
	}
	return verdict, err
}

// Status implements api.Advisor. It answers even when the state cannot be read,
// because that is when people ask.
func (d *Driver) Status() (api.Status, error) {
	everything := func(a *ipam.Allocator, s settings.Settings) host.Query {
		query := a.SampleQuery(s)
		query.Elsewhere = 256
		return query
	}
	status, err := onHost(d, everything, (*ipam.Allocator).Status)
	if api.CodeOf(err) == api.BadState {
		problem := err.Error()
		status, err = StandIn(settings.Start{Values: d.config.Load().stored.InForce()}).Status()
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
	snap.Obstacles, snap.Bulk = slices.Clip(snap.Obstacles), slices.Clip(snap.Bulk)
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

// An activity counts what the driver has done, for the agent and the metrics.
type activity struct {
	stopping chan struct{}

	mu      sync.Mutex // guards all below, and is never held while waiting
	now     api.Activity
	freed   map[netip.Addr]bool
	changed chan struct{} // closed and replaced when the cursor moves
}

// note makes a change under the lock, and wakes those who wait for one.
func (a *activity) note(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	a.now.Changes++
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *activity) revise() {
	a.note(func() { a.now.Revision++ })
}

func (a *activity) refused(code api.Code) {
	if !slices.Contains(api.RefusalCodes(), code) {
		code = api.BadRequest
	}
	a.note(func() { a.now.Refusals[code]++ })
}

func (a *activity) repaired(step api.Step) {
	const maxFreed = 4096
	a.note(func() {
		if a.now.Repairs++; step.Action == api.Free && step.Address.IsValid() {
			if len(a.freed) == maxFreed {
				clear(a.freed)
			}
			a.freed[step.Address] = true
		}
	})
}

func (a *activity) given(addr netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.freed, addr)
}

// read returns a copy of the counts, and a channel that is closed when they change.
func (a *activity) read() (api.Activity, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.now
	now.Refusals, now.Freed = maps.Clone(now.Refusals), slices.Collect(maps.Keys(a.freed))
	return now, a.changed
}

// awaitActivity says what the driver has done since it started, once that is news to the caller.
func (d *Driver) awaitActivity(req api.ActivityRequest) (api.Activity, error) {
	if req.Agent != nil {
		d.agent.start.Store(req.Agent)
		d.agent.heard.Store(new(time.Now()))
		d.agentStartedWith(*req.Agent)
	}
	now, changed := d.activity.read()
	if now.Cursor == req.After {
		select {
		case <-changed:
		case <-d.activity.stopping:
		case <-time.After(api.ActivityWait):
		}
		now, _ = d.activity.read()
	}
	now.Version, now.Managed, now.Installation = d.cfg.Version, d.cfg.Alias != "", d.cfg.Installation
	now.Settings = d.config.Load().stored.InForce()
	return now, nil
}

// agentNews holds what the agent has said. Each is nil until it has.
type agentNews struct {
	heard   atomic.Pointer[time.Time]
	start   atomic.Pointer[settings.Start]
	foreign atomic.Pointer[[]api.ForeignSubnet]
}

// alive reports whether there is an agent to keep the news true.
func (n *agentNews) alive() bool {
	heard := n.heard.Load()
	return heard != nil && time.Since(*heard) < 30*time.Second
}

// setForeign replaces the list of the subnets of other IPAM drivers' networks.
func (d *Driver) setForeign(subnets []api.ForeignSubnet) (none api.None, _ error) {
	var serving []netip.Addr
	for _, f := range subnets {
		if !f.Subnet.IsValid() {
			return none, errors.New("a network has no subnet in this request, so nothing was changed")
		}
		serving = append(serving, slices.DeleteFunc(f.Serving, func(addr netip.Addr) bool { return !f.Subnet.Contains(addr) })...)
	}
	d.agent.foreign.Store(&subnets)
	return none, d.do(func(a *ipam.Allocator) { a.NoteServing(serving) })
}

// addForeign adds to a snapshot the networks that no address of the host shows.
//
// The list is a moment old, and a network that has just been removed must refuse no
// pin. So one with a bridge counts only while the bridge is there, and one without
// only keeps automatic blocks away.
func (n *agentNews) addForeign(snap *host.Snapshot) *host.Snapshot {
	foreign := n.foreign.Load()
	if foreign == nil || !n.alive() {
		return snap
	}

	exists, shown := map[string]bool{}, map[host.Address]bool{}
	for _, l := range snap.Links {
		exists[l.Name] = true
	}
	for _, own := range snap.Addresses {
		shown[host.Address{Subnet: own.Subnet, Link: own.Link}] = true
	}
	for _, f := range *foreign {
		switch {
		case f.Overlay:
			snap.Overlays = append(snap.Overlays, f.Subnet)
		case f.Bridge == "":
			snap.Bulk = append(snap.Bulk, f.Subnet)
		case exists[f.Bridge] && !shown[host.Address{Subnet: f.Subnet, Link: f.Bridge}]:
			snap.Obstacles = append(snap.Obstacles, host.Obstacle{Prefix: f.Subnet, Kind: host.KindInterface, Link: f.Bridge, Container: true})
		}
	}
	return snap
}
