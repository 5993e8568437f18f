package dockerd

import (
	"net/netip"
	"strconv"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
)

// SwarmFlags returns arguments for docker swarm init, and the verdict on their pool. That comes
// from where overlays do, and leaves safe-ipam room at both ends: for local networks, and for its own overlays.
func SwarmFlags(advisor api.Advisor) ([]string, ipam.Verdict, error) {
	const widest, block = 16, 24
	var ends []netip.Prefix
	for _, overlay := range []bool{false, true} {
		verdict, err := advisor.Pick(ipam.PickRequest{Overlay: overlay})
		if err != nil || !verdict.Accepted {
			return nil, verdict, err
		}
		ends = append(ends, verdict.Subnet)
	}
	// A narrower pool is better than one that is captured, or covers something remembered.
	var best ipam.Verdict
	for size := widest; size <= block && flaws(best) > 0; size++ {
		next, err := advisor.Pick(ipam.PickRequest{Size: size, Avoid: ends, Overlay: true})
		if err != nil {
			return nil, next, err
		}
		if !best.Accepted || flaws(next) < flaws(best) {
			best = next
		}
	}
	return []string{"--default-addr-pool=" + best.Subnet.String(), "--default-addr-pool-mask-length=" + strconv.Itoa(block)}, best, nil
}

// flaws ranks verdicts, with zero for the best.
func flaws(v ipam.Verdict) (rank int) {
	for _, flawed := range []bool{!v.Accepted, v.Captured, v.Public, v.Presumed, v.Hinted} {
		rank *= 2
		if flawed {
			rank++
		}
	}
	return rank
}
