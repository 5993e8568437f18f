package routes

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"

	"safe-ipam/routes/host"
)

// outside returns addresses that stand for the internet, with one in each half of IPv4.
// The kernel is asked about them, and nothing is sent.
func outside() []netip.Addr {
	return []netip.Addr{netip.MustParseAddr("64.0.0.1"), netip.MustParseAddr("200.0.0.1"), netip.MustParseAddr("2600::1")}
}

// ReadEgress asks the kernel which of a snapshot's default routes it really uses, and where it sends packets for their
// gateways and for some name servers.
func ReadEgress(snap *host.Snapshot, nameServers []netip.Addr) (e host.Egress, _ error) {
	ways, err := waysOut(snap)
	if err != nil {
		return e, err
	}
	for _, route := range usedDefaults(snap, ways) {
		to, err := destination(snap.Links, route.Gateway)
		if err != nil {
			return e, err
		}
		e.Gateways = append(e.Gateways, host.Gateway{
			Destination: to,
			Uplink:      route.Link,
			Strict:      route.Gateway.Is4() && isStrict(route.Link),
		})
	}
	for _, server := range nameServers {
		to, err := destination(snap.Links, server)
		if err != nil {
			return e, err
		}
		e.NameServers = append(e.NameServers, to)
	}
	return e, nil
}

// A wayOut is where the kernel sends some of the packets for the outside.
type wayOut struct {
	Way
	v6 bool
}

// waysOut looks up a plain packet, and one for each source and mark that a rule singles out.
// A VPN marks the packets of its tunnel.
func waysOut(snap *host.Snapshot) (ways []wayOut, _ error) {
	rules, err := uninterrupted(listRules)
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's policy rules: %w", err)
	}
	for _, to := range outside() {
		if !slices.ContainsFunc(snap.Defaults, func(r host.DefaultRoute) bool { return r.Dst.Addr().Is6() == to.Is6() }) {
			continue // The kernel may lack the family.
		}
		family := byte(nl.GetIPFamily(to.AsSlice()))
		packets := []netlink.RouteGetOptions{{}}
		for _, rule := range rules[family] {
			if rule.Mark != 0 {
				packets = append(packets, netlink.RouteGetOptions{Mark: rule.Mark})
			}
			if i := slices.IndexFunc(snap.Addresses, func(own host.Address) bool { return rule.From.Contains(own.Addr) }); i >= 0 {
				packets = append(packets, netlink.RouteGetOptions{SrcAddr: snap.Addresses[i].Addr.AsSlice()})
			}
		}
		for _, packet := range packets {
			way, _, err := lookup(snap.Links, to, packet)
			if err != nil {
				return nil, err
			}
			ways = append(ways, wayOut{way, to.Is6()})
		}
	}
	return ways, nil
}

// usedDefaults returns the default routes with a gateway that carry packets, given the ways that the packets take.
// A tunnel's own packets leave by the route that it has overruled, so that counts too.
func usedDefaults(snap *host.Snapshot, ways []wayOut) (used []host.DefaultRoute) {
	byPreference := func(a, b host.DefaultRoute) int {
		return cmp.Or(cmp.Compare(b.Dst.Bits(), a.Dst.Bits()), cmp.Compare(a.Metric, b.Metric))
	}
	isTunnel := func(r host.DefaultRoute) bool {
		return r.Dst.Bits() > 0 || slices.ContainsFunc(snap.Links, func(l host.Link) bool { return l.Name == r.Link && l.Tunnel })
	}
	for _, way := range ways {
		table := slices.DeleteFunc(slices.Clone(snap.Defaults), func(r host.DefaultRoute) bool {
			return r.Table != way.Table || r.Dst.Addr().Is6() != way.v6
		})
		slices.SortStableFunc(table, byPreference)
		taken := slices.IndexFunc(table, func(r host.DefaultRoute) bool { return r.Link == way.Link })
		if taken < 0 {
			continue
		}
		last := taken
		for isTunnel(table[last]) && last+1 < len(table) {
			last++
		}
		for _, r := range table {
			inUse := byPreference(table[taken], r) <= 0 && byPreference(r, table[last]) <= 0
			if inUse && r.Gateway.IsValid() && !slices.Contains(used, r) {
				used = append(used, r)
			}
		}
	}
	return used
}

func destination(links []host.Link, to netip.Addr) (host.Destination, error) {
	way, bits, err := lookup(links, to, netlink.RouteGetOptions{FIBMatch: true})
	return host.Destination{Addr: to, Link: way.Link, Bits: bits, Table: way.Table}, err
}

// isStrict reports whether an interface checks that the sender of an ARP request is routed to it.
// One that has just gone checks nothing.
func isStrict(link string) bool {
	setting := func(name string) string {
		forAll, _ := os.ReadFile("/proc/sys/net/ipv4/conf/all/" + name)
		own, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + link + "/" + name)
		return strings.TrimSpace(max(string(forAll), string(own)))
	}
	return setting("rp_filter") == "1" || setting("arp_filter") == "1"
}
