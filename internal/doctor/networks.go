package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/routes"
)

func (e *exam) auditNetworks() {
	var audited []site
	for _, n := range e.networks {
		e.Networks++
		// These join a LAN, so overlapping it is what they are for.
		if n.Driver != "macvlan" && n.Driver != "ipvlan" {
			audited = append(audited, sites(n)...)
		}
	}
	peers := e.shadowedPeers(audited)
	for i, s := range audited {
		e.auditOverlaps(s, peers[i])
		e.auditPolicy(s)
	}
}

func (e *exam) auditOverlaps(s site, peer evidence) {
	// An overlap that was asked for is reported, but is no failure.
	allowed, _ := strconv.ParseBool(s.network.IPAMOptions["allow-overlap"])
	liftable := api.Warning
	if allowed || ranges.Of(e.settings.AllowOverlap...).Covers(s.Subnet) {
		liftable = api.Note
	}
	victim := "this host and its containers"
	if s.Bridge == "" {
		victim = "its containers"
	}
	reported := map[api.Code]bool{}
	report := func(code api.Code, severity api.Severity, message string) {
		if !reported[code] {
			reported[code] = true
			e.foundAt(s, code, severity, fmt.Sprintf("subnet %s %s", s.Subnet, message), e.move(s)...)
		}
	}

	for _, o := range host.Overlapping(e.snap.Obstacles, s.Subnet) {
		switch {
		case s.Bridge != "" && o.Link == s.Bridge, o.Kind == host.KindPeer, o.Prefix.Addr().IsLinkLocalUnicast() && o.Prefix.Addr().Is6():
		case o.Kind == host.KindGateway:
			report(api.GatewaySwallowed, api.Error, fmt.Sprintf("contains %s, which cuts %s off from the network", o, victim))
			reported[api.RouteShadowed] = true // The gateway's subnet is the same fault.
		case o.Kind != host.KindResolver:
			report(api.RouteShadowed, liftable, fmt.Sprintf("overlaps %s, so %s can reach only one of the two", o, victim))
		case e.docker != nil && !s.holds(o.Prefix.Addr()):
			report(api.ResolverShadowed, liftable, fmt.Sprintf("contains %s, which %s therefore cannot reach", o, victim))
		}
	}
	if i := slices.IndexFunc(e.settings.Exclude, s.Subnet.Overlaps); i >= 0 {
		report(api.ExcludeShadowed, api.Warning, fmt.Sprintf("overlaps %s, which EXCLUDE marks as in use", e.settings.Exclude[i]))
	}
	if len(reported) > 0 && peer.addr.IsValid() && !peer.sure {
		return
	}
	if peer.sure {
		report(api.PeerShadowed, liftable, fmt.Sprintf("hides %s, a machine outside this host with which it has %s", peer.addr, peer.source))
	} else if peer.addr.IsValid() {
		report(api.PeerShadowed, api.Note, fmt.Sprintf("contains %s, the far end of %s; unless that was a container that has been disconnected, this host cannot reach it", peer.addr, peer.source))
	}
	for _, hint := range e.status.Hints {
		if hint.Prefix.Overlaps(s.Subnet) && len(reported) == 0 {
			report(api.HintShadowed, api.Note, "overlaps "+hint.String())
		}
	}
}

// move returns the commands that put a network on a safe subnet.
func (e *exam) move(s site) []string {
	name := shellWord(s.Network)
	protected := e.plugin != nil || len(e.installed) > 0
	switch {
	case s.Network == "bridge":
		return []string{"sudo safe-ipam daemon-config --merge /etc/docker/daemon.json --write", "sudo systemctl restart docker"}
	case s.network.Project != "" && protected:
		return []string{"docker compose -p " + shellWord(s.network.Project) + " down", "# give the network 'ipam: {driver: safe-ipam}' and no subnet, then bring it up again"}
	case s.network.Project != "":
		return []string{"docker compose -p " + shellWord(s.network.Project) + " down", "safe-ipam pick  # pin the network to this subnet, then bring it up again"}
	case protected && s.Bridge != "":
		return []string{"docker network rm " + name, "docker network create --ipam-driver safe-ipam " + name}
	}
	// The subnet is picked first, while the old one is still known to be bad.
	return []string{`subnet=$(safe-ipam pick) && docker network rm ` + name, `docker network create --driver ` + shellWord(s.network.Driver) + ` --subnet "$subnet" ` + name}
}

// auditPolicy asks the kernel where the network's traffic goes. Rules, marks and
// throw routes are too many to reason about from outside.
func (e *exam) auditPolicy(s site) {
	if !e.links[s.Bridge] || !slices.ContainsFunc(e.snap.Addresses, func(a host.Address) bool { return a.Link == s.Bridge && a.Subnet == s.Subnet }) {
		return
	}
	targets := slices.Clone(s.InUse[:min(len(s.InUse), 16)])
	if spare, ok := s.spare(); ok {
		targets = append(targets, spare)
	}
	for _, o := range host.Overlapping(slices.Concat(e.snap.Obstacles, e.snap.Waived), s.Subnet) {
		if o.Ahead != 0 && ranges.Covers(s.Subnet, o.Prefix) {
			targets = append(targets, netipx.PrefixLastIP(o.Prefix))
		}
	}
	for _, target := range targets {
		way, err := routes.Lookup(netip.Addr{}, target)
		if err != nil {
			e.Skipped = append(e.Skipped, err.Error())
			return
		}
		if rule, captured := e.detour(s, target, way); captured {
			command, _ := rule.Bypass(s.Subnet)
			e.foundAt(s, api.PolicyCapture, api.Error,
				fmt.Sprintf("policy rule %d %s before the main table can send it to %s, so replies never reach the containers", rule.Ahead, describe(s, way), s.Bridge),
				"sudo "+command)
			return
		}
	}
}

// detour returns the rule that took a packet for target the wrong way.
func (e *exam) detour(s site, target netip.Addr, way host.Way) (host.Obstacle, bool) {
	if way.Link == s.Bridge || way.Table == host.TableMain || way.Table == host.TableLocal {
		return host.Obstacle{}, false
	}
	for _, rule := range e.snap.Detours {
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
