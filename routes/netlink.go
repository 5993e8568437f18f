package routes

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sethvargo/go-retry"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// dump streams the messages of one listing, each valid until the next. Messages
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
			size := int(uint32Of(b))
			kind := binary.NativeEndian.Uint16(b[4:])
			flags := binary.NativeEndian.Uint16(b[6:])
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
	const (
		longestPause = 100 * time.Millisecond
		firstPause   = 2 * time.Millisecond
	)
	const attempts = 12
	backoff := retry.WithMaxRetries(attempts-1, retry.WithCappedDuration(longestPause, retry.NewExponential(firstPause)))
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

// WithheldMark starts the alias of a bridge whose address a rescue has taken, and that address follows.
// So the record goes with the bridge, outlasts the agent, and shows in 'ip link'.
const WithheldMark = "safe-ipam withholds "

func parseLink(msg []byte) host.Link {
	link := host.Link{Index: int(uint32Of(msg[4:]))}
	for kind, value := range attributes(msg[unix.SizeofIfInfomsg:]) {
		switch kind {
		case unix.IFLA_IFNAME:
			link.Name = unix.ByteSliceToString(value)
		case unix.IFLA_MASTER:
			link.Master = int(uint32Of(value))
		case unix.IFLA_IFALIAS:
			if address, marked := strings.CutPrefix(unix.ByteSliceToString(value), WithheldMark); marked {
				link.Withheld, _ = netip.ParsePrefix(address)
			}
		case unix.IFLA_LINKINFO:
			for kind, value := range attributes(value) {
				if kind == unix.IFLA_INFO_KIND {
					kind := unix.ByteSliceToString(value)
					link.Bridge = kind == "bridge"
					link.Tunnel = slices.Contains([]string{"tun", "wireguard", "ovpn", "ovpn-dco", "xfrm", "vti", "vti6"}, kind)
				}
			}
		}
	}
	return link
}

func listAddresses() (addrs []linkAddress, err error) {
	err = dump(unix.NETLINK_ROUTE, unix.RTM_GETADDR, make([]byte, unix.SizeofIfAddrmsg), unix.SizeofIfAddrmsg, func(msg []byte) {
		if a := parseAddress(msg); a.Subnet.IsValid() { // Else it is of another family, such as MCTP.
			addrs = append(addrs, a)
		}
	})
	return addrs, err
}

// parseAddress reads an entry of a listing, or an event.
func parseAddress(msg []byte) linkAddress {
	var local, peer netip.Addr // They differ on a point-to-point link, whose subnet is the peer's.
	for kind, value := range attributes(msg[unix.SizeofIfAddrmsg:]) {
		switch kind {
		case unix.IFA_LOCAL:
			local = addrOf(value)
		case unix.IFA_ADDRESS:
			peer = addrOf(value)
		}
	}
	a := linkAddress{Link: int(uint32Of(msg[4:])), Addr: cmp.Or(local, peer), Subnet: netip.PrefixFrom(peer, int(msg[1])).Masked()}
	if a.Subnet.Bits() == 0 {
		a.Subnet = cidr.Single(a.Addr) // The kernel adds no route for a /0.
	}
	return a
}

// Neighbours lists the addresses that the host has looked for on its links.
func Neighbours() (found []Neighbour, _ error) {
	list, err := uninterrupted(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) })
	for _, n := range list {
		found = append(found, Neighbour{
			Addr:     addrOf(n.IP).Unmap(),
			Link:     n.LinkIndex,
			Answered: n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) == 0,
		})
	}
	return found, err
}

// A Socket is a TCP socket of the host.
type Socket struct {
	Cookie                uint64
	Local, Remote         netip.Addr
	LocalPort, RemotePort uint16
}

// A Flow is a tracked connection. Under NAT the reply's addresses differ from
// the original's.
type Flow struct {
	ID                 uint32
	Src, Dst           netip.Addr
	ReplySrc, ReplyDst netip.Addr
	Replied            bool
	Handshaken         bool // a TCP handshake was completed
	Opening            bool // one was begun, and has been neither completed nor refused
}

// A TCPState selects sockets.
type TCPState uint32

// The states. A half-open connection is one that the host has answered, and heard no more of.
const (
	Established TCPState = 1 << 1
	HalfOpen    TCPState = 1 << 3
	Listening   TCPState = 1 << 10
)

