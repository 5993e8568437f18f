package audit

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

func (a *audit) auditNetworks() {
	var audited, overlays []networkSubnet
	for _, n := range a.networks {
		a.Networks++
		a.auditAllocation(n)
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
	peers := a.shadowedPeers(audited, traffic{routes.Sockets, routes.Flows, routes.Neighbours})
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

// auditPresumedLAN notes a block of Docker's default pools that lies there. It may have been pinned, and nothing proves a collision.
func (a *audit) auditPresumedLAN(s networkSubnet) {
	const dockersSize = 20
	if s.Subnet.Bits() == dockersSize && !s.network.Ours() && slices.ContainsFunc(a.snap.PresumedLAN(), s.Subnet.Overlaps) &&
		!slices.ContainsFunc(a.Findings, func(f api.Finding) bool { return f.Network == s.Network && f.Subnet == s.Subnet }) {
		a.Findings = append(a.Findings, api.Finding{
			Code: api.HintShadowed, Severity: api.Note, Network: s.Network, Subnet: s.Subnet,
			Message: fmt.Sprintf("subnet %s lies in %s", s.Subnet, host.PresumedLANName), Fix: a.cure(s, ipam.Conflict{}),
		})
	}
}

// isUnrouted reports whether the network adds no route to the host, like one on a LAN: the host has no
// address on its bridge, or that bridge is its own way to a LAN, and has not been given the router's address.
func (a *audit) isUnrouted(s networkSubnet) bool {
	if routes.JoinsLAN(a.snap, s.Bridge) {
		return !slices.ContainsFunc(a.snap.Obstacles, func(o host.Obstacle) bool { return o.Kind == host.KindGateway && o.Prefix.Addr() == s.Gateway })
	}
	return slices.ContainsFunc(a.snap.Links, func(l host.Link) bool { return l.Name == s.Bridge }) &&
		!slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && s.Subnet.Contains(own.Addr) })
}

// judge returns a subnet's conflicts. A single snapshot takes every connection into
// a network for a container's, so the only peer that counts is the given one.
func (a *audit) judge(s networkSubnet, peer evidence) []ipam.Conflict {

	n := ipam.Network{Subnet: s.Subnet, Driver: s.network.Driver, Options: s.network.PinOptions(), Current: []netip.Prefix{s.Subnet}, Bridges: []string{s.Bridge}}

	if a.isUnrouted(s) {
		n.Driver = "macvlan"
	} else if routes.JoinsLAN(a.snap, s.Bridge) {
		n.Bridges = []string{""} // Nothing on it is the network's own.
	}
	if a.docker != nil {
		n.Fixed = s.Addresses()
	}
	obstacles := slices.DeleteFunc(host.Overlapping(a.snap.Obstacles, s.Subnet), func(o host.Obstacle) bool { return o.Kind == host.KindPeer })
	if peer.addr.IsValid() {
		obstacles = append(obstacles, host.Obstacle{Prefix: ranges.Single(peer.addr), Kind: host.KindPeer})
	}
	return ipam.Judge(n, ipam.View{Settings: a.snap.Settings, Obstacles: obstacles, Addresses: a.snap.Addresses, Hints: a.status.Hints})
}

// auditOverlaps words the gravest conflict of each code.
func (a *audit) auditOverlaps(s networkSubnet, peer evidence) {
	victim := "this host and its containers"
	if s.Bridge == "" {
		victim = "its containers"
	}
	reported := map[api.Code]bool{}
	for _, c := range a.judge(s, peer) {
		severity, message, offTheAir := api.Warning, "", false
		if c.Lifted { // An overlap that was asked for is reported, but is no failure.
			severity = api.Note
		}
		switch {
		case reported[c.Code]:
		case c.Code == api.GatewaySwallowed:
			verdict := a.judgeGateway(s, c.With)
			severity, message, offTheAir = verdict.severity, verdict.message, verdict.offTheAir
			reported[api.RouteShadowed] = severity != api.Note // The gateway's subnet is the same fault.
		case c.Code == api.SubnetUnusable:
			severity, message = api.Error, fmt.Sprintf("overlaps %s, where no network can work", c.With)
		case c.Code == api.ExcludeShadowed:
			message = "overlaps " + c.With.Exclusion.Against(s.Subnet)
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
				OffTheAir: offTheAir, Fix: a.cure(s, c), Unproven: c.Code == api.PeerShadowed && peer.weight == attempted,
				// A real network hardly repeats a subnet of the pools by chance, even where there is too little evidence of a copy.
				Futile: c.With.Kind == host.KindRoute && c.With.Prefix == c.Subnet && pools.MayHaveGiven(a.settings, c.Subnet),
			})
		}
	}
}

