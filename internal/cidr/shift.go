package cidr

import "net/netip"

// A Shift takes each address of one subnet to the same offset in another.
type Shift struct {
	From netip.Prefix `json:"from"`
	To   netip.Prefix `json:"to"`
}

// Addr returns where addr goes. The result is outside To if To is too small for its offset.
func (s Shift) Addr(addr netip.Addr) netip.Addr {
	if !s.From.Contains(addr) {
		return addr
	}
	from := s.From.Addr().AsSlice()
	to := s.To.Addr().AsSlice()
	bytes := addr.AsSlice()
	for i, carry := len(bytes)-1, 0; i >= 0; i-- {
		sum := int(to[i]) + int(bytes[i]^from[i]) + carry
		bytes[i], carry = byte(sum), sum>>8
	}
	addr, _ = netip.AddrFromSlice(bytes)
	return addr
}

// Prefix returns where a part of a subnet goes. The whole of From becomes the whole of To.
func (s Shift) Prefix(p netip.Prefix) netip.Prefix {
	if p.Masked() == s.From {
		return s.To
	}
	return netip.PrefixFrom(s.Addr(p.Addr()), p.Bits())
}
