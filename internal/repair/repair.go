// Package repair carries the engine's records to the plugin. The plugin cannot
// fetch them itself: it starts before the Engine API answers, and never gets
// docker.sock.
package repair

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
)

// A Repairer repairs one plugin from the records of one run of an engine. It is safe
// for concurrent use.
type Repairer struct {
	Plugin *control.Client
	// Socket is the plugin's. Its base is the bare driver name.
	Socket string
	Docker *engine.Engine
	// Unattended is as in api.RepairRequest.
	Unattended bool
	// OnProof, if set, hears in each run whether the engine uses the plugin.
	OnProof func(bool)

	mu       sync.Mutex // guards all below, for the length of a run
	proof    proof
	networks []string
	led      []engine.Network
}

// Run repairs the plugin, or only says what it would do.
func (r *Repairer) Run(ctx context.Context, dryRun bool) (steps []api.Step, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for range 3 {
		if steps, err = r.run(ctx, dryRun); err == nil || !strings.HasPrefix(err.Error(), api.RepairOvertaken) {
			break
		}
	}
	return steps, err
}

// Networks returns the names of the plugin's networks, as of the last run.
func (r *Repairer) Networks() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.networks
}

// Led returns the overlays of any driver, if the engine led their Swarm at the last run.
func (r *Repairer) Led() []engine.Network {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.led
}

func (r *Repairer) run(ctx context.Context, dryRun bool) ([]api.Step, error) {
	token, err := r.Plugin.BeginRepair()
	if err != nil {
		return nil, err
	}
	networks, err := r.Docker.Networks(ctx)
	if err != nil {
		return nil, err
	}
	ours, err := r.provenDrivers(ctx, networks, token)
	if r.OnProof != nil && (err == nil || errors.Is(err, ErrOtherEngine)) {
		r.OnProof(err == nil)
	}
	if err != nil {
		return nil, err
	}
	req := r.request(ctx, token, networks, ours)
	steps, err := r.Plugin.Repair(req)
	if err == nil && slices.ContainsFunc(steps, func(s api.Step) bool { return s.Changes() || s.Doubled }) {
		networks, err = r.lookAgain(ctx, networks, ours, steps)
		req = r.request(ctx, token, networks, ours)
	}
	if ctx.Err() != nil {
		return nil, errors.New("interrupted; nothing was changed")
	}
	if err != nil {
		return nil, err
	}

	r.networks, r.led = nil, nil
	for _, n := range networks {
		if slices.Contains(ours, n.IPAMDriver) {
			r.networks = append(r.networks, n.Name)
		}
		if n.Global && req.Swarm != nil && req.Swarm.Leader {
			r.led = append(r.led, n)
		}
	}
	req.DryRun = dryRun
	return r.Plugin.Repair(req)
}

// lookAgain reads all endpoints of the networks that the steps are about. It does so
// once what was under way at the start is recorded, and returns once what was under way
// during the reading has reached the plugin's journal.
func (r *Repairer) lookAgain(ctx context.Context, first []engine.Network, ours []string, steps []api.Step) ([]engine.Network, error) {
	// The others keep their first record, so that nothing is freed on a glance.
	sound := map[string]engine.Network{}
	for _, n := range first {
		if !slices.ContainsFunc(n.Subnets, func(s api.EngineSubnet) bool {
			return slices.ContainsFunc(steps, func(step api.Step) bool { return api.CouldBe(s.Subnet, step.Subnet) })
		}) {
			sound[n.ID] = n
		}
	}
	if err := r.settle(ctx); err != nil {
		return nil, err
	}
	networks, err := r.Docker.Inspected(ctx, func(n engine.Network) bool { return sound[n.ID].ID == "" && slices.Contains(ours, n.IPAMDriver) })
	if err != nil {
		return nil, err
	}
	for i, n := range networks {
		if record, ok := sound[n.ID]; ok {
			networks[i] = record
		}
	}
	return networks, r.settle(ctx)
}

// settle waits for the work on containers. The pause is for endpoints that have none.
func (r *Repairer) settle(ctx context.Context) error {
	time.Sleep(time.Second)
	return r.Docker.Settle(ctx)
}

// request returns that for a dry run.
func (r *Repairer) request(ctx context.Context, token api.Token, networks []engine.Network, ours []string) api.RepairRequest {
	req := api.RepairRequest{Token: token, DryRun: true, Unattended: r.Unattended}
	req.Swarm, _ = r.Docker.SwarmRecords(ctx, networks, ours) // A Swarm with no leader must not hold up the rest.
	for _, n := range networks {
		for _, s := range n.Subnets {
			switch {
			case n.IPAMDriver == engine.BuiltInDriver:
			case n.Global && len(s.InUse) == 0: // A manager also lists those of which it has no part.
			case slices.Contains(ours, n.IPAMDriver):
				req.Subnets = append(req.Subnets, s)
			default:
				req.Unsure = append(req.Unsure, s.Subnet)
			}
		}
	}
	return req
}
