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

// block is the size of docker0's subnet, and of each network's.
const block = 24

// Choose picks a /24 for docker0, and a pool of up to 256 more. The verdict is
// that on the pool, or a refusal.
func Choose(advisor api.Advisor) (Config, api.Verdict, error) {
	bip, bridge, err := ChooseBIP(advisor, nil)
	if err != nil || !bridge.Accepted {
		return Config{}, bridge, err
	}
	pool, verdict, err := ChoosePool(advisor, []netip.Prefix{bridge.Subnet})
	verdict.Warnings = append(bridge.Warnings, verdict.Warnings...)
	return Config{BIP: bip, Pools: []settings.Pool{pool}}, verdict, err
}

// ChooseBIP is the first half of Choose.
func ChooseBIP(advisor api.Advisor, avoid []netip.Prefix) (netip.Prefix, api.Verdict, error) {
	verdict, err := advisor.Pick(api.PickRequest{Size: block, Avoid: avoid})
	return netip.PrefixFrom(verdict.Subnet.Addr().Next(), block), verdict, err
}

// ChoosePool is the second.
func ChoosePool(advisor api.Advisor, avoid []netip.Prefix) (settings.Pool, api.Verdict, error) {
	return choosePool(advisor, api.PickRequest{Avoid: avoid})
}

// choosePool prefers a smaller pool to one that is captured, or covers something remembered.
func choosePool(advisor api.Advisor, req api.PickRequest) (_ settings.Pool, best api.Verdict, _ error) {
	for req.Size = 16; req.Size <= block && Flaws(best) > 0; req.Size++ {
		next, err := advisor.Pick(req)
		if err != nil {
			return settings.Pool{}, next, err
		}
		if !best.Accepted || Flaws(next) < Flaws(best) {
			best = next
		}
	}
	return settings.Pool{Base: best.Subnet, Size: block}, best, nil
}

// Flaws ranks verdicts, with zero for the best.
func Flaws(v api.Verdict) (rank int) {
	for _, flawed := range []bool{!v.Accepted, v.Captured, v.Hinted} {
		if rank *= 2; flawed {
			rank++
		}
	}
	return rank
}
