package state

import (
	"net/netip"
	"testing"

	"safe-ipam/internal/ranges"
)

// The engine stores these ids, so their spelling can never change.
func TestGrantIDSpelling(t *testing.T) {
	for _, c := range [][3]string{
		{"10.1.0.9/24", "", "10.1.0.0/24"},
		{"10.1.0.0/24", "10.1.0.0/16", "10.1.0.0/24"},
		{"10.1.0.0/24", "10.1.0.130/25", "10.1.0.0/24,10.1.0.128/25"},
		{"FD00:0::/48", "fd00::/64", "fd00::/48,fd00::/64"},
	} {
		within, _ := netip.ParsePrefix(c[1])
		if id, err := NewGrantID(netip.MustParsePrefix(c[0]), within); err != nil || id.String() != c[2] {
			t.Errorf("%v: got %s, %v", c, id, err)
		}
	}
}

func FuzzParseGrantID(f *testing.F) {
	for _, s := range []string{"10.1.0.0/24", "10.1.0.0/24,10.1.0.128/25", "fd00::/48,fd00::/64", "10.1.0.1/24", "invalid Prefix", "10.1.0.0/24,"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		id, err := ParseGrantID(s)
		if err == nil && (id.String() != s || id.Subnet != id.Subnet.Masked() || !ranges.Covers(id.Subnet, id.Range)) {
			t.Fatalf("%q gave %+v", s, id)
		}
	})
}
