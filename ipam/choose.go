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

// A stretch is a part of a pool, with the way to search it.
type stretch struct {
	search func(avoid ...*ranges.Set) (netip.Prefix, bool)
	why    string
}

func upwards(span netipx.IPRange, bits int, why string) stretch {
	return stretch{func(avoid ...*ranges.Set) (netip.Prefix, bool) { return ranges.FirstFree(span, bits, avoid...) }, why}
}

func downwards(p settings.Pool) stretch {
	search := func(avoid ...*ranges.Set) (netip.Prefix, bool) { return ranges.LastFree(p.Base, p.Size, avoid...) }
	return stretch{search, "the last free block of " + p.Base.String()}
}

// choose returns the first free block that meets the strongest wishes. A wish is
// given up only if no block in any pool meets both it and those that were kept.
func (d decider) choose(req Request) (Grant, error) {
	hard := []*ranges.Set{&d.held.subnets, d.overlays(), d.obstructed(d.candidates(req)), d.forbidden(req.avoid)}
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
	grant.conflicts = d.judge(Network{Driver: req.network.Driver}, subnet)
	grant.Warnings = append(grant.Warnings, warnings(grant.conflicts)...)
	return grant, nil
}

func firstBlock(stretches []stretch, avoid []*ranges.Set) (Grant, bool) {
	for _, s := range stretches {
		if block, ok := s.search(avoid...); ok {
			return Grant{ID: state.PoolID{GrantID: whole(block)}, Reason: s.why}, true
		}
	}
	return Grant{}, false
}

// overlays returns the subnets of all that are known.
func (d decider) overlays() *ranges.Set {
	return ranges.Of(slices.Concat(d.cluster.subnets(false), d.Overlays, d.others)...)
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
	if req.network.IsOverlay() {
		return d.overlayOrder(pools)
	}
	var order []stretch
	for _, p := range pools {
		order = append(order, upwards(netipx.RangeOfPrefix(p.Base), p.Size, "the first free block of "+p.Base.String()))
	}
	for _, uplink := range d.Uplinks {
		i := slices.IndexFunc(pools, func(p settings.Pool) bool { return ranges.Covers(p.Base, uplink) })
		if i < 0 || !d.Settings.IsBlock(uplink) {
			continue
		}
		past := netipx.IPRangeFrom(netipx.PrefixLastIP(uplink).Next(), netipx.PrefixLastIP(pools[i].Base))
		above := upwards(past, pools[i].Size, fmt.Sprintf("%s past the uplink %s", order[i].why, uplink))
		return slices.Concat([]stretch{above}, order[i:], order[:i])
	}
	return order
}

// overlayOrder is that of local networks backwards, since a leader cannot see its nodes' bridges.
// The default pools end in space that is not private, or is the built-in driver's, so they have
// a part set aside.
func (d decider) overlayOrder(pools []settings.Pool) (order []stretch) {
	for _, p := range slices.Backward(pools) {
		if part := d.overlayPart(); p.Base.Overlaps(part) {
			order = slices.Insert(order, 0, downwards(settings.Pool{Base: part, Size: p.Size}))
		}
		order = append(order, downwards(p))
	}
	return order
}

// overlayPart returns that part, which is invalid for other pools.
func (d decider) overlayPart() netip.Prefix {
	if !d.Settings.HasDefaultPools() {
		return netip.Prefix{}
	}
	return netip.MustParsePrefix("10.78.0.0/15")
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
