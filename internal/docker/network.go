package docker

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client/pkg/versions"
	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam"
)

// The starts of the names of options and labels.
const (
	networkOption = "com.docker.network."
	bridgeOption  = networkOption + "bridge."
	ComposeLabel  = "com.docker.compose."
	// StackLabel names the stack that a network belongs to.
	StackLabel = "com.docker.stack.namespace"
)

// A Network is a Docker network, whether it exists or is only asked for. Its JSON is
// dockerd's, which has the same keys in a create request and in a listing.
type Network struct {
	ID                                        string `json:"Id"`
	Name, Driver, Scope                       string
	Created                                   time.Time
	EnableIPv4, EnableIPv6                    *bool
	Internal, Attachable, Ingress, ConfigOnly bool
	ConfigFrom                                struct{ Network string }
	IPAM                                      struct {
		Driver  string
		Options map[string]string
		Config  []IPAMConfig
	}
	Options, Labels map[string]string
	// Containers holds the endpoints of a network that has been inspected.
	Containers map[string]network.EndpointResource `json:",omitempty"`

	// Subnets holds the subnets of a network that exists, with as much of their use as was asked for.
	Subnets []ipam.NetworkSubnet `json:"-"`

	granted []IPAMConfig // by a Swarm's leader
	stopped int          // of its containers
	old     bool         // dockerd is older than Docker 28.
}

// An IPAMConfig is one entry of a network's IPAM configuration.
type IPAMConfig network.IPAMConfig

// UnmarshalJSON leaves invalid what it cannot read. Docker 20.10 gives "fd00::1/64" and "<nil>" as gateways.
func (c *IPAMConfig) UnmarshalJSON(b []byte) error {
	var given struct {
		Subnet, IPRange, Gateway string
		AuxiliaryAddresses       map[string]string
	}
	err := json.Unmarshal(b, &given)
	*c = IPAMConfig{
		Subnet:     parseCIDR(given.Subnet),
		IPRange:    parseCIDR(given.IPRange),
		Gateway:    parseAddr(given.Gateway),
		AuxAddress: map[string]netip.Addr{},
	}
	for name, addr := range given.AuxiliaryAddresses {
		c.AuxAddress[name] = parseAddr(addr)
	}
	return err
}

// HostAddress returns the address that a bridge gets: the gateway, or else the first that is given out.
func (c IPAMConfig) HostAddress() netip.Addr {
	first := cmp.Or(c.IPRange, c.Subnet).Masked().Addr()
	if first == c.Subnet.Masked().Addr() {
		first = first.Next()
	}
	return cmp.Or(c.Gateway, first)
}

// parseCIDR takes all that any dockerd does: host bits, a padded length, IPv4 written as IPv6.
func parseCIDR(s string) netip.Prefix {
	ip, subnet, err := net.ParseCIDR(s)
	if err != nil {
		return netip.Prefix{}
	}
	addr, _ := netipx.FromStdIP(ip)
	ones, bits := subnet.Mask.Size()
	return netip.PrefixFrom(addr, ones-(bits-addr.BitLen()))
}

func parseAddr(s string) netip.Addr {
	s, _, _ = strings.Cut(s, "/")
	addr, _ := netip.ParseAddr(s)
	return addr.Unmap()
}

// ReadCreate reads a create request as dockerd does: its first JSON value, with keys in
// any case. Version is the API version in its path, if it has one.
func ReadCreate(body []byte, version string) (n Network, ok bool) {
	err := json.NewDecoder(bytes.NewReader(body)).Decode(&n) // Its message may quote the body.
	n.ID = ""
	if version != "" && versions.LessThan(version, docker28) {
		n.EnableIPv4 = nil
	}
	return n, err == nil
}

// IPAMDriver returns the name of its IPAM driver.
func (n Network) IPAMDriver() string {
	return cmp.Or(n.IPAM.Driver, BuiltInDriver)
}

// Ours reports whether it names safe-ipam, with or without a registry and a tag.
func (n Network) Ours() bool {
	return bareName(n.IPAM.Driver) == DriverName
}

// Bridge returns its interface on the host, if it has one.
func (n Network) Bridge() string {
	if n.Driver != "bridge" {
		return ""
	}
	return cmp.Or(n.NamedBridge(), "br-"+n.ID[:min(len(n.ID), 12)])
}

// NamedBridge returns the interface that it asks for by name, if it does.
func (n Network) NamedBridge() string {
	return n.Options[bridgeOption+"name"]
}

// Binding returns the host address on which its containers' ports are published, if it names one.
func (n Network) Binding() netip.Addr {
	return parseAddr(n.Options[bridgeOption+"host_binding_ipv4"])
}

