package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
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

// A View is all that a network is judged against.
type View struct {
	Policy    Policy
	Obstacles []host.Obstacle
	Addresses []host.Address
	Captures  []host.Capture
	Grants    []state.Grant
	Hints     []state.Hint
	// Servers are name servers that are known to be containers, running or not.
	Servers []netip.Addr
	// GrantsLost says that Grants may be incomplete.
	GrantsLost bool
}

// ViewOf returns what a snapshot gives of a view.
func ViewOf(snap *Snapshot) View {
	return View{Policy: snap.Policy, Obstacles: snap.Obstacles, Addresses: snap.Addresses, Captures: snap.Captures}
}

// A Lift is what makes a conflict acceptable.
type Lift int

// The lifts, from the hardest conflict to the mildest.
const (
	LiftNone     Lift = iota
	LiftLAN           // being a macvlan or ipvlan network
	LiftOverlap       // that, or allow-overlap, or ALLOW_OVERLAP
	LiftUnneeded      // it is only ever a warning
)

// A Conflict is an overlap between a network's subnet and something else.
type Conflict struct {
	Code   codes.Code
	Subnet netip.Prefix
	With   host.Obstacle
	Lift   Lift
	// Lifted says that the network has what Lift asks for.
	Lifted bool
	// Overlay says that the network is one. It hides things from its containers, and not from the host.
	Overlay bool
}

// Judge returns the conflicts of a network, the gravest first.
// It is the only judgement of overlap: the driver, check, doctor and the
// collision log differ in what they know and in their words, and in nothing else.
func Judge(n Network, v View) (conflicts []Conflict) {
	subnet := n.Subnet
	lan := n.OnLAN() || n.joinsBridge(v)
	allowed := n.mayOverlap(n.Subnet, v.Policy)
	found := func(code codes.Code, with host.Obstacle, lift Lift) {
		lifted := lift == LiftUnneeded || lift == LiftOverlap && (allowed || slices.Contains(n.Tolerated, with.Prefix))
		conflicts = append(conflicts, Conflict{Code: code, Subnet: subnet, With: with, Lift: lift, Lifted: lifted, Overlay: n.IsOverlay()})
	}

	// A network on a LAN can hide nothing from the host.
	var overlapping, inWay []host.Obstacle
	var slice bool // of a sparse range, and so of the host's own space
	if !lan {
		n.Bridges = n.bridges(v)
		overlapping = host.Overlapping(v.Obstacles, subnet)
		slice = slices.ContainsFunc(overlapping, func(o host.Obstacle) bool { return o.HasRoomFor(subnet) })
		inWay = slices.DeleteFunc(slices.Clone(overlapping), func(o host.Obstacle) bool {
			// Unless this is a slice, the subnet of an address stands for it.
			return n.owns(o, v) || o.Copy || o.HasRoomFor(subnet) || o.Kind == host.KindAddress && !slice
		})
	}
	gatewayLift := LiftLAN
	if n.IsOverlay() {
		gatewayLift = LiftOverlap
	}
	for ; len(inWay) > 0 && inWay[0].Kind == host.KindGateway; inWay = inWay[1:] {
		found(codes.GatewaySwallowed, inWay[0], gatewayLift)
	}
	// A lost bridge network still shows as an interface. A lost LAN network does
	// not, and a new one on its subnet would give its addresses out again.
	if n.OnLAN() && v.GrantsLost {
		found(codes.StateLost, host.Obstacle{Prefix: subnet}, LiftNone)
	}
	for _, g := range v.Grants {
		switch with := (host.Obstacle{Prefix: g.ID.Subnet}); {
		case !subnet.Overlaps(with.Prefix) || slices.Contains(n.Current, with.Prefix):
		case !g.LAN && n.splits(g.ID):
		case !g.LAN:
			found(codes.SubnetTaken, with, LiftNone)
		case !lan:
			found(codes.SubnetTaken, with, LiftLAN)
		}
	}
	if o, excluded := v.Policy.Excluded.Find(subnet); excluded && !lan {
		found(codes.ExcludeShadowed, o, LiftLAN)
	}
	for _, o := range host.Overlapping(unusable(), subnet) {
		found(codes.SubnetUnusable, o, LiftNone)
	}
	if lan {
		return conflicts
	}

	codeOf := map[host.Kind]codes.Code{host.KindResolver: codes.ResolverShadowed, host.KindPeer: codes.PeerShadowed}
	for _, o := range inWay {
		if o.Kind != host.KindPromised {
			found(cmp.Or(codeOf[o.Kind], codes.RouteShadowed), o, LiftOverlap)
		} else if !n.IsOverlay() {
			found(codes.SubnetTaken, o, LiftLAN)
		}
	}
	for _, c := range v.Captures {
		if c.Ranges.Overlaps(subnet) && !n.owns(c.By, v) && !n.IsOverlay() {
			found(codes.PolicyCapture, c.By, LiftUnneeded)
		}
	}
	// What the host has now has been judged as it is. An empty bridge with a name of its own
	// looks like any interface, and so is remembered.
	remembered := slices.DeleteFunc(slices.Clone(v.Hints), func(h state.Hint) bool {
		return !h.Prefix.Overlaps(subnet) || h.Link != "" && slices.Contains(n.Bridges, h.Link) ||
			slices.ContainsFunc(overlapping, func(o host.Obstacle) bool {
				return o.Prefix == h.Prefix && (!o.Container || o.Kind == host.KindResolver)
			})
	})
	for _, h := range slices.SortedFunc(slices.Values(remembered), lowestFirst) {
		found(codes.HintShadowed, h.Obstacle(), LiftUnneeded)
	}
	if !cidr.SetOf(localSpace(v.Policy)...).Covers(subnet) && !subnet.Addr().IsLinkLocalUnicast() && !slice {
		found(codes.SubnetPublic, host.Obstacle{Prefix: subnet}, LiftUnneeded)
	} else if subnet.Overlaps(cloudMetadata()) {
		found(codes.SubnetPublic, host.Obstacle{Prefix: cloudMetadata()}, LiftUnneeded)
	}
	return conflicts
}

