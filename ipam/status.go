package ipam

import (
	"cmp"
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A Status describes the pools, the networks and what is in their way.
type Status struct {
	// BadState says why requests are being refused for want of the state, if they are.
	BadState string `json:"bad_state,omitempty"`
	// LostOverlays holds the overlays that get no addresses, since their records were in a file that was damaged.
	LostOverlays []netip.Prefix `json:"lost_overlays,omitempty"`

	Pools     []PoolUse       `json:"pools"`
	Networks  []NetworkUse    `json:"networks"`
	Obstacles []host.Obstacle `json:"obstacles"`
	// Dockerd is what the driver has been told of dockerd's next start.
	Dockerd state.DockerdRanges `json:"engine,omitzero"`
	// Omitted counts the obstacles that were too many to list.
	Omitted int          `json:"obstacles_omitted"`
	Hints   []state.Hint `json:"hints"`
	Skipped []string     `json:"skipped"`
}

// Status describes the allocator on the host of a snapshot.
func (a *Allocator) Status(snap *Snapshot) Status {
	d := a.decider(snap)
	status := Status{
		Pools:     d.usage(snap.Policy.Pools),
		Networks:  []NetworkUse{},
		Obstacles: append([]host.Obstacle{}, d.Obstacles...),
		Dockerd:   a.meta.Dockerd,
		Omitted:   snap.Omitted,
		Hints:     d.hints,
		Skipped:   append([]string{}, snap.Skipped...),
	}
	slices.SortFunc(status.Obstacles, host.Compare)
	slices.SortFunc(status.Hints, lowestFirst)
	if loss := a.meta.Loss(); loss != "" {
		status.BadState = loss + "; " + codes.RepairAdvice
	}

	led := map[state.GrantID]bool{}
	for _, o := range a.leader.Uses() {
		if o.Lost {
			status.LostOverlays = append(status.LostOverlays, o.ID.Subnet)
		}
		use := addressUse(o.ID, o.Taken)
		use.Networks = 1
		use.Since = o.Since
		use.Overlay = true
		use.ClusterWide = true
		status.Networks = append(status.Networks, use)
		led[o.ID] = true
	}
	for _, e := range a.local.sorted() {
		if e.Overlay && led[e.ID] {
			continue
		}
		use := addressUse(e.ID, &a.local.taken)
		use.Networks = len(e.Holders)
		use.Since = e.Since
		use.Overlay = e.Overlay
		use.LAN = e.LAN
		status.Networks = append(status.Networks, use)
	}

	slices.SortStableFunc(status.Networks, func(u, v NetworkUse) int { return u.Subnet.Compare(v.Subnet) })
	current := cidr.SetOf(cidr.Bases(snap.Policy.Pools)...)
	for i, use := range status.Networks {
		status.Networks[i].Draining = snap.Policy.Fault == nil && !use.LAN && !current.Covers(use.Subnet)
	}
	return status
}

// addressUse counts within the range that automatic addresses come from.
func addressUse(id state.GrantID, taken *cidr.Set) NetworkUse {
	use := NetworkUse{Subnet: id.Subnet, Range: id.Range, Names: []string{}, Capacity: new(big.Int)}
	single := cidr.Pool{Base: id.Range, Size: id.Range.Addr().BitLen()}
	if span := id.Dynamic(); span.IsValid() {
		use.Capacity = countBlocks(cidr.SetOf(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(taken, single).Int64())
	return use
}

// usage counts and maps the blocks of each pool.
func (d decider) usage(pools []cidr.Pool) []PoolUse {
	_, remembered := d.hintSets(cidr.Bases(d.Policy.Pools))
	given := d.overlays()
	given.Merge(&d.local.subnets)
	excluded := forbidden(nil)
	for _, p := range pools {
		excluded.Merge(d.Policy.Excluded.Set().Blocks(p.Base, p.Size))
	}
	layers := []layer{
		{given, MarkGiven},
		{d.obstructed(pools), MarkRouted},
		{excluded, MarkExcluded},
		{remembered, MarkRemembered},
	}
	var uses []PoolUse
	for _, p := range pools {
		use := PoolUse{Pool: p, Blocks: pow2(p.Size - p.Base.Bits()), Map: drawMap(p, layers)}
		var filled cidr.Set
		before := new(big.Int)
		for i, count := range []**big.Int{&use.Given, &use.Routed, &use.Excluded, &use.Remembered} {
			for r := range layers[i].set.Within(p.Base) {
				for _, part := range r.Prefixes() {
					filled.Add(cidr.Widen(part, p.Size))
				}
			}
			sofar := countBlocks(&filled, p)
			*count = new(big.Int).Sub(sofar, before)
			before = sofar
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
func countBlocks(set *cidr.Set, p cidr.Pool) *big.Int {
	count := new(big.Int)
	for r := range set.Within(p.Base) {
		for _, part := range r.Prefixes() {
			count.Add(count, pow2(p.Size-part.Bits()))
		}
	}
	return count
}

func drawMap(p cidr.Pool, layers []layer) string {
	var marks []byte
	bits := min(p.Size, p.Base.Bits()+6)
	for at := p.Base.Addr(); p.Base.Contains(at); {
		cell, mark := netip.PrefixFrom(at, bits), byte(MarkFree)
		if i := slices.IndexFunc(layers, func(l layer) bool { return l.set.Overlaps(cell) }); i >= 0 {
			mark = layers[i].mark
		}
		marks = append(marks, mark)
		at = netipx.PrefixLastIP(cell).Next()
	}
	return string(marks)
}

// explainFull says what fills each pool, and which setting would help.
func (d decider) explainFull(req Request) error {
	pools := d.candidates(req)
	if len(pools) == 0 {
		return codes.Refuse(codes.NoBlock, "no %s pool is large enough for a /%d; ask for a smaller subnet, or add a wider range to POOLS",
			req.family(), req.bits)
	}
	var parts, advice []string
	advise := func(s string) {
		if !slices.Contains(advice, s) {
			advice = append(advice, s)
		}
	}
	const described = 8
	for _, use := range d.usage(pools[:min(len(pools), described)]) {
		part := fmt.Sprintf("%s (%s of /%d) has %s given out, %s routed and %s excluded", use.Base, use.Blocks, use.Size, use.Given,
			use.Routed, use.Excluded)
		culprit, remedy := d.widestCulprit(use)
		// Docker's own check is to blame where it spoils the free blocks, or has used them up.
		if route, rejected := d.rejectingRoute(use.Base, stopsEveryDockerd); rejected && req.dockerdChecks &&
			use.Free.Sign()+use.Remembered.Sign() > 0 {
			culprit = route.String()
			remedy = adviseAnySubnet(route, use.Size)
		} else if route, rejected = d.rejectingRoute(use.Base, stopsSomeDockerd); rejected && !stopsEveryDockerd(route) &&
			req.dockerdChecks && d.contested() > 0 {
			culprit = route.String()
			remedy = adviseAnySubnet(route, use.Size)
		}
		if culprit != "" {
			part += ", the widest culprit being " + culprit
		}
		parts = append(parts, part)
		if remedy != "" {
			advise(remedy)
		}
	}
	if len(pools) > described {
		parts = append(parts, fmt.Sprintf("and %d more are full", len(pools)-described))
	}
	advise("add a range to POOLS")
	problem := fmt.Sprintf("no free %s block: %s; %s", req.family(), strings.Join(parts, "; "), strings.Join(advice, "; or "))
	if !d.mayUseBenchmarkRange() && slices.ContainsFunc(cidr.Bases(pools), host.BenchmarkRange().Overlaps) {
		problem += "; " + AdviseBenchmarkRange(d.Firewall)
	}
	return codes.Refuse(codes.NoBlock, "%s", problem)
}

func (d decider) widestCulprit(use PoolUse) (culprit, remedy string) {
	bits := use.Base.Addr().BitLen() + 1
	consider := func(p netip.Prefix, what, how string) {
		if p.Overlaps(use.Base) && p.Bits() < bits {
			bits = p.Bits()
			culprit = what
			remedy = how
		}
	}
	for _, p := range d.local.overlapping(use.Base) {
		consider(p.ID.Subnet, "the network on "+p.ID.Subnet.String(),
			"remove unused networks, and if fewer exist than are given out, "+codes.RepairAdvice)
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
	if e, found := d.Policy.Excluded.Find(use.Base); found && e.Exclusion.File == "" {
		consider(e.Prefix, e.String(), "narrow EXCLUDE")
	} else if found {
		consider(e.Prefix, e.String(), "put what your site keeps for Docker in EXCLUDE_EXCEPT")
	}
	return culprit, remedy
}

// The marks in a pool's map.
const (
	MarkGiven      = '#'
	MarkRouted     = 'r'
	MarkExcluded   = 'x'
	MarkRemembered = 'm'
	MarkFree       = '.'
)

// PoolUse counts a pool's blocks. Each counts once, in the first field that
// applies to it.
type PoolUse struct {
	cidr.Pool
	Blocks     *big.Int `json:"blocks"`
	Given      *big.Int `json:"given_out"`
	Routed     *big.Int `json:"routed"`
	Excluded   *big.Int `json:"excluded"`
	Remembered *big.Int `json:"remembered"`
	Free       *big.Int `json:"free"`
	// Map has one mark for each of up to 64 equal parts of the pool.
	Map string `json:"map"`
}

// NetworkUse describes a subnet that has been given out.
type NetworkUse struct {
	Subnet netip.Prefix `json:"subnet"`
	Range  netip.Prefix `json:"range"`
	// Names come from dockerd. The plugin never learns them.
	Names    []string  `json:"names"`
	Networks int       `json:"networks"`
	Used     int       `json:"addresses_used"`
	Capacity *big.Int  `json:"addresses"`
	LAN      bool      `json:"lan"`
	Since    time.Time `json:"since"`
	// Overlay marks a Swarm's network. Used then counts this node's addresses, or with ClusterWide, on the leader, all.
	Overlay     bool `json:"overlay"`
	ClusterWide bool `json:"cluster_wide,omitempty"`
	// Draining marks a subnet outside the current pools.
	Draining bool `json:"draining"`
}
