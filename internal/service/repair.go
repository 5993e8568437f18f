package service

import (
	"errors"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
)

// EngineStarted notes the engine's greeting.
func (s *Service) EngineStarted() {
	_ = s.with(func(a *ipam.Allocator) error { a.EngineStarted(); return nil })
}

// Challenge returns the refusal for a pool request with api.ChallengeOption.
func (s *Service) Challenge(token api.Token) error {
	return s.with(func(a *ipam.Allocator) error {
		if a.Issued(token) {
			return errors.New(api.ChallengeAnswer)
		}
		return errors.New(api.ChallengeStranger)
	})
}

// BeginRepair issues the token for a repair.
func (s *Service) BeginRepair() (api.Token, error) {
	return ask(s, func(a *ipam.Allocator) (api.Token, error) { return a.BeginRepair(), nil })
}

// Repair brings the state in line with the engine's records.
func (s *Service) Repair(req api.RepairRequest) ([]api.Step, error) {
	steps, err := s.repairWithoutRoutes(req)
	if errors.Is(err, errNeedsRoutes) {
		focus := func(_ *ipam.Allocator, s settings.Settings) host.Focus { return ipam.RepairFocus(req, s) }
		steps, err = onHost(s, focus, func(a *ipam.Allocator, snap *host.Snapshot) ([]api.Step, error) { return s.repair(a, req, snap) })
	}
	return steps, err
}

var errNeedsRoutes = errors.New("this repair needs the routes")

// repairWithoutRoutes makes a repair that has nothing to mend, as the agent's has
// each minute. Only what is mended depends on the routes, and they may be a million.
func (s *Service) repairWithoutRoutes(req api.RepairRequest) ([]api.Step, error) {
	snap, err := s.interfaces()
	if err != nil {
		return nil, err
	}
	trial := req
	trial.DryRun = true
	return ask(s, func(a *ipam.Allocator) ([]api.Step, error) {
		steps, err := a.Repair(trial, snap)
		switch {
		case slices.ContainsFunc(steps, api.Step.Changes):
			return nil, errNeedsRoutes
		case err != nil || req.DryRun:
			return steps, err
		}
		return s.repair(a, req, snap)
	})
}

func (s *Service) repair(a *ipam.Allocator, req api.RepairRequest, snap *host.Snapshot) ([]api.Step, error) {
	steps, err := a.Repair(req, snap)
	for _, step := range steps {
		if step.Changes() && !req.DryRun {
			s.activity.repaired(step)
			s.log.Info("repair: " + step.String())
		}
	}
	return steps, err
}
