// Package pools chooses ranges for Docker's built-in IPAM driver: its address pools, docker0's subnet, and
// the subnet of a network that is moved. It works on plain values, so protect, wrap, daemon-config and move choose alike.
//
// Firewalls and allow lists everywhere name 172.16.0.0/12. So Docker keeps its own ranges wherever they are safe.
package pools

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

const (
	// Room is how many networks new pools are to hold, and freeRoom for how many they are to have blocks free now.
	Room     = 1000
	freeRoom = 100
	// mostPools keeps daemon.json readable when the safe space is in small pieces.
	mostPools = 24
	blockBits = 24
)

// A Site is all that a choice rests on.
type Site struct {
	ipam.Space
	// Avoid is never chosen, though the host does not use it.
	Avoid []netip.Prefix
	// Stay is the private range to try first, if there is one.
	Stay netip.Prefix
	// Size is the prefix length of a network, if it is not to be the usual one.
	Size int
	// Steered says that an agent will close a pool for as long as a route covers it.
	Steered bool
}

// LivesInDockerRange reports whether the host's own address is from Docker's usual range, so that the machines around it
// probably are too. A cloud's default 172.31.0.0/16 says nothing about the rest.
func (s Site) LivesInDockerRange() bool {
	cloud := netip.MustParsePrefix("172.31.0.0/16")
	return slices.ContainsFunc(s.Uplinks, func(p netip.Prefix) bool { return host.DockerRange().Overlaps(p) && !cidr.Covers(cloud, p) })
}

// UsesOwnRanges reports whether POOLS leaves the choice to safe-ipam.
func (s Site) UsesOwnRanges() bool {
	_, defaults := ipam.Policy{Pools: s.Pools}.SplitPools()
	return len(defaults) > 0 && s.Pools[0] == defaults[0]
}

// A source is a list of ranges that is used up before the next source is touched.
type source []cidr.Pool

func (s Site) source(bases ...string) (src source) {
	for _, base := range bases {
		src = append(src, cidr.Pool{Base: netip.MustParsePrefix(base), Size: cmp.Or(s.Size, blockBits)})
	}
	return src
}

// ownRanges returns what a bare Docker gives to its first 14 networks.
func (s Site) ownRanges() source {
	return s.source("172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13")
}

// spareRange returns a part of Docker's usual range that a bare Docker never gives out.
func (s Site) spareRange() source {
	return s.source("172.16.128.0/17")
}

// sources returns the private ones, from the best.
func (s Site) sources() []source {
	named, defaults := ipam.Policy{Pools: s.Pools}.SplitPools()
	defaults = slices.DeleteFunc(defaults, func(p cidr.Pool) bool { return p.Base == host.BenchmarkRange() })
	all := []source{named, defaults}
	if s.UsesOwnRanges() {
		all = []source{s.ownRanges(), s.spareRange(), named, s.source(defaults[0].Base.String()), s.source(host.UpperLANRange().String())}
	}
	all = slices.DeleteFunc(all, func(src source) bool { return len(src) == 0 })
	if s.UsesOwnRanges() {
		slices.SortStableFunc(all, func(a, b source) int { return s.rank(a[0].Base) - s.rank(b[0].Base) })
	}
	return all
}

// rank puts first the private range to stay in, and last the one from which the site is seen to number its machines.
func (s Site) rank(base netip.Prefix) int {
	private := host.PrivateRangeOf(base)
	livesThere := slices.ContainsFunc(s.Uplinks, private.Overlaps)
	if private == host.DockerRange() {
		livesThere = s.LivesInDockerRange()
	}
	switch {
	case private.IsValid() && private == s.Stay:
		return -1
	case livesThere:
		return 1
	}
	return 0
}

// A standard says how much a range must keep clear of.
type standard int

// The standards, from the strictest. A block that meets isClear is one that steering leaves open.
const (
	farFromUse standard = iota
	isClear
	notRemembered
	notCaptured
	unused
)

// below returns the space that does not meet a standard.
func (s Site) below(std standard) *cidr.Set {
	presumed := cidr.SetOf(s.Presumed...)
	set := cidr.SetOf(slices.Concat(s.Used, s.Avoid)...)
	set.Merge(s.unlessStaying(s.Routed))
	set.Merge(presumed.Take(host.LowerLANRange()))
	if std <= notCaptured {
		set.Merge(s.unlessStaying(s.Captured))
	}
	if std <= notRemembered {
		set.Merge(s.unlessStaying(s.Remembered))
	}
	if std <= isClear {
		near := s.unlessStaying(s.Near)
		if std == isClear {
			near.Subtract(cidr.SetOf(cidr.Bases(s.Pools)...))
		}
		set.Merge(near)
		set.Merge(presumed)
	}
	return set
}

