package docker

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/cidr"
)

// containers lists the containers on some networks, or all if none is given.
func (c *Client) containers(ctx context.Context, on ...Network) ([]container.Summary, error) {
	filters := client.Filters{}
	for _, n := range on {
		filters.Add("network", n.Name, n.ID)
	}
	list, err := c.api.ContainerList(ctx, client.ContainerListOptions{All: true, Filters: filters})
	return list.Items, doing(err, "listing Docker's containers")
}

func networksOf(ctr container.Summary) map[string]*network.EndpointSettings {
	return cmp.Or(ctr.NetworkSettings, &container.NetworkSettingsSummary{}).Networks
}

// inspectsAtOnce keeps a long list from taking the sum of its round trips.
const inspectsAtOnce = 4

// inspectEach inspects the wanted containers, and yields the containers that still exist in the order of the list.
func (c *Client) inspectEach(ctx context.Context, wanted func(container.Summary) bool, yield func(container.InspectResponse)) error {
	all, err := c.containers(ctx)
	if err != nil {
		return err
	}
	all = slices.DeleteFunc(all, func(ctr container.Summary) bool { return !wanted(ctr) })
	inspected := make([]*container.InspectResponse, len(all))
	var calls errgroup.Group
	calls.SetLimit(inspectsAtOnce)
	for i, ctr := range all {
		calls.Go(func() error {
			result, err := c.api.ContainerInspect(ctx, ctr.ID, client.ContainerInspectOptions{})
			if errdefs.IsNotFound(err) {
				return nil
			}
			inspected[i] = &result.Container
			return doing(err, "inspecting container %.12s", ctr.ID)
		})
	}
	if err := calls.Wait(); err != nil {
		return err
	}
	for _, ctr := range inspected {
		if ctr != nil {
			yield(*ctr)
		}
	}
	return nil
}

// Settle returns once dockerd has finished every start, stop, connect and
// disconnect that is under way, however slow it is. It holds a container's lock from
// before it asks the plugin until it has recorded the answer, and inspecting the
// container waits for that lock.
func (c *Client) Settle(ctx context.Context) error {
	return c.inspectEach(ctx, func(container.Summary) bool { return true }, func(container.InspectResponse) {})
}

// A FailedStart is a container that has a restart policy, and is down because its start failed.
// dockerd does not try such a start again.
type FailedStart struct {
	ID, Name string
	Created  time.Time
	HasRun   bool
	// UnlessStopped says that by its restart policy, a stop is for good.
	UnlessStopped bool
	// Error is dockerd's record of the failure.
	Error string
}

// FailedStarts returns such containers on the networks with these names, or with these modes.
func (c *Client) FailedStarts(ctx context.Context, networks []string) (found []FailedStart, _ error) {
	wanted := func(ctr container.Summary) bool {
		return !isUp(ctr.State) && slices.ContainsFunc(networks, func(name string) bool {
			return ctr.HostConfig.NetworkMode == name || networksOf(ctr)[name] != nil
		})
	}
	err := c.inspectEach(ctx, wanted, func(ctr container.InspectResponse) {
		if ctr.State == nil || ctr.HostConfig == nil || ctr.State.Running || ctr.State.Error == "" ||
			ctr.HostConfig.RestartPolicy.IsNone() {
			return
		}
		created, _ := time.Parse(time.RFC3339, ctr.Created)
		started, _ := time.Parse(time.RFC3339, ctr.State.StartedAt)
		found = append(found, FailedStart{
			ctr.ID, strings.TrimPrefix(ctr.Name, "/"), created, !started.IsZero(), ctr.HostConfig.RestartPolicy.IsUnlessStopped(),
			ctr.State.Error,
		})
	})
	return found, err
}

func isUp(state container.ContainerState) bool {
	return state == container.StateRunning || state == container.StatePaused
}