// IsOverlay reports whether it has Swarm's network driver.
func (n Network) IsOverlay() bool {
	return n.Driver == "overlay" && !n.ConfigOnly
}

// Global reports whether a Swarm's leader gives out its addresses. One of a local network driver,
// or that is made from a configuration network, gets them on each node, whatever its scope.
func (n Network) Global() bool {
	return n.Scope == "swarm" && n.ConfigFrom.Network == "" && !slices.Contains([]string{"bridge", "macvlan", "ipvlan"}, n.Driver)
}

// Unallocated reports whether it waits for a Swarm's leader. It shows no driver until then.
func (n Network) Unallocated() bool {
	return n.Global() && n.Driver == ""
}

// ComposeKey returns the project or the stack that it belongs to, and its key in their file.
func (n Network) ComposeKey() (project, key string) {
	if stack := n.Labels[StackLabel]; stack != "" {
		return stack, strings.TrimPrefix(n.Name, stack+"_")
	}
	return n.Labels[ComposeLabel+"project"], n.Labels[ComposeLabel+"network"]
}

// PinOptions returns the options by which its subnets are judged. Most of another IPAM driver's
// are that driver's business. There a label can stand in for allow-overlap, and so it can
// for an overlay, since a stack file can hold no option.
func (n Network) PinOptions() map[string]string {
	options := map[string]string{}
	isTrue := func(value string) bool {
		on, _ := strconv.ParseBool(strings.TrimSpace(value))
		return on
	}
	if isTrue(n.IPAM.Options[ipam.OverlapOption]) || isTrue(n.Labels[ipam.OverlapLabel]) && (!n.Ours() || n.IsOverlay()) {
		options[ipam.OverlapOption] = "true"
	}
	for name, value := range n.IPAM.Options {
		if n.Ours() || name == ipam.DriverOption {
			options[name] = value
		}
	}
	return options
}

// Pin returns the question about one subnet of a network that is yet to be made. It leaves out the
// address range, with which no two bridges can share a subnet. Safe-ipam's own driver is told of no bridge.
func (n Network) Pin(c IPAMConfig) ipam.Pin {
	pin := ipam.Pin{Subnet: c.Subnet.String(), Options: n.PinOptions()}
	if !n.Ours() {
		pin.Bridge = n.NamedBridge()
		pin.Gateway = c.HostAddress()
	}
	return pin
}

// Enabled reports whether it has addresses of a family.
func (n Network) Enabled(v6 bool) bool {
	switch {
	case n.old:
		return !v6 || n.EnableIPv6 != nil && *n.EnableIPv6
	case v6:
		return *cmp.Or(n.EnableIPv6, new(n.option(networkOption+"enable_ipv6", false)))
	}
	return *cmp.Or(n.EnableIPv4, new(n.option(networkOption+"enable_ipv4", true)))
}

func (n Network) option(name string, otherwise bool) bool {
	if value, err := strconv.ParseBool(n.Options[name]); err == nil {
		return value
	}
	return otherwise
}

// Configs returns the entries of its IPAM configuration that are in use, with no host bits.
// Without --ipv6, an IPv6 subnet is recorded but never asked for on a node.
func (n Network) Configs() (configs []IPAMConfig) {
	for _, c := range n.IPAM.Config {
		c.Subnet = c.Subnet.Masked()
		if c.Subnet.Addr().Is4() || c.Subnet.IsValid() && n.Enabled(true) {
			configs = append(configs, c)
		}
	}
	return configs
}

// Prefixes returns the subnets of its IPAM configurations.
func (n Network) Prefixes() []netip.Prefix {
	return prefixes(n.Configs())
}

func prefixes(configs []IPAMConfig) (subnets []netip.Prefix) {
	for _, c := range configs {
		if c.Subnet.IsValid() {
			subnets = append(subnets, c.Subnet.Masked())
		}
	}
	return subnets
}

// Addresses returns the addresses that the host and the containers have in it, or ask for.
func (n Network) Addresses() (all []netip.Addr) {
	for _, c := range n.Configs() {
		all = append(all, c.HostAddress())
	}
	for _, s := range n.Subnets {
		all = append(all, s.Addresses()...)
	}
	return all
}

// IsBridge reports whether it is a bridge network. No other kind is known to put a route on the host.
func (n Network) IsBridge() bool {
	return cmp.Or(n.Driver, "bridge") == "bridge" && !n.ConfigOnly
}

