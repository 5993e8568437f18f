package service

import (
	"errors"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
)

// Pick implements api.Advisor.
func (s *Service) Pick(req api.PickRequest) (api.Verdict, error) {
	return onHost(s, focusOn(), func(a *ipam.Allocator, snap *host.Snapshot) (api.Verdict, error) { return a.Pick(req, snap), nil })
}

// Check implements api.Advisor.
func (s *Service) Check(pins []api.Pin) ([]api.Verdict, error) {
	verdicts, requests := make([]api.Verdict, len(pins)), make([]ipam.Request, len(pins))
	for i, pin := range pins {
		var err error
		if requests[i], err = ipam.ParsePin(pin); err != nil {
			verdicts[i].Refusal = err.Error()
		}
	}
	return onHost(s, focusOn(requests...), func(a *ipam.Allocator, snap *host.Snapshot) ([]api.Verdict, error) {
		for i, req := range requests {
			if verdicts[i].Refusal == "" {
				verdicts[i] = a.Check(req, snap)
			}
		}
		return verdicts, nil
	})
}

// Status implements api.Advisor. It answers even when the state cannot be read,
// because that is when people ask.
func (s *Service) Status() (api.Status, error) {
	everything := func(a *ipam.Allocator, s settings.Settings) host.Focus {
		focus := a.SampleFocus(s)
		focus.Elsewhere = 256
		return focus
	}
	status, err := onHost(s, everything, func(a *ipam.Allocator, snap *host.Snapshot) (api.Status, error) { return a.Status(snap), nil })
	if errors.As(err, new(stateError)) {
		problem := err.Error()
		status, err = New(Config{Start: settings.Start{Values: s.config.Load().stored.InForce()}}, s.log).Status()
		status.BadState = problem
	}
	return s.completed(status), err
}

// Sampled is Status as of the last sample, and so reads no routes. Of the obstacles it
// lists only the peers, which no later reading can tell from containers.
func (s *Service) Sampled() (api.Status, error) {
	latest := s.sampler.latest.Load()
	if latest == nil {
		return s.Status()
	}
	snap := *latest
	snap.Obstacles, snap.Bulk = slices.Clip(snap.Obstacles), slices.Clip(snap.Bulk)
	status, err := ask(s, func(a *ipam.Allocator) (api.Status, error) {
		snap.Settings = a.Focus(s.config.Load().Settings).Settings
		return a.Status(s.agent.addForeign(&snap)), nil
	})
	if err != nil {
		return s.Status()
	}
	status.Obstacles = slices.DeleteFunc(status.Obstacles, func(o host.Obstacle) bool { return o.Kind != host.KindPeer })
	return s.completed(status), nil
}

// completed adds what the allocator does not know.
func (s *Service) completed(status api.Status) api.Status {
	status.Version, status.Agent, status.Values = s.cfg.Version, s.agent.alive(), s.values()
	if skipped := s.sampler.flowsSkipped.Load(); skipped != nil {
		status.Skipped = append(status.Skipped, *skipped)
	}
	return status
}
