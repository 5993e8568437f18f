package routes

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"time"

	"github.com/sethvargo/go-retry"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/routes/host"
)

// dump streams the messages of one listing, each valid until the next. Those
// shorter than minLen, the size of their fixed header, are left out.
//
// It reads into one buffer. The library allocates 64 KiB for each read, which a
// million routes make the main cost.
func dump(protocol, request int, payload []byte, minLen int, each func(msg []byte)) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	req := nl.NewNetlinkRequest(request, unix.NLM_F_DUMP)
	req.AddRawData(payload)
	if err := errors.Join(
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 30}),
		unix.Sendto(fd, req.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}),
	); err != nil {
		return err
	}

	// The kernel fills at most 32 KiB, unless one link needs more: its altnames
	// alone may take 64.
	buf := make([]byte, 32<<10)
	if protocol == unix.NETLINK_ROUTE && request == unix.RTM_GETLINK {
		buf = make([]byte, 128<<10)
	}
	for interrupted := false; ; {
		b, err := datagram(fd, buf)
		if err != nil {
			return err
		}
		for len(b) >= unix.NLMSG_HDRLEN {
			size, kind, flags := int(uint32Of(b)), binary.NativeEndian.Uint16(b[4:]), binary.NativeEndian.Uint16(b[6:])
			if size < unix.NLMSG_HDRLEN || size > len(b) {
				return unix.EBADMSG
			}
			interrupted = interrupted || flags&unix.NLM_F_DUMP_INTR != 0
			if msg := b[unix.NLMSG_HDRLEN:size]; kind == unix.NLMSG_DONE || kind == unix.NLMSG_ERROR {
				return outcome(unix.Errno(-int32(uint32Of(msg))), interrupted)
			} else if len(msg) >= minLen {
				each(msg)
			}
			b = skip(b, size)
		}
	}
}

// datagram reads one datagram, and returns it if the kernel sent it.
func datagram(fd int, buf []byte) ([]byte, error) {
	n, from, err := unix.Recvfrom(fd, buf, unix.MSG_TRUNC)
	switch sender, _ := from.(*unix.SockaddrNetlink); {
	case err != nil && !errors.Is(err, unix.EINTR):
		return nil, err
	case err != nil || sender == nil || sender.Pid != nl.PidKernel:
		return nil, nil
	case n > len(buf):
		return nil, unix.EMSGSIZE
	}
	return buf[:n], nil
}

func outcome(errno unix.Errno, interrupted bool) error {
	switch {
	case errno == unix.EPERM:
		return fmt.Errorf("%w (it needs CAP_NET_ADMIN)", errno)
	case errno != 0:
		return errno
	case interrupted:
		return nl.ErrDumpInterrupted
	}
	return nil
}

// uninterrupted repeats a listing that a concurrent change has interrupted, as the
// creation of many networks at once does.
func uninterrupted[T any](list func() (T, error)) (T, error) {
	const attempts = 12
	backoff := retry.WithMaxRetries(attempts-1, retry.WithCappedDuration(100*time.Millisecond, retry.NewExponential(2*time.Millisecond)))
	return retry.DoValue(context.Background(), backoff, func(context.Context) (T, error) {
		result, err := list()
		if errors.Is(err, nl.ErrDumpInterrupted) { // Not wrapped, so that an enclosing call does not start over.
			err = retry.RetryableError(fmt.Errorf("they changed during each of %d attempts", attempts))
		}
		return result, err
	})
}

// attributes yields the type and value of each netlink attribute in b.
func attributes(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.SizeofRtAttr {
			size := int(binary.NativeEndian.Uint16(b))
			if size < unix.SizeofRtAttr || size > len(b) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(b[2:])&nl.NLA_TYPE_MASK, b[unix.SizeofRtAttr:size]) {
				return
			}
			b = skip(b, size)
		}
	}
}

// skip steps over size bytes and the padding that follows them.
func skip(b []byte, size int) []byte {
	return b[min(len(b), (size+3)&^3):]
}

