package ipam

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// tb is what testing.T and rapid.T share.
type tb interface {
	Helper()
	Fatalf(format string, args ...any)
}

// A fixture is an allocator with a clock, a host and a disk that tests control.
type fixture struct {
	*Allocator
	t      tb
	now    time.Time
	snap   *Snapshot
	full   bool // whether writes fail
	writes int

	meta   *state.Meta
	stored map[state.GrantID]state.Grant
	leased map[netip.Addr]state.Lease
	past   history
	log    state.Log
}

var errFull = errors.New("the disk is full")

func newFixture(t tb, raw given) *fixture {
	f := &fixture{
		t: t, now: time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC),
		stored: map[state.GrantID]state.Grant{}, leased: map[netip.Addr]state.Lease{}, past: history{},
	}
	f.Allocator = &Allocator{boot: 1, clock: func() time.Time { return f.now }}
	f.restart()
	f.configure(raw)
	return f
}

// given holds the lists of a policy, as they are typed in the settings.
type given struct{ pools, exclude, ignore, allow string }

func (g given) policy() Policy {
	policy := Policy{IgnoreRoutes: cidr.ListOf(prefixes(g.ignore)), AllowOverlap: prefixes(g.allow)}
	for _, entry := range regexp.MustCompile(`([\da-f.:]+/\d+)(?:,size=(\d+))?`).FindAllStringSubmatch(g.pools, -1) {
		pool := cidr.NewPool(netip.MustParsePrefix(entry[1]))
		size, _ := strconv.Atoi(entry[2])
		pool.Size = cmp.Or(size, pool.Size)
		policy.Pools = append(policy.Pools, pool)
	}
	if len(policy.ipv4Pools()) == 0 {
		policy.Pools = append(DefaultPools(), policy.Pools...)
	}
	policy.Excluded = exclusionsOf(prefixes(g.exclude), nil)
	return policy
}

func exclusionsOf(listed, holes []netip.Prefix) Exclusions {
	var entries []host.Exclusion
	for _, p := range listed {
		entries = append(entries, host.Exclusion{Prefix: p})
	}
	return NewExclusions(func() []host.Exclusion { return entries }, holes)
}

// configure starts a new, empty snapshot for a policy.
func (f *fixture) configure(lists given) {
	query := f.Query(lists.policy())
	f.snap = &Snapshot{Snapshot: host.Snapshot{Pools: query.Pools}, Policy: query.Policy}
}

func (f *fixture) write(change state.Change) error {
	if f.full {
		return errFull
	}
	if f.writes++; change.Overlays.Whole {
		f.log = change.Overlays
	} else {
		f.log.Events = append(f.log.Events, change.Overlays.Events...)
	}
	for _, p := range change.Delete.Grants {
		delete(f.stored, p.ID)
	}
	for _, l := range change.Delete.Leases {
		delete(f.leased, l.Addr)
	}
	for _, p := range change.Put.Grants {
		f.stored[p.ID] = p
	}
	for _, l := range change.Put.Leases {
		f.leased[l.Addr] = l
	}
	for _, l := range f.leased {
		if _, ok := f.stored[l.Pool.GrantID]; !ok {
			f.t.Fatalf("the lease of %s is stored without its grant", l.Addr)
		}
	}
	update(f.past, change.Delete.History, change.Put.History, keyOf)
	if change.Put.Meta != nil {
		f.meta = change.Put.Meta
	}
	return nil
}

// store does after each call what the driver does: it writes the changes, or else
// goes on with a new allocator.
func (f *fixture) store(refusal error) error {
	for _, change := range f.Changes() {
		if err := f.write(change); err != nil {
			f.restart()
			return err
		}
	}
	return refusal
}

func (f *fixture) RequestPool(req Request, snap *Snapshot) (Grant, error) {
	grant, err := f.Allocator.RequestPool(req, snap)
	return grant, f.store(err)
}

func (f *fixture) RequestAddress(req state.AddressRequest) (netip.Addr, string, error) {
	addr, reason, err := f.Allocator.RequestAddress(req)
	return addr, reason, f.store(err)
}

func (f *fixture) ReleasePool(id state.PoolID, onHost []host.Address) (bool, error) {
	return f.Allocator.ReleasePool(id, onHost), f.store(nil)
}

func (f *fixture) ReleaseAddress(id state.PoolID, addr netip.Addr) (bool, error) {
	return f.Allocator.ReleaseAddress(id, addr), f.store(nil)
}

