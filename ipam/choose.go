package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A searchRange is a part of a pool. It is searched upwards from an address, or with none, downwards.
type searchRange struct {
	cidr.Pool
	from netip.Addr
	note string // ends the reason for a block
}

// choose returns the first free block that meets the strongest preferences. A preference is
// given up only if no block in any pool meets both it and the preferences that were kept.
func (d decider) choose(req Request) (Grant, error) {
	hard := []*cidr.Set{&d.local.subnets, d.overlays(), d.obstructed(d.candidates(req)), d.Policy.Excluded.Set(), forbidden(req.avoid)}
	if req.dockerdChecks {
		hard = append(hard, d.rejected(stopsEveryDockerd))
	}
	if !d.mayUseBenchmarkRange() {
		hard = append(hard, cidr.SetOf(host.BenchmarkRange()))
	}
	// The copy of a network that is gone is in the way of all but its own key.
	order := d.searchOrder(req)
	avoid := append(slices.Clip(hard), cidr.SetOf(host.Prefixes(d.copies())...))
	grant, found := firstBlock(order, avoid)
	var gaveUp string
	for _, w := range d.preferences(req) {
		more := append(slices.Clip(avoid), w.avoid)
		if !found || w.avoid.Overlaps(grant.ID.Subnet) {
			better, ok := firstBlock(order, more)
			if !ok {
				gaveUp = cmp.Or(gaveUp, w.what)
				continue
			}
			grant = better
		}
		avoid = more
		if !w.weak {
			hard = append(hard, w.avoid)
		}
	}

	if subnet, ok := d.keys.lastTime(req, d.Policy.Pools, hard); ok && !d.likelyTaken(subnet) {
		grant = Grant{ID: state.PoolID{GrantID: whole(subnet)}, Reason: "the subnet that its key had last time"}
	} else if !found {
		return Grant{}, d.explainFull(req)
	} else if gaveUp != "" {
		grant.Warnings = []string{
			fmt.Sprintf("no free block is clear of %s, so %s is used; add a range to POOLS for more room", gaveUp, grant.ID),
		}
	}
	subnet := grant.ID.Subnet
	if d.unnamedBenchmarkRange().Overlaps(subnet) && !d.Firewall.Read {
		return Grant{}, ErrFirewallUnread
	}
	route, risky := d.rejectingRoute(subnet, stopsSomeDockerd)
	// dockerd asks for a gateway as soon as it accepts a block, and no burst of new networks has this many
	// waiting, so it is rejecting one after another. An isolated network asks for none, but has a bridge to show for it.
	grant.mayBeRejected = risky && req.dockerdChecks
	if grant.mayBeRejected && d.contested()-d.BareBridges(false) >= 256 {
		return Grant{}, codes.Refuse(codes.NoBlock, "%s", adviseAnySubnet(route, subnet.Bits()))
	}
	grant.conflicts = d.judge(Network{Driver: req.network.Driver}, subnet)
	grant.Warnings = append(grant.Warnings, warnings(grant.conflicts)...)
	return grant, nil
}

// ErrFirewallUnread says that a request must be made again, with the firewall in its snapshot. Reading that
// for every request would be slow, and it matters only when the private pools are full.
var ErrFirewallUnread = errors.New("only " + host.BenchmarkRange().String() + " is left, and the firewall has not been read")

// unnamedBenchmarkRange returns that range if it is in POOLS only by default, and else the zero prefix.
func (d decider) unnamedBenchmarkRange() netip.Prefix {
	if d.Policy.NamesBenchmarkRange() {
		return netip.Prefix{}
	}
	return host.BenchmarkRange()
}

func (d decider) mayUseBenchmarkRange() bool {
	return d.Firewall.Objection() == "" || d.Policy.NamesBenchmarkRange()
}

// AdviseBenchmarkRange ends an error about a host on which only that range is left.
func AdviseBenchmarkRange(f host.Firewall) string {
	return fmt.Sprintf("%s; if your firewall covers it, name it with POOLS=%s", f.Objection(), host.BenchmarkRange())
}

