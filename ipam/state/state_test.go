package state

import (
	"net/netip"
	"testing"

	"safe-ipam/internal/cidr"
)

// dockerd stores these ids, so their spelling can never change.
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

func TestPoolIDSpelling(t *testing.T) {
	for s, want := range map[string]Tag{"10.1.0.0/24": 0, "10.1.0.0/24#0000002a": 42, "fd00::/48,fd00::/64#ffffffff": 1<<32 - 1} {
		if id, err := ParsePoolID(s); err != nil || id.Tag != want {
			t.Errorf("%s: got %+v, %v", s, id, err)
		}
	}
	for _, tag := range []string{"#", "#2a", "#00000000", "#0000002A", "#10000002a", "#0000002a#"} {
		if id, err := ParsePoolID("10.1.0.0/24" + tag); err == nil {
			t.Errorf("%s gave %+v", tag, id)
		}
	}
}

func FuzzParsePoolID(f *testing.F) {
	for _, s := range []string{
		"10.1.0.0/24", "10.1.0.0/24,10.1.0.128/25", "fd00::/48,fd00::/64", "10.1.0.1/24", "invalid Prefix", "10.1.0.0/24,",
		"10.1.0.0/24#0000002a",
	} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		id, err := ParsePoolID(s)
		if err == nil && (id.String() != s || id.Subnet != id.Subnet.Masked() || !cidr.Covers(id.Subnet, id.Range)) {
			t.Fatalf("%q gave %+v", s, id)
		}
	})
}
