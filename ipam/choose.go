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

// choose returns the first free block. Hints are given up one kind at a time,
// the weakest first, and only when no block in any pool is clear of them.
func (a *Allocator) choose(req Request, snap *host.Snapshot) (Grant, error) {
	stretches := a.searchOrder(req, snap)
	hard := []*ranges.Set{&a.given, obstructed(snap), a.forbidden(req.avoid)}
	certain, doubtful := &ranges.Set{}, &ranges.Set{}
	if req.engineChecks {
		certain, doubtful = engineRejects(snap)
	}
	hard = append(hard, certain)

	near, remembered := a.hintSets(snap)
	keyed := a.otherKeys(req)
	tiers := []struct {
		avoid  []*ranges.Set
		gaveUp string
	}{
		{[]*ranges.Set{keyed, remembered, near}, ""},
		{[]*ranges.Set{keyed, remembered}, "the neighbourhood of ranges in use"},
		{[]*ranges.Set{keyed}, "ranges that this host has used before"},
		{nil, "the subnets of other keys"},
	}
	for _, engine := range []*ranges.Set{doubtful, {}} {
		for _, tier := range tiers {
			avoid := slices.Concat(hard, []*ranges.Set{engine}, tier.avoid)
			grant, ok := a.lastTime(req, avoid, near, doubtful)
			if !ok {
				if grant, ok = firstBlock(stretches, avoid); ok && tier.gaveUp != "" {
					grant.Warnings = []string{fmt.Sprintf("no free block is clear of %s, so %s is used; add a range to POOLS for more room", tier.gaveUp, grant.ID)}
				}
			}
			if !ok {
				continue
			}
			if grant.doubtful = doubtful.Overlaps(grant.ID.Subnet); grant.doubtful && a.engineKeepsRejecting() {
				route, _ := engineRoute(snap, grant.ID.Subnet, true)
				return Grant{}, errors.New(wayIn(route, grant.ID.Subnet.Bits()))
			}
			a.warn(&grant, snap)
			return grant, nil
		}
	}
	return Grant{}, a.explainFull(req, snap)
}

func firstBlock(stretches []stretch, avoid []*ranges.Set) (Grant, bool) {
	for _, s := range stretches {
		if block, ok := ranges.FirstFree(s.span, s.bits, avoid...); ok {
			return Grant{ID: state.PoolID{Subnet: block, Range: block}, Reason: s.why}, true
		}
	}
	return Grant{}, false
}

// candidates returns the pools that can serve req, with its block size.
func (a *Allocator) candidates(req Request) []settings.Pool {
	var pools []settings.Pool
	for _, p := range a.sources() {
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
func (a *Allocator) searchOrder(req Request, snap *host.Snapshot) []stretch {
	pools := a.candidates(req)
	var order []stretch
	for _, p := range pools {
		order = append(order, stretch{netipx.RangeOfPrefix(p.Base), p.Size, "the first free block of " + p.Base.String()})
	}
	for _, uplink := range snap.Uplinks {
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
func obstructed(snap *host.Snapshot) *ranges.Set {
	prefixes := slices.Clone(snap.Bulk)
	for _, o := range snap.Obstacles {
		prefixes = append(prefixes, o.Prefix)
	}
	return ranges.Of(prefixes...)
}

// forbidden returns what is never chosen, whatever the host looks like.
func (a *Allocator) forbidden(also []netip.Prefix) *ranges.Set {
	thisNetwork := netip.MustParsePrefix("0.0.0.0/8") // The engine reads 0.0.0.0/N as "any subnet".
	return ranges.Of(slices.Concat(a.cfg.Settings.Exclude, unusable(), also, []netip.Prefix{thisNetwork})...)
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
func (a *Allocator) hintSets(snap *host.Snapshot) (near, remembered *ranges.Set) {
	pools := ranges.Of(a.sourceRanges()...)
	near = &ranges.Set{}
	addNear := func(p netip.Prefix) {
		if p = neighbourhood(p); pools.Overlaps(p) && !near.Covers(p) {
			near.Add(p)
		}
	}
	for _, o := range snap.Obstacles {
		if a.isHint(o) {
			addNear(o.Prefix)
		}
	}
	for _, p := range snap.Bulk {
		addNear(p)
	}
	var memory []netip.Prefix
	for hint := range a.memory() {
		addNear(hint.Prefix)
		if pools.Overlaps(hint.Prefix) {
			memory = append(memory, hint.Prefix)
		}
	}
	return near, ranges.Of(memory...)
}

// isHint reports whether o says anything about the world outside this host.
func (a *Allocator) isHint(o host.Obstacle) bool {
	return !o.Container && !slices.ContainsFunc(a.overlappingPools(o.Prefix), func(p *pool) bool {
		return !p.LAN && ranges.Covers(p.ID.Subnet, o.Prefix) && (o.Link == "" || o.Prefix == p.ID.Subnet)
	})
}