func firstBlock(order []searchRange, avoid []*cidr.Set) (Grant, bool) {
	for _, s := range order {
		block, found := cidr.FirstFree(netipx.IPRangeFrom(s.from, netipx.PrefixLastIP(s.Base)), s.Size, avoid...)
		reason := "the first free block of " + s.Base.String()
		if !s.from.IsValid() {
			block, found = cidr.LastFree(s.Base, s.Size, avoid...)
			reason = "the last free block of " + s.Base.String()
		}
		if found {
			return Grant{ID: state.PoolID{GrantID: whole(block)}, Reason: reason + s.note}, true
		}
	}
	return Grant{}, false
}

// overlays returns the subnets of all that are known.
func (d decider) overlays() *cidr.Set {
	held, _ := d.leader.Subnets()
	return cidr.SetOf(slices.Concat(held, d.Overlays, d.others)...)
}

// candidates returns the pools that can serve req, with its block size.
func (d decider) candidates(req Request) []cidr.Pool {
	var pools []cidr.Pool
	for _, p := range d.Policy.Pools {
		p.Size = cmp.Or(req.bits, p.Size)
		if p.Base.Addr().Is6() == req.v6 && p.Size >= p.Base.Bits() {
			pools = append(pools, p)
		}
	}
	return pools
}

// searchOrder lists where to look for a block.
//
// An uplink that is a block of a pool suggests that this host is a container under
// another safe-ipam. It sees the level above, but not the levels above that; the higher levels
// took their blocks earlier in the same order, so the search starts past the uplink.
func (d decider) searchOrder(req Request) []searchRange {
	pools := d.candidates(req)
	if req.network.IsOverlay() {
		return d.overlayOrder(pools)
	}
	var order []searchRange
	for _, p := range pools {
		order = append(order, searchRange{Pool: p, from: p.Base.Addr()})
	}
	for _, uplink := range d.Uplinks {
		i := slices.IndexFunc(pools, func(p cidr.Pool) bool { return cidr.Covers(p.Base, uplink) })
		if i < 0 || !cidr.IsBlock(d.Policy.Pools, uplink) {
			continue
		}
		above := searchRange{pools[i], netipx.PrefixLastIP(uplink).Next(), " past the uplink " + uplink.String()}
		return slices.Concat([]searchRange{above}, order[i:], order[:i])
	}
	return order
}

// overlayOrder is the order of local networks backwards, since a leader cannot see its nodes' bridges.
// The default pools end in space that is not private, or is the built-in driver's, so they have
// a part set aside.
func (d decider) overlayOrder(pools []cidr.Pool) (order []searchRange) {
	part := d.overlayPart()
	for _, p := range slices.Backward(pools) {
		if p.Base.Overlaps(part) {
			order = slices.Insert(order, 0, searchRange{Pool: cidr.Pool{Base: part, Size: p.Size}})
		}
		order = append(order, searchRange{Pool: p})
	}
	return order
}

// overlayPart returns that part, which is invalid for other pools.
func (d decider) overlayPart() netip.Prefix {
	if !d.Policy.HasDefaultPools() {
		return netip.Prefix{}
	}
	return netip.MustParsePrefix("10.78.0.0/15")
}

// obstructed returns all that the host uses, but for copies.
func (d decider) obstructed(pools []cidr.Pool) *cidr.Set {
	used := slices.Clone(d.Bulk)
	for _, o := range d.Obstacles {
		if !o.Copy && !slicedBy(pools, o) {
			used = append(used, o.Prefix)
		}
	}
	return cidr.SetOf(used...)
}

// slicedBy reports whether a pool was put inside a sparse IPv6 range, to cut it up.
func slicedBy(pools []cidr.Pool, o host.Obstacle) bool {
	return o.Sparse && o.Prefix.Addr().Is6() && slices.ContainsFunc(pools, func(p cidr.Pool) bool {
		return cidr.Covers(o.Prefix, p.Base) && p.Size > o.Prefix.Bits()
	})
}

// forbidden returns what is never chosen, whatever the host and the settings look like.
func forbidden(also []netip.Prefix) *cidr.Set {
	return cidr.SetOf(slices.Concat(host.Prefixes(unusable()), also, []netip.Prefix{thisNetwork()})...)
}

// thisNetwork returns the range in which dockerd reads 0.0.0.0/N as "any subnet".
func thisNetwork() netip.Prefix {
	return netip.MustParsePrefix("0.0.0.0/8")
}

