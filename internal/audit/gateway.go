package audit

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/finding"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file says what a network that holds a gateway or the name servers really does to the host.

// readEgress reports whether the kernel has answered.
func (a *audit) readEgress() (_ host.Egress, known bool) {
	if a.egress == nil {
		egress, err := routes.ReadEgress(&a.snap.Snapshot, routes.NameServersInUse())
		if err != nil {
			a.Skipped = append(a.Skipped, fmt.Sprintf("which gateway this host uses: %v", err))
			return egress, false
		}
		a.egress = &egress
	}
	return *a.egress, true
}

// withheld returns the address that a rescue has taken off a subnet's bridge, if one has.
func (a *audit) withheld(s networkSubnet) netip.Prefix {
	for _, l := range a.snap.Links {
		if l.Name == s.Bridge && l.Withheld.Masked() == s.Subnet {
			return l.Withheld
		}
	}
	return netip.Prefix{}
}

func (a *audit) isIsolated(s networkSubnet) bool {
	return a.withheld(s).IsValid() && a.isUnrouted(s)
}

func (a *audit) auditIsolation(s networkSubnet) {
	egress, _ := a.readEgress()
	address := host.BridgeAddress{Bridge: s.Bridge, Address: a.withheld(s), Withheld: true}
	took := "cut this host off earlier"
	if gateway, cut := egress.CutGateway(address); cut {
		took = fmt.Sprintf("took this host's default gateway %s", gateway.Addr)
	} else if egress.HidesNameServers(address, nil) {
		took = fmt.Sprintf("hid every name server that this host has, such as %s", egress.NameServers[0].Addr)
	}
	isolated := finding.Isolated.With(s.Subnet, took)
	isolated.OffTheAir = true
	a.addAt(s, isolated, a.cure(s, ipam.Conflict{})...)
}

// judgeGateway judges a subnet that holds the gateway of some default route, by what happens to packets.
func (a *audit) judgeGateway(s networkSubnet, gateway host.Obstacle) api.Finding {
	if s.Bridge == "" {
		return finding.GatewayCutsContainers.With(s.Subnet, gateway)
	}
	egress, known := a.readEgress()
	own := netip.PrefixFrom(s.Gateway, s.Subnet.Bits())
	joinsLAN := routes.JoinsLAN(&a.snap.Snapshot, s.Bridge)
	cutGateway, cut := egress.CutGateway(host.BridgeAddress{Bridge: s.Bridge, Address: own})
	if cut {
		gateway = host.Obstacle{Prefix: cidr.Single(cutGateway.Addr), Kind: host.KindGateway, Link: cutGateway.Uplink}
	}
	overlapsLAN := slices.ContainsFunc(a.snap.Addresses, func(other host.Address) bool {
		return other.Link == gateway.Link && other.Subnet.Overlaps(s.Subnet)
	})
	switch {
	case cut || joinsLAN || !known || !own.IsValid():
		return finding.GatewayCutsHost.With(s.Subnet, gateway)
	case overlapsLAN && a.losesAllReplies(s):
		f := finding.GatewayTakesReplies.With(s.Subnet, gateway)
		f.OffTheAir = true
		return f
	case overlapsLAN:
		return finding.GatewaysLANOverlaps.With(s.Subnet, gateway)
	}
	return finding.GatewayUnused.With(s.Subnet, gateway)
}

// losesAllReplies reports whether a subnet has containers that need the host to reach the outside, and the host sends
// the packets for each elsewhere.
func (a *audit) losesAllReplies(s networkSubnet) bool {
	hasOnlyContainers := func(l host.Link) bool { return l.Name == s.Bridge && routes.ServesOnlyContainers(&a.snap.Snapshot, l) }
	if s.network.Internal || !slices.ContainsFunc(a.snap.Links, hasOnlyContainers) {
		return false
	}
	containers := slices.DeleteFunc(slices.Clone(s.InUse), func(addr netip.Addr) bool { return slices.Contains(s.Auxiliary, addr) })
	for _, addr := range containers {
		if way, err := routes.Lookup(a.snap.Links, netip.Addr{}, addr); err != nil || way.Link == s.Bridge {
			return false
		}
	}
	return len(containers) > 0
}
