package service

import (
	"crypto/rand"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/api"
)

// An activity counts what the driver has done, for the agent and the metrics.
type activity struct {
	stopping chan struct{}

	mu                sync.Mutex // guards all below, and is never held while waiting
	mark              api.Mark
	changed           chan struct{} // closed and replaced when the mark changes
	revision, repairs uint64
	refusals          map[api.Code]uint64
	freed             map[netip.Addr]bool
}

func newActivity() *activity {
	return &activity{
		stopping: make(chan struct{}), mark: api.Mark{Instance: rand.Text()}, changed: make(chan struct{}),
		refusals: map[api.Code]uint64{}, freed: map[netip.Addr]bool{},
	}
}

// note makes a change under the lock, and wakes those who wait for news.
func (a *activity) note(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	a.mark.News++
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *activity) awaitNews(after api.Mark) {
	a.mu.Lock()
	mark, changed := a.mark, a.changed
	a.mu.Unlock()
	if mark == after {
		select {
		case <-changed:
		case <-a.stopping:
		case <-time.After(api.PulseWait):
		}
	}
}

func (a *activity) revise() {
	a.note(func() { a.revision++ })
}

func (a *activity) repaired(step api.Step) {
	const maxFreed = 4096
	a.note(func() {
		if a.repairs++; step.Action == api.Free && step.Address.IsValid() {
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

// Refused counts the refusal of one of Docker's calls.
func (s *Service) Refused(err error) {
	code := api.BadRequest
	if refusal, ok := errors.AsType[api.Refusal](err); ok {
		code = refusal.Code
	} else if errors.As(err, new(stateError)) {
		code = api.BadState
	}
	s.activity.note(func() { s.activity.refusals[code]++ })
}

// Pulse says what the driver has done since it started.
func (s *Service) Pulse(req api.PulseRequest) api.Pulse {
	if req.Agent != nil {
		s.agent.heardFrom(*req.Agent)
		s.agentStartedWith(*req.Agent)
	}
	a := s.activity
	a.awaitNews(req.After)
	a.mu.Lock()
	defer a.mu.Unlock()
	return api.Pulse{
		Mark: a.mark, Version: s.cfg.Version, Managed: s.cfg.Managed, Installation: s.cfg.Installation,
		Revision: a.revision, Refusals: maps.Clone(a.refusals), Repairs: a.repairs, Freed: slices.Collect(maps.Keys(a.freed)),
		Settings: s.config.Load().stored.InForce(),
	}
}
