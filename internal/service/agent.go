package service

import (
	"errors"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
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
	if slices.ContainsFunc(subnets, func(f api.ForeignSubnet) bool { return !f.Subnet.IsValid() }) {
		return errors.New("a network has no subnet in this request, so nothing was changed")
	}
	s.agent.mu.Lock()
	defer s.agent.mu.Unlock()
	s.agent.foreign = subnets
	return nil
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

	exists, shown := map[string]bool{}, map[api.ForeignSubnet]bool{}
	for _, l := range snap.Links {
		exists[l.Name] = true
	}
	for _, own := range snap.Addresses {
		shown[api.ForeignSubnet{Subnet: own.Subnet, Bridge: own.Link}] = true
	}
	for _, f := range foreign {
		if f.Bridge == "" {
			snap.Bulk = append(snap.Bulk, f.Subnet)
		} else if exists[f.Bridge] && !shown[f] {
			snap.Obstacles = append(snap.Obstacles, host.Obstacle{Prefix: f.Subnet, Kind: host.KindInterface, Link: f.Bridge, Container: true})
		}
	}
	return snap
}
