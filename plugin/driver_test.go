package plugin

import (
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
)

func granted(t *testing.T, d *Driver) ipam.Grant {
	grant, err := transact(d, func(a *ipam.Allocator) (ipam.Grant, error) {
		return a.RequestPool(ipam.Request{}, &ipam.Snapshot{Policy: settings.Parse(nil).Policy()})
	})
	if err != nil {
		t.Fatal(err)
	}
	return grant
}

func TestPanicUnderTheLockLosesNothing(t *testing.T) {
	log := logrus.New()
	log.SetOutput(io.Discard)
	s := New(Config{StateDir: t.TempDir()}, log)
	defer s.Close()

	grant := granted(t, s)
	func() {
		defer func() { _ = recover() }()
		_ = s.do(func(a *ipam.Allocator) {
			*a = ipam.Allocator{} // As bad as a panic could leave it.
			panic("boom")
		})
	}()
	if !s.mu.TryLock() {
		t.Fatal("the lock is still held")
	}
	s.mu.Unlock()
	gateway := protocol.RequestAddressRequest{PoolID: grant.ID.String(), Options: map[string]string{addressTypeOption: gatewayType}}
	if addr, err := s.requestAddress(gateway); addr.Address != "10.72.0.1/24" {
		t.Errorf("got %s, %v", addr, err)
	}
}

// The process may be killed before any sample.
func TestAReleaseIsStoredWithItsFormerSubnet(t *testing.T) {
	log, dir := logrus.New(), t.TempDir()
	log.SetOutput(io.Discard)
	s := New(Config{StateDir: dir}, log)
	if _, err := s.releasePool(protocol.ReleasePoolRequest{PoolID: granted(t, s).ID.String()}); err != nil {
		t.Fatal(err)
	}
	s.Close()

	s = New(Config{StateDir: dir}, log)
	defer s.Close()
	if _, err := s.beginRepair(api.None{}); err != nil || fmt.Sprint(s.tracker.Former()) != "[10.72.0.0/24]" || !s.meta.ULA.IsValid() {
		t.Errorf("after a restart the tracker has %v and the state %+v, %v", s.tracker.Former(), s.meta, err)
	}
}

// allocatedBy returns the MiB that f allocates. A sort of the longest lists takes over 10.
func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return (after.TotalAlloc - before.TotalAlloc) >> 20
}

func TestLongListsAreNotSortedUnderTheLock(t *testing.T) {
	var list settings.RangeFile
	for addr := netip.MustParseAddr("10.0.0.0"); len(list.Ranges) < settings.MaxEntries; addr = addr.Next().Next() {
		list.Ranges = append(list.Ranges, settings.Range{Prefix: netip.PrefixFrom(addr, 32)})
	}
	d := StandIn(settings.Start{}, settings.Files{Ranges: []settings.RangeFile{list}})
	if size := allocatedBy(func() { _, _ = d.set(exclude("10.200.0.0/16")) }); size > 0 {
		t.Errorf("a change of a setting allocates %d MiB", size)
	}

	asker := api.Asker{Given: settings.Given{Lists: settings.Raw{settings.Exclude: "10.201.0.0/16"}}}
	query, err := d.query(asker, func(a *ipam.Allocator, _ ipam.Policy) (query ipam.Query) {
		if size := allocatedBy(func() { query = a.Query(d.config.Load().Plus(asker.Given).Policy()) }); size > 0 {
			t.Errorf("the query allocates %d MiB under the lock", size)
		}
		return query
	})
	var excluded bool
	size := allocatedBy(func() { _, excluded = query.Policy.Excluded.Find(netip.MustParsePrefix("10.201.0.0/24")) })
	if err != nil || !excluded || size > 0 {
		t.Errorf("the decision allocates %d MiB, and finds %v, %v", size, excluded, err)
	}
}
