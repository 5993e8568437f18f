package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// A Pool is a range that is cut into blocks. Its JSON is that of an entry of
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

// defaultPools starts clear of the common clouds, clusters and VPNs. The others
// are left when a VPN routes all of 10/8, or all private space. The last is not private: see host.BenchmarkRange.
func defaultPools() []Pool {
	return []Pool{
		NewPool(netip.MustParsePrefix("10.72.0.0/13")),
		NewPool(netip.MustParsePrefix("172.22.0.0/15")),
		benchmarkPool(),
	}
}

func benchmarkPool() Pool {
	return NewPool(netip.MustParsePrefix("198.18.0.0/15"))
}

// HasDefaultPools reports whether the IPv4 pools are the default ones.
func (s Settings) HasDefaultPools() bool {
	return slices.Equal(slices.DeleteFunc(slices.Clone(s.Pools), func(p Pool) bool { return p.Base.Addr().Is6() }), defaultPools())
}

// SplitPools returns the IPv4 pools that the administrator has named, and those that are there by default. The second
// list is empty unless all the defaults are there. A command's pools come before the defaults, and 'set POOLS+=' adds after them.
func (s Settings) SplitPools() (named, defaults []Pool) {
	named = slices.DeleteFunc(slices.Clone(s.Pools), func(p Pool) bool { return p.Base.Addr().Is6() })
	defaults = defaultPools()
	if slices.ContainsFunc(defaults, func(p Pool) bool { return !slices.Contains(named, p) }) {
		return named, nil
	}
	if named[0] != defaults[0] {
		defaults = slices.DeleteFunc(defaults, func(p Pool) bool { return p == named[0] })
	}
	return slices.DeleteFunc(named, func(p Pool) bool { return slices.Contains(defaults, p) }), defaults
}

// NamesBenchmarkRange reports whether the administrator has put any of 198.18.0.0/15 in POOLS.
func (s Settings) NamesBenchmarkRange() bool {
	named, _ := s.SplitPools()
	return slices.ContainsFunc(Bases(named), benchmarkPool().Base.Overlaps)
}

// IsBlock reports whether p is one of the blocks that a pool is cut into.
func (s Settings) IsBlock(p netip.Prefix) bool {
	return slices.ContainsFunc(s.Pools, func(pool Pool) bool { return p.Bits() == pool.Size && pool.Base.Contains(p.Addr()) })
}

// Neighbourhoods returns the space in which an obstacle bears on the choice of a block.
func (s Settings) Neighbourhoods() *cidr.Set {
	around := Bases(s.Pools)
	for i, base := range around {
		around[i] = cidr.Neighbourhood(base)
	}
	return cidr.SetOf(around...)
}

// A poolEntry is a pool as it was typed.
type poolEntry struct {
	Base string      `json:"base"`
	Size json.Number `json:"size"`
}

func parsePools(value string) ([]Pool, error) {
	split := splitPools
	if strings.Contains(value, "{") {
		split = decodePools
	}
	entries, err := split(value)
	if err != nil {
		return nil, err
	}
	var pools []Pool
	for _, entry := range entries {
		pool, err := entry.parse()
		if err != nil {
			return nil, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func (e poolEntry) parse() (Pool, error) {
	if e.Base == "" {
		return Pool{}, errors.New("an entry has no base: write base=10.20.0.0/16,size=24")
	}
	base, err := ParseRange(e.Base)
	if err != nil {
		return Pool{}, err
	}
	if e.Size == "" {
		return NewPool(base), nil
	}
	size, err := strconv.Atoi(strings.TrimPrefix(string(e.Size), "/"))
	if err != nil || size < base.Bits() || size > base.Addr().BitLen() {
		return Pool{}, fmt.Errorf("size %s does not fit %s: use a prefix length from %d to %d",
			text.Quote(string(e.Size)), base, base.Bits(), base.Addr().BitLen())
	}
	return Pool{base, size}, nil
}

// splitPools reads the list form. Commas part both entries and their halves, so
// a size belongs to the base before it, unless that has one already.
func splitPools(value string) ([]poolEntry, error) {
	var entries []poolEntry
	for _, field := range fields(value) {
		key, val, keyed := strings.Cut(field, "=")
		if !keyed {
			key, val = "base", field
		}
		last := len(entries) - 1
		switch key = strings.ToLower(key); {
		case key != "base" && key != "size" || val == "":
			return nil, fmt.Errorf("%s is not understood: write CIDR, or base=CIDR,size=N", text.Quote(field))
		case key == "base" && last >= 0 && entries[last].Base == "":
			entries[last].Base = val
		case key == "base":
			entries = append(entries, poolEntry{Base: val})
		case last >= 0 && entries[last].Size == "":
			entries[last].Size = json.Number(val)
		default:
			entries = append(entries, poolEntry{Size: json.Number(val)})
		}
	}
	return entries, nil
}

// decodePools reads a default-address-pools array, with or without its key.
func decodePools(value string) ([]poolEntry, error) {
	array := strings.TrimFunc(value, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(quotes, r) })
	keyed := regexp.MustCompile(`(?s)^\{?\s*"?default-address-pools"\s*:\s*(\[.*\])\s*,?\s*\}?$`)
	if array = keyed.ReplaceAllString(array, "$1"); !strings.HasPrefix(array, "[") {
		array = "[" + array + "]"
	}
	var entries []poolEntry
	decoder := json.NewDecoder(strings.NewReader(array))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&entries)
	if err == nil && decoder.InputOffset() != int64(len(array)) {
		err = errors.New("text after the array")
	}
	if err != nil {
		return nil, fmt.Errorf(`%s is not a JSON array of pools (%s): write [{"base":"10.20.0.0/16","size":24}], in single quotes in a shell`,
			text.Quote(value), text.Plain(err.Error()))
	}
	return entries, nil
}

// FreeBlocks counts the pools' blocks that overlap none of the sets, up to enough.
func FreeBlocks(pools []Pool, enough int, avoid ...*cidr.Set) (n int) {
	counted := &cidr.Set{}
	avoid = append(slices.Clip(avoid), counted)
	for _, pool := range pools {
		for ; n < enough; n++ {
			block, ok := cidr.FirstFree(netipx.RangeOfPrefix(pool.Base.Masked()), max(pool.Size, pool.Base.Bits()), avoid...)
			if !ok {
				break
			}
			counted.Add(block)
		}
	}
	return n
}

// Blocks counts those of IPv4 pools.
func Blocks(pools []Pool) (n int) {
	for _, p := range pools {
		n += 1 << min(max(p.Size-p.Base.Bits(), 0), 24)
	}
	return n
}
