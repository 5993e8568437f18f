package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

// A stretch is a part of a pool, to be searched from its low end.
type stretch struct {
	span netipx.IPRange
	bits int
	why  string
}

// A wish is a set of addresses that a block should be clear of, where there is room.
type wish struct {
	avoid *ranges.Set
	// what names it in the warning when it is given up. Some need none.
	what string
	// weak says that keeping a key's subnet matters more.
	weak bool
}

// wishes lists them from the strongest to the weakest.
func (d decider) wishes(req Request) []wish {
	risky := &ranges.Set{}
	if req.engineChecks {
		risky = d.rejected(stopsSomeEngine)
	}
	near, remembered := d.hintSets()
	returned, suspect := d.returned(req.v6)
	return []wish{
		{avoid: d.captured()}, // The judgement warns of it.
		{avoid: risky, weak: true},
		{avoid: returned, weak: true},
		{avoid: d.keys.awaitingOthers(req, &d.held.subnets), what: "the subnets of other keys"},
		{avoid: remembered, what: "ranges that this host has used before"},
		{avoid: near, what: "the neighbourhood of ranges in use", weak: true},
		{avoid: suspect, weak: true},
		{avoid: ranges.Of(append(d.history.marked(state.MarkPinned, d.now), popularPins()...)...), weak: true},
		{avoid: d.builtInSpace(), weak: true},
	}
}

// choose returns the first free block that meets the strongest wishes. A wish is
// given up only if no block in any pool meets both it and those that were kept.
func (d decider) choose(req Request) (Grant, error) {
	hard := []*ranges.Set{&d.held.subnets, d.obstructed(d.candidates(req)), d.forbidden(req.avoid)}
	if req.engineChecks {
		hard = append(hard, d.rejected(stopsEveryEngine))
	}
	// The copy of a network that is gone is in the way of all but its own key.
	stretches, avoid := d.searchOrder(req), append(slices.Clip(hard), ranges.Of(host.Prefixes(d.copies())...))
	grant, found := firstBlock(stretches, avoid)
	var gaveUp string
	for _, w := range d.wishes(req) {
		more := append(slices.Clip(avoid), w.avoid)
		if !found || w.avoid.Overlaps(grant.ID.Subnet) {
			better, ok := firstBlock(stretches, more)
			if !ok {
				gaveUp = cmp.Or(gaveUp, w.what)
				continue
			}
			grant = better
		}
		if avoid = more; !w.weak {
			hard = append(hard, w.avoid)
		}
	}

	if subnet, ok := d.keys.lastTime(req, d.Settings.Pools, hard); ok && !d.likelyTaken(subnet) {
		grant = Grant{ID: state.PoolID{GrantID: whole(subnet)}, Reason: "the subnet that its key had last time"}
	} else if !found {
		return Grant{}, d.explainFull(req)
	} else if gaveUp != "" {
		grant.Warnings = []string{fmt.Sprintf("no free block is clear of %s, so %s is used; add a range to POOLS for more room", gaveUp, grant.ID)}
	}
	subnet := grant.ID.Subnet
	route, risky := d.rejectingRoute(subnet, stopsSomeEngine)
	if grant.mayBeRejected = risky && req.engineChecks; grant.mayBeRejected && d.spinning() {
		return Grant{}, errors.New(adviseAnySubnet(route, subnet.Bits()))
	}
	grant.conflicts = d.judge(Network{}, subnet)
	grant.Warnings = append(grant.Warnings, warnings(grant.conflicts)...)
	return grant, nil
}

func firstBlock(stretches []stretch, avoid []*ranges.Set) (Grant, bool) {
	for _, s := range stretches {
		if block, ok := ranges.FirstFree(s.span, s.bits, avoid...); ok {
			return Grant{ID: state.PoolID{GrantID: whole(block)}, Reason: s.why}, true
		}
	}
	return Grant{}, false
}

// popularPins returns what published Compose files often pin in the default pools,
// such as mailcow's 172.22.1.0/24. A block there would make such a project fail.
func popularPins() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("172.22.0.0/23"), netip.MustParsePrefix("172.23.0.0/24")}
}

// builtInSpace returns where the built-in driver takes its subnets. It cannot see a
// network that has no address on the host, and fails on it for ever; and no request
// says whether its network will have one. Pools that the user has put in order stay so.
func (d decider) builtInSpace() *ranges.Set {
	if !d.Settings.HasDefaultPools() {
		return &ranges.Set{}
	}
	return ranges.Of(netip.MustParsePrefix("172.16.0.0/12"))
}

