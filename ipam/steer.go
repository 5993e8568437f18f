package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// ParseForeign reads the pins of the guard's question. It is about an overlay, or a network that puts
// a route on the host, whatever its options claim.
func ParseForeign(asked api.ForeignRequest) (pins []Request, _ error) {
	for _, pin := range asked.Pins {
		pin.Options = maps.Clone(pin.Options)
		delete(pin.Options, DriverOption)
		req, err := ParsePin(pin)
		if err != nil {
			return nil, err
		}
		pins = append(pins, req)
	}
	badPool := func(p settings.Pool) bool { return !p.Base.Addr().Is4() || p.Size < p.Base.Bits() || p.Size > 32 }
	if auto := asked.Automatic; auto != nil && (auto.Size < 0 || auto.Size > 32 || slices.ContainsFunc(auto.Pools, badPool)) {
		return nil, errors.New("only IPv4 pools can be steered, with sizes that fit them")
	}
	return pins, nil
}

// ForeignQuery says what a snapshot must hold for Authorize.
func (a *Allocator) ForeignQuery(s settings.Settings, pins []Request, automatic *api.BuiltInRequest) host.Query {
	s.Err = nil // It stops the driver's networks, which others have no part in.
	query := a.Query(s, pins...)
	switch {
	case automatic == nil:
	case len(automatic.Pools) == 0:
		query.Areas = append(query.Areas, netip.PrefixFrom(netip.IPv4Unspecified(), 0))
	default:
		query.Areas = append(query.Areas, settings.Settings{Pools: automatic.Pools}.Neighbourhoods().Prefixes()...)
	}
	return query
}

// Authorize decides on another IPAM driver's network as on one of its own.
func (a *Allocator) Authorize(pins []Request, automatic *api.BuiltInRequest, snap *host.Snapshot) (verdict api.Verdict) {
	d := a.decider(snap)
	var warnings []string
	for _, req := range pins {
		grant, err := d.decide(req)
		refused, conflicts := errors.AsType[*refusal](err)
		if conflicts {
			refused.foreign, refused.made = true, len(req.network.Current) > 0
		}
		if conflicts || err != nil && req.network.IsOverlay() { // The leader's refusal would go unseen.
			verdict = verdictOn(req, grant, err)
			verdict.Code = api.CodeOf(err)
			return verdict
		}
		warnings = append(warnings, grant.Warnings...)
	}
	if automatic != nil {
		verdict = d.steer(*automatic)
	}
	verdict.Accepted, verdict.Warnings = verdict.Refusal == "", append(warnings, verdict.Warnings...)
	return verdict
}

// The built-in driver's choice cannot be made for it, or predicted: Docker 20.10 goes
// round its pools, and 29 takes the lowest block. So steer finds all that it must
// not choose.

// steer returns what to keep the built-in driver away from, or a refusal if that is everything.
func (d decider) steer(builtIn api.BuiltInRequest) (verdict api.Verdict) {
	var own []netip.Prefix
	if builtIn.Standing {
		own = settings.Bases(d.Settings.Pools)
	}
	snap := *d.Snapshot
	snap.Settings.Pools, d.Snapshot = builtIn.Pools, &snap
	avoid, inner := d.unseenByEngine(), slices.Concat(builtIn.Taken, host.Prefixes(d.Obstacles))
	if len(builtIn.Pools) == 0 {
		// No hint is followed, for it might cover the whole of the unknown pools.
		verdict.Avoid = pieces(avoid.Take(netip.PrefixFrom(netip.IPv4Unspecified(), 0)), 0, inner)
		return verdict
	}
	pools := d.candidates(Request{bits: builtIn.Size})
	if len(pools) == 0 {
		return verdict // The engine says what is wrong with that size.
	}

	obstacles := ranges.Of(avoid.Prefixes()...)
	hard := []*ranges.Set{avoid, ranges.Of(slices.Concat(builtIn.Taken, d.Snapshot.Networks())...), d.rejected(stopsEveryEngine)}
	room := freeBlocks(pools, max(1, builtIn.Blocks), hard...)
	if room == 0 && !builtIn.Standing {
		return api.Verdict{Code: api.NoBlock, Refusal: d.explainEngineFull(pools)}
	}
	for _, w := range d.preferences(Request{}) {
		switch {
		case w.own:
		case freeBlocks(pools, room, append(slices.Clip(hard), w.avoid)...) == room:
			avoid.Merge(w.avoid)
		case verdict.Warnings == nil:
			verdict.Warnings = []string{fmt.Sprintf("Docker's address pools have too few blocks that are clear of %s; 'safe-ipam daemon-config' prints better ones", cmp.Or(w.what, "captured space"))}
		}
	}
	for _, pool := range pools {
		var blocks ranges.Set
		for _, p := range avoid.Take(pool.Base).Prefixes() {
			blocks.Add(ranges.Widen(p, pool.Size))
		}
		// The engine rejects this driver's blocks under a route too, so one that stands covers none that it would give.
		for _, base := range own {
			part := blocks.Take(base)
			for r := range obstacles.Within(base) {
				for _, p := range r.Prefixes() {
					blocks.Merge(part.Take(p))
				}
			}
		}
		verdict.Avoid = append(verdict.Avoid, pieces(&blocks, pool.Size, inner)...)
	}
	return verdict
}

