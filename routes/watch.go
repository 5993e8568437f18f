package routes

import (
	"context"
	"fmt"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

// Watch calls notify for each change of a link, address, route or rule, until
// ctx ends or the subscription breaks, as it does when the kernel drops events.
// The first call has an empty event and says that the subscription stands.
//
// Events cannot replace reading: when a link goes down, the kernel removes its
// IPv4 routes without a word.
func Watch(ctx context.Context, notify func(host.Event)) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return fmt.Errorf("subscribing to route changes: %w", err)
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, socket.Close)()
	const roomForBursts = 1 << 20
	if socket.SetReceiveBufferSize(roomForBursts, true) != nil {
		_ = socket.SetReceiveBufferSize(roomForBursts, false) // Less room only means resubscribing sooner.
	}

	notify(host.Event{})
	for {
		msgs, from, err := socket.Receive()
		if err != nil {
			return fmt.Errorf("receiving route changes: %w", err)
		}
		for _, msg := range msgs {
			if event, ok := parseEvent(msg); ok && from.Pid == nl.PidKernel {
				notify(event)
			}
		}
	}
}

func parseEvent(msg syscall.NetlinkMessage) (host.Event, bool) {
	switch kind := msg.Header.Type; kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		// Messages of the bridge family are about a port, not about the link.
		if len(msg.Data) < unix.SizeofIfInfomsg || msg.Data[0] != unix.AF_UNSPEC {
			return host.Event{}, false
		}
		link := parseLink(msg.Data)
		return host.Event{Link: &link, Removed: kind == unix.RTM_DELLINK}, true
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		if len(msg.Data) < unix.SizeofIfAddrmsg {
			return host.Event{}, false
		}
		addr, ok := parseAddress(msg.Data)
		return host.Event{Address: &addr, Removed: kind == unix.RTM_DELADDR}, ok
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		if len(msg.Data) < unix.SizeofRtMsg {
			return host.Event{}, false
		}
		var route host.Route
		_, ok := parseRoute(msg.Data, &route)
		return host.Event{Route: &route, Removed: kind == unix.RTM_DELROUTE}, ok
	}
	return host.Event{}, true
}
