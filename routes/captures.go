package routes

import (
	"cmp"
	"net/netip"
	"slices"

	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// The kernel cannot be asked where a bridge's traffic would go before that bridge exists, so this
// file follows the policy rules itself, for a packet that has no mark or the like.

// A tableRoute is a route that is no obstacle, in a table that comes before main.
type tableRoute struct {
	host.Obstacle
	throw bool
}

// noteTableRoute keeps a table's default and throw routes. With too many of those, more
// looks captured than is, which costs a warning.
func (b *builder) noteTableRoute(route *Route, link int) {
	const maxThrows = 4096
	key, throw := familyTable{route.Dst.Addr().Is6(), route.Table}, route.Action == Pass
	if b.ahead[key] != 0 && (isDefault(route.Dst) || throw && len(b.tableRoutes[key]) < maxThrows) {
		b.tableRoutes[key] = append(b.tableRoutes[key], tableRoute{host.Obstacle{Prefix: route.Dst, Kind: host.KindRoute, Link: b.linkName(link), Table: route.Table}, throw})
	}
}

// captures returns them in the order of the rules. The copies in snap are marked.
func (b *builder) captures(snap *host.Snapshot) (found []host.Capture) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		decides := o.Copy && !o.Outranked || o.Ahead != 0 && (o.Container || slices.Contains(snap.Settings.IgnoreRoutes, o.Prefix))
		if key := (familyTable{o.Prefix.Addr().Is6(), o.Table}); decides && o.Kind == host.KindRoute {
			b.tableRoutes[key] = append(b.tableRoutes[key], tableRoute{Obstacle: o})
		}
	}
	for _, tableRoutes := range b.tableRoutes {
		slices.SortStableFunc(tableRoutes, func(a, b tableRoute) int { return cmp.Compare(b.Prefix.Bits(), a.Prefix.Bits()) })
	}
	for _, rules := range b.rules {
		found = append(found, b.follow(rules)...)
	}
	return found
}

// follow sends all addresses of one family through its rules.
func (b *builder) follow(rules []Rule) (found []host.Capture) {
	all := ranges.Widen(rules[0].To, 0)
	open, jumped := ranges.Of(all), map[uint32][]*ranges.Set{}
	for _, rule := range rules {
		for _, set := range jumped[rule.Priority] {
			open.Merge(set)
		}
		delete(jumped, rule.Priority)
		matched := rule.take(open, all)
		switch {
		case matched.Empty():
		case rule.Goto != 0:
			jumped[rule.Goto] = append(jumped[rule.Goto], matched)
		case rule.Action == Reject:
			found = append(found, host.Capture{Ranges: matched, By: host.Obstacle{Prefix: rule.To, Kind: host.KindRule, Ahead: rule.Priority}})
		default:
			if rule.Action == Forward {
				found = append(found, lookUp(rule, b.tableRoutes[familyTable{all.Addr().Is6(), rule.Table}], matched, open)...)
			}
			if !rule.findsBridges() {
				open.Merge(matched)
			}
		}
	}
	return found
}

// take removes from open what the rule matches, and returns it.
func (rule Rule) take(open *ranges.Set, all netip.Prefix) *ranges.Set {
	switch {
	case rule.Selective && rule.Inverted:
		return open.Take(all)
	case rule.Selective:
		return &ranges.Set{}
	case rule.Inverted:
		spared, matched := open.Take(rule.To), open.Take(all)
		open.Merge(spared)
		return matched
	}
	return open.Take(rule.To)
}

// findsBridges reports whether what the rule matches gets to the bridges' routes.
func (rule Rule) findsBridges() bool {
	return rule.Action == Forward && rule.Table == host.TableMain && rule.MinBits <= 16
}

// lookUp takes from matched what a table has a route for. What the table throws
// back goes to open.
func lookUp(rule Rule, tableRoutes []tableRoute, matched, open *ranges.Set) (found []host.Capture) {
	for _, t := range tableRoutes {
		switch part := matched.Take(t.Prefix); {
		case t.throw || t.Prefix.Bits() < rule.MinBits:
			open.Merge(part)
		case !part.Empty() && !t.Container: // A bridge's route in such a table is a cure.
			t.Ahead = rule.Priority
			found = append(found, host.Capture{Ranges: part, By: t.Obstacle})
		}
	}
	return found
}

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
func (t *Tracker) markCopies(b *builder, snap *host.Snapshot, granted *subnetIndex) map[copyKey]bool {
	candidate := func(o host.Obstacle) bool { return o.Kind == host.KindRoute && o.Link != "" && !o.Container }
	if !slices.ContainsFunc(snap.Obstacles, candidate) {
		return nil
	}
	t.mu.Lock()
	before, sampled := t.copies, t.sockets.started
	t.mu.Unlock()
	bridges, gone := bridgesBySubnet(snap), indexOf(t.networksSince(sampled))

	repeats := map[exit][]*host.Obstacle{}
	for i, o := range snap.Obstacles {
		known := bridges[o.Prefix] != nil || granted.has[o.Prefix] || gone.has[o.Prefix]
		if at := (exit{o.Link, o.Table}); candidate(o) && !b.kept.tolerated[o.Prefix] && (known || before[copyKey{at, o.Prefix}]) {
			repeats[at] = append(repeats[at], &snap.Obstacles[i])
		}
	}
	copies := map[copyKey]bool{}
	for at, routes := range repeats {
		proven := repeatsAll(routes, bridges) || slices.ContainsFunc(routes, func(o *host.Obstacle) bool {
			wins := o.Ahead != 0 || o.Table == host.TableMain && !o.Outranked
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
func repeatsAll(routes []*host.Obstacle, bridges map[netip.Prefix]*host.Link) bool {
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
func bridgesBySubnet(s *host.Snapshot) map[netip.Prefix]*host.Link {
	named, bridges := map[string]*host.Link{}, map[netip.Prefix]*host.Link{}
	for i, l := range s.Links {
		named[l.Name] = &s.Links[i]
	}
	for _, a := range s.Addresses {
		if a.Container && !host.LinkLocal6(a.Addr) && named[a.Link] != nil {
			bridges[a.Subnet] = named[a.Link]
		}
	}
	return bridges
}
