package audit

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file audits the room in the pools of Docker's built-in driver.

// DockerPools describes the built-in driver's.
type DockerPools struct {
	Pools []cidr.Pool `json:"pools"`
	// Room is for how many more networks Docker has a block, counted up to AmpleRoom.
	Room int `json:"room"`
}

// AmpleRoom is more networks than a host has.
const AmpleRoom = 1000

// auditRoom finds that the built-in driver has no block left, or only the blocks of the last resort.
func (a *audit) auditRoom(steered, guarded bool) {
	if len(a.builtInPools) == 0 || !a.networks.AreHere(a.snap.Links) {
		return
	}
	enforcing := a.settings.Mode != settings.Warn
	a.DockerPools = DockerPools{a.builtInPools, a.builtInBlocks(AmpleRoom)}
	isExhausted := a.DockerPools.Room == 0
	if (steered || guarded) && enforcing && !isExhausted {
		a.DockerPools.Room = a.room.Blocks(AmpleRoom)
	}
	route, rejected := a.rejectingRoute()
	switch {
	case rejected && isExhausted:
		a.add(finding.PoolsRejected.With(route), a.cureRejection(route))
	case isExhausted || guarded && enforcing && a.room.Full:
		a.add(finding.PoolsExhausted.With(), a.protectCommand(WithRestart))
	case (steered || guarded) && enforcing && a.room.LastResort != "":
		a.auditLastResort()
	}
}

// auditIPv6Pools finds each pool from which the built-in driver cuts a single subnet.
// Docker before 27 computes a subnet's offset in 64 bits, which overflows to zero for a /64 or wider.
func (a *audit) auditIPv6Pools() {
	version := dockerd.VersionIn(a.info.ServerVersion)
	if !version.Before("27") {
		return
	}
	taken := cidr.SetOf(a.networks.BuiltIn().Prefixes()...)
	for _, pool := range a.info.IPv6Pools() {
		if pool.Size > 64 || pool.Size <= pool.Base.Bits() || pool == dockerd.StartPool() {
			continue
		}
		only := netip.PrefixFrom(pool.Base.Addr(), pool.Size)
		f := finding.OneIPv6Subnet.With(version, only, pool.Base).NoteIf(!taken.Overlaps(only))
		a.add(f, "docker network create --ipv6 --ipam-driver safe-ipam NAME  # or ipam.driver in Compose")
	}
}

// builtInBlocks counts up to a limit. It goes by what the built-in driver skips: other networks, the host's links, name
// servers and link-scope routes.
func (a *audit) builtInBlocks(limit int) int {
	taken := slices.Concat(a.networks.BuiltIn().Prefixes(), a.snap.Steering)
	for _, o := range slices.Concat(a.snap.Obstacles, a.snap.Waived) {
		if o.OnLink && !o.Prefix.Addr().IsUnspecified() || o.Kind == host.KindInterface || o.Kind == host.KindResolver {
			taken = append(taken, o.Prefix)
		}
	}
	return cidr.FreeBlocks(a.builtInPools, limit, cidr.SetOf(taken...))
}

// rejectingRoute returns a link-scope route that covers all the pools and is no obstacle, such as a VPN's 128.0.0.0/1.
// No choice of protect's heeds it.
func (a *audit) rejectingRoute() (host.Obstacle, bool) {
	for _, o := range a.snap.Waived {
		if o.OnLink && cidr.FreeBlocks(a.builtInPools, 1, cidr.SetOf(o.Prefix)) == 0 {
			return o, true
		}
	}
	return host.Obstacle{}, false
}

func (a *audit) cureRejection(route host.Obstacle) string {
	for _, pool := range cidr.Bases(a.settings.Pools) {
		if pool.Addr().Is4() && !pool.Overlaps(route.Prefix) && !a.docker.CountsRoutesFromZero() {
			return a.protectCommand(WithRestart, "--pools", pool.String())
		}
	}
	return "safe-ipam pick  # pin what that prints, or disconnect the VPN while you make networks"
}

// auditLastResort makes a mere note where Docker can do no better, and only a guess speaks against its blocks.
// So it is for every laptop on a company's VPN.
func (a *audit) auditLastResort() {
	f := finding.LastResort.With(a.room.LastResort)
	switch rule, open := a.room.HeldBy, a.room.OpenInPresumedLAN; {
	case rule != nil:
		a.add(f, fmt.Sprintf("sudo %s  # names %s; add its like for %s, and Docker can use that", rule.Command(), host.DockerRange(),
			host.ReserveRange()))
	case a.protectCanGiveRoom():
		a.add(f, a.protectCommand(WithRestart))
	case len(open) > 0 && a.canSet():
		a.add(f.NoteIf(true), fmt.Sprintf("sudo safe-ipam set POOLS+=%s  # if your site has no LAN there", a.widestPoolAround(open[0])))
	default:
		a.add(f, "# ask your network's administrators for a range that is unused, and give it as in 'A laptop with a VPN' in the recipes")
	}
}

// protectCanGiveRoom looks beyond Docker's pools, and so takes a snapshot of its own. If that fails, protect will say why.
func (a *audit) protectCanGiveRoom() bool {
	query := a.settings.Policy().Query()
	query.Areas = ipam.SpaceAreas(query.Policy)
	snap, err := query.Take(routes.NewTracker().Snapshot)
	if err != nil {
		return true
	}
	site := pools.Site{Space: ipam.SpaceIn(snap, a.status.Hints), Avoid: a.SwarmPools}
	site.Networks = append(site.Networks, a.networks.Prefixes()...)
	return site.CanGiveRoom()
}

// widestPoolAround returns the part of Docker's pool around a block that lies in the upper half of the presumed LAN.
func (a *audit) widestPoolAround(block netip.Prefix) netip.Prefix {
	for _, pool := range a.builtInPools {
		if pool.Base.Overlaps(block) && cidr.Covers(host.UpperLANRange(), pool.Base) {
			return pool.Base
		}
	}
	return host.UpperLANRange()
}

// auditBenchmarkRange finds a network that the firewall does not cover, because it is not in private space.
func (a *audit) auditBenchmarkRange(s networkSubnet) {
	if !host.BenchmarkRange().Overlaps(s.Subnet) || s.network.Internal || a.snap.Firewall.SinglesOut == "" ||
		a.snap.Policy.NamesBenchmarkRange() {
		return
	}
	a.addAt(s, finding.Public.With(s.Subnet, a.snap.Firewall.SinglesOut), a.cure(s, ipam.Conflict{})...)
}