// unlessStaying drops a VPN's claim on the whole of Docker's usual range, if the firewall names only that range.
// Elsewhere its rules would miss every network, for good. Steering keeps such a host where a bare one would be.
func (s Site) unlessStaying(claims []netip.Prefix) *cidr.Set {
	set := cidr.SetOf(claims...)
	if s.Steered && s.Firewall.OnlyDockerRange != nil && set.Covers(host.DockerRange()) {
		set.Remove(host.DockerRange())
	}
	return set
}

// free counts the blocks of the pools that meet a standard and have no network, up to freeRoom.
func (s Site) free(pools []cidr.Pool, std standard) int {
	return cidr.FreeBlocks(pools, freeRoom, s.below(std), cidr.SetOf(s.Networks...))
}

// HasRoom reports whether Docker has a clear block in these pools.
func (s Site) HasRoom(pools []cidr.Pool) bool {
	return s.free(pools, isClear) > 0
}

// CanGiveRoom reports whether Fill would find a clear block.
func (s Site) CanGiveRoom() bool {
	return s.HasRoom(slices.Concat(s.sources()...))
}

// Allows reports whether a pool lies where Fill looks first, as POOLS is now.
func (s Site) Allows(pool cidr.Pool) bool {
	if s.UsesOwnRanges() && IsReserve(pool) {
		return true
	}
	sources := s.sources()
	best := max(0, slices.IndexFunc(sources, func(src source) bool { return s.free(src, isClear) >= freeRoom }))
	return slices.ContainsFunc(slices.Concat(sources[:best+1]...), func(p cidr.Pool) bool {
		return p.Size == pool.Size && cidr.Covers(p.Base, pool.Base)
	})
}

// Fill adds to the given pools until they have room. It turns to a worse source, and then to a lower standard, only
// while fewer than freeRoom blocks are free. The result has no free block if no range is safe.
func (s Site) Fill(pools []cidr.Pool) []cidr.Pool {
	// A guess is no reason to add pools that are no better.
	enough := freeRoom
	if len(pools) > 0 {
		enough = 1
	}
	for _, src := range s.sources() {
		pools = s.add(pools, src, isClear)
		if free := s.free(pools, isClear); free >= freeRoom || free > 0 && !s.UsesOwnRanges() {
			return pools
		}
	}
	for _, std := range []standard{notRemembered, notCaptured, unused} {
		if std == unused {
			enough = 1 // A network there is dead, as it would be on a bare host.
		}
		for _, src := range s.sources() {
			if s.free(pools, unused) < enough {
				pools = s.add(pools, src, std)
			}
		}
	}
	if _, defaults := (ipam.Policy{Pools: s.Pools}).SplitPools(); defaults != nil && s.free(pools, unused) == 0 &&
		s.Firewall.Objection() == "" {
		pools = s.add(pools, s.source(host.BenchmarkRange().String()), unused)
	}
	return pools
}

// add takes pools from one source, until there is room.
func (s Site) add(pools []cidr.Pool, src source, std standard) []cidr.Pool {
	avoid := s.below(std)
	avoid.Merge(cidr.SetOf(cidr.Bases(pools)...))
	for _, piece := range s.pieces(src, avoid) {
		if len(pools) >= mostPools || cidr.CountBlocks(pools) >= Room && s.free(pools, std) >= freeRoom {
			break
		}
		pools = append(slices.Clip(pools), piece)
	}
	return pools
}

// pieces cuts what is left of a source into pools of up to 256 blocks. The widest come first. Among equals, Docker's
// own ranges come first, and the one in which the safe-ipam driver starts comes last.
func (s Site) pieces(src source, avoid *cidr.Set) (all []cidr.Pool) {
	const blocksBits = 8
	for _, pool := range src {
		left := cidr.SetOf(pool.Base)
		left.Subtract(avoid.Blocks(pool.Base, pool.Size))
		avoid.Add(pool.Base)
		for _, p := range left.Prefixes() {
			bits := max(p.Bits(), pool.Size-blocksBits)
			for at := p.Addr(); p.Contains(at) && bits <= pool.Size; {
				piece := netip.PrefixFrom(at, bits)
				all = append(all, cidr.Pool{Base: piece, Size: pool.Size})
				at = netipx.PrefixLastIP(piece).Next()
			}
		}
	}
	own := cidr.SetOf(cidr.Bases(s.ownRanges())...)
	place := func(p cidr.Pool) int {
		switch {
		case own.Covers(p.Base):
			return -1
		case p.Base.Contains(s.Pools[0].Base.Addr()):
			return 1
		}
		return 0
	}
	slices.SortStableFunc(all, func(a, b cidr.Pool) int { return cmp.Or(a.Base.Bits()-b.Base.Bits(), place(a)-place(b)) })
	return all
}

