// Package cidr parses prefixes, cuts pools into blocks, and has a set of IP addresses that can be changed in place.
//
// A netipx.IPSet is rebuilt for every change and scanned for every overlap
// test. Both are too slow for one lease among 60,000, or for a million routes.
package cidr

import (
	"iter"
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"
)

// A Set holds sorted ranges that neither overlap nor touch. The zero value is
// empty and ready to use.
type Set struct {
	rr []netipx.IPRange
}

// SetOf returns the union of prefixes.
func SetOf(prefixes ...netip.Prefix) *Set {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	set, _ := b.IPSet() // Invalid prefixes are left out, and the rest stands.
	return &Set{set.Ranges()}
}

// reaching returns the index of the first range that ends at or after addr.
func (s *Set) reaching(addr netip.Addr) int {
	return sort.Search(len(s.rr), func(i int) bool { return !s.rr[i].To().Less(addr) })
}

// hit returns the lowest range that overlaps p.
func (s *Set) hit(p netip.Prefix) (netipx.IPRange, bool) {
	i := s.reaching(p.Addr())
	if i == len(s.rr) {
		return netipx.IPRange{}, false
	}
	r := s.rr[i]
	return r, !p.Addr().Less(r.From()) || p.Contains(r.From())
}

// Overlaps reports whether any address of p is in the set.
func (s *Set) Overlaps(p netip.Prefix) bool {
	_, ok := s.hit(p)
	return ok
}

// Contains reports whether addr is in the set.
func (s *Set) Contains(addr netip.Addr) bool {
	return s.Overlaps(Single(addr))
}

// Covers reports whether every address of p is in the set.
func (s *Set) Covers(p netip.Prefix) bool {
	r, ok := s.hit(p)
	return ok && r.Contains(p.Addr()) && r.Contains(netipx.PrefixLastIP(p))
}

// Add puts p in the set.
func (s *Set) Add(p netip.Prefix) {
	s.add(p.Addr(), netipx.PrefixLastIP(p))
}

func (s *Set) add(from, to netip.Addr) {
	i := s.reaching(from)
	if i > 0 && s.rr[i-1].To().Next() == from {
		i--
	}
	j := i
	for ; j < len(s.rr) && (!to.Less(s.rr[j].From()) || to.Next() == s.rr[j].From()); j++ {
		from = lower(from, s.rr[j].From())
		to = higher(to, s.rr[j].To())
	}
	s.rr = slices.Replace(s.rr, i, j, netipx.IPRangeFrom(from, to))
}

// Remove takes p out of the set.
func (s *Set) Remove(p netip.Prefix) {
	from, to := p.Addr(), netipx.PrefixLastIP(p)
	var rest []netipx.IPRange
	i := s.reaching(from)
	j := i
	for ; j < len(s.rr) && !to.Less(s.rr[j].From()); j++ {
		if r := s.rr[j]; r.From().Less(from) {
			rest = append(rest, netipx.IPRangeFrom(r.From(), from.Prev()))
		}
		if r := s.rr[j]; to.Less(r.To()) {
			rest = append(rest, netipx.IPRangeFrom(to.Next(), r.To()))
		}
	}
	s.rr = slices.Replace(s.rr, i, j, rest...)
}

// Within yields the parts of the set that lie inside p, lowest first.
func (s *Set) Within(p netip.Prefix) iter.Seq[netipx.IPRange] {
	return func(yield func(netipx.IPRange) bool) {
		from, to := p.Addr(), netipx.PrefixLastIP(p)
		for _, r := range s.rr[s.reaching(from):] {
			if to.Less(r.From()) || !yield(netipx.IPRangeFrom(higher(from, r.From()), lower(to, r.To()))) {
				return
			}
		}
	}
}

// Blocks returns the blocks of a length that the set touches inside p. Its cost
// follows their number, however many ranges each holds.
func (s *Set) Blocks(p netip.Prefix, bits int) *Set {
	blocks := &Set{}
	for at := p.Addr(); p.Contains(at); {
		i := s.reaching(at)
		if i == len(s.rr) || !p.Contains(higher(at, s.rr[i].From())) {
			break
		}
		from := Widen(Single(higher(at, s.rr[i].From())), max(bits, p.Bits())).Addr()
		to := netipx.PrefixLastIP(Widen(Single(lower(s.rr[i].To(), netipx.PrefixLastIP(p))), max(bits, p.Bits())))
		blocks.add(from, to)
		at = to.Next()
	}
	return blocks
}

// Prefixes returns the fewest prefixes that make up the set.
func (s *Set) Prefixes() (prefixes []netip.Prefix) {
	for _, r := range s.rr {
		prefixes = r.AppendPrefixes(prefixes)
	}
	return prefixes
}

// Take removes the parts of the set that lie inside p, and returns them.
func (s *Set) Take(p netip.Prefix) *Set {
	taken := &Set{slices.Collect(s.Within(p))}
	s.Remove(p)
	return taken
}

// Merge puts all of other in the set.
func (s *Set) Merge(other *Set) {
	for _, r := range other.rr {
		s.add(r.From(), r.To())
	}
}

// Subtract takes all of other out of the set.
func (s *Set) Subtract(other *Set) {
	for _, p := range other.Prefixes() {
		s.Remove(p)
	}
}

// Empty reports whether the set holds nothing.
func (s *Set) Empty() bool {
	return len(s.rr) == 0
}

// FirstFree returns the lowest aligned prefix of the given length that lies
// inside span and overlaps none of the sets. Its cost follows the number of
// ranges stepped over, never the size of span.
func FirstFree(span netipx.IPRange, bits int, avoid ...*Set) (netip.Prefix, bool) {
	for at := span.From(); at.IsValid(); {
		block := netip.PrefixFrom(at, bits).Masked()
		end := netipx.PrefixLastIP(block)
		if !block.IsValid() || span.To().Less(end) {
			break
		}
		free := block.Addr() == at
		for _, set := range avoid {
			if r, ok := set.hit(block); ok {
				free = false
				end = higher(end, r.To())
			}
		}
		if free {
			return block, true
		}
		at = end.Next()
	}
	return netip.Prefix{}, false
}

// LastFree is FirstFree from the high end of a prefix.
func LastFree(within netip.Prefix, bits int, avoid ...*Set) (netip.Prefix, bool) {
	for at := netipx.PrefixLastIP(within); within.Contains(at) && bits >= within.Bits(); {
		block := netip.PrefixFrom(at, bits).Masked()
		start, free := block.Addr(), true
		for _, set := range avoid {
			if r, ok := set.hit(block); ok {
				free = false
				start = lower(start, r.From())
			}
		}
		if free {
			return block, block.IsValid()
		}
		at = start.Prev()
	}
	return netip.Prefix{}, false
}

func lower(addrs ...netip.Addr) netip.Addr  { return slices.MinFunc(addrs, netip.Addr.Compare) }
func higher(addrs ...netip.Addr) netip.Addr { return slices.MaxFunc(addrs, netip.Addr.Compare) }
