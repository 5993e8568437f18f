package engine

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/internal/ranges"
)

// A Member is a container, running or not, with its place on one network.
type Member struct {
	ID      string `json:"id"`
	Name    string `json:"name"`
	Running bool   `json:"running"`
	// Key is the network's name or id, whichever the container knows it by.
	Key      string                   `json:"key"`
	Endpoint network.EndpointSettings `json:"endpoint"`
	// ChoseMAC says that the MAC address is the user's choice, or may be.
	ChoseMAC bool `json:"choseMAC"`

	Needs Needs `json:"-"`
}

// Needs are what a container has that cannot be changed while it exists, and bears on a network.
type Needs struct {
	// ID says that it can only start while the network has the id that it has now.
	ID bool
	// Bindings are the host addresses on which it publishes ports.
	Bindings []netip.Addr
	// Hosts are the addresses in its --dns and --add-host.
	Hosts []netip.Addr
	// RandomPorts says that the engine chooses some of its ports, anew with each endpoint.
	RandomPorts bool
	Labels      map[string]string
}

// Members returns a network's containers, in the order of their addresses.
func (e *Engine) Members(ctx context.Context, b Blueprint, all []Blueprint) (members []Member, _ error) {
	isID := func(reference string) bool {
		return reference != "" && strings.HasPrefix(b.ID, reference) && !slices.ContainsFunc(all, func(n Blueprint) bool { return n.Name == reference })
	}
	keyIn := func(networks map[string]*network.EndpointSettings) string {
		for _, key := range slices.Sorted(maps.Keys(networks)) {
			if networks[key] != nil && (key == b.Name || isID(key)) {
				return key
			}
		}
		return ""
	}
	wanted := func(c container.Summary) bool {
		// Between restarts, the list may lack a network that the container has.
		return c.State == container.StateRestarting || c.NetworkSettings != nil && keyIn(c.NetworkSettings.Networks) != ""
	}
	err := e.inspectEach(ctx, wanted, func(c container.InspectResponse) {
		if !isGoing(c) && keyIn(c.NetworkSettings.Networks) != "" {
			m := Member{ID: c.ID, Name: strings.TrimPrefix(c.Name, "/"), Running: c.State.Running, Key: keyIn(c.NetworkSettings.Networks), Needs: needsOf(c)}
			m.Endpoint, m.Needs.ID = *c.NetworkSettings.Networks[m.Key], e.since(docker25) && isID(string(c.HostConfig.NetworkMode))
			m.ChoseMAC = e.mayHaveChosenMAC(ctx, c, m)
			members = append(members, m)
		}
	})
	slices.SortStableFunc(members, func(a, b Member) int { return a.Endpoint.IPAddress.Compare(b.Endpoint.IPAddress) })
	return members, err
}

// mayHaveChosenMAC asks the older API, which alone says so, and only of a container's first network.
func (e *Engine) mayHaveChosenMAC(ctx context.Context, c container.InspectResponse, m Member) bool {
	if string(c.HostConfig.NetworkMode) != m.Key || !e.since(docker25) {
		return true
	}
	older, _, err := get[struct{ Config struct{ MacAddress string } }](ctx, e.direct, "/v"+docker25+"/containers/"+c.ID+"/json")
	return err != nil || older.Config.MacAddress != ""
}

// isGoing reports whether a container is past being connected to anything.
func isGoing(c container.InspectResponse) bool {
	return c.State == nil || c.Config == nil || c.HostConfig == nil || c.NetworkSettings == nil || c.State.Dead || c.State.Status == container.StateRemoving
}

func needsOf(c container.InspectResponse) Needs {
	needs := Needs{Hosts: slices.Clone(c.HostConfig.DNS), Labels: c.Config.Labels, RandomPorts: c.HostConfig.PublishAllPorts && len(c.Config.ExposedPorts) > 0}
	for _, entry := range c.HostConfig.ExtraHosts {
		if addr, err := netip.ParseAddr(entry[strings.IndexAny(entry, ":=")+1:]); err == nil {
			needs.Hosts = append(needs.Hosts, addr)
		}
	}
	for _, binding := range slices.Concat(slices.Collect(maps.Values(c.HostConfig.PortBindings))...) {
		port, _ := strconv.Atoi(binding.HostPort)
		needs.Bindings, needs.RandomPorts = append(needs.Bindings, binding.HostIP), needs.RandomPorts || port == 0
	}
	return needs
}

