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

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
)

// ListNetworks returns all networks in one call, with nothing of their containers.
func (c *Client) ListNetworks(ctx context.Context) (Networks, error) {
	all, err := get[Networks](ctx, c, "/networks")
	// Every dockerd has "host" and "none". One that cannot read its store lists nothing.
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

// complete fills in what follows from dockerd's JSON.
func (c *Client) complete(n *Network) {
	n.old = !c.since(docker28)
	if n.Global() {
		n.granted = n.IPAM.Config
	}
	for _, config := range n.Configs() {
		auxiliary := slices.AppendSeq([]netip.Addr{}, maps.Values(config.AuxAddress))
		n.Subnets = append(n.Subnets, ipam.NetworkSubnet{
			Network:   n.Name,
			Bridge:    n.Bridge(),
			LAN:       n.IPAM.Options[ipam.DriverOption] != "",
			Overlay:   n.Global(),
			Options:   n.IPAM.Options,
			Subnet:    config.Subnet,
			Range:     config.IPRange,
			Gateway:   config.Gateway,
			NoGateway: c.asksForNoGateway(*n, config.Subnet.Addr().Is6()),
			Auxiliary: auxiliary,
			InUse:     slices.Clone(auxiliary),
			Fixed:     slices.Clone(auxiliary),
		})
	}
}

// asksForNoGateway reports whether dockerd does without one, since the network's driver has no use for it.
func (c *Client) asksForNoGateway(n Network, v6 bool) bool {
	switch {
	case n.old:
		return false
	case n.Driver == "macvlan" || n.Driver == "ipvlan":
		return c.since(docker29) || n.Internal || strings.HasPrefix(n.Options["ipvlan_mode"], "l3")
	}
	isInhibited := !v6 && n.option(bridgeOption+"inhibit_ipv4", false)
	return n.Driver == "bridge" && (n.isolated(v6) || n.Internal && isInhibited)
}

// addInUse adds an endpoint's addresses, which may also show a subnet that dockerd does not.
func (n *Network) addInUse(addresses ...netip.Prefix) {
	for i := range n.Subnets {
		s := &n.Subnets[i]
		for _, p := range addresses {
			if s.Subnet.Addr().IsUnspecified() && ipam.CouldBe(s.Subnet, p) {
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

// Networks returns every network that holds addresses, with the addresses that its containers show,
// sorted by name. It fails rather than leave out one that exists.
func (c *Client) Networks(ctx context.Context) (Networks, error) {
	return c.Inspected(ctx, func(Network) bool { return false })
}

// Inspected is Networks with every endpoint of the chosen ones, even one that has no container.
func (c *Client) Inspected(ctx context.Context, chosen func(Network) bool) (Networks, error) {
	listing, err := c.BeginListing(ctx)
	if err != nil {
		return nil, err
	}
	return listing.inspected(ctx, chosen)
}

// A Listing is dockerd's networks, while their containers are still being listed.
// Docker 29 takes about a millisecond for each container.
type Listing struct {
	// All is what ListNetworks returns.
	All         Networks
	client      *Client
	attachments <-chan job.Result[map[string][]attachment]
}

// BeginListing is the first half of Networks, for a caller who has other work to do meanwhile.
func (c *Client) BeginListing(ctx context.Context) (_ Listing, err error) {
	l := Listing{client: c, attachments: job.Go(func() (map[string][]attachment, error) { return c.attachments(ctx, nil) })}
	l.All, err = c.ListNetworks(ctx)
	return l, err
}

// WithContainers does for some entries of ListNetworks what Networks does for all.
// It costs nothing for the containers of the others.
func (c *Client) WithContainers(ctx context.Context, some Networks) (Networks, error) {
	l := Listing{All: some, client: c, attachments: job.Go(func() (map[string][]attachment, error) { return c.attachments(ctx, some) })}
	return l.Networks(ctx)
}

// Networks is the second half. It may be called once.
func (l Listing) Networks(ctx context.Context) (Networks, error) {
	return l.inspected(ctx, func(Network) bool { return false })
}

func (l Listing) inspected(ctx context.Context, chosen func(Network) bool) (networks Networks, _ error) {
	containers := <-l.attachments
	attached, err := containers.Value, containers.Err
	if err != nil {
		return nil, err
	}
	for _, n := range l.All.Addressed() {
		// The list has the Swarm's record of a network, which lacks what a node has added.
		isSwarmsLocal := n.Scope == "swarm" && !n.Global()
		isPluginsOverlay := n.Global() && n.IPAMDriver() != BuiltInDriver
		inspect := chosen(n) || isSwarmsLocal || isPluginsOverlay && (n.Ingress || n.Enabled(true))
		if granted := n.granted; inspect {
			n, err = l.client.InspectNetwork(ctx, n.ID)
			if errdefs.IsNotFound(err) {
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
			if !e.up {
				n.stopped++
			}
		}
		networks = append(networks, n)
	}
	return networks, nil
}

// An Endpoint is a container's place on one network, as far as a listing shows it.
type Endpoint struct {
	Container string
	Running   bool
	// Addresses holds the addresses that it has now, and Fixed the addresses that it asks for by value.
	Addresses, Fixed []netip.Addr
	Labels           map[string]string
}

// Endpoints returns the endpoints of one network, of stopped containers too.
// It costs nothing for the containers of other networks.
func (c *Client) Endpoints(ctx context.Context, n Network) (endpoints []Endpoint, _ error) {
	containers, err := c.containers(ctx, n)
	for _, summary := range containers {
		settings := cmp.Or(networksOf(summary)[n.Name], networksOf(summary)[n.ID])
		if settings == nil || len(summary.Names) == 0 {
			continue
		}
		// The others are links.
		name := slices.MinFunc(summary.Names, func(a, b string) int { return strings.Count(a, "/") - strings.Count(b, "/") })
		e := Endpoint{
			Container: strings.TrimPrefix(name, "/"),
			Running:   isUp(summary.State),
			Fixed:     fixedIn(settings),
			Labels:    summary.Labels,
		}
		if e.Running {
			e.Addresses = slices.DeleteFunc([]netip.Addr{settings.IPAddress, settings.GlobalIPv6Address},
				func(addr netip.Addr) bool { return !addr.IsValid() })
		}
		endpoints = append(endpoints, e)
	}
	return endpoints, err
}

// With returns a copy whose subnets have the addresses of these endpoints.
func (n Network) With(endpoints []Endpoint) Network {
	n.Subnets = slices.Clone(n.Subnets)
	for i := range n.Subnets {
		s := &n.Subnets[i]
		for _, e := range endpoints {
			s.InUse = slices.Concat(s.InUse, e.Addresses)
			s.Fixed = slices.Concat(s.Fixed, e.Fixed)
		}
		outside := func(addr netip.Addr) bool { return !s.Subnet.Contains(addr) }
		s.InUse = slices.DeleteFunc(s.InUse, outside)
		s.Fixed = slices.DeleteFunc(s.Fixed, outside)
	}
	return n
}

// LabelsWith returns its own labels, and then the labels of each endpoint's container.
func (n Network) LabelsWith(endpoints []Endpoint) []map[string]string {
	labels := []map[string]string{n.Labels}
	for _, e := range endpoints {
		labels = append(labels, e.Labels)
	}
	return labels
}

// An attachment is a container's settings for one network.
type attachment struct {
	*network.EndpointSettings
	up bool // A container that is not may still show its last address.
}

// attachments returns the attachments of the containers on some networks, or on any, by the name or the id of the network.
func (c *Client) attachments(ctx context.Context, on Networks) (map[string][]attachment, error) {
	containers, err := c.containers(ctx, on...)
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
		Driver:     n.Driver,
		IPAM:       &network.IPAM{Driver: n.IPAM.Driver, Options: n.IPAM.Options},
		Internal:   n.Internal,
		Attachable: n.Attachable,
		Options:    n.Options,
		Labels:     n.Labels,
	}
	for _, config := range n.IPAM.Config {
		options.IPAM.Config = append(options.IPAM.Config, network.IPAMConfig(config))
	}
	// A newer dockerd drops the option if it gets the field too.
	enable := func(option string, v6 bool) *bool {
		if _, given := n.Options[networkOption+option]; given && !n.old {
			return nil
		}
		return new(n.Enabled(v6))
	}
	n.old = !c.since(docker28)
	options.EnableIPv4 = enable("enable_ipv4", false)
	options.EnableIPv6 = enable("enable_ipv6", true)
	created, err := c.api.NetworkCreate(ctx, n.Name, options)
	return created.ID, doing(err, "creating network %s", n.Name)
}

// StoreLabels keeps labels in a configuration network. Such a network has no subnet, no interface and no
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
// token. It fails if dockerd's answer does not say. See api.ChallengeOption.
func (c *Client) Challenge(ctx context.Context, driver string, token repair.Token) (bool, error) {
	code, err := c.challenge(ctx, driver, token)
	return code == codes.OwnChallenge, err
}

// FindsDriver reports whether a name leads to any safe-ipam.
func (c *Client) FindsDriver(ctx context.Context, driver string) bool {
	code, _ := c.challenge(ctx, driver, "name")
	return code != ""
}

// challenge returns the code with which safe-ipam has answered, or none if the name leads elsewhere.
func (c *Client) challenge(ctx context.Context, driver string, token repair.Token) (codes.Code, error) {
	created, err := c.api.NetworkCreate(ctx, "safe-ipam-check-"+string(token), client.NetworkCreateOptions{
		Driver: "bridge",
		IPAM:   &network.IPAM{Driver: driver, Options: map[string]string{api.ChallengeOption: string(token)}},
	})
	if err == nil { // Some other driver has this name.
		_ = c.RemoveNetwork(context.WithoutCancel(ctx), Network{ID: created.ID})
		return "", nil
	}
	if code := codes.ParseTag(err.Error()).Code; code == codes.OwnChallenge || code == codes.OtherChallenge {
		return code, nil
	}
	if strings.Contains(err.Error(), fmt.Sprintf("plugin %q not found", driver)) || strings.Contains(err.Error(), "invalid ipam driver") {
		return "", nil
	}
	return "", doing(err, "asking Docker whether it uses this plugin")
}
