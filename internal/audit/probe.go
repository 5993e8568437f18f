package audit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit/probe"
	"safe-ipam/internal/docker"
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
		a.errorAt(s, api.ProbeRouting, fmt.Sprintf("%s fails because of routing: the host %s, not to %s", attempt, describe(s, way), s.Bridge), fix...)
	case !outcome.Resolved:
		a.errorAt(s, api.ProbeLink,
			fmt.Sprintf("%s fails before it is sent: the host does not answer on %s, which is down or filters ARP", attempt, s.Bridge),
			"sudo ip link set "+text.ShellWord(s.Bridge)+" up")
	default:
		a.errorAt(s, api.ProbeFirewall,
			fmt.Sprintf("%s is stopped by the host's firewall, %s; use the line for your firewall", attempt, a.trust(ctx, s)), firewallFixes(s)...)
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
		return networkSubnet{}, fmt.Errorf("network %s has no bridge on this host, so no direct way to it; a macvlan network never has", text.Quote(name))
	}
	all := slices.DeleteFunc(subnetsOf(a.networks[i]), func(s networkSubnet) bool { return !s.Gateway.IsValid() })
	if len(all) == 0 {
		return networkSubnet{}, fmt.Errorf("the host has no address on network %s", text.Quote(name))
	}
	return slices.MinFunc(all, func(s, t networkSubnet) int { return s.Subnet.Addr().BitLen() - t.Subnet.Addr().BitLen() }), nil
}

func connect(ctx context.Context, s networkSubnet) (from netip.Addr, _ probe.Outcome, _ error) {
	from, ok := s.spare()
	if !ok {
		return from, probe.Outcome{}, fmt.Errorf("subnet %s has no free address to connect from", s.Subnet)
	}
	// An IPv6 gateway cannot be bound by itself until the bridge has a port.
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		return conn.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
	}}
	listener, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(s.Gateway, 0).String())
	if err != nil {
		return from, probe.Outcome{}, err
	}
	defer func() { _ = listener.Close() }()
	// A new port can take a second to forward, and a lost SYN another to be resent.
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	to := netip.AddrPortFrom(s.Gateway, listener.Addr().(*net.TCPAddr).AddrPort().Port())
	outcome, err := probe.Connect(ctx, s.Bridge, netip.PrefixFrom(from, s.Subnet.Bits()), to)
	return from, outcome, err
}

// trust says whom the firewall does let in, by trying from docker0.
func (a *audit) trust(ctx context.Context, s networkSubnet) string {
	if standard, err := a.probeSubnet("bridge"); err == nil && s.Network != "bridge" {
		if _, outcome, err := connect(ctx, standard); err == nil && outcome.Err == nil {
			return fmt.Sprintf("which trusts %s but not %s", standard.Bridge, s.Bridge)
		}
	}
	return "which does not trust " + s.Bridge
}

func firewallFixes(s networkSubnet) []string {
	bridge, iptables := text.ShellWord(s.Bridge), "iptables"
	if s.Gateway.Is6() {
		iptables = "ip6tables"
	}
	return []string{
		fmt.Sprintf("sudo nft insert rule inet filter input iifname %s accept  # nftables", text.ShellWord(`"`+s.Bridge+`"`)),
		fmt.Sprintf("sudo %s -I INPUT -i %s -j ACCEPT  # iptables", iptables, bridge),
		fmt.Sprintf("sudo ufw allow in on %s  # ufw", bridge),
		fmt.Sprintf("sudo firewall-cmd --permanent --zone=trusted --add-source=%s && sudo firewall-cmd --reload  # firewalld", s.Subnet),
		fmt.Sprintf("networking.firewall.trustedInterfaces = [ %s ];  # NixOS", strings.ReplaceAll(strconv.Quote(s.Bridge), "${", `\${`)),
	}
}
