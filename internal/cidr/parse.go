package cidr

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"safe-ipam/internal/text"
)

// ParseList parses a list of ranges. With the error for its first bad one, it returns the good ones.
func ParseList(list string) (prefixes []netip.Prefix, failure error) {
	for _, field := range text.Fields(list) {
		p, err := ParseRange(field)
		failure = cmp.Or(failure, err)
		if err == nil {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes, failure
}

// ParseRange parses a CIDR, or a bare address as that one address.
func ParseRange(s string) (netip.Prefix, error) {
	p, err := ParseSubnet(s)
	switch {
	case err != nil:
		return netip.Prefix{}, err
	case p != p.Masked():
		return netip.Prefix{}, fmt.Errorf("%s has host bits set: did you mean %s?", p, p.Masked())
	case strings.Contains(s, "/"):
		return p, nil
	// To take either of these for one address would leave the rest of its network open.
	case strings.HasPrefix(s, "255."):
		return netip.Prefix{}, fmt.Errorf("%s is a netmask: write its range like 10.20.0.0/16", s)
	case bytes.HasSuffix(p.Addr().AsSlice(), networkEnd(p.Addr())):
		return netip.Prefix{}, fmt.Errorf("%s has no prefix length: write it like 10.20.0.0/16, or as %s for one address", s, p)
	}
	return p, nil
}

// networkEnd returns the last part of an address that names a network: .0, or :0 for IPv6.
func networkEnd(addr netip.Addr) []byte {
	if addr.Is4() {
		return []byte{0}
	}
	return []byte{0, 0}
}

// ParseSubnet is ParseRange for what dockerd passes on, where host bits are
// allowed. It leaves them set.
func ParseSubnet(s string) (netip.Prefix, error) {
	address, _, hasLength := strings.Cut(s, "/")
	addr, err := netip.ParseAddr(address)
	switch {
	case err != nil:
		return netip.Prefix{}, fmt.Errorf("%s is not an address or a CIDR: %s", text.Quote(s), guess(s))
	case addr.Zone() != "":
		return netip.Prefix{}, fmt.Errorf("%s has a zone: drop the %% and the interface", text.Quote(s))
	case addr.Is4In6():
		return netip.Prefix{}, fmt.Errorf("%s is IPv4 written as IPv6: write it as %s", text.Quote(s), addr.Unmap())
	case !hasLength:
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	p, err := netip.ParsePrefix(s)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%s has a bad prefix length: use a number from 0 to %d", text.Quote(s), addr.BitLen())
	}
	return p, nil
}

// guess suggests a fix for a range that does not parse, such as 10/8.
func guess(s string) string {
	address, length, _ := strings.Cut(s, "/")
	for range 3 {
		address += ".0"
		if p, err := netip.ParsePrefix(address + "/" + length); err == nil {
			return fmt.Sprintf("did you mean %s?", p.Masked())
		}
	}
	return "write it like 10.20.0.0/16 or fd12:3456::/48"
}
