package host

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
	"safe-ipam/internal/text"
)

// A Capture is space in which a network would be dead, although it hides nothing:
// its traffic is sent elsewhere before the kernel comes to its bridge's route.
//
// The kernel cannot be asked about a bridge that does not exist yet, so this file
// follows the rules itself, for a packet that has no mark or the like.
type Capture struct {
	Ranges *ranges.Set
	// By is the route or the rule that takes the traffic.
	By Obstacle
}

// A turn is a route that is no obstacle, in a table that comes before main.
type turn struct {
	Obstacle
	throw bool
}

// noteTurn keeps a table's default and throw routes. With too many of those, more
// looks captured than is, which costs a warning.
func (r *Reading) noteTurn(route *Route, link int) {
	const maxThrows = 4096
	key, throw := familyTable{route.Dst.Addr().Is6(), route.Table}, route.Action == Pass
	if r.ahead[key] != 0 && (isDefault(route.Dst) || throw && len(r.turns[key]) < maxThrows) {
		r.turns[key] = append(r.turns[key], turn{Obstacle{Prefix: route.Dst, Kind: KindRoute, Link: r.linkName(link), Table: route.Table}, throw})
	}
}

// captures returns them in the order of the rules. The copies in snap are marked.
func (r *Reading) captures(snap *Snapshot) (found []Capture) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		decides := o.Copy && !o.Outranked || o.Ahead != 0 && (o.Container || slices.Contains(snap.Settings.IgnoreRoutes, o.Prefix))
		if key := (familyTable{o.Prefix.Addr().Is6(), o.Table}); decides && o.Kind == KindRoute {
			r.turns[key] = append(r.turns[key], turn{Obstacle: o})
		}
	}
	for _, turns := range r.turns {
		slices.SortStableFunc(turns, func(a, b turn) int { return cmp.Compare(b.Prefix.Bits(), a.Prefix.Bits()) })
	}
	for _, rules := range r.rules {
		found = append(found, r.follow(rules)...)
	}
	return found
}

// follow sends all addresses of one family through its rules.
func (r *Reading) follow(rules []Rule) (found []Capture) {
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
			found = append(found, Capture{matched, Obstacle{Prefix: rule.To, Kind: KindRule, Ahead: rule.Priority}})
		default:
			if rule.Action == Forward {
				found = append(found, lookUp(rule, r.turns[familyTable{all.Addr().Is6(), rule.Table}], matched, open)...)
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
	return rule.Action == Forward && rule.Table == TableMain && rule.MinBits <= 16
}

// lookUp takes from matched what a table has a route for. What the table throws
// back goes to open.
func lookUp(rule Rule, turns []turn, matched, open *ranges.Set) (found []Capture) {
	for _, t := range turns {
		switch part := matched.Take(t.Prefix); {
		case t.throw || t.Prefix.Bits() < rule.MinBits:
			open.Merge(part)
		case !part.Empty() && !t.Container: // A bridge's route in such a table is a cure.
			t.Ahead = rule.Priority
			found = append(found, Capture{part, t.Obstacle})
		}
	}
	return found
}

// Bypass returns the commands that keep subnet's traffic on its bridge, if the
// obstacle would otherwise capture it and any are known.
func (o Obstacle) Bypass(subnet netip.Prefix) []string {
	ip := "ip"
	if subnet.Addr().Is6() {
		ip = "ip -6"
	}
	switch {
	case o.Ahead == 0 || o.Table == TableMain && o.Original == nil:
		return nil
	case o.Table != TableMain:
		return []string{fmt.Sprintf("%s rule add to %s lookup main pref %d", ip, subnet, o.Ahead-1)}
	}
	// No rule can choose between two routes of main, so the bridge gets a table of its
	// own. The rule names no range, and so is idle once the bridge has gone.
	table := 1_000_000 + o.Original.Index
	return []string{
		fmt.Sprintf("%s route add %s dev %s table %d", ip, subnet, text.ShellWord(text.Plain(o.Original.Name)), table),
		fmt.Sprintf("%s rule add lookup %d pref %d", ip, table, o.Ahead-1),
	}
}
