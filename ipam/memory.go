package ipam

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

const (
	day      = 24 * time.Hour
	hintLife = 30 * day
	maxHints = 2048
)

// memory yields the hints that count now.
func (a *Allocator) memory() iter.Seq[state.Hint] {
	return func(yield func(state.Hint) bool) {
		now := a.cfg.Now()
		for _, hint := range a.hints {
			if !a.outdated(hint, now) && !yield(hint) {
				return
			}
		}
	}
}

func (a *Allocator) outdated(hint state.Hint, now time.Time) bool {
	return now.Sub(hint.Seen) > hintLife || hint.Kind.Ignorable() && slices.Contains(a.cfg.Settings.IgnoreRoutes, hint.Prefix)
}

// privateRanges returns the only ranges that are ever remembered.
func (a *Allocator) privateRanges() []netip.Prefix {
	return append(host.Private(), a.sourceRanges()...)
}

// SampleFocus says what a snapshot must hold for Observe and Collisions.
func (a *Allocator) SampleFocus() host.Focus {
	focus := host.Focus{Areas: a.privateRanges(), Ignore: a.cfg.Settings.IgnoreRoutes}
	for id, p := range a.pools {
		if p.LAN {
			focus.Areas = append(focus.Areas, id.Subnet) // for all of its next hops
		} else {
			focus.Subnets = append(focus.Subnets, id.Subnet)
		}
	}
	return focus
}

// Observe remembers what a sample of the host shows, and writes only if that is
// news. Haunted is kept for host.History.Recall.
func (a *Allocator) Observe(snap *host.Snapshot, haunted []netip.Prefix) error {
	var onLink []netip.Prefix
	bridges := map[string]bool{}
	for _, own := range snap.Addresses {
		onLink = append(onLink, own.Subnet)
		bridges[own.Link] = own.Container
	}
	links := ranges.Of(onLink...)

	var seen []state.Hint
	for _, o := range snap.Obstacles {
		if !a.isHint(o) || o.Kind != host.KindInterface && links.Covers(o.Prefix) {
			continue
		}
		if o.Kind == host.KindPeer {
			o.Prefix, o.Kind = host.PeerRange(o.Prefix.Addr()), host.KindFlow
		}
		seen = append(seen, state.Hint{Prefix: o.Prefix, Kind: o.Kind, Link: o.Link})
	}
	// A bridge with a name of its own shows itself to be Docker's only when its
	// first container starts.
	change := a.remember(seen, haunted, func(hint state.Hint) bool { return bridges[hint.Link] })

	for _, p := range a.pools {
		if record, changed := withNeighbours(p.Pool, snap); changed {
			change.Put.Pools = append(change.Put.Pools, record)
		}
	}
	a.latest = snap
	return a.commit(change)
}

// ObserveFlows is Observe for the outside ends of tracked flows.
func (a *Allocator) ObserveFlows(outsiders, haunted []netip.Prefix) error {
	var seen []state.Hint
	for _, p := range outsiders {
		seen = append(seen, state.Hint{Prefix: p, Kind: host.KindFlow})
	}
	return a.commit(a.remember(seen, haunted, func(state.Hint) bool { return false }))
}

// remember returns the change that adds what was seen to the memory.
func (a *Allocator) remember(seen []state.Hint, haunted []netip.Prefix, mistaken func(state.Hint) bool) (change state.Change) {
	now, areas := a.cfg.Now(), ranges.Of(a.privateRanges()...)
	next := maps.Clone(a.hints)
	maps.DeleteFunc(next, func(_ netip.Prefix, hint state.Hint) bool { return a.outdated(hint, now) || mistaken(hint) })
	for _, hint := range seen {
		if old, known := next[hint.Prefix]; areas.Overlaps(hint.Prefix) && (!known || now.Sub(old.Seen).Abs() >= day) {
			hint.Seen = now
			next[hint.Prefix] = hint
		}
	}
	if len(next) > maxHints {
		for _, hint := range slices.SortedFunc(maps.Values(next), a.byWorth(now))[maxHints:] {
			delete(next, hint.Prefix)
		}
	}

	for p, hint := range a.hints {
		if _, kept := next[p]; !kept {
			change.Delete.Hints = append(change.Delete.Hints, hint)
		}
	}
	for p, hint := range next {
		if a.hints[p] != hint {
			change.Put.Hints = append(change.Put.Hints, hint)
		}
	}
	if !slices.Equal(haunted, a.meta.Haunted) {
		meta := a.meta
		meta.Haunted = haunted
		change.Put.Meta = &meta
	}
	return change
}

// byWorth puts first the hints that a full memory keeps: the widest, so that a
// thousand host routes cannot push out one VPN, then the most recent by whole
// days, then those already stored, so that a steady host causes no writes.
func (a *Allocator) byWorth(now time.Time) func(h, k state.Hint) int {
	length := func(p netip.Prefix) int {
		if p.Addr().Is6() {
			return p.Bits() - 40 // A /64 is worth a /24.
		}
		return p.Bits()
	}
	return func(h, k state.Hint) int {
		_, hStored := a.hints[h.Prefix]
		_, kStored := a.hints[k.Prefix]
		return cmp.Or(
			cmp.Compare(length(h.Prefix), length(k.Prefix)),
			cmp.Compare(now.Sub(h.Seen)/day, now.Sub(k.Seen)/day),
			compareBools(kStored, hStored),
			h.Prefix.Compare(k.Prefix),
		)
	}
}
