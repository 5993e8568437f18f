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
	"safe-ipam/ipam/state"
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
	defer func() { verdict.Unenforced = snap.Settings.Mode == settings.Warn }()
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
		verdict.Steering = snap.Steering
	}
	verdict.Accepted, verdict.Warnings = verdict.Refusal == "", append(warnings, verdict.Warnings...)
	return verdict
}

// The built-in driver's choice cannot be made for it, or predicted: Docker 20.10 goes
// round its pools, and 29 takes the lowest block. So steer finds all that it must
// not choose.

// steer returns what to keep the built-in driver away from, or a refusal if that is everything.
func (d decider) steer(builtIn api.BuiltInRequest) (verdict api.Verdict) {
	own, presumed, snap := d, d.PresumedLAN(), *d.Snapshot
	snap.Settings.Pools, d.Snapshot = builtIn.Pools, &snap
	avoid, inner := d.unseenByEngine(), slices.Concat(builtIn.Taken, host.Prefixes(d.Obstacles))
	avoid.Merge(ranges.Of(presumed...))
	avoid.Merge(own.excludedFromEngine(builtIn))
	avoid.Remove(thisNetwork()) // Docker 29 ignores a route that starts there.
	list := func(set *ranges.Set, size int) {
		for _, a := range d.Addresses {
			// Without a bip, dockerd does not start unless it finds a block for docker0 again.
			if builtIn.Standing && a.Link == host.DefaultBridge {
				set.Remove(a.Subnet)
			}
		}
		verdict.Avoid = append(verdict.Avoid, pieces(set, size, inner)...)
	}
	if len(builtIn.Pools) == 0 {
		// No hint is followed, for it might cover the whole of the unknown pools.
		list(avoid.Take(netip.PrefixFrom(netip.IPv4Unspecified(), 0)), 0)
		return verdict
	}
	pools := d.candidates(Request{bits: builtIn.Size})
	if len(pools) == 0 {
		return verdict // The engine says what is wrong with that size.
	}

	hard := []*ranges.Set{avoid, ranges.Of(slices.Concat(builtIn.Taken, d.Snapshot.Networks())...), d.rejected(stopsEveryEngine)}
	room := freeBlocks(pools, max(1, builtIn.Blocks), hard...)
	if room == 0 && !builtIn.Standing {
		return api.Verdict{Code: api.NoBlock, Refusal: d.explainEngineFull(pools, presumed)}
	}
	// The engine rejects this driver's blocks under a route too, so one that stands covers none that it would give.
	neverGiven := ranges.Of(avoid.Prefixes()...)
	for _, w := range d.preferences(Request{}) {
		switch more := append(slices.Clip(hard), w.avoid); {
		case w.own:
		case freeBlocks(pools, room, more...) == room:
			if !w.weak && !w.keys && freeBlocks(own.candidates(Request{}), 1, more...) > 0 {
				neverGiven.Merge(w.avoid)
			}
			avoid.Merge(w.avoid)
		case verdict.Warnings == nil:
			verdict.Warnings = []string{fmt.Sprintf("Docker's address pools have too few blocks that are clear of %s; 'sudo safe-ipam protect' gives it better ones", cmp.Or(w.what, "captured space"))}
		}
	}
	for _, pool := range pools {
		var blocks ranges.Set
		for _, p := range avoid.Take(pool.Base).Prefixes() {
			blocks.Add(ranges.Widen(p, pool.Size))
		}
		if builtIn.Standing {
			keepWithin(&blocks, settings.Bases(own.Settings.Pools), neverGiven)
		}
		list(&blocks, pool.Size)
	}
	return verdict
}

// keepWithin takes from a set all that lies in the areas and is not to be kept.
func keepWithin(set *ranges.Set, areas []netip.Prefix, kept *ranges.Set) {
	for _, area := range areas {
		part := set.Take(area)
		for r := range kept.Within(area) {
			for _, p := range r.Prefixes() {
				set.Merge(part.Take(p))
			}
		}
	}
}

// unseenByEngine returns every obstacle but the container bridges, which the engine knows.
func (d decider) unseenByEngine() *ranges.Set {
	used, bridged := slices.Concat(d.Bulk, d.overlays().Prefixes()), ranges.Of(d.Snapshot.Networks()...)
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
	return ranges.Of(used...)
}

