package engine

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"

	"github.com/moby/moby/client/pkg/versions"
	"go4.org/netipx"
)

// The starts of the names of options and labels.
const (
	networkOption = "com.docker.network."
	bridgeOption  = networkOption + "bridge."
	ComposeLabel  = "com.docker.compose."
)

// A Spec is a network in the engine's JSON, which has the same keys in a create request and
// in a listing. Addresses stay text, for the client's types take less than Docker 20.10 does.
type Spec struct {
	ID                     string
	Name, Driver, Scope    string
	EnableIPv4, EnableIPv6 *bool
	ConfigOnly             bool
	ConfigFrom             struct{ Network string }
	IPAM                   struct {
		Driver  string
		Options map[string]string
		Config  []struct{ Subnet, IPRange, Gateway string }
	}
	Options, Labels map[string]string

	old bool // The engine is older than Docker 28.
}

// ReadCreate reads a create request as the engine does: its first JSON value, with keys in
// any case. Version is the API version in its path, if it has one.
func ReadCreate(body []byte, version string) (s Spec, ok bool) {
	err := json.NewDecoder(bytes.NewReader(body)).Decode(&s) // Its message may quote the body.
	if s.ID = ""; version != "" && versions.LessThan(version, docker28) {
		s.EnableIPv4 = nil
	}
	return s, err == nil
}

// ReadInit reads the request of docker swarm init, and returns the pools that Swarm's own
// driver would get. It is not new if it is unreadable, or recovers a Swarm that exists.
func ReadInit(body []byte) (pools []netip.Prefix, isNew bool) {
	var request struct {
		DefaultAddrPool []string
		ForceNewCluster bool
	}
	err := json.NewDecoder(bytes.NewReader(body)).Decode(&request)
	for _, pool := range request.DefaultAddrPool {
		pools = append(pools, parseCIDR(strings.TrimSpace(pool)))
	}
	return SwarmPools(pools), err == nil && !request.ForceNewCluster && !slices.Contains(pools, netip.Prefix{})
}

// IsForeignBridge reports whether it is a bridge network whose subnets safe-ipam's driver
// may not judge. No other kind is known to put a route on the host.
func (s Spec) IsForeignBridge() bool {
	return cmp.Or(s.Driver, "bridge") == "bridge" && !s.ConfigOnly && (!NamesPlugin(s.IPAM.Driver) || s.passesForOverlay())
}

// passesForOverlay reports whether the driver, on a Swarm's node, would be asked in the very words of Swarm.
func (s Spec) passesForOverlay() bool {
	return s.IPAM.Driver != DriverName && s.IPAM.Options == nil && slices.ContainsFunc(s.Subnets(), func(entry Subnet) bool { return entry.Gateway.IsValid() })
}

// IsOverlay reports whether it is a Swarm's.
func (s Spec) IsOverlay() bool {
	return s.Driver == "overlay" && !s.ConfigOnly
}

// NamedBridge returns the interface that it asks for by name, if it does.
func (s Spec) NamedBridge() string {
	return s.Options[bridgeOption+"name"]
}

// Bridge returns the interface of a bridge network that exists.
func (s Spec) Bridge() string {
	return bridgeOf(s.ID, s.Options)
}

func (s Spec) builtIn() bool {
	return cmp.Or(s.IPAM.Driver, BuiltInDriver) == BuiltInDriver
}

// A Subnet is an entry of a network's IPAM configuration. Range and Gateway may be invalid.
type Subnet struct {
	Subnet, Range netip.Prefix
	Gateway       netip.Addr
}

// Subnets returns those that can be read.
func (s Spec) Subnets() (subnets []Subnet) {
	for _, config := range s.IPAM.Config {
		gateway, _ := netip.ParseAddr(config.Gateway)
		if subnet := parseCIDR(config.Subnet); subnet.IsValid() {
			subnets = append(subnets, Subnet{subnet, parseCIDR(config.IPRange), gateway.Unmap()})
		}
	}
	return subnets
}

// parseCIDR takes all that any engine does: host bits, a padded length, IPv4 written as IPv6.
func parseCIDR(s string) netip.Prefix {
	_, subnet, err := net.ParseCIDR(s)
	if err != nil {
		return netip.Prefix{}
	}
	if ones, bits := subnet.Mask.Size(); bits == 128 && subnet.IP.To4() != nil {
		subnet.Mask = net.CIDRMask(ones-96, 32)
	}
	p, _ := netipx.FromStdIPNet(subnet)
	return p
}

