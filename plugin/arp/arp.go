// Package arp has a new container's neighbours learn its MAC address.
//
// From Docker 28 a container has a new address at each start (https://github.com/moby/moby/pull/48808), and dockerd
// announces it by ARP. But for an address from any IPAM plugin it announces 0.0.0.0.
// The host and the other containers would then go on sending to the old one for most of a minute.
package arp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// An Announcer works on the host's own bridges. It takes CAP_NET_RAW, which Docker gives every plugin.
type Announcer struct {
	forbidden func(error)
	once      sync.Once
}

// NewAnnouncer returns one that calls forbidden if it is not allowed to send, once.
func NewAnnouncer(forbidden func(error)) *Announcer {
	return &Announcer{forbidden: forbidden}
}

// Announce is for an address that has just been given out, and returns at once. It tries more than
// once, since the container has no link yet, and a neighbour keeps an entry that is under a second old.
func (a *Announcer) Announce(addr netip.Addr) {
	if !addr.Is4() {
		return // dockerd's own announcement of an IPv6 address is right.
	}
	for _, delay := range []time.Duration{200 * time.Millisecond, 1500 * time.Millisecond, 5 * time.Second} {
		time.AfterFunc(delay, func() {
			// Other failures mean that the container or the network is not there yet, or is gone.
			if err := announce(addr); errors.Is(err, os.ErrPermission) {
				a.once.Do(func() { a.forbidden(err) })
			}
		})
	}
}

// announce probes for the address, and announces it in the name of whoever answers (RFC 5227).
// The answer brings the host up to date, and the announcement the other containers.
//
// A probe with the broadcast address for its sender would do both, but no machine can have that address,
// and filters drop it.
func announce(addr netip.Addr) error {
	bridge, err := bridgeOf(addr)
	if err != nil {
		return err
	}
	s, err := listen(bridge.Index)
	if err != nil {
		return err
	}
	defer func() { _ = s.file.Close() }()

	probe := newRequest(mac(bridge.HardwareAddr), netip.IPv4Unspecified(), addr)
	if err := s.broadcast(probe); err != nil {
		return err
	}
	owner, err := s.awaitReply(addr)
	if err != nil {
		return err
	}
	return s.broadcast(newRequest(owner, addr, addr))
}

// bridgeOf returns the bridge on which the host has the address for a neighbour.
func bridgeOf(addr netip.Addr) (*netlink.LinkAttrs, error) {
	routes, err := netlink.RouteGet(addr.AsSlice())
	for _, route := range routes {
		link, err := netlink.LinkByIndex(route.LinkIndex)
		if err == nil && route.Gw == nil && link.Type() == "bridge" && len(link.Attrs().HardwareAddr) == len(mac{}) {
			return link.Attrs(), nil
		}
	}
	return nil, errors.Join(errors.New("it is on no bridge"), err)
}

type mac [6]byte

// A packet is ARP for IPv4 on Ethernet.
type packet struct {
	HardwareType, ProtocolType uint16
	HardwareSize, ProtocolSize uint8
	Operation                  uint16
	SenderMAC                  mac
	SenderIP                   [4]byte
	TargetMAC                  mac
	TargetIP                   [4]byte
}

// The operations.
const (
	request = 1
	reply   = 2
)

func newRequest(senderMAC mac, sender, target netip.Addr) packet {
	return packet{
		HardwareType: unix.ARPHRD_ETHER,
		ProtocolType: unix.ETH_P_IP,
		HardwareSize: 6,
		ProtocolSize: 4,
		Operation:    request,
		SenderMAC:    senderMAC,
		SenderIP:     sender.As4(),
		TargetIP:     target.As4(),
	}
}

// A socket sends and receives ARP on one link.
type socket struct {
	fd   int
	file *os.File // has fd, and reads with a deadline
	link unix.SockaddrLinklayer
}

func listen(linkIndex int) (*socket, error) {
	// With protocol 0 it receives nothing until it is bound.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	protocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP))
	link := unix.SockaddrLinklayer{Protocol: protocol, Ifindex: linkIndex}
	if err := unix.Bind(fd, &link); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &socket{fd, os.NewFile(uintptr(fd), "arp"), link}, nil
}

func (s *socket) broadcast(p packet) error {
	payload, err := binary.Append(nil, binary.BigEndian, p)
	if err != nil {
		return err
	}
	everyone := s.link
	everyone.Halen = 6
	everyone.Addr = [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	return unix.Sendto(s.fd, payload, 0, &everyone)
}

// replyPatience is ample, since the kernel answers for the container.
const replyPatience = 500 * time.Millisecond

// awaitReply returns the MAC address that has an IPv4 address.
func (s *socket) awaitReply(addr netip.Addr) (mac, error) {
	if err := s.file.SetReadDeadline(time.Now().Add(replyPatience)); err != nil {
		return mac{}, err
	}
	var p packet
	payload := make([]byte, binary.Size(p))
	for {
		n, err := s.file.Read(payload)
		if err != nil {
			return mac{}, err
		}
		_, err = binary.Decode(payload[:n], binary.BigEndian, &p)
		if err == nil && p.Operation == reply && p.SenderIP == addr.As4() {
			return p.SenderMAC, nil
		}
	}
}
