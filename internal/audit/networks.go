package audit

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/pools"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

func (a *audit) auditNetworks() {
	var audited, overlays []networkSubnet
	for _, n := range a.networks {
		a.Networks++
		a.auditAllocation(n)
		a.auditAddressUse(n)
		for _, s := range subnetsOf(n) {
			switch {
			case n.Global():
				overlays = append(overlays, s)
			case a.isIsolated(s):
				a.auditIsolation(s)
			case ipam.Network{Driver: n.Driver}.OnLAN() || a.isUnrouted(s):
				a.auditOverlaps(s, evidence{}) // The machines of the LAN are no hidden peers.
			default:
				audited = append(audited, s)
			}
		}
	}
	peers := a.shadowedPeers(audited, a.traffic)
	for i, s := range audited {
		a.auditOverlaps(s, peers[i])
		a.auditPolicy(s)
		a.auditPresumedLAN(s)
		a.auditBenchmarkRange(s)
	}
	for i, s := range overlays {
		a.auditOverlay(s, overlays[:i])
	}
}

// auditAddressUse finds a network that has hardly any address left to give, whichever IPAM driver it has.
func (a *audit) auditAddressUse(n docker.Network) {
	for _, s := range subnetsOf(n) {
		if !n.IsNearlyFull(s.NetworkSubnet) {
			continue
		}
		source := fmt.Sprint("subnet ", s.Subnet)
		if s.HasNarrowRange() {
			source = fmt.Sprintf("the range %s of %s", s.Range, source)
		}
		use := s.AddressUse()
		a.addAt(s, finding.NearlyFull.With(source, use.Used, use.Capacity), a.cureFullness(s)...)
	}
}

// auditPresumedLAN notes a block of Docker's default pools that lies there.
// It may have been pinned, and nothing proves a collision.
func (a *audit) auditPresumedLAN(s networkSubnet) {
	const dockersSize = 20
	if s.Subnet.Bits() == dockersSize && !s.network.Ours() && slices.ContainsFunc(a.snap.PresumedLAN(), s.Subnet.Overlaps) &&
		!slices.ContainsFunc(a.Findings, func(f api.Finding) bool { return f.Network == s.Network && f.Subnet == s.Subnet }) {
		a.addAt(s, finding.InPresumedLAN.With(s.Subnet, host.PresumedLANName), a.cure(s, ipam.Conflict{})...)
	}
}

// isUnrouted reports whether the network adds no route to the host, like one on a LAN: the host has no
// address on its bridge, or that bridge is its own way to a LAN, and has not been given the router's address.
func (a *audit) isUnrouted(s networkSubnet) bool {
	if routes.JoinsLAN(&a.snap.Snapshot, s.Bridge) {
		return !slices.ContainsFunc(a.snap.Obstacles, func(o host.Obstacle) bool {
			return o.Kind == host.KindGateway && o.Prefix.Addr() == s.Gateway
		})
	}
	return slices.ContainsFunc(a.snap.Links, func(l host.Link) bool { return l.Name == s.Bridge }) &&
		!slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && s.Subnet.Contains(own.Addr) })
}

// judge returns a subnet's conflicts. A single snapshot takes every connection into
// a network for a container's, so the only peer that counts is the given one.
func (a *audit) judge(s networkSubnet, peer evidence) []ipam.Conflict {

	n := ipam.Network{
		Subnet:  s.Subnet,
		Driver:  s.network.Driver,
		Options: s.network.PinOptions(),
		Current: []netip.Prefix{s.Subnet},
		Bridges: []string{s.Bridge},
	}

	if a.isUnrouted(s) {
		n.Driver = "macvlan"
	} else if routes.JoinsLAN(&a.snap.Snapshot, s.Bridge) {
		n.Bridges = []string{""} // Nothing on it is the network's own.
	}
	if a.docker != nil {
		n.Fixed = s.Addresses()
	}
	obstacles := slices.DeleteFunc(host.Overlapping(a.snap.Obstacles, s.Subnet),
		func(o host.Obstacle) bool { return o.Kind == host.KindPeer })
	if peer.addr.IsValid() {
		obstacles = append(obstacles, host.Obstacle{Prefix: cidr.Single(peer.addr), Kind: host.KindPeer})
	}
	return ipam.Judge(n, ipam.View{Policy: a.snap.Policy, Obstacles: obstacles, Addresses: a.snap.Addresses, Hints: a.status.Hints})
}

