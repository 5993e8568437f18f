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
	"math/rand/v2"
	"net/netip"
	"time"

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
