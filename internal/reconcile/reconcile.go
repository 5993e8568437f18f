// Package reconcile keeps the driver and dockerd in step, for the repair command, doctor
// and the agent alike. It carries dockerd's records to the driver, which cannot fetch them:
// it starts before the Engine API answers, and never gets docker.sock.
package reconcile

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
)

// A Reconciler works on one plugin and one run of a dockerd. It is safe for concurrent use.
type Reconciler struct {
	Plugin *client.Client
	// Socket is the plugin's. Its base is the bare driver name.
	Socket string
	Docker *docker.Client
	// Unattended is as in api.RepairRequest.
	Unattended bool
	// Wrapped says that wrap has started both the plugin and dockerd, so that its bare name needs no proof.
	Wrapped bool
	// OnProof, if set, hears in each repair whether dockerd uses the plugin.
	OnProof func(bool)

	mu    sync.Mutex // guards proof, for the length of a repair
	proof proof
}

// A Result is the outcome of a repair.
type Result struct {
	DryRun bool          `json:"dry_run"`
	Steps  []repair.Step `json:"steps"`
	// ours holds the plugin's networks, and led the overlays of any driver if dockerd leads their Swarm.
	ours, led docker.Networks
}

// Repair repairs the plugin, or only says what it would do.
func (r *Reconciler) Repair(ctx context.Context, dryRun bool) (Result, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	result, err := r.persist(ctx, dryRun, false)
	if err != nil || dryRun || !slices.ContainsFunc(result.Steps, func(s repair.Step) bool { return s.Suspended }) {
		return result, err
	}
	earlier := slices.DeleteFunc(result.Steps, func(s repair.Step) bool { return !s.Changes() || s.Suspended })
	if result, err = r.persist(ctx, false, true); err == nil {
		err = r.Docker.RetryAllocations(ctx) // for the tasks that have waited
	}
	result.Steps = append(earlier, result.Steps...)
	return result, err
}

// persist begins again if the driver has restarted, or another repair has come between.
func (r *Reconciler) persist(ctx context.Context, dryRun, replayNodes bool) (Result, error) {
	const pause = time.Millisecond // The next try need not wait.
	return retry.DoValue(context.WithoutCancel(ctx), retry.WithMaxRetries(2, retry.NewConstant(pause)),
		func(context.Context) (Result, error) {
			result, err := r.repair(ctx, dryRun, replayNodes)
			if codes.Of(err) == codes.RepairOvertaken {
				err = retry.RetryableError(err)
			}
			return result, err
		})
}

// DryRun returns the steps that a repair would take.
func (r *Reconciler) DryRun(ctx context.Context) ([]repair.Step, error) {
	result, err := r.Repair(ctx, true)
	return result.Steps, err
}

func (r *Reconciler) repair(ctx context.Context, dryRun, replayNodes bool) (result Result, _ error) {
	token, err := client.Call(ctx, r.Plugin, api.BeginRepairMethod, api.None{})
	if err == nil && replayNodes {
		err = r.Docker.ReplayNodes(ctx)
	}
	if err != nil {
		return result, err
	}
	networks, err := r.Docker.Networks(ctx)
	if err != nil {
		return result, err
	}
	ours, err := r.provenDrivers(ctx, networks, token)
	if r.OnProof != nil && (err == nil || errors.Is(err, ErrOtherEngine)) {
		r.OnProof(err == nil)
	}
	if err != nil {
		return result, err
	}
	req := r.request(ctx, token, networks, ours)
	steps, err := client.Call(ctx, r.Plugin, api.RepairMethod, req)
	if err == nil && slices.ContainsFunc(steps, func(s repair.Step) bool { return s.Changes() || s.Doubled }) {
		networks, err = r.lookAgain(ctx, networks, ours, steps)
		req = r.request(ctx, token, networks, ours)
	}
	if ctx.Err() != nil {
		return result, errors.New("interrupted; nothing was changed")
	}
	if err != nil {
		return result, err
	}
	result.ours = networks.Where(func(n docker.Network) bool { return slices.Contains(ours, n.IPAMDriver()) })
	if req.Swarm != nil && req.Swarm.Leader {
		result.led = networks.Where(docker.Network.Global)
		req.Swarm.NodesReplayed = replayNodes
	}
	req.DryRun = dryRun
	result.DryRun = dryRun
	result.Steps, err = client.Call(context.WithoutCancel(ctx), r.Plugin, api.RepairMethod, req)
	return result, err
}