// IsForeignBridge reports whether it is one whose subnets safe-ipam's driver may not judge in words of its own:
// it names another, Swarm drops the one that it names, or on a Swarm's node it is asked for in Swarm's very words.
func (n Network) IsForeignBridge() bool {
	hasGateway := func(c IPAMConfig) bool { return c.Gateway.IsValid() }
	looksLikeOverlay := n.IPAM.Driver != DriverName && n.IPAM.Options == nil && slices.ContainsFunc(n.IPAM.Config, hasGateway)
	return n.IsBridge() && (!n.Ours() || n.Scope == "swarm" || looksLikeOverlay)
}

// Routes reports whether it gives the host an address of a family, and with it a route.
func (n Network) Routes(v6 bool) bool {
	isInhibited := !v6 && n.option(bridgeOption+"inhibit_ipv4", false)
	return n.IsBridge() && n.Enabled(v6) && !n.isolated(v6) && !isInhibited
}

func (n Network) isolated(v6 bool) bool {
	if v6 {
		return !n.old && n.Options[bridgeOption+"gateway_mode_ipv6"] == "isolated"
	}
	return !n.old && n.Options[bridgeOption+"gateway_mode_ipv4"] == "isolated"
}

// ForeignPins returns the pinned subnets that a foreign bridge network puts in the host's routing table.
func (n Network) ForeignPins() []IPAMConfig {
	return slices.DeleteFunc(n.Configs(), func(c IPAMConfig) bool {
		return !n.IsForeignBridge() || !n.Routes(c.Subnet.Addr().Is6()) || c.Subnet.Addr().IsUnspecified()
	})
}

// Shifted returns a copy with a subnet, and all that lies in it, shifted.
func (n Network) Shifted(s cidr.Shift) Network {
	n.IPAM.Config = slices.Clone(n.IPAM.Config)
	for i, c := range n.IPAM.Config {
		if c.Subnet.Masked() != s.From {
			continue
		}
		c.Subnet = s.To
		c.IPRange = s.Prefix(c.IPRange)
		c.Gateway = s.Addr(c.Gateway)
		c.AuxAddress = maps.Clone(c.AuxAddress)
		for name, addr := range c.AuxAddress {
			c.AuxAddress[name] = s.Addr(addr)
		}
		n.IPAM.Config[i] = c
	}
	return n
}

// LikelyNextAddresses returns the addresses that its stopped containers would get if they all started now, and
// so have probably had.
func (n Network) LikelyNextAddresses() (next []netip.Addr) {
	for _, s := range n.Subnets {
		taken, left := s.Addresses(), n.stopped
		for addr := cmp.Or(s.Range, s.Subnet).Masked().Addr().Next(); left > 0 && s.Subnet.Contains(addr); addr = addr.Next() {
			if !slices.Contains(taken, addr) {
				next = append(next, addr)
				left--
			}
		}
	}
	return next
}

// Trial returns a network that can exist beside other, and is refused if this one would be.
func (n Network) Trial(name string, other Network) Network {
	options := map[string]string{}
	maps.Copy(options, n.Options)
	n.Name = name
	n.Options = options
	n.Labels = maps.Clone(n.Labels)
	n.Internal = true // A container that joins it keeps its default route, and so its published ports.
	n.IPAM.Config = slices.DeleteFunc(slices.Clone(n.IPAM.Config), func(c IPAMConfig) bool {
		return slices.ContainsFunc(other.Prefixes(), c.Subnet.Overlaps)
	})
	for i := range n.IPAM.Config {
		n.IPAM.Config[i].IPRange = netip.Prefix{} // It may have no room for the containers that have fixed addresses.
	}
	delete(n.Labels, ComposeLabel+"project")
	delete(n.Options, bridgeOption+"name")
	delete(n.Options, networkOption+"enable_ipv6")
	n.EnableIPv6 = new(slices.ContainsFunc(n.Prefixes(), func(p netip.Prefix) bool { return p.Addr().Is6() }))
	if !slices.ContainsFunc(n.Prefixes(), func(p netip.Prefix) bool { return p.Addr().Is4() }) {
		n.Options[bridgeOption+"inhibit_ipv4"] = "true" // Whichever subnet it is given, it then hides nothing.
	}
	return n
}

// IsNearlyFull reports whether one of its subnets is, and no other would give a container its address.
// Safe-ipam's driver cannot move on to a second.
func (n Network) IsNearlyFull(subnet ipam.NetworkSubnet) bool {
	return subnet.IsNearlyFull() && (n.Ours() || !slices.ContainsFunc(n.Subnets, func(other ipam.NetworkSubnet) bool {
		return other.Subnet.Addr().Is4() == subnet.Subnet.Addr().Is4() && !other.IsNearlyFull()
	}))
}

// Title names it with its project, for use inside a sentence.
func (n Network) Title() string {
	if project, _ := n.ComposeKey(); project != "" {
		return fmt.Sprintf("network %s of project %s", n.Name, project)
	}
	return "network " + n.Name
}
