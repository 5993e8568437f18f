package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
)

// A Network is a Docker network that holds addresses.
type Network struct {
	ID, Name, Driver, IPAMDriver string
	IPAMOptions, Labels          map[string]string
	// Bridge is its interface on the host, if it has one.
	Bridge string
	// Global says that a Swarm's leader gives out its addresses. One of a local network driver,
	// or that is made from a configuration network, gets them on each node, whatever its scope.
	Global, Ingress bool
	Created         time.Time
	// Standalone says that it belongs to no Swarm and no configuration network.
	Standalone bool
	Subnets    []api.EngineSubnet
	// Project and Key name it in a Compose file, or a stack's.
	Project, Key string

	granted []Subnet // by a Swarm's leader
}

// Unallocated reports whether it waits for a Swarm's leader. It shows no driver until then.
func (n Network) Unallocated() bool {
	return n.Global && n.Driver == ""
}

// PluginSubnets returns the subnets of the networks that are not the built-in driver's.
func PluginSubnets(networks []Network) (subnets []api.EngineSubnet) {
	for _, n := range networks {
		if n.IPAMDriver != BuiltInDriver {
			subnets = append(subnets, n.Subnets...)
		}
	}
	return subnets
}

// AreHere reports whether the networks' bridges are among a host's links. One may come or
// go meanwhile, so it takes more than half of them to say no.
func AreHere(networks []Network, links []host.Link) bool {
	here, has := 0, map[string]bool{}
	for _, l := range links {
		has[l.Name] = true
	}
	for _, n := range networks {
		if has[n.Bridge] {
			here++
		} else if n.Bridge != "" {
			here--
		}
	}
	return here >= 0
}

// Occupied returns a pin on which Docker's own networks are in nobody's way, as for a pool of dockerd's.
func Occupied(networks []Network) (pin api.Pin) {
	for _, n := range networks {
		pin.Bridges = append(pin.Bridges, n.Bridge)
		for _, s := range n.Subnets {
			pin.Replaces = append(pin.Replaces, s.Subnet)
		}
	}
	return pin
}

// Networks returns every network with its addresses, sorted by name. It fails
// rather than leave out one that exists.
//
// The addresses are those that containers show. Only inspecting a network finds an
// endpoint without one, and that costs dockerd time in proportion to all networks.
func (e *Engine) Networks(ctx context.Context) ([]Network, error) {
	return e.Inspected(ctx, func(Network) bool { return false })
}

// Inspected is Networks with every endpoint of the chosen ones.
func (e *Engine) Inspected(ctx context.Context, chosen func(Network) bool) ([]Network, error) {
	list, err := e.listNetworks(ctx)
	if err != nil {
		return nil, err
	}
	attached, err := e.attachments(ctx)
	if err != nil {
		return nil, err
	}
	var networks []Network
	for _, summary := range list {
		if summary.ConfigOnly || summary.Driver == "host" || summary.Driver == "null" {
			continue
		}
		endpoints := slices.Concat(attached[summary.Name], attached[summary.ID])
		n := e.convert(summary.Network, listedAddresses(summary.ID, endpoints), endpoints)
		// The list has the Swarm's record of a network, which lacks what a node has added.
		if chosen(n) || summary.Scope == "swarm" && !n.Global || n.Global && n.IPAMDriver != BuiltInDriver && (n.Ingress || summary.EnableIPv6) {
			result, err := e.api.NetworkInspect(ctx, summary.ID, client.NetworkInspectOptions{})
			if errdefs.IsNotFound(err) {
				continue
			}
			if err != nil {
				return nil, fmt.Errorf("inspecting network %s: %w", summary.Name, err)
			}
			granted := n.granted
			n = e.convert(result.Network.Network, inspectedAddresses(result.Network), endpoints)
			n.granted = granted
		} else if n.Global {
			for i := range n.Subnets {
				n.Subnets[i].Unlisted = 1 // The node's load balancer is no container.
			}
		}
		networks = append(networks, n)
	}
	slices.SortFunc(networks, func(a, b Network) int { return cmp.Compare(a.Name, b.Name) })
	return networks, nil
}

func (e *Engine) listNetworks(ctx context.Context) ([]network.Summary, error) {
	list, err := e.api.NetworkList(ctx, client.NetworkListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's networks: %w", err)
	}
	// Every engine has "host" and "none". One that cannot read its store lists nothing.
	if len(list.Items) == 0 {
		return nil, errors.New("listing Docker's networks: the list is empty")
	}
	return list.Items, nil
}

// Using returns the names of the networks, configuration networks too, that name
// one of these IPAM drivers.
func (e *Engine) Using(ctx context.Context, drivers ...string) (names []string, _ error) {
	list, err := e.listNetworks(ctx)
	for _, n := range list {
		if slices.Contains(drivers, n.IPAM.Driver) {
			names = append(names, n.Name)
		}
	}
	slices.Sort(names)
	return names, err
}