// A Footprint is what a network puts in the host's routing table.
type Footprint struct {
	Subnets []Subnet
	// Automatic says that the built-in driver is yet to choose the IPv4 subnet. Size is
	// that subnet's, if one is asked for.
	Automatic bool
	Size      int
}

// Footprint returns that of a foreign bridge network, and nothing for any other.
func (s Spec) Footprint() (f Footprint) {
	// Swarm makes the bridge later, on each node that runs a task, and not through the API.
	f.Automatic = s.Routes(false) && s.builtIn() && s.Scope != "swarm"
	for _, entry := range s.Subnets() {
		v6 := entry.Subnet.Addr().Is6()
		switch anySubnet := entry.Subnet.Addr().IsUnspecified(); {
		case !s.Routes(v6) || anySubnet && v6:
		case anySubnet:
			f.Size = entry.Subnet.Bits()
		default:
			f.Subnets, f.Automatic = append(f.Subnets, entry), f.Automatic && v6
		}
	}
	return f
}

// Enabled reports whether the network has addresses of a family.
func (s Spec) Enabled(v6 bool) bool {
	switch {
	case s.old:
		return !v6 || s.EnableIPv6 != nil && *s.EnableIPv6
	case v6:
		return *cmp.Or(s.EnableIPv6, new(s.option(networkOption+"enable_ipv6", false)))
	}
	return *cmp.Or(s.EnableIPv4, new(s.option(networkOption+"enable_ipv4", true)))
}

// Routes reports whether a foreign bridge gives the host an address of a family, and with it a route.
func (s Spec) Routes(v6 bool) bool {
	mode := s.Options[bridgeOption+map[bool]string{false: "gateway_mode_ipv4", true: "gateway_mode_ipv6"}[v6]]
	return s.IsForeignBridge() && s.Enabled(v6) && (s.old || mode != "isolated") && (v6 || !s.option(bridgeOption+"inhibit_ipv4", false))
}

func (s Spec) option(name string, otherwise bool) bool {
	if value, err := strconv.ParseBool(s.Options[name]); err == nil {
		return value
	}
	return otherwise
}

// A Listing is an engine's networks. The zero value stands for one that could not be had.
type Listing struct {
	Specs []Spec
	old   bool
}

// Resolve returns a request as this engine will take it, and whether that is sure to be all
// of it. Docker 29 does not show the subnets of a configuration network.
func (l Listing) Resolve(s Spec) (_ Spec, whole bool) {
	if s.old = l.old; s.ConfigFrom.Network == "" {
		return s, true
	}
	i := slices.IndexFunc(l.Specs, func(config Spec) bool { return config.ConfigOnly && config.Name == s.ConfigFrom.Network })
	if i < 0 {
		return s, false
	}
	config := l.Specs[i]
	config.ID, config.Name, config.Driver, config.Scope, config.ConfigOnly = "", s.Name, s.Driver, s.Scope, false
	return config, l.old || len(config.IPAM.Config) > 0
}

// Has reports whether a network has this name.
func (l Listing) Has(name string) bool {
	return slices.ContainsFunc(l.Specs, func(s Spec) bool { return s.Name == name })
}

// Bridges reports whether a bridge network overlaps p, so that the engine makes no other on it.
func (l Listing) Bridges(p netip.Prefix) bool {
	return slices.ContainsFunc(l.Specs, func(s Spec) bool {
		return s.Driver == "bridge" && slices.ContainsFunc(s.Subnets(), func(other Subnet) bool { return other.Subnet.Overlaps(p) })
	})
}

// Taken returns the IPv4 subnets that the built-in driver has given out on this host.
func (l Listing) Taken() (taken []netip.Prefix) {
	for _, s := range l.Specs {
		for _, entry := range s.Subnets() {
			if s.builtIn() && !s.ConfigOnly && !s.IsOverlay() && entry.Subnet.Addr().Is4() {
				taken = append(taken, entry.Subnet)
			}
		}
	}
	return taken
}

// Overlays returns the subnets of the Swarm's networks.
func (l Listing) Overlays() (subnets []netip.Prefix) {
	for _, s := range l.Specs {
		for _, entry := range s.Subnets() {
			if s.IsOverlay() {
				subnets = append(subnets, entry.Subnet)
			}
		}
	}
	return subnets
}

// Occupied returns a pin on which the bridge networks are in nobody's way.
func (l Listing) Occupied() (pin api.Pin) {
	for _, s := range l.Specs {
		for _, entry := range s.Subnets() {
			if s.Driver == "bridge" {
				pin.Bridges, pin.Replaces = append(pin.Bridges, s.Bridge()), append(pin.Replaces, entry.Subnet)
			}
		}
	}
	return pin
}
