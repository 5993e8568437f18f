package routes

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/job"
)

// A Watcher has the host read again whenever it may have changed. An event only prompts a
// read, because events cannot replace one: a subscription loses some, and when a link goes
// down, the kernel removes its IPv4 routes without a word.
type Watcher struct {
	// Job lets a burst of changes end, and paces the reads. Kicking it asks for one.
	*job.Job
	// Tracker is told of each event.
	Tracker *Tracker
}

// Run calls read now and after each change, until ctx ends. Failed is as for the job.
func (w Watcher) Run(ctx context.Context, read func(context.Context) error, failed func(error)) {
	const resubscribeAfter = time.Second
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { w.pollUnannounced(ctx) })
	wg.Go(func() {
		for ; ctx.Err() == nil; job.Sleep(ctx, resubscribeAfter) {
			w.watchInterfaces(ctx)
			w.Kick() // Events may have been lost.
		}
	})
	w.Job.Run(ctx, func(ctx context.Context) error {
		w.kickAtNextRoute(ctx) // This comes first, so that no change falls between the two.
		return read(ctx)
	}, failed)
}

// Diff compares the outcomes of two reads. Items with the same key count as one.
func Diff[T any, K comparable](before, after []T, key func(T) K) (added, removed []T) {
	without := func(items, others []T) []T {
		has := map[K]bool{}
		for _, item := range others {
			has[key(item)] = true
		}
		return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return has[key(item)] })
	}
	return without(after, before), without(before, after)
}

// watchInterfaces follows links and addresses, until ctx ends or the subscription breaks,
// as it does when the kernel drops events.
//
// The library's LinkSubscribe and AddrSubscribe have a socket each, which loses
// the order: an address could arrive before its bridge, or after it has gone.
func (w Watcher) watchInterfaces(ctx context.Context) {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR)
	if err != nil {
		return
	}
	const roomForBursts = 1 << 20
	_ = s.SetReceiveBufferSize(roomForBursts, true) // Less room only means resubscribing sooner.
	w.Kick()                                        // for what has changed until now
	receive(ctx, s, func(m syscall.NetlinkMessage) bool {
		if w.Tracker.notice(m) {
			w.Kick()
		}
		return true
	})
}

// kickAtNextRoute kicks once: at the next change of a route, a rule or a nexthop object, or
// when it can no longer tell, unless ctx ends first. The subscription then ends, so a table
// that keeps changing costs nothing between two reads.
func (w Watcher) kickAtNextRoute(ctx context.Context) {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		w.Kick()
		return
	}
	go func() {
		receive(ctx, s, func(m syscall.NetlinkMessage) bool {
			if kind := m.Header.Type; kind != unix.RTM_NEWROUTE && kind != unix.RTM_DELROUTE || len(m.Data) < unix.SizeofRtMsg {
				return false
			}
			var route Route
			_, ok := parseRoute(m.Data, &route)
			return !ok || route.Routine() && (!route.steering || m.Header.Type == unix.RTM_NEWROUTE) // It may have to be put back.
		})
		if ctx.Err() == nil {
			w.Kick()
		}
	}()
}

// pollUnannounced looks at what changes with no event: the IPsec selectors and the name servers.
func (w Watcher) pollUnannounced(ctx context.Context) {
	const pollInterval = 4 * time.Second
	var selectors []netip.Prefix
	var servers []netip.Addr
	job.Poll(ctx, pollInterval, func() {
		selectorsNow, _ := uninterrupted(listIPsec) // A snapshot says what cannot be read.
		serversNow, _ := NameServers()
		if !slices.Equal(selectors, selectorsNow) || !slices.Equal(servers, serversNow) {
			selectors = selectorsNow
			servers = serversNow
			w.Kick()
		}
	})
}

// receive passes on the kernel's messages for as long as more is true of them,
// or until the subscription breaks, and then closes the socket.
func receive(ctx context.Context, s *nl.NetlinkSocket, more func(syscall.NetlinkMessage) bool) {
	defer s.Close()
	defer context.AfterFunc(ctx, s.Close)()
	for {
		messages, from, err := s.Receive()
		if err != nil {
			return
		}
		for _, m := range messages {
			if from.Pid == nl.PidKernel && !more(m) {
				return
			}
		}
	}
}