func uint32Of(b []byte) uint32 {
	if len(b) < 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(b)
}

func addrOf(b []byte) netip.Addr {
	addr, _ := netip.AddrFromSlice(b)
	return addr
}

// unspecified returns the zero address of an IP family, and the invalid address
// for others, such as MPLS and multicast routing.
func unspecified(family byte) netip.Addr {
	switch family {
	case unix.AF_INET:
		return netip.IPv4Unspecified()
	case unix.AF_INET6:
		return netip.IPv6Unspecified()
	}
	return netip.Addr{}
}

// A linkAddress is an interface address as the kernel reports it.
type linkAddress struct {
	Link   int
	Addr   netip.Addr
	Subnet netip.Prefix
}

// A Neighbour is an address that the host has looked for on a link.
type Neighbour struct {
	Addr     netip.Addr
	Link     int
	Answered bool
}

// listLinks does not use the library's LinkList, which fetches and parses every
// counter of every link, and fails on one whose altnames fill its 64 KiB buffer.
func listLinks() ([]host.Link, error) {
	const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	request := append(make([]byte, unix.SizeofIfInfomsg), nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStats)).Serialize()...)
	var links []host.Link
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETLINK, request, unix.SizeofIfInfomsg, func(msg []byte) {
		links = append(links, parseLink(msg))
	})
	// Every container start interrupts this listing. Links only lend names to
	// obstacles, so a missed one is no reason to fail a request.
	if errors.Is(err, nl.ErrDumpInterrupted) {
		err = nil
	}
	return links, err
}

func parseLink(msg []byte) host.Link {
	link := host.Link{Index: int(uint32Of(msg[4:]))}
	for kind, value := range attributes(msg[unix.SizeofIfInfomsg:]) {
		switch kind {
		case unix.IFLA_IFNAME:
			link.Name = unix.ByteSliceToString(value)
		case unix.IFLA_MASTER:
			link.Master = int(uint32Of(value))
		case unix.IFLA_LINKINFO:
			for kind, value := range attributes(value) {
				if kind == unix.IFLA_INFO_KIND {
					link.Bridge = unix.ByteSliceToString(value) == "bridge"
				}
			}
		}
	}
	return link
}

func listAddresses() (addrs []linkAddress, err error) {
	list, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range list {
		if a.IPNet == nil {
			continue // It is of another family, such as MCTP.
		}
		// On a point-to-point link the subnet is the peer's.
		far := cmp.Or(a.Peer, a.IPNet)
		bits, _ := far.Mask.Size()
		if addr := newLinkAddress(a.LinkIndex, addrOf(a.IP), netip.PrefixFrom(addrOf(far.IP), bits)); addr.Subnet.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}

// announcedAddress reads an event, as far as the address of a bridge needs.
func announcedAddress(msg []byte) linkAddress {
	var addr netip.Addr
	for kind, value := range attributes(msg[unix.SizeofIfAddrmsg:]) {
		if kind == unix.IFA_ADDRESS {
			addr = addrOf(value)
		}
	}
	return newLinkAddress(int(uint32Of(msg[4:])), addr, netip.PrefixFrom(addr, int(msg[1])))
}

func newLinkAddress(link int, addr netip.Addr, subnet netip.Prefix) linkAddress {
	if subnet.Bits() == 0 {
		subnet = netip.PrefixFrom(addr, addr.BitLen()) // The kernel adds no route for a /0.
	}
	return linkAddress{Link: link, Addr: addr, Subnet: subnet.Masked()}
}

// Neighbours lists the addresses that the host has looked for on its links.
func Neighbours() (found []Neighbour, _ error) {
	list, err := uninterrupted(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) })
	for _, n := range list {
		found = append(found, Neighbour{Addr: addrOf(n.IP).Unmap(), Link: n.LinkIndex, Answered: n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) == 0})
	}
	return found, err
}
