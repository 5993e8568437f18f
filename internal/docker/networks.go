package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/client"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
)

// ListNetworks returns all networks in one call, with nothing of their containers.
func (c *Client) ListNetworks(ctx context.Context) (Networks, error) {
	all, err := get[Networks](ctx, c, "/networks")
	// Every engine has "host" and "none". One that cannot read its store lists nothing.
	if err == nil && len(all) == 0 {
		err = errors.New("the list is empty")
	}
	for i := range all {
		c.complete(&all[i])
	}
	return all, doing(err, "listing Docker's networks")
}

// InspectNetwork returns one network with its endpoints. That costs dockerd time in proportion to all networks.
func (c *Client) InspectNetwork(ctx context.Context, id string) (Network, error) {
	n, err := get[Network](ctx, c, "/networks/"+url.PathEscape(id))
	c.complete(&n)
	for _, endpoint := range n.Containers {
		n.addInUse(endpoint.IPv4Address, endpoint.IPv6Address)
	}
	return n, doing(err, "inspecting network %.12s", id)
}

// complete fills in what follows from the engine's JSON.
func (c *Client) complete(n *Network) {
	if n.old = !c.since(docker28); n.Global() {
		n.granted = n.IPAM.Config
	}
	for _, config := range n.Configs() {
		auxiliary := slices.AppendSeq([]netip.Addr{}, maps.Values(config.AuxAddress))
		n.Subnets = append(n.Subnets, api.EngineSubnet{
			Network: n.Name, Bridge: n.Bridge(), LAN: n.IPAM.Options[ipam.DriverOption] != "", Overlay: n.Global(), Options: n.IPAM.Options,
			Subnet: config.Subnet, Range: config.IPRange, Gateway: config.Gateway, NoGateway: n.needsNoGateway(config.Subnet.Addr().Is6()),
			Auxiliary: auxiliary, InUse: slices.Clone(auxiliary), Fixed: slices.Clone(auxiliary),
		})
	}
}

// addInUse adds an endpoint's addresses, which may also show a subnet that the engine does not.
func (n *Network) addInUse(addresses ...netip.Prefix) {
	for i := range n.Subnets {
		s := &n.Subnets[i]
		for _, p := range addresses {
			if s.Subnet.Addr().IsUnspecified() && api.CouldBe(s.Subnet, p) {
				s.Subnet = p.Masked()
			}
			if s.Subnet.Contains(p.Addr()) {
				s.InUse = append(s.InUse, p.Addr())
			}
		}
	}
}

// addSettings adds a container's fixed addresses, and a gateway that only containers show.
func (n *Network) addSettings(endpoint *network.EndpointSettings) {
	for i := range n.Subnets {
		s := &n.Subnets[i]
		outside := func(addr netip.Addr) bool { return !s.Subnet.Contains(addr) }
		s.Gateway = cmp.Or(s.Gateway, cmp.Or(slices.DeleteFunc([]netip.Addr{endpoint.Gateway, endpoint.IPv6Gateway}, outside)...))
		s.Fixed = append(s.Fixed, slices.DeleteFunc(fixedIn(endpoint), outside)...)
	}
}

// Networks returns every network that holds addresses, with those that its containers show,
// sorted by name. It fails rather than leave out one that exists.
func (c *Client) Networks(ctx context.Context) (Networks, error) {
	return c.Inspected(ctx, func(Network) bool { return false })
}

// Inspected is Networks with every endpoint of the chosen ones, even one that has no container.
func (c *Client) Inspected(ctx context.Context, chosen func(Network) bool) (networks Networks, _ error) {
	all, err := c.ListNetworks(ctx)
	if err != nil {
		return nil, err
	}
	attached, err := c.attachments(ctx)
	if err != nil {
		return nil, err
	}
	for _, n := range all.Where(func(n Network) bool { return !n.ConfigOnly && n.Driver != "host" && n.Driver != "null" }) {
		// The list has the Swarm's record of a network, which lacks what a node has added.
		inspect := chosen(n) || n.Scope == "swarm" && !n.Global() || n.Global() && n.IPAMDriver() != BuiltInDriver && (n.Ingress || n.Enabled(true))
		if granted := n.granted; inspect {
			if n, err = c.InspectNetwork(ctx, n.ID); errdefs.IsNotFound(err) {
				continue
			} else if err != nil {
				return nil, err
			}
			n.granted = granted
		} else if n.Global() {
			for i := range n.Subnets {
				n.Subnets[i].Unlisted = 1 // The node's load balancer is no container.
			}
		}
		endpoints := slices.Concat(attached[n.Name], attached[n.ID])
		for _, e := range endpoints {
			if !inspect && e.up && e.NetworkID == n.ID {
				n.addInUse(netip.PrefixFrom(e.IPAddress, e.IPPrefixLen), netip.PrefixFrom(e.GlobalIPv6Address, e.GlobalIPv6PrefixLen))
			}
		}
		for _, e := range endpoints {
			n.addSettings(e.EndpointSettings)
		}
		networks = append(networks, n)
	}
	slices.SortFunc(networks, func(a, b Network) int { return cmp.Compare(a.Name, b.Name) })
	return networks, nil
}

