package routes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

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
	c, err := subscribe()
	if err != nil {
		return fmt.Errorf("subscribing to route changes: %w", err)
	}
	defer c.close()
	// The socket stays out of Go's poller, which would wake for every event.
	ended, end, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _, _ = ended.Close(), end.Close() }()
	defer context.AfterFunc(ctx, func() { _ = end.Close() })()
	waitFor := []unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLIN}, {Fd: int32(ended.Fd()), Events: unix.POLLIN}}

	notify(host.Event{})
	for ctx.Err() == nil {
		err := c.receive(unix.MSG_DONTWAIT, func(m message) {
			if event, ok := parseEvent(m); ok {
				notify(event)
			}
		})
		if errors.Is(err, unix.EAGAIN) {
			time.Sleep(50 * time.Millisecond) // Under churn, one wake-up then serves many events.
			_, err = unix.Poll(waitFor, -1)
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("receiving route changes: %w", err)
		}
	}
	return ctx.Err()
}

func subscribe() (*conn, error) {
	c, err := open(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	addr := &unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, group := range []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE,
	} {
		addr.Groups |= 1 << (group - 1)
	}
	const roomForBursts = 1 << 20
	if unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, roomForBursts) != nil {
		_ = unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, roomForBursts) // Less room only means resubscribing sooner.
	}
	if err := unix.Bind(c.fd, addr); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func parseEvent(msg message) (host.Event, bool) {
	switch kind := msg.kind; kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		// Messages of the bridge family are about a port, not about the link.
		if len(msg.data) < unix.SizeofIfInfomsg || msg.data[0] != unix.AF_UNSPEC {
			return host.Event{}, false
		}
		link := parseLink(msg.data)
		return host.Event{Link: &link, Removed: kind == unix.RTM_DELLINK}, true
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		if len(msg.data) < unix.SizeofIfAddrmsg {
			return host.Event{}, false
		}
		addr, ok := parseAddress(msg.data)
		return host.Event{Address: &addr, Removed: kind == unix.RTM_DELADDR}, ok
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		if len(msg.data) < unix.SizeofRtMsg {
			return host.Event{}, false
		}
		var route host.Route
		_, ok := parseRoute(msg.data, &route)
		return host.Event{Route: &route, Removed: kind == unix.RTM_DELROUTE}, ok
	}
	return host.Event{}, true
}
