package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

func (a *audit) auditNetworks() {
	var audited []site
	var overlays []engine.Network
	for _, n := range a.networks {
		if a.Networks++; n.Global {
			overlays = append(overlays, n)
			continue
		}
		for _, s := range sites(n) {
			if (ipam.Network{Driver: n.Driver}).OnLAN() || a.isUnrouted(s) {
				a.auditOverlaps(s, evidence{}) // The machines of the LAN are no hidden peers.
			} else {
				audited = append(audited, s)
			}
		}
	}
	peers := a.shadowedPeers(audited, traffic{routes.Sockets, routes.HalfOpen, routes.Flows, routes.Neighbours})
	for i, s := range audited {
		a.auditOverlaps(s, peers[i])
		a.auditPolicy(s)
	}
	a.auditOverlays(overlays)
}

// isUnrouted reports whether the host has the site's bridge, but no address on it. It then has
// no route to it either, as to a network on a LAN.
func (a *audit) isUnrouted(s site) bool {
	return slices.ContainsFunc(a.snap.Links, func(l host.Link) bool { return l.Name == s.Bridge }) &&
		!slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && s.Subnet.Contains(own.Addr) })
}

// judge returns a site's conflicts. A single reading takes every connection into
// a network for a container's, so the only peer that counts is the given one.
func (a *audit) judge(s site, peer evidence) []ipam.Conflict {
	subnets := []netip.Prefix{s.Subnet}
	n := ipam.Network{Subnets: subnets, Driver: s.network.Driver, Options: s.network.IPAMOptions, Current: subnets, Bridges: []string{s.Bridge}}
	if !engine.NamesPlugin(s.network.IPAMDriver) {
		n.Options = ipam.ForeignOptions(n.Options, s.network.Labels)
	}
	if a.isUnrouted(s) {
		n.Driver = "macvlan"
	}
	if a.docker != nil {
		n.Fixed = s.Addresses()
	}
	obstacles := slices.DeleteFunc(host.Overlapping(a.snap.Obstacles, s.Subnet), func(o host.Obstacle) bool { return o.Kind == host.KindPeer })
	if peer.addr.IsValid() {
		obstacles = append(obstacles, host.Obstacle{Prefix: ranges.Single(peer.addr), Kind: host.KindPeer})
	}
	return ipam.Judge(n, ipam.View{Settings: a.snap.Settings, Obstacles: obstacles, Hints: a.status.Hints})
}

// auditOverlaps words the gravest conflict of each code.
func (a *audit) auditOverlaps(s site, peer evidence) {
	victim := "this host and its containers"
	if s.Bridge == "" {
		victim = "its containers"
	}
	reported := map[api.Code]bool{}
	for _, c := range a.judge(s, peer) {
		severity, message := api.Warning, ""
		if c.Lifted { // An overlap that was asked for is reported, but is no failure.
			severity = api.Note
		}
		switch {
		case reported[c.Code]:
		case c.Code == api.GatewaySwallowed:
			severity, message = api.Error, fmt.Sprintf("contains %s, which cuts %s off from the network", c.With, victim)
			reported[api.RouteShadowed] = true // The gateway's subnet is the same fault.
		case c.Code == api.SubnetUnusable:
			severity, message = api.Error, fmt.Sprintf("overlaps %s, where no network can work", c.With)
		case c.Code == api.ExcludeShadowed:
			message = fmt.Sprintf("overlaps %s, which EXCLUDE marks as in use", c.With.Prefix)
		case c.Code == api.RouteShadowed && c.With.Prefix.Bits() < s.Subnet.Bits():
			message = fmt.Sprintf("overlaps %s, so it clashes with any machine there that has an address in this subnet; the rest of that range is not affected", c.With)
		case c.Code == api.RouteShadowed:
			message = fmt.Sprintf("overlaps %s, so %s can reach only one of the two", c.With, victim)
		case c.Code == api.ResolverShadowed:
			message = fmt.Sprintf("contains %s, which %s therefore cannot reach", c.With, victim)
		case c.Code == api.PeerShadowed && peer.weight == attempted:
			message = fmt.Sprintf("hides %s, which is trying to connect to this host from outside; the replies go to %s, where nothing has that address", peer.addr, s.Bridge)
		case c.Code == api.PeerShadowed && peer.weight == sure:
			message = fmt.Sprintf("hides %s, a machine outside this host with which it has %s", peer.addr, peer.source)
		case len(reported) > 0: // What follows is too uncertain to add anything.
		case c.Code == api.PeerShadowed:
			severity, message = api.Note, fmt.Sprintf("contains %s, the far end of %s; unless that was a container that has been disconnected, this host cannot reach it", peer.addr, peer.source)
		case c.Code == api.HintShadowed:
			message = "overlaps " + c.With.String()
		}
		if message != "" {
			reported[c.Code] = true
			a.Findings = append(a.Findings, api.Finding{
				Code: c.Code, Severity: severity, Network: s.Network, Subnet: s.Subnet, Message: fmt.Sprintf("subnet %s %s", s.Subnet, message),
				Fix: a.cure(s, c), Unproven: c.Code == api.PeerShadowed && peer.weight == attempted, Futile: a.mayBeCopy(c),
			})
		}
	}
}

