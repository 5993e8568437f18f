package ipam

import (
	"math/big"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
)

// usage counts and maps the blocks of each pool.
func (d decider) usage(pools []settings.Pool) []api.PoolUse {
	_, remembered := d.hintSets()
	layers := []layer{
		{&d.held.subnets, api.MarkGiven},
		{d.obstructed(), api.MarkRouted},
		{d.forbidden(nil), api.MarkExcluded},
		{remembered, api.MarkRemembered},
	}
	var uses []api.PoolUse
	for _, p := range pools {
		use := api.PoolUse{Pool: p, Blocks: pow2(p.Size - p.Base.Bits()), Map: drawMap(p, layers)}
		var filled ranges.Set
		before := new(big.Int)
		for i, count := range []**big.Int{&use.Given, &use.Routed, &use.Excluded, &use.Remembered} {
			for r := range layers[i].set.Within(p.Base) {
				for _, part := range r.Prefixes() {
					filled.Add(ranges.Widen(part, p.Size))
				}
			}
			sofar := countBlocks(&filled, p)
			*count, before = new(big.Int).Sub(sofar, before), sofar
		}
		use.Free = new(big.Int).Sub(use.Blocks, before)
		uses = append(uses, use)
	}
	return uses
}

type layer struct {
	set  *ranges.Set
	mark byte
}

func pow2(n int) *big.Int {
	return new(big.Int).Lsh(big.NewInt(1), uint(n))
}

// countBlocks counts the blocks of p in a set of whole blocks.
func countBlocks(set *ranges.Set, p settings.Pool) *big.Int {
	count := new(big.Int)
	for r := range set.Within(p.Base) {
		for _, part := range r.Prefixes() {
			count.Add(count, pow2(p.Size-part.Bits()))
		}
	}
	return count
}

func drawMap(p settings.Pool, layers []layer) string {
	var marks []byte
	bits := min(p.Size, p.Base.Bits()+6)
	for at := p.Base.Addr(); p.Base.Contains(at); {
		cell, mark := netip.PrefixFrom(at, bits), byte(api.MarkFree)
		if i := slices.IndexFunc(layers, func(l layer) bool { return l.set.Overlaps(cell) }); i >= 0 {
			mark = layers[i].mark
		}
		marks, at = append(marks, mark), netipx.PrefixLastIP(cell).Next()
	}
	return string(marks)
}
