package engine

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/internal/api"
)

// A Network is a Docker network that holds addresses.
type Network struct {
	ID, Name, Driver, IPAMDriver string
	IPAMOptions                  map[string]string
	// Bridge is its interface on the host, if it has one.
	Bridge  string
	Swarm   bool
	Subnets []api.EngineSubnet
	// Project and Key name it in a Compose file.
	Project, Key string
}

// Networks returns every network with its addresses, sorted by name. It fails
// rather than leave out one that exists.
func (e *Engine) Networks(ctx context.Context) ([]Network, error) {
	list, err := e.api.NetworkList(ctx, client.NetworkListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's networks: %w", err)
	}
	fixed, err := e.fixedAddresses(ctx)
	if err != nil {
		return nil, err
	}
	var networks []Network
	for _, summary := range list.Items {
		if summary.ConfigOnly || summary.Driver == "host" || summary.Driver == "null" {
			continue
		}
		result, err := e.api.NetworkInspect(ctx, summary.ID, client.NetworkInspectOptions{})
		if errdefs.IsNotFound(err) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("inspecting network %s: %w", summary.Name, err)
		}
		networks = append(networks, convert(result.Network, slices.Concat(fixed[summary.Name], fixed[summary.ID])))
	}
	slices.SortFunc(networks, func(a, b Network) int { return cmp.Compare(a.Name, b.Name) })
	return networks, nil
}

// fixedAddresses returns what containers, running or not, ask for by value, by
// the name or the id of the network.
func (e *Engine) fixedAddresses(ctx context.Context) (map[string][]netip.Addr, error) {
	list, err := e.api.ContainerList(ctx, client.ContainerListOptions{All: true})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's containers: %w", err)
	}
	fixed := map[string][]netip.Addr{}
	for _, c := range list.Items {
		if c.NetworkSettings == nil {
			continue
		}
		for name, endpoint := range c.NetworkSettings.Networks {
			if endpoint != nil && endpoint.IPAMConfig != nil {
				fixed[name] = append(fixed[name], endpoint.IPAMConfig.IPv4Address, endpoint.IPAMConfig.IPv6Address)
			}
		}
	}
	return fixed, nil
}

func convert(n network.Inspect, fixed []netip.Addr) Network {
	result := Network{
		ID: n.ID, Name: n.Name, Driver: n.Driver, IPAMDriver: cmp.Or(n.IPAM.Driver, BuiltInDriver), IPAMOptions: n.IPAM.Options,
		Swarm:   n.Scope == "swarm",
		Project: n.Labels["com.docker.compose.project"], Key: n.Labels["com.docker.compose.network"],
	}
	if n.Driver == "bridge" {
		result.Bridge = cmp.Or(n.Options["com.docker.network.bridge.name"], fmt.Sprintf("br-%.12s", n.ID))
	}
	var endpoints []netip.Prefix
	for _, endpoint := range n.Containers {
		endpoints = append(endpoints, endpoint.IPv4Address, endpoint.IPv6Address)
	}
	for _, config := range n.IPAM.Config {
		s := api.EngineSubnet{
			Network: n.Name, Bridge: result.Bridge, LAN: n.IPAM.Options["network-driver"] != "",
			Subnet: config.Subnet.Masked(), Range: config.IPRange, Gateway: config.Gateway,
		}
		for _, endpoint := range endpoints {
			if s.Subnet.Addr().IsUnspecified() && api.CouldBe(s.Subnet, endpoint) {
				s.Subnet = endpoint.Masked()
			}
			if s.Subnet.Contains(endpoint.Addr()) {
				s.InUse = append(s.InUse, endpoint.Addr())
			}
		}
		for _, aux := range config.AuxAddress {
			s.InUse, s.Fixed = append(s.InUse, aux), append(s.Fixed, aux)
		}
		for _, addr := range fixed {
			if s.Subnet.Contains(addr) {
				s.Fixed = append(s.Fixed, addr)
			}
		}
		if s.Subnet.IsValid() {
			result.Subnets = append(result.Subnets, s)
		}
	}
	return result
}
