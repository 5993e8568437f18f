package engine

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"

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
	Bridge string
	// Global says that a Swarm's leader gives out its addresses. One that is made
	// from a configuration network gets them on each node, whatever its scope.
	Global  bool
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
	attached, err := e.attachments(ctx)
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
		networks = append(networks, e.convert(result.Network, slices.Concat(attached[summary.Name], attached[summary.ID])))
	}
	slices.SortFunc(networks, func(a, b Network) int { return cmp.Compare(a.Name, b.Name) })
	return networks, nil
}

// attachments returns the settings of containers, running or not, by the name or
// the id of the network.
func (e *Engine) attachments(ctx context.Context) (map[string][]*network.EndpointSettings, error) {
	list, err := e.api.ContainerList(ctx, client.ContainerListOptions{All: true})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's containers: %w", err)
	}
	attached := map[string][]*network.EndpointSettings{}
	for _, c := range list.Items {
		if c.NetworkSettings == nil {
			continue
		}
		for name, endpoint := range c.NetworkSettings.Networks {
			if endpoint != nil {
				attached[name] = append(attached[name], endpoint)
			}
		}
	}
	return attached, nil
}

func (e *Engine) convert(n network.Inspect, attached []*network.EndpointSettings) Network {
	result := Network{
		ID: n.ID, Name: n.Name, Driver: n.Driver, IPAMDriver: cmp.Or(n.IPAM.Driver, BuiltInDriver), IPAMOptions: n.IPAM.Options,
		Global:  n.Scope == "swarm" && n.ConfigFrom.Network == "",
		Project: n.Labels["com.docker.compose.project"], Key: n.Labels["com.docker.compose.network"],
	}
	if n.Driver == "bridge" {
		result.Bridge = cmp.Or(n.Options["com.docker.network.bridge.name"], fmt.Sprintf("br-%.12s", n.ID))
	}
	for _, config := range n.IPAM.Config {
		// Without --ipv6, an IPv6 subnet is recorded but never asked for.
		v6 := config.Subnet.Addr().Is6()
		if !config.Subnet.IsValid() || v6 && !n.EnableIPv6 {
			continue
		}
		s := api.EngineSubnet{
			Network: n.Name, Bridge: result.Bridge, LAN: n.IPAM.Options["network-driver"] != "", Options: n.IPAM.Options,
			Subnet: config.Subnet.Masked(), Range: config.IPRange, Gateway: config.Gateway, NoGateway: e.skipsGateways && needsNoGateway(n, v6),
			Auxiliary: slices.AppendSeq([]netip.Addr{}, maps.Values(config.AuxAddress)),
		}
		addEndpoints(&s, n)
		s.InUse, s.Fixed = append(s.InUse, s.Auxiliary...), slices.Clone(s.Auxiliary)
		addSettings(&s, attached)
		result.Subnets = append(result.Subnets, s)
	}
	return result
}

// needsNoGateway reports whether the network's driver has no use for a gateway.
func needsNoGateway(n network.Inspect, v6 bool) bool {
	const option = "com.docker.network.bridge."
	inhibited, _ := strconv.ParseBool(n.Options[option+"inhibit_ipv4"])
	switch {
	case n.Driver != "bridge":
		return n.Driver == "macvlan" || n.Driver == "ipvlan"
	case v6:
		return n.Options[option+"gateway_mode_ipv6"] == "isolated"
	}
	return n.Options[option+"gateway_mode_ipv4"] == "isolated" || inhibited && n.Internal
}

// addEndpoints adds the addresses in use, which may also show the subnet.
func addEndpoints(s *api.EngineSubnet, n network.Inspect) {
	for _, endpoint := range n.Containers {
		for _, p := range []netip.Prefix{endpoint.IPv4Address, endpoint.IPv6Address} {
			if s.Subnet.Addr().IsUnspecified() && api.CouldBe(s.Subnet, p) {
				s.Subnet = p.Masked()
			}
			if s.Subnet.Contains(p.Addr()) {
				s.InUse = append(s.InUse, p.Addr())
			}
		}
	}
}

// addSettings adds the fixed addresses, and a gateway that only containers show.
func addSettings(s *api.EngineSubnet, attached []*network.EndpointSettings) {
	inside := func(addrs ...netip.Addr) []netip.Addr {
		return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !s.Subnet.Contains(addr) })
	}
	for _, endpoint := range attached {
		s.Gateway = cmp.Or(append([]netip.Addr{s.Gateway}, inside(endpoint.Gateway, endpoint.IPv6Gateway)...)...)
		if endpoint.IPAMConfig != nil {
			s.Fixed = append(s.Fixed, inside(endpoint.IPAMConfig.IPv4Address, endpoint.IPAMConfig.IPv6Address)...)
		}
	}
}
