package engine

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/host"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/internal/ranges"
)

// A Blueprint is all that it takes to make a network again. Its JSON is the engine's own.
type Blueprint struct {
	network.Network
}

// Blueprints returns those of all networks.
func (e *Engine) Blueprints(ctx context.Context) (all []Blueprint, _ error) {
	list, err := e.listNetworks(ctx)
	for _, n := range list {
		all = append(all, Blueprint{n.Network})
	}
	return all, err
}

// Subnets returns those that are in use. Without --ipv6, an IPv6 subnet is only recorded.
func (b Blueprint) Subnets() (subnets []netip.Prefix) {
	for _, config := range b.IPAM.Config {
		if config.Subnet.Addr().Is4() || config.Subnet.IsValid() && b.EnableIPv6 {
			subnets = append(subnets, config.Subnet.Masked())
		}
	}
	return subnets
}

// Standalone reports whether it belongs to no Swarm and no configuration network.
func (b Blueprint) Standalone() bool {
	return b.Scope != "swarm" && b.ConfigFrom.Network == "" && b.Name != host.SwarmBridge
}

// Bridge returns its interface on the host.
func (b Blueprint) Bridge() string {
	return bridgeOf(b.ID, b.Options)
}

// Binding returns the host address on which its containers' ports are published, if it names one.
func (b Blueprint) Binding() netip.Addr {
	addr, _ := netip.ParseAddr(b.Options[bridgeOption+"host_binding_ipv4"])
	return addr
}

// Shifted returns a copy with a subnet, and all that lies in it, shifted.
func (b Blueprint) Shifted(s ranges.Shift) Blueprint {
	b.IPAM.Config = slices.Clone(b.IPAM.Config)
	for i, c := range b.IPAM.Config {
		if c.Subnet.Masked() != s.From {
			continue
		}
		c.Subnet, c.IPRange, c.Gateway, c.AuxAddress = s.To, s.Prefix(c.IPRange), s.Addr(c.Gateway), maps.Clone(c.AuxAddress)
		for name, addr := range c.AuxAddress {
			c.AuxAddress[name] = s.Addr(addr)
		}
		b.IPAM.Config[i] = c
	}
	return b
}

// Trial returns a network that can exist beside other, and is refused if this one would be.
func (b Blueprint) Trial(name string, other Blueprint) Blueprint {
	b.Name, b.Options, b.Labels = name, maps.Clone(b.Options), maps.Clone(b.Labels)
	b.IPAM.Config = slices.DeleteFunc(slices.Clone(b.IPAM.Config), func(c network.IPAMConfig) bool {
		return slices.ContainsFunc(other.Subnets(), c.Subnet.Overlaps)
	})
	if b.Options == nil {
		b.Options = map[string]string{}
	}
	delete(b.Labels, ComposeLabel+"project")
	delete(b.Options, bridgeOption+"name")
	delete(b.Options, networkOption+"enable_ipv6")
	b.EnableIPv6 = slices.ContainsFunc(b.Subnets(), func(p netip.Prefix) bool { return p.Addr().Is6() })
	if !slices.ContainsFunc(b.Subnets(), func(p netip.Prefix) bool { return p.Addr().Is4() }) {
		b.Options[bridgeOption+"inhibit_ipv4"] = "true" // Whichever subnet it is given, it then hides nothing.
	}
	return b
}

// Build creates a network, and returns its id.
func (e *Engine) Build(ctx context.Context, b Blueprint) (string, error) {
	// A newer engine drops the option if it gets the field too.
	enable := func(option string, on bool) *bool {
		if _, given := b.Options[networkOption+option]; given && e.since(docker28) {
			return nil
		}
		return &on
	}
	created, err := e.api.NetworkCreate(ctx, b.Name, client.NetworkCreateOptions{
		Driver: b.Driver, IPAM: &b.IPAM, Internal: b.Internal, Attachable: b.Attachable, Options: b.Options, Labels: b.Labels,
		EnableIPv4: enable("enable_ipv4", b.EnableIPv4 || !e.since(docker28)), EnableIPv6: enable("enable_ipv6", b.EnableIPv6),
	})
	if err != nil {
		return "", fmt.Errorf("creating network %s: %w", b.Name, err)
	}
	return created.ID, nil
}

// Keep stores labels in a configuration network. That has no subnet, no interface and no
// containers, and 'docker network prune' spares it.
func (e *Engine) Keep(ctx context.Context, name string, labels map[string]string) error {
	if _, err := e.api.NetworkCreate(ctx, name, client.NetworkCreateOptions{ConfigOnly: true, Labels: labels}); err != nil {
		return fmt.Errorf("creating network %s: %w", name, err)
	}
	return nil
}

// RemoveNetwork removes a network, unless it is gone already.
func (e *Engine) RemoveNetwork(ctx context.Context, b Blueprint) error {
	if _, err := e.api.NetworkRemove(ctx, b.ID, client.NetworkRemoveOptions{}); err != nil && !errdefs.IsNotFound(err) {
		return fmt.Errorf("removing network %s: %w", b.Name, err)
	}
	return nil
}

// Endpoints returns the names of a network's endpoints, by the id of their container if they have one.
func (e *Engine) Endpoints(ctx context.Context, b Blueprint) (map[string]string, error) {
	result, err := e.api.NetworkInspect(ctx, b.ID, client.NetworkInspectOptions{})
	if err != nil {
		return nil, fmt.Errorf("inspecting network %s: %w", b.Name, err)
	}
	names := map[string]string{}
	for id, endpoint := range result.Network.Containers {
		names[id] = endpoint.Name
	}
	return names, nil
}
