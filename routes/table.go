package routes

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/routes/host"
)

// An Action is what a route or a rule does with a packet.
type Action uint8

// The actions that the rules for obstacles tell apart.
const (
	Forward Action = iota // send it on, or look it up in a table
	Deliver               // local, broadcast, anycast or multicast
	Reject                // unreachable, blackhole or prohibit
	Pass                  // throw, goto or nop: leave it to a later rule
)

// A Hop is one way out for a route. Addr is invalid for an on-link route.
type Hop struct {
	Addr netip.Addr
	Link int
}

// A Route is an entry of any routing table.
type Route struct {
	Dst       netip.Prefix
	Hops      []Hop
	Table     uint32
	Action    Action
	LinkScope bool
	// Implicit marks a route that the kernel added for an interface address.
	Implicit bool
	steering bool
	metric   uint32
}

// The marks of a steering route, which the agent adds for the built-in IPAM driver to see.
// It matches no packet, because the kernel masks the high bits of a packet's TOS before it
// compares that with a route's. So none is ever an obstacle.
const (
	SteeringTOS      = 0xe0
	SteeringProtocol = 213
)

// Routine reports whether the route is one that comes and goes with every
// container's port, only repeats an address, or steers.
func (r *Route) Routine() bool {
	return r.steering || r.Implicit && (r.Action == Deliver || host.LinkLocal6(r.Dst.Addr()))
}

// A Way is where the kernel would send a packet. Link is empty if it would not.
type Way struct {
	Link  string
	Table uint32
}

const rtaNexthopID = 30 // RTA_NH_ID

// dumpRoutes streams the routes of every table. It reuses the route that it
// passes to yield.
func dumpRoutes(yield func(*Route)) error {
	var (
		route   Route
		objects nexthops
		failure error
	)
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		request := make([]byte, unix.SizeofRtMsg)
		request[0] = family
		err := dump(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, request, unix.SizeofRtMsg, func(msg []byte) {
			// A kernel without IPv6 answers for every family instead.
			if msg[0] != family || failure != nil {
				return
			}
			object, ok := parseRoute(msg, &route)
			// With nexthop_compat_mode=0 a route names only its nexthop object.
			if ok && object != 0 && len(route.Hops) == 0 {
				if objects == nil {
					objects, failure = uninterrupted(listNexthops)
				}
				route.Hops = objects.appendHops(route.Hops, object)
			}
			if ok {
				yield(&route)
			}
		})
		if err != nil {
			return err
		}
	}
	if failure != nil {
		return fmt.Errorf("nexthop objects: %w", failure)
	}
	return nil
}

// parseRoute fills r, and returns the id of its nexthop object if it has one.
func parseRoute(msg []byte, r *Route) (object uint32, ok bool) {
	family := msg[0]
	bits := msg[1]
	table := msg[4]
	protocol := msg[5]
	scope := msg[6]
	routeType := msg[7]
	dst := unspecified(family)
	if !dst.IsValid() || uint32Of(msg[8:])&unix.RTM_F_CLONED != 0 {
		return 0, false // A clone is a cached path to one destination, not a route.
	}
	*r = Route{
		Hops:      r.Hops[:0],
		Table:     uint32(table),
		Action:    routeAction(routeType),
		LinkScope: scope == unix.RT_SCOPE_LINK,
		Implicit:  protocol == unix.RTPROT_KERNEL,
		steering:  protocol == SteeringProtocol && msg[3] == SteeringTOS,
	}
	var hop Hop
	for kind, value := range attributes(msg[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_DST:
			dst = addrOf(value)
		case unix.RTA_TABLE:
			r.Table = uint32Of(value)
		case unix.RTA_PRIORITY:
			r.metric = uint32Of(value)
		case unix.RTA_OIF:
			hop.Link = int(uint32Of(value))
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			hop.Addr = gatewayOf(kind, value)
		case unix.RTA_MULTIPATH:
			r.Hops = appendMultipath(r.Hops, value)
		case rtaNexthopID:
			object = uint32Of(value)
		}
	}
	if hop != (Hop{}) {
		r.Hops = append(r.Hops, hop)
	}
	r.Dst = netip.PrefixFrom(dst, int(bits))
	return object, r.Dst.IsValid()
}

// A SteeringRoute is all that tells one steering route from another.
type SteeringRoute struct {
	Dst    netip.Prefix
	Link   int
	Metric uint32
}

