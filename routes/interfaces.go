package routes

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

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

func listAddresses() (addrs []host.LinkAddress, err error) {
	list, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range list {
		if a.IPNet == nil {
			continue // It is of another family, such as MCTP.
		}
		// On a point-to-point link the subnet is the peer's.
		far := cmp.Or(a.Peer, a.IPNet)
		bits, _ := far.Mask.Size()
		if addr := linkAddress(a.LinkIndex, addrOf(a.IP), netip.PrefixFrom(addrOf(far.IP), bits)); addr.Subnet.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}

// announcedAddress reads an event, as far as the address of a bridge needs.
func announcedAddress(msg []byte) host.LinkAddress {
	var addr netip.Addr
	for kind, value := range attributes(msg[unix.SizeofIfAddrmsg:]) {
		if kind == unix.IFA_ADDRESS {
			addr = addrOf(value)
		}
	}
	return linkAddress(int(uint32Of(msg[4:])), addr, netip.PrefixFrom(addr, int(msg[1])))
}

func linkAddress(link int, addr netip.Addr, subnet netip.Prefix) host.LinkAddress {
	if subnet.Bits() == 0 {
		subnet = netip.PrefixFrom(addr, addr.BitLen()) // The kernel adds no route for a /0.
	}
	return host.LinkAddress{Link: link, Addr: addr, Subnet: subnet.Masked()}
}

// Neighbours lists the addresses that the host has looked for on its links.
func Neighbours() (found []host.Neighbour, _ error) {
	list, err := retry(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) })
	for _, n := range list {
		found = append(found, host.Neighbour{Addr: addrOf(n.IP).Unmap(), Link: n.LinkIndex, Answered: n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) == 0})
	}
	return found, err
}