// auditOverlaps reports the gravest conflict of each code.
func (a *audit) auditOverlaps(s networkSubnet, peer evidence) {
	reported := map[codes.Code]bool{}
	for _, c := range a.judge(s, peer) {
		isGuess := c.Code == codes.HintShadowed || c.Code == codes.PeerShadowed && peer.weight == doubtful
		if reported[c.Code] || isGuess && len(reported) > 0 {
			continue
		}
		f, isOverlap := a.describeConflict(s, c, peer)
		if !isOverlap {
			continue
		}
		reported[c.Code] = true
		f.Unproven = c.Code == codes.PeerShadowed && peer.weight == attempted
		// A real network hardly repeats a subnet of the pools by chance, even where there is too little evidence of a copy.
		f.Futile = c.With.Kind == host.KindRoute && c.With.Prefix == c.Subnet && pools.MayHaveGiven(a.settings, c.Subnet)
		a.addAt(s, f.NoteIf(c.Lifted), a.cure(s, c)...) // An overlap that was asked for is reported, but is no failure.
	}
}

// describeConflict returns the finding for a conflict, unless another part of the audit sees to its code.
func (a *audit) describeConflict(s networkSubnet, c ipam.Conflict, peer evidence) (_ api.Finding, isOverlap bool) {
	victim := "this host and its containers"
	if s.Bridge == "" {
		victim = "its containers"
	}
	switch {
	case c.Code == codes.GatewaySwallowed:
		return a.judgeGateway(s, c.With), true
	case c.Code == codes.SubnetUnusable:
		return finding.Unusable.With(s.Subnet, c.With), true
	case c.Code == codes.ExcludeShadowed:
		return finding.Excluded.With(s.Subnet, c.With.Exclusion.Against(s.Subnet)), true
	case c.Code == codes.RouteShadowed && c.With.Prefix.Bits() < s.Subnet.Bits():
		return finding.InsideRoute.With(s.Subnet, c.With), true
	case c.Code == codes.RouteShadowed:
		return finding.OverlapsRoute.With(s.Subnet, c.With, victim), true
	case c.Code == codes.ResolverShadowed:
		return finding.HidesResolver.With(s.Subnet, c.With, victim), true
	case c.Code == codes.PeerShadowed && peer.weight == attempted:
		return finding.HidesCaller.With(s.Subnet, peer.addr), true
	case c.Code == codes.PeerShadowed && peer.weight == sure:
		return finding.HidesPeer.With(s.Subnet, peer.addr, peer.source), true
	case c.Code == codes.PeerShadowed:
		return finding.MayHidePeer.With(s.Subnet, peer.addr, peer.source), true
	case c.Code == codes.HintShadowed:
		return finding.OverlapsHint.With(s.Subnet, c.With), true
	}
	return api.Finding{}, false
}

// auditPolicy asks the kernel where the network's traffic goes. Rules, marks and
// throw routes are too many to reason about from outside.
func (a *audit) auditPolicy(s networkSubnet) {
	if len(a.snap.Detours)+len(a.snap.Captures) == 0 {
		return
	}
	if !slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && own.Subnet == s.Subnet }) {
		return
	}
	targets := slices.Clone(s.InUse[:min(len(s.InUse), 16)])
	if spare, ok := s.spare(); ok {
		targets = append(targets, spare)
	}
	for _, o := range slices.Concat(host.Overlapping(a.snap.Obstacles, s.Subnet), host.Overlapping(a.snap.Waived, s.Subnet)) {
		if o.Ahead != 0 && cidr.Covers(s.Subnet, o.Prefix) {
			targets = append(targets, netipx.PrefixLastIP(o.Prefix))
		}
	}
	for _, target := range targets {
		way, err := routes.Lookup(a.snap.Links, netip.Addr{}, target)
		if err != nil {
			a.Skipped = append(a.Skipped, err.Error())
			return
		}
		if rule, captured := a.detour(s, target, way); captured {
			a.addAt(s, a.describeCapture(s, rule, way), bypass(s, rule)...)
			return
		}
	}
}

