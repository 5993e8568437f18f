package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/state"
	"safe-ipam/internal/text"
)

// A claim is what the engine's records say of one grant.
type claim struct {
	names    []string
	gateways []netip.Addr
	hidden   int // how many further gateways the engine asked for, and does not show
	unlisted int // how many endpoints it has, and does not show
	lan      bool
	network  Network // the first, for Judge

	inUse, fixed map[netip.Addr]bool
	auxiliary    map[netip.Addr]bool // nil if the records do not say
}

func networkNames(names []string) string {
	return "network " + text.Plain(strings.Join(names, ", "))
}

func (c *claim) networks() string { return networkNames(c.names) }

// use returns the use of an address that is in use once.
func (c *claim) use(addr netip.Addr) state.Use {
	switch {
	case c.auxiliary[addr]:
		return state.UseAuxiliary
	case c.auxiliary == nil && c.fixed[addr]:
		return state.UseUnsure
	}
	return state.UseContainer
}

func (r *repair) addClaim(s api.EngineSubnet) error {
	if !s.Subnet.IsValid() {
		return fmt.Errorf("network %s has no subnet in this repair request", text.Quote(s.Network))
	}
	if s.Overlay {
		r.addPart(s)
		return nil
	}
	if s = s.Completed(r.snap.Addresses); s.Subnet.Addr().IsUnspecified() {
		r.unsure = append(r.unsure, s.Subnet)
		r.step(api.Keep, s.Subnet, netip.Addr{}, fmt.Sprintf("Docker does not show the subnet of network %s; if its containers cannot start, create it again", text.Plain(s.Network)))
		return nil
	}
	id, err := state.NewGrantID(s.Subnet, s.Range)
	if err != nil {
		return fmt.Errorf("network %s: %w", text.Quote(s.Network), err)
	}
	c := r.claims[id]
	if c == nil {
		subnets := []netip.Prefix{id.Subnet}
		c = &claim{
			lan: s.LAN, network: Network{Subnets: subnets, Options: s.Options, Current: subnets, Bridges: []string{s.Bridge}, Fixed: s.Addresses()},
			inUse: map[netip.Addr]bool{}, fixed: map[netip.Addr]bool{},
		}
		if r.claims[id] = c; s.Auxiliary != nil {
			c.auxiliary = map[netip.Addr]bool{}
		}
	}
	c.names = append(c.names, s.Network)
	if id.Subnet.Contains(s.Gateway) {
		c.gateways = append(c.gateways, s.Gateway)
	} else if !s.NoGateway {
		c.hidden++
	}

	counted := map[netip.Addr]bool{}
	for _, addr := range s.InUse {
		// The engine can list a dead endpoint beside the live one that took its address.
		if !counted[addr] || slices.Contains(s.Auxiliary, addr) {
			r.users[addr] = append(r.users[addr], s.Network)
		}
		c.inUse[addr], counted[addr] = true, true
	}
	for _, addr := range s.Fixed {
		c.fixed[addr] = true
	}
	for _, addr := range s.Auxiliary {
		if c.auxiliary != nil {
			c.auxiliary[addr] = true
		}
	}
	return nil
}
