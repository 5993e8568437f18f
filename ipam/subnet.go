package ipam

import (
	"cmp"
	"math/big"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/routes/host"
)

// A NetworkSubnet is one subnet of one network, as dockerd has it.
type NetworkSubnet struct {
	Network string `json:"network"`
	Bridge  string `json:"bridge,omitempty"`
	LAN     bool   `json:"lan,omitempty"`
	// Overlay marks a Swarm's. On a node that has a part of it, Unlisted endpoints may be missing from InUse.
	Overlay  bool `json:"overlay,omitempty"`
	Unlisted int  `json:"unlisted,omitempty"`
	// Counted is how many containers it has, for someone who has counted them and not read InUse.
	Counted int `json:"-"`
	// Options are the network's IPAM options.
	Options map[string]string `json:"options,omitempty"`
	// Docker 20.10 shows Subnet and Gateway as they were asked for, so the one
	// may be 0.0.0.0/26 and the other absent.
	Subnet  netip.Prefix `json:"subnet"`
	Range   netip.Prefix `json:"range,omitzero"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// NoGateway says that dockerd asks for none here, unless it is given one.
	NoGateway bool `json:"no_gateway,omitempty"`
	// Auxiliary is nil if it is not known which of InUse are auxiliary.
	Auxiliary []netip.Addr `json:"auxiliary,omitzero"`
	// InUse holds the addresses of endpoints, and the auxiliary ones.
	InUse []netip.Addr `json:"in_use,omitempty"`
	// Fixed holds the addresses that are asked for by value, by stopped containers too.
	Fixed []netip.Addr `json:"fixed,omitempty"`
}

// Addresses returns the network's own: its gateway's and its containers'.
func (s NetworkSubnet) Addresses() []netip.Addr {
	return slices.DeleteFunc(slices.Concat([]netip.Addr{s.Gateway}, s.InUse, s.Fixed), func(a netip.Addr) bool { return !a.IsValid() })
}

// HasNarrowRange reports whether automatic addresses come from only a part of the subnet.
func (s NetworkSubnet) HasNarrowRange() bool {
	return s.Range.IsValid() && s.Range.Bits() > s.Subnet.Bits()
}

// An AddressUse counts the addresses that a subnet gives out unasked. The gateway is one of them.
type AddressUse struct {
	Used     int      `json:"addresses_used"`
	Capacity *big.Int `json:"addresses"`
}

// AddressUse counts within the subnet's range, if it has one.
func (s NetworkSubnet) AddressUse() AddressUse {
	within := cmp.Or(s.Range, s.Subnet).Masked()
	hostBits := within.Addr().BitLen() - within.Bits()
	use := AddressUse{Used: s.Counted, Capacity: new(big.Int).Lsh(big.NewInt(1), uint(hostBits))}
	if within.Contains(s.Subnet.Addr()) && hostBits > 1 {
		use.Capacity.Sub(use.Capacity, big.NewInt(1))
	}
	if within.Addr().Is4() && within.Contains(netipx.PrefixLastIP(s.Subnet)) && hostBits > 1 {
		use.Capacity.Sub(use.Capacity, big.NewInt(1))
	}
	for _, addr := range s.InUse {
		if within.Contains(addr) {
			use.Used++
		}
	}
	if within.Contains(s.Gateway) || !s.Gateway.IsValid() && !s.NoGateway {
		use.Used++
	}
	return use
}

// IsNearlyFull reports whether at most a tenth of the dynamic addresses is left. A subnet that
// only serves fixed addresses, or a single container, has been cut to size and is never full.
func (s NetworkSubnet) IsNearlyFull() bool {
	const single = 2 // The gateway and one container.
	use := s.AddressUse()
	if !use.Capacity.IsInt64() || use.Capacity.Int64() <= single {
		return false
	}
	left := use.Capacity.Int64() - int64(use.Used)
	isAutomatic := func(addr netip.Addr) bool { return !slices.Contains(s.Fixed, addr) }
	return left <= use.Capacity.Int64()/10 && (s.Counted > 0 || slices.ContainsFunc(s.InUse, isAutomatic))
}

// Completed fills in, from the network's bridge, what dockerd does not show.
func (s NetworkSubnet) Completed(addresses []host.Address) NetworkSubnet {
	for _, own := range addresses {
		if own.Link != s.Bridge || own.Addr.IsLinkLocalUnicast() {
			continue
		}
		if s.Subnet.Addr().IsUnspecified() && CouldBe(s.Subnet, own.Subnet) {
			s.Subnet = own.Subnet
		}
		if !s.Gateway.IsValid() && own.Subnet == s.Subnet.Masked() {
			s.Gateway = own.Addr
		}
	}
	return s
}

// CouldBe reports whether what dockerd shows of a subnet fits the real one.
func CouldBe(shown, subnet netip.Prefix) bool {
	if !shown.Addr().IsUnspecified() {
		return shown.Overlaps(subnet)
	}
	return shown.Addr().BitLen() == subnet.Addr().BitLen() && cmp.Or(shown.Bits(), subnet.Bits()) == subnet.Bits()
}
