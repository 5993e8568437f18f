package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// This file decides as RequestPool does, for those who only ask: nothing is reserved.

// Pick returns the block that the next network would get, and reserves nothing.
func (a *Allocator) Pick(pick api.PickRequest, snap *host.Snapshot) api.Verdict {
	req := Request{v6: pick.IPv6, bits: pick.Size, avoid: pick.Avoid, engineChecks: true}
	if pick.Size < 0 || pick.Size > 128 || pick.Size > 32 && !pick.IPv6 {
		return api.Verdict{Refusal: fmt.Sprintf("/%d is not an %s prefix length", pick.Size, req.family()), Skipped: snap.Skipped}
	}
	if pick.Overlay {
		req = req.AsOverlay()
	}
	if verdict := a.Check(req, snap); verdict.Accepted {
		return verdict
	}
	req.engineChecks = false // The engine does not check a block that is then pinned.
	return a.Check(req, snap)
}

// Check decides on a request of the command line's.
func (a *Allocator) Check(req Request, snap *host.Snapshot) api.Verdict {
	grant, err := a.decider(snap).decide(req)
	verdict := verdictOn(req, grant, err)
	verdict.Skipped = snap.Skipped
	return verdict
}

func verdictOn(req Request, grant Grant, err error) api.Verdict {
	if refused, ok := errors.AsType[*refusal](err); ok {
		cause, _ := refused.explain()
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error(), Code: refused.Code, Cause: cause}
	}
	if err != nil {
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error()}
	}
	verdict := api.Verdict{Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings}
	for _, c := range grant.conflicts {
		switch c.Code {
		case api.PolicyCapture:
			verdict.Captured, verdict.Cause = true, cmp.Or(verdict.Cause, fmt.Sprintf("lies under %s, which captures its traffic", c.With))
		case api.HintShadowed:
			verdict.Hinted, verdict.Cause = true, cmp.Or(verdict.Cause, "overlaps "+c.With.String())
		}
	}
	return verdict
}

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

	hard := []*ranges.Set{avoid, ranges.Of(slices.Concat(builtIn.Taken, d.Snapshot.Networks())...), d.rejected(stopsEveryEngine)}
	room := freeBlocks(pools, max(1, builtIn.Blocks), hard...)
	if room == 0 {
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
		if short := size > 0 && size-p.Bits() <= shortRun; p.Bits() == size || !short && !around[p] {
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

// Status describes the pools, the networks and what is in their way.
func (a *Allocator) Status(snap *host.Snapshot) api.Status {
	d, s := a.decider(snap), snap.Settings
	status := api.Status{
		Settings:  s,
		Pools:     d.usage(s.Pools),
		Networks:  []api.NetworkUse{},
		Obstacles: append([]host.Obstacle{}, snap.Obstacles...),
		Omitted:   snap.Omitted,
		Hints:     d.hints,
		Skipped:   append([]string{}, snap.Skipped...),
	}
	slices.SortFunc(status.Obstacles, host.Compare)
	slices.SortFunc(status.Hints, lowestFirst)
	if s.Err != nil {
		status.BadSetting, status.BadNames = s.Err.Error(), s.Bad
	}
	if a.meta.SetAside != "" {
		status.BadState = "the state file was damaged and set aside as " + a.meta.SetAside + "; " + repairCommand
	}
	led := map[state.GrantID]bool{}
	for _, o := range slices.Backward(a.cluster.sorted()) {
		if id := o.id.GrantID; !o.retired && !led[id] {
			use := addressUse(id, &o.taken)
			use.Networks, use.Since, use.Overlay, use.ClusterWide = 1, o.since, true, true
			status.Networks, led[id] = append(status.Networks, use), true
		}
	}
	for _, e := range a.local.sorted() {
		if use := addressUse(e.ID, &a.local.taken); !e.Overlay || !led[e.ID] {
			use.Networks, use.Since, use.Overlay, use.LAN = len(e.Holders), e.Since, e.Overlay, e.LAN
			status.Networks = append(status.Networks, use)
		}
	}
	slices.SortStableFunc(status.Networks, func(u, v api.NetworkUse) int { return u.Subnet.Compare(v.Subnet) })
	current := ranges.Of(settings.Bases(s.Pools)...)
	for i, use := range status.Networks {
		status.Networks[i].Draining = s.Err == nil && !use.LAN && !current.Covers(use.Subnet)
	}
	return status
}

// addressUse counts within the range that automatic addresses come from.
func addressUse(id state.GrantID, taken *ranges.Set) api.NetworkUse {
	use := api.NetworkUse{Subnet: id.Subnet, Range: id.Range, Names: []string{}, Capacity: new(big.Int)}
	single := settings.Pool{Base: id.Range, Size: id.Range.Addr().BitLen()}
	if span := dynamic(id); span.IsValid() {
		use.Capacity = countBlocks(ranges.Of(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(taken, single).Int64())
	return use
}

// usage counts and maps the blocks of each pool.
func (d decider) usage(pools []settings.Pool) []api.PoolUse {
	_, remembered := d.hintSets()
	given := d.overlays()
	given.Merge(&d.local.subnets)
	layers := []layer{
		{given, api.MarkGiven},
		{d.obstructed(pools), api.MarkRouted},
		{d.forbidden(nil), api.MarkExcluded},
		{remembered, api.MarkRemembered},
	}
	var uses []api.PoolUse
	for _, p := range pools {
		use := api.PoolUse{Pool: p, Blocks: pow2(p.Size - p.Base.Bits()), Map: drawMap(p, layers)}
		var filled ranges.Set
		before := new(big.Int)
		for i, count := range []**big.Int{&use.Given, &use.Routed, &use.Excluded, &use.Remembered} {
			for r := range layers[i].set.Within(p.Base) {
				for _, part := range r.Prefixes() {
					filled.Add(ranges.Widen(part, p.Size))
				}
			}
			sofar := countBlocks(&filled, p)
			*count, before = new(big.Int).Sub(sofar, before), sofar
		}
		use.Free = new(big.Int).Sub(use.Blocks, before)
		uses = append(uses, use)
	}
	return uses
}

type layer struct {
	set  *ranges.Set
	mark byte
}

func pow2(n int) *big.Int {
	return new(big.Int).Lsh(big.NewInt(1), uint(n))
}

// countBlocks counts the blocks of p in a set of whole blocks.
func countBlocks(set *ranges.Set, p settings.Pool) *big.Int {
	count := new(big.Int)
	for r := range set.Within(p.Base) {
		for _, part := range r.Prefixes() {
			count.Add(count, pow2(p.Size-part.Bits()))
		}
	}
	return count
}

func drawMap(p settings.Pool, layers []layer) string {
	var marks []byte
	bits := min(p.Size, p.Base.Bits()+6)
	for at := p.Base.Addr(); p.Base.Contains(at); {
		cell, mark := netip.PrefixFrom(at, bits), byte(api.MarkFree)
		if i := slices.IndexFunc(layers, func(l layer) bool { return l.set.Overlaps(cell) }); i >= 0 {
			mark = layers[i].mark
		}
		marks, at = append(marks, mark), netipx.PrefixLastIP(cell).Next()
	}
	return string(marks)
}

// explainFull says what fills each pool, and which setting would help.
func (d decider) explainFull(req Request) error {
	pools := d.candidates(req)
	if len(pools) == 0 {
		return api.Refuse(api.NoBlock, "no %s pool is large enough for a /%d; ask for a smaller subnet, or add a wider range to POOLS", req.family(), req.bits)
	}
	var parts, advice []string
	advise := func(s string) {
		if !slices.Contains(advice, s) {
			advice = append(advice, s)
		}
	}
	for _, use := range d.usage(pools) {
		part := fmt.Sprintf("%s (%s of /%d) has %s given out, %s routed and %s excluded", use.Base, use.Blocks, use.Size, use.Given, use.Routed, use.Excluded)
		culprit, remedy := d.widestCulprit(use)
		// Docker's own check is to blame where it spoils the free blocks, or has used them up.
		if route, rejected := d.rejectingRoute(use.Base, stopsEveryEngine); rejected && req.engineChecks && use.Free.Sign()+use.Remembered.Sign() > 0 {
			culprit, remedy = route.String(), adviseAnySubnet(route, use.Size)
		} else if route, rejected = d.rejectingRoute(use.Base, stopsSomeEngine); rejected && !stopsEveryEngine(route) && req.engineChecks && d.contested() > 0 {
			culprit, remedy = route.String(), adviseAnySubnet(route, use.Size)
		}
		if culprit != "" {
			part += ", the widest culprit being " + culprit
		}
		if parts = append(parts, part); remedy != "" {
			advise(remedy)
		}
	}
	advise("add a range to POOLS")
	return api.Refuse(api.NoBlock, "no free %s block: %s; %s", req.family(), strings.Join(parts, "; "), strings.Join(advice, "; or "))
}

func (d decider) widestCulprit(use api.PoolUse) (culprit, remedy string) {
	bits := use.Base.Addr().BitLen() + 1
	consider := func(p netip.Prefix, what, how string) {
		if p.Overlaps(use.Base) && p.Bits() < bits {
			bits, culprit, remedy = p.Bits(), what, how
		}
	}
	for _, p := range d.local.overlapping(use.Base) {
		consider(p.ID.Subnet, "the network on "+p.ID.Subnet.String(), "remove unused networks, and if fewer exist than are given out, "+repairCommand)
	}
	if found := host.Overlapping(d.Obstacles, use.Base); len(found) > 0 {
		o := slices.MinFunc(found, func(o, p host.Obstacle) int { return cmp.Compare(o.Prefix.Bits(), p.Prefix.Bits()) })
		var how string
		if o.Kind.Ignorable() {
			how = withBypass(fmt.Sprintf("if %s has unused room, add it to IGNORE_ROUTES", o.Prefix), use.Base, o)
			if o.OnLink {
				how += fmt.Sprintf(" and ask with --subnet 0.0.0.0/%d", use.Size)
			}
		}
		consider(o.Prefix, o.String(), how)
	}
	for _, p := range d.Settings.Exclude {
		consider(p, p.String()+" in EXCLUDE", "narrow EXCLUDE")
	}
	return culprit, remedy
}
