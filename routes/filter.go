package routes

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// The budgets of a filter, in obstacles.
const (
	maxPerSubnet = 16
	maxInAreas   = 4096
	maxBulk      = 1 << 14
)

// A filter applies a query to a stream of obstacles. Each purpose has a budget of
// its own, so that a flood of one sort never hides another.
type filter struct {
	query        host.Query
	areas, pools *cidr.Set
	open         *cidr.Set // the subnets whose budget is not spent
	wanted       *cidr.Set // areas, open and bridged
	tolerated    map[netip.Prefix]bool
	bridges      map[string]bool
	bridged      map[netip.Prefix]bool // the subnets of the bridges

	perSubnet                         []int
	perBridge                         map[subnetBridge]int
	hops, inPools, inAreas, elsewhere int

	obstacles []host.Obstacle
	omitted   int

	bulk4, bulk6 cover
}

type subnetBridge struct {
	subnet int
	bridge string
}

func newFilter(query host.Query) *filter {
	f := &filter{
		query:     query,
		areas:     cidr.SetOf(query.Areas...),
		pools:     cidr.Neighbourhoods(query.Pools),
		tolerated: map[netip.Prefix]bool{},
		bridges:   map[string]bool{},
		bridged:   map[netip.Prefix]bool{},
		perSubnet: make([]int, len(query.Subnets)),
		perBridge: map[subnetBridge]int{},
		bulk4:     cover{grain: 32},
		bulk6:     cover{grain: 128},
	}
	for _, p := range query.Tolerated {
		f.tolerated[p] = true
	}
	return f
}

// reindex follows a change of the bridges, or of which subnets are open.
func (f *filter) reindex() {
	var open []netip.Prefix
	for i, subnet := range f.query.Subnets {
		if f.perSubnet[i] < maxPerSubnet {
			open = append(open, subnet)
		}
	}
	f.open = cidr.SetOf(open...)
	f.wanted = cidr.SetOf(slices.AppendSeq(append(open, f.query.Areas...), maps.Keys(f.bridged))...)
}

func (f *filter) always(o host.Obstacle) {
	f.obstacles = append(f.obstacles, o)
}

// skips reports whether nothing wants an obstacle at p, and counts it if so.
func (f *filter) skips(p netip.Prefix) bool {
	if f.elsewhere < f.query.Elsewhere || f.wanted.Overlaps(p) {
		return false
	}
	f.omitted++
	return true
}

// spend takes one from a budget, if one is left.
func spend(spent *int, budget int) bool {
	if *spent >= budget {
		return false
	}
	*spent++
	return true
}

func (f *filter) offer(o host.Obstacle) {
	inAreas := f.areas.Overlaps(o.Prefix)
	switch {
	case f.bridged[o.Prefix]: // It may be a copy.
	case f.wantedBySubnet(o):
	case inAreas && o.Kind == host.KindNextHop && spend(&f.hops, maxInAreas):
	case inAreas && f.inPools < maxInAreas && f.pools.Overlaps(o.Prefix):
		f.inPools++
	case inAreas && spend(&f.inAreas, maxInAreas):
	case !inAreas && spend(&f.elsewhere, f.query.Elsewhere):
	default:
		f.omitted++
		if inAreas && o.Prefix.Addr().Is4() {
			f.bulk4.add(o.Prefix)
		} else if inAreas {
			f.bulk6.add(o.Prefix)
		}
		return
	}
	f.always(o)
}

// wantedBySubnet spends a subnet's budget only on what is sure to be in its way.
// Any bridge may turn out to be the network's own.
func (f *filter) wantedBySubnet(o host.Obstacle) (wanted bool) {
	if !f.open.Overlaps(o.Prefix) {
		return false
	}
	filled := false
	for i, subnet := range f.query.Subnets {
		switch key := (subnetBridge{i, o.Link}); {
		case f.perSubnet[i] == maxPerSubnet || !subnet.Overlaps(o.Prefix):
		case f.tolerated[o.Prefix] || o.HasRoomFor(subnet):
			wanted = true
		case !f.bridges[o.Link]:
			f.perSubnet[i]++
			wanted = true
			filled = filled || f.perSubnet[i] == maxPerSubnet
		case f.perBridge[key] < maxPerSubnet:
			f.perBridge[key]++
			wanted = true
		}
	}
	if filled {
		f.reindex()
	}
	return wanted
}

// A cover holds any number of prefixes of one family in bounded space, by
// growing coarser when it is full. At worst a free block is then passed over;
// a used one is never chosen.
type cover struct {
	prefixes []netip.Prefix
	grain    int // no prefix is longer
}

func (c *cover) add(p netip.Prefix) {
	p = cidr.Widen(p, c.grain)
	if n := len(c.prefixes); n > 0 && c.prefixes[n-1] == p {
		return // The kernel lists neighbours together.
	}
	c.prefixes = append(c.prefixes, p)
	if len(c.prefixes) < 2*maxBulk {
		return
	}
	slices.SortFunc(c.prefixes, func(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) })
	for c.prefixes = slices.Compact(c.prefixes); len(c.prefixes) > maxBulk; c.prefixes = slices.Compact(c.prefixes) {
		c.grain--
		for i, q := range c.prefixes {
			c.prefixes[i] = cidr.Widen(q, c.grain)
		}
	}
}
