package reconcile

import (
	"net/netip"
	"testing"
	"time"

	"safe-ipam/internal/docker"
	"safe-ipam/ipam/codes"
)

func TestWhichFailedStartsAreCured(t *testing.T) {
	refusal := func(code codes.Code, wanted string) string {
		prefix, _ := netip.ParsePrefix(wanted)
		return "IpamDriver.RequestAddress: " + codes.Refusal{Code: code, Message: "any words", Wanted: prefix}.Tagged()
	}
	now, freed := time.Now(), []netip.Addr{netip.MustParseAddr("10.9.0.5"), netip.MustParseAddr("fd09::5")}
	for message, want := range map[string]bool{
		refusal(codes.AddressTaken, "10.9.0.5/32"):  true,
		refusal(codes.AddressTaken, "fd09::5/128"):  true,
		refusal(codes.AddressTaken, "10.9.0.50/32"): false,
		refusal(codes.NoAddress, "10.9.0.0/29"):     true,
		refusal(codes.NoAddress, "10.8.0.0/29"):     false,
		refusal(codes.BadRequest, "fd09::5/128"):    false,
		refusal(codes.StateLost, ""):                true,
		refusal(codes.BadState, ""):                 true,
		refusal(codes.Unavailable, ""):              true,

		`Post "http://plugin/IpamDriver.RequestAddress": dial unix: no such file`: true,
		`legacy plugin: plugin "safe-ipam" not found`:                             true,
		`plugin safe-ipam:v1 found but disabled`:                                  true,
		`plugin "rclone" not found`:                                               false,
		`bind source path does not exist: /srv/safe-ipam`:                         false,
		`Bind for 0.0.0.0:80 failed: port is already allocated`:                   false,
	} {
		for _, c := range []docker.FailedStart{{HasRun: true}, {Created: now.Add(-time.Minute)}, {Created: now.Add(-2 * time.Hour)}} {
			c.Error = message
			forgotten := !c.HasRun && now.Sub(c.Created) > time.Hour
			if got := cured(c, freed, now); got != (want && !forgotten) {
				t.Errorf("%+v: got %v", c, got)
			}
		}
	}
}
