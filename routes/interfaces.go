package routes

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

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

func listAddresses() ([]host.LinkAddress, error) {
	var addrs []host.LinkAddress
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETADDR, make([]byte, unix.SizeofIfAddrmsg), unix.SizeofIfAddrmsg, func(msg []byte) {
		if a, ok := parseAddress(msg); ok {
			addrs = append(addrs, a)
		}
	})
	return addrs, err
}

func parseAddress(msg []byte) (host.LinkAddress, bool) {
	// On a point-to-point link IFA_ADDRESS is the peer. Elsewhere IFA_LOCAL
	// repeats it, or is absent.
	var local, far netip.Addr
	for kind, value := range attributes(msg[unix.SizeofIfAddrmsg:]) {
		switch kind {
		case unix.IFA_LOCAL:
			local = addrOf(value)
		case unix.IFA_ADDRESS:
			far = addrOf(value)
		}
	}
	if !local.IsValid() {
		local = far
	} else if !far.IsValid() {
		far = local
	}
	subnet := netip.PrefixFrom(far, int(msg[1])).Masked()
	if subnet.Bits() == 0 {
		subnet = netip.PrefixFrom(local, local.BitLen()) // The kernel adds no route for a /0.
	}
	a := host.LinkAddress{Link: int(uint32Of(msg[4:])), Addr: local, Subnet: subnet}
	return a, unspecified(msg[0]).IsValid() && subnet.IsValid()
}
