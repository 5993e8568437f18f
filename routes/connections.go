package routes

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A Socket is an established TCP socket of the host.
type Socket struct {
	Cookie        uint64
	Local, Remote netip.Addr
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

// Sockets lists the host's established TCP sockets. UDP is left out, because
// connecting a UDP socket proves nothing about the other end.
//
// It makes the older request, which lists both families in one walk of the
// kernel's table. That walk is the largest cost of reading a small host.
func Sockets() ([]Socket, error) {
	const established = 1 << 1
	return sockets(established)
}

// HalfOpen lists the TCP connections that the host has answered, and heard no more of.
func HalfOpen() ([]Socket, error) {
	const synReceived = 1 << 3
	return sockets(synReceived)
}

func sockets(states uint32) ([]Socket, error) {
	const (
		getSockets           = 18     // TCPDIAG_GETSOCK
		requestLen, replyLen = 60, 72 // struct inet_diag_req and inet_diag_msg
	)
	sockets, request := []Socket{}, make([]byte, requestLen)
	binary.NativeEndian.PutUint32(request[52:], states)
	err := dump(unix.NETLINK_SOCK_DIAG, getSockets, request, replyLen, func(msg []byte) {
		size := unspecified(msg[0]).BitLen() / 8
		sockets = append(sockets, Socket{
			Local:  addrOf(msg[8:][:size]).Unmap(),
			Remote: addrOf(msg[24:][:size]).Unmap(),
			Cookie: binary.NativeEndian.Uint64(msg[44:]),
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
