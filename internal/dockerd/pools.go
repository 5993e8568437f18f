package dockerd

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// StartPool returns an IPv6 pool that lets Docker before 24 start under any routes.
//
// With pools in its settings, that Docker removes docker0 at each start, and then looks through all its pools for a
// block under no link-scope route. If there is none it exits, though bip makes the block needless (moby/moby commit
// cc19eba579 ended that). A bare Docker keeps docker0, and so starts. No IPv4 route covers an IPv6 block.
func StartPool() cidr.Pool {
	return cidr.Pool{Base: netip.MustParsePrefix("fd5a:fe1b:a400::/56"), Size: 64}
}

// occupied returns a pin on which Docker's own networks are in nobody's way.
func (m *updater) occupied() ipam.Pin {
	pin := slices.Concat(m.Networks, docker.Bridges(m.Addresses)).Occupied()
	pin.Bridges = append(pin.Bridges, host.DefaultBridge)
	return pin
}

// flawOfPool says why a pool has to go, if it has to.
func (m *updater) flawOfPool(pool cidr.Pool) (string, error) {
	verdict, cause, err := m.judge(pool.Base, m.occupied())
	written := slices.Contains(m.Written, pool)
	// Such a route is a VPN's, more often than not. Steering closes the pool for as long as that lasts.
	onlyRouted := m.Steered && cidr.SetOf(m.site.Routed...).Overlaps(pool.Base) && !cidr.SetOf(m.site.Used...).Overlaps(pool.Base)
	switch {
	case err != nil:
		return "", err
	case written && m.Rechoose && !m.site.Allows(pool):
		return "POOLS has changed", nil
	case m.opensPorts(pool.Base):
		return m.site.Firewall.Objection(), nil
	case written && m.isUnaskedBenchmark(pool.Base):
		return host.BenchmarkRange().String() + " is not private space, and common firewall rules let outsiders through to it", nil
	case onlyRouted:
		return "", nil
	case !verdict.Accepted, verdict.Public, verdict.Captured && m.site.CanGiveRoom():
		return cause, nil
	case verdict.Presumed && host.LowerLANRange().Overlaps(pool.Base):
		return cause, nil
	}
	// Swarm gives out its pools from their start, and few Swarms get through the 4,096 overlays of a /12.
	for _, swarm := range m.SwarmPools {
		if netip.PrefixFrom(swarm.Addr(), max(swarm.Bits(), 12)).Overlaps(pool.Base) {
			return fmt.Sprintf("it overlaps %s, from which the Swarm's overlays get their subnets", swarm), nil
		}
	}
	return "", nil
}

// smallestShare is the shortest prefix of a network that is carried over to a new pool. A /16 holds 16 of them.
const smallestShare = 20

func (m *updater) updatePools(configured []cidr.Pool) error {
	site := m.site
	if docker0 := cmp.Or(m.Ranges.BIP, m.current); docker0.IsValid() && docker0.Bits() < 24 {
		site.Avoid = append(slices.Clip(site.Avoid), docker0.Masked())
	}
	var kept []cidr.Pool
	flaws := map[cidr.Pool]string{}
	for _, pool := range configured {
		flaw, err := m.flawOfPool(pool)
		switch {
		case err != nil:
			return err
		case flaw == "":
			kept = append(kept, pool)
			continue
		case !slices.Contains(m.Written, pool): // The administrator has chosen its range and its size.
			site.Stay = host.PrivateRangeOf(pool.Base)
			if pool.Size >= smallestShare {
				site.Size = pool.Size
			}
		}
		flaws[pool] = flaw
	}

	next := kept
	if !site.HasRoom(kept) || len(flaws) > 0 && cidr.CountBlocks(kept) < pools.Room {
		next = site.Fill(kept)
	}
	if len(next) == 0 {
		m.refuse()
		return nil
	}
	if len(m.Flags.Values(Pools)) > 0 {
		return flaggedPools(configured, next, flaws)
	}
	// Only pools that stand in for Docker's own must do all that Docker's own do.
	allOurs := len(without(kept, m.Written)) == 0
	if allOurs {
		next = site.WithReserve(next)
	}
	if !samePools(next, configured) {
		m.Ranges.Pools = next
		m.describePools(configured, flaws)
		m.checkUsable()
		if err := m.noteCaptures(without(next, configured)); err != nil {
			return err
		}
	}
	if allOurs && m.Host.Version.Before("24") && m.current.IsValid() && m.given(Bridge) == "" && !m.Edited.HasIPv6Pool() {
		m.Ranges.Pools = append(slices.Clip(next), StartPool())
		m.changed("the IPv6 pool %s is added, without which Docker %s would not start while a VPN's routes cover the others", StartPool().
			Base, m.Host.Version)
	}
	return nil
}

func samePools(a, b []cidr.Pool) bool {
	return len(a) == len(b) && len(without(a, b)) == 0
}

func without(all, some []cidr.Pool) []cidr.Pool {
	return slices.DeleteFunc(slices.Clone(all), func(p cidr.Pool) bool { return slices.Contains(some, p) })
}

