// Package daemonjson configures dockerd's built-in IPAM driver, which serves
// docker0 and every network that names no other.
package daemonjson

import (
	"net/netip"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
)

// Config is the part of daemon.json that decides on subnets.
type Config struct {
	BIP   netip.Prefix    `json:"bip"`
	Pools []settings.Pool `json:"default-address-pools"`
}

// Flags returns the same as dockerd's arguments.
func (c Config) Flags() []string {
	flags := []string{"--bip=" + c.BIP.String()}
	for _, pool := range c.Pools {
		flags = append(flags, "--default-address-pool="+pool.String())
	}
	return flags
}

// Choose picks a /24 for docker0, and a pool of up to 256 more. The verdict is
// that on the pool, or a refusal.
func Choose(advisor api.Advisor) (Config, api.Verdict, error) {
	const block = 24
	bridge, err := advisor.Pick(api.PickRequest{Size: block})
	if err != nil || !bridge.Accepted {
		return Config{}, bridge, err
	}
	// A smaller pool beats one that is captured, or covers something remembered.
	var pool api.Verdict
	for size := 16; size <= block && flaws(pool) > 0; size++ {
		next, err := advisor.Pick(api.PickRequest{Size: size, Avoid: []netip.Prefix{bridge.Subnet}})
		if err != nil {
			return Config{}, next, err
		}
		if !pool.Accepted || flaws(next) < flaws(pool) {
			pool = next
		}
	}
	pool.Warnings = append(bridge.Warnings, pool.Warnings...)
	return Config{
		BIP:   netip.PrefixFrom(bridge.Subnet.Addr().Next(), block),
		Pools: []settings.Pool{{Base: pool.Subnet, Size: block}},
	}, pool, nil
}

// flaws ranks verdicts, with zero for the best.
func flaws(v api.Verdict) (rank int) {
	for _, flawed := range []bool{!v.Accepted, v.Captured, v.Hinted} {
		if rank *= 2; flawed {
			rank++
		}
	}
	return rank
}
