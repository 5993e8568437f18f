package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// A Policy is what the operator has asked of each decision. Callers fill it from the settings.
type Policy struct {
	// Pools are where blocks come from, in order.
	Pools []cidr.Pool
	// IgnoreRoutes holds the route destinations that are no obstacles.
	IgnoreRoutes cidr.List
	// AllowOverlap holds the ranges in which a pin may overlap an obstacle.
	AllowOverlap []netip.Prefix
	Excluded     Exclusions

	// Fault says why no new network is to be made, if none is. Existing networks go on.
	Fault error
	// BadFiles says why some of Excluded may be out of date. Each verdict passes it on.
	BadFiles []string

	// lenient refuses only what any IPAM driver must: see Snapshot.Lenient.
	lenient bool
}

// DefaultPools returns the IPv4 pools of a policy that names none. The first is clear of the common clouds,
// clusters and VPNs. The others are left when a VPN routes all of 10/8, or all private space.
// The last is not private: see host.BenchmarkRange.
func DefaultPools() []cidr.Pool {
	return []cidr.Pool{
		cidr.NewPool(netip.MustParsePrefix("10.72.0.0/13")),
		cidr.NewPool(netip.MustParsePrefix("172.22.0.0/15")),
		cidr.NewPool(host.BenchmarkRange()),
	}
}

func (p Policy) ipv4Pools() []cidr.Pool {
	return slices.DeleteFunc(slices.Clone(p.Pools), cidr.Pool.Is6)
}

// HasDefaultPools reports whether the IPv4 pools are the default ones.
func (p Policy) HasDefaultPools() bool {
	return slices.Equal(p.ipv4Pools(), DefaultPools())
}

// SplitPools returns the IPv4 pools that the operator has named, and the pools that are there by default.
// The second list is empty unless all the defaults are there. A command's pools come before the defaults,
// and 'set POOLS+=' adds after them.
func (p Policy) SplitPools() (named, defaults []cidr.Pool) {
	named = p.ipv4Pools()
	defaults = DefaultPools()
	if slices.ContainsFunc(defaults, func(pool cidr.Pool) bool { return !slices.Contains(named, pool) }) {
		return named, nil
	}
	if named[0] != defaults[0] {
		defaults = slices.DeleteFunc(defaults, func(pool cidr.Pool) bool { return pool == named[0] })
	}
	return slices.DeleteFunc(named, func(pool cidr.Pool) bool { return slices.Contains(defaults, pool) }), defaults
}

// NamesBenchmarkRange reports whether the operator has put any of 198.18.0.0/15 in POOLS.
func (p Policy) NamesBenchmarkRange() bool {
	named, _ := p.SplitPools()
	return slices.ContainsFunc(cidr.Bases(named), host.BenchmarkRange().Overlaps)
}