// RemoveEndpoint takes off a network an endpoint that is no container's.
func (c *Client) RemoveEndpoint(ctx context.Context, n Network, name string) error {
	_, err := c.api.NetworkDisconnect(ctx, n.ID, client.NetworkDisconnectOptions{Container: name, Force: true})
	return doing(err, "disconnecting %s", name)
}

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
	// MAC says that it has a chosen MAC address, which this dockerd would not give back.
	MAC bool
	// Bindings are the host addresses on which it publishes ports.
	Bindings []netip.Addr
	// RandomPorts says that dockerd chooses some of its ports, anew with each endpoint.
	RandomPorts bool
	// HostGateway says that one of its extra hosts has the address "host-gateway".
	HostGateway bool
	Labels      map[string]string
}

// Members returns a network's containers, in the order of their addresses.
func (c *Client) Members(ctx context.Context, n Network, all Networks) (members []Member, _ error) {
	isID := func(reference string) bool {
		return reference != "" && strings.HasPrefix(n.ID, reference) && len(all.Named(reference)) == 0
	}
	keyIn := func(networks map[string]*network.EndpointSettings) string {
		for _, key := range slices.Sorted(maps.Keys(networks)) {
			if networks[key] != nil && (key == n.Name || isID(key)) {
				return key
			}
		}
		return ""
	}
	wanted := func(ctr container.Summary) bool {
		// Between restarts, the list may lack a network that the container has.
		return ctr.State == container.StateRestarting || keyIn(networksOf(ctr)) != ""
	}
	err := c.inspectEach(ctx, wanted, func(ctr container.InspectResponse) {
		if !isGoing(ctr) && keyIn(ctr.NetworkSettings.Networks) != "" {
			m := Member{
				ID:      ctr.ID,
				Name:    strings.TrimPrefix(ctr.Name, "/"),
				Running: ctr.State.Running,
				Key:     keyIn(ctr.NetworkSettings.Networks),
				Needs:   needsOf(ctr),
			}
			m.Endpoint = *ctr.NetworkSettings.Networks[m.Key]
			m.Needs.ID = c.since(docker25) && isID(string(ctr.HostConfig.NetworkMode))
			c.findChosenMAC(ctx, ctr, &m)
			members = append(members, m)
		}
	})
	slices.SortStableFunc(members, func(a, b Member) int { return a.Endpoint.IPAddress.Compare(b.Endpoint.IPAddress) })
	return members, err
}

// findChosenMAC asks the older API, which alone says so, even of a stopped container, but only of its
// first network. On any other, only an address that dockerd would never make is sure to be chosen.
func (c *Client) findChosenMAC(ctx context.Context, ctr container.InspectResponse, m *Member) {
	m.ChoseMAC = true
	if !c.since(docker25) {
		return
	}
	const locallyAdministered = 0x02
	mac := m.Endpoint.MacAddress
	isChosen := func() bool {
		if !isUp(ctr.State.Status) || mac[0]&locallyAdministered == 0 {
			return true
		}
		mayBeRandom := c.since(docker28) && !bytes.HasPrefix(mac, derivedMAC())
		return !m.derivesMAC() && !mayBeRandom
	}
	sure := len(mac) > 0 && isChosen()
	if string(ctr.HostConfig.NetworkMode) == m.Key {
		older, err := get[struct {
			Config struct{ MacAddress network.HardwareAddr }
		}](ctx, c, "/v"+docker25+"/containers/"+ctr.ID+"/json")
		if err == nil {
			sure = len(older.Config.MacAddress) > 0
			m.ChoseMAC = sure
			if sure && len(mac) == 0 {
				m.Endpoint.MacAddress = older.Config.MacAddress
			}
		}
	}
	m.Needs.MAC = sure && !c.since(docker293)
}

// derivedMAC returns the start of a MAC address that is made of the IPv4 one, as before Docker 28.
// See https://github.com/moby/moby/pull/48808.
func derivedMAC() []byte {
	return []byte{0x02, 0x42}
}

