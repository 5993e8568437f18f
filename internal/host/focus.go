package host

import (
	"cmp"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
)

// A Focus says which routes and peers a reading must keep. A router can hold a
// million, and one wide pin can overlap most of them.
type Focus struct {
	// Settings pass into the snapshot, and a decision takes them from there. So
	// none can rest on a snapshot that was taken for other pools.
	Settings settings.Settings
	// Subnets are about to be judged. For each, the reading keeps enough of what
	// overlaps it to refuse it and to say why.
	Subnets []netip.Prefix
	// Areas are where blocks come from. Everything in them is accounted for.
	Areas []netip.Prefix
	// Elsewhere is how many other obstacles to keep, for display.
	Elsewhere int
}

const (
	maxPerSubnet = 16
	maxInAreas   = 4096
	maxBulk      = 1 << 14
)

// A filter applies a Focus to a stream of obstacles.
type filter struct {
	focus          Focus
	subnets, areas *ranges.Set
	perSubnet      []int
	inAreas        int
	elsewhere      int

	obstacles []Obstacle
	omitted   int

	bulk4, bulk6 cover
}

func newFilter(focus Focus) *filter {
	return &filter{
		focus:     focus,
		subnets:   ranges.Of(focus.Subnets...),
		areas:     ranges.Of(focus.Areas...),
		perSubnet: make([]int, len(focus.Subnets)),
		bulk4:     cover{grain: 32},
		bulk6:     cover{grain: 128},
	}
}

func (f *filter) always(o Obstacle) {
	f.obstacles = append(f.obstacles, o)
}

// skips reports whether nothing wants an obstacle at p, and counts it if so.
func (f *filter) skips(p netip.Prefix) bool {
	if f.elsewhere < f.focus.Elsewhere || f.areas.Overlaps(p) || f.subnets.Overlaps(p) {
		return false
	}
	f.omitted++
	return true
}

func (f *filter) offer(o Obstacle) {
	inAreas := f.areas.Overlaps(o.Prefix)
	switch {
	case f.wantedBySubnet(o.Prefix):
	case inAreas && f.inAreas < maxInAreas:
		f.inAreas++
	case !inAreas && f.elsewhere < f.focus.Elsewhere:
		f.elsewhere++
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

func (f *filter) wantedBySubnet(p netip.Prefix) (wanted bool) {
	if !f.subnets.Overlaps(p) {
		return false
	}
	filled := false
	for i, subnet := range f.focus.Subnets {
		if f.perSubnet[i] < maxPerSubnet && subnet.Overlaps(p) {
			f.perSubnet[i]++
			wanted, filled = true, filled || f.perSubnet[i] == maxPerSubnet
		}
	}
	if filled {
		var open []netip.Prefix
		for i, subnet := range f.focus.Subnets {
			if f.perSubnet[i] < maxPerSubnet {
				open = append(open, subnet)
			}
		}
		f.subnets = ranges.Of(open...)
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
	p = ranges.Widen(p, c.grain)
	if n := len(c.prefixes); n > 0 && c.prefixes[n-1] == p {
		return // The kernel lists neighbours together.
	}
	if c.prefixes = append(c.prefixes, p); len(c.prefixes) < 2*maxBulk {
		return
	}
	slices.SortFunc(c.prefixes, func(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) })
	for c.prefixes = slices.Compact(c.prefixes); len(c.prefixes) > maxBulk; c.prefixes = slices.Compact(c.prefixes) {
		c.grain--
		for i, q := range c.prefixes {
			c.prefixes[i] = ranges.Widen(q, c.grain)
		}
	}
}