// mayBeCopy reports whether a route repeats a subnet of the pools exactly. A real network hardly
// does that by chance, even where there is too little evidence to mark the route as a copy.
func (a *audit) mayBeCopy(c ipam.Conflict) bool {
	return c.With.Kind == host.KindRoute && c.With.Prefix == c.Subnet && ranges.Of(a.settings.Bases()...).Covers(c.Subnet)
}

// auditPolicy asks the kernel where the network's traffic goes. Rules, marks and
// throw routes are too many to reason about from outside.
func (a *audit) auditPolicy(s site) {
	if !slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && own.Subnet == s.Subnet }) {
		return
	}
	targets := slices.Clone(s.InUse[:min(len(s.InUse), 16)])
	if spare, ok := s.spare(); ok {
		targets = append(targets, spare)
	}
	for _, o := range slices.Concat(host.Overlapping(a.snap.Obstacles, s.Subnet), host.Overlapping(a.snap.Waived, s.Subnet)) {
		if o.Ahead != 0 && ranges.Covers(s.Subnet, o.Prefix) {
			targets = append(targets, netipx.PrefixLastIP(o.Prefix))
		}
	}
	for _, target := range targets {
		way, err := routes.LookupAmong(a.snap.Links, netip.Addr{}, target)
		if err != nil {
			a.Skipped = append(a.Skipped, err.Error())
			return
		}
		if rule, captured := a.detour(s, target, way); captured {
			message := fmt.Sprintf("policy rule %d %s before the main table can send it to %s", rule.Ahead, describe(s, way), s.Bridge)
			if rule.Copy {
				message = fmt.Sprintf("%s is a copy of the network's own, as some VPN clients make, and takes its traffic from %s", rule, s.Bridge)
			}
			a.errorAt(s, api.PolicyCapture, message+", so replies never reach the containers", bypass(s, rule)...)
			return
		}
	}
}

func bypass(s site, detour host.Obstacle) (fix []string) {
	for _, command := range detour.Bypass(s.Subnet) {
		fix = append(fix, "sudo "+command)
	}
	return fix
}

// detour returns the rule or the copy that took a packet for target the wrong way.
func (a *audit) detour(s site, target netip.Addr, way host.Way) (host.Obstacle, bool) {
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

func describe(s site, way host.Way) string {
	if way.Link == "" {
		return fmt.Sprintf("drops traffic for %s", s.Subnet)
	}
	return fmt.Sprintf("sends traffic for %s to %s by way of table %d", s.Subnet, way.Link, way.Table)
}