// An attachment is a container's settings for one network.
type attachment struct {
	*network.EndpointSettings
	up bool // A container that is not may still show its last address.
}

// attachments returns those of all containers, by the name or the id of the network.
func (c *Client) attachments(ctx context.Context) (map[string][]attachment, error) {
	containers, err := c.containers(ctx)
	attached := map[string][]attachment{}
	for _, summary := range containers {
		for name, endpoint := range networksOf(summary) {
			if endpoint != nil {
				attached[name] = append(attached[name], attachment{endpoint, isUp(summary.State)})
			}
		}
	}
	return attached, err
}

// CreateNetwork creates a network, and returns its id.
func (c *Client) CreateNetwork(ctx context.Context, n Network) (string, error) {
	options := client.NetworkCreateOptions{
		Driver: n.Driver, IPAM: &network.IPAM{Driver: n.IPAM.Driver, Options: n.IPAM.Options},
		Internal: n.Internal, Attachable: n.Attachable, Options: n.Options, Labels: n.Labels,
	}
	for _, config := range n.IPAM.Config {
		options.IPAM.Config = append(options.IPAM.Config, network.IPAMConfig(config))
	}
	// A newer engine drops the option if it gets the field too.
	enable := func(option string, v6 bool) *bool {
		if _, given := n.Options[networkOption+option]; given && !n.old {
			return nil
		}
		return new(n.Enabled(v6))
	}
	n.old = !c.since(docker28)
	options.EnableIPv4, options.EnableIPv6 = enable("enable_ipv4", false), enable("enable_ipv6", true)
	created, err := c.api.NetworkCreate(ctx, n.Name, options)
	return created.ID, doing(err, "creating network %s", n.Name)
}

// StoreLabels keeps labels in a configuration network. That has no subnet, no interface and no
// containers, and 'docker network prune' spares it.
func (c *Client) StoreLabels(ctx context.Context, name string, labels map[string]string) error {
	_, err := c.api.NetworkCreate(ctx, name, client.NetworkCreateOptions{ConfigOnly: true, Labels: labels})
	return doing(err, "creating network %s", name)
}

// RemoveNetwork removes a network, unless it is gone already.
func (c *Client) RemoveNetwork(ctx context.Context, n Network) error {
	if _, err := c.call(ctx, http.MethodDelete, "/networks/"+url.PathEscape(n.ID)); !errdefs.IsNotFound(err) {
		return doing(err, "removing network %s", n.Name)
	}
	return nil
}

// Challenge reports whether the driver name leads to the plugin that issued
// token. It fails if the engine's answer does not say. See api.ChallengeOption.
func (c *Client) Challenge(ctx context.Context, driver string, token api.Token) (bool, error) {
	created, err := c.api.NetworkCreate(ctx, "safe-ipam-check-"+string(token), client.NetworkCreateOptions{
		Driver: "bridge",
		IPAM:   &network.IPAM{Driver: driver, Options: map[string]string{api.ChallengeOption: string(token)}},
	})
	if err == nil { // Some other driver has this name.
		_ = c.RemoveNetwork(context.WithoutCancel(ctx), Network{ID: created.ID})
		return false, nil
	}
	code := api.ParseTag(err.Error()).Code
	unknown := strings.Contains(err.Error(), fmt.Sprintf("plugin %q not found", driver)) || strings.Contains(err.Error(), "invalid ipam driver")
	if code == api.OwnChallenge || code == api.OtherChallenge || unknown {
		return code == api.OwnChallenge, nil
	}
	return false, doing(err, "asking Docker whether it uses this plugin")
}

