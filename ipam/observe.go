package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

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
