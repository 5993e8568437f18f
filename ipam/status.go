package ipam

import (
	"cmp"
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// Status describes the pools, the networks and what is in their way.
func (a *Allocator) Status(snap *host.Snapshot) api.Status {
	d, s := a.decider(snap), snap.Settings
	status := api.Status{
		Settings:   s,
		Pools:      d.usage(s.Pools),
		Networks:   []api.NetworkUse{},
		Obstacles:  append([]host.Obstacle{}, d.Obstacles...),
		Engine:     a.meta.Engine,
		Omitted:    snap.Omitted,
		Hints:      d.hints,
		Skipped:    append([]string{}, snap.Skipped...),
		RangeFiles: []api.RangeFileUse{},
	}
	for _, f := range s.Files.Ranges {
		status.RangeFiles = append(status.RangeFiles, api.RangeFileUse{Path: f.Path, Ranges: len(f.Ranges), LeftOut: f.LeftOut, Notes: f.Notes, Problem: f.Problem})
	}
	slices.SortFunc(status.Obstacles, host.Compare)
	slices.SortFunc(status.Hints, lowestFirst)
	if s.Err != nil {
		status.BadSetting, status.BadNames = s.Err.Error(), s.Bad
	}
	if loss := a.meta.Loss(); loss != "" {
		status.BadState = loss + "; " + repairCommand
	}
	led := map[state.GrantID]bool{}
	for _, o := range slices.Backward(a.cluster.sorted()) {
		if id := o.id.GrantID; !o.retired && !led[id] {
			if o.lost() {
				status.LostOverlays = append(status.LostOverlays, id.Subnet)
			}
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
	current := cidr.SetOf(settings.Bases(s.Pools)...)
	for i, use := range status.Networks {
		status.Networks[i].Draining = s.Err == nil && !use.LAN && !current.Covers(use.Subnet)
	}
	return status
}

// addressUse counts within the range that automatic addresses come from.
func addressUse(id state.GrantID, taken *cidr.Set) api.NetworkUse {
	use := api.NetworkUse{Subnet: id.Subnet, Range: id.Range, Names: []string{}, Capacity: new(big.Int)}
	single := settings.Pool{Base: id.Range, Size: id.Range.Addr().BitLen()}
	if span := dynamic(id); span.IsValid() {
		use.Capacity = countBlocks(cidr.SetOf(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(taken, single).Int64())
	return use
}

// usage counts and maps the blocks of each pool.
func (d decider) usage(pools []settings.Pool) []api.PoolUse {
	_, remembered := d.hintSets(settings.Bases(d.Settings.Pools))
	given := d.overlays()
	given.Merge(&d.local.subnets)
	excluded := forbidden(nil)
	for _, p := range pools {
		excluded.Merge(d.Settings.Excluded.Set().Blocks(p.Base, p.Size))
	}
	layers := []layer{
		{given, api.MarkGiven},
		{d.obstructed(pools), api.MarkRouted},
		{excluded, api.MarkExcluded},
		{remembered, api.MarkRemembered},
	}
	var uses []api.PoolUse
	for _, p := range pools {
		use := api.PoolUse{Pool: p, Blocks: pow2(p.Size - p.Base.Bits()), Map: drawMap(p, layers)}
		var filled cidr.Set
		before := new(big.Int)
		for i, count := range []**big.Int{&use.Given, &use.Routed, &use.Excluded, &use.Remembered} {
			for r := range layers[i].set.Within(p.Base) {
				for _, part := range r.Prefixes() {
					filled.Add(cidr.Widen(part, p.Size))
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
	set  *cidr.Set
	mark byte
}

func pow2(n int) *big.Int {
	return new(big.Int).Lsh(big.NewInt(1), uint(n))
}

// countBlocks counts the blocks of p in a set of whole blocks.
func countBlocks(set *cidr.Set, p settings.Pool) *big.Int {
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
	const described = 8
	for _, use := range d.usage(pools[:min(len(pools), described)]) {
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
	if len(pools) > described {
		parts = append(parts, fmt.Sprintf("and %d more are full", len(pools)-described))
	}
	advise("add a range to POOLS")
	problem := fmt.Sprintf("no free %s block: %s; %s", req.family(), strings.Join(parts, "; "), strings.Join(advice, "; or "))
	if !d.mayUseBenchmarkRange() && slices.ContainsFunc(settings.Bases(pools), host.BenchmarkRange().Overlaps) {
		problem += "; " + AdviseBenchmarkRange(d.Firewall)
	}
	return api.Refuse(api.NoBlock, "%s", problem)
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
	if e, found := d.Settings.Excluded.Find(use.Base); found && e.File == "" {
		consider(e.Prefix, e.String(), "narrow EXCLUDE")
	} else if found {
		consider(e.Prefix, e.String(), "put what your site keeps for Docker in EXCLUDE_EXCEPT")
	}
	return culprit, remedy
}
