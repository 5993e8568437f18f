// Package service joins the host, the allocator and the store, and logs each
// decision. It owns the state's lock, and never holds it while reading the host.
package service

import (
	"cmp"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/host"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
	"safe-ipam/internal/store"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// Config says what a Service is to be.
type Config struct {
	Start settings.Start
	// StateDir is where the state is kept. If it is empty, none is.
	StateDir string
	// Inherited is where an upgrade leaves the state of the plugin that it replaced.
	Inherited string
	// The rest is passed on in each api.Pulse.
	Version, Installation string
	Managed               bool
}

// A Service answers the engine, the agent and the command line. It is safe for
// concurrent use.
type Service struct {
	cfg      Config
	log      *logrus.Logger
	tracker  *host.Tracker
	sampler  *sampler
	activity *activity
	agent    agentNews
	config   atomic.Pointer[configuration] // replaced only under mu

	mu     sync.Mutex      // guards all below
	store  *store.Store    // nil until first needed, and after a failed write
	alloc  *ipam.Allocator // nil when it must be loaded again
	meta   state.Meta      // as it is stored
	closed bool
}

// New returns a service. It touches nothing yet, so that the caller can listen first.
func New(cfg Config, log *logrus.Logger) *Service {
	svc := &Service{cfg: cfg, log: log, tracker: host.NewTracker(), activity: newActivity()}
	svc.sampler = &sampler{svc: svc, host: job.New(250*time.Millisecond, 40), flows: job.New(0, 200)}
	svc.configure(settings.Stored{}.StartedWith(cfg.Start.Values), nil)
	return svc
}

// with runs f on the allocator, under the lock.
//
// After a failed write or a panic, memory and disk may differ, so the state is
// loaded afresh. The same retry brings the plugin back when a full disk has room
// again, or another instance lets go of the directory.
func (s *Service) with(f func(*ipam.Allocator) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.New("safe-ipam is stopping; try again")
	}
	sound := false
	defer func() {
		if !sound {
			s.unload()
		}
	}()
	if s.alloc == nil {
		if err := s.load(); err != nil {
			return err
		}
	}
	err := f(s.alloc)
	sound = !errors.As(err, new(stateError))
	return err
}

// A stateError is a failure to read or write the state file.
type stateError struct{ error }

func (e stateError) Unwrap() error { return e.error }

func (s *Service) load() error {
	cfg := ipam.Config{Boot: currentBoot(), Now: time.Now, Commit: s.commit}
	var records state.Records
	if s.cfg.StateDir != "" {
		var err error
		if s.cfg.Inherited != "" {
			err = store.Inherit(s.cfg.StateDir, s.cfg.Inherited)
		}
		if err == nil {
			s.store, records, err = store.Open(s.cfg.StateDir)
		}
		if err != nil {
			return stateError{fmt.Errorf("safe-ipam cannot open its state: %w%s", err, diskAdvice(err))}
		}
		if s.store.Damage != nil {
			s.log.Errorf("%v; it is set aside as %s, and existing networks get no addresses until you run 'safe-ipam repair'", s.store.Damage, records.Meta.SetAside)
		}
		if s.store.OverlayDamage != nil {
			s.log.Warnf("%v, which matters only if this node leads a Swarm and has not just booted; 'safe-ipam doctor' says so", s.store.OverlayDamage)
		}
		s.meta = *cmp.Or(records.Meta, &state.Meta{})
		s.tracker.Existed(s.meta.Former...)
		s.loadSettings()
	}
	alloc, err := ipam.New(cfg, records)
	if err != nil {
		return err
	}
	s.alloc = alloc
	if len(records.Leases)+len(records.Overlays.Events) > 1000 {
		go debug.FreeOSMemory() // An idle process would keep the records for minutes.
	}
	return nil
}

// commit is the only way to the disk. It adds the tracker's former subnets, so
// that a release is never stored without the means to know its connections.
func (s *Service) commit(change state.Change) error {
	for _, g := range change.Delete.Grants {
		if g.Bridged() {
			s.tracker.Existed(g.ID.Subnet)
			s.sampler.host.Kick()
		}
	}
	meta := *cmp.Or(change.Put.Meta, &s.meta)
	if change.Overlays.Empty() {
		meta.Former = s.tracker.Former()
	}
	if change.Put.Meta != nil || !slices.Equal(meta.Former, s.meta.Former) {
		change.Put.Meta = &meta
	}
	if s.store == nil || change.Empty() {
		return nil
	}
	if err := s.store.Commit(change); err != nil {
		return stateError{fmt.Errorf("safe-ipam cannot write its state, so nothing was changed: %w%s", err, diskAdvice(err))}
	}
	if len(change.Put.Hints)+len(change.Delete.Hints) > 0 || meta.SetAside != s.meta.SetAside {
		s.activity.revise()
	}
	s.meta = meta
	return nil
}

func diskAdvice(err error) string {
	if !errors.As(err, new(*os.PathError)) && !errors.As(err, new(*os.LinkError)) {
		return ""
	}
	return "; make sure that the disk has room and is writable, then try again"
}

func (s *Service) unload() {
	if s.store != nil {
		if err := s.store.Close(); err != nil {
			s.log.WithError(err).Warn("cannot close the state file")
		}
	}
	s.store, s.alloc = nil, nil
}

// Close releases the state. Later requests are refused.
func (s *Service) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.unload()
}

func currentBoot() state.Boot {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return 0
	}
	h := fnv.New64a()
	_, _ = h.Write(id)
	return state.Boot(h.Sum64())
}

// A focuser says what a reading must hold. The settings go into the focus, and
// from there into the snapshot, so one request has one value of them.
type focuser func(*ipam.Allocator, settings.Settings) host.Focus

func focusOn(requests ...ipam.Request) focuser {
	return func(a *ipam.Allocator, s settings.Settings) host.Focus { return a.Focus(s, requests...) }
}

// read reads the host afresh. It does so without the lock, so that no address
// request waits behind a route dump.
func (s *Service) read(focusFor focuser) (reading *host.Reading, known host.Known, err error) {
	var focus host.Focus
	if err := s.with(func(a *ipam.Allocator) error {
		focus, known.Subnets = focusFor(a, s.config.Load().Settings), a.ContainerSubnets()
		return nil
	}); err != nil {
		return nil, known, err
	}
	if reading, err = routes.Read(focus); err != nil {
		err = fmt.Errorf("%w, and safe-ipam does not guess; try again", err)
	}
	return reading, known, err
}

// interfaces is a snapshot of those alone, which costs little however many routes there are.
func (s *Service) interfaces() (*host.Snapshot, error) {
	reading := host.NewReading(host.Focus{})
	if err := routes.ReadInterfaces(reading); err != nil {
		return nil, err
	}
	return s.tracker.Classify(reading, host.Known{}), nil
}

// ask is with for a function that has an answer.
func ask[T any](s *Service, f func(*ipam.Allocator) (T, error)) (answer T, err error) {
	err = s.with(func(a *ipam.Allocator) (err error) { answer, err = f(a); return err })
	return answer, err
}

// onHost runs decide under the lock, on a fresh snapshot.
func onHost[T any](s *Service, focus focuser, decide func(*ipam.Allocator, *host.Snapshot) (T, error)) (answer T, _ error) {
	reading, known, err := s.read(focus)
	if err != nil {
		return answer, err
	}
	snap := s.agent.addForeign(s.tracker.Classify(reading, known))
	return ask(s, func(a *ipam.Allocator) (T, error) { return decide(a, snap) })
}
