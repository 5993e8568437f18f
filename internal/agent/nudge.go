package agent

import (
	"context"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
)

// A chance is a reason to think that what a Swarm could not allocate would now succeed: the
// driver has come back, or its settings have changed while an overlay has no subnet.
type chance struct {
	instance string
	revision uint64
}

// nudge has a leader try again, once for each chance.
func (s *session) nudge(ctx context.Context) error {
	overlays := s.repairer.Led()
	empty := slices.ContainsFunc(overlays, engine.Network.Unallocated)
	if !empty && !slices.ContainsFunc(overlays, func(n engine.Network) bool { return n.IPAMDriver != engine.BuiltInDriver }) {
		return nil
	}
	pulse, err := s.driver.Pulse(api.PulseRequest{})
	now := chance{pulse.Instance, pulse.Revision}
	if err != nil || now.instance == s.nudged.instance && (!empty || now == s.nudged) {
		return err
	}
	if err = s.docker.Nudge(ctx); err == nil {
		s.nudged = now
		s.healing.KickAfter(api.Grace) // By then the calls that waited for the driver have been made, and some for nothing.
	}
	return err
}
