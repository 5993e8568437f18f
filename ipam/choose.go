package ipam

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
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
		return Grant{}, api.Refusal{Code: api.NoBlock, Err: d.explainFull(req)}
	} else if gaveUp != "" {
		grant.Warnings = []string{fmt.Sprintf("no free block is clear of %s, so %s is used; add a range to POOLS for more room", gaveUp, grant.ID)}
	}
	subnet := grant.ID.Subnet
	route, risky := d.rejectingRoute(subnet, stopsSomeEngine)
	if grant.mayBeRejected = risky && req.engineChecks; grant.mayBeRejected && d.spinning() {
		return Grant{}, refuse(api.NoBlock, "%s", adviseAnySubnet(route, subnet.Bits()))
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
	return ranges.Of(slices.Concat(d.Settings.Exclude, host.Prefixes(unusable()), also, []netip.Prefix{thisNetwork()})...)
}

// thisNetwork returns the range in which the engine reads 0.0.0.0/N as "any subnet".
func thisNetwork() netip.Prefix {
	return netip.MustParsePrefix("0.0.0.0/8")
}