// captured returns where a network's traffic would not reach its bridge, but for
// copies, which follow a network wherever it goes.
func (d decider) captured() *ranges.Set {
	var all []netip.Prefix
	for _, c := range d.Captures {
		if !c.By.Copy {
			all = append(all, c.Ranges.Prefixes()...)
		}
	}
	return ranges.Of(all...)
}

func (d decider) copies() (found []host.Obstacle) {
	for _, o := range d.Obstacles {
		if o.Copy {
			found = append(found, o)
		}
	}
	return found
}

// candidates returns the pools that can serve req, with its block size.
func (d decider) candidates(req Request) []settings.Pool {
	var pools []settings.Pool
	for _, p := range d.Settings.Pools {
		if p.Size = cmp.Or(req.bits, p.Size); p.Base.Addr().Is6() == req.v6 && p.Size >= p.Base.Bits() {
			pools = append(pools, p)
		}
	}
	return pools
}

// searchOrder lists where to look for a block.
//
// An uplink that is a block of a pool suggests that this host is a container under
// another safe-ipam. It sees the level above, but not the levels above that; those
// took their blocks earlier in the same order, so the search starts past the uplink.
func (d decider) searchOrder(req Request) []stretch {
	pools := d.candidates(req)
	var order []stretch
	for _, p := range pools {
		order = append(order, stretch{netipx.RangeOfPrefix(p.Base), p.Size, "the first free block of " + p.Base.String()})
	}
	for _, uplink := range d.Uplinks {
		i := slices.IndexFunc(pools, func(p settings.Pool) bool { return ranges.Covers(p.Base, uplink) })
		if i < 0 || !d.Settings.IsBlock(uplink) {
			continue
		}
		above := stretch{
			span: netipx.IPRangeFrom(netipx.PrefixLastIP(uplink).Next(), order[i].span.To()),
			bits: order[i].bits,
			why:  fmt.Sprintf("%s past the uplink %s", order[i].why, uplink),
		}
		return slices.Concat([]stretch{above}, order[i:], order[:i])
	}
	return order
}

// obstructed returns all that the host uses, but for copies.
func (d decider) obstructed(pools []settings.Pool) *ranges.Set {
	used := slices.Clone(d.Bulk)
	for _, o := range d.Obstacles {
		if !o.Copy && !slicedBy(pools, o) {
			used = append(used, o.Prefix)
		}
	}
	return ranges.Of(used...)
}

// slicedBy reports whether a pool was put inside a sparse range, to cut it up.
func slicedBy(pools []settings.Pool, o host.Obstacle) bool {
	return o.Sparse && slices.ContainsFunc(pools, func(p settings.Pool) bool { return ranges.Covers(o.Prefix, p.Base) && p.Size > o.Prefix.Bits() })
}

// forbidden returns what is never chosen, whatever the host looks like.
func (d decider) forbidden(also []netip.Prefix) *ranges.Set {
	thisNetwork := netip.MustParsePrefix("0.0.0.0/8") // The engine reads 0.0.0.0/N as "any subnet".
	return ranges.Of(slices.Concat(d.Settings.Exclude, host.Prefixes(unusable()), also, []netip.Prefix{thisNetwork})...)
}

// hintSets returns the neighbourhoods and the memory, as far as they touch a pool.
func (d decider) hintSets() (near, remembered *ranges.Set) {
	outside, sliced := make([]host.Obstacle, 0, len(d.Obstacles)), map[netip.Prefix]bool{}
	for _, o := range d.Obstacles {
		if slicedBy(d.Settings.Pools, o) {
			sliced[o.Prefix] = true
		} else if d.held.isHint(o, d.residents) {
			outside = append(outside, o)
		}
	}
	var memory []netip.Prefix
	for _, hint := range d.hints {
		if !sliced[hint.Prefix] {
			memory = append(memory, hint.Prefix)
		}
	}
	pools, near := ranges.Of(d.Settings.Bases()...), &ranges.Set{}
	for _, p := range slices.Concat(host.Prefixes(outside), d.Bulk, memory) {
		if p = ranges.Neighbourhood(p); pools.Overlaps(p) && !near.Covers(p) {
			near.Add(p)
		}
	}
	return near, ranges.Of(slices.DeleteFunc(memory, func(p netip.Prefix) bool { return !pools.Overlaps(p) })...)
}
