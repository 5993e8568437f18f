package routes

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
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

// retry repeats a listing that a concurrent change has interrupted, as the
// creation of many networks at once does.
func retry[T any](list func() (T, error)) (T, error) {
	const attempts = 12
	for attempt := 1; ; attempt++ {
		result, err := list()
		if !errors.Is(err, nl.ErrDumpInterrupted) {
			return result, err
		}
		if attempt == attempts {
			// Not wrapped, so that an enclosing retry does not start over.
			return result, fmt.Errorf("they changed during each of %d readings", attempts)
		}
		time.Sleep(time.Duration(attempt*attempt) * time.Millisecond)
	}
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