// flaggedPools says what to change in pools that dockerd has as flags, if anything.
func flaggedPools(configured, next []cidr.Pool, flaws map[cidr.Pool]string) error {
	gone := without(configured, next)
	added := without(next, configured)
	switch {
	case len(gone) > 0 && len(added) > 0:
		return fmt.Errorf("%s; dockerd has its pools as flags and would not start with them in the file too, so make that flag --%s=%s",
			flaws[gone[0]], Pools.Flag(), added[0])
	case len(gone) > 0:
		return fmt.Errorf("%s; dockerd has its pools as flags, so remove the flag --%s=%s", flaws[gone[0]], Pools.Flag(), gone[0])
	case len(added) > 0:
		return fmt.Errorf("no block is clear in dockerd's pools, which it has as flags; add the flag --%s=%s", Pools.Flag(), added[0])
	}
	return nil
}

// describePools says what changes, and what that means for the workloads.
func (m *updater) describePools(configured []cidr.Pool, flaws map[cidr.Pool]string) {
	next := m.Ranges.Pools
	gone := without(configured, next)
	added := without(next, configured)
	m.describeGonePools(gone, flaws)
	main := slices.DeleteFunc(slices.Clone(added), pools.IsReserve)
	switch {
	case len(main) == 0:
	case len(configured) == 0:
		m.changed("%s becomes %s", Pools, text.List(cidr.Bases(main)))
	case len(gone) == 0:
		m.changed("there is more room in %s, because no block of the other pools is clear", text.List(cidr.Bases(main)))
	default:
		m.changed("new networks come from %s", text.List(cidr.Bases(main)))
	}
	for _, reserve := range without(added, main) {
		m.changed("%s is a reserve, for when a VPN routes the others", reserve.Base)
	}

	if len(configured) == 0 {
		const overhead = 3 // The first address, the gateway and the last.
		m.Effects = append(m.Effects,
			fmt.Sprintf("a new network is a /%d, which holds %d containers; one that needs more must pin its subnet",
				next[0].Size, 1<<(32-next[0].Size)-overhead))
	}
	isOutside := func(p cidr.Pool) bool { return !pools.IsReserve(p) && !host.DockerRange().Overlaps(p.Base) }
	if slices.ContainsFunc(added, isOutside) && !slices.ContainsFunc(configured, isOutside) {
		m.Effects = append(m.Effects, fmt.Sprintf(
			"Docker leaves %s, because %s; a firewall, allow list or proxy setting that names that range will not match its new networks",
			host.DockerRange(), m.reasonToLeave()))
	}
	if networks := cidr.CountBlocks(next); networks < pools.Room {
		m.Notes = append(m.Notes,
			fmt.Sprintf("there is room for only %s of Docker's; if you need more, run this again with a wider --pools",
				text.Count(networks, "network")))
	}
}

// describeGonePools names each cause once, however many pools it takes out.
func (m *updater) describeGonePools(gone []cidr.Pool, flaws map[cidr.Pool]string) {
	var causes []string
	bases := map[string][]netip.Prefix{}
	for _, pool := range gone {
		cause := strings.Replace(flaws[pool], "subnet "+pool.Base.Masked().String(), "each", 1)
		if bases[cause] == nil {
			causes = append(causes, cause)
		}
		bases[cause] = append(bases[cause], pool.Base)
	}
	for _, cause := range causes {
		if len(bases[cause]) > 1 {
			m.changed("the pools %s are taken out, because %s", text.List(bases[cause]), cause)
			continue
		}
		only := gone[slices.Index(cidr.Bases(gone), bases[cause][0])]
		m.changed("pool %s is taken out, because %s", only.Base, flaws[only])
	}
}

// noteCaptures gives the cure for each new pool whose traffic a VPN would take, as it would take the
// traffic of Docker's own.
func (m *updater) noteCaptures(added []cidr.Pool) error {
	for _, pool := range added {
		if pools.IsReserve(pool) || !cidr.SetOf(m.site.Captured...).Overlaps(pool.Base) {
			continue
		}
		verdict, _, err := m.judge(pool.Base, m.occupied())
		if err != nil {
			return err
		}
		m.Notes = append(m.Notes, verdict.Warnings...)
	}
	return nil
}

func (m *updater) reasonToLeave() string {
	switch {
	case !m.site.UsesOwnRanges():
		return "POOLS says so"
	case m.leaves:
		return "this host itself lives there"
	}
	return "too little of it is safe"
}

// checkUsable finds a route, such as a VPN's 128.0.0.0/1, under which dockerd rejects every new block.
func (m *updater) checkUsable() {
	routes := slices.Clone(m.site.OnLink)
	countsZero := m.Host.Version.Before("28")
	if !countsZero {
		routes = slices.DeleteFunc(routes, func(o host.Obstacle) bool { return o.Prefix.Addr().IsUnspecified() })
	}
	rejected := cidr.SetOf(slices.Concat(host.Prefixes(routes), m.site.Routed)...)
	i := slices.IndexFunc(routes, func(o host.Obstacle) bool {
		return slices.ContainsFunc(cidr.Bases(m.Ranges.Pools), o.Prefix.Overlaps)
	})
	if i < 0 || cidr.FreeBlocks(m.Ranges.Pools, 1, rejected) > 0 {
		return
	}
	m.Unusable = fmt.Sprintf(
		"Docker rejects every subnet under %s, and so could make no network from the new pools; disconnect that VPN and run this again",
		routes[i])
	if first := m.site.Pools[0].Base; !rejected.Overlaps(first) {
		m.Unusable += fmt.Sprintf(", or add --pools %s", first)
	}
}
