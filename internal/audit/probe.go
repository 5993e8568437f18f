package audit

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// probe connects from a network to the host, and says what stops it.
func (a *audit) probe(ctx context.Context, name string) error {
	s, err := a.probeSubnet(name)
	if err != nil {
		return err
	}
	from, outcome, err := connect(ctx, s)
	if err != nil {
		return err
	}
	attempt := fmt.Sprintf("a connection from %s to this host at %s", from, s.Gateway)
	if outcome.Err == nil {
		a.Probe = fmt.Sprintf("network %s: %s works", s.Network, attempt)
		return nil
	}

	way, err := routes.Lookup(a.snap.Links, s.Gateway, from)
	switch {
	case err != nil:
		return err
	case way.Link != s.Bridge:
		fix := a.cure(s, ipam.Conflict{})
		if rule, captured := a.detour(s, from, way); captured {
			fix = bypass(s, rule)
		}
		a.addAt(s, finding.ProbeRouting.With(attempt, describe(way)), fix...)
	case !outcome.Resolved:
		a.addAt(s, finding.ProbeLink.With(attempt), "sudo ip link set "+text.ShellWord(s.Bridge)+" up")
	default:
		allowed := a.lastingMatch(s)
		a.addAt(s, finding.ProbeFirewall.With(attempt, a.trust(ctx, s), allowed), allowed.firewallFixes(s.Subnet.Addr().Is6())...)
	}
	return nil
}

func (a *audit) probeSubnet(name string) (networkSubnet, error) {
	i := slices.IndexFunc(a.networks, func(n docker.Network) bool {
		return n.Name == name || len(name) >= 12 && strings.HasPrefix(n.ID, name)
	})
	switch {
	case os.Geteuid() != 0:
		return networkSubnet{}, errors.New("it needs root, to make a network namespace")
	case a.docker == nil:
		return networkSubnet{}, errors.New("it needs Docker, to know which addresses are free")
	case i < 0:
		return networkSubnet{}, fmt.Errorf("no network with addresses is named %s; see 'docker network ls'", text.Quote(name))
	case !slices.ContainsFunc(a.snap.Links, func(l host.Link) bool { return l.Name == a.networks[i].Bridge() }):
		return networkSubnet{}, fmt.Errorf("network %s has no bridge on this host, so no direct way to it; a macvlan network never has",
			text.Quote(name))
	}
	all := slices.DeleteFunc(subnetsOf(a.networks[i]), func(s networkSubnet) bool { return !s.Gateway.IsValid() })
	if len(all) == 0 {
		return networkSubnet{}, fmt.Errorf("the host has no address on network %s", text.Quote(name))
	}
	return slices.MinFunc(all, func(s, t networkSubnet) int { return s.Subnet.Addr().BitLen() - t.Subnet.Addr().BitLen() }), nil
}

func connect(ctx context.Context, s networkSubnet) (from netip.Addr, _ dialResult, _ error) {
	const connectTimeout = 5 * time.Second
	from, ok := s.spare()
	if !ok {
		return from, dialResult{}, fmt.Errorf("subnet %s has no free address to connect from", s.Subnet)
	}
	// An IPv6 gateway cannot be bound by itself until the bridge has a port.
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		return conn.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
	}}
	listener, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(s.Gateway, 0).String())
	if err != nil {
		return from, dialResult{}, err
	}
	defer func() { _ = listener.Close() }()
	// A new port can take a second to forward, and a lost SYN another to be resent.
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	to := netip.AddrPortFrom(s.Gateway, listener.Addr().(*net.TCPAddr).AddrPort().Port())
	outcome, err := dialFromNamespace(ctx, s.Bridge, netip.PrefixFrom(from, s.Subnet.Bits()), to)
	return from, outcome, err
}

// trust says whom the firewall does let in, by trying from docker0.
func (a *audit) trust(ctx context.Context, s networkSubnet) string {
	if standard, err := a.probeSubnet("bridge"); err == nil && s.Network != "bridge" {
		if _, outcome, err := connect(ctx, standard); err == nil && outcome.Err == nil {
			return fmt.Sprintf("trusts %s but not this network", standard.Bridge)
		}
	}
	return "does not trust this network"
}

// A dialResult says how far a connection got.
type dialResult struct {
	// Err is nil if the connection was made.
	Err error
	// Resolved says that the other end answered ARP or neighbour discovery.
	Resolved bool
}

// dialFromNamespace makes a TCP connection from addr on the bridge to a neighbour.
//
// The namespace has no name and no process, so even after SIGKILL the kernel
// removes it, and the veth pair with it.
func dialFromNamespace(ctx context.Context, bridge string, addr netip.Prefix, to netip.AddrPort) (outcome dialResult, err error) {
	outside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return outcome, err
	}
	defer outside.Close()
	master, err := outside.LinkByName(bridge)
	if err != nil {
		return outcome, fmt.Errorf("bridge %s: %w", bridge, err)
	}
	visited := <-job.Go(func() (dialResult, error) {
		runtime.LockOSThread() // For good: the thread must not serve anyone else.
		return visit(ctx, outside, master.Attrs(), addr, to)
	})
	return visited.Value, visited.Err
}

// visit moves its thread to a new namespace. Outside stays in the host's.
func visit(
	ctx context.Context, outside *netlink.Handle, bridge *netlink.LinkAttrs, addr netip.Prefix, to netip.AddrPort,
) (_ dialResult, err error) {
	ns, err := netns.New()
	if err != nil {
		return dialResult{}, fmt.Errorf("making a network namespace: %w", err)
	}
	defer func() { _ = ns.Close() }()

	// The port is named as Docker's are, or the bridge would no longer look like Docker's.
	port := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(ns)}
	port.Name = fmt.Sprintf("veth%07x", rand.IntN(1<<28))
	port.MTU = bridge.MTU
	port.Flags = net.FlagUp
	if err := outside.LinkAdd(port); err != nil {
		return dialResult{}, fmt.Errorf("making a veth pair: %w", err)
	}
	defer func() { err = errors.Join(err, outside.LinkDel(port)) }()

	eth, err := netlink.LinkByName(port.PeerName)
	if err != nil {
		return dialResult{}, err
	}
	if err := errors.Join(
		outside.LinkSetMasterByIndex(port, bridge.Index),
		netlink.AddrAdd(eth, &netlink.Addr{IPNet: netipx.PrefixIPNet(addr), Flags: unix.IFA_F_NODAD}),
		netlink.LinkSetUp(eth),
	); err != nil {
		return dialResult{}, fmt.Errorf("joining bridge %s: %w", bridge.Name, err)
	}

	conn, failure := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, to)
	if failure == nil {
		_ = conn.SetLinger(0) // A socket that lingered would outlive its peer.
		return dialResult{Resolved: true}, conn.Close()
	}
	neighbours, err := routes.Neighbours()
	return dialResult{
		Err:      failure,
		Resolved: slices.Contains(neighbours, routes.Neighbour{Addr: to.Addr(), Link: eth.Attrs().Index, Answered: true}),
	}, err
}
