package move

import (
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/ranges"
	"safe-ipam/ipam"
)

// A chooser finds a plan its subnets.
type chooser struct {
	*plan
	req     Request
	advisor api.Advisor
	taken   []netip.Prefix
}

// choose shifts the families that were asked for or collide, and IPv4 if there are none.
// What stays is asked for anew, so it must be acceptable too.
func (c chooser) choose() error {
	current := c.Network.Subnets()
	for _, given := range c.req.Subnets {
		if !slices.ContainsFunc(current, sameFamily(given)) {
			return refuse("it has no subnet of the same family as %s; leave that one out", given)
		}
	}
	leaving := slices.Clone(c.req.Leave)
	for _, subnet := range current {
		verdict, err := c.check(subnet)
		if err != nil {
			return err
		}
		if !verdict.Accepted {
			leaving = append(leaving, subnet)
		}
	}
	if len(c.req.Subnets) == 0 && !slices.ContainsFunc(current, func(p netip.Prefix) bool { return slices.Contains(leaving, p) }) {
		if len(current) == 0 || len(c.req.Leave) > 0 {
			return nil // It has changed since it was found to collide.
		}
		leaving = []netip.Prefix{slices.MinFunc(current, netipx.ComparePrefix)}
	}

	for _, from := range current {
		var verdict api.Verdict
		var err error
		if i := slices.IndexFunc(c.req.Subnets, sameFamily(from)); i >= 0 {
			verdict, err = c.vet(from, c.req.Subnets[i])
		} else if slices.Contains(leaving, from) {
			verdict, err = c.pick(from)
		} else {
			continue
		}
		switch {
		case err != nil:
			return err
		case !verdict.Accepted:
			return refuse("%s", verdict.Refusal)
		case verdict.Subnet != from:
			c.Shifts = append(c.Shifts, ranges.Shift{From: from, To: verdict.Subnet})
			if verdict.Captured {
				c.risks = append(c.risks, verdict.Warnings...)
			} else {
				c.notes = append(c.notes, verdict.Warnings...)
			}
		}
	}
	return nil
}

func sameFamily(p netip.Prefix) func(netip.Prefix) bool {
	return func(other netip.Prefix) bool { return other.Addr().Is4() == p.Addr().Is4() }
}

// check judges a subnet as the network's next one.
func (c chooser) check(subnet netip.Prefix) (api.Verdict, error) {
	n := c.Network
	pin := api.Pin{Subnet: subnet.String(), Options: n.IPAM.Options, Replaces: n.Subnets(), Bridges: []string{n.Bridge()}}
	if !engine.NamesPlugin(c.IPAMDriver) {
		pin.Options = ipam.ForeignOptions(n.IPAM.Options, n.Labels)
	}
	verdicts, err := c.advisor.Check([]api.Pin{pin})
	if err != nil {
		return api.Verdict{}, err
	}
	return verdicts[0], nil
}

// vet judges the user's choice.
func (c chooser) vet(from, to netip.Prefix) (api.Verdict, error) {
	if room := c.room(from, 1); to.Bits() > room {
		return api.Verdict{}, refuse("%s is too small for its containers, or for the offsets of its gateway, range and fixed addresses; give a /%d or larger", to, room)
	}
	if i := slices.IndexFunc(c.taken, to.Overlaps); i >= 0 {
		return api.Verdict{}, refuse("%s overlaps %s, which another network has; give another, or leave out --subnet", to, c.taken[i])
	}
	return c.check(to)
}

// pick takes a block as a new network would get it, or a smaller one if the network is smaller,
// or a larger one if it needs that to grow fourfold. A dozen /16s would use up the default pools.
func (c chooser) pick(from netip.Prefix) (api.Verdict, error) {
	req := api.PickRequest{IPv6: from.Addr().Is6(), Avoid: slices.Concat(c.taken, c.Network.Subnets())}
	verdict, err := c.advisor.Pick(req)
	block := verdict.Subnet.Bits() // -1 if there is none
	if req.Size = min(max(block, from.Bits()), c.room(from, 4)); err != nil || req.Size == block {
		return verdict, err
	}
	return c.advisor.Pick(req)
}

// room returns the longest prefix that holds the containers, so many times over, and keeps every
// offset. It never asks for more than the network has.
func (c chooser) room(from netip.Prefix, times int) int {
	const overhead = 3 // The first address, the gateway and the last.
	longest := from.Addr().BitLen() - bits.Len(uint(len(c.Members)*times+overhead-1))
	var needed []netip.Addr
	for _, m := range c.Members {
		needed = append(needed, m.Fixed()...)
	}
	for _, config := range c.Network.IPAM.Config {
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