func (f *fixture) ChooseOverlay(req Request, snap *Snapshot) (Grant, error) {
	grant, err := f.Allocator.ChooseOverlay(req, snap)
	return grant, f.store(err)
}

func (f *fixture) PinOverlay(req Request) (state.PoolID, error) {
	id, err := f.Allocator.PinOverlay(req)
	return id, f.store(err)
}

func (f *fixture) RequestOverlayAddress(req state.AddressRequest) (netip.Addr, error) {
	addr, err := f.Allocator.RequestOverlayAddress(req)
	return addr, f.store(err)
}

func (f *fixture) ReleaseOverlay(id state.PoolID) (bool, error) {
	return f.Allocator.ReleaseOverlay(id), f.store(nil)
}

func (f *fixture) ReleaseOverlayAddress(id state.PoolID, addr netip.Addr) (bool, error) {
	return f.Allocator.ReleaseOverlayAddress(id, addr), f.store(nil)
}

func (f *fixture) Observe(snap *Snapshot) error {
	f.Allocator.Observe(snap)
	return f.store(nil)
}

func (f *fixture) ObserveFlows(outsiders []netip.Prefix, snap *Snapshot) error {
	f.Allocator.ObserveFlows(outsiders, snap)
	return f.store(nil)
}

func (f *fixture) Repair(req RepairRequest, snap *Snapshot) ([]repair.Step, error) {
	steps, err := f.Allocator.Repair(req, snap)
	return steps, f.store(err)
}

// restart keeps grants, leases and history, as far as they were written.
func (f *fixture) restart() {
	f.Allocator = New(state.Records{
		Meta:     f.meta,
		Grants:   slices.Collect(maps.Values(f.stored)),
		Leases:   slices.Collect(maps.Values(f.leased)),
		History:  slices.Collect(maps.Values(f.past)),
		Overlays: f.log,
	}, f.boot, f.clock)
	f.must(f.store(nil))
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatalf("%v", err)
	}
}

func (f *fixture) obstruct(kind host.Kind, prefix, link string) {
	f.snap.Obstacles = append(f.snap.Obstacles, host.Obstacle{Prefix: netip.MustParsePrefix(prefix), Kind: kind, Link: link})
}

// request takes options as NAME=VALUE.
func (f *fixture) request(subnet string, options ...string) (Grant, error) {
	opts := map[string]string{}
	for _, option := range options {
		name, value, _ := strings.Cut(option, "=")
		opts[name] = value
	}
	subnet, within, _ := strings.Cut(subnet, ",")
	req, err := ParseRequest(subnet, within, false, opts)
	if err != nil {
		return Grant{}, err
	}
	return f.RequestPool(req, f.snap)
}

// expect makes a request that must be granted as want.
func (f *fixture) expect(want, subnet string, options ...string) Grant {
	f.t.Helper()
	grant, err := f.request(subnet, options...)
	if err != nil || grant.ID.GrantID.String() != want {
		f.t.Fatalf("got %s, %v; want %s", grant.ID, err, want)
	}
	return grant
}

// bridgeOf returns the addresses of a host on which the network has its bridge.
func bridgeOf(id state.PoolID) []host.Address {
	return []host.Address{{Subnet: id.Subnet}}
}

func (f *fixture) release(id state.PoolID) {
	f.t.Helper()
	_, err := f.ReleasePool(id, bridgeOf(id))
	f.must(err)
}

func (f *fixture) releaseAddress(id state.PoolID, address string) {
	f.t.Helper()
	_, err := f.ReleaseAddress(id, netip.MustParseAddr(address))
	f.must(err)
}

func (f *fixture) reboot() {
	f.boot++
	f.restart()
}

func (f *fixture) refuseAddress(req state.AddressRequest, parts ...string) {
	f.t.Helper()
	_, _, err := f.RequestAddress(req)
	f.refused(err, parts...)
}

func (f *fixture) expectAddress(want string, req state.AddressRequest) {
	f.t.Helper()
	if addr, _, err := f.RequestAddress(req); err != nil || addr.String() != want {
		f.t.Fatalf("got %s, %v; want %s", addr, err, want)
	}
}

func (f *fixture) says(message string, parts ...string) {
	f.t.Helper()
	for _, part := range parts {
		if !strings.Contains(message, part) {
			f.t.Fatalf("%q is missing from %q", part, message)
		}
	}
}

func (f *fixture) refused(err error, parts ...string) {
	f.t.Helper()
	if err == nil {
		f.t.Fatalf("accepted, want a refusal with %q", parts)
		return
	}
	f.says(err.Error(), parts...)
}