// A preference is a set of addresses that a block should be clear of, where there is room.
type preference struct {
	avoid *cidr.Set
	// what names it in the warning when it is given up. Some need none.
	what string
	// weak says that keeping a key's subnet matters more.
	weak bool
}

// preferences lists them from the strongest to the weakest.
func (d decider) preferences(req Request) []preference {
	risky := &cidr.Set{}
	if req.dockerdChecks {
		risky = d.rejected(stopsSomeDockerd)
	}
	near, remembered := d.hintSets(cidr.Bases(d.Policy.Pools))
	returned, suspect := d.returned(req.v6)
	_, retired := d.leader.Subnets()
	// The built-in driver cannot see a network that has no address on the host, and fails on it for ever; and
	// no request says whether its network will have one. Pools that the user has put in order stay so.
	var builtIn, forOverlays netip.Prefix
	if d.Policy.HasDefaultPools() {
		builtIn = host.DockerRange()
	}
	if !req.network.IsOverlay() && slices.ContainsFunc(d.Links, func(l host.Link) bool { return l.Name == host.SwarmBridge }) {
		forOverlays = d.overlayPart()
	}
	return []preference{
		{avoid: cidr.SetOf(retired...), what: "the subnets of a former leader's overlays"},
		{avoid: d.captured()}, // The judgement warns of it.
		{avoid: risky, weak: true},
		{avoid: cidr.SetOf(d.unnamedBenchmarkRange()), weak: true},
		{avoid: returned, weak: true},
		{avoid: d.keys.awaitingOthers(req, &d.local.subnets), what: "the subnets of other keys"},
		{avoid: remembered, what: "ranges that this host has used before"},
		{avoid: near, what: "the neighbourhood of ranges in use", weak: true},
		{avoid: suspect, weak: true},
		{avoid: cidr.SetOf(d.oftenPinned()...), weak: true},
		{avoid: cidr.SetOf(d.builtInPools()...), weak: true},
		{avoid: cidr.SetOf(builtIn), weak: true},
		{avoid: cidr.SetOf(forOverlays), weak: true},
	}
}

// captured returns the space whose traffic would not reach a bridge.
func (d decider) captured() *cidr.Set {
	captured := &cidr.Set{}
	for _, c := range d.Captures {
		if !c.By.Copy { // A copy follows a network wherever it goes.
			captured.Merge(c.Ranges)
		}
	}
	return captured
}

// oftenPinned returns what has been pinned on this host, and what published Compose files
// often pin, as mailcow does 172.22.1.0/24. A block there would make such a project fail.
func (d decider) oftenPinned() []netip.Prefix {
	return append(d.history.ranges(state.WasPinned, d.now), netip.MustParsePrefix("172.22.0.0/23"), netip.MustParsePrefix("172.23.0.0/24"))
}

func (d decider) copies() (found []host.Obstacle) {
	for _, o := range d.Obstacles {
		if o.Copy {
			found = append(found, o)
		}
	}
	return found
}

// hintSets returns the neighbourhoods and the memory, as far as they touch the areas.
func (d decider) hintSets(areas []netip.Prefix) (near, remembered *cidr.Set) {
	outside := make([]host.Obstacle, 0, len(d.Obstacles))
	sliced := map[netip.Prefix]bool{}
	for _, o := range d.Obstacles {
		if slicedBy(d.Policy.Pools, o) {
			sliced[o.Prefix] = true
		} else if d.local.isHint(o, d.servers) {
			outside = append(outside, o)
		}
	}
	var memory []netip.Prefix
	for _, hint := range d.hints {
		if !sliced[hint.Prefix] {
			memory = append(memory, hint.Prefix)
		}
	}
	pools, near := cidr.SetOf(areas...), &cidr.Set{}
	for _, p := range slices.Concat(host.Prefixes(outside), d.Bulk, memory) {
		p = cidr.Neighbourhood(p)
		if pools.Overlaps(p) && !near.Covers(p) {
			near.Add(p)
		}
	}
	return near, cidr.SetOf(slices.DeleteFunc(memory, func(p netip.Prefix) bool { return !pools.Overlaps(p) })...)
}

