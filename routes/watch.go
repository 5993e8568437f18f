package routes

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
)

// WatchInterfaces calls notify for each change of a link or an address, until
// ctx ends or the subscription breaks, as it does when the kernel drops events.
// The first call has an empty event and says that the subscription stands.
//
// The library's LinkSubscribe and AddrSubscribe have a socket each, which loses
// the order: an address could arrive before its bridge, or after it has gone.
func WatchInterfaces(ctx context.Context, notify func(host.Event)) error {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR)
	if err != nil {
		return fmt.Errorf("subscribing: %w", err)
	}
	const roomForBursts = 1 << 20
	_ = s.SetReceiveBufferSize(roomForBursts, true) // Less room only means resubscribing sooner.
	notify(host.Event{})
	return receive(ctx, s, func(m syscall.NetlinkMessage) bool {
		switch kind := m.Header.Type; {
		// Messages of the bridge family are about a port, not about the link.
		case (kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK) && len(m.Data) >= unix.SizeofIfInfomsg && m.Data[0] == unix.AF_UNSPEC:
			notify(host.Event{Link: new(parseLink(m.Data)), Removed: kind == unix.RTM_DELLINK})
		case (kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR) && len(m.Data) >= unix.SizeofIfAddrmsg:
			notify(host.Event{Address: new(announcedAddress(m.Data)), Removed: kind == unix.RTM_DELADDR})
		}
		return true
	})
}

// OnNextChange calls changed once: at the next change of a route, a rule or a
// nexthop object, or with an error when it can no longer tell, unless ctx ends
// first. The subscription then ends, so a table that keeps changing costs nothing
// between two readings.
//
// Events cannot replace reading: when a link goes down, the kernel removes its
// IPv4 routes without a word.
func OnNextChange(ctx context.Context, changed func(error)) {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		changed(fmt.Errorf("subscribing: %w", err))
		return
	}
	go func() {
		err := receive(ctx, s, func(m syscall.NetlinkMessage) bool {
			if kind := m.Header.Type; kind != unix.RTM_NEWROUTE && kind != unix.RTM_DELROUTE || len(m.Data) < unix.SizeofRtMsg {
				return false
			}
			var route host.Route
			_, ok := parseRoute(m.Data, &route)
			return !ok || route.Routine()
		})
		if ctx.Err() == nil {
			changed(err)
		}
	}()
}

// Unannounced returns the obstacles that change with no event: the name servers and
// the IPsec selectors, as far as they can be read. It is cheap enough to poll.
func Unannounced() []netip.Prefix {
	prefixes, _ := retry(listIPsec)
	servers, _ := listResolvers()
	for _, addr := range servers {
		prefixes = append(prefixes, ranges.Single(addr))
	}
	return prefixes
}

// receive passes on the kernel's messages for as long as more is true of them,
// and then closes the socket.
func receive(ctx context.Context, s *nl.NetlinkSocket, more func(syscall.NetlinkMessage) bool) error {
	defer s.Close()
	defer context.AfterFunc(ctx, s.Close)()
	for {
		messages, from, err := s.Receive()
		if err != nil {
			return err
		}
		for _, m := range messages {
			if from.Pid == nl.PidKernel && !more(m) {
				return nil
			}
		}
	}
}
