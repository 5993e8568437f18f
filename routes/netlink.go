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

// dump streams the messages of one netlink listing. Those shorter than
// minLen, the size of their fixed header, are left out.
func dump(protocol, request int, payload []byte, minLen int, each func(msg []byte)) error {
	req := nl.NewNetlinkRequest(request, unix.NLM_F_DUMP)
	req.AddRawData(payload)
	return explain(req.ExecuteIter(protocol, 0, func(msg []byte) bool {
		if len(msg) >= minLen {
			each(msg)
		}
		return true
	}))
}

func explain(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w (it needs CAP_NET_ADMIN)", err)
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
