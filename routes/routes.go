// Package routes takes snapshots of the host's network state, and watches it for
// changes. It changes nothing and sends no packet.
//
// The large dumps are parsed here from raw netlink messages. The library's own
// listings need gigabytes for a million routes, and omit nexthop objects and
// the action of a rule.
package routes

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"safe-ipam/routes/host"
)

// Snapshot reads the host afresh. It fails if addresses or routes cannot be read, for an
// empty table would make every subnet look free. Any other source is skipped, and the
// snapshot says so.
func (t *Tracker) Snapshot(query host.Query) (*host.Snapshot, error) {
	b, err := uninterrupted(func() (*builder, error) { return read(query) })
	if err != nil {
		return nil, err
	}
	snap, _, _, _ := t.classify(b)
	return snap, nil
}

// Sample is Snapshot, but the tracker learns from it. Samples must not overlap in time.
func (t *Tracker) Sample(query host.Query) (*host.Snapshot, error) {
	b, err := uninterrupted(func() (*builder, error) { return read(query) })
	if err != nil {
		return nil, err
	}
	return t.learn(b), nil
}

// Interfaces is a snapshot of those alone, which costs little however many routes there are.
func (t *Tracker) Interfaces() (*host.Snapshot, error) {
	b := newBuilder(host.Query{})
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	snap, _, _, _ := t.classify(b)
	return snap, nil
}

func read(query host.Query) (*builder, error) {
	b := newBuilder(query)
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	b.Skip("policy rules", readRules(b))
	if err := dumpRoutes(b.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	b.Skip("IPsec policies", readIPsec(b))
	servers, err := NameServers()
	b.Skip("name servers", err)
	servers = append(servers, query.NameServers...)
	slices.SortFunc(servers, netip.Addr.Compare)
	for _, addr := range slices.Compact(servers) {
		b.Resolver(addr)
	}
	b.sockets, err = Sockets()
	b.Skip("sockets", err)
	return b, nil
}

func readInterfaces(b *builder) error {
	addrs, err := uninterrupted(listAddresses)
	if err != nil {
		return fmt.Errorf("cannot read the host's addresses: %w", err)
	}
	links, err := listLinks()
	if err != nil {
		return fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	b.Interfaces(links, addrs)
	return nil
}

// NameServers reads the host's. The second file holds those behind systemd-resolved's
// stub, and a managed plugin cannot see it.
func NameServers() (servers []netip.Addr, failures error) {
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		conf, err := os.ReadFile(path)
		if servers = append(servers, nameServers(string(conf))...); !errors.Is(err, fs.ErrNotExist) {
			failures = errors.Join(failures, err)
		}
	}
	return servers, failures
}

func nameServers(conf string) (servers []netip.Addr) {
	for line := range strings.Lines(strings.TrimPrefix(conf, "\ufeff")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		if fields := strings.Fields(line); len(fields) >= 2 && fields[0] == "nameserver" {
			if addr, err := netip.ParseAddr(fields[1]); err == nil {
				servers = append(servers, addr.WithZone("").Unmap())
			}
		}
	}
	return servers
}

// Subnets lists those of all of the host's addresses.
func Subnets() (subnets []netip.Prefix, _ error) {
	addrs, err := uninterrupted(listAddresses)
	for _, a := range addrs {
		subnets = append(subnets, a.Subnet)
	}
	return subnets, err
}

// gossip matches a socket on port 7946, which a Swarm's nodes cannot change.
var gossip = regexp.MustCompile(`(?m)^ *\d+: [0-9A-F]+:1F0A `)

// InSwarm reports whether this host may be a node of a Swarm. A new node gossips before it has
// the bridge, and one that restarts has the bridge before it gossips.
func InSwarm() bool {
	if _, err := net.InterfaceByName(host.SwarmBridge); err == nil {
		return true
	}
	for _, table := range []string{"/proc/net/udp", "/proc/net/udp6"} {
		if sockets, _ := os.ReadFile(table); gossip.Match(sockets) {
			return true
		}
	}
	return false
}
