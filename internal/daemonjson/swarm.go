package daemonjson

import (
	"net/netip"
	"strconv"

	"safe-ipam/internal/api"
)

// SwarmFlags returns arguments for docker swarm init, and the verdict on their pool. That comes
// from where overlays do, and leaves safe-ipam room at both ends: for local networks, and for its own overlays.
func SwarmFlags(advisor api.Advisor) ([]string, api.Verdict, error) {
	var ends []netip.Prefix
	for _, overlay := range []bool{false, true} {
		verdict, err := advisor.Pick(api.PickRequest{Overlay: overlay})
		if err != nil || !verdict.Accepted {
			return nil, verdict, err
		}
		ends = append(ends, verdict.Subnet)
	}
	pool, verdict, err := choosePool(advisor, api.PickRequest{Avoid: ends, Overlay: true})
	return []string{"--default-addr-pool=" + pool.Base.String(), "--default-addr-pool-mask-length=" + strconv.Itoa(pool.Size)}, verdict, err
}
