package move

import (
	"fmt"
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/pools"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// This file decides how large a network's next subnet is, and picks it.

// growth is how many times its containers a network has room for after a move.
const growth = 4

// pick takes a block as a new network would get it, or a smaller one if the network is smaller,
// or a larger one if it needs that to grow. A dozen /16s would use up the default pools.
func (p *plan) pick(from netip.Prefix) (ipam.Verdict, error) {
	choice := Choice{
		Advisor: p.advisor,
		From:    from,
		BuiltIn: p.IPAMDriver == docker.BuiltInDriver,
		Avoid:   slices.Concat(p.taken, p.Network.Prefixes()),
		Check:   p.check,
	}
	verdict, err := choice.Pick()
	block := verdict.Subnet.Bits() // -1 if there is none
	choice.Size = min(max(block, from.Bits()), p.room(from, growth))
	if p.isNearlyFull(from) {
		choice.Size = p.grownSize(from, block)
	}
	if err != nil || choice.Size == block {
		return verdict, err
	}
	return choice.Pick()
}

// inUse returns one of the network's subnets with its containers' addresses.
func (p *plan) inUse(subnet netip.Prefix) ipam.NetworkSubnet {
	s := ipam.NetworkSubnet{Subnet: subnet, Gateway: p.gateway(subnet)}
	for _, config := range p.Network.IPAM.Config {
		if config.Subnet.Masked() == subnet {
			s.Range = config.IPRange
			s.Fixed = slices.Collect(maps.Values(config.AuxAddress))
			s.InUse = slices.Clone(s.Fixed)
		}
	}
	for _, m := range p.Members {
		s.Fixed = append(s.Fixed, m.Fixed()...)
		for _, addr := range []netip.Addr{m.Endpoint.IPAddress, m.Endpoint.GlobalIPv6Address} {
			if m.Running && subnet.Contains(addr) {
				s.InUse = append(s.InUse, addr)
			}
		}
	}
	return s
}

func (p *plan) isNearlyFull(subnet netip.Prefix) bool {
	return p.inUse(subnet).IsNearlyFull()
}

// grownSize is at least a block. A network with a narrow range needs room for all its offsets in one half, and
// to grow in the other.
func (p *plan) grownSize(from netip.Prefix, block int) int {
	size := p.holding(from, growth)
	if p.inUse(from).HasNarrowRange() {
		size = min(size, p.room(from, 1)) - 1
	} else {
		size = min(size, from.Bits()-1)
	}
	if block > 0 {
		return min(size, block)
	}
	return size
}

// widenRange replaces a range that is nearly full with the upper half of the next subnet, if no fixed address
// comes to lie there.
func (p *plan) widenRange(from, to netip.Prefix) {
	use := p.inUse(from)
	if !use.IsNearlyFull() || !use.HasNarrowRange() || to.Bits() >= p.room(from, 1) {
		return
	}
	upperHalf := cidr.Widen(cidr.Single(netipx.PrefixLastIP(to)), to.Bits()+1)
	p.Ranges = append(p.Ranges, upperHalf)
	p.notes = append(p.notes, fmt.Sprintf("its range %s is nearly full, and becomes %s", use.Range, upperHalf))
}

// holding returns the longest prefix that holds the containers, so many times over.
func (p *plan) holding(from netip.Prefix, times int) int {
	const overhead = 3 // The first address, the gateway and the last.
	return from.Addr().BitLen() - bits.Len(uint(len(p.Members)*times+overhead-1))
}

// room returns the longest prefix that holds the containers, so many times over, and keeps every
// offset. It never asks for more than the network has.
func (p *plan) room(from netip.Prefix, times int) int {
	longest := p.holding(from, times)
	var needed []netip.Addr
	for _, m := range p.Members {
		needed = append(needed, m.Fixed()...)
	}
	for _, config := range p.Network.IPAM.Config {
		needed = slices.AppendSeq(append(needed, config.Gateway), maps.Values(config.AuxAddress))
		if config.IPRange.IsValid() && config.IPRange.Masked() != from {
			needed = append(needed, netipx.PrefixLastIP(config.IPRange).Prev())
		}
	}
	for _, addr := range needed {
		// The next one must fit too, since a subnet's last address is for broadcasts.
		for from.Contains(addr) && longest > from.Bits() && !netip.PrefixFrom(from.Addr(), longest).Contains(addr.Next()) {
			longest--
		}
	}
	return max(longest, from.Bits())
}

// A Choice asks for a subnet to take the place of another.
type Choice struct {
	Advisor api.Advisor
	From    netip.Prefix
	// Size is a prefix length, or zero for the length of a block.
	Size int
	// BuiltIn says that the network has Docker's own IPAM driver.
	BuiltIn bool
	Avoid   []netip.Prefix
	// Check judges a subnet for the network.
	Check func(netip.Prefix) (ipam.Verdict, error)
}

// Pick keeps the network in its private range if the range has a safe block, since firewalls name the private ranges.
func (c Choice) Pick() (ipam.Verdict, error) {
	req := ipam.PickRequest{Size: c.Size, IPv6: c.From.Addr().Is6(), Avoid: c.Avoid}
	private := host.PrivateRangeOf(c.From)
	switch {
	case req.IPv6:
	case c.BuiltIn:
		space, err := c.Advisor.Space()
		if err != nil {
			return ipam.Verdict{}, err
		}
		if subnet, found := (pools.Site{Space: space, Avoid: c.Avoid, Stay: private}).Subnet(c.Size); found {
			return c.Check(subnet)
		}
	case private.IsValid():
		within := req
		within.Avoid = slices.Concat(c.Avoid, slices.DeleteFunc(host.Private(), private.Overlaps))
		if verdict, err := c.Advisor.Pick(within); err != nil || verdict.Accepted && len(verdict.Warnings) == 0 {
			return verdict, err
		}
	}
	return c.Advisor.Pick(req)
}