// MayHaveGiven reports whether a subnet is one that a move could have chosen.
func MayHaveGiven(s settings.Settings, subnet netip.Prefix) bool {
	inDockersRanges := cidr.SetOf(host.DockerRange(), host.UpperLANRange()).Covers(subnet)
	return cidr.SetOf(cidr.Bases(s.Pools)...).Covers(subnet) || inDockersRanges && subnet.Bits() == blockBits
}

// IsReserve reports whether a pool is such as WithReserve takes from the top of 192.168.0.0/16.
func IsReserve(pool cidr.Pool) bool {
	return pool.Base.Bits() >= host.ReserveRange().Bits() && cidr.Covers(host.UpperLANRange(), pool.Base)
}

// WithReserve adds a small pool from the other one of Docker's own two private ranges. A VPN that routes all of one leaves
// a bare Docker the other, and so must leave something here too. With POOLS of the administrator's choice there is none.
func (s Site) WithReserve(pools []cidr.Pool) []cidr.Pool {
	inLAN := len(slices.DeleteFunc(cidr.Bases(pools), func(p netip.Prefix) bool { return !host.LANRange().Overlaps(p) }))
	from := s.source(host.UpperLANRange().String())
	widest := host.ReserveRange().Bits()
	switch {
	case !s.UsesOwnRanges() || len(pools) == 0 || inLAN > 0 && inLAN < len(pools):
		return pools
	case inLAN > 0:
		from, widest = s.ownRanges(), 16
	}
	unsafe := slices.Concat(s.Used, s.Avoid)
	closed := slices.Concat(unsafe, s.Routed, s.Captured)
	choices := [][]netip.Prefix{slices.Concat(closed, s.Remembered, s.Networks), closed}
	if s.Steered {
		choices = append(choices, unsafe)
	}
	for bits := widest; bits <= blockBits; bits++ {
		for _, avoid := range choices {
			if base, found := firstBlock(from, bits, cidr.SetOf(avoid...)); found {
				return append(slices.Clip(pools), cidr.Pool{Base: base, Size: blockBits})
			}
		}
	}
	return pools
}

// Subnet returns a free subnet for a network. With no length, it has the length of the pool which it comes from.
func (s Site) Subnet(bits int) (netip.Prefix, bool) {
	return s.subnetFrom(s.sources(), bits)
}

// Docker0 returns a subnet for that bridge. In Docker's usual range it prefers the spare part, where no
// network can be in its way, not even one that a stopped dockerd has yet to bring back.
func (s Site) Docker0() (netip.Prefix, bool) {
	s.Steered = false // Steering has no bearing on docker0.
	sources := s.sources()
	if i := slices.IndexFunc(sources, func(src source) bool { return slices.Equal(src, s.ownRanges()) }); i >= 0 && s.UsesOwnRanges() {
		sources[i], sources[i+1] = sources[i+1], sources[i]
	}
	if subnet, found := s.subnetFrom(sources, blockBits); found || !s.UsesOwnRanges() || s.Firewall.Objection() != "" {
		return subnet, found
	}
	return s.subnetFrom([]source{s.source(host.BenchmarkRange().String())}, blockBits)
}

func (s Site) subnetFrom(sources []source, bits int) (netip.Prefix, bool) {
	taken := cidr.SetOf(slices.Concat(s.Networks, s.Awaited)...)
	for std := farFromUse; std <= unused; std++ {
		if subnet, found := firstBlock(slices.Concat(sources...), bits, s.below(std), taken); found {
			return subnet, true
		}
	}
	return netip.Prefix{}, false
}

func firstBlock(src source, bits int, avoid ...*cidr.Set) (netip.Prefix, bool) {
	for _, pool := range src {
		pool.Size = cmp.Or(bits, pool.Size)
		if block, found := ipam.NextBlock(pool, avoid...); found {
			return block, true
		}
	}
	return netip.Prefix{}, false
}
