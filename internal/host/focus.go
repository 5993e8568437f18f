package host

import (
	"cmp"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
)

// A Focus says which routes and peers a survey must keep. A router can hold a
// million, and one wide pin can overlap most of them.
type Focus struct {
	// Subnets are about to be judged. For each, the survey keeps enough of what
	// overlaps it to refuse it and to say why.
	Subnets []netip.Prefix
	// Areas are where blocks come from. Everything in them is accounted for.
	Areas []netip.Prefix
	// Ignore is IGNORE_ROUTES.
	Ignore []netip.Prefix
	// Elsewhere is how many other obstacles to keep, for display.
	Elsewhere int
}

const (
	maxPerSubnet = 16
	maxInAreas   = 4096
	maxBulk      = 1 << 14
)

// A keeper applies a Focus to a stream of obstacles.
type keeper struct {
	focus          Focus
	subnets, areas *ranges.Set
	perSubnet      []int
	inAreas        int
	elsewhere      int

	obstacles []Obstacle
	omitted   int

	bulk4, bulk6 cover
}

func newKeeper(focus Focus) *keeper {
	return &keeper{
		focus:     focus,
		subnets:   ranges.Of(focus.Subnets...),
		areas:     ranges.Of(focus.Areas...),
		perSubnet: make([]int, len(focus.Subnets)),
		bulk4:     cover{grain: 32},
		bulk6:     cover{grain: 128},
	}
}

func (k *keeper) always(o Obstacle) {
	k.obstacles = append(k.obstacles, o)
}

// skips reports whether nothing wants an obstacle at p, and counts it if so.
func (k *keeper) skips(p netip.Prefix) bool {
	if k.elsewhere < k.focus.Elsewhere || k.areas.Overlaps(p) || k.subnets.Overlaps(p) {
		return false
	}
	k.omitted++
	return true
}

func (k *keeper) offer(o Obstacle) {
	inAreas := k.areas.Overlaps(o.Prefix)
	switch {
	case k.wantedBySubnet(o.Prefix):
	case inAreas && k.inAreas < maxInAreas:
		k.inAreas++
	case !inAreas && k.elsewhere < k.focus.Elsewhere:
		k.elsewhere++
	default:
		k.omitted++
		if inAreas && o.Prefix.Addr().Is4() {
			k.bulk4.add(o.Prefix)
		} else if inAreas {
			k.bulk6.add(o.Prefix)
		}
		return
	}
	k.always(o)
}

func (k *keeper) wantedBySubnet(p netip.Prefix) (wanted bool) {
	if !k.subnets.Overlaps(p) {
		return false
	}
	filled := false
	for i, subnet := range k.focus.Subnets {
		if k.perSubnet[i] < maxPerSubnet && subnet.Overlaps(p) {
			k.perSubnet[i]++
			wanted, filled = true, filled || k.perSubnet[i] == maxPerSubnet
		}
	}
	if filled {
		var open []netip.Prefix
		for i, subnet := range k.focus.Subnets {
			if k.perSubnet[i] < maxPerSubnet {
				open = append(open, subnet)
			}
		}
		k.subnets = ranges.Of(open...)
	}
	return wanted
}

func (k *keeper) result() (obstacles []Obstacle, bulk []netip.Prefix, omitted int) {
	return k.obstacles, append(k.bulk4.prefixes, k.bulk6.prefixes...), k.omitted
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
