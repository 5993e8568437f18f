package settings

import (
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestExclusionsAgainstEachAddress(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	prefix := rapid.Custom(func(t *rapid.T) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, rapid.Byte().Draw(t, "byte")}), rapid.IntRange(24, 32).Draw(t, "bits")).Masked()
	})
	rapid.Check(t, func(t *rapid.T) {
		listed, filed, holes := rapid.SliceOfN(prefix, 0, 3).Draw(t, "listed"), rapid.SliceOfN(prefix, 0, 6).Draw(t, "filed"), rapid.SliceOfN(prefix, 0, 2).Draw(t, "holes")
		file := RangeFile{Path: "list"}
		for _, p := range filed {
			file.Ranges = append(file.Ranges, Range{Prefix: p})
		}
		x, subnet, bits := newExclusions(listed, []RangeFile{file}, holes), prefix.Draw(t, "subnet"), rapid.IntRange(24, 32).Draw(t, "block")
		excluded := func(p netip.Prefix) bool {
			for addr := p.Addr(); p.Contains(addr); addr = addr.Next() {
				has := func(p netip.Prefix) bool { return p.Contains(addr) }
				if slices.ContainsFunc(slices.Concat(listed, filed), has) && !slices.ContainsFunc(holes, has) {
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
			if want := subnet.Contains(addr) && excluded(netip.PrefixFrom(addr, max(bits, subnet.Bits())).Masked()); blocks.Contains(addr) != want {
				t.Fatalf("the blocks are %v", blocks.Prefixes())
			}
		}
	})
}

func TestTheSettingsFileAmongTheOtherSources(t *testing.T) {
	s := Stored{}.StartedWith(Raw{Mode: "warn", Exclude: "10.1.0.0/16"})
	expect := func(when, want string) {
		t.Helper()
		if got := fmt.Sprint(s.InForce()[Exclude], " ", s.InForce().Warns()); got != want {
			t.Errorf("%s: got %s, want %s", when, got, want)
		}
	}
	s = s.Filed(Raw{Mode: "warn", Exclude: "10.2.0.0/16"})
	expect("over the environment", "10.2.0.0/16 true")
	s, _ = s.Edited([]Edit{{Exclude, Assign, "10.1.0.0/16"}})
	expect("under a later set", "10.1.0.0/16 true")
	s = s.Filed(Raw{Exclude: "10.2.0.0/16"})
	expect("without a line that an install has copied", "10.1.0.0/16 false")
	s = s.Filed(Raw{Exclude: "10.3.0.0/16"})
	expect("over an earlier set", "10.3.0.0/16 false")
	s = s.Filed(nil)
	expect("without its line", "10.1.0.0/16 false")
}