func (a *audit) describeCapture(s networkSubnet, rule host.Obstacle, way routes.Way) api.Finding {
	takesTraffic := func(o host.Obstacle) bool { return o.Ahead != 0 && o.Table == way.Table && o.Prefix.Overlaps(s.Subnet) }
	switch {
	case rule.Copy:
		return finding.CapturedByCopy.With(rule)
	case slices.ContainsFunc(a.snap.Obstacles, takesTraffic):
		return finding.CapturedByOverlap.With(rule.Ahead, describe(way))
	}
	return finding.Captured.With(rule.Ahead, describe(way))
}

func bypass(s networkSubnet, detour host.Obstacle) (fix []string) {
	for _, command := range detour.Bypass(s.Subnet) {
		fix = append(fix, "sudo "+command)
	}
	return fix
}

// detour returns the rule or the copy that took a packet for target the wrong way.
func (a *audit) detour(s networkSubnet, target netip.Addr, way routes.Way) (host.Obstacle, bool) {
	for _, c := range a.snap.Captures {
		if c.By.Copy && c.By.Link == way.Link && c.Ranges.Contains(target) {
			return c.By, true
		}
	}
	if way.Link == s.Bridge || way.Table == host.TableMain || way.Table == host.TableLocal {
		return host.Obstacle{}, false
	}
	for _, rule := range a.snap.Detours {
		// An inverted rule matches what its prefix does not, so only the family counts.
		if rule.Prefix.Addr().Is4() == target.Is4() && (rule.Table == way.Table || way.Link == "") {
			return rule, true
		}
	}
	return host.Obstacle{}, false
}

// describe says what becomes of a network's traffic.
func describe(way routes.Way) string {
	if way.Link == "" {
		return "drops its traffic"
	}
	return fmt.Sprintf("sends its traffic to %s by way of table %d", way.Link, way.Table)
}

// A networkSubnet is one subnet of one network.
type networkSubnet struct {
	network docker.Network
	ipam.NetworkSubnet
}

// wholeNetwork stands for a network in a finding that is about none of its subnets.
func wholeNetwork(name string) networkSubnet {
	return networkSubnet{NetworkSubnet: ipam.NetworkSubnet{Network: name}}
}

func subnetsOf(n docker.Network) []networkSubnet {
	var all []networkSubnet
	for _, s := range n.Subnets {
		if !s.Subnet.Addr().IsUnspecified() {
			all = append(all, networkSubnet{n, s})
		}
	}
	return all
}

// holds reports whether addr is the network's own: its gateway or a container.
func (s networkSubnet) holds(addr netip.Addr) bool {
	return addr == s.Gateway || slices.Contains(s.InUse, addr) || slices.Contains(s.Fixed, addr)
}

// spare returns the highest address of the subnet that nothing has or asks for.
// IPAM drivers give out the lowest first, so none is about to, either.
func (s networkSubnet) spare() (netip.Addr, bool) {
	for addr := netipx.PrefixLastIP(s.Subnet).Prev(); s.Subnet.Contains(addr.Prev()); addr = addr.Prev() {
		if !s.holds(addr) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// wasLikelyGiven reports whether addr is among the first of the network, as that
// of a container is which was disconnected with a connection still open.
func (s networkSubnet) wasLikelyGiven(addr netip.Addr) bool {
	const recentlyGone = 16
	at := cmp.Or(s.Range, s.Subnet).Masked().Addr()
	for range len(s.InUse) + recentlyGone {
		if at == addr {
			return true
		}
		at = at.Next()
	}
	return false
}
