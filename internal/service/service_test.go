package service

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"testing"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
)

func TestPanicUnderTheLockLosesNothing(t *testing.T) {
	log := logrus.New()
	log.SetOutput(io.Discard)
	s := New(Config{StateDir: t.TempDir()}, log)
	defer s.Close()

	var grant ipam.Grant
	func() {
		defer func() { _ = recover() }()
		_ = s.with(func(a *ipam.Allocator) error {
			grant, _ = a.RequestPool(ipam.Request{}, &host.Snapshot{Settings: settings.Parse(nil)})
			*a = ipam.Allocator{} // As bad as a panic could leave it.
			panic("boom")
		})
	}()
	if !s.mu.TryLock() {
		t.Fatal("the lock is still held")
	}
	s.mu.Unlock()
	if addr, err := s.RequestAddress(state.Local, ipam.AddressRequest{Pool: grant.ID}, ""); addr != netip.MustParseAddr("10.72.0.1") {
		t.Errorf("got %s, %v", addr, err)
	}
}

// The process may be killed before any sample.
func TestAReleaseIsStoredWithItsFormerSubnet(t *testing.T) {
	log, dir := logrus.New(), t.TempDir()
	log.SetOutput(io.Discard)
	s := New(Config{StateDir: dir}, log)
	grant, err := ask(s, func(a *ipam.Allocator) (ipam.Grant, error) {
		return a.RequestPool(ipam.Request{}, &host.Snapshot{Settings: settings.Parse(nil)})
	})
	if err := errors.Join(err, s.ReleasePool(state.Handle{PoolID: grant.ID})); err != nil {
		t.Fatal(err)
	}
	s.Close()

	s = New(Config{StateDir: dir}, log)
	defer s.Close()
	if _, err := s.BeginRepair(); err != nil || fmt.Sprint(s.tracker.Former()) != "[10.72.0.0/24]" || !s.meta.ULA.IsValid() {
		t.Errorf("after a restart the tracker has %v and the state %+v, %v", s.tracker.Former(), s.meta, err)
	}
}