// SwarmRecords returns what a Swarm holds of the driver that has these names, in these networks.
func (c *Client) SwarmRecords(ctx context.Context, networks Networks, drivers []string) (*api.SwarmRecords, error) {
	info, err := c.Info(ctx)
	if problem := info.SwarmProblem(); err != nil || problem != "" {
		return nil, cmp.Or(err, errors.New(problem))
	}
	records := &api.SwarmRecords{}
	if info.Swarm.ControlAvailable {
		result, err := c.api.NodeInspect(ctx, info.Swarm.NodeID, client.NodeInspectOptions{})
		if err != nil {
			return nil, err
		}
		records.Leader = result.Node.ManagerStatus != nil && result.Node.ManagerStatus.Leader
	}
	networks = networks.Where(func(n Network) bool { return n.Global() && n.IPAMDriver() != BuiltInDriver })
	if !records.Leader || len(networks) == 0 {
		return records, nil
	}
	uses, err := c.overlayUses(ctx)
	if err != nil {
		return nil, err
	}
	budget := 20_000 // ranges, so that the request stays within the driver's limit
	for _, n := range networks {
		use := uses[n.ID]
		for _, s := range n.granted {
			o := api.Overlay{Network: n.Name, Subnet: s.Subnet.Masked(), Range: s.IPRange, Nodes: info.Swarm.Nodes, Unsure: !slices.Contains(drivers, n.IPAMDriver())}
			if !n.Ingress { // That one is on every node.
				o.Nodes, o.Joined = len(use.nodes), use.joined()
			}
			if inUse := ranges.Of(use.addresses...).Take(o.Subnet).Prefixes(); len(inUse) > budget {
				o.Partial = true
			} else {
				o.InUse, budget = inUse, budget-len(inUse)
			}
			records.Overlays = append(records.Overlays, o)
		}
	}
	return records, nil
}

// An overlayUse is what services and tasks have of one network.
type overlayUse struct {
	addresses []netip.Prefix
	// nodes has those with a task, and since when one has been running there, if any is.
	nodes map[string]time.Time
}

// joined returns a time by which all those nodes had an address of their own, as a
// task needs in order to run.
func (u overlayUse) joined() (latest time.Time) {
	for _, since := range u.nodes {
		if since.IsZero() {
			return since
		}
		if since.After(latest) {
			latest = since
		}
	}
	return latest
}

func (u overlayUse) with(addresses ...netip.Prefix) overlayUse {
	for _, p := range addresses {
		u.addresses = append(u.addresses, ranges.Single(p.Addr()))
	}
	return u
}

func (u overlayUse) withTask(t swarm.Task) overlayUse {
	if t.NodeID == "" {
		return u
	}
	if u.nodes == nil {
		u.nodes = map[string]time.Time{}
	}
	since := u.nodes[t.NodeID]
	if began := lastChange(t); t.Status.State == swarm.TaskStateRunning && (since.IsZero() || began.Before(since)) {
		since = began
	}
	u.nodes[t.NodeID] = since
	return u
}

// lastChange returns when a task reached its state. That is by its node's clock, unless that is
// plainly wrong. The leader's own stamp moves on whenever the node reconnects, as after an upgrade.
func lastChange(t swarm.Task) time.Time {
	if at := t.Status.Timestamp; at.After(t.CreatedAt) && at.Before(t.UpdatedAt) {
		return at
	}
	return t.UpdatedAt
}

// overlayUses returns them by the network's id.
func (c *Client) overlayUses(ctx context.Context) (map[string]overlayUse, error) {
	services, err := c.api.ServiceList(ctx, client.ServiceListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing the Swarm's services: %w", err)
	}
	// A plain container on an overlay has a task too, which is listed only if it is asked for.
	tasks, err := c.api.TaskList(ctx, client.TaskListOptions{Filters: client.Filters{}.Add("runtime", "", "container", "attachment")})
	if err != nil {
		return nil, fmt.Errorf("listing the Swarm's tasks: %w", err)
	}
	uses := map[string]overlayUse{}
	for _, s := range services.Items {
		for _, vip := range s.Endpoint.VirtualIPs {
			uses[vip.NetworkID] = uses[vip.NetworkID].with(vip.Addr)
		}
	}
	ended := []swarm.TaskState{swarm.TaskStateComplete, swarm.TaskStateShutdown, swarm.TaskStateFailed, swarm.TaskStateRejected, swarm.TaskStateRemove, swarm.TaskStateOrphaned}
	for _, t := range tasks.Items {
		for _, a := range t.NetworksAttachments {
			if !slices.Contains(ended, t.Status.State) {
				uses[a.Network.ID] = uses[a.Network.ID].with(a.Addresses...).withTask(t)
			}
		}
	}
	return uses, nil
}

// RetryAllocations has a Swarm's leader try again whatever it could not allocate. It does so by itself only
// after five minutes, or when something is freed. So this makes and removes a network that has no subnet.
func (c *Client) RetryAllocations(ctx context.Context) error {
	const name = "safe-ipam-nudge" // Users see this name, and the manual gives it.
	_, err := c.api.NetworkCreate(ctx, name, client.NetworkCreateOptions{Driver: "bridge", Scope: "swarm"})
	if err == nil || errdefs.IsConflict(err) {
		err = c.RemoveNetwork(context.WithoutCancel(ctx), Network{ID: name, Name: name})
	}
	return doing(err, "having the Swarm try its allocations again")
}