// dockerd tests an automatic block against the IPv4 link-scope routes of the
// main table. If they overlap it keeps the block, asks for another without
// limit, and releases the rejects at the end. Docker 20.10 counts a route that
// starts at 0.0.0.0, such as a VPN's 0.0.0.0/1, and Docker 29 does not. A plugin
// cannot ask which Docker is calling. See https://github.com/moby/moby/pull/42598.

func stopsSomeDockerd(o host.Obstacle) bool  { return o.OnLink }
func stopsEveryDockerd(o host.Obstacle) bool { return o.OnLink && !o.Prefix.Addr().IsUnspecified() }

// rejected returns where such routes make dockerd reject a block. Only waived
// ones and copies matter, for the others are obstacles to every network.
func (d decider) rejected(stops func(host.Obstacle) bool) *cidr.Set {
	return cidr.SetOf(host.Prefixes(slices.DeleteFunc(slices.Concat(d.Waived, d.copies()),
		func(o host.Obstacle) bool { return !stops(o) }))...)
}

// rejectingRoute returns such a route that overlaps block.
func (d decider) rejectingRoute(block netip.Prefix, stops func(host.Obstacle) bool) (host.Obstacle, bool) {
	for _, o := range slices.Concat(d.Waived, d.Obstacles) {
		if stops(o) && o.Prefix.Overlaps(block) {
			return o, true
		}
	}
	return host.Obstacle{}, false
}

func adviseAnySubnet(route host.Obstacle, bits int) string {
	return fmt.Sprintf("Docker rejects every automatic subnet under %s; "+
		"ask with --subnet 0.0.0.0/%d (in Compose, subnet: 0.0.0.0/%[2]d), which skips Docker's check but not safe-ipam's",
		route, bits)
}

// contested counts the blocks that some releases of dockerd reject, and in which no address has
// been asked for.
func (d decider) contested() (n int) {
	for _, e := range d.local.grants {
		if e.contested {
			n++
		}
	}
	return n
}

// dockerd rejects a bridge network that overlaps another, even one that has no
// address on the host, and so shows in no snapshot. All that the plugin learns is
// that its block comes straight back.

// Unused reports whether id names a block that the plugin chose, and that no
// container has used. Only then does ReleasePool need the host's addresses.
func (a *Allocator) Unused(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && e.unused && !e.contested
}

// noteReturned notes a block that never got a bridge. dockerd releases a subnet
// before it removes the bridge, so the subnet of a network that did exist is in onHost.
func (a *Allocator) noteReturned(change *state.Change, e *entry, onHost []host.Address) {
	block := e.ID.Subnet
	if slices.ContainsFunc(onHost, func(own host.Address) bool { return own.Subnet == block }) {
		return
	}
	// The unseen network may be wider than the block, but overlaps no other.
	vacant := func(p netip.Prefix) bool {
		return len(a.local.overlapping(p)) == 1 &&
			!slices.ContainsFunc(onHost, func(own host.Address) bool { return own.Subnet.Overlaps(p) })
	}
	suspect := cidr.Neighbourhood(block)
	for suspect != block && !vacant(suspect) {
		suspect = cidr.Widen(block, suspect.Bits()+1)
	}
	a.history.add(change, state.WasReturned, a.clock(), block)
	a.history.add(change, state.WasSuspect, a.clock(), suspect)
}

// returned gives the blocks that came back unused. While the host has a bridge
// that could be the cause, it also gives the ranges that this may hold.
func (d decider) returned(v6 bool) (blocks, suspects *cidr.Set) {
	blocks = cidr.SetOf(d.history.ranges(state.WasReturned, d.now)...)
	suspects = &cidr.Set{}
	if noted := d.history.ranges(state.WasSuspect, d.now); len(noted) > 0 && d.BareBridges(v6) > 0 {
		suspects = cidr.SetOf(noted...)
	}
	return blocks, suspects
}

// likelyTaken reports whether dockerd would reject a subnet again. A network
// that wants this very subnet tries again unless it is.
func (d decider) likelyTaken(subnet netip.Prefix) bool {
	return d.history.has(state.WasReturned, subnet, d.now) && d.BareBridges(subnet.Addr().Is6()) > 0
}
