package service

import (
	"crypto/rand"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/api"
)

// An activity counts what the driver has done, for the agent and the metrics.
type activity struct {
	instance string

	mu                sync.Mutex // guards all below, and is never held while waiting
	revision, repairs uint64
	refusals          map[api.Code]uint64
	freed             map[netip.Addr]bool
}

func newActivity() *activity {
	return &activity{instance: rand.Text(), refusals: map[api.Code]uint64{}, freed: map[netip.Addr]bool{}}
}

func (a *activity) revise() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.revision++
}

func (a *activity) repaired(step api.Step) {
	const maxFreed = 4096
	a.mu.Lock()
	defer a.mu.Unlock()
	a.repairs++
	if step.Action == api.Free && step.Address.IsValid() {
		if len(a.freed) == maxFreed {
			clear(a.freed)
		}
		a.freed[step.Address] = true
	}
}

func (a *activity) given(addr netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.freed, addr)
}

// Refused counts the refusal of one of Docker's calls.
func (s *Service) Refused(err error) {
	code := api.BadRequest
	if refusal, ok := errors.AsType[api.Refusal](err); ok {
		code = refusal.Code
	} else if errors.As(err, new(stateError)) {
		code = api.BadState
	}
	s.activity.mu.Lock()
	defer s.activity.mu.Unlock()
	s.activity.refusals[code]++
}

// Pulse says what the driver has done since it started.
func (s *Service) Pulse(req api.PulseRequest) api.Pulse {
	if req.Agent != nil {
		s.agent.heardFrom(*req.Agent)
		s.agentStartedWith(*req.Agent)
	}
	a := s.activity
	a.mu.Lock()
	defer a.mu.Unlock()
	return api.Pulse{
		Instance: a.instance, Version: s.cfg.Version, Managed: s.cfg.Managed, Installation: s.cfg.Installation,
		Revision: a.revision, Refusals: maps.Clone(a.refusals), Repairs: a.repairs, Freed: slices.Collect(maps.Keys(a.freed)),
		Settings: s.config.Load().stored.InForce(),
	}
}
