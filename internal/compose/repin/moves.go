package repin

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/move"
	"safe-ipam/internal/references"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// This file chooses the new subnets.

func (p *planner) chooseMoves(misfits []compose.Judged, model compose.Model) error {
	avoid := slices.Concat(p.host.Existing.Prefixes(), p.original.Pinned(), mentionedRanges(model))
	for _, pin := range misfits {
		if slices.ContainsFunc(p.Moves, func(m Move) bool { return m.Network == pin.Network && m.From == pin.Subnet }) {
			continue // It has come along with another.
		}
		n := p.original.Networks[slices.IndexFunc(p.original.Networks, func(n compose.Network) bool { return n.Key == pin.Network })]
		moves, err := p.movesFor(n, pin.Subnet, model, avoid)
		if err != nil {
			return err
		}
		for _, m := range moves {
			p.Moves = append(p.Moves, m)
			avoid = append(avoid, m.To)
		}
	}
	return nil
}

// mentionedRanges returns what the project means to reach. A range as wide as a private one says nothing of what is meant.
func mentionedRanges(model compose.Model) (mentioned []netip.Prefix) {
	for v := range valuesIn(model.Settings) {
		for _, m := range references.MentionsIn(v.text) {
			if m.Written.Bits() >= 16 && !host.CoversPrivateRange(m.Written) {
				mentioned = append(mentioned, m.Written.Masked())
			}
		}
	}
	return mentioned
}

// movesFor returns the move of a pin, and the moves of the pins that share a variable with it.
func (p *planner) movesFor(n compose.Network, from netip.Prefix, model compose.Model, avoid []netip.Prefix) ([]Move, error) {
	smallest := smallestHolding(from, newShifter([]Move{{n.Key, cidr.Shift{From: from, To: from}}}, model).addresses())
	// A network that has been moved already stays where it is.
	for _, now := range p.original.Deployed(n, p.host.Existing).Prefixes() {
		if now.Addr().Is4() == from.Addr().Is4() && !now.Overlaps(from) && now.Bits() <= smallest {
			if verdict, err := p.host.Judge(p.original, n, now); err != nil || verdict.Accepted {
				return []Move{{n.Key, cidr.Shift{From: from, To: now}}}, err
			}
		}
	}

	if s, found := p.stemOf(n, from); found && from.Addr().Is4() && s.covers.Bits() < from.Bits() {
		verdict, err := p.pick(n, s.covers, s.covers.Bits(), avoid)
		if err != nil || verdict.Accepted {
			return p.movesUnder(s, cidr.Shift{From: s.covers, To: verdict.Subnet}), err
		}
	}

	// With the same size, every offset and every prefix length in the project stays right.
	var verdict ipam.Verdict
	for size := from.Bits(); size <= smallest; size++ {
		var err error
		verdict, err = p.pick(n, from, size, avoid)
		if err != nil || verdict.Accepted {
			return []Move{{n.Key, cidr.Shift{From: from, To: verdict.Subnet}}}, err
		}
	}
	return nil, codes.Refuse(codes.Declined, "network %s has nowhere to go, so nothing was changed: %s", n.Key, verdict.Refusal)
}

// smallestHolding returns the longest prefix that keeps the offsets of some addresses, and is a block at least.
func smallestHolding(from netip.Prefix, addresses []netip.Addr) int {
	size := max(from.Bits(), cidr.NewPool(from).Size)
	for _, addr := range addresses {
		// The next one must fit too, since a subnet's last address is for broadcasts.
		for size > from.Bits() && !netip.PrefixFrom(from.Addr(), size).Contains(addr.Next()) {
			size--
		}
	}
	return size
}

// movesUnder shifts all pins that a stem is part of.
func (p *planner) movesUnder(s stem, shift cidr.Shift) (moves []Move) {
	for _, n := range p.original.Networks {
		for _, pin := range n.Written {
			if other, found := p.stemOf(n, pin.Prefix()); found && other == s {
				moves = append(moves, Move{n.Key, cidr.Shift{From: pin.Prefix(), To: shift.Prefix(pin.Prefix())}})
			}
		}
	}
	return moves
}

// pick chooses as move does, but not where an automatic network would soon take the subnet while the project is down.
// So it tries outside Docker's pools, and then in the last of them, as long as that keeps the same private range.
func (p *planner) pick(n compose.Network, from netip.Prefix, size int, avoid []netip.Prefix) (ipam.Verdict, error) {
	choice := move.Choice{
		Advisor: p.host.Advisor,
		From:    from,
		Size:    size,
		BuiltIn: !n.Ours(),
		Avoid:   avoid,
		Check:   func(subnet netip.Prefix) (ipam.Verdict, error) { return p.host.Judge(p.original, n, subnet) },
	}
	anywhere, err := choice.Pick()
	private := host.PrivateRangeOf(anywhere.Subnet)
	pools := slices.DeleteFunc(cidr.Bases(p.host.BuiltInPools), func(pool netip.Prefix) bool { return !private.Overlaps(pool) })
	if err != nil || !slices.ContainsFunc(pools, anywhere.Subnet.Overlaps) {
		return anywhere, err
	}
	for _, shunned := range [][]netip.Prefix{pools, pools[:len(pools)-1]} {
		choice.Avoid = slices.Concat(avoid, shunned)
		if better, err := choice.Pick(); err != nil || better.Accepted && len(better.Warnings) == 0 && private.Overlaps(better.Subnet) {
			return better, err
		}
	}
	return anywhere, nil
}
