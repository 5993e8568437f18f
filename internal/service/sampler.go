package service

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/job"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// A sampler watches the host in the background, to feed the memory and the
// tracker and to warn of collisions. No request waits for it.
//
// An event only prompts a fresh reading. Flows have a job of their own, because
// they change all the time and the rest of the host does not.
type sampler struct {
	svc         *Service
	host, flows *job.Job

	latest       atomic.Pointer[host.Snapshot] // for whoever can do with a recent one
	flowsSkipped atomic.Pointer[string]
	collisions   collisionLog // the host job's own
}

// Sample loads the state, and then samples the host until ctx ends.
func (s *Service) Sample(ctx context.Context) {
	context.AfterFunc(ctx, func() { close(s.activity.stopping) })
	if err := s.with(func(*ipam.Allocator) error { return nil }); err != nil {
		s.log.Error(err)
	}
	var wg sync.WaitGroup
	wg.Go(func() { s.sampler.host.Run(ctx, s.guarded(s.sampler.sampleHost)) })
	wg.Go(func() { s.sampler.flows.Run(ctx, s.guarded(s.sampler.sampleFlows)) })
	wg.Go(func() { s.sampler.watchInterfaces(ctx) })
	wg.Go(func() { s.sampler.watchFlows(ctx) })
	wg.Wait()
	// Another driver's network may have come and gone since the last sample.
	_ = s.record(func(*ipam.Allocator) error { return nil })
}

// record runs observe under the lock, and sees that the tracker's news is stored
// even if the allocator has none.
func (s *Service) record(observe func(*ipam.Allocator) error) error {
	return s.with(func(a *ipam.Allocator) error {
		if err := observe(a); err != nil {
			return err
		}
		return s.commit(state.Change{})
	})
}

// guarded keeps a failure or a panic in a sample from mattering to anything else.
func (s *Service) guarded(sample func(context.Context) error) func(context.Context) {
	var last string
	return func(ctx context.Context) {
		defer func() {
			if cause := recover(); cause != nil {
				s.log.Errorf("sampling the host panicked: %v", cause)
			}
		}()
		if err := sample(ctx); err == nil {
			last = ""
		} else if err.Error() != last {
			last = err.Error()
			s.log.Warnf("a sample of the host was skipped: %v", err)
		}
	}
}

func (s *sampler) watchInterfaces(ctx context.Context) {
	for ctx.Err() == nil {
		err := routes.WatchInterfaces(ctx, func(e host.Event) {
			if s.svc.tracker.Notice(e) {
				s.host.Kick()
			}
		})
		s.svc.log.WithError(err).Debug("the subscription to interface changes ended")
		s.host.Kick() // So that sampling goes on even if subscribing never works.
		job.Sleep(ctx, time.Second)
	}
}

// watchFlows has flows sampled when some have come or gone: a range is best known
// before the next network is made, and a UDP flow lasts only 30 s.
func (s *sampler) watchFlows(ctx context.Context) {
	for count := routes.FlowCount(); ctx.Err() == nil; job.Sleep(ctx, 2*time.Second) {
		if now := routes.FlowCount(); now != count {
			count = now
			s.flows.Kick()
		}
	}
}

func (s *sampler) sampleHost(ctx context.Context) error {
	// Listening starts before the reading, so that no change falls between them.
	routes.OnNextChange(ctx, func(err error) {
		if err != nil {
			s.svc.log.WithError(err).Debug("the subscription to route changes ended")
		}
		s.host.Kick()
	})
	reading, known, err := s.svc.read((*ipam.Allocator).SampleFocus)
	if err != nil {
		s.host.Kick()
		return err
	}
	snap := s.svc.tracker.Learn(reading, known)
	s.latest.Store(snap)
	s.flows.Kick()

	// A subnet granted since the reading began may lie where a network then still was.
	var networks []ipam.Network
	err = s.svc.record(func(a *ipam.Allocator) error {
		networks = a.Networks(known.Subnets, snap)
		return a.Observe(snap)
	})
	if err == nil || networks != nil {
		s.collisions.update(s.svc.log, collisions(networks, snap))
	}
	return err
}

func (s *sampler) sampleFlows(context.Context) error {
	snap := s.latest.Load()
	if snap == nil {
		return nil // The first sample of the host asks again.
	}
	var known host.Known
	focus, err := ask(s.svc, func(a *ipam.Allocator) (host.Focus, error) {
		known.Subnets = a.ContainerSubnets()
		return a.SampleFocus(snap.Settings), nil
	})
	if err != nil {
		return err
	}
	outsiders, err := s.svc.tracker.LearnFlows(snap, known, ranges.Of(focus.Areas...), routes.Flows)
	if err != nil {
		err = fmt.Errorf("tracked flows: %w", err)
		s.flowsSkipped.Store(new(err.Error()))
		return err
	}
	s.flowsSkipped.Store(nil)
	return s.svc.record(func(a *ipam.Allocator) error { return a.ObserveFlows(outsiders, snap) })
}
