package ipam

import (
	"flag"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestExclusionsAgainstEachAddress(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	prefix := rapid.Custom(func(t *rapid.T) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, rapid.Byte().Draw(t, "byte")}), rapid.IntRange(24, 32).Draw(t, "bits")).
			Masked()
	})
	rapid.Check(t, func(t *rapid.T) {
		listed := rapid.SliceOfN(prefix, 0, 9).Draw(t, "listed")
		holes := rapid.SliceOfN(prefix, 0, 2).Draw(t, "holes")
		x, subnet, bits := exclusionsOf(listed, holes), prefix.Draw(t, "subnet"), rapid.IntRange(24, 32).Draw(t, "block")
		excluded := func(p netip.Prefix) bool {
			for addr := p.Addr(); p.Contains(addr); addr = addr.Next() {
				has := func(p netip.Prefix) bool { return p.Contains(addr) }
				if slices.ContainsFunc(listed, has) && !slices.ContainsFunc(holes, has) {
					return true
				}
			}
			return false
		}
		if e, found := x.Find(subnet); found != excluded(subnet) || found && (!e.Prefix.Overlaps(subnet) || !excluded(e.Prefix)) {
			t.Fatalf("found %v, %v", e, found)
		}
		blocks := x.Set().Blocks(subnet, bits)
		for addr := netip.MustParseAddr("10.0.0.0"); addr.As4()[2] == 0; addr = addr.Next() {
			if want := subnet.Contains(addr) &&
				excluded(netip.PrefixFrom(addr, max(bits, subnet.Bits())).Masked()); blocks.Contains(addr) != want {
				t.Fatalf("the blocks are %v", blocks.Prefixes())
			}
		}
	})
}
