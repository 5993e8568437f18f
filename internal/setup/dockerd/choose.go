package dockerd

import (
	"net/netip"
	"slices"
	"strconv"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// block is the size of docker0's subnet, and by default of each network's.
const block = 24

// A chooser cuts dockerd's ranges from POOLS.
type chooser struct {
	advisor api.Advisor
	size    int // of a network
	room    int // see Host.Room
	// taken is never chosen. Of shunned, the first list that leaves a good range is not either.
	taken   []netip.Prefix
	shunned [][]netip.Prefix
}

// newChooser returns one that can cut pools for many networks, if the host asks for that. Those are chosen once and for all.
// So with the default POOLS, of which the site may not know, they keep out of the private range that the site is seen to number from.
func newChooser(h Host) (chooser, error) {
	c := chooser{advisor: h.Advisor, size: block, room: h.Room}
	if h.Room == 0 {
		return c, nil
	}
	status, err := h.Advisor.Status()
	if i := slices.IndexFunc(status.Settings.Pools, func(p settings.Pool) bool { return p.Base.Addr().Is4() }); i >= 0 {
		c.size = status.Settings.Pools[i].Size
	}
	if c.taken = h.Networks.Prefixes(); err != nil || !status.Settings.HasDefaultPools() {
		return c, err
	}
	site := slices.DeleteFunc(host.Summaries(), func(private netip.Prefix) bool { return !slices.ContainsFunc(h.Uplinks, private.Overlaps) })
	// Some programs take 198.18.0.0/15 for public space.
	c.shunned = [][]netip.Prefix{append(slices.Clip(site), netip.MustParsePrefix("198.18.0.0/15")), site}
	first, err := h.Advisor.Pick(api.PickRequest{}) // The driver's own networks start there.
	c.taken = append(c.taken, first.Subnet)
	return c, err
}

// Choose picks a /24 for docker0, and a pool of up to 256 more. The verdict is
// that on the pool, or a refusal.
func Choose(advisor api.Advisor) (Ranges, api.Verdict, error) {
	c := chooser{advisor: advisor, size: block}
	bip, bridge, err := c.chooseBIP(nil)
	if err != nil || !bridge.Accepted {
		return Ranges{}, bridge, err
	}
	pool, verdict, err := c.choosePool(api.PickRequest{Avoid: []netip.Prefix{bridge.Subnet}})
	verdict.Warnings = append(bridge.Warnings, verdict.Warnings...)
	return Ranges{BIP: bip, Pools: []settings.Pool{pool}}, verdict, err
}

func (c chooser) chooseBIP(avoid []netip.Prefix) (netip.Prefix, api.Verdict, error) {
	verdict, err := c.pick(api.PickRequest{Avoid: avoid}, block, block)
	return netip.PrefixFrom(verdict.Subnet.Addr().Next(), block), verdict, err
}

func (c chooser) choosePool(req api.PickRequest) (settings.Pool, api.Verdict, error) {
	verdict, err := c.pick(req, max(c.size-8, 1), c.size)
	return settings.Pool{Base: verdict.Subnet, Size: c.size}, verdict, err
}

// pick prefers a narrower range to one that is captured, or covers something remembered.
func (c chooser) pick(req api.PickRequest, widest, narrowest int) (best api.Verdict, _ error) {
	const worthwhile = 4 // bits by which a range may be narrower, to keep out of what is shunned
	avoid := slices.Concat(req.Avoid, c.taken)
	for i, shunned := range append(slices.Clip(c.shunned), nil) {
		last := narrowest
		if req.Avoid = slices.Concat(avoid, shunned); i < len(c.shunned) {
			last = min(last, widest+worthwhile)
		}
		for req.Size = widest; req.Size <= last && flaws(best) > 0; req.Size++ {
			next, err := c.advisor.Pick(req)
			if err != nil {
				return next, err
			}
			if !best.Accepted || flaws(next) < flaws(best) {
				best = next
			}
		}
	}
	return best, nil
}

// fill adds pools that are no worse than the first, until they hold enough networks. If all then lie in one
// private range, it adds one from elsewhere, since a VPN that routes that whole range would leave Docker no block.
func (c chooser) fill(pools []settings.Pool, avoid []netip.Prefix, first api.Verdict) ([]settings.Pool, error) {
	const most = 16
	for c.room > 0 && len(pools) < most {
		bases := settings.Bases(pools)
		req := api.PickRequest{Avoid: slices.Concat(avoid, bases)}
		if settings.Blocks(pools) >= c.room {
			i := slices.IndexFunc(host.Summaries(), func(private netip.Prefix) bool {
				return !slices.ContainsFunc(bases, func(base netip.Prefix) bool { return !ranges.Covers(private, base) })
			})
			if i < 0 {
				break
			}
			req.Avoid = append(req.Avoid, host.Summaries()[i])
		}
		pool, verdict, err := c.choosePool(req)
		if err != nil || flaws(verdict) > flaws(first) {
			return pools, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

// flaws ranks verdicts, with zero for the best.
func flaws(v api.Verdict) (rank int) {
	for _, flawed := range []bool{!v.Accepted, v.Captured, v.Public, v.Presumed, v.Hinted} {
		if rank *= 2; flawed {
			rank++
		}
	}
	return rank
}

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
	pool, verdict, err := chooser{advisor: advisor, size: block}.choosePool(api.PickRequest{Avoid: ends, Overlay: true})
	return []string{"--default-addr-pool=" + pool.Base.String(), "--default-addr-pool-mask-length=" + strconv.Itoa(pool.Size)}, verdict, err
}