// auditPolicy asks the kernel where the network's traffic goes. Rules, marks and
// throw routes are too many to reason about from outside.
func (a *audit) auditPolicy(s networkSubnet) {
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
		way, err := routes.Lookup(a.snap.Links, netip.Addr{}, target)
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

func describe(s networkSubnet, way routes.Way) string {
	if way.Link == "" {
		return fmt.Sprintf("drops traffic for %s", s.Subnet)
	}
	return fmt.Sprintf("sends traffic for %s to %s by way of table %d", s.Subnet, way.Link, way.Table)
}

// A networkSubnet is one subnet of one network.
type networkSubnet struct {
	network docker.Network
	api.EngineSubnet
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

// cure returns the commands that put a network on a safe subnet.
func (a *audit) cure(s networkSubnet, c ipam.Conflict) []string {
	switch {
	case s.Network == "bridge" && s.Subnet.Addr().Is6():
		return []string{"safe-ipam pick --ipv6  # make that dockerd's fixed-cidr-v6, and restart Docker"}
	case s.Network == "bridge":
		return a.cureDocker0(c)
	case move.Movable(s.network) != nil:
		return []string{"safe-ipam pick  # only a plain bridge network can be moved: create this one again on that subnet"}
	case len(s.Fixed) > 0:
		return []string{move.Command("--renumber ", s.Network) + "  # its fixed addresses keep their offsets; --dry-run lists them"}
	}
	return []string{move.Command("", s.Network)}
}

const restartDocker = "sudo systemctl restart docker  # stops every container for a moment, unless live-restore is on"

func (a *audit) cureDocker0(c ipam.Conflict) (fix []string) {
	write := "sudo safe-ipam daemon-config --merge " + text.ShellWord(a.configFile) + " --write"
	// daemon-config keeps what looks safe, and sees neither a hidden peer nor this command's flags.
	avoid := c.With.Prefix
	if c.Code == api.PeerShadowed {
		avoid = host.PeerRange(avoid.Addr())
	}
	switch {
	case c.Code != api.PeerShadowed && c.Code != api.ExcludeShadowed:
	case c.Code == api.ExcludeShadowed && c.With.Exclusion.File != "":
		write += " --exclude-from " + text.ShellWord(c.With.Exclusion.File)
	case a.plugin == nil:
		write += " --exclude " + avoid.String()
	case !slices.Contains(a.status.Settings.Exclude, avoid):
		fix = a.set("EXCLUDE+=" + avoid.String())
	}
	if a.status.InForce().IsOn(settings.ProtectHost) {
		return append(fix, protectCommand+restartFlag)
	}
	if !a.info.LiveRestoreEnabled {
		return append(fix, write, restartDocker)
	}
	return append(fix, write,
		`running=$(docker ps --quiet); [ -z "$running" ] || docker stop $running  # under live-restore, docker0 keeps its address while any container runs`,
		"sudo systemctl restart docker", `[ -z "$running" ] || docker start $running`)
}

// morePools returns the commands that add a range which nothing is known to use.
func (a *audit) morePools(v6 bool) []string {
	used := slices.Concat(settings.Bases(a.settings.Pools), host.Prefixes(a.status.Obstacles))
	for _, hint := range a.status.Hints {
		used = append(used, hint.Prefix)
	}
	for _, span := range []string{"10.80.0.0/12", "172.24.0.0/13"} {
		free, ok := ranges.FirstFree(netipx.RangeOfPrefix(netip.MustParsePrefix(span)), 16, ranges.Of(used...), a.settings.Excluded.Set())
		if ok && !v6 && a.canSet() {
			return a.set("POOLS+=" + free.String())
		}
	}
	return []string{"# remove the networks that are not needed, or add a range that your site does not use to POOLS"}
}

// auditAllocation finds a network that the leader's driver has refused, which Swarm does not say.
func (a *audit) auditAllocation(n docker.Network) {
	switch {
	case !n.Unallocated():
	case time.Since(n.Created) < api.Grace:
		a.Unsettled = true
	default:
		a.errorAt(networkSubnet{EngineSubnet: api.EngineSubnet{Network: n.Name}}, api.OverlayEmpty,
			"the Swarm's leader has given it no subnet, so its tasks cannot start; its IPAM driver has refused it there, or is not enabled",
			"docker node ls  # on the leader, Docker's log has the reason, after 'Failed allocation'")
	}
}

// auditOverlay reports the gravest thing that a subnet hides. An overlay puts no route on the host.
// Its containers take its whole subnet for their own link, so they alone lose whatever else is there.
func (a *audit) auditOverlay(s networkSubnet, earlier []networkSubnet) {
	const hides = "subnet %s overlaps %s, so its containers on this node cannot reach what is in both"
	n := ipam.Network{Subnet: s.Subnet, Driver: ipam.OverlayDriver, Options: s.network.PinOptions()}
	conflicts := ipam.Judge(n, ipam.View{Settings: a.snap.Settings, Obstacles: host.Overlapping(a.snap.Obstacles, s.Subnet), Hints: a.status.Hints})
	conflicts = slices.DeleteFunc(conflicts, func(c ipam.Conflict) bool { return c.Code == api.SubnetPublic })
	twin := slices.IndexFunc(earlier, func(other networkSubnet) bool { return other.Subnet.Overlaps(s.Subnet) })

	f := api.Finding{Code: api.OverlayShadowed, Severity: api.Warning, Network: s.Network, Subnet: s.Subnet, Fix: []string{replaceOverlay(s.network)}}
	switch grave := slices.IndexFunc(conflicts, func(c ipam.Conflict) bool { return !c.Lifted }); {
	case grave >= 0:
		c := conflicts[grave]
		if f.Message = fmt.Sprintf(hides, s.Subnet, c.With); slices.Contains([]api.Code{api.GatewaySwallowed, api.ResolverShadowed, api.SubnetUnusable}, c.Code) {
			f.Severity = api.Error
		}
	case twin >= 0:
		f.Message = fmt.Sprintf("subnet %s overlaps that of the overlay %s, so no container can use both", s.Subnet, earlier[twin].Network)
	case len(conflicts) > 0:
		f.Severity, f.Message = api.Note, fmt.Sprintf(hides, s.Subnet, conflicts[0].With)
	default:
		return
	}
	a.Findings = append(a.Findings, f)
}

// replaceOverlay only shows things, for no overlay can be replaced while its services run.
func replaceOverlay(n docker.Network) string {
	section := "Replace an overlay"
	if n.Ingress {
		section = "Replace ingress"
	}
	return fmt.Sprintf("docker network inspect --verbose -- %s  # lists what uses it; then see '%s' in the Swarm manual", text.ShellWord(n.Name), section)
}