// Fixed returns the addresses that it asks for by value.
func (m Member) Fixed() []netip.Addr {
	return fixedIn(&m.Endpoint)
}

func fixedIn(endpoint *network.EndpointSettings) []netip.Addr {
	config := cmp.Or(endpoint.IPAMConfig, &network.EndpointIPAMConfig{})
	return slices.DeleteFunc([]netip.Addr{config.IPv4Address, config.IPv6Address}, func(addr netip.Addr) bool { return !addr.IsValid() })
}

// Has reports whether it has an address now.
func (m Member) Has(addr netip.Addr) bool {
	return m.Running && (addr == m.Endpoint.IPAddress || addr == m.Endpoint.GlobalIPv6Address)
}

// Shifted returns a copy whose fixed address is shifted.
func (m Member) Shifted(s ranges.Shift) Member {
	if config := m.Endpoint.IPAMConfig.Copy(); config != nil {
		config.IPv4Address, config.IPv6Address = s.Addr(config.IPv4Address), s.Addr(config.IPv6Address)
		m.Endpoint.IPAMConfig = config
	}
	return m
}

// Detach takes a container's endpoint off a network.
func (e *Engine) Detach(ctx context.Context, b Blueprint, m Member) error {
	if _, err := e.api.NetworkDisconnect(ctx, b.ID, client.NetworkDisconnectOptions{Container: m.ID}); err != nil {
		return fmt.Errorf("disconnecting container %s: %w", m.Name, err)
	}
	return nil
}

// Attach gives a container its place on a network, unless it has it or is gone.
func (e *Engine) Attach(ctx context.Context, b Blueprint, m Member) error {
	result, err := e.api.ContainerInspect(ctx, m.ID, client.ContainerInspectOptions{})
	c := result.Container
	if errdefs.IsNotFound(err) || err == nil && (isGoing(c) || m.isOn(b, c)) {
		return nil
	}
	if err == nil {
		for _, key := range slices.Compact([]string{m.Key, b.Name}) {
			// This fails for a container that is between restarts. Connecting then overwrites the entry.
			if c.NetworkSettings.Networks[key] != nil {
				_, _ = e.api.NetworkDisconnect(ctx, key, client.NetworkDisconnectOptions{Container: m.ID, Force: true})
			}
		}
		_, err = e.api.NetworkConnect(ctx, b.ID, client.NetworkConnectOptions{Container: m.ID, EndpointConfig: m.request(b)})
	}
	// Between restarts it gets an endpoint with no process, which an older engine keeps even if the
	// container is then removed. Only a start clears that, so its next one is brought forward.
	if err == nil && c.State.Restarting && !e.since(docker25) {
		_, err = e.api.ContainerRestart(ctx, m.ID, client.ContainerRestartOptions{})
	}
	if err != nil {
		return fmt.Errorf("connecting container %s: %w", m.Name, err)
	}
	return nil
}

// isOn reports whether the container has its place. One that was started while it had
// none has joined without its aliases.
func (m Member) isOn(b Blueprint, c container.InspectResponse) bool {
	now := c.NetworkSettings.Networks[b.Name]
	if now == nil || !slices.Equal(fixedIn(now), m.Fixed()) || slices.ContainsFunc(m.Endpoint.Aliases, func(alias string) bool { return !slices.Contains(now.Aliases, alias) }) {
		return false
	}
	if isUp(c.State.Status) {
		return now.NetworkID == b.ID && now.EndpointID != ""
	}
	return now.NetworkID == b.ID || now.NetworkID == "" // One that has never run goes by the name.
}

func (m Member) request(b Blueprint) *network.EndpointSettings {
	was := m.Endpoint
	request := &network.EndpointSettings{
		IPAMConfig: was.IPAMConfig, Links: was.Links, Aliases: was.Aliases, DriverOpts: was.DriverOpts, GwPriority: was.GwPriority,
	}
	if was.NetworkID != "" {
		request.NetworkID = b.ID // The engine does not fill it in for a stopped container, and Compose compares it.
	}
	// Back on the same bridge, a new MAC address would be unreachable until its neighbours forget the
	// old one. Before 28 one is made of the IPv4 address, and must not stay without that.
	if (m.ChoseMAC || was.NetworkID == b.ID) && !bytes.Equal(was.MacAddress, append([]byte{0x02, 0x42}, was.IPAddress.AsSlice()...)) {
		request.MacAddress = was.MacAddress
	}
	return request
}
