package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// NoteDockerdRanges keeps what dockerd's settings give it at its next start, and reports whether the ranges are news.
func (a *Allocator) NoteDockerdRanges(next state.DockerdRanges) (news bool) {
	meta := a.meta
	news = !slices.Equal(next.Docker0, meta.Dockerd.Docker0) || !slices.Equal(next.Pools, meta.Dockerd.Pools)
	if news {
		meta.Dockerd = next
		a.commit(state.Change{Put: state.Records{Meta: &meta}})
	}
	return news
}

// promised returns the subnets that docker0 is to have, and has not yet.
func (a *Allocator) promised(snap *Snapshot) (obstacles []host.Obstacle) {
	for _, p := range a.meta.Dockerd.Docker0 {
		if !slices.ContainsFunc(snap.Addresses, func(own host.Address) bool {
			return own.Link == host.DefaultBridge && cidr.Covers(own.Subnet, p)
		}) {
			obstacles = append(obstacles, host.Obstacle{Prefix: p, Kind: host.KindPromised, Link: host.DefaultBridge, Container: true})
		}
	}
	return obstacles
}

// builtInPools returns the pools that the built-in driver is configured with, now or from its next start.
func (d decider) builtInPools() []netip.Prefix {
	return slices.Concat(d.BuiltInPools, d.meta.Dockerd.Pools)
}
