package service

import (
	"errors"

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
		status, err = New(s.settings, "", s.log).Status()
		status.BadState = problem
	}
	if skipped := s.sampler.flowsSkipped.Load(); skipped != nil {
		status.Skipped = append(status.Skipped, *skipped)
	}
	return status, err
}
