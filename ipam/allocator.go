// Package ipam decides: which block a network gets, whether a subnet is safe,
// and which address a container gets. It is handed a snapshot of the host and
// knows nothing of the kernel, the disk or HTTP, so the plugin and the command
// line cannot disagree.
//
// A pool is a range that blocks come from, and a grant is a subnet that has been
// given out. Docker's protocol calls the second a pool, as RequestPool does.
package ipam

import (
	"crypto/rand"
	"net/netip"
	"time"

	"safe-ipam/ipam/state"
)

// Config is what an Allocator needs from the world. Settings are not among it:
// they come with each snapshot.
type Config struct {
	Boot state.Boot
	Now  func() time.Time
}

// An Allocator holds the state in memory. Its caller must store the Changes of each call before
// passing on the answer, and discard the allocator if that fails. It is not safe for concurrent use.
type Allocator struct {
	cfg      Config
	meta     state.Meta
	unstored []state.Change

	local   *ledger  // what is held
	cluster *cluster // and what is, as a Swarm's leader
	hints   hints    // what is remembered of the host
	keys    keys     // of named networks
	history history  // and of all networks

	// These are lost at a restart, harmlessly.
	departed departures
	repairs  journals
	// started is when this allocator or the engine last did. No older call is under way.
	started time.Time
}

// New returns an allocator that goes on from the given records.
func New(cfg Config, records state.Records) *Allocator {
	a := &Allocator{cfg: cfg, local: newLedger(len(records.Leases)), hints: hints{}, keys: keys{}, history: history{}, departed: departures{}, repairs: journals{}, started: cfg.Now()}
	a.cluster = newCluster(records.Overlays, cfg.Boot, a.started)
	a.apply(state.Change{Put: records})
	change := a.local.afterBoot(cfg.Boot)
	if meta := a.meta; !meta.ULA.IsValid() {
		meta.ULA = randomULA()
		change.Put.Meta = &meta
	}
	a.commit(change)
	return a
}

// EngineStarted notes that the engine has greeted the plugin, as it does after its start,
// after the plugin's, and when it comes to lead a Swarm.
func (a *Allocator) EngineStarted() {
	a.cluster.greeted()
	a.started = a.cfg.Now()
}

// randomULA returns a unique local /48 as RFC 4193 asks.
func randomULA() netip.Prefix {
	b := [16]byte{0xfd}
	_, _ = rand.Read(b[1:6]) // It never fails.
	return netip.PrefixFrom(netip.AddrFrom16(b), 48)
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