func (m Member) derivesMAC() bool {
	return bytes.Equal(m.Endpoint.MacAddress, append(derivedMAC(), m.Endpoint.IPAddress.AsSlice()...))
}

// isGoing reports whether a container is past being connected to anything.
func isGoing(ctr container.InspectResponse) bool {
	isPartial := ctr.State == nil || ctr.Config == nil || ctr.HostConfig == nil || ctr.NetworkSettings == nil
	return isPartial || ctr.State.Dead || ctr.State.Status == container.StateRemoving
}

func needsOf(ctr container.InspectResponse) Needs {
	needs := Needs{Labels: ctr.Config.Labels, RandomPorts: ctr.HostConfig.PublishAllPorts && len(ctr.Config.ExposedPorts) > 0}
	needs.HostGateway = slices.ContainsFunc(ctr.HostConfig.ExtraHosts, func(entry string) bool {
		return strings.HasSuffix(entry, "host-gateway")
	})
	for _, binding := range slices.Concat(slices.Collect(maps.Values(ctr.HostConfig.PortBindings))...) {
		port, _ := strconv.Atoi(binding.HostPort)
		needs.Bindings = append(needs.Bindings, binding.HostIP)
		needs.RandomPorts = needs.RandomPorts || port == 0
	}
	return needs
}

// ContainerSettings are the parts of a container in which an address can be written.
type ContainerSettings struct {
	// Project is the Compose project that it belongs to, if any.
	Name, Project              string
	Env                        []string
	ExtraHosts, DNS, Published []netip.Addr
}

