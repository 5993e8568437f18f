package routes

import (
	"cmp"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// The kernel cannot be asked where a bridge's traffic would go before that bridge exists, so the
// builder follows the policy rules itself, for a packet that has no mark or the like.

// A tableRoute is a route that is no obstacle, in a table that comes before main.
type tableRoute struct {
	host.Obstacle
	throw bool
}

// noteTableRoute keeps a table's default and throw routes. With too many such routes, more
// looks captured than is, which costs a warning.
func (b *builder) noteTableRoute(route *Route, link int) {
	const maxThrows = 4096
	key := familyTable{route.Dst.Addr().Is6(), route.Table}
	throw := route.Action == Pass
	if b.ahead[key] != 0 && (isDefault(route.Dst) || throw && len(b.tableRoutes[key]) < maxThrows) {
		b.tableRoutes[key] = append(b.tableRoutes[key], tableRoute{
			host.Obstacle{Prefix: route.Dst, Kind: host.KindRoute, Link: b.linkName(link), Table: route.Table}, throw,
		})
	}
}

// captures returns the captures in the order of the rules. The copies in snap are marked.
func (b *builder) captures(snap *host.Snapshot) (found []host.Capture) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		isWinningCopy := o.Copy && !o.Outranked
		isNoObstacle := o.Container || snap.IgnoreRoutes.Has(o.Prefix)
		decides := isWinningCopy || o.Ahead != 0 && isNoObstacle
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
	all := cidr.Widen(rules[0].To, 0)
	open, jumped := cidr.SetOf(all), map[uint32][]*cidr.Set{}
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
			found = append(found, host.Capture{
				Ranges: matched,
				By:     host.Obstacle{Prefix: rule.To, Kind: host.KindRule, Ahead: rule.Priority},
			})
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
func (rule Rule) take(open *cidr.Set, all netip.Prefix) *cidr.Set {
	switch {
	case rule.Selective && rule.Inverted:
		return open.Take(all)
	case rule.Selective:
		return &cidr.Set{}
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
func lookUp(rule Rule, tableRoutes []tableRoute, matched, open *cidr.Set) (found []host.Capture) {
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
