package routes

import (
	"net/netip"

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
