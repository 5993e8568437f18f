package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
)

// A Collision is something on the host that overlaps a network given out.
type Collision struct {
	Subnet netip.Prefix
	With   host.Obstacle
}

// Collisions returns, for each network and each link, the most telling route or
// address that overlaps the network and was not allowed to when it was made.
func (a *Allocator) Collisions(snap *host.Snapshot) []Collision {
	type pair struct {
		subnet netip.Prefix
		link   string
	}
	var suspects []host.Obstacle
	for _, o := range snap.Obstacles {
		// A peer or a name server inside a network is taken for a container.
		if a.given.Overlaps(o.Prefix) && o.Kind != host.KindPeer && o.Kind != host.KindResolver && !a.onOwnBridge(o) {
			suspects = append(suspects, o)
		}
	}
	slices.SortFunc(suspects, host.Compare)
	var collisions []Collision
	seen := map[pair]bool{}
	for _, o := range suspects {
		for _, p := range a.overlappingPools(o.Prefix) {
			if key := (pair{p.ID.Subnet, o.Link}); !p.LAN && !seen[key] && !slices.Contains(p.Tolerated, o.Prefix) {
				seen[key] = true
				collisions = append(collisions, Collision{p.ID.Subnet, o})
			}
		}
	}
	return collisions
}

// onOwnBridge reports whether o is part of a container network that is ours, or
// leads through a container. Another driver's network may still collide.
func (a *Allocator) onOwnBridge(o host.Obstacle) bool {
	if !o.Container || o.Kind != host.KindInterface {
		return o.Container
	}
	return a.pools[state.PoolID{Subnet: o.Prefix, Range: o.Prefix}] != nil ||
		slices.ContainsFunc(a.overlappingPools(o.Prefix), func(p *pool) bool { return p.ID.Subnet == o.Prefix })
}
