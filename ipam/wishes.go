package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// A wish is a set of addresses that a block should be clear of, where there is room.
type wish struct {
	avoid *ranges.Set
	// what names it in the warning when it is given up. Some need none.
	what string
	// weak says that keeping a key's subnet matters more.
	weak bool
	// own says that it is about this driver's place beside the built-in one, so that
	// one is not steered by it.
	own bool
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
