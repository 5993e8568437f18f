package audit

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file audits the room in the pools of Docker's built-in driver.

const restartForPools = protectCommand + restartFlag

// auditRoom finds that the built-in driver has no block left, or only those of the last resort.
func (a *audit) auditRoom(steered, guarded bool) {
	if len(a.enginePools) == 0 || !a.networks.AreHere(a.snap.Links) {
		return
	}
	enforcing := a.settings.Mode != settings.Warn
	route, rejected := a.rejectingRoute()
	switch {
	case rejected && !a.engineFindsBlock():
		a.found(api.EnginePoolsExhausted, api.Warning,
			fmt.Sprintf("Docker rejects every subnet of its pools under %s, so no network can be made that has no subnet of its own", route), a.cureRejection(route))
	case !a.engineFindsBlock() || guarded && enforcing && a.room.Full:
		a.found(api.EnginePoolsExhausted, api.Warning,
			"Docker's own address pools have no block left, so no network can be made that has neither a subnet nor the IPAM driver safe-ipam", restartForPools)
	case (steered || guarded) && enforcing && a.room.LastResort != "":
		a.found(api.LastResortBlock, api.Warning,
			fmt.Sprintf("Docker's address pools have no clear block left, so new networks get their subnets in %s", a.room.LastResort), a.cureLastResort()...)
	}
}

// engineFindsBlock goes by what the built-in driver skips: other networks, the host's links, name servers and link-scope routes.
func (a *audit) engineFindsBlock() bool {
	taken := slices.Concat(a.networks.BuiltIn().Prefixes(), a.snap.Steering)
	for _, o := range slices.Concat(a.snap.Obstacles, a.snap.Waived) {
		if o.OnLink && !o.Prefix.Addr().IsUnspecified() || o.Kind == host.KindInterface || o.Kind == host.KindResolver {
			taken = append(taken, o.Prefix)
		}
	}
	return settings.FreeBlocks(a.enginePools, 1, ranges.Of(taken...)) > 0
}

// rejectingRoute returns a link-scope route that covers all the pools and is no obstacle, such as a VPN's 128.0.0.0/1. No choice of protect's heeds it.
func (a *audit) rejectingRoute() (host.Obstacle, bool) {
	for _, o := range a.snap.Waived {
		if o.OnLink && settings.FreeBlocks(a.enginePools, 1, ranges.Of(o.Prefix)) == 0 {
			return o, true
		}
	}
	return host.Obstacle{}, false
}

func (a *audit) cureRejection(route host.Obstacle) string {
	for _, pool := range settings.Bases(a.settings.Pools) {
		if pool.Addr().Is4() && !pool.Overlaps(route.Prefix) && !a.docker.CountsRoutesFromZero() {
			return fmt.Sprintf("%s --restart --pools %s", protectCommand, pool)
		}
	}
	return "safe-ipam pick  # pin what that prints, or disconnect the VPN while you make networks"
}

func (a *audit) cureLastResort() []string {
	if rule := a.room.HeldBy; rule != nil {
		return []string{fmt.Sprintf("sudo %s  # names %s; add its like for %s, and Docker can use that", rule.Command(), host.DockerRange(), host.ReserveRange())}
	}
	if a.protectCanGiveRoom() {
		return []string{restartForPools}
	}
	if open := a.room.OpenInPresumedLAN; len(open) > 0 && a.canSet() {
		return []string{fmt.Sprintf("sudo safe-ipam set POOLS+=%s  # if your site has no LAN there", a.widestPoolAround(open[0]))}
	}
	return []string{"# ask your network's administrators for a range that is unused, and give it as in 'A laptop with a VPN' in the recipes"}
}

// protectCanGiveRoom looks beyond Docker's pools, and so takes a snapshot of its own. If that fails, protect will say why.
func (a *audit) protectCanGiveRoom() bool {
	snap, err := routes.NewTracker().Snapshot(host.Query{Settings: a.settings, Areas: ipam.SpaceAreas(a.settings)})
	if err != nil {
		return true
	}
	site := pools.Site{Space: ipam.SpaceIn(snap, a.status.Hints), Avoid: a.SwarmPools}
	site.Networks = append(site.Networks, a.networks.Prefixes()...)
	return site.CanGiveRoom()
}

// widestPoolAround returns the part of Docker's pool around a block that lies in the upper half of the presumed LAN.
func (a *audit) widestPoolAround(block netip.Prefix) netip.Prefix {
	for _, pool := range a.enginePools {
		if pool.Base.Overlaps(block) && ranges.Covers(host.UpperLANRange(), pool.Base) {
			return pool.Base
		}
	}
	return host.UpperLANRange()
}

// auditBenchmarkRange finds a network that the firewall does not cover, because it is not in private space.
func (a *audit) auditBenchmarkRange(s networkSubnet) {
	if !host.BenchmarkRange().Overlaps(s.Subnet) || s.network.Internal || a.snap.Firewall.SinglesOut == "" || a.settings.NamesBenchmarkRange() {
		return
	}
	a.Findings = append(a.Findings, api.Finding{
		Code: api.SubnetPublic, Severity: api.Warning, Network: s.Network, Subnet: s.Subnet,
		Message: fmt.Sprintf("subnet %s is not private space, and %s, so its published ports may be open to outsiders", s.Subnet, a.snap.Firewall.SinglesOut),
		Fix:     a.cure(s, ipam.Conflict{}),
	})
}
