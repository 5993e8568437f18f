package service

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
)

// agentNews holds what the agent has said. The zero value is ready to use.
type agentNews struct {
	mu      sync.Mutex // guards all below
	heard   time.Time
	start   settings.Start
	foreign []api.ForeignSubnet
}

func (n *agentNews) heardFrom(start settings.Start) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.heard, n.start = time.Now(), start
}

func (n *agentNews) flagged() []settings.Name {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.start.Flagged
}

// alive reports whether there is an agent to keep the news true.
func (n *agentNews) alive() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Since(n.heard) < 30*time.Second
}

// SetForeign replaces the list of the subnets of other IPAM drivers' networks.
func (s *Service) SetForeign(subnets []api.ForeignSubnet) error {
	var serving []netip.Addr
	for _, f := range subnets {
		if !f.Subnet.IsValid() {
			return errors.New("a network has no subnet in this request, so nothing was changed")
		}
		serving = append(serving, slices.DeleteFunc(f.Serving, func(addr netip.Addr) bool { return !f.Subnet.Contains(addr) })...)
	}
	s.agent.mu.Lock()
	s.agent.foreign = subnets
	s.agent.mu.Unlock()
	if serving == nil {
		return nil
	}
	return s.with(func(a *ipam.Allocator) error { return a.NoteServing(serving) })
}

// Existed notes the subnets of container networks that came and went before this service began.
func (s *Service) Existed(subnets []netip.Prefix) {
	s.tracker.Existed(subnets...)
}

// Vet answers the guard. Its refusals count as the driver's do.
func (s *Service) Vet(asked api.Vetting) (api.Ruling, error) {
	v, err := ipam.ParseVetting(asked)
	if err != nil {
		return api.Ruling{}, err
	}
	ruling, err := onHost(s, v.Focus, func(a *ipam.Allocator, snap *host.Snapshot) (api.Ruling, error) { return a.Vet(v, snap), nil })
	if ruling.Refusal != "" {
		s.Refused(api.Refusal{Code: ruling.Code})
	}
	return ruling, err
}

// addForeign adds to a snapshot the networks that no address of the host shows.
//
// The list is a moment old, and a network that has just been removed must refuse no
// pin. So one with a bridge counts only while the bridge is there, and one without
// only keeps automatic blocks away.
func (n *agentNews) addForeign(snap *host.Snapshot) *host.Snapshot {
	if !n.alive() {
		return snap
	}
	n.mu.Lock()
	foreign := n.foreign
	n.mu.Unlock()

	exists, shown := map[string]bool{}, map[host.Address]bool{}
	for _, l := range snap.Links {
		exists[l.Name] = true
	}
	for _, own := range snap.Addresses {
		shown[host.Address{Subnet: own.Subnet, Link: own.Link}] = true
	}
	for _, f := range foreign {
		switch {
		case f.Overlay:
			snap.Overlays = append(snap.Overlays, f.Subnet)
		case f.Bridge == "":
			snap.Bulk = append(snap.Bulk, f.Subnet)
		case exists[f.Bridge] && !shown[host.Address{Subnet: f.Subnet, Link: f.Bridge}]:
			snap.Obstacles = append(snap.Obstacles, host.Obstacle{Prefix: f.Subnet, Kind: host.KindInterface, Link: f.Bridge, Container: true})
		}
	}
	return snap
}
