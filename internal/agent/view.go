package agent

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/reconcile"
)

// A view is what the agent has last seen of dockerd. The session writes it, and all parts read it.
type view struct {
	healer  atomic.Pointer[reconcile.Healer] // nil while dockerd cannot be reached
	latest  atomic.Pointer[audit.Report]
	serving atomic.Pointer[[]netip.Addr]
}

func newView() *view {
	v := &view{}
	v.latest.Store(&audit.Report{})
	v.serving.Store(new([]netip.Addr))
	return v
}

// engine returns the connection to dockerd, or nil while there is none.
func (v *view) engine() *docker.Client {
	if healer := v.healer.Load(); healer != nil {
		return healer.Docker
	}
	return nil
}

// report returns the last audit, with its confirmed findings.
func (v *view) report() audit.Report {
	return *v.latest.Load()
}

// nameServers returns the addresses of the containers that have ever been seen as the host's name servers.
func (v *view) nameServers() []netip.Addr {
	return *v.serving.Load()
}

// note takes an audit, and the subnets that foreignSubnets has found in it.
func (v *view) note(report audit.Report, foreign []api.ForeignSubnet) {
	serving := slices.Clone(v.nameServers())
	for _, f := range foreign {
		serving = append(serving, f.Serving...)
	}
	slices.SortFunc(serving, netip.Addr.Compare)
	v.serving.Store(new(slices.Compact(serving)))
	v.latest.Store(&report)
}

// foreignSubnets returns the subnets of a Swarm's networks, and of other IPAM drivers'.
func foreignSubnets(report audit.Report) []api.ForeignSubnet {
	isNoResolver := func(addr netip.Addr) bool { return !slices.Contains(report.Resolvers, addr) }
	foreign := []api.ForeignSubnet{}
	for _, n := range report.Seen {
		for _, s := range n.Subnets {
			switch {
			case n.Global():
				foreign = append(foreign, api.ForeignSubnet{Subnet: s.Subnet, Overlay: true})
			case !n.Ours() && !s.Subnet.Addr().IsUnspecified():
				serving := slices.DeleteFunc(s.Addresses(), isNoResolver)
				foreign = append(foreign, api.ForeignSubnet{Subnet: s.Subnet, Network: n.Name, Bridge: n.Bridge(), Serving: serving})
			}
		}
	}
	return foreign
}