// cloudMetadata returns the address at which the common clouds tell a machine its credentials.
func cloudMetadata() netip.Prefix {
	return netip.MustParsePrefix("169.254.169.254/32")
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
	return strings.HasPrefix(o.Link, "flannel") && (o.Prefix == cidr.Single(first) || o.Prefix.Bits() < n.Subnet.Bits()) &&
		slices.ContainsFunc(v.Addresses, func(own host.Address) bool { return own.Link == o.Link && own.Addr == first })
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

func (n Network) mayOverlap(subnet netip.Prefix, s Policy) bool {
	allowed, _ := strconv.ParseBool(strings.TrimSpace(n.Options[OverlapOption]))
	return allowed || cidr.SetOf(s.AllowOverlap...).Covers(subnet)
}

// unusable returns the space in which no network can work.
func unusable() []host.Obstacle {
	return []host.Obstacle{
		{Prefix: netip.MustParsePrefix("127.0.0.0/8"), Kind: host.KindLoopback},
		{Prefix: netip.MustParsePrefix("::1/128"), Kind: host.KindLoopback},
		{Prefix: netip.MustParsePrefix("224.0.0.0/4"), Kind: host.KindMulticast},
		{Prefix: netip.MustParsePrefix("ff00::/8"), Kind: host.KindMulticast},
	}
}

// localSpace returns private space and the pools. Nothing else is remembered.
func localSpace(s Policy) []netip.Prefix {
	return append(host.Private(), cidr.Bases(s.Pools)...)
}

// isWithNetwork reports whether the conflict is with another of Docker's networks.
// To let such a conflict pass would give an address out twice.
func (c Conflict) isWithNetwork() bool {
	return c.Code == codes.SubnetTaken || c.Code == codes.StateLost || c.With.Container && c.With.Kind == host.KindInterface
}
