// Package ipam decides: which block a network gets, whether a subnet is safe,
// and which address a container gets. It is handed a snapshot of the host and
// knows nothing of the kernel, the disk or HTTP, so the plugin and the command
// line cannot disagree.
//
// A pool is a range that blocks come from, and a grant is a subnet that has been
// given out. Docker's protocol calls the second a pool, as RequestPool does.
package ipam

import (
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/overlay"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

// An Allocator holds the state in memory. Its caller must store the Changes of each call before
// passing on the answer, and discard the allocator if storing fails. It is not safe for concurrent use.
type Allocator struct {
	boot     state.Boot
	clock    func() time.Time
	meta     state.Meta
	unstored []state.Change

	local   *ledger         // what is held
	leader  *overlay.Ledger // and what is, as a Swarm's leader
	hints   hints           // what is remembered of the host
	keys    keys            // of named networks
	history history         // and of all networks

	// The fields below are lost at a restart, harmlessly.
	departed map[netip.Addr]time.Time // automatic addresses, from their release until a sample shows whether the host relies on them
	repairs  repair.Journals
	// started is when this allocator or dockerd last did. No older call is under way.
	started time.Time
}

// New returns an allocator that goes on from the given records. It has no policy:
// one comes with each snapshot.
func New(records state.Records, boot state.Boot, clock func() time.Time) *Allocator {
	a := &Allocator{
		boot:     boot,
		clock:    clock,
		hints:    hints{},
		keys:     keys{},
		history:  history{},
		departed: map[netip.Addr]time.Time{},
		repairs:  repair.Journals{},
		local: &ledger{
			grants:   map[state.GrantID]*entry{},
			leases:   make(map[netip.Addr]lease, len(records.Leases)),
			gateways: map[netip.Addr]int{},
		},
	}
	a.leader = overlay.New(boot, clock, a.storeOverlays)
	a.DockerdStarted()
	a.apply(state.Change{Put: records})
	for _, e := range a.local.grants {
		e.loaded = true
	}
	change := a.local.afterBoot(boot)
	if meta := a.meta; !meta.ULA.IsValid() {
		meta.ULA = randomULA()
		change.Put.Meta = &meta
	}
	a.commit(change)
	a.leader.Load(records.Overlays, a.meta)
	a.noteLed()
	return a
}

// DockerdStarted notes that dockerd has greeted the plugin, as it does after its start,
// after the plugin's, and when it comes to lead a Swarm.
func (a *Allocator) DockerdStarted() {
	a.leader.Greet()
	a.started = a.clock()
}

// randomULA returns a unique local /48 as RFC 4193 asks.
func randomULA() netip.Prefix {
	b := [16]byte{0xfd}
	binary.BigEndian.PutUint64(b[1:], rand.Uint64())
	return netip.PrefixFrom(netip.AddrFrom16(b), 48).Masked()
}

// Changes returns what has changed since it was last called, in order.
func (a *Allocator) Changes() []state.Change {
	changes := a.unstored
	a.unstored = nil
	return changes
}

func (a *Allocator) commit(change state.Change) {
	if !change.Empty() {
		a.apply(change)
		a.unstored = append(a.unstored, change)
	}
}

func (a *Allocator) apply(change state.Change) {
	if change.Put.Meta != nil {
		a.meta = *change.Put.Meta
	}
	a.local.apply(change)
	update(a.hints, change.Delete.Hints, change.Put.Hints, func(h state.Hint) netip.Prefix { return h.Prefix })
	update(a.keys, change.Delete.Keys, change.Put.Keys, nameOf)
	update(a.history, change.Delete.History, change.Put.History, keyOf)
}

func update[K comparable, V any](records map[K]V, deleted, put []V, key func(V) K) {
	for _, r := range deleted {
		delete(records, key(r))
	}
	for _, r := range put {
		records[key(r)] = r
	}
}

// A ledger holds the subnets and the addresses that have been given out in one
// address space.
type ledger struct {
	grants map[state.GrantID]*entry
	leases map[netip.Addr]lease

	// Derived from the records above.
	subnets  cidr.Set           // of all grants
	gateways map[netip.Addr]int // by how many networks each is used
	taken    cidr.Set           // gateways, and leases that are held or kept
	recorded cidr.Set           // the same, and fixed addresses that are not held
}

// An entry is a grant, with what may be lost at a restart.
type entry struct {
	state.Grant
	cursor    netip.Addr // where serial allocation goes on
	lan       lanView    // as last seen
	contested bool       // see choose
	unused    bool       // see Unused
	// storedGateway is a guess that only the disk has: see commitWithGateway.
	storedGateway netip.Addr
	// loaded says that the record is as it came from the disk.
	loaded bool
}

// A lease is a state.Lease in a third of the space.
type lease struct {
	owner       *entry
	boot        state.Boot
	since       int64 // Unix milliseconds
	tag         state.Tag
	use         state.Use
	held, fixed bool
}

func (l lease) record(addr netip.Addr) state.Lease {
	return state.Lease{
		Addr:  addr,
		Pool:  state.PoolID{GrantID: l.owner.ID, Tag: l.tag},
		Use:   l.use,
		Held:  l.held,
		Fixed: l.fixed,
		Boot:  l.boot,
		Since: time.UnixMilli(l.since),
	}
}

func byID(e, f *entry) int { return e.ID.Compare(f.ID) }

func (l *ledger) sorted() []*entry {
	return slices.SortedFunc(maps.Values(l.grants), byID)
}

// overlapping returns the grants that overlap subnet, lowest first.
func (l *ledger) overlapping(subnet netip.Prefix) (found []*entry) {
	if !l.subnets.Overlaps(subnet) {
		return nil
	}
	for id, e := range l.grants {
		if id.Subnet.Overlaps(subnet) {
			found = append(found, e)
		}
	}
	slices.SortFunc(found, byID)
	return found
}

// leasesOf returns the records of a grant's leases, lowest first.
func (l *ledger) leasesOf(e *entry) (records []state.Lease) {
	for r := range l.recorded.Within(e.ID.Subnet) {
		for addr := r.From(); r.Contains(addr); addr = addr.Next() {
			if lease := l.leases[addr]; lease.owner == e {
				records = append(records, lease.record(addr))
			}
		}
	}
	return records
}

// apply is the only place where the records, and what derives from them, change.
func (l *ledger) apply(change state.Change) {
	for _, r := range change.Delete.Leases {
		delete(l.leases, r.Addr)
		l.reindex(r.Addr)
	}
	for _, g := range change.Delete.Grants {
		l.setGateways(l.grants[g.ID].Gateways(), nil)
		delete(l.grants, g.ID)
		others := l.overlapping(g.ID.Subnet)
		l.subnets.Remove(g.ID.Subnet)
		for _, other := range others {
			l.subnets.Add(other.ID.Subnet)
		}
	}
	for _, g := range change.Put.Grants {
		if l.grants[g.ID] == nil {
			l.grants[g.ID] = &entry{}
			l.subnets.Add(g.ID.Subnet)
		}
		l.setGateways(l.grants[g.ID].Gateways(), g.Gateways())
		l.grants[g.ID].Grant = g
		l.grants[g.ID].storedGateway = netip.Addr{}
		l.grants[g.ID].loaded = false
	}
	for _, r := range change.Put.Leases {
		l.leases[r.Addr] = lease{
			owner: l.grants[r.Pool.GrantID],
			boot:  r.Boot,
			since: r.Since.UnixMilli(),
			tag:   r.Pool.Tag,
			use:   r.Use,
			held:  r.Held,
			fixed: r.Fixed,
		}
		l.reindex(r.Addr)
	}
}

func (l *ledger) setGateways(before, after []netip.Addr) {
	for _, addr := range after {
		l.gateways[addr]++
		l.reindex(addr)
	}
	for _, addr := range before {
		l.gateways[addr]--
		if l.gateways[addr] == 0 {
			delete(l.gateways, addr)
		}
		l.reindex(addr)
	}
}

func (l *ledger) reindex(addr netip.Addr) {
	include := func(set *cidr.Set, in bool) {
		if in {
			set.Add(cidr.Single(addr))
		} else {
			set.Remove(cidr.Single(addr))
		}
	}
	lease, recorded := l.leases[addr]
	gateway := l.gateways[addr] > 0
	include(&l.taken, gateway || lease.held || lease.use == state.UseKept)
	include(&l.recorded, gateway || recorded)
}

// A dockerd that is killed while it removes a network repeats that network's
// releases at its next start. So each network holds its grant under a tag of its
// own, and a release names one holder or none.

func untagged(h state.Holder) bool { return h.Tag == 0 }

// newTag returns a tag that the grant does not know. It is random, because ids
// outlive a lost state.
func newTag(g state.Grant) state.Tag {
	for {
		tag := state.Tag(rand.Uint32())
		if tag != 0 && !slices.Contains(g.Released, tag) &&
			!slices.ContainsFunc(g.Holders, func(h state.Holder) bool { return h.Tag == tag }) {
			return tag
		}
	}
}

// holder returns the index of the holder that a tag names, or -1. An untagged
// holder answers to any tag that has not let go before; one that fits comes first.
func (e *entry) holder(tag state.Tag, fits func(state.Holder) bool) int {
	if i := slices.IndexFunc(e.Holders, func(h state.Holder) bool { return h.Tag == tag }); i >= 0 && tag != 0 {
		return i
	}
	if slices.Contains(e.Released, tag) {
		return -1
	}
	if i := slices.IndexFunc(e.Holders, func(h state.Holder) bool { return untagged(h) && fits(h) }); i >= 0 {
		return i
	}
	return slices.IndexFunc(e.Holders, untagged)
}

// withoutGateway fits a network that is about to ask for its gateway, or that has
// released it.
func withoutGateway(h state.Holder) bool { return !h.Gateway.IsValid() }

// serves reports whether a tag may have addresses. Ids without one cannot be told
// apart, so they may unless they can only be the ids of a lost network on this LAN.
func (e *entry) serves(tag state.Tag) bool {
	if tag == 0 {
		return !e.LAN || slices.ContainsFunc(e.Holders, untagged)
	}
	return e.holder(tag, withoutGateway) >= 0
}

// withHolder returns the grant's record with one holder replaced.
func (e *entry) withHolder(i int, h state.Holder) []state.Grant {
	record := e.Grant
	record.Holders = slices.Clone(record.Holders)
	record.Holders[i] = h
	return []state.Grant{record}
}

// withoutHolder returns the grant's record once the holder at i has let go.
func (e *entry) withoutHolder(i int, tag state.Tag) []state.Grant {
	const maxReleased = 64 // Only the removals under way at a kill are repeated.
	record := e.Grant
	record.Holders = slices.Delete(slices.Clone(record.Holders), i, i+1)
	record.Released = append(slices.Clone(record.Released[max(0, len(record.Released)+1-maxReleased):]), tag)
	return []state.Grant{record}
}