// excludedFromEngine returns the blocks of the engine's pools that are excluded, of the smallest
// size that either driver gives. So the routes for them follow the pools, and not the length of a list.
func (d decider) excludedFromEngine(builtIn api.BuiltInRequest) *ranges.Set {
	bits, areas := builtIn.Size, settings.Bases(builtIn.Pools)
	for _, p := range slices.Concat(builtIn.Pools, d.candidates(Request{})) {
		bits = max(bits, p.Size)
	}
	if len(areas) == 0 {
		// A short list is followed wherever it lies, and a long one where daemon.json has pools.
		const short = 1024
		if all := d.Settings.Excluded.Set().Blocks(netip.PrefixFrom(netip.IPv4Unspecified(), 0), 32); len(all.Prefixes()) <= short {
			return all
		}
		areas = d.enginePools()
	}
	blocks := &ranges.Set{}
	for _, area := range areas {
		blocks.Merge(d.Settings.Excluded.Set().Blocks(area, bits))
	}
	return blocks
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

func (d decider) explainEngineFull(pools []settings.Pool, presumed []netip.Prefix) string {
	found := slices.Concat(d.Obstacles, slices.DeleteFunc(slices.Clone(d.Waived), func(o host.Obstacle) bool { return !stopsEveryEngine(o) }))
	for _, pool := range pools {
		if o, excluded := host.Excluded(d.Settings, pool.Base); excluded {
			found = append(found, o)
		}
	}
	space := ranges.Of(settings.Bases(pools)...)
	found = slices.DeleteFunc(found, func(o host.Obstacle) bool { return o.Container || !space.Overlaps(o.Prefix) })
	cause := "other networks have them all"
	if slices.ContainsFunc(presumed, space.Overlaps) {
		cause = "each is another network's, is in use, or lies in " + host.PresumedLANName
	} else if len(found) > 0 {
		widest := slices.MinFunc(found, func(o, p host.Obstacle) int { return cmp.Or(o.Prefix.Bits()-p.Prefix.Bits(), host.Compare(o, p)) })
		cause = "each is another network's, or overlaps a range in use such as " + widest.String()
	}
	return "Docker's address pools hold no safe block: " + cause +
		"; run 'sudo safe-ipam protect' to give Docker more, or remove unused networks"
}

// Exposure names a range that safe-ipam would avoid, and that the built-in driver could still give
// to a new network from these pools. It is empty if there is none.
func Exposure(pools []settings.Pool, snap *host.Snapshot, hints []state.Hint, networks []netip.Prefix) string {
	skipped := slices.Concat(networks, snap.Steering, snap.Networks())
	for _, o := range slices.Concat(snap.Obstacles, snap.Waived) {
		if stopsEveryEngine(o) || o.Kind == host.KindInterface {
			skipped = append(skipped, o.Prefix)
		}
	}
	shut := ranges.Of(skipped...)
	exposed := func(p netip.Prefix) bool {
		return slices.ContainsFunc(pools, func(pool settings.Pool) bool {
			if !pool.Base.Overlaps(p) {
				return false
			}
			if ranges.Covers(pool.Base, p) {
				pool.Base = ranges.Widen(p, pool.Size)
			}
			return freeBlocks([]settings.Pool{pool}, 1, shut) > 0
		})
	}
	// One snapshot cannot tell a peer from what a container has left. The driver can, and remembers it.
	used := slices.DeleteFunc(slices.Clone(snap.Obstacles), func(o host.Obstacle) bool { return o.Container || o.Kind == host.KindPeer })
	for _, pool := range pools {
		for _, blocks := range snap.Settings.Excluded.Set().Blocks(pool.Base, pool.Size).Prefixes() {
			if block, open := ranges.FirstFree(netipx.RangeOfPrefix(blocks), pool.Size, shut); open {
				o, _ := host.Excluded(snap.Settings, block)
				return o.String()
			}
		}
	}
	for _, hint := range hints {
		used = append(used, hint.Obstacle())
	}
	if i := slices.IndexFunc(used, func(o host.Obstacle) bool { return exposed(o.Prefix) }); i >= 0 {
		return used[i].String()
	} else if slices.ContainsFunc(snap.PresumedLAN(), exposed) {
		return host.PresumedLANName
	}
	return ""
}