// unseenByEngine returns every obstacle but the container bridges, which the engine knows.
func (d decider) unseenByEngine() *ranges.Set {
	used, bridged := slices.Concat(d.Bulk, d.Settings.Exclude, d.overlays().Prefixes()), ranges.Of(d.Snapshot.Networks()...)
	for _, o := range d.Obstacles {
		if !o.Container || o.Kind != host.KindInterface {
			used = append(used, o.Prefix)
		}
	}
	for id := range d.local.grants {
		if !bridged.Covers(id.Subnet) {
			used = append(used, id.Subnet)
		}
	}
	set := ranges.Of(used...)
	set.Remove(thisNetwork()) // Docker 29 ignores a route that starts there.
	return set
}

// freeBlocks counts the pools' blocks that overlap none of the sets, up to enough.
func freeBlocks(pools []settings.Pool, enough int, avoid ...*ranges.Set) (n int) {
	counted := &ranges.Set{}
	avoid = append(slices.Clip(avoid), counted)
	for _, pool := range pools {
		for ; n < enough; n++ {
			block, ok := ranges.FirstFree(netipx.RangeOfPrefix(pool.Base), pool.Size, avoid...)
			if !ok {
				break
			}
			counted.Add(block)
		}
	}
	return n
}

// pieces cuts a set into the ranges to list. Size is that of a block, or zero if unknown.
//
// Docker 29 loses its place in a range that has a narrower one inside, such as a network or
// a name server, and takes the rest of it for free. So no piece of several blocks has any of
// inner inside, and a short one goes block by block, for what the engine alone may know.
func pieces(set *ranges.Set, size int, inner []netip.Prefix) (list []netip.Prefix) {
	const shortRun = 4 // bits, so 16 blocks
	around := map[netip.Prefix]bool{}
	for _, p := range inner {
		for bits := p.Bits() - 1; bits >= 0 && p.Addr().Is4() && set.Overlaps(p); bits-- {
			around[ranges.Widen(p, bits)] = true
		}
	}
	var cut func(netip.Prefix)
	cut = func(p netip.Prefix) {
		if short := size > 0 && size-p.Bits() <= shortRun; size > 0 && p.Bits() >= size || !short && !around[p] {
			list = append(list, p)
			return
		}
		cut(netip.PrefixFrom(p.Addr(), p.Bits()+1))
		cut(netip.PrefixFrom(netipx.PrefixLastIP(p), p.Bits()+1).Masked())
	}
	for _, p := range set.Prefixes() {
		cut(p)
	}
	return list
}

func (d decider) explainEngineFull(pools []settings.Pool) string {
	found := slices.Concat(d.Obstacles, slices.DeleteFunc(slices.Clone(d.Waived), func(o host.Obstacle) bool { return !stopsEveryEngine(o) }))
	for _, p := range d.Settings.Exclude {
		found = append(found, host.Obstacle{Prefix: p, Kind: host.KindExclude})
	}
	space := ranges.Of(settings.Bases(pools)...)
	found = slices.DeleteFunc(found, func(o host.Obstacle) bool { return o.Container || !space.Overlaps(o.Prefix) })
	cause := "other networks have them all"
	if len(found) > 0 {
		widest := slices.MinFunc(found, func(o, p host.Obstacle) int { return cmp.Or(o.Prefix.Bits()-p.Prefix.Bits(), host.Compare(o, p)) })
		cause = "each is another network's, or overlaps a range in use such as " + widest.String()
	}
	return "Docker's address pools hold no safe block: " + cause +
		"; remove unused networks, name the IPAM driver safe-ipam, or give Docker the pools that 'safe-ipam daemon-config' prints"
}