// Sockets lists the host's TCP sockets. UDP is left out, because connecting
// a UDP socket proves nothing about the other end.
//
// It makes the older request, which lists both families in one walk of the
// kernel's table. That walk is the largest cost of reading a small host.
func Sockets(state TCPState) ([]Socket, error) {
	const (
		getSockets           = 18     // TCPDIAG_GETSOCK
		requestLen, replyLen = 60, 72 // struct inet_diag_req and inet_diag_msg
	)
	sockets, request := []Socket{}, make([]byte, requestLen)
	binary.NativeEndian.PutUint32(request[52:], uint32(state))
	err := dump(unix.NETLINK_SOCK_DIAG, getSockets, request, replyLen, func(msg []byte) {
		size := unspecified(msg[0]).BitLen() / 8
		sockets = append(sockets, Socket{
			Local:      addrOf(msg[8:][:size]).Unmap(),
			Remote:     addrOf(msg[24:][:size]).Unmap(),
			LocalPort:  binary.BigEndian.Uint16(msg[4:]),
			RemotePort: binary.BigEndian.Uint16(msg[6:]),
			Cookie:     binary.NativeEndian.Uint64(msg[44:]),
		})
	})
	if err != nil {
		return nil, err
	}
	return sockets, nil
}

// Flows streams the connections that the kernel tracks. It costs about ten
// milliseconds even when there are none, so no request may wait for it.
func Flows(yield func(Flow)) error {
	const (
		request            = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
		seenReply, assured = 1 << 1, 1 << 2 // IPS_SEEN_REPLY and IPS_ASSURED
	)
	err := dump(unix.NETLINK_NETFILTER, request, make([]byte, nl.SizeofNfgenmsg), nl.SizeofNfgenmsg, func(msg []byte) {
		var (
			flow            Flow
			status          uint32
			protocol, state byte
		)
		for kind, value := range attributes(msg[nl.SizeofNfgenmsg:]) {
			switch {
			case kind == nl.CTA_TUPLE_ORIG:
				flow.Src, flow.Dst, protocol = parseTuple(value)
			case kind == nl.CTA_TUPLE_REPLY:
				flow.ReplySrc, flow.ReplyDst, _ = parseTuple(value)
			case kind == nl.CTA_STATUS && len(value) == 4:
				status = binary.BigEndian.Uint32(value)
			case kind == nl.CTA_PROTOINFO:
				state = tcpState(value)
			case kind == nl.CTA_ID:
				flow.ID = uint32Of(value)
			}
		}
		flow.Replied = status&seenReply != 0
		// One blind ACK in 65,000 passes for a handshake here. The real end knows better, and resets it.
		flow.Handshaken = status&assured != 0 && protocol == unix.IPPROTO_TCP && state != nl.TCP_CONNTRACK_CLOSE
		flow.Opening = state == nl.TCP_CONNTRACK_SYN_SENT || state == nl.TCP_CONNTRACK_SYN_RECV
		if flow.Src.IsValid() && flow.ReplySrc.IsValid() {
			yield(flow)
		}
	})
	if errors.Is(err, nl.ErrDumpInterrupted) {
		return nil // Flows always change, and a sample need not be exact.
	}
	return err
}

func tcpState(protocolInfo []byte) byte {
	for protocol, b := range attributes(protocolInfo) {
		for kind, state := range attributes(b) {
			if protocol == nl.CTA_PROTOINFO_TCP && kind == nl.CTA_PROTOINFO_TCP_STATE && len(state) > 0 {
				return state[0]
			}
		}
	}
	return nl.TCP_CONNTRACK_NONE
}

func parseTuple(b []byte) (src, dst netip.Addr, protocol byte) {
	for part, b := range attributes(b) {
		for kind, value := range attributes(b) {
			switch {
			case part == nl.CTA_TUPLE_IP && (kind == nl.CTA_IP_V4_SRC || kind == nl.CTA_IP_V6_SRC):
				src = addrOf(value)
			case part == nl.CTA_TUPLE_IP && (kind == nl.CTA_IP_V4_DST || kind == nl.CTA_IP_V6_DST):
				dst = addrOf(value)
			case part == nl.CTA_TUPLE_PROTO && kind == nl.CTA_PROTO_NUM && len(value) > 0:
				protocol = value[0]
			}
		}
	}
	return src, dst, protocol
}

// FlowCount returns the number of tracked connections, or 0 if it cannot tell.
// It is nearly free, and so says when Flows is worth calling.
func FlowCount() int {
	b, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	n, _ := strconv.Atoi(strings.TrimSpace(string(b)))
	return n
}
