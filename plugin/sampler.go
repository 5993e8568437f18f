package plugin

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
)

// A sampler reads the host in the background, to feed the memory and the tracker
// and to warn of collisions. No request waits for it.
//
// Flows have a job of their own, because they change all the time and the rest of the host does not.
type sampler struct {
	routes.Watcher
	driver *Driver
	flows  *job.Job

	latest       atomic.Pointer[ipam.Snapshot] // for whoever can do with a recent one
	flowsSkipped atomic.Pointer[string]
	collisions   []ipam.Conflict // the collisions that have been logged; the watcher's own
}

const (
	// sampleSettle lets a new network or a VPN be set up whole before it is sampled.
	sampleSettle = 250 * time.Millisecond
	// sampleRest and flowRest bound the share of a core on a host that changes all the time.
	sampleRest job.Multiple = 40
	flowRest   job.Multiple = 200
	// flowPoll is how often the number of flows is read.
	flowPoll = 2 * time.Second
)

func newSampler(d *Driver) *sampler {
	return &sampler{
		Watcher: routes.Watcher{Job: job.New(job.Pace{Settle: sampleSettle, Rest: sampleRest}), Tracker: d.tracker},
		driver:  d,
		flows:   job.New(job.Pace{Rest: flowRest}),
	}
}

// run loads the state, and then samples the host until ctx ends.
func (s *sampler) run(ctx context.Context) {
	if err := s.driver.do(func(*ipam.Allocator) {}); err != nil {
		s.driver.log.Error(err)
	}
	failed := func(err error) { s.driver.log.Warnf("a sample of the host was skipped: %v", err) }
	var wg sync.WaitGroup
	wg.Go(func() { s.Run(ctx, s.sampleHost, failed) })
	wg.Go(func() { s.flows.Run(ctx, s.sampleFlows, failed) })
	// A range is best known before the next network is made, and a UDP flow lasts only 30 s.
	count := routes.FlowCount()
	job.Poll(ctx, flowPoll, func() {
		s.driver.mu.Lock()
		_ = s.driver.restoreFiles() // The next commit reports a failure.
		s.driver.mu.Unlock()
		if now := routes.FlowCount(); now != count {
			count = now
			s.flows.Kick()
		}
	})
	wg.Wait()
	// Another driver's network may have come and gone since the last sample.
	_ = s.record((*ipam.Allocator).DropGuesses)
}

// record runs observe under the lock, and stores the tracker's news even if the allocator has none.
func (s *sampler) record(observe func(*ipam.Allocator)) error {
	if err := s.driver.do(observe); err != nil {
		return err
	}
	_, err := transact(s.driver, func(*ipam.Allocator) (struct{}, error) { return struct{}{}, s.driver.commit(state.Change{}) })
	return err
}

func (s *sampler) sampleHost(context.Context) error {
	query, err := s.driver.query(api.Asker{}, (*ipam.Allocator).SampleQuery)
	if err != nil {
		return err
	}
	query.Sample = true
	snap, err := query.Take(s.Tracker.Snapshot)
	if err != nil {
		return err
	}
	s.latest.Store(snap)
	s.flows.Kick()
	// A subnet granted since the query may lie where a network then still was.
	var networks []ipam.Network
	err = s.record(func(a *ipam.Allocator) {
		networks = a.Networks(query.Granted, snap)
		a.Observe(snap)
		a.DropGuesses()
	})
	if err == nil || networks != nil {
		s.logCollisions(collisions(networks, snap))
	}
	return err
}

func (s *sampler) sampleFlows(context.Context) error {
	snap := s.latest.Load()
	if snap == nil {
		return nil // The first sample of the host asks again.
	}
	query, err := s.driver.query(api.Asker{}, func(a *ipam.Allocator, _ ipam.Policy) ipam.Query { return a.SampleQuery(snap.Policy) })
	if err != nil {
		return err
	}
	outsiders, err := s.Tracker.SampleFlows(&snap.Snapshot, query.Query, routes.Flows)
	if err != nil {
		err = fmt.Errorf("tracked flows: %w", err)
		s.flowsSkipped.Store(new(err.Error()))
		return err
	}
	s.flowsSkipped.Store(nil)
	return s.record(func(a *ipam.Allocator) { a.ObserveFlows(outsiders, snap) })
}

// A link that brings several colliding routes is still one cause.
type collisionKey struct {
	subnet netip.Prefix
	link   string
}

func keyOf(c ipam.Conflict) collisionKey { return collisionKey{c.Subnet, c.With.Link} }

// collisions judges networks that exist, and returns the gravest conflict of
// each with each link.
func collisions(networks []ipam.Network, snap *ipam.Snapshot) (found []ipam.Conflict) {
	// A network tolerates what it was allowed to overlap, and not what came later.
	view := ipam.ViewOf(snap)
	view.Policy.AllowOverlap = nil
	seen := map[collisionKey]bool{}
	for _, n := range networks {
		for _, c := range ipam.Judge(n, view) {
			// A peer inside a network was there first, so it too was allowed.
			if counts := !c.Lifted && c.Code != codes.PeerShadowed || c.Code == codes.PolicyCapture; counts && !seen[keyOf(c)] {
				found = append(found, c)
				seen[keyOf(c)] = true
			}
		}
	}
	return found
}

// logCollisions warns once of each collision, and says when it has cleared.
func (s *sampler) logCollisions(now []ipam.Conflict) {
	log := s.driver.log
	arisen, cleared := routes.Diff(s.collisions, now, keyOf)
	for _, c := range arisen {
		switch {
		case c.Code == codes.PolicyCapture:
			log.Warnf("network %s now collides with %s", c.Subnet, c.Capture())
		case c.Overlay:
			log.WithField("code", codes.OverlayShadowed).
				Warnf("overlay %s now collides with %s, which its containers cannot reach; see 'safe-ipam doctor'", c.Subnet, c.With)
		default:
			log.Warnf("network %s now collides with %s, so one of them is unreachable; "+
				"'safe-ipam move --colliding' gives it another subnet", c.Subnet, c.With)
		}
	}
	for _, c := range cleared {
		log.Infof("network %s no longer collides with %s", c.Subnet, c.With)
	}
	s.collisions = append(slices.DeleteFunc(s.collisions, func(c ipam.Conflict) bool { return slices.Contains(cleared, c) }), arisen...)
}
