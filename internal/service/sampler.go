package service

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// A sampler watches the host in the background, to feed the memory and to warn
// of collisions. No request depends on it.
//
// Its three jobs differ a thousandfold in cost. Listing a million routes takes
// a second, so that is done rarely; until then, routes that were announced are
// added to the last listing, and so are noticed at once.
type sampler struct {
	svc                  *Service
	table, survey, flows *job

	latest       atomic.Pointer[host.Snapshot]
	flowsSkipped atomic.Pointer[string]
	collisions   collisionLog // the survey job's own

	mu        sync.Mutex   // guards all below
	announced []host.Route // for the next survey
	// listed holds the obstacles of the last listing, and added those announced
	// since it began, by the number of listings begun before.
	listed   []host.Obstacle
	added    map[host.Obstacle]int
	listings int
}

const maxAnnounced = 1 << 14 // Any more wait for the next listing.

func newSampler(svc *Service) *sampler {
	s := &sampler{svc: svc, added: map[host.Obstacle]int{}}
	s.table = newJob(s.guarded(s.listTable), 100, time.Second, 2*time.Minute)
	s.survey = newJob(s.guarded(s.takeSurvey), 150, 100*time.Millisecond, 3*time.Second)
	s.flows = newJob(s.guarded(s.readFlows), 200, time.Second, time.Minute)
	return s
}

// Sample loads the state, and then samples the host until ctx ends.
func (s *Service) Sample(ctx context.Context) {
	if err := s.with(func(*ipam.Allocator) error { return nil }); err != nil {
		s.log.Error(err)
	}
	var wg sync.WaitGroup
	for _, run := range []func(context.Context){s.sampler.table.run, s.sampler.survey.run, s.sampler.flows.run, s.sampler.watch, s.sampler.poll} {
		wg.Go(func() { run(ctx) })
	}
	wg.Wait()
	// Another driver's network may have come and gone since the last sample.
	_ = s.with(func(a *ipam.Allocator) error { return a.ObserveFlows(nil, s.history.Haunted()) })
}

// guarded keeps a failure or a panic in a sample from mattering to anything else.
func (s *sampler) guarded(sample func() error) func() {
	var last string
	return func() {
		defer func() {
			if cause := recover(); cause != nil {
				s.svc.log.Errorf("sampling the host panicked: %v", cause)
			}
		}()
		if err := sample(); err == nil {
			last = ""
		} else if err.Error() != last {
			last = err.Error()
			s.svc.log.Warnf("a sample of the host was skipped: %v", err)
		}
	}
}

// connectionsChanged has the connections of a network that is going noted while
// they can still be told from those of whatever takes its place.
func (s *sampler) connectionsChanged() {
	s.survey.kick()
	s.flows.kick()
}

func (s *sampler) watch(ctx context.Context) {
	for ctx.Err() == nil {
		err := routes.Watch(ctx, s.notice)
		s.svc.log.WithError(err).Debug("the subscription to route changes ended")
		s.table.kick() // So that sampling goes on even if subscribing never works.
		sleep(ctx, time.Second)
	}
}

func (s *sampler) notice(e host.Event) {
	if !s.svc.history.Notice(e) {
		return
	}
	if e.Route != nil && !e.Removed {
		s.mu.Lock()
		if len(s.announced) < maxAnnounced {
			s.announced = append(s.announced, *e.Route)
		}
		s.mu.Unlock()
	}
	s.table.kick()
	s.connectionsChanged()
}

// poll samples each minute, and sooner when flows have come or gone: a range is
// best known before the next network is made, and a UDP flow lasts only 30 s.
func (s *sampler) poll(ctx context.Context) {
	const interval, perMinute = 2 * time.Second, 30
	count := routes.FlowCount()
	for tick := 1; ctx.Err() == nil; tick++ {
		sleep(ctx, interval)
		if now := routes.FlowCount(); tick%perMinute == 0 {
			s.connectionsChanged()
		} else if now != count {
			count = now
			s.flows.kick()
		}
	}
}

func (s *sampler) focus() (focus host.Focus, err error) {
	err = s.svc.with(func(a *ipam.Allocator) error {
		focus = a.SampleFocus()
		return nil
	})
	return focus, err
}

func (s *sampler) listTable() error {
	s.mu.Lock()
	s.listings++
	listing, pending := s.listings, s.announced
	s.announced = nil
	s.mu.Unlock()

	focus, err := s.focus()
	var snap *host.Snapshot
	if err == nil {
		snap, err = routes.Read(focus, s.svc.history)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.announced = append(pending, s.announced...)[:min(maxAnnounced, len(pending)+len(s.announced))]
		s.table.kick()
		return err
	}
	s.listed = slices.DeleteFunc(snap.Obstacles, func(o host.Obstacle) bool { return !o.Kind.FromTable() })
	for o, after := range s.added {
		if after < listing {
			delete(s.added, o)
		}
	}
	s.survey.kick()
	return nil
}

func (s *sampler) takeSurvey() error {
	focus, err := s.focus()
	if err != nil {
		return err
	}
	s.mu.Lock()
	announced, listings := s.announced, s.listings
	s.announced = nil
	s.mu.Unlock()
	snap, err := routes.ReadAssuming(announced, focus, s.svc.history)
	if err != nil {
		return err
	}
	s.addKnownRoutes(snap, listings)
	if s.latest.Swap(snap) == nil {
		s.flows.kick()
	}

	var collisions []ipam.Collision
	err = s.svc.with(func(a *ipam.Allocator) error {
		collisions = a.Collisions(snap)
		return a.Observe(snap, s.svc.history.Haunted())
	})
	if err == nil || collisions != nil {
		s.collisions.update(s.svc.log, collisions)
	}
	return err
}

// addKnownRoutes completes a snapshot that holds only newly announced routes.
func (s *sampler) addKnownRoutes(snap *host.Snapshot, listings int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snap.Obstacles = slices.DeleteFunc(snap.Obstacles, func(o host.Obstacle) bool {
		if o.Kind.FromTable() && len(s.added) < maxAnnounced {
			s.added[o] = listings
		}
		return o.Kind.FromTable()
	})
	snap.Obstacles = append(snap.Obstacles, s.listed...)
	for o := range s.added {
		snap.Obstacles = append(snap.Obstacles, o)
	}
}

func (s *sampler) readFlows() error {
	snap := s.latest.Load()
	if snap == nil {
		return nil // The first survey asks again.
	}
	focus, err := s.focus()
	if err != nil {
		return err
	}
	outsiders, err := s.svc.history.Outsiders(snap, ranges.Of(focus.Areas...), routes.Flows)
	if err != nil {
		err = fmt.Errorf("tracked flows: %w", err)
		s.flowsSkipped.Store(new(err.Error()))
		return err
	}
	s.flowsSkipped.Store(nil)
	return s.svc.with(func(a *ipam.Allocator) error { return a.ObserveFlows(outsiders, s.svc.history.Haunted()) })
}
