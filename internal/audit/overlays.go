package audit

import (
	"fmt"
	"slices"
	"time"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/routes/host"
)

// This file audits a Swarm's networks.

// auditAllocation finds a network that the leader's driver has refused, which Swarm does not say.
func (a *audit) auditAllocation(n docker.Network) {
	switch {
	case !n.Unallocated():
	case time.Since(n.Created) < repair.Grace:
		a.Unsettled = true
	default:
		a.addAt(wholeNetwork(n.Name), finding.OverlayEmpty.With(),
			"docker node ls  # on the leader, Docker's log has the reason, after 'Failed allocation'")
	}
}

// auditOverlay reports the gravest thing that a subnet hides. An overlay puts no route on the host.
// Its containers take its whole subnet for their own link, so they alone lose whatever else is there.
func (a *audit) auditOverlay(s networkSubnet, earlier []networkSubnet) {
	n := ipam.Network{Subnet: s.Subnet, Driver: ipam.OverlayDriver, Options: s.network.PinOptions()}
	conflicts := ipam.Judge(n, ipam.View{
		Policy:    a.snap.Policy,
		Obstacles: host.Overlapping(a.snap.Obstacles, s.Subnet),
		Hints:     a.status.Hints,
	})
	conflicts = slices.DeleteFunc(conflicts, func(c ipam.Conflict) bool { return c.Code == codes.SubnetPublic })
	twin := slices.IndexFunc(earlier, func(other networkSubnet) bool { return other.Subnet.Overlaps(s.Subnet) })

	grave := slices.IndexFunc(conflicts, func(c ipam.Conflict) bool { return !c.Lifted })
	fix := ReplaceOverlay(s.network)
	switch {
	case grave >= 0 && slices.Contains([]codes.Code{
		codes.GatewaySwallowed, codes.ResolverShadowed, codes.SubnetUnusable,
	}, conflicts[grave].Code):
		a.addAt(s, finding.OverlayHidesWayOut.With(s.Subnet, conflicts[grave].With), fix)
	case grave >= 0:
		a.addAt(s, finding.OverlayHides.With(s.Subnet, conflicts[grave].With), fix)
	case twin >= 0:
		a.addAt(s, finding.OverlaysOverlap.With(s.Subnet, earlier[twin].Network), fix)
	case len(conflicts) > 0:
		a.addAt(s, finding.OverlayHides.With(s.Subnet, conflicts[0].With).NoteIf(true), fix)
	}
}

// ReplaceOverlay only shows things, for no overlay can be replaced while its services run.
func ReplaceOverlay(n docker.Network) string {
	section := "Replace an overlay"
	if n.Ingress {
		section = "Replace ingress"
	}
	return fmt.Sprintf("docker network inspect --verbose -- %s  # lists what uses it; then see '%s' in the Swarm manual",
		text.ShellWord(n.Name), section)
}
