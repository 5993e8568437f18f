package state

import (
	"net/netip"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
)

// An AddressRequest asks for an address in a granted subnet.
type AddressRequest struct {
	// Pool names the grant and its holder, as dockerd does.
	Pool PoolID
	// Addr is the address that is wanted, or invalid for any.
	Addr    netip.Addr
	Gateway bool
	// Serial asks for the next free address after the last one given.
	Serial bool
	// Endpoint says that dockerd named a container, as Docker 29 does: https://github.com/moby/moby/pull/50586
	Endpoint bool
}

// Usable returns the addresses of the subnet that can be given out, as the built-in
// driver has it: all but the first and, in IPv4, the last, except that an IPv4
// /31 or /32 loses none.
func (id GrantID) Usable() netipx.IPRange {
	const pointToPoint = 31
	all := netipx.RangeOfPrefix(id.Subnet)
	switch {
	case id.Subnet.Addr().Is6():
		return netipx.IPRangeFrom(all.From().Next(), all.To())
	case id.Subnet.Bits() < pointToPoint:
		return netipx.IPRangeFrom(all.From().Next(), all.To().Prev())
	}
	return all
}

// CheckUsable refuses an address that no container of the subnet can have.
func (id GrantID) CheckUsable(addr netip.Addr) error {
	switch {
	case !id.Subnet.Contains(addr):
		return codes.Refuse(codes.BadRequest, "address %s is outside subnet %s; choose one inside it", addr, id.Subnet)
	case !id.Usable().Contains(addr):
		return codes.Refuse(codes.BadRequest, "address %s is the network or broadcast address of %s; choose another", addr, id.Subnet)
	}
	return nil
}

// Dynamic returns the addresses that the grant gives out unasked.
func (id GrantID) Dynamic() netipx.IPRange {
	usable := id.Usable()
	from, to := id.Range.Addr(), netipx.PrefixLastIP(id.Range)
	if !usable.Contains(from) {
		from = from.Next()
	}
	if !usable.Contains(to) {
		to = to.Prev()
	}
	return netipx.IPRangeFrom(from, to)
}

// FirstFreeAddress returns the lowest dynamic address that is in none of the sets, or if serial is set,
// the first from the cursor on. The reason says which it is.
func (id GrantID) FirstFreeAddress(cursor netip.Addr, serial bool, avoid ...*cidr.Set) (_ netip.Addr, reason string, ok bool) {
	dynamic := id.Dynamic()
	spans := []netipx.IPRange{dynamic}
	reason = "the lowest free address"
	if serial && dynamic.Contains(cursor) {
		spans = []netipx.IPRange{netipx.IPRangeFrom(cursor, dynamic.To()), dynamic}
		reason = "the next free address"
	}
	for _, span := range spans {
		if free, ok := cidr.FirstFree(span, id.Subnet.Addr().BitLen(), avoid...); ok {
			return free.Addr(), reason, true
		}
	}
	return netip.Addr{}, "", false
}
