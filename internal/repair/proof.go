package repair

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
)

// ErrOtherEngine means that the engine does not use the plugin. By its records,
// all that the plugin holds would look leaked.
var ErrOtherEngine = errors.New("this is not the plugin's engine")

// A proof holds the outcome of each challenge, for one run of the plugin. Each leaves
// an error in dockerd's log, so none is repeated idly.
type proof struct {
	instance string
	leads    map[string]bool      // the driver names that lead to the plugin
	failed   map[string]time.Time // and when each of the others was tried
}

// provenDrivers returns the driver names by which the engine reaches the plugin
// that issued token.
func (r *Repairer) provenDrivers(ctx context.Context, networks []engine.Network, token api.Token) ([]string, error) {
	pulse, err := r.Plugin.Pulse(api.PulseRequest{})
	if err != nil && r.Unattended { // A person may be repairing an older plugin.
		return nil, err
	}
	if r.proof.leads == nil || r.proof.instance != pulse.Instance {
		r.proof = proof{pulse.Instance, map[string]bool{}, map[string]time.Time{}}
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
	// Any engine on this host finds the bare name. A managed plugin belongs to one.
	if len(r.proof.leads) > 0 || !r.Unattended || !pulse.Managed {
		if err := r.challenge(ctx, []string{strings.TrimSuffix(filepath.Base(r.Socket), ".sock"), engine.DriverName}, networks, token); err != nil {
			return nil, err
		}
	}
	if len(r.proof.leads) == 0 {
		return nil, fmt.Errorf("%w: no IPAM driver of %s leads to %s, so nothing was changed; point DOCKER_HOST or --socket at the right one",
			ErrOtherEngine, r.Docker.Host(), r.Socket)
	}
	return slices.Collect(maps.Keys(r.proof.leads)), nil
}

func (r *Repairer) challenge(ctx context.Context, names []string, networks []engine.Network, token api.Token) error {
	const tryAgain = 10 * time.Minute
	for _, name := range names {
		// The engine searches 15 s for an unknown name, so none is tried idly.
		used := slices.ContainsFunc(networks, func(n engine.Network) bool { return n.IPAMDriver == name })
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
		if _, err := r.Plugin.Repair(api.RepairRequest{Token: token, DryRun: true}); err != nil {
			return err
		}
		r.proof.failed[name] = time.Now()
	}
	return nil
}
