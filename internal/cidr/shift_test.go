package cidr

import (
	"net/netip"
	"testing"
)

func TestShift(t *testing.T) {
	for _, c := range [][4]string{
		{"172.18.0.0/16", "10.72.4.0/22", "172.18.2.7", "10.72.6.7"},
		{"10.1.0.64/26", "10.2.0.128/26", "10.1.0.70", "10.2.0.134"},
		{"10.1.0.0/16", "10.2.255.0/24", "10.1.1.1", "10.3.0.1"}, // It does not fit, and lands outside.
		{"10.1.0.0/16", "10.2.0.0/16", "10.9.0.1", "10.9.0.1"},
		{"fd00:8::/64", "fd01:0:0:5::/64", "fd00:8::1:99", "fd01::5:0:0:1:99"},
	} {
		shift := Shift{netip.MustParsePrefix(c[0]), netip.MustParsePrefix(c[1])}
		if got := shift.Addr(netip.MustParseAddr(c[2])); got.String() != c[3] {
			t.Errorf("%v takes %s to %s, want %s", shift, c[2], got, c[3])
		}
	}
}