// Steering lists the steering routes.
func Steering() ([]SteeringRoute, error) {
	return uninterrupted(func() (found []SteeringRoute, _ error) {
		err := dumpRoutes(func(r *Route) {
			if r.steering && len(r.Hops) == 1 {
				found = append(found, SteeringRoute{r.Dst, r.Hops[0].Link, r.metric})
			}
		})
		return found, err
	})
}

func routeAction(routeType byte) Action {
	switch routeType {
	case unix.RTN_LOCAL, unix.RTN_BROADCAST, unix.RTN_ANYCAST, unix.RTN_MULTICAST:
		return Deliver
	case unix.RTN_UNREACHABLE, unix.RTN_BLACKHOLE, unix.RTN_PROHIBIT:
		return Reject
	case unix.RTN_THROW:
		return Pass
	}
	return Forward
}

// gatewayOf reads a next hop. RTA_VIA, one of another family, starts with that
// family's number.
func gatewayOf(kind uint16, value []byte) netip.Addr {
	if kind == unix.RTA_VIA {
		value = value[min(2, len(value)):]
	}
	return addrOf(value)
}

func appendMultipath(hops []Hop, b []byte) []Hop {
	for len(b) >= unix.SizeofRtNexthop {
		size := int(binary.NativeEndian.Uint16(b))
		if size < unix.SizeofRtNexthop || size > len(b) {
			break
		}
		hop := Hop{Link: int(uint32Of(b[4:]))}
		for kind, value := range attributes(b[unix.SizeofRtNexthop:size]) {
			if kind == unix.RTA_GATEWAY || kind == unix.RTA_VIA {
				hop.Addr = gatewayOf(kind, value)
			}
		}
		hops = append(hops, hop)
		b = skip(b, size)
	}
	return hops
}

// nexthops holds the kernel's nexthop objects by id.
type nexthops map[uint32]nexthop

// A nexthop is either one hop or a group. Groups do not nest.
type nexthop struct {
	hop   Hop
	group []uint32
}

func listNexthops() (nexthops, error) {
	const header, member = int(unsafe.Sizeof(unix.Nhmsg{})), int(unsafe.Sizeof(unix.NexthopGrp{}))
	objects := nexthops{}
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETNEXTHOP, make([]byte, header), header, func(msg []byte) {
		var id uint32
		var n nexthop
		for kind, value := range attributes(msg[header:]) {
			switch kind {
			case unix.NHA_ID:
				id = uint32Of(value)
			case unix.NHA_OIF:
				n.hop.Link = int(uint32Of(value))
			case unix.NHA_GATEWAY:
				n.hop.Addr = addrOf(value)
			case unix.NHA_GROUP:
				for ; len(value) >= member; value = value[member:] {
					n.group = append(n.group, uint32Of(value))
				}
			}
		}
		objects[id] = n
	})
	return objects, err
}

func (objects nexthops) appendHops(hops []Hop, id uint32) []Hop {
	n := objects[id]
	if n.group == nil {
		return append(hops, n.hop)
	}
	for _, member := range n.group {
		hops = append(hops, objects[member].hop)
	}
	return hops
}

// Lookup asks the kernel by which of these links it would send a packet, rules and all.
// From may be invalid, for the kernel's own choice.
func Lookup(links []host.Link, from, to netip.Addr) (Way, error) {
	way, _, err := lookup(links, to, netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	return way, err
}

// lookup also returns the length of the route's prefix, if the packet has FIBMatch.
func lookup(links []host.Link, to netip.Addr, packet netlink.RouteGetOptions) (_ Way, bits int, _ error) {
	route, way, err := getRoute(links, to, packet)
	if route.Dst != nil {
		bits, _ = route.Dst.Mask.Size()
	}
	return way, bits, err
}

func getRoute(links []host.Link, to netip.Addr, packet netlink.RouteGetOptions) (netlink.Route, Way, error) {
	found, err := netlink.RouteGetWithOptions(to.AsSlice(), &packet)
	// The errors are the verdicts of unreachable, prohibit and blackhole, of rp_filter, and of a kernel without IPv6.
	for _, verdict := range []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL, unix.EXDEV, unix.EOPNOTSUPP} {
		if errors.Is(err, verdict) {
			return netlink.Route{}, Way{}, nil
		}
	}
	if err != nil || len(found) == 0 {
		return netlink.Route{}, Way{}, fmt.Errorf("looking up the route to %s: %w", to, err)
	}
	route := found[0]
	way := Way{Link: fmt.Sprintf("interface %d", route.LinkIndex), Table: uint32(route.Table)}
	if i := slices.IndexFunc(links, func(l host.Link) bool { return l.Index == route.LinkIndex }); i >= 0 {
		way.Link = links[i].Name
	}
	return route, way, nil
}

