package cidr

import (
	"flag"
	"net/netip"
	"slices"
	"testing"

	"go4.org/netipx"
	"pgregory.net/rapid"
)

// The model is the last 256 addresses of IPv4, where ranges end without a
// successor, and next to IPv6, which sorts after it.
func TestAgainstAnArray(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	addr := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{255, 255, 255, byte(i)}) }
	all, v6 := netip.PrefixFrom(addr(0), 24), netip.MustParsePrefix("::/120")
	rapid.Check(t, func(t *rapid.T) {
		set, model := SetOf(v6), make([]bool, 256)
		for range rapid.IntRange(1, 60).Draw(t, "steps") {
			bits := rapid.IntRange(24, 32).Draw(t, "bits")
			size := 1 << (32 - bits)
			from := rapid.IntRange(0, 255).Draw(t, "at") / size * size
			p, part := netip.PrefixFrom(addr(from), bits), model[from:from+size]
			if set.Overlaps(p) != slices.Contains(part, true) || set.Covers(p) == slices.Contains(part, false) {
				t.Fatalf("wrong about %s in %v", p, set.rr)
			}

			var want netip.Prefix
			start := rapid.IntRange(0, 255).Draw(t, "start")
			for i := 256 - size; i >= start; i -= size {
				if !slices.Contains(model[i:i+size], true) {
					want = netip.PrefixFrom(addr(i), bits)
				}
			}
			if got, _ := FirstFree(netipx.IPRangeFrom(addr(start), addr(255)), bits, set); got != want {
				t.Fatalf("first free /%d from %d is %s, want %s", bits, start, got, want)
			}

			want = netip.Prefix{}
			for i := 0; i < 256; i += size {
				if !slices.Contains(model[i:i+size], true) {
					want = netip.PrefixFrom(addr(i), bits)
				}
			}
			if got, _ := LastFree(all, bits, set); got != want {
				t.Fatalf("last free /%d is %s, want %s", bits, got, want)
			}

			add := rapid.Bool().Draw(t, "add")
			if add {
				set.Add(p)
			} else {
				set.Remove(p)
			}
			var expected netipx.IPSetBuilder
			for i := range model {
				if model[i] = model[i] && !p.Contains(addr(i)) || add && p.Contains(addr(i)); model[i] {
					expected.Add(addr(i))
				}
			}
			if want, _ := expected.IPSet(); !slices.Equal(slices.Collect(set.Within(all)), want.Ranges()) || !set.Covers(v6) {
				t.Fatalf("the set is %v, want %v", set.rr, want.Ranges())
			}
		}
	})
}
