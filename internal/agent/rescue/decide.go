package rescue

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/text"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Bridge is a container bridge, with the one of its addresses that is being judged.
type Bridge struct {
	host.Link
	Address netip.Prefix
	// Dockers says that the host alone shows it to be Docker's.
	Dockers bool
	// Harm says what the address takes from the host, for use inside a sentence.
	Harm string
	// HidesNameServers says that the harm is to the name servers, and not to a gateway.
	HidesNameServers bool

	// lacksAddress says that the address is off the bridge now. dockerd puts it back at each start, and leaves the mark.
	lacksAddress bool
}

// Suspects returns the bridges that are isolated, or whose subnets hold the gateway of any default route, or a name server.
// On most hosts there is none, and nothing more has to be read.
func Suspects(snap *host.Snapshot, nameServers []netip.Addr) (found []Bridge) {
	needed := slices.Clone(nameServers)
	for _, route := range snap.Defaults {
		needed = append(needed, route.Gateway)
	}
	for _, own := range snap.Addresses {
		if host.LinkLocal6(own.Addr) || !slices.ContainsFunc(needed, own.Subnet.Contains) {
			continue
		}
		i := slices.IndexFunc(snap.Links, func(l host.Link) bool { return l.Name == own.Link })
		if i < 0 || !routes.ServesOnlyContainers(snap, snap.Links[i]) {
			continue
		}
		link := snap.Links[i]
		address := netip.PrefixFrom(own.Addr, own.Subnet.Bits())
		if !link.Withheld.IsValid() { // The mark holds one address.
			found = append(found, Bridge{Link: link, Address: address, Dockers: own.Container})
		}
	}
	for _, link := range snap.Links {
		if link.Withheld.IsValid() {
			has := slices.ContainsFunc(snap.Addresses, func(own host.Address) bool {
				return own.Link == link.Name && own.Addr == link.Withheld.Addr()
			})
			found = append(found, Bridge{Link: link, Address: link.Withheld, Dockers: true, lacksAddress: !has})
		}
	}
	return found
}

// A Site is what the suspects are judged by.
type Site struct {
	host.Egress
	// Addresses are the host's.
	Addresses []host.Address
	// Servers holds the addresses that containers have or may have had. A name server among them is no machine outside.
	Servers []netip.Addr
	// ServersUnknown says that dockerd has not been asked yet.
	ServersUnknown bool
}

// Decide says which suspects are to lose their addresses, and which are to get them back.
// Both go by one judgement, so that no bridge is taken up and down in turn.
func (s Site) Decide(suspects []Bridge) (isolate, restore []Bridge) {
	for _, b := range suspects {
		b.Harm, b.HidesNameServers = s.harm(b)
		switch {
		case b.Harm != "" && !b.lacksAddress:
			if !slices.ContainsFunc(isolate, func(other Bridge) bool { return other.Name == b.Name }) {
				isolate = append(isolate, b)
			}
		case b.Harm == "" && b.Withheld.IsValid() && !s.awaitsGateway(b):
			restore = append(restore, b)
		}
	}
	return isolate, restore
}

func (s Site) harm(b Bridge) (_ string, nameServers bool) {
	address := host.BridgeAddress{Bridge: b.Name, Address: b.Address, Withheld: b.lacksAddress}
	if gateway, cut := s.CutGateway(address); cut {
		return fmt.Sprintf("this host's default gateway %s (%s)", gateway.Addr, text.Plain(gateway.Uplink)), false
	}
	// The host itself may serve names at the bridge's address.
	own := append(slices.Clone(s.Servers), b.Address.Addr())
	judgedBefore := b.Withheld.IsValid()
	if (judgedBefore || !s.ServersUnknown) && s.HidesNameServers(address, own) {
		return fmt.Sprintf("every name server that this host has, such as %s", s.NameServers[0].Addr), true
	}
	return "", false
}

// awaitsGateway reports whether the host is still on the LAN that has the bridge's address, and between two leases.
// A default route that was added by way of an address of the host's own would lead to the bridge.
func (s Site) awaitsGateway(b Bridge) bool {
	isLAN := func(own host.Address) bool { return own.Link != b.Name && own.Subnet.Contains(b.Address.Addr()) }
	return len(s.Gateways) == 0 && slices.ContainsFunc(s.Addresses, isLAN)
}