// A Rule is a routing policy rule.
type Rule struct {
	To              netip.Prefix // zero-length if the rule has no "to"
	Priority, Table uint32
	Action          Action
	Inverted        bool
	// Selective marks a rule that also matches on a source, mark or the like.
	Selective bool
	// From and Mark are two such selectors, and zero if it has none.
	From netip.Prefix
	Mark uint32
	// MinBits is the shortest route that it takes from its table.
	MinBits int
	// Goto is the priority that it jumps to, if it does.
	Goto uint32
}

// listRules returns the policy rules by family, in order of priority.
func listRules() (map[byte][]Rule, error) {
	const header = unix.SizeofRtMsg // struct fib_rule_hdr has the same size.
	rules := map[byte][]Rule{}
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETRULE, make([]byte, header), header, func(msg []byte) {
		family := msg[0]
		bits := msg[1]
		tos := msg[3]
		table := msg[4]
		action := msg[7]
		to := unspecified(family)
		rule := Rule{
			Table:     uint32(table),
			Action:    ruleAction(action),
			Inverted:  uint32Of(msg[8:])&unix.FIB_RULE_INVERT != 0,
			Selective: tos != 0,
		}
		for kind, value := range attributes(msg[header:]) {
			switch kind {
			case unix.FRA_DST:
				to = addrOf(value)
			case unix.FRA_PRIORITY:
				rule.Priority = uint32Of(value)
			case unix.FRA_TABLE:
				rule.Table = uint32Of(value)
			case unix.FRA_SUPPRESS_PREFIXLEN:
				// wg-quick consults main for all but default routes, bridges included.
				rule.MinBits = int(int32(uint32Of(value))) + 1 // It is -1 if none is set.
			case unix.FRA_GOTO:
				rule.Goto = uint32Of(value)
			case unix.FRA_SRC:
				rule.From = netip.PrefixFrom(addrOf(value), int(msg[2]))
				rule.Selective = true
			case unix.FRA_FWMARK:
				rule.Mark = uint32Of(value)
				rule.Selective = true
			case unix.FRA_PROTOCOL, unix.FRA_PAD:
			default:
				rule.Selective = true
			}
		}
		rule.To = netip.PrefixFrom(to, int(bits)).Masked()
		if rule.To.IsValid() {
			rules[family] = append(rules[family], rule)
		}
	})
	return rules, err
}

func ruleAction(action byte) Action {
	switch action {
	case unix.FR_ACT_TO_TBL:
		return Forward
	case unix.FR_ACT_BLACKHOLE, unix.FR_ACT_UNREACHABLE, unix.FR_ACT_PROHIBIT:
		return Reject
	}
	return Pass
}

// listIPsec returns the remote selector of each policy that is no bypass. The
// library's listing takes an IPv6 selector such as fd10::/62 for an IPv4 one.
func listIPsec() (selectors []netip.Prefix, err error) {
	const header = nl.SizeofXfrmUserpolicyInfo
	err = dump(unix.NETLINK_XFRM, nl.XFRM_MSG_GETPOLICY, nil, header, func(msg []byte) {
		policy := nl.DeserializeXfrmUserpolicyInfo(msg)
		bypass := netlink.PolicyAction(policy.Action) == netlink.XFRM_POLICY_ALLOW
		for kind := range attributes(msg[header:]) {
			bypass = bypass && kind != nl.XFRMA_TMPL
		}
		addr, bits := policy.Sel.Daddr, policy.Sel.PrefixlenD
		switch netlink.Dir(policy.Dir) {
		case netlink.XFRM_DIR_OUT:
		case netlink.XFRM_DIR_IN:
			addr = policy.Sel.Saddr
			bits = policy.Sel.PrefixlenS
		default:
			return // A forwarding policy repeats an inbound or an outbound one, in either direction.
		}
		size := unspecified(byte(policy.Sel.Family)).BitLen() / 8
		if remote := netip.PrefixFrom(addrOf(addr[:size]), int(bits)); remote.IsValid() && !bypass {
			selectors = append(selectors, remote.Masked())
		}
	})
	slices.SortFunc(selectors, netip.Prefix.Compare)
	return slices.Compact(selectors), err
}