// lookAgain reads all endpoints of the networks that the steps are about. It does so
// once what was under way at the start is recorded, and returns once what was under way
// meanwhile has reached the plugin's journal.
func (r *Reconciler) lookAgain(ctx context.Context, first docker.Networks, ours []string, steps []repair.Step) (docker.Networks, error) {
	// The others keep their first record, so that nothing is freed on a glance.
	sound := map[string]docker.Network{}
	for _, n := range first {
		if !slices.ContainsFunc(n.Subnets, func(s ipam.NetworkSubnet) bool {
			return slices.ContainsFunc(steps, func(step repair.Step) bool { return ipam.CouldBe(s.Subnet, step.Subnet) })
		}) {
			sound[n.ID] = n
		}
	}
	if err := r.settle(ctx); err != nil {
		return nil, err
	}
	networks, err := r.Docker.Inspected(ctx, func(n docker.Network) bool {
		return sound[n.ID].ID == "" && slices.Contains(ours, n.IPAMDriver())
	})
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
func (r *Reconciler) settle(ctx context.Context) error {
	const pause = time.Second
	time.Sleep(pause)
	return r.Docker.Settle(ctx)
}

// request returns the request for a dry run.
func (r *Reconciler) request(ctx context.Context, token repair.Token, networks docker.Networks, ours []string) ipam.RepairRequest {
	req := ipam.RepairRequest{Token: token, DryRun: true, Unattended: r.Unattended}
	req.Swarm, _ = r.Docker.SwarmRecords(ctx, networks, ours) // A Swarm with no leader must not hold up the rest.
	for _, n := range networks {
		for _, s := range n.Subnets {
			switch {
			case n.IPAMDriver() == docker.BuiltInDriver:
			case n.Global() && len(s.InUse) == 0: // A manager also lists the overlays of which it has no part.
			case slices.Contains(ours, n.IPAMDriver()):
				req.Subnets = append(req.Subnets, s)
			default:
				req.Unsure = append(req.Unsure, s.Subnet)
			}
		}
	}
	return req
}

// ErrOtherEngine means that dockerd does not use the plugin. By its records,
// all that the plugin holds would look leaked.
var ErrOtherEngine = codes.Refuse(codes.Declined, "this is not the plugin's engine")

// A proof holds the outcome of each challenge, for one run of the plugin. Each leaves
// an error in dockerd's log, so none is repeated idly.
type proof struct {
	instance string
	leads    map[string]bool      // the driver names that lead to the plugin
	failed   map[string]time.Time // and when each of the others was tried
}

// provenDrivers returns the driver names by which dockerd reaches the plugin
// that issued token.
func (r *Reconciler) provenDrivers(ctx context.Context, networks docker.Networks, token repair.Token) ([]string, error) {
	activity, err := r.Plugin.Activity(ctx)
	if err != nil {
		return nil, err
	}
	if r.proof.leads == nil || r.proof.instance != activity.Instance {
		r.proof = proof{activity.Instance, map[string]bool{}, map[string]time.Time{}}
	}
	if r.Wrapped && r.Socket == client.DefaultSocket {
		r.proof.leads[docker.DriverName] = true
	}
	installed, err := r.Docker.Plugins(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, p := range installed {
		if p.Enabled {
			names = append(names, p.Name)
		}
	}
	if err := r.challenge(ctx, names, networks, token); err != nil {
		return nil, err
	}
	// Any dockerd on this host finds the bare name. A managed plugin belongs to one.
	if len(r.proof.leads) > 0 || !r.Unattended || !activity.Managed {
		if err := r.challenge(ctx, []string{
			strings.TrimSuffix(filepath.Base(r.Socket), ".sock"), docker.DriverName,
		}, networks, token); err != nil {
			return nil, err
		}
	}
	if len(r.proof.leads) == 0 {
		return nil, fmt.Errorf(
			"%w: no IPAM driver of %s leads to %s, so nothing was changed; point DOCKER_HOST or --socket at the right one",
			ErrOtherEngine, r.Docker.Target.Host(), r.Socket)
	}
	return slices.Collect(maps.Keys(r.proof.leads)), nil
}

func (r *Reconciler) challenge(ctx context.Context, names []string, networks docker.Networks, token repair.Token) error {
	const tryAgain = 10 * time.Minute
	for _, name := range names {
		// dockerd searches 15 s for an unknown name, so none is tried idly.
		used := slices.ContainsFunc(networks, func(n docker.Network) bool { return n.IPAMDriver() == name })
		if r.proof.leads[name] || time.Since(r.proof.failed[name]) < tryAgain || len(r.proof.leads) > 0 && !used {
			continue
		}
		leads, err := r.Docker.Challenge(ctx, name, token)
		if err != nil {
			return err
		}
		if leads {
			r.proof.leads[name] = true
			continue
		}
		// Our own plugin disowns the token too, if it has restarted since.
		if _, err := client.Call(ctx, r.Plugin, api.RepairMethod, ipam.RepairRequest{Token: token, DryRun: true}); err != nil {
			return err
		}
		r.proof.failed[name] = time.Now()
	}
	return nil
}
