package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A Network is what Judge needs to know of a network and one of its subnets, whether it
// exists or is only asked for.
type Network struct {
	Subnet netip.Prefix

	// Range is where its addresses come from, if it is known.
	Range netip.Prefix
	// Driver is the network driver. Where it is not known, the option
	// network-driver stands in for it.
	Driver string
	// Options are the IPAM options.
	Options map[string]string

	// Bridge is the interface that it asks for by name, and Gateway the address that it gives it.
	Bridge  string
	Gateway netip.Addr

	// The rest describes the network as it exists, or the one that it replaces.
	// Current holds its subnets, and Bridges its interfaces; without Bridges, they
	// are Docker's bridges on the current subnets.
	Current []netip.Prefix
	Bridges []string
	// Fixed holds the addresses of its containers. If it is nil they are not known,
	// and a name server inside Current is taken for one.
	Fixed []netip.Addr
	// Tolerated holds the obstacles that it was allowed to overlap when it was made.
	Tolerated []netip.Prefix
}

// joinsBridge reports whether the network takes a bridge of the host's own with the address that it has,
// and so adds no route.
func (n Network) joinsBridge(v View) bool {
	return n.Bridge != "" && slices.Contains(v.Addresses, host.Address{Addr: n.Gateway, Subnet: n.Subnet, Link: n.Bridge})
}

// isLeasedBy reports whether an obstacle is flannel's own mark of this node's subnet: it gives
// its interface the subnet's first address, and routes the whole cluster's range there.
func (n Network) isLeasedBy(o host.Obstacle, v View) bool {
	first := n.Subnet.Addr()
	isMark := o.Prefix == cidr.Single(first) || o.Prefix.Bits() < n.Subnet.Bits()
	hasFirst := func(own host.Address) bool { return own.Link == o.Link && own.Addr == first }
	return strings.HasPrefix(o.Link, "flannel") && isMark && slices.ContainsFunc(v.Addresses, hasFirst)
}

// splits reports whether the network has an address range of its own, with which the
// built-in driver lets it overlap another. No address is given twice, and dockerd
// itself keeps two bridges apart.
func (n Network) splits(granted state.GrantID) bool {
	return n.Range.IsValid() && n.Range != n.Subnet && granted != state.GrantID{Subnet: n.Subnet, Range: n.Range}
}

func (n Network) bridges(v View) []string {
	bridges := n.Bridges
	if len(bridges) == 0 && len(n.Current) > 0 && !n.IsOverlay() {
		for _, o := range v.Obstacles {
			if o.Container && slices.Contains(n.Current, o.Prefix) {
				bridges = append(bridges, o.Link)
			}
		}
	}
	return bridges
}

// owns reports whether an obstacle is one that the network cannot hide. Such obstacles include
// its own containers, even if the host uses one as its router or its name server.
func (n Network) owns(o host.Obstacle, v View) bool {
	switch {
	case host.LinkLocal6(o.Prefix.Addr()):
		return true // Every link has that space to itself.
	case o.Link != "":
		return slices.Contains(n.Bridges, o.Link) || n.isLeasedBy(o, v)
	case o.Kind != host.KindResolver, n.IsOverlay(): // The host cannot reach an overlay's containers.
		return false
	case slices.Contains(v.Servers, o.Prefix.Addr()):
		return true
	case n.Fixed == nil:
		return slices.ContainsFunc(n.Current, o.Prefix.Overlaps)
	}
	return slices.Contains(n.Fixed, o.Prefix.Addr())
}

// OnLAN reports whether the network joins an existing LAN, and so adds no route.
func (n Network) OnLAN() bool {
	driver := cmp.Or(n.Driver, strings.TrimSpace(n.Options[DriverOption]))
	return driver == "macvlan" || driver == "ipvlan"
}

// OverlayDriver stands for the network drivers whose subnets a Swarm's leader gives out.
const OverlayDriver = "overlay"

// IsOverlay reports whether the network is a Swarm's, and so puts no route on the host.
func (n Network) IsOverlay() bool {
	return n.Driver == OverlayDriver
}

func (n Network) mayOverlap(subnet netip.Prefix, policy Policy) bool {
	allowed, _ := strconv.ParseBool(strings.TrimSpace(n.Options[OverlapOption]))
	return allowed || cidr.SetOf(policy.AllowOverlap...).Covers(subnet)
}
