package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// EchoUDP starts a UDP echo server on all of the host's addresses.
func (h *Host) EchoUDP() {
	h.T.Helper()
	var conn net.PacketConn
	Must(h.T, h.Do(func() (err error) {
		conn, err = net.ListenPacket("udp4", fmt.Sprintf(":%d", EchoPort))
		return err
	}))
	h.T.Cleanup(func() { _ = conn.Close() })
	go func() {
		for b := make([]byte, 64); ; {
			n, from, err := conn.ReadFrom(b)
			if err != nil {
				return
			}
			_, _ = conn.WriteTo(b[:n], from)
		}
	}()
}

// LostTOS sends a datagram with each TOS value to an echo server, and returns the values that got no answer.
func (h *Host) LostTOS(addr string) (lost []int) {
	h.T.Helper()
	Must(h.T, h.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		to := &unix.SockaddrInet4{Addr: netip.MustParseAddr(addr).As4(), Port: EchoPort}
		reply := make([]byte, 8)
		err = unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 10})
		for tos := 0; tos < 256 && err == nil && len(lost) < 3; tos++ {
			err = errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, tos), unix.Sendto(fd, []byte{byte(tos)}, 0, to))
			n, failure := 0, error(unix.EINTR)
			for errors.Is(failure, unix.EINTR) {
				n, failure = unix.Read(fd, reply)
			}
			if n != 1 || reply[0] != byte(tos) {
				lost = append(lost, tos)
			}
		}
		return err
	}))
	return lost
}

// Spoof sends a ping, a UDP datagram, a SYN and a blind ACK to a host's echo port
// from each source, twice, so that the second follows the host's answer.
func (h *Host) Spoof(sources []netip.Addr, to netip.Addr) {
	h.T.Helper()
	tcp := func(flags byte) []byte {
		return []byte{0x9c, 0x40, 0, EchoPort, 0, 0, 0, 1, 0, 0, 0, 1, 5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0}
	}
	Must(h.T, h.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		for _, from := range slices.Repeat(sources, 2) {
			for _, packet := range [][]byte{
				ipv4(from, to, unix.IPPROTO_ICMP, []byte{8, 0, 0, 0, 0, 1, 0, 1}),
				ipv4(from, to, unix.IPPROTO_UDP, []byte{0x9c, 0x40, 0, EchoPort, 0, 10, 0, 0, 'h', 'i'}),
				ipv4(from, to, unix.IPPROTO_TCP, tcp(0x02)),
				ipv4(from, to, unix.IPPROTO_TCP, tcp(0x10)),
			} {
				if err := unix.Sendto(fd, packet, 0, &unix.SockaddrInet4{Addr: to.As4()}); err != nil {
					return err
				}
			}
		}
		return nil
	}))
}

// ipv4 wraps a payload and fills in its checksum. The kernel completes the header.
func ipv4(from, to netip.Addr, protocol byte, payload []byte) []byte {
	addrs := append(from.AsSlice(), to.AsSlice()...)
	switch protocol {
	case unix.IPPROTO_ICMP:
		binary.BigEndian.PutUint16(payload[2:], checksum(payload))
	case unix.IPPROTO_TCP:
		binary.BigEndian.PutUint16(payload[16:], checksum(slices.Concat(addrs, []byte{0, protocol, 0, byte(len(payload))}, payload)))
	}
	return slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0}, addrs, payload)
}

func checksum(b []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(b, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum>>16 + sum)
}