// An attachment is a container's settings for one network.
type attachment struct {
	*network.EndpointSettings
	up bool // A container that is not may still show its last address.
}

// attachments returns those of all containers, by the name or the id of the network.
func (e *Engine) attachments(ctx context.Context) (map[string][]attachment, error) {
	containers, err := e.containers(ctx)
	attached := map[string][]attachment{}
	for _, c := range containers {
		if c.NetworkSettings == nil {
			continue
		}
		for name, endpoint := range c.NetworkSettings.Networks {
			if endpoint != nil {
				attached[name] = append(attached[name], attachment{endpoint, isUp(c.State)})
			}
		}
	}
	return attached, err
}

func listedAddresses(networkID string, attached []attachment) (addresses []netip.Prefix) {
	for _, a := range attached {
		if a.up && a.NetworkID == networkID {
			addresses = append(addresses, netip.PrefixFrom(a.IPAddress, a.IPPrefixLen), netip.PrefixFrom(a.GlobalIPv6Address, a.GlobalIPv6PrefixLen))
		}
	}
	return addresses
}

func inspectedAddresses(n network.Inspect) (addresses []netip.Prefix) {
	for _, endpoint := range n.Containers {
		addresses = append(addresses, endpoint.IPv4Address, endpoint.IPv6Address)
	}
	return addresses
}

func (e *Engine) convert(n network.Network, addresses []netip.Prefix, attached []attachment) Network {
	result := Network{
		ID: n.ID, Name: n.Name, Driver: n.Driver, IPAMDriver: cmp.Or(n.IPAM.Driver, BuiltInDriver), IPAMOptions: n.IPAM.Options, Labels: n.Labels,
		Global:  n.Scope == "swarm" && n.ConfigFrom.Network == "" && !slices.Contains([]string{"bridge", "macvlan", "ipvlan"}, n.Driver),
		Ingress: n.Ingress, Created: n.Created, Standalone: Blueprint{n}.Standalone(),
		Project: n.Labels[ComposeLabel+"project"], Key: n.Labels[ComposeLabel+"network"],
	}
	if stack := n.Labels[StackLabel]; stack != "" {
		result.Project, result.Key = stack, strings.TrimPrefix(n.Name, stack+"_")
	}
	if n.Driver == "bridge" {
		result.Bridge = bridgeOf(n.ID, n.Options)
	}
	for _, config := range n.IPAM.Config {
		if result.Global && config.Subnet.IsValid() {
			result.granted = append(result.granted, Subnet{Subnet: config.Subnet.Masked(), Range: config.IPRange})
		}
		// Without --ipv6, an IPv6 subnet is recorded but never asked for on a node.
		v6 := config.Subnet.Addr().Is6()
		if !config.Subnet.IsValid() || v6 && !n.EnableIPv6 {
			continue
		}
		s := api.EngineSubnet{
			Network: n.Name, Bridge: result.Bridge, LAN: n.IPAM.Options["network-driver"] != "", Overlay: result.Global, Options: n.IPAM.Options,
			Subnet: config.Subnet.Masked(), Range: config.IPRange, Gateway: config.Gateway, NoGateway: e.since(docker28) && needsNoGateway(n, v6),
			Auxiliary: slices.AppendSeq([]netip.Addr{}, maps.Values(config.AuxAddress)),
		}
		addEndpoints(&s, addresses)
		s.InUse, s.Fixed = append(s.InUse, s.Auxiliary...), slices.Clone(s.Auxiliary)
		addSettings(&s, attached)
		result.Subnets = append(result.Subnets, s)
	}
	return result
}

func bridgeOf(id string, options map[string]string) string {
	return cmp.Or(options[bridgeOption+"name"], fmt.Sprintf("br-%.12s", id))
}

// needsNoGateway reports whether the network's driver has no use for a gateway.
func needsNoGateway(n network.Network, v6 bool) bool {
	inhibited, _ := strconv.ParseBool(n.Options[bridgeOption+"inhibit_ipv4"])
	switch {
	case n.Driver != "bridge":
		return n.Driver == "macvlan" || n.Driver == "ipvlan"
	case v6:
		return n.Options[bridgeOption+"gateway_mode_ipv6"] == "isolated"
	}
	return n.Options[bridgeOption+"gateway_mode_ipv4"] == "isolated" || inhibited && n.Internal
}

// addEndpoints adds the addresses in use, which may also show the subnet.
func addEndpoints(s *api.EngineSubnet, addresses []netip.Prefix) {
	for _, p := range addresses {
		if s.Subnet.Addr().IsUnspecified() && api.CouldBe(s.Subnet, p) {
			s.Subnet = p.Masked()
		}
		if s.Subnet.Contains(p.Addr()) {
			s.InUse = append(s.InUse, p.Addr())
		}
	}
}

// addSettings adds the fixed addresses, and a gateway that only containers show.
func addSettings(s *api.EngineSubnet, attached []attachment) {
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
