package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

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
func Judge(n Network, v View) []Conflict {
	j := &judgement{
		network:    n,
		view:       v,
		onLAN:      n.OnLAN() || n.joinsBridge(v),
		mayOverlap: n.mayOverlap(n.Subnet, v.Policy),
	}
	if j.onLAN { // A network on a LAN can hide nothing from the host.
		j.judgeGrants()
		j.judgeUnusable()
		return j.conflicts
	}

	j.network.Bridges = n.bridges(v)
	j.overlapping = host.Overlapping(v.Obstacles, n.Subnet)
	j.isSlice = slices.ContainsFunc(j.overlapping, func(o host.Obstacle) bool { return o.HasRoomFor(n.Subnet) })
	hidden := j.judgeGateways(slices.DeleteFunc(slices.Clone(j.overlapping), j.spares))
	j.judgeGrants()
	if o, excluded := v.Policy.Excluded.Find(n.Subnet); excluded {
		j.add(codes.ExcludeShadowed, o, LiftLAN)
	}
	j.judgeUnusable()
	j.judgeHidden(hidden)
	j.judgeCaptures()
	j.judgeHints()
	j.judgePublicSpace()
	return j.conflicts
}

// A judgement collects the conflicts of one network.
type judgement struct {
	network           Network
	view              View
	onLAN, mayOverlap bool

	// overlapping holds the obstacles that the subnet overlaps, the most telling first.
	overlapping []host.Obstacle
	// isSlice says that the subnet is cut from a sparse range, and so from the host's own space.
	isSlice   bool
	conflicts []Conflict
}

func (j *judgement) add(code codes.Code, with host.Obstacle, lift Lift) {
	isAllowed := j.mayOverlap || slices.Contains(j.network.Tolerated, with.Prefix)
	j.conflicts = append(j.conflicts, Conflict{
		Code:    code,
		Subnet:  j.network.Subnet,
		With:    with,
		Lift:    lift,
		Lifted:  lift == LiftUnneeded || lift == LiftOverlap && isAllowed,
		Overlay: j.network.IsOverlay(),
	})
}

// spares reports whether the subnet overlaps an obstacle without hiding it.
func (j *judgement) spares(o host.Obstacle) bool {
	isStoodFor := o.Kind == host.KindAddress && !j.isSlice // The address's subnet is an obstacle too.
	return j.network.owns(o, j.view) || o.Copy || o.HasRoomFor(j.network.Subnet) || isStoodFor
}

// judgeGateways takes the gateways, which come first, and returns the other obstacles.
func (j *judgement) judgeGateways(hidden []host.Obstacle) []host.Obstacle {
	lift := LiftLAN
	if j.network.IsOverlay() {
		lift = LiftOverlap
	}
	for len(hidden) > 0 && hidden[0].Kind == host.KindGateway {
		j.add(codes.GatewaySwallowed, hidden[0], lift)
		hidden = hidden[1:]
	}
	return hidden
}

func (j *judgement) judgeGrants() {
	n := j.network
	// A lost bridge network still shows as an interface. A lost LAN network does
	// not, and a new one on its subnet would give its addresses out again.
	if n.OnLAN() && j.view.GrantsLost {
		j.add(codes.StateLost, host.Obstacle{Prefix: n.Subnet}, LiftNone)
	}
	for _, g := range j.view.Grants {
		with := host.Obstacle{Prefix: g.ID.Subnet}
		switch {
		case !n.Subnet.Overlaps(with.Prefix) || slices.Contains(n.Current, with.Prefix):
		case !g.LAN && n.splits(g.ID):
		case !g.LAN:
			j.add(codes.SubnetTaken, with, LiftNone)
		case !j.onLAN:
			j.add(codes.SubnetTaken, with, LiftLAN)
		}
	}
}

func (j *judgement) judgeUnusable() {
	for _, o := range host.Overlapping(unusable(), j.network.Subnet) {
		j.add(codes.SubnetUnusable, o, LiftNone)
	}
}

func (j *judgement) judgeHidden(hidden []host.Obstacle) {
	for _, o := range hidden {
		switch o.Kind {
		case host.KindPromised:
			if !j.network.IsOverlay() {
				j.add(codes.SubnetTaken, o, LiftLAN)
			}
		case host.KindResolver:
			j.add(codes.ResolverShadowed, o, LiftOverlap)
		case host.KindPeer:
			j.add(codes.PeerShadowed, o, LiftOverlap)
		default:
			j.add(codes.RouteShadowed, o, LiftOverlap)
		}
	}
}

func (j *judgement) judgeCaptures() {
	n := j.network
	for _, c := range j.view.Captures {
		if c.Ranges.Overlaps(n.Subnet) && !n.owns(c.By, j.view) && !n.IsOverlay() {
			j.add(codes.PolicyCapture, c.By, LiftUnneeded)
		}
	}
}

func (j *judgement) judgeHints() {
	var remembered []state.Hint
	for _, h := range j.view.Hints {
		if !h.Prefix.Overlaps(j.network.Subnet) {
			continue
		}
		// An empty bridge with a name of its own looks like any interface, and so is remembered.
		isOwnBridge := h.Link != "" && slices.Contains(j.network.Bridges, h.Link)
		// What the host has now has been judged as it is.
		isPresent := slices.ContainsFunc(j.overlapping, func(o host.Obstacle) bool {
			return o.Prefix == h.Prefix && (!o.Container || o.Kind == host.KindResolver)
		})
		if !isOwnBridge && !isPresent {
			remembered = append(remembered, h)
		}
	}
	slices.SortFunc(remembered, lowestFirst)
	for _, h := range remembered {
		j.add(codes.HintShadowed, h.Obstacle(), LiftUnneeded)
	}
}

func (j *judgement) judgePublicSpace() {
	subnet := j.network.Subnet
	isLocal := cidr.SetOf(localSpace(j.view.Policy)...).Covers(subnet) || subnet.Addr().IsLinkLocalUnicast() || j.isSlice
	if !isLocal {
		j.add(codes.SubnetPublic, host.Obstacle{Prefix: subnet}, LiftUnneeded)
	} else if subnet.Overlaps(cloudMetadata()) {
		j.add(codes.SubnetPublic, host.Obstacle{Prefix: cloudMetadata()}, LiftUnneeded)
	}
}

// cloudMetadata returns the address at which the common clouds tell a machine its credentials.
func cloudMetadata() netip.Prefix {
	return netip.MustParsePrefix("169.254.169.254/32")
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
func localSpace(policy Policy) []netip.Prefix {
	return append(host.Private(), cidr.Bases(policy.Pools)...)
}

// isWithNetwork reports whether the conflict is with another of Docker's networks.
// To let such a conflict pass would give an address out twice.
func (c Conflict) isWithNetwork() bool {
	return c.Code == codes.SubnetTaken || c.Code == codes.StateLost || c.With.Container && c.With.Kind == host.KindInterface
}
