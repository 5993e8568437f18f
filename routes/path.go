package routes

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// A Path is a Way in full, for a person to read.
type Path struct {
	Way
	// Route is the destination of the route that matches, and Via its next hop if it has one.
	Route netip.Prefix
	Via   netip.Addr
	// Local says that the host itself takes the packet.
	Local bool
}

// An Origin is where a forwarded packet comes from. The zero value is the host itself.
type Origin struct {
	Addr netip.Addr
	Link int
}

// PathTo asks the kernel what it would do with a packet, and sends none.
func PathTo(links []host.Link, from Origin, to netip.Addr) (Path, error) {
	packet := netlink.RouteGetOptions{SrcAddr: from.Addr.AsSlice(), IifIndex: from.Link}
	route, way, err := getRoute(links, to, packet)
	if err != nil || way.Link == "" {
		return Path{}, err
	}
	packet.FIBMatch = true
	_, bits, err := lookup(links, to, packet)
	return Path{Way: way, Route: cidr.Widen(cidr.Single(to), bits), Via: addrOf(route.Gw).Unmap(), Local: route.Type == unix.RTN_LOCAL}, err
}
