package agent

import (
	"net/netip"
	"testing"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
)

func TestWhichFailedStartsAreCured(t *testing.T) {
	const driver = "IpamDriver.RequestAddress: "
	now, pulse := time.Now(), api.Pulse{Freed: []netip.Addr{netip.MustParseAddr("10.9.0.5"), netip.MustParseAddr("fd09::5")}}
	for message, want := range map[string]bool{
		driver + "address 10.9.0.5 is already in use in 10.9.0.0/24; choose another":  true,
		driver + "address fd09::5 is already in use in fd09::/64; choose another":     true,
		driver + "address 10.9.0.50 is already in use in 10.9.0.0/24; choose another": false,
		driver + "no address is free in 10.9.0.0/29; stop some containers":            true,
		driver + "no address is free in 10.8.0.0/29; stop some containers":            false,
		driver + "address fd08::5 is outside subnet fd09::/64; choose one inside it":  false,
		driver + "safe-ipam has no record of subnet 10.9.0.0/24":                      true,
		`Post "http://plugin/IpamDriver.RequestAddress": dial unix: no such file`:     true,
		`legacy plugin: plugin "safe-ipam" not found`:                                 true,
		`plugin safe-ipam:v1 found but disabled`:                                      true,
		`plugin "rclone" not found`:                                                   false,
		`bind source path does not exist: /srv/safe-ipam`:                             false,
		`Bind for 0.0.0.0:80 failed: port is already allocated`:                       false,
	} {
		for _, c := range []engine.Stranded{{HasRun: true}, {Created: now.Add(-time.Minute)}, {Created: now.Add(-2 * time.Hour)}} {
			c.Error = message
			forgotten := !c.HasRun && now.Sub(c.Created) > time.Hour
			if got := cured(c, pulse, now); got != (want && !forgotten) {
				t.Errorf("%+v: got %v", c, got)
			}
		}
	}
}
