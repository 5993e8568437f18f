package audit

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// This file is the audit for status. Listing all containers would take Docker 29 longer than all the rest, and the kernel
// knows how many each bridge has. So their addresses are read only where they could change what status says.

// A NetworkState says how one subnet of a network stands.
type NetworkState struct {
	Name       string       `json:"name"`
	Project    string       `json:"project,omitempty"`
	IPAMDriver string       `json:"ipam_driver"`
	Subnet     netip.Prefix `json:"subnet,omitzero"`
	ipam.AddressUse
	// Overlay says that only this node's addresses are counted.
	Overlay bool `json:"overlay,omitempty"`
	// State is "ok", or the worst impact of a finding on the network.
	State api.Impact `json:"state"`
}

// StateOK is the state of a network which has no finding but notes.
const StateOK api.Impact = "ok"

func (r Report) networkStates() []NetworkState {
	states := []NetworkState{}
	impacts := finding.WorstImpacts(r.Findings)
	for _, n := range r.Seen {
		state := NetworkState{Name: n.Name, IPAMDriver: n.IPAMDriver(), Overlay: n.Global(), State: cmp.Or(impacts[n.Name], StateOK)}
		state.Project, _ = n.ComposeKey()
		if !slices.Contains([]api.Impact{StateOK, api.Isolated, api.CutOff, api.Collides, api.NearlyFull}, state.State) {
			state.State = api.Faulty
		}
		if len(n.Subnets) == 0 {
			states = append(states, state)
		}
		for _, s := range n.Subnets {
			state.Subnet = s.Subnet
			state.AddressUse = s.AddressUse()
			states = append(states, state)
		}
	}
	return states
}

// countContainers counts them where the ports of a bridge give that number, and reads the others.
func (a *audit) countContainers(ctx context.Context) error {
	ports := routes.ContainerPorts(&a.snap.Snapshot)
	a.networks = a.listed.Addressed()
	a.counted = map[string]bool{}
	for _, n := range a.networks.Where(isCountable) {
		a.counted[n.ID] = true
		for i := range n.Subnets {
			n.Subnets[i].Counted = ports[n.Bridge()]
		}
	}
	return a.readContainers(ctx, func(n docker.Network) bool { return !a.counted[n.ID] })
}

// isCountable reports whether each container of a network is a port of its bridge, and takes an address from
// each of its subnets.
func isCountable(n docker.Network) bool {
	families := map[bool]bool{}
	for _, s := range n.Subnets {
		if s.HasNarrowRange() || s.Subnet.Addr().IsUnspecified() {
			return false
		}
		families[s.Subnet.Addr().Is4()] = true
	}
	return n.IsBridge() && n.Scope != "swarm" && len(families) == len(n.Subnets)
}

// readContainers replaces the count of some networks' containers with their addresses.
func (a *audit) readContainers(ctx context.Context, wanted func(docker.Network) bool) error {
	some := a.networks.Where(wanted)
	others := slices.DeleteFunc(a.networks, wanted)
	if len(some) == 0 {
		return nil
	}
	for _, n := range some {
		for i := range n.Subnets {
			n.Subnets[i].Counted = 0
		}
	}
	read, err := a.docker.WithContainers(ctx, some)
	a.networks = append(others, read...).Addressed()
	return err
}

// auditNetworksBriefly audits a second time if the first finds anything.
// Without their addresses it may take a container for a hidden machine, but it misses nothing.
func (a *audit) auditNetworksBriefly(ctx context.Context) error {
	before := a.Report
	a.auditNetworks()
	suspects := map[string]bool{}
	for _, f := range a.Findings {
		suspects[f.Network] = true
	}
	if a.docker == nil || len(suspects) == 0 {
		return nil
	}
	if err := a.readContainers(ctx, func(n docker.Network) bool { return suspects[n.Name] && a.counted[n.ID] }); err != nil {
		return err
	}
	a.Report = before
	a.auditNetworks()
	return nil
}
