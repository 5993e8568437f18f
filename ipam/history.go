package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// history holds what this host's own networks have taught, by kind and range.
type history map[historyKey]state.HistoryEntry

type historyKey struct {
	kind   state.HistoryKind
	prefix netip.Prefix
}

// maxHistory bounds each kind.
const maxHistory = 1024

func keyOf(m state.HistoryEntry) historyKey { return historyKey{m.Kind, m.Prefix} }

// counts reports whether an entry still does. What a project's file asks for does
// not age, however long the project is up or down.
func counts(m state.HistoryEntry, now time.Time) bool {
	return m.Kind == state.WasPinned || m.Kind == state.WasFixed || now.Sub(m.Time) <= hintLife
}

func (h history) has(kind state.HistoryKind, p netip.Prefix, now time.Time) bool {
	m, ok := h[historyKey{kind, p}]
	return ok && counts(m, now)
}

// ranges returns those with an entry of one kind.
func (h history) ranges(kind state.HistoryKind, now time.Time) (prefixes []netip.Prefix) {
	for _, m := range h {
		if m.Kind == kind && counts(m, now) {
			prefixes = append(prefixes, m.Prefix)
		}
	}
	return prefixes
}

// add puts entries of one kind in a change, and makes room for them. One that
// exists is renewed once a day at most.
func (h history) add(change *state.Change, kind state.HistoryKind, now time.Time, prefixes ...netip.Prefix) {
	fresh := map[netip.Prefix]bool{}
	for _, p := range prefixes {
		if old, known := h[historyKey{kind, p}]; (!known || now.Sub(old.Time).Abs() >= day) && !fresh[p] && len(fresh) < maxHistory {
			fresh[p] = true
			change.Put.History = append(change.Put.History, state.HistoryEntry{Kind: kind, Prefix: p, Time: now})
		}
	}
	if len(fresh) == 0 {
		return
	}
	var others []state.HistoryEntry
	for _, m := range h {
		if m.Kind == kind && !fresh[m.Prefix] {
			others = append(others, m)
		}
	}
	if excess := len(others) + len(fresh) - maxHistory; excess > 0 {
		slices.SortFunc(others, func(m, n state.HistoryEntry) int { return cmp.Or(m.Time.Compare(n.Time), m.Prefix.Compare(n.Prefix)) })
		change.Delete.History = append(change.Delete.History, others[:excess]...)
	}
}

// A dual-stack network has one subnet of each family under the same key.
type keyName struct {
	name string
	v6   bool
}

// keys holds the subnet that each named network had last.
type keys map[keyName]state.Key

const maxKeys = 1024

func nameOf(k state.Key) keyName {
	return keyName{k.Name, k.Subnet.Addr().Is6()}
}

// lastTime returns the subnet that the request's key had, if it still fits and
// is clear of avoid.
func (ks keys) lastTime(req Request, pools []settings.Pool, avoid []*ranges.Set) (netip.Prefix, bool) {
	key, ok := ks[keyName{req.key, req.v6}]
	return key.Subnet, ok && slices.ContainsFunc(pools, func(p settings.Pool) bool {
		return ranges.Covers(p.Base, key.Subnet) && key.Subnet.Bits() == cmp.Or(req.bits, key.Subnet.Bits())
	}) && !slices.ContainsFunc(avoid, func(set *ranges.Set) bool { return set.Overlaps(key.Subnet) })
}

// awaitingOthers returns the subnets that wait for other keys to come back.
func (ks keys) awaitingOthers(req Request, granted *ranges.Set) *ranges.Set {
	own := ks[keyName{req.key, req.v6}].Subnet
	var subnets []netip.Prefix
	for _, key := range ks {
		// Keys that have shared a subnet must not keep each other from it.
		if key.Subnet != own && !granted.Covers(key.Subnet) {
			subnets = append(subnets, key.Subnet)
		}
	}
	return ranges.Of(subnets...)
}

// tie returns the change that stores a key, and makes room for it.
func (ks keys) tie(key state.Key, granted *ranges.Set) (change state.Change) {
	change.Put.Keys = []state.Key{key}
	if _, known := ks[nameOf(key)]; !known && len(ks) >= maxKeys {
		change.Delete.Keys = []state.Key{slices.MinFunc(slices.Collect(maps.Values(ks)), func(k, l state.Key) int {
			return cmp.Or(compareBools(granted.Overlaps(k.Subnet), granted.Overlaps(l.Subnet)), k.Used.Compare(l.Used))
		})}
	}
	return change
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// A host may use a container as its name server or its router, and goes on naming
// that address while the container, or its whole network, is down. Taking it for
// another machine's would keep the container from ever coming back.

// An occupant is what has an address.
type occupant int

const (
	otherMachine       occupant = iota
	automaticContainer          // It comes back only if the address is given out unasked.
	fixedContainer
)

// occupantOf says whose an address is that the host relies on.
func (a *Allocator) occupantOf(addr netip.Addr) occupant {
	p, now := ranges.Single(addr), a.cfg.Now()
	l, recorded := a.local.leases[addr]
	_, justLeft := a.departed[addr]
	switch {
	case recorded && (l.use == state.UseAuxiliary || l.owner.Overlay):
		return otherMachine
	case l.fixed:
		return fixedContainer
	case recorded && !l.owner.tolerates(addr) || justLeft || a.history.has(state.WasServing, p, now):
		return automaticContainer
	case a.history.has(state.WasFixed, p, now):
		return fixedContainer
	}
	return otherMachine
}

// tolerates reports whether the host relied on addr before the network was made.
func (e *entry) tolerates(addr netip.Addr) bool {
	return slices.Contains(e.Tolerated, ranges.Single(addr))
}

// servers returns the host's name servers and next hops that are containers.
func (a *Allocator) servers(snap *host.Snapshot) []netip.Addr {
	found := []netip.Addr{}
	for _, o := range snap.Obstacles {
		if (o.Kind == host.KindResolver || o.Kind.IsHop()) && a.occupantOf(o.Prefix.Addr()) != otherMachine {
			found = append(found, o.Prefix.Addr())
		}
	}
	return found
}

// noteServers notes those of them that no record would outlive.
func (a *Allocator) noteServers(change *state.Change, servers []netip.Addr) {
	a.noteServing(change, slices.DeleteFunc(slices.Clone(servers), func(addr netip.Addr) bool { return a.occupantOf(addr) != automaticContainer }))
}

func (a *Allocator) noteServing(change *state.Change, addrs []netip.Addr) {
	var serving []netip.Prefix
	for _, addr := range addrs {
		serving = append(serving, ranges.Single(addr))
	}
	a.history.add(change, state.WasServing, a.cfg.Now(), serving...)
}

// NoteServing notes name servers of the host that are containers on other drivers' networks.
func (a *Allocator) NoteServing(addrs []netip.Addr) {
	var change state.Change
	a.noteServing(&change, addrs)
	a.commit(change)
}

// departures holds the automatic addresses that have been released, until a later
// sample has shown whether the host relies on them.
type departures map[netip.Addr]time.Time

func (ds departures) sampled(taken time.Time) {
	maps.DeleteFunc(ds, func(_ netip.Addr, left time.Time) bool { return left.Before(taken) })
}
