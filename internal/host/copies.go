package host

import (
	"net/netip"
	"slices"
)

// Some VPN clients copy the route of every local interface onto their tunnel. Such
// a copy leads to no machine, and may stay for a while after its network has gone.
// It looks just like a real route that collides exactly, so it takes evidence:
// the same exit repeats every container network, or it has taken over a block of the
// pools, which no real network matches by chance.

type exit struct {
	link  string
	table uint32
}

type copyKey struct {
	exit
	prefix netip.Prefix
}

// markCopies marks the copies among the obstacles, and returns them.
func (t *Tracker) markCopies(r *Reading, snap *Snapshot, granted *subnetIndex) map[copyKey]bool {
	candidate := func(o Obstacle) bool { return o.Kind == KindRoute && o.Link != "" && !o.Container }
	if !slices.ContainsFunc(snap.Obstacles, candidate) {
		return nil
	}
	t.mu.Lock()
	before, sampled := t.copies, t.sockets.started
	t.mu.Unlock()
	bridges, gone := snap.bridgesBySubnet(), indexOf(t.networksSince(sampled))

	repeats := map[exit][]*Obstacle{}
	for i, o := range snap.Obstacles {
		known := bridges[o.Prefix] != nil || granted.has[o.Prefix] || gone.has[o.Prefix]
		if at := (exit{o.Link, o.Table}); candidate(o) && !r.kept.tolerated[o.Prefix] && (known || before[copyKey{at, o.Prefix}]) {
			repeats[at] = append(repeats[at], &snap.Obstacles[i])
		}
	}
	copies := map[copyKey]bool{}
	for at, routes := range repeats {
		proven := repeatsAll(routes, bridges) || slices.ContainsFunc(routes, func(o *Obstacle) bool {
			wins := o.Ahead != 0 || o.Table == TableMain && !o.Outranked
			return wins && snap.Settings.IsBlock(o.Prefix) && (bridges[o.Prefix] != nil || granted.has[o.Prefix])
		})
		for _, o := range routes {
			if key := (copyKey{at, o.Prefix}); proven || before[key] {
				o.Copy, o.Original, copies[key] = true, bridges[o.Prefix], true
			}
		}
	}
	return copies
}

// repeatsAll reports whether there are routes for several subnets, and for every
// bridge's IPv4 one.
func repeatsAll(routes []*Obstacle, bridges map[netip.Prefix]*Link) bool {
	repeated := map[netip.Prefix]bool{}
	for _, o := range routes {
		repeated[o.Prefix] = true
	}
	for subnet := range bridges {
		if subnet.Addr().Is4() && !repeated[subnet] {
			return false
		}
	}
	return len(bridges) > 0 && len(repeated) > 1
}

// bridgesBySubnet returns the container bridges.
func (s *Snapshot) bridgesBySubnet() map[netip.Prefix]*Link {
	named, bridges := map[string]*Link{}, map[netip.Prefix]*Link{}
	for i, l := range s.Links {
		named[l.Name] = &s.Links[i]
	}
	for _, a := range s.Addresses {
		if a.Container && !linkLocal6(a.Addr) && named[a.Link] != nil {
			bridges[a.Subnet] = named[a.Link]
		}
	}
	return bridges
}