// ContainerSettings returns the settings of all containers, running or not.
func (c *Client) ContainerSettings(ctx context.Context) (all []ContainerSettings, _ error) {
	err := c.inspectEach(ctx, func(container.Summary) bool { return true }, func(ctr container.InspectResponse) {
		if isGoing(ctr) {
			return
		}
		s := ContainerSettings{
			Name:      strings.TrimPrefix(ctr.Name, "/"),
			Env:       ctr.Config.Env,
			DNS:       ctr.HostConfig.DNS,
			Published: needsOf(ctr).Bindings,
		}
		s.Project = ctr.Config.Labels[ComposeLabel+"project"]
		for _, entry := range ctr.HostConfig.ExtraHosts {
			if addr, err := netip.ParseAddr(entry[strings.IndexAny(entry, ":=")+1:]); err == nil {
				s.ExtraHosts = append(s.ExtraHosts, addr)
			}
		}
		all = append(all, s)
	})
	slices.SortFunc(all, func(a, b ContainerSettings) int { return cmp.Compare(a.Name, b.Name) })
	return all, err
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
func (m Member) Shifted(s cidr.Shift) Member {
	if config := m.Endpoint.IPAMConfig.Copy(); config != nil {
		config.IPv4Address = s.Addr(config.IPv4Address)
		config.IPv6Address = s.Addr(config.IPv6Address)
		m.Endpoint.IPAMConfig = config
	}
	return m
}

// Detach takes a container's endpoint off a network.
func (c *Client) Detach(ctx context.Context, n Network, m Member) error {
	_, err := c.api.NetworkDisconnect(ctx, n.ID, client.NetworkDisconnectOptions{Container: m.ID})
	return doing(err, "disconnecting container %s", m.Name)
}

// AttachIfUp connects a container to a further network, with no settings. It passes over one that is not up.
func (c *Client) AttachIfUp(ctx context.Context, n Network, m Member) (attached bool, _ error) {
	result, err := c.api.ContainerInspect(ctx, m.ID, client.ContainerInspectOptions{})
	if errdefs.IsNotFound(err) || err == nil && (isGoing(result.Container) || !isUp(result.Container.State.Status)) {
		return false, nil
	}
	if err == nil {
		_, err = c.api.NetworkConnect(ctx, n.ID, client.NetworkConnectOptions{Container: m.ID})
	}
	return err == nil, err
}

// LostSandboxFiles reports whether an error is about a container whose resolv.conf dockerd no longer finds.
// See https://github.com/moby/moby/issues/53089.
func LostSandboxFiles(err error) bool {
	return strings.Contains(err.Error(), "resolv.conf: no such file")
}

// Forget takes a network that is gone out of a container's settings, where it would keep the container from starting.
// It stays there if the container was stopped at the time, and may after a connect that has failed.
func (c *Client) Forget(ctx context.Context, networkName string, m Member) error {
	result, err := c.api.ContainerInspect(ctx, m.ID, client.ContainerInspectOptions{})
	if errdefs.IsNotFound(err) ||
		err == nil && (isGoing(result.Container) || result.Container.NetworkSettings.Networks[networkName] == nil) {
		return nil
	}
	if err == nil {
		_, err = c.api.NetworkDisconnect(ctx, networkName, client.NetworkDisconnectOptions{Container: m.ID, Force: true})
	}
	return doing(err, "taking network %s out of container %s", networkName, m.Name)
}

// Attach gives a container its place on a network, unless it has it or is gone.
func (c *Client) Attach(ctx context.Context, n Network, m Member) error {
	result, err := c.api.ContainerInspect(ctx, m.ID, client.ContainerInspectOptions{})
	ctr := result.Container
	if errdefs.IsNotFound(err) || err == nil && (isGoing(ctr) || m.isOn(n, ctr)) {
		return nil
	}
	if err == nil {
		for _, key := range slices.Compact([]string{m.Key, n.Name}) {
			// This fails for a container that is between restarts. Connecting then overwrites the entry.
			if ctr.NetworkSettings.Networks[key] != nil {
				_, _ = c.api.NetworkDisconnect(ctx, key, client.NetworkDisconnectOptions{Container: m.ID, Force: true})
			}
		}
		_, err = c.api.NetworkConnect(ctx, n.ID, client.NetworkConnectOptions{Container: m.ID, EndpointConfig: m.request(n)})
	}
	// Between restarts it gets an endpoint with no process, which an older dockerd keeps even if the
	// container is then removed. Only a start clears that, so its next one is brought forward.
	if err == nil && ctr.State.Restarting && !c.since(docker25) {
		_, err = c.api.ContainerRestart(ctx, m.ID, client.ContainerRestartOptions{})
	}
	return doing(err, "connecting container %s", m.Name)
}

// isOn reports whether the container has its place. One that was started while it had
// none has joined without its aliases.
func (m Member) isOn(n Network, ctr container.InspectResponse) bool {
	now := ctr.NetworkSettings.Networks[n.Name]
	if now == nil || !slices.Equal(fixedIn(now), m.Fixed()) || slices.ContainsFunc(m.Endpoint.Aliases, func(alias string) bool {
		return !slices.Contains(now.Aliases, alias)
	}) {
		return false
	}
	if isUp(ctr.State.Status) {
		return now.NetworkID == n.ID && now.EndpointID != ""
	}
	return now.NetworkID == n.ID || now.NetworkID == "" // One that has never run goes by the name.
}

func (m Member) request(n Network) *network.EndpointSettings {
	was := m.Endpoint
	request := &network.EndpointSettings{
		IPAMConfig: was.IPAMConfig,
		Links:      was.Links,
		Aliases:    was.Aliases,
		DriverOpts: was.DriverOpts,
		GwPriority: was.GwPriority,
	}
	if was.NetworkID != "" {
		request.NetworkID = n.ID // dockerd does not fill it in for a stopped container, and Compose compares it.
	}
	// Back on the same bridge, a new MAC address would be unreachable until its neighbours forget the
	// old one. Before 28 one is made of the IPv4 address, and must not stay without the address.
	if (m.ChoseMAC || was.NetworkID == n.ID) && !m.derivesMAC() {
		request.MacAddress = was.MacAddress
	}
	return request
}
