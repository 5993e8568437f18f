// Package routes takes snapshots of the host's network state, and watches it for
// changes. It changes nothing and sends no packet.
//
// The large dumps are parsed here from raw netlink messages. The library's own
// listings need gigabytes for a million routes, and omit nexthop objects and
// the action of a rule.
package routes

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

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
	return t.classify(b), nil
}

// Interfaces is a snapshot of the links and their addresses alone, which costs little however many routes there are.
func (t *Tracker) Interfaces() (*host.Snapshot, error) {
	b := newBuilder(host.Query{})
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	return t.classify(b), nil
}

func read(query host.Query) (*builder, error) {
	b := newBuilder(query)
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	rules, err := uninterrupted(listRules)
	b.Skip("policy rules", err)
	b.Rules(rules[unix.AF_INET])
	b.Rules(rules[unix.AF_INET6])
	if err := dumpRoutes(b.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	selectors, err := uninterrupted(listIPsec)
	b.Skip("IPsec policies", err)
	for _, remote := range selectors {
		b.destination(host.Obstacle{Prefix: remote, Kind: host.KindIPsec})
	}
	servers, err := NameServers()
	b.Skip("name servers", err)
	servers = append(servers, query.NameServers...)
	slices.SortFunc(servers, netip.Addr.Compare)
	for _, addr := range slices.Compact(servers) {
		b.Resolver(addr)
	}
	b.sockets, err = Sockets(Established)
	b.Skip("sockets", err)
	if query.Firewall {
		b.snap.Firewall = ReadFirewall()
	}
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
