// Package arp has a new container's neighbours learn its MAC address.
//
// From Docker 28 a container has a new one at each start, and the engine announces it by ARP. But for an
// address from any IPAM plugin it announces 0.0.0.0. The host and the other containers would then go on
// sending to the old one for most of a minute.
package arp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// An Announcer works on the host's own bridges. It takes CAP_NET_RAW, which Docker gives every plugin.
type Announcer struct {
	socket func() (int, error)
}

// NewAnnouncer returns one that calls failed if it is not allowed to send, once.
func NewAnnouncer(failed func(error)) *Announcer {
	return &Announcer{socket: sync.OnceValues(func() (int, error) {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0) // It receives nothing.
		if err != nil {
			failed(err)
		}
		return fd, err
	})}
}

// Announce is for an address that has just been given out, and returns at once. It tries more than
// once, since the container has no link yet, and a neighbour keeps an entry that is under a second old.
func (a *Announcer) Announce(addr netip.Addr) {
	if !addr.Is4() {
		return // The engine's own announcement of an IPv6 address is right.
	}
	for _, delay := range []time.Duration{200 * time.Millisecond, 1500 * time.Millisecond, 5 * time.Second} {
		time.AfterFunc(delay, func() { _ = a.probe(addr) }) // The network may be gone by then.
	}
}

// probe asks who has the address, from no address of its own. It gives the broadcast
// address for its MAC address, so the container's answer goes to all on the bridge.
func (a *Announcer) probe(addr netip.Addr) error {
	bridge, err := bridgeOf(addr)
	if err != nil {
		return err
	}
	fd, err := a.socket()
	if err != nil {
		return err
	}
	broadcast := [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	header := []byte{0, unix.ARPHRD_ETHER, 0x08, 0x00, 6, 4, 0, 1} // a request about IPv4
	packet := slices.Concat(header, broadcast[:6], make([]byte, 4), make([]byte, 6), addr.AsSlice())
	protocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP))
	return unix.Sendto(fd, packet, 0, &unix.SockaddrLinklayer{Protocol: protocol, Ifindex: bridge, Halen: 6, Addr: broadcast})
}

// bridgeOf returns the index of the bridge on which the host has the address for a neighbour.
func bridgeOf(addr netip.Addr) (int, error) {
	routes, err := netlink.RouteGet(addr.AsSlice())
	for _, route := range routes {
		if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil && route.Gw == nil && link.Type() == "bridge" {
			return route.LinkIndex, nil
		}
	}
	return 0, errors.Join(errors.New("it is on no bridge"), err)
}
