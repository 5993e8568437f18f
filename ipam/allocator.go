// Package ipam decides: which block a network gets, whether a pinned subnet is
// safe, and which address a container gets. It is handed a snapshot of the host
// and knows nothing of the kernel, the disk or HTTP, so the plugin and the
// command line cannot disagree.
package ipam

import (
	"crypto/rand"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

// Config is what an Allocator needs from the world.
type Config struct {
	Settings settings.Settings
	Boot     state.Boot
	Now      func() time.Time
	// Commit makes a change durable. The allocator applies it only afterwards,
	// so a failed write changes nothing.
	Commit func(state.Change) error
}

// An Allocator holds what has been given out. It is not safe for concurrent use.
type Allocator struct {
	cfg Config

	meta   state.Meta
	pools  map[state.PoolID]*pool
	leases map[netip.Addr]lease
	keys   map[keyName]state.Key
	hints  map[netip.Prefix]state.Hint

	// Derived from the records above.
	given    ranges.Set         // the subnets of all pools
	gateways map[netip.Addr]int // by how many networks each is used
	taken    ranges.Set         // gateways and held leases
	shunned  ranges.Set         // the same, and fixed addresses that are not held

	// Lost at a restart, harmlessly.
	unconfirmed map[netip.Prefix]time.Time // see engineKeepsRejecting
	repairs     map[api.Token]*journal
	latest      *host.Snapshot
}

type pool struct {
	state.Pool
	cursor netip.Addr // where serial allocation goes on
	setUp  time.Time  // see auxiliary
}

// A lease is a state.Lease in a third of the space.
type lease struct {
	pool        *pool
	boot        state.Boot
	since       int64 // Unix milliseconds
	held, fixed bool
}

func (l lease) record(addr netip.Addr) state.Lease {
	return state.Lease{Addr: addr, Pool: l.pool.ID, Held: l.held, Fixed: l.fixed, Boot: l.boot, Since: time.UnixMilli(l.since)}
}

// repairCommand ends the messages that lost state or a lost release can cause.
const repairCommand = "run 'safe-ipam repair'"

// New returns an allocator that goes on from the given records.
func New(cfg Config, records state.Records) (*Allocator, error) {
	a := &Allocator{
		cfg:         cfg,
		pools:       map[state.PoolID]*pool{},
		leases:      make(map[netip.Addr]lease, len(records.Leases)),
		keys:        map[keyName]state.Key{},
		hints:       map[netip.Prefix]state.Hint{},
		gateways:    map[netip.Addr]int{},
		unconfirmed: map[netip.Prefix]time.Time{},
		repairs:     map[api.Token]*journal{},
	}
	a.apply(state.Change{Put: records})
	if a.meta.ULA.IsValid() {
		return a, nil
	}
	meta := a.meta
	meta.ULA = randomULA()
	return a, a.commit(state.Change{Put: state.Records{Meta: &meta}})
}

// randomULA returns a unique local /48 as RFC 4193 asks.
func randomULA() netip.Prefix {
	b := [16]byte{0xfd}
	_, _ = rand.Read(b[1:6]) // It never fails.
	return netip.PrefixFrom(netip.AddrFrom16(b), 48)
}

// sources returns the pools that blocks come from, in order.
func (a *Allocator) sources() []settings.Pool {
	pools := a.cfg.Settings.Pools
	if slices.ContainsFunc(pools, func(p settings.Pool) bool { return p.Base.Addr().Is6() }) {
		return pools
	}
	return append(slices.Clip(pools), settings.NewPool(a.meta.ULA))
}

func (a *Allocator) sourceRanges() []netip.Prefix {
	var bases []netip.Prefix
	for _, p := range a.sources() {
		bases = append(bases, p.Base)
	}
	return bases
}

func (a *Allocator) sortedPools() []*pool {
	return slices.SortedFunc(maps.Values(a.pools), func(p, q *pool) int { return p.ID.Compare(q.ID) })
}

// overlappingPools returns the pools that overlap subnet, lowest first.
func (a *Allocator) overlappingPools(subnet netip.Prefix) []*pool {
	if !a.given.Overlaps(subnet) {
		return nil
	}
	var found []*pool
	for id, p := range a.pools {
		if id.Subnet.Overlaps(subnet) {
			found = append(found, p)
		}
	}
	slices.SortFunc(found, func(p, q *pool) int { return p.ID.Compare(q.ID) })
	return found
}

// leasesOf returns the records of p's leases, lowest first.
func (a *Allocator) leasesOf(p *pool) []state.Lease {
	var records []state.Lease
	for r := range a.shunned.Within(p.ID.Subnet) {
		for addr := r.From(); r.Contains(addr); addr = addr.Next() {
			if l := a.leases[addr]; l.pool == p {
				records = append(records, l.record(addr))
			}
		}
	}
	return records
}

func (a *Allocator) commit(change state.Change) error {
	if change.Empty() {
		return nil
	}
	if err := a.cfg.Commit(change); err != nil {
		return err
	}
	a.apply(change)
	return nil
}

// apply is the only place where the records, and what derives from them, change.
func (a *Allocator) apply(change state.Change) {
	for _, l := range change.Delete.Leases {
		delete(a.leases, l.Addr)
		a.reindex(l.Addr)
	}
	for _, p := range change.Delete.Pools {
		a.setGateways(a.pools[p.ID].Gateways, nil)
		delete(a.pools, p.ID)
		others := a.overlappingPools(p.ID.Subnet)
		a.given.Remove(p.ID.Subnet)
		for _, other := range others {
			a.given.Add(other.ID.Subnet)
		}
	}
	for _, k := range change.Delete.Keys {
		delete(a.keys, keyName{k.Name, k.Subnet.Addr().Is6()})
	}
	for _, h := range change.Delete.Hints {
		delete(a.hints, h.Prefix)
	}

	if change.Put.Meta != nil {
		a.meta = *change.Put.Meta
	}
	for _, p := range change.Put.Pools {
		if a.pools[p.ID] == nil {
			a.pools[p.ID] = &pool{}
			a.given.Add(p.ID.Subnet)
		}
		a.setGateways(a.pools[p.ID].Gateways, p.Gateways)
		a.pools[p.ID].Pool = p
	}
	for _, l := range change.Put.Leases {
		a.leases[l.Addr] = lease{pool: a.pools[l.Pool], boot: l.Boot, since: l.Since.UnixMilli(), held: l.Held, fixed: l.Fixed}
		a.reindex(l.Addr)
	}
	for _, k := range change.Put.Keys {
		a.keys[keyName{k.Name, k.Subnet.Addr().Is6()}] = k
	}
	for _, h := range change.Put.Hints {
		a.hints[h.Prefix] = h
	}
}

func (a *Allocator) setGateways(before, after []netip.Addr) {
	for _, addr := range after {
		a.gateways[addr]++
		a.reindex(addr)
	}
	for _, addr := range before {
		if a.gateways[addr]--; a.gateways[addr] == 0 {
			delete(a.gateways, addr)
		}
		a.reindex(addr)
	}
}

func (a *Allocator) reindex(addr netip.Addr) {
	include := func(set *ranges.Set, in bool) {
		if in {
			set.Add(ranges.Single(addr))
		} else {
			set.Remove(ranges.Single(addr))
		}
	}
	l, recorded := a.leases[addr]
	gateway := a.gateways[addr] > 0
	include(&a.taken, gateway || l.held)
	include(&a.shunned, gateway || recorded)
}
