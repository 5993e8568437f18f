package host

import (
	"net/netip"
	"slices"
)

// A DefaultRoute is one next hop of a default route, or of one of the pieces into which a VPN cuts one.
type DefaultRoute struct {
	Dst netip.Prefix
	// Gateway is invalid if it has none.
	Gateway       netip.Addr
	Link          string
	Table, Metric uint32
}

// Egress is all that the host needs in order to reach the outside.
type Egress struct {
	// Gateways are the gateways that its traffic really goes by, and not the gateways of spare routes.
	Gateways    []Gateway
	NameServers []Destination
}

// A Destination is an address, with the route that takes the host's packets for it now.
type Destination struct {
	Addr netip.Addr
	// Link is empty if no route does.
	Link string
	// Bits is the length of that route's prefix.
	Bits  int
	Table uint32
}

// A Gateway is a router that default traffic is sent to.
type Gateway struct {
	Destination
	// Uplink is the interface on which it is.
	Uplink string
	// Strict says that the uplink answers ARP only for senders that the host routes to that interface: rp_filter
	// or arp_filter is 1.
	Strict bool
}

// A BridgeAddress is the host's address in a container network.
type BridgeAddress struct {
	Bridge  string
	Address netip.Prefix
	// Withheld says that a rescue has taken it off the bridge, so that no route shows what it would do.
	Withheld bool
}

// takes reports whether the address keeps the host's packets from a destination, or would.
func (b BridgeAddress) takes(d Destination) bool {
	switch {
	case !b.Address.Contains(d.Addr):
		return false
	case d.Addr == b.Address.Addr():
		return true
	case !b.Withheld:
		return d.Link == b.Bridge
	case d.Link == "" || d.Bits == 0:
		return true
	}
	// A route of another table is found first. Of two equal routes in main, the bridge's may be.
	return d.Table == TableMain && d.Bits <= b.Address.Bits()
}

// CutGateway returns a gateway that the address makes useless, if there is one.
//
// That the subnet holds a gateway is not enough. A default route names its interface, and so keeps working.
// What fails is the router's ARP request: the host ignores one from an address of its own, or from one that a strict
// uplink does not lead to.
func (e Egress) CutGateway(b BridgeAddress) (Gateway, bool) {
	for _, g := range e.Gateways {
		if g.Uplink != b.Bridge && (g.Addr == b.Address.Addr() || g.Strict && b.takes(g.Destination)) {
			return g, true
		}
	}
	return Gateway{}, false
}

// HidesNameServers reports whether the address keeps the host from every name server that it has, and could otherwise reach.
// Own holds the addresses that may be name servers inside the network.
func (e Egress) HidesNameServers(b BridgeAddress, own []netip.Addr) bool {
	works := func(d Destination) bool { return !b.takes(d) || slices.Contains(own, d.Addr) }
	return len(e.Gateways) > 0 && len(e.NameServers) > 0 && !slices.ContainsFunc(e.NameServers, works)
}
