package audit

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// An overlay puts no route on the host. Its containers take its whole subnet for their own
// link, so they alone lose whatever else is there.

func (a *audit) auditOverlays(overlays docker.Networks) {
	var earlier []networkSubnet
	for _, n := range overlays {
		a.auditAllocation(n)
		for _, s := range subnetsOf(n) {
			a.auditOverlay(s, earlier)
			earlier = append(earlier, s)
		}
	}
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

// auditOverlay reports the gravest thing that a subnet hides.
func (a *audit) auditOverlay(s networkSubnet, earlier []networkSubnet) {
	n := ipam.Network{Subnets: []netip.Prefix{s.Subnet}, Driver: ipam.OverlayDriver, Options: s.network.PinOptions()}
	conflicts := ipam.Judge(n, ipam.View{Settings: a.snap.Settings, Obstacles: host.Overlapping(a.snap.Obstacles, s.Subnet), Hints: a.status.Hints})
	conflicts = slices.DeleteFunc(conflicts, func(c ipam.Conflict) bool { return c.Code == api.SubnetPublic })
	twin := slices.IndexFunc(earlier, func(other networkSubnet) bool { return other.Subnet.Overlaps(s.Subnet) })

	f := api.Finding{Code: api.OverlayShadowed, Severity: api.Warning, Network: s.Network, Subnet: s.Subnet, Fix: []string{replaceOverlay(s.network)}}
	switch grave := slices.IndexFunc(conflicts, func(c ipam.Conflict) bool { return !c.Lifted }); {
	case grave >= 0:
		c := conflicts[grave]
		if f.Message = hides(c); slices.Contains([]api.Code{api.GatewaySwallowed, api.ResolverShadowed, api.SubnetUnusable}, c.Code) {
			f.Severity = api.Error
		}
	case twin >= 0:
		f.Message = fmt.Sprintf("subnet %s overlaps that of the overlay %s, so no container can use both", s.Subnet, earlier[twin].Network)
	case len(conflicts) > 0:
		f.Severity, f.Message = api.Note, hides(conflicts[0])
	default:
		return
	}
	a.Findings = append(a.Findings, f)
}

func hides(c ipam.Conflict) string {
	return fmt.Sprintf("subnet %s overlaps %s, so its containers on this node cannot reach what is in both", c.Subnet, c.With)
}

// replaceOverlay only shows things, for no overlay can be replaced while its services run.
func replaceOverlay(n docker.Network) string {
	section := "Replace an overlay"
	if n.Ingress {
		section = "Replace ingress"
	}
	return fmt.Sprintf("docker network inspect --verbose -- %s  # lists what uses it; then see '%s' in the Swarm manual", text.ShellWord(n.Name), section)
}
