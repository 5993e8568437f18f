// Package service joins the host, the allocator and the store, and logs each
// decision. It owns the one lock, and never holds it while reading the host.
package service

import (
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
	"safe-ipam/internal/store"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// A Service answers the engine and the command line. It is safe for concurrent use.
type Service struct {
	settings settings.Settings
	stateDir string
	log      logrus.FieldLogger
	history  *host.History
	sampler  *sampler

	mu     sync.Mutex      // guards all below
	store  *store.Store    // nil until first needed, and after a failed write
	alloc  *ipam.Allocator // nil when it must be loaded again
	closed bool
}

// New returns a service that keeps its state in stateDir, or nowhere if that is
// empty. It touches nothing yet, so that the caller can listen first.
func New(s settings.Settings, stateDir string, log logrus.FieldLogger) *Service {
	svc := &Service{settings: s, stateDir: stateDir, log: log, history: host.NewHistory()}
	svc.sampler = newSampler(svc)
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
	cfg := ipam.Config{Settings: s.settings, Boot: currentBoot(), Now: time.Now, Commit: func(state.Change) error { return nil }}
	var records state.Records
	if s.stateDir != "" {
		var err error
		if s.store, records, err = store.Open(s.stateDir); err != nil {
			return stateError{fmt.Errorf("safe-ipam cannot open its state: %w%s", err, diskAdvice(err))}
		}
		if s.store.Damage != nil {
			s.log.Errorf("%v; it is set aside as %s, and existing networks get no addresses until you run 'safe-ipam repair'", s.store.Damage, records.Meta.SetAside)
		}
		cfg.Commit = s.commit
	}
	alloc, err := ipam.New(cfg, records)
	if err != nil {
		return err
	}
	s.alloc = alloc
	for _, subnet := range alloc.ContainerSubnets() {
		s.history.Hold(subnet, true)
	}
	if records.Meta != nil {
		s.history.Recall(records.Meta.Haunted)
	}
	if len(records.Leases) > 1000 {
		go debug.FreeOSMemory() // An idle process would keep the records for minutes.
	}
	return nil
}

func (s *Service) commit(change state.Change) error {
	if err := s.store.Commit(change); err != nil {
		return stateError{fmt.Errorf("safe-ipam cannot write its state, so nothing was changed: %w%s", err, diskAdvice(err))}
	}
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

// onHost reads the host afresh, and then runs decide under the lock. The lock is
// free in between, so that no address request waits behind a route dump.
func (s *Service) onHost(focus func(*ipam.Allocator) host.Focus, decide func(*ipam.Allocator, *host.Snapshot) error) error {
	var f host.Focus
	if err := s.with(func(a *ipam.Allocator) error { f = focus(a); return nil }); err != nil {
		return err
	}
	snap, err := routes.Read(f, s.history)
	if err != nil {
		return fmt.Errorf("%w, and safe-ipam does not guess; try again", err)
	}
	return s.with(func(a *ipam.Allocator) error { return decide(a, snap) })
}
