package ipam

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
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

// A journal notes what the engine has asked for since a repair began. The
// engine's records are read while containers start and stop, so for these they
// may already be out of date.
type journal struct {
	began  time.Time
	grants map[state.GrantID]bool
	addrs  map[netip.Addr]bool
}

// journals holds one for each repair that has begun.
type journals map[api.Token]*journal

// open drops the journals of abandoned repairs, and returns the rest.
func (js journals) open(now time.Time) journals {
	const patience = 10 * time.Minute
	maps.DeleteFunc(js, func(_ api.Token, j *journal) bool { return now.Sub(j.began) > patience })
	return js
}

func (js journals) touchGrant(id state.GrantID, now time.Time) {
	for _, j := range js.open(now) {
		j.grants[id] = true
	}
}

func (js journals) touchAddress(id state.GrantID, addr netip.Addr, gateway bool, now time.Time) {
	for _, j := range js.open(now) {
		j.addrs[addr] = true
		j.grants[id] = j.grants[id] || gateway // Its network is being made or removed.
	}
}

// BeginRepair starts a journal. Call it before reading the engine's records.
func (a *Allocator) BeginRepair() api.Token {
	token, now := api.Token(rand.Text()), a.cfg.Now()
	a.repairs.open(now)[token] = &journal{began: now, grants: map[state.GrantID]bool{}, addrs: map[netip.Addr]bool{}}
	return token
}

// Issued reports whether token names a repair of this allocator's.
func (a *Allocator) Issued(token api.Token) bool {
	return a.repairs.open(a.cfg.Now())[token] != nil
}
