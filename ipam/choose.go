package ipam

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A searchRange is a part of a pool, with the way to search it.
type searchRange struct {
	search func(avoid ...*ranges.Set) (netip.Prefix, bool)
	why    string
}

func upwards(span netipx.IPRange, bits int, why string) searchRange {
	return searchRange{func(avoid ...*ranges.Set) (netip.Prefix, bool) { return ranges.FirstFree(span, bits, avoid...) }, why}
}

func downwards(p settings.Pool) searchRange {
	search := func(avoid ...*ranges.Set) (netip.Prefix, bool) { return ranges.LastFree(p.Base, p.Size, avoid...) }
	return searchRange{search, "the last free block of " + p.Base.String()}
}

// choose returns the first free block that meets the strongest preferences. A preference is
// given up only if no block in any pool meets both it and those that were kept.
func (d decider) choose(req Request) (Grant, error) {
	hard := []*ranges.Set{&d.held.subnets, d.overlays(), d.obstructed(d.candidates(req)), d.forbidden(req.avoid)}
	if req.engineChecks {
		hard = append(hard, d.rejected(stopsEveryEngine))
	}
	// The copy of a network that is gone is in the way of all but its own key.
	searchRanges, avoid := d.searchOrder(req), append(slices.Clip(hard), ranges.Of(host.Prefixes(d.copies())...))
	grant, found := firstBlock(searchRanges, avoid)
	var gaveUp string
	for _, w := range d.preferences(req) {
		more := append(slices.Clip(avoid), w.avoid)
		if !found || w.avoid.Overlaps(grant.ID.Subnet) {
			better, ok := firstBlock(searchRanges, more)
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
	if grant.mayBeRejected = risky && req.engineChecks; grant.mayBeRejected && d.inRejectLoop() {
		return Grant{}, api.Refuse(api.NoBlock, "%s", adviseAnySubnet(route, subnet.Bits()))
	}
	grant.conflicts = d.judge(Network{Driver: req.network.Driver}, subnet)
	grant.Warnings = append(grant.Warnings, warnings(grant.conflicts)...)
	return grant, nil
}

func firstBlock(searchRanges []searchRange, avoid []*ranges.Set) (Grant, bool) {
	for _, s := range searchRanges {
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
func (d decider) searchOrder(req Request) []searchRange {
	pools := d.candidates(req)
	if req.network.IsOverlay() {
		return d.overlayOrder(pools)
	}
	var order []searchRange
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
		return slices.Concat([]searchRange{above}, order[i:], order[:i])
	}
	return order
}

// overlayOrder is that of local networks backwards, since a leader cannot see its nodes' bridges.
// The default pools end in space that is not private, or is the built-in driver's, so they have
// a part set aside.
func (d decider) overlayOrder(pools []settings.Pool) (order []searchRange) {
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

// A preference is a set of addresses that a block should be clear of, where there is room.
type preference struct {
	avoid *ranges.Set
	// what names it in the warning when it is given up. Some need none.
	what string
	// weak says that keeping a key's subnet matters more.
	weak bool
	// own says that it is about this driver's place beside the built-in one, so that
	// one is not steered by it.
	own bool
}

// preferences lists them from the strongest to the weakest.
func (d decider) preferences(req Request) []preference {
	risky := &ranges.Set{}
	if req.engineChecks {
		risky = d.rejected(stopsSomeEngine)
	}
	near, remembered := d.hintSets()
	returned, suspect := d.returned(req.v6)
	return []preference{
		{avoid: ranges.Of(d.cluster.subnets(true)...), what: "the subnets of a former leader's overlays", own: true},
		{avoid: d.captured()}, // The judgement warns of it.
		{avoid: risky, weak: true, own: true},
		{avoid: returned, weak: true, own: true},
		{avoid: d.keys.awaitingOthers(req, &d.held.subnets), what: "the subnets of other keys"},
		{avoid: remembered, what: "ranges that this host has used before"},
		{avoid: near, what: "the neighbourhood of ranges in use", weak: true},
		{avoid: suspect, weak: true, own: true},
		{avoid: ranges.Of(append(d.history.ranges(state.WasPinned, d.now), popularPins()...)...), weak: true, own: true},
		{avoid: d.builtInSpace(), weak: true, own: true},
		{avoid: d.leftToOverlays(req), weak: true, own: true},
	}
}

// leftToOverlays returns what the local networks of a Swarm's node use last.
func (d decider) leftToOverlays(req Request) *ranges.Set {
	if req.network.IsOverlay() || !slices.ContainsFunc(d.Links, func(l host.Link) bool { return l.Name == host.SwarmBridge }) {
		return &ranges.Set{}
	}
	return ranges.Of(d.overlayPart())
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

// hintSets returns the neighbourhoods and the memory, as far as they touch a pool.
func (d decider) hintSets() (near, remembered *ranges.Set) {
	outside, sliced := make([]host.Obstacle, 0, len(d.Obstacles)), map[netip.Prefix]bool{}
	for _, o := range d.Obstacles {
		if slicedBy(d.Settings.Pools, o) {
			sliced[o.Prefix] = true
		} else if d.held.isHint(o, d.servers) {
			outside = append(outside, o)
		}
	}
	var memory []netip.Prefix
	for _, hint := range d.hints {
		if !sliced[hint.Prefix] {
			memory = append(memory, hint.Prefix)
		}
	}
	pools, near := ranges.Of(settings.Bases(d.Settings.Pools)...), &ranges.Set{}
	for _, p := range slices.Concat(host.Prefixes(outside), d.Bulk, memory) {
		if p = ranges.Neighbourhood(p); pools.Overlaps(p) && !near.Covers(p) {
			near.Add(p)
		}
	}
	return near, ranges.Of(slices.DeleteFunc(memory, func(p netip.Prefix) bool { return !pools.Overlaps(p) })...)
}
