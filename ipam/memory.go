package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

const (
	day      = 24 * time.Hour
	hintLife = 30 * day
	maxHints = 2048
)

// hints holds the ranges that the host was seen to use.
type hints map[netip.Prefix]state.Hint

// current returns the hints that count now.
func (hs hints) current(now time.Time, s settings.Settings) []state.Hint {
	all := slices.AppendSeq(make([]state.Hint, 0, len(hs)), maps.Values(hs))
	return slices.DeleteFunc(all, func(h state.Hint) bool { return outdated(h, now, s) })
}

func lowestFirst(h, k state.Hint) int { return h.Prefix.Compare(k.Prefix) }

func outdated(hint state.Hint, now time.Time, s settings.Settings) bool {
	return now.Sub(hint.Seen) > hintLife || hint.Kind.Ignorable() && slices.Contains(s.IgnoreRoutes, hint.Prefix)
}

// SampleFocus says what a snapshot must hold for Observe, Networks and Status.
func (a *Allocator) SampleFocus(s settings.Settings) host.Focus {
	s = a.Focus(s).Settings
	focus := host.Focus{Settings: s, Subnets: a.ContainerSubnets(), Areas: localSpace(s)}
	for id, e := range a.local.grants {
		if e.LAN {
			focus.Areas = append(focus.Areas, id.Subnet) // for all of its next hops
		}
	}
	return focus
}

// Observe remembers what a sample of the host shows, and writes only if that is news.
func (a *Allocator) Observe(snap *host.Snapshot) error {
	var onLink []netip.Prefix
	// A bridge with a name of its own shows itself to be Docker's only when its
	// first container starts, and may be remembered by then.
	bridges := map[string]bool{}
	for _, own := range snap.Addresses {
		onLink = append(onLink, own.Subnet)
		bridges[own.Link] = own.Container
	}
	links := ranges.Of(onLink...)

	var seen []state.Hint
	for _, o := range snap.Obstacles {
		if !a.local.isHint(o) || o.Kind != host.KindInterface && links.Covers(o.Prefix) {
			continue
		}
		if o.Kind == host.KindPeer {
			o.Prefix, o.Kind = host.PeerRange(o.Prefix.Addr()), host.KindFlow
		}
		seen = append(seen, state.Hint{Prefix: o.Prefix, Kind: o.Kind, Link: o.Link})
	}
	change := a.hints.remember(seen, bridges, a.cfg.Now(), snap.Settings)

	for _, e := range a.local.grants {
		if e.LAN {
			e.neighbours, _ = neighbours(e.ID.Subnet, snap)
		}
		if record, changed := withNeighbours(e.Grant, snap); changed {
			change.Put.Grants = append(change.Put.Grants, record)
		}
	}
	return a.commit(change)
}

// ObserveFlows is Observe for the outside ends of the flows of the host in snap.
func (a *Allocator) ObserveFlows(outsiders []netip.Prefix, snap *host.Snapshot) error {
	var seen []state.Hint
	for _, p := range outsiders {
		seen = append(seen, state.Hint{Prefix: p, Kind: host.KindFlow})
	}
	return a.commit(a.hints.remember(seen, nil, a.cfg.Now(), snap.Settings))
}

// isHint reports whether o says anything about the world outside this host. The
// tracker cannot know of a subnet that was granted during the reading.
func (l *ledger) isHint(o host.Obstacle) bool {
	return !o.Container && !slices.ContainsFunc(l.overlapping(o.Prefix), func(e *entry) bool {
		return !e.LAN && ranges.Covers(e.ID.Subnet, o.Prefix) && (o.Link == "" || o.Prefix == e.ID.Subnet)
	})
}

// remember returns the change that adds what was seen, and drops what is outdated
// or was seen on one of Docker's bridges.
func (hs hints) remember(seen []state.Hint, bridges map[string]bool, now time.Time, s settings.Settings) (change state.Change) {
	areas := ranges.Of(localSpace(s)...)
	next := maps.Clone(hs)
	maps.DeleteFunc(next, func(_ netip.Prefix, hint state.Hint) bool { return outdated(hint, now, s) || bridges[hint.Link] })
	for _, hint := range seen {
		if old, known := next[hint.Prefix]; areas.Overlaps(hint.Prefix) && (!known || now.Sub(old.Seen).Abs() >= day) {
			hint.Seen = now
			next[hint.Prefix] = hint
		}
	}
	if len(next) > maxHints {
		for _, hint := range slices.SortedFunc(maps.Values(next), hs.byWorth(now))[maxHints:] {
			delete(next, hint.Prefix)
		}
	}

	for p, hint := range hs {
		if _, kept := next[p]; !kept {
			change.Delete.Hints = append(change.Delete.Hints, hint)
		}
	}
	for p, hint := range next {
		if hs[p] != hint {
			change.Put.Hints = append(change.Put.Hints, hint)
		}
	}
	return change
}

// byWorth puts first the hints that a full memory keeps: the widest, so that a
// thousand host routes cannot push out one VPN, then the most recent by whole
// days, then the host's own subnets, then those already stored, so that a steady
// host causes no writes.
func (hs hints) byWorth(now time.Time) func(h, k state.Hint) int {
	length := func(p netip.Prefix) int {
		if p.Addr().Is6() {
			return p.Bits() - 40 // A /64 is worth a /24.
		}
		return p.Bits()
	}
	return func(h, k state.Hint) int {
		_, hStored := hs[h.Prefix]
		_, kStored := hs[k.Prefix]
		return cmp.Or(
			cmp.Compare(length(h.Prefix), length(k.Prefix)),
			cmp.Compare(now.Sub(h.Seen)/day, now.Sub(k.Seen)/day),
			compareBools(k.Kind == host.KindInterface, h.Kind == host.KindInterface),
			compareBools(kStored, hStored),
			h.Prefix.Compare(k.Prefix),
		)
	}
}
