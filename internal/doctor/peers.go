package doctor

import (
	"fmt"
	"net/netip"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
)

// An evidence is a sign of a real machine inside a network's subnet.
type evidence struct {
	addr   netip.Addr
	source string
	sure   bool
}

// shadowedPeers finds, for each site, a machine outside the host that has an
// address in its subnet. No route shows a LAN behind the gateway, but the
// connections that were made to it before the network existed still do.
func (a *audit) shadowedPeers(all []site, listSockets func() ([]host.Socket, error), readFlows func(func(host.Flow)) error) []evidence {
	found := make([]evidence, len(all))
	if a.docker == nil {
		return found // Without the engine's records, every container would be one.
	}
	var subnets []netip.Prefix
	for _, s := range all {
		subnets = append(subnets, s.Subnet)
	}
	covered, own, outward := ranges.Of(subnets...), a.snap.Own(), map[netip.Addr]bool{}
	for _, at := range a.snap.Addresses {
		outward[at.Addr] = !at.Container && !at.Addr.IsLoopback() && !covered.Contains(at.Addr)
	}
	note := func(addr netip.Addr, source string, sure func(site) bool) {
		if !covered.Contains(addr) || own[addr] {
			return
		}
		for i, s := range all {
			if !found[i].sure && s.Subnet.Contains(addr) && !s.holds(addr) {
				found[i] = evidence{addr, source, sure(s)}
			}
		}
	}
	always := func(site) bool { return true }

	const socket = "an open TCP connection"
	for _, o := range a.status.Obstacles {
		if o.Kind == host.KindPeer { // The plugin saw it before there was a network.
			note(o.Prefix.Addr(), socket, always)
		}
	}
	sockets, _ := listSockets() // The snapshot has reported any failure.
	for _, s := range sockets {
		if outward[s.Local] {
			note(s.Remote, socket, func(at site) bool { return !at.wasLikelyGiven(s.Remote) })
		}
	}
	if err := readFlows(func(f host.Flow) {
		if f.Left(outward) {
			note(f.Dst, "a tracked connection", always)
		}
	}); err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("tracked flows: %v", err))
	}
	return found
}
