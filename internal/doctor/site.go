package doctor

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
)

// A site is one subnet of one network.
type site struct {
	network engine.Network
	api.EngineSubnet
}

func sites(n engine.Network) []site {
	var all []site
	for _, s := range n.Subnets {
		if s.Network, s.Bridge = n.Name, n.Bridge; !s.Subnet.Addr().IsUnspecified() {
			all = append(all, site{n, s})
		}
	}
	return all
}

// holds reports whether addr is the network's own: its gateway or a container.
func (s site) holds(addr netip.Addr) bool {
	return addr == s.Gateway || slices.Contains(s.InUse, addr) || slices.Contains(s.Fixed, addr)
}

// spare returns the highest address of the subnet that nothing has or asks for.
// IPAM drivers give out the lowest first, so none is about to, either.
func (s site) spare() (netip.Addr, bool) {
	for addr := netipx.PrefixLastIP(s.Subnet).Prev(); s.Subnet.Contains(addr.Prev()); addr = addr.Prev() {
		if !s.holds(addr) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// wasLikelyGiven reports whether addr is among the first of the network, as that
// of a container is which was disconnected with a connection still open.
func (s site) wasLikelyGiven(addr netip.Addr) bool {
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
