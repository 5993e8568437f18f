package cidr

import (
	"net/netip"
	"slices"
)

// Single returns the prefix that holds addr alone.
func Single(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen())
}

// Covers reports whether inner lies wholly inside outer.
func Covers(outer, inner netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}

// Widen returns the prefix of the given length around p, or p if it is wider.
func Widen(p netip.Prefix, bits int) netip.Prefix {
	return netip.PrefixFrom(p.Addr(), min(bits, p.Bits())).Masked()
}

// Neighbourhood returns the /16 around a narrower IPv4 range, and any other range
// as it is.
func Neighbourhood(p netip.Prefix) netip.Prefix {
	if p.Addr().Is6() {
		return p
	}
	return Widen(p, 16)
}

// A List is prefixes in order, which are matched exactly and not by what they cover.
type List []netip.Prefix

// ListOf sorts prefixes in place.
func ListOf(prefixes []netip.Prefix) List {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return prefixes
}

// Has reports whether p is one of the list.
func (l List) Has(p netip.Prefix) bool {
	_, found := slices.BinarySearchFunc(l, p, netip.Prefix.Compare)
	return found
}
