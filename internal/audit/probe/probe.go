// Package guest plugs a throwaway network namespace into a bridge, to stand in
// for a container without an image. It is the only code that changes the
// kernel's network state, and only doctor --probe uses it.
package probe

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// An Outcome says how far a connection got.
type Outcome struct {
	// Err is nil if the connection was made.
	Err error
	// Resolved says that the other end answered ARP or neighbour discovery.
	Resolved bool
}

// Connect makes a TCP connection from addr on the bridge to a neighbour.
//
// The namespace has no name and no process, so even after SIGKILL the kernel
// removes it, and the veth pair with it.
func Connect(ctx context.Context, bridge string, addr netip.Prefix, to netip.AddrPort) (outcome Outcome, err error) {
	outside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return outcome, err
	}
	defer outside.Close()
	master, err := outside.LinkByName(bridge)
	if err != nil {
		return outcome, fmt.Errorf("bridge %s: %w", bridge, err)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // For good: the thread must not serve anyone else.
		outcome, err = visit(ctx, outside, master.Attrs(), addr, to)
	}()
	<-done
	return outcome, err
}

// visit moves its thread to a new namespace. Outside stays in the host's.
func visit(ctx context.Context, outside *netlink.Handle, bridge *netlink.LinkAttrs, addr netip.Prefix, to netip.AddrPort) (_ Outcome, err error) {
	ns, err := netns.New()
	if err != nil {
		return Outcome{}, fmt.Errorf("making a network namespace: %w", err)
	}
	defer func() { _ = ns.Close() }()

	// The port is named as Docker's are, or the bridge would no longer look like Docker's.
	port := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(ns)}
	port.Name, port.MTU, port.Flags = fmt.Sprintf("veth%07x", rand.IntN(1<<28)), bridge.MTU, net.FlagUp
	if err := outside.LinkAdd(port); err != nil {
		return Outcome{}, fmt.Errorf("making a veth pair: %w", err)
	}
	defer func() { err = errors.Join(err, outside.LinkDel(port)) }()

	eth, err := netlink.LinkByName(port.PeerName)
	if err != nil {
		return Outcome{}, err
	}
	if err := errors.Join(
		outside.LinkSetMasterByIndex(port, bridge.Index),
		netlink.AddrAdd(eth, &netlink.Addr{IPNet: netipx.PrefixIPNet(addr), Flags: unix.IFA_F_NODAD}),
		netlink.LinkSetUp(eth),
	); err != nil {
		return Outcome{}, fmt.Errorf("joining bridge %s: %w", bridge.Name, err)
	}

	conn, failure := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, to)
	if failure == nil {
		_ = conn.SetLinger(0) // A socket that lingered would outlive its peer.
		return Outcome{Resolved: true}, conn.Close()
	}
	neighbours, err := netlink.NeighList(eth.Attrs().Index, netlink.FAMILY_ALL)
	return Outcome{Err: failure, Resolved: slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool {
		return n.IP.Equal(to.Addr().AsSlice()) && n.State&(unix.NUD_INCOMPLETE|unix.NUD_FAILED) == 0
	})}, err
}
