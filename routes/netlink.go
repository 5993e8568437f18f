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

// A conn is a netlink socket that reads into one buffer. The library's allocates
// 64 KiB for each read, which a million routes or a busy router make the main cost.
type conn struct {
	fd  int
	buf []byte
}

func open(protocol int) (*conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, err
	}
	return &conn{fd, make([]byte, 32<<10)}, nil // The kernel fills no more than this.
}

func (c *conn) close() {
	_ = unix.Close(c.fd)
}

// A message is valid until the next receive.
type message struct {
	kind, flags uint16
	data        []byte
}

// receive reads one datagram, and passes on its messages if the kernel sent it.
func (c *conn) receive(flags int, each func(message)) error {
	n, from, err := unix.Recvfrom(c.fd, c.buf, flags|unix.MSG_TRUNC)
	switch sender, _ := from.(*unix.SockaddrNetlink); {
	case errors.Is(err, unix.EINTR):
		return nil
	case err != nil:
		return err
	case sender == nil || sender.Pid != nl.PidKernel:
		return nil
	case n > len(c.buf):
		return unix.EMSGSIZE
	}
	for b := c.buf[:n]; len(b) >= unix.NLMSG_HDRLEN; {
		size := int(uint32Of(b))
		if size < unix.NLMSG_HDRLEN || size > len(b) {
			return unix.EBADMSG
		}
		each(message{binary.NativeEndian.Uint16(b[4:]), binary.NativeEndian.Uint16(b[6:]), b[unix.NLMSG_HDRLEN:size]})
		b = skip(b, size)
	}
	return nil
}

// dump streams the messages of one listing. Those shorter than minLen, the size
// of their fixed header, are left out.
func dump(protocol, request int, payload []byte, minLen int, each func(msg []byte)) error {
	c, err := open(protocol)
	if err != nil {
		return err
	}
	defer c.close()
	req := nl.NewNetlinkRequest(request, unix.NLM_F_DUMP)
	req.AddRawData(payload)
	if err := errors.Join(
		unix.SetsockoptTimeval(c.fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 30}),
		unix.Sendto(c.fd, req.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}),
	); err != nil {
		return err
	}

	var done, interrupted bool
	var errno unix.Errno
	for !done && err == nil {
		err = c.receive(0, func(m message) {
			interrupted = interrupted || m.flags&unix.NLM_F_DUMP_INTR != 0
			if m.kind == unix.NLMSG_DONE || m.kind == unix.NLMSG_ERROR {
				done, errno = true, unix.Errno(-int32(uint32Of(m.data)))
			} else if len(m.data) >= minLen {
				each(m.data)
			}
		})
	}
	switch {
	case errno == unix.EPERM:
		return fmt.Errorf("%w (it needs CAP_NET_ADMIN)", errno)
	case errno != 0:
		return errno
	case err == nil && interrupted:
		return nl.ErrDumpInterrupted
	}
	return err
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
