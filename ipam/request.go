package ipam

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
)

// A Request asks for a subnet.
type Request struct {
	v6  bool
	pin state.GrantID // zero for an automatic block
	// dockerdChecks says that dockerd will test the answer against its own
	// idea of the routes, as it does when no subnet was given at all.
	dockerdChecks bool

	// part says that it may be a node's request for a subnet that its Swarm has given out.
	part bool

	bits    int // zero for each pool's own size
	prefer  netip.Prefix
	key     string
	avoid   []netip.Prefix // only pick has these
	others  []netip.Prefix // only check and the guard have these: the subnets of other overlays
	network Network        // all but its subnets
}

// The options that bear on the judgement.
const (
	OverlapOption = "allow-overlap"
	DriverOption  = "network-driver"
	// OverlapLabel is OverlapOption for a network of another IPAM driver. Unlike an IPAM
	// option, a label gets through every client.
	OverlapLabel = "safe-ipam." + OverlapOption
)

// ParseRequest reads a pool request as dockerd words it. Subnet is empty, a
// pin, or an unspecified address with the size that is wanted.
func ParseRequest(subnet, addrRange string, v6 bool, options map[string]string) (Request, error) {
	req := Request{v6: v6, dockerdChecks: subnet == "", network: Network{Options: maps.Clone(options)}}
	var pin, within netip.Prefix
	var err error
	if subnet != "" {
		if pin, err = parseCIDR("subnet", subnet); err != nil {
			return Request{}, err
		}
		req.v6 = pin.Addr().Is6()
	}
	if addrRange != "" {
		if within, err = parseCIDR("address range", addrRange); err != nil {
			return Request{}, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if err := req.setOption(name, strings.TrimSpace(options[name])); err != nil {
			return Request{}, fmt.Errorf(
				"%w; the options are size=N, prefer=CIDR, key=NAME, allow-overlap=true and network-driver=macvlan or ipvlan", err)
		}
	}

	switch {
	case pin.IsValid() && !pin.Addr().IsUnspecified():
		if req.pin, err = state.NewGrantID(pin, within); err != nil {
			return Request{}, err
		}
	case within.IsValid():
		return Request{}, fmt.Errorf("address range %s needs a subnet to lie in; pin one, or omit the range", within)
	case pin.Bits() > 0:
		req.bits = pin.Bits()
	}
	return req, nil
}

// ParsePin is ParseRequest for a question from the command line.
func ParsePin(pin Pin) (Request, error) {
	req, err := ParseRequest(pin.Subnet, pin.Range, false, pin.Options)
	req.network.Current = pin.Replaces
	req.network.Bridges = pin.Bridges
	req.network.Fixed = pin.Fixed
	req.network.Bridge = pin.Bridge
	req.network.Gateway = pin.Gateway
	req.others = pin.Others
	if pin.Overlay {
		req = req.AsOverlay()
	}
	return req, err
}

// AsOverlay makes it a request for a Swarm's network. It drops the key, which only one node would remember.
func (req Request) AsOverlay() Request {
	req.network.Driver = OverlayDriver
	req.dockerdChecks = false
	req.key = ""
	return req
}

// AsPart marks a pin as one that may be a node's request for its Swarm's subnet.
func (req Request) AsPart() Request {
	req.part, req.key = true, ""
	return req
}

// Pin returns the subnet that is asked for by value, or the zero id.
func (req Request) Pin() state.GrantID {
	return req.pin
}

func parseCIDR(what, s string) (netip.Prefix, error) {
	p, err := cidr.ParseSubnet(s)
	if err != nil {
		return p, fmt.Errorf("%s %w", what, err)
	}
	if !strings.Contains(s, "/") {
		return p, fmt.Errorf("%s %s has no prefix length: write it like %s", what, s, p)
	}
	return p, nil
}

func (req *Request) setOption(name, value string) error {
	bad := func(want string) error {
		return fmt.Errorf("option %s=%s is not %s", name, text.Quote(value), want)
	}
	switch name {
	case "size":
		bits, err := strconv.Atoi(strings.TrimPrefix(value, "/"))
		if err != nil || bits < 1 || bits > 32 {
			return bad("an IPv4 prefix length from 1 to 32")
		}
		if !req.v6 {
			req.bits = bits
		}
	case "prefer":
		return req.setPrefer(value)
	case "key":
		if value == "" || len(value) > 255 || text.Plain(value) != value {
			return bad("a name of 1 to 255 printable bytes")
		}
		req.key = value
	case OverlapOption:
		if _, err := strconv.ParseBool(value); err != nil {
			return bad("true or false")
		}
	case DriverOption:
		if value != "macvlan" && value != "ipvlan" {
			return bad("macvlan or ipvlan")
		}
	default:
		if !strings.HasPrefix(name, "com.docker.") {
			return fmt.Errorf("option %s is unknown", text.Quote(name))
		}
	}
	return nil
}

// setPrefer takes up to one subnet of each family, since both requests of a
// dual-stack network carry the same options.
func (req *Request) setPrefer(value string) error {
	subnets, err := cidr.ParseList(value)
	if err != nil {
		return fmt.Errorf("option prefer: %w", err)
	}
	isOneOfEach := len(subnets) == 1 || len(subnets) == 2 && subnets[0].Addr().Is6() != subnets[1].Addr().Is6()
	haveLengths := len(subnets) == strings.Count(value, "/")
	isAnySubnet := func(p netip.Prefix) bool { return p.Addr().IsUnspecified() }
	if !isOneOfEach || !haveLengths || slices.ContainsFunc(subnets, isAnySubnet) {
		return fmt.Errorf("option prefer=%s is not one CIDR, or one of each family", text.Quote(value))
	}
	for _, p := range subnets {
		if p.Addr().Is6() == req.v6 {
			req.prefer = p
		}
	}
	return nil
}

func (req Request) family() string {
	if req.v6 {
		return "IPv6"
	}
	return "IPv4"
}

// Query says what a snapshot must hold for these requests to be decided under
// this policy.
func (a *Allocator) Query(policy Policy, requests ...Request) Query {
	if !slices.ContainsFunc(policy.Pools, cidr.Pool.Is6) {
		policy.Pools = append(slices.Clip(policy.Pools), cidr.NewPool(a.meta.ULA))
	}
	query := policy.Query()
	query.Areas = cidr.Neighbourhoods(policy.Pools).Prefixes()
	query.Granted = make([]netip.Prefix, 0, len(a.local.grants))
	for id, e := range a.local.grants {
		query.Tolerated = append(query.Tolerated, e.Tolerated...)
		if e.Bridged() {
			query.Granted = append(query.Granted, id.Subnet)
		}
	}
	for _, req := range requests {
		subnet := cmp.Or(req.pin.Subnet, req.prefer)
		if !subnet.IsValid() {
			continue
		}
		query.Subnets = append(query.Subnets, subnet)
		// One obstacle is enough to refuse a pin, but an accepted one records them all.
		if req.network.OnLAN() || req.network.mayOverlap(subnet, policy) {
			query.Areas = append(query.Areas, subnet)
		}
	}
	return query
}
