package audit

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file says what a network that holds a gateway or the name servers really does to the host.

// readEgress reports whether the kernel has answered.
func (a *audit) readEgress() (_ host.Egress, known bool) {
	if a.egress == nil {
		egress, err := routes.ReadEgress(a.snap, routes.NameServersInUse())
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
	a.Findings = append(a.Findings, api.Finding{
		Code: api.NetworkIsolated, Severity: api.Error, Network: s.Network, Subnet: s.Subnet, OffTheAir: true, Fix: a.cure(s, ipam.Conflict{}),
		Message: fmt.Sprintf("subnet %s %s, so the agent has taken its address off %s; "+
			"its containers reach each other and nothing else, and their published ports do not work", s.Subnet, took, s.Bridge),
	})
}

// A gatewayVerdict is the part of a finding that depends on what happens to packets. Its message follows the subnet.
type gatewayVerdict struct {
	severity  api.Severity
	message   string
	offTheAir bool
}

// judgeGateway judges a subnet that holds the gateway of some default route.
func (a *audit) judgeGateway(s networkSubnet, gateway host.Obstacle) gatewayVerdict {
	if s.Bridge == "" {
		return gatewayVerdict{severity: api.Error, message: fmt.Sprintf("contains %s, which cuts its containers off from the network", gateway)}
	}
	egress, known := a.readEgress()
	own, joinsLAN := netip.PrefixFrom(s.Gateway, s.Subnet.Bits()), routes.JoinsLAN(a.snap, s.Bridge)
	cutGateway, cut := egress.CutGateway(host.BridgeAddress{Bridge: s.Bridge, Address: own})
	if cut {
		gateway = host.Obstacle{Prefix: ranges.Single(cutGateway.Addr), Kind: host.KindGateway, Link: cutGateway.Uplink}
	}
	overlapsLAN := slices.ContainsFunc(a.snap.Addresses, func(other host.Address) bool { return other.Link == gateway.Link && other.Subnet.Overlaps(s.Subnet) })
	switch {
	case cut || joinsLAN || !known || !own.IsValid():
		return gatewayVerdict{severity: api.Error, message: fmt.Sprintf("contains %s, which cuts this host and its containers off from the network", gateway)}
	case overlapsLAN && a.losesAllReplies(s):
		return gatewayVerdict{api.Error, fmt.Sprintf("contains %s, and replies to its containers go to that LAN, so they reach nothing outside", gateway), true}
	case overlapsLAN:
		return gatewayVerdict{severity: api.Warning,
			message: fmt.Sprintf("contains %s; traffic still gets out, but where the two subnets overlap this host reaches only one of them", gateway)}
	}
	return gatewayVerdict{severity: api.Note, message: fmt.Sprintf("contains %s; that takes nothing from this host's way out as it is now", gateway)}
}

// losesAllReplies reports whether a subnet has containers that need the host to reach the outside, and the host sends the packets for each elsewhere.
func (a *audit) losesAllReplies(s networkSubnet) bool {
	hasOnlyContainers := func(l host.Link) bool { return l.Name == s.Bridge && routes.ServesOnlyContainers(a.snap, l) }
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
