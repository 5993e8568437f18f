package routes

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

const rtaNexthopID = 30 // RTA_NH_ID

// dumpRoutes streams the routes of every table. It reuses the route that it
// passes to yield.
func dumpRoutes(yield func(*host.Route)) error {
	var (
		route   host.Route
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
					objects, failure = retry(listNexthops)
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
func parseRoute(msg []byte, r *host.Route) (object uint32, ok bool) {
	family, bits, table, protocol, scope, routeType := msg[0], msg[1], msg[4], msg[5], msg[6], msg[7]
	dst := unspecified(family)
	if !dst.IsValid() || steers(msg) || uint32Of(msg[8:])&unix.RTM_F_CLONED != 0 {
		return 0, false // A clone is a cached path to one destination, not a route.
	}
	*r = host.Route{
		Hops:      r.Hops[:0],
		Table:     uint32(table),
		Action:    routeAction(routeType),
		LinkScope: scope == unix.RT_SCOPE_LINK,
		Implicit:  protocol == unix.RTPROT_KERNEL,
	}
	var hop host.Hop
	for kind, value := range attributes(msg[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_DST:
			dst = addrOf(value)
		case unix.RTA_TABLE:
			r.Table = uint32Of(value)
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
	if hop != (host.Hop{}) {
		r.Hops = append(r.Hops, hop)
	}
	r.Dst = netip.PrefixFrom(dst, int(bits))
	return object, r.Dst.IsValid()
}

func steers(msg []byte) bool {
	return msg[3] == host.SteeringTOS && msg[5] == host.SteeringProtocol
}

// Steering lists the steering routes, which all other readings leave out.
func Steering() ([]netip.Prefix, error) {
	request := make([]byte, unix.SizeofRtMsg)
	request[0] = unix.AF_INET
	return retry(func() (found []netip.Prefix, _ error) {
		err := dump(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, request, unix.SizeofRtMsg, func(msg []byte) {
			if !steers(msg) {
				return
			}
			for kind, value := range attributes(msg[unix.SizeofRtMsg:]) {
				if kind == unix.RTA_DST {
					found = append(found, netip.PrefixFrom(addrOf(value), int(msg[1])))
				}
			}
		})
		return found, err
	})
}

func routeAction(routeType byte) host.Action {
	switch routeType {
	case unix.RTN_LOCAL, unix.RTN_BROADCAST, unix.RTN_ANYCAST, unix.RTN_MULTICAST:
		return host.Deliver
	case unix.RTN_UNREACHABLE, unix.RTN_BLACKHOLE, unix.RTN_PROHIBIT:
		return host.Reject
	case unix.RTN_THROW:
		return host.Pass
	}
	return host.Forward
}

// gatewayOf reads a next hop. RTA_VIA, one of another family, starts with that
// family's number.
func gatewayOf(kind uint16, value []byte) netip.Addr {
	if kind == unix.RTA_VIA {
		value = value[min(2, len(value)):]
	}
	return addrOf(value)
}

func appendMultipath(hops []host.Hop, b []byte) []host.Hop {
	for len(b) >= unix.SizeofRtNexthop {
		size := int(binary.NativeEndian.Uint16(b))
		if size < unix.SizeofRtNexthop || size > len(b) {
			break
		}
		hop := host.Hop{Link: int(uint32Of(b[4:]))}
		for kind, value := range attributes(b[unix.SizeofRtNexthop:size]) {
			if kind == unix.RTA_GATEWAY || kind == unix.RTA_VIA {
				hop.Addr = gatewayOf(kind, value)
			}
		}
		hops, b = append(hops, hop), skip(b, size)
	}
	return hops
}

// nexthops holds the kernel's nexthop objects by id.
type nexthops map[uint32]nexthop

// A nexthop is either one hop or a group. Groups do not nest.
type nexthop struct {
	hop   host.Hop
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

func (objects nexthops) appendHops(hops []host.Hop, id uint32) []host.Hop {
	n := objects[id]
	if n.group == nil {
		return append(hops, n.hop)
	}
	for _, member := range n.group {
		hops = append(hops, objects[member].hop)
	}
	return hops
}
