package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

func (a *audit) auditNetworks() {
	var audited []site
	for _, n := range a.networks {
		a.Networks++
		if !(ipam.Network{Driver: n.Driver}).OnLAN() { // There, every machine of the LAN would pass for a hidden peer.
			audited = append(audited, sites(n)...)
		}
	}
	peers := a.shadowedPeers(audited, routes.Sockets, routes.Flows)
	for i, s := range audited {
		a.auditOverlaps(s, peers[i])
		a.auditPolicy(s)
	}
}

// judge returns a site's conflicts. A single reading takes every connection into
// a network for a container's, so the only peer that counts is the given one.
func (a *audit) judge(s site, peer evidence) []ipam.Conflict {
	subnets := []netip.Prefix{s.Subnet}
	n := ipam.Network{Subnets: subnets, Driver: s.network.Driver, Options: s.network.IPAMOptions, Current: subnets, Bridges: []string{s.Bridge}}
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
		case c.Code == api.RouteShadowed:
			message = fmt.Sprintf("overlaps %s, so %s can reach only one of the two", c.With, victim)
		case c.Code == api.ResolverShadowed:
			message = fmt.Sprintf("contains %s, which %s therefore cannot reach", c.With, victim)
		case c.Code == api.PeerShadowed && peer.sure:
			message = fmt.Sprintf("hides %s, a machine outside this host with which it has %s", peer.addr, peer.source)
		case len(reported) > 0: // What follows is too uncertain to add anything.
		case c.Code == api.PeerShadowed:
			severity, message = api.Note, fmt.Sprintf("contains %s, the far end of %s; unless that was a container that has been disconnected, this host cannot reach it", peer.addr, peer.source)
		case c.Code == api.HintShadowed:
			message = "overlaps " + state.LastSeen(c.With, c.Seen)
		}
		if message != "" {
			reported[c.Code] = true
			a.foundAt(s, c.Code, severity, fmt.Sprintf("subnet %s %s", s.Subnet, message), a.move(s)...)
		}
	}
}

// move returns the commands that put a network on a safe subnet.
func (a *audit) move(s site) []string {
	name := shellWord(s.Network)
	protected := a.plugin != nil || len(a.installed) > 0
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
