// Package repair carries the engine's records to the plugin. The plugin cannot
// fetch them itself: it starts before the Engine API answers, and never gets
// docker.sock.
package repair

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
)

// ErrOtherEngine means that the engine does not use the plugin. By its records,
// all that the plugin holds would look leaked.
var ErrOtherEngine = errors.New("this is not the plugin's engine")

// settle is the time for the engine to finish what it is in the middle of. It
// tells the plugin of a removal a moment before or after it records it.
const settle = time.Second

// Run repairs the plugin on socket, or only says what it would do.
func Run(ctx context.Context, plugin *control.Client, socket string, docker *engine.Engine, dryRun bool) ([]api.Step, error) {
	token, err := plugin.BeginRepair()
	if err != nil {
		return nil, err
	}
	networks, err := docker.Networks(ctx)
	if err != nil {
		return nil, err
	}
	ours, err := provenDrivers(ctx, docker, networks, socket, token)
	if err != nil {
		return nil, err
	}
	steps, err := plugin.Repair(request(token, networks, ours, true))
	if err != nil {
		return nil, err
	}

	if slices.ContainsFunc(steps, api.Step.Changes) {
		// Look again once what was under way at the start is recorded, and act once
		// what was under way during that look has reached the plugin's journal.
		time.Sleep(settle)
		if networks, err = docker.Networks(ctx); err != nil {
			return nil, err
		}
		time.Sleep(settle)
	}
	if ctx.Err() != nil {
		return nil, errors.New("interrupted; nothing was changed")
	}
	return plugin.Repair(request(token, networks, ours, dryRun))
}

// provenDrivers returns the driver names by which the engine reaches the plugin
// that issued token.
func provenDrivers(ctx context.Context, docker *engine.Engine, networks []engine.Network, socket string, token api.Token) ([]string, error) {
	installed, err := docker.Plugins(ctx)
	if err != nil {
		return nil, err
	}
	var names, proven []string
	for _, p := range installed {
		if p.Enabled {
			names = append(names, p.Name)
		}
	}
	names = append(names, strings.TrimSuffix(filepath.Base(socket), ".sock"), engine.DriverName)
	for i, name := range names {
		// The engine searches 15 s for an unknown name, so none is tried idly.
		used := slices.ContainsFunc(networks, func(n engine.Network) bool { return n.IPAMDriver == name })
		if slices.Contains(names[:i], name) || len(proven) > 0 && !used {
			continue
		}
		if docker.Challenge(ctx, name, token) {
			proven = append(proven, name)
		}
	}
	if len(proven) == 0 {
		return nil, fmt.Errorf("%w: no IPAM driver of %s leads to %s, so nothing was changed; point DOCKER_HOST or --socket at the right one",
			ErrOtherEngine, docker.Host(), socket)
	}
	return proven, nil
}

func request(token api.Token, networks []engine.Network, ours []string, dryRun bool) api.RepairRequest {
	req := api.RepairRequest{Token: token, DryRun: dryRun}
	for _, n := range networks {
		for _, s := range n.Subnets {
			switch {
			case n.IPAMDriver == engine.BuiltInDriver || n.Global:
			case slices.Contains(ours, n.IPAMDriver):
				req.Subnets = append(req.Subnets, s)
			default:
				req.Unsure = append(req.Unsure, s.Subnet)
			}
		}
	}
	return req
}
