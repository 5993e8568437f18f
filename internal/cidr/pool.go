package cidr

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// A Pool is a range that is cut into blocks. Its JSON is the same as an entry of
// Docker's default-address-pools.
type Pool struct {
	Base netip.Prefix `json:"base"`
	Size int          `json:"size"`
}

// NewPool returns a pool with blocks of the default size.
func NewPool(base netip.Prefix) Pool {
	if base.Addr().Is4() {
		return Pool{base, max(24, base.Bits())}
	}
	return Pool{base, max(64, base.Bits())}
}

// String returns the pool as POOLS and dockerd's flag take it.
func (p Pool) String() string {
	return fmt.Sprintf("base=%s,size=%d", p.Base, p.Size)
}

// Bases returns the ranges of pools.
func Bases(pools []Pool) (bases []netip.Prefix) {
	for _, p := range pools {
		bases = append(bases, p.Base)
	}
	return bases
}

// FreeBlocks counts the pools' blocks that overlap none of the sets, up to enough.
func FreeBlocks(pools []Pool, enough int, avoid ...*Set) (n int) {
	counted := &Set{}
	avoid = append(slices.Clip(avoid), counted)
	for _, pool := range pools {
		for ; n < enough; n++ {
			block, ok := FirstFree(netipx.RangeOfPrefix(pool.Base.Masked()), max(pool.Size, pool.Base.Bits()), avoid...)
			if !ok {
				break
			}
			counted.Add(block)
		}
	}
	return n
}

// CountBlocks counts the blocks of IPv4 pools.
func CountBlocks(pools []Pool) (n int) {
	for _, p := range pools {
		n += 1 << min(max(p.Size-p.Base.Bits(), 0), 24)
	}
	return n
}

// Is6 reports whether the pool is of IPv6.
func (p Pool) Is6() bool {
	return p.Base.Addr().Is6()
}

// IsBlock reports whether p is one of the blocks that the pools are cut into.
func IsBlock(pools []Pool, p netip.Prefix) bool {
	return slices.ContainsFunc(pools, func(pool Pool) bool { return p.Bits() == pool.Size && pool.Base.Contains(p.Addr()) })
}

// Neighbourhoods returns the space in which an obstacle bears on the choice of a block from the pools.
func Neighbourhoods(pools []Pool) *Set {
	around := Bases(pools)
	for i, base := range around {
		around[i] = Neighbourhood(base)
	}
	return SetOf(around...)
}
