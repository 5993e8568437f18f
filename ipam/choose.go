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
)

// A stretch is a part of a pool, to be searched from its low end.
type stretch struct {
	span netipx.IPRange
	bits int
	why  string
}

// choose returns the first free block. Hints are given up one kind at a time,
// the weakest first, and only when no block in any pool is clear of them.
func (d decider) choose(req Request) (Grant, error) {
	stretches := d.searchOrder(req)
	hard, risky := []*ranges.Set{&d.held.subnets, d.obstructed(), d.forbidden(req.avoid)}, &ranges.Set{}
	if req.engineChecks {
		hard, risky = append(hard, d.rejected(stopsEveryEngine)), d.rejected(stopsSomeEngine)
	}
	near, remembered := d.hintSets()
	keyed := d.keys.awaitingOthers(req, &d.held.subnets)
	tiers := []struct {
		avoid  []*ranges.Set
		gaveUp string
	}{
		{[]*ranges.Set{keyed, remembered, near}, ""},
		{[]*ranges.Set{keyed, remembered}, "the neighbourhood of ranges in use"},
		{[]*ranges.Set{keyed}, "ranges that this host has used before"},
		{nil, "the subnets of other keys"},
	}
	for _, engine := range []*ranges.Set{risky, {}} {
		for _, tier := range tiers {
			avoid := slices.Concat(hard, []*ranges.Set{engine}, tier.avoid)
			grant, ok := d.keys.lastTime(req, d.Settings.Pools, avoid, near, risky)
			if !ok {
				if grant, ok = firstBlock(stretches, avoid); ok && tier.gaveUp != "" {
					grant.Warnings = []string{fmt.Sprintf("no free block is clear of %s, so %s is used; add a range to POOLS for more room", tier.gaveUp, grant.ID)}
				}
			}
			if !ok {
				continue
			}
			subnet := grant.ID.Subnet
			if grant.mayBeRejected = risky.Overlaps(subnet); grant.mayBeRejected && d.loop.spinning(d.now) {
				route, _ := d.rejectingRoute(subnet, stopsSomeEngine)
				return Grant{}, errors.New(adviseAnySubnet(route, subnet.Bits()))
			}
			grant.conflicts = d.judge(Network{}, subnet)
			grant.Warnings = append(grant.Warnings, warnings(grant.conflicts)...)
			return grant, nil
		}
	}
	return Grant{}, d.explainFull(req)
}

func firstBlock(stretches []stretch, avoid []*ranges.Set) (Grant, bool) {
	for _, s := range stretches {
		if block, ok := ranges.FirstFree(s.span, s.bits, avoid...); ok {
			return Grant{ID: whole(block), Reason: s.why}, true
		}
	}
	return Grant{}, false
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
// An uplink inside a pool suggests that this host is a container under another
// safe-ipam. It sees the level above, but not the levels above that; those took
// their blocks earlier in the same order, so the search starts past the uplink.
func (d decider) searchOrder(req Request) []stretch {
	pools := d.candidates(req)
	var order []stretch
	for _, p := range pools {
		order = append(order, stretch{netipx.RangeOfPrefix(p.Base), p.Size, "the first free block of " + p.Base.String()})
	}
	for _, uplink := range d.Uplinks {
		i := slices.IndexFunc(pools, func(p settings.Pool) bool { return ranges.Covers(p.Base, uplink) })
		if i < 0 {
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

// obstructed returns all that the host uses.
func (d decider) obstructed() *ranges.Set {
	return ranges.Of(append(host.Prefixes(d.Obstacles), d.Bulk...)...)
}

// forbidden returns what is never chosen, whatever the host looks like.
func (d decider) forbidden(also []netip.Prefix) *ranges.Set {
	thisNetwork := netip.MustParsePrefix("0.0.0.0/8") // The engine reads 0.0.0.0/N as "any subnet".
	return ranges.Of(slices.Concat(d.Settings.Exclude, host.Prefixes(unusable()), also, []netip.Prefix{thisNetwork})...)
}

// neighbourhood returns the /16 around a narrower IPv4 range, and any other
// range as it is.
func neighbourhood(p netip.Prefix) netip.Prefix {
	if p.Addr().Is6() {
		return p
	}
	return ranges.Widen(p, 16)
}

// hintSets returns the neighbourhoods and the memory, as far as they touch a pool.
func (d decider) hintSets() (near, remembered *ranges.Set) {
	var memory []netip.Prefix
	for _, hint := range d.hints {
		memory = append(memory, hint.Prefix)
	}
	outside := slices.DeleteFunc(slices.Clone(d.Obstacles), func(o host.Obstacle) bool { return !d.held.isHint(o) })
	pools, near := ranges.Of(d.Settings.Bases()...), &ranges.Set{}
	for _, p := range slices.Concat(host.Prefixes(outside), d.Bulk, memory) {
		if p = neighbourhood(p); pools.Overlaps(p) && !near.Covers(p) {
			near.Add(p)
		}
	}
	return near, ranges.Of(slices.DeleteFunc(memory, func(p netip.Prefix) bool { return !pools.Overlaps(p) })...)
}
