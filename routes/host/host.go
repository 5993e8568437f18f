// Package host describes a host's network state as plain values. Package routes
// makes them, and package ipam decides on them without ever reaching the kernel.
package host

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// A Kind says why a range is in use.
type Kind string

// The kinds of obstacle. A flow is only ever remembered, and the last four
// are not seen on the host but known beforehand.
const (
	KindGateway   Kind = "gateway"
	KindInterface Kind = "interface"
	KindAddress   Kind = "address" // the host's own, in a sparse subnet
	KindRoute     Kind = "route"
	KindNextHop   Kind = "next-hop"
	KindResolver  Kind = "resolver"
	KindRule      Kind = "rule"
	KindIPsec     Kind = "ipsec"
	KindPeer      Kind = "peer"
	KindFlow      Kind = "flow"
	KindPromised  Kind = "promised" // to docker0, by dockerd's settings
	KindExclude   Kind = "exclude"
	KindLoopback  Kind = "loopback"
	KindMulticast Kind = "multicast"
)

// rank orders kinds by how well they explain a refusal.
func (k Kind) rank() int {
	return slices.Index([]Kind{
		KindGateway, KindInterface, KindAddress, KindRoute, KindNextHop, KindResolver, KindRule, KindIPsec, KindPeer, KindFlow,
	}, k)
}

// Ignorable reports whether IGNORE_ROUTES applies to this kind.
func (k Kind) Ignorable() bool {
	return k == KindRoute || k == KindRule || k == KindIPsec
}

// IsHop reports whether the kind stands for a router's address.
func (k Kind) IsHop() bool {
	return k == KindGateway || k == KindNextHop
}

// The routing tables that the kernel gives a meaning.
const (
	TableMain  = 254
	TableLocal = 255
)

// An Obstacle is a range that the host uses, with the place where it was seen.
type Obstacle struct {
	Prefix netip.Prefix `json:"prefix"`
	Kind   Kind         `json:"kind"`
	Link   string       `json:"link,omitempty"`
	// Network is the one whose bridge Link is, if the agent has told of it.
	Network string `json:"network,omitempty"`
	Table   uint32 `json:"table,omitempty"`
	// Ahead is the priority of a rule that reaches this before the main table.
	Ahead uint32 `json:"rule_priority,omitempty"`
	// OnLink marks an IPv4 link-scope route of the main table. dockerd
	// rejects an automatic block that overlaps one.
	OnLink bool `json:"-"`
	// Sparse marks a range that stands for the few addresses known in it: a link's IPv6 subnet, a
	// delegated prefix that is rejected until it is assigned, or all of IPv4's link-local space.
	Sparse bool `json:"-"`
	// Copy marks a VPN client's copy of a container network's route. Original is
	// that network's bridge, while it has one.
	Copy     bool  `json:"copy,omitempty"`
	Original *Link `json:"-"`
	// Outranked marks a route of the main table that loses to a bridge's own.
	Outranked bool `json:"-"`
	// Container marks what belongs to a container network, and so is no hint.
	Container bool `json:"container,omitempty"`
	// Seen is when it was last seen, if it is only remembered.
	Seen time.Time `json:"-"`
	// Exclusion is the entry that one of KindExclude stands for.
	Exclusion *Exclusion `json:"-"`
}

// String names the obstacle and its source, for use inside a sentence.
func (o Obstacle) String() string {
	if o.Kind == KindExclude {
		return o.Exclusion.String()
	}
	format := map[Kind]string{ // Each takes the range, or its address.
		KindGateway:   "this host's default gateway %[2]s",
		KindInterface: "the interface subnet %[1]s",
		KindAddress:   "this host's address %[2]s",
		KindRoute:     "the route %[1]s",
		KindNextHop:   "the next hop %[2]s",
		KindResolver:  "the name server %[2]s",
		KindRule:      "the policy rule to %[1]s",
		KindIPsec:     "the IPsec policy for %[1]s",
		KindPeer:      "the live peer %[2]s",
		KindPromised:  "%[1]s, which dockerd takes at its next start",
		KindLoopback:  "the loopback space %[1]s",
		KindMulticast: "the multicast space %[1]s",
	}[o.Kind]
	what := fmt.Sprintf(cmp.Or(format, "traffic with %[1]s"), o.Prefix, o.Prefix.Addr())
	if source := o.Source(); source != "" {
		what += " (" + source + ")"
	}
	if !o.Seen.IsZero() {
		what += ", last seen on " + o.Seen.UTC().Format(time.DateOnly)
	}
	return what
}

// Source says where the obstacle was seen, such as "tun0, table 52".
func (o Obstacle) Source() string {
	var where []string
	switch {
	case o.Kind == KindResolver:
		where = append(where, "resolv.conf")
	case o.Kind == KindPeer:
		where = append(where, "an open TCP connection")
	case o.Network != "":
		where = append(where, "network "+text.Plain(o.Network))
	case o.Link != "":
		where = append(where, text.Plain(o.Link))
	}
	if o.Table != 0 && o.Table != TableMain {
		where = append(where, fmt.Sprintf("table %d", o.Table))
	}
	return strings.Join(where, ", ")
}

// HasRoomFor reports whether subnet is a slice of a sparse range.
func (o Obstacle) HasRoomFor(subnet netip.Prefix) bool {
	return o.Sparse && o.Prefix != subnet && cidr.Covers(o.Prefix, subnet)
}

// Compare orders obstacles so that the most telling comes first.
func Compare(a, b Obstacle) int {
	return cmp.Or(
		cmp.Compare(a.Kind.rank(), b.Kind.rank()),
		cmp.Compare(a.Prefix.Bits(), b.Prefix.Bits()),
		a.Prefix.Addr().Compare(b.Prefix.Addr()),
		cmp.Compare(a.Link, b.Link),
		cmp.Compare(a.Table, b.Table),
	)
}

// Overlapping returns the obstacles that overlap p, the most telling first.
func Overlapping(obstacles []Obstacle, p netip.Prefix) (found []Obstacle) {
	for i := range obstacles {
		if obstacles[i].Prefix.Overlaps(p) {
			found = append(found, obstacles[i])
		}
	}
	slices.SortFunc(found, Compare)
	return found
}

// Prefixes returns the obstacles' ranges.
func Prefixes(obstacles []Obstacle) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(obstacles))
	for i, o := range obstacles {
		prefixes[i] = o.Prefix
	}
	return prefixes
}

// Private returns the address space that the internet does not route, and that
// networks use.
func Private() []netip.Prefix {
	return append(Summaries(),
		netip.MustParsePrefix("100.64.0.0/10"),
		BenchmarkRange(),
		netip.MustParsePrefix("fc00::/8"),
	)
}

// Summaries returns the private ranges that a rejecting route covers whole, to keep them off the internet.
func Summaries() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("10.0.0.0/8"),
		DockerRange(),
		LANRange(),
		netip.MustParsePrefix("fd00::/8"),
	}
}

// CoversPrivateRange reports whether p holds all of one of the Summaries, as a company VPN's route often does.
func CoversPrivateRange(p netip.Prefix) bool {
	return p.Bits() <= 16 && slices.ContainsFunc(Summaries(), func(private netip.Prefix) bool { return cidr.Covers(p, private) })
}

// PrivateRangeOf returns the one of the Summaries in which p lies, or the zero prefix.
func PrivateRangeOf(p netip.Prefix) netip.Prefix {
	for _, private := range Summaries() {
		if cidr.Covers(private, p) {
			return private
		}
	}
	return netip.Prefix{}
}

// LinkLocal6 reports whether addr is in the space that every link has to itself.
func LinkLocal6(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast()
}

// AllLinkLocal4 reports whether p is all of IPv4's link-local space. Many desktops route that to their link, just in case.
func AllLinkLocal4(p netip.Prefix) bool {
	return p.Bits() == 16 && p.Addr().Is4() && p.Addr().IsLinkLocalUnicast()
}

// Bypass returns the commands that keep subnet's traffic on its bridge, if the
// obstacle would otherwise capture it and any are known.
func (o Obstacle) Bypass(subnet netip.Prefix) []string {
	ip := "ip"
	if subnet.Addr().Is6() {
		ip = "ip -6"
	}
	switch {
	case o.Ahead == 0 || o.Table == TableMain && o.Original == nil:
		return nil
	case o.Table != TableMain:
		return []string{fmt.Sprintf("%s rule add to %s lookup main pref %d", ip, subnet, o.Ahead-1)}
	}
	// No rule can choose between two routes of main, so the bridge gets a table of its
	// own. The rule names no range, and so is idle once the bridge has gone.
	table := 1_000_000 + o.Original.Index
	return []string{
		fmt.Sprintf("%s route add %s dev %s table %d", ip, subnet, text.ShellWord(text.Plain(o.Original.Name)), table),
		fmt.Sprintf("%s rule add lookup %d pref %d", ip, table, o.Ahead-1),
	}
}

// PeerRange returns the range by which a peer is remembered, so that memory
// never says which machine it was.
func PeerRange(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return cidr.Widen(cidr.Single(addr), 24)
	}
	return cidr.Widen(cidr.Single(addr), 64)
}

// The bridges that dockerd makes by itself.
const (
	DefaultBridge = "docker0"
	// SwarmBridge is the way out for the containers on a Swarm's overlays.
	SwarmBridge = "docker_gwbridge"
)

// An Address is an address of one of the host's interfaces.
type Address struct {
	Addr netip.Addr `json:"address"`
	// Subnet is the on-link range, or the far end of a point-to-point link.
	Subnet    netip.Prefix `json:"subnet"`
	Link      string       `json:"link"`
	Container bool         `json:"container,omitempty"`
}

// A Link is a network interface.
type Link struct {
	Index, Master int
	Name          string
	// Tunnel marks the kinds of link that VPNs make.
	Bridge, Tunnel bool
	// Withheld is the address that a rescue has taken off it, if one has.
	Withheld netip.Prefix
}

// A Capture is space in which a network would be dead, although it hides nothing:
// its traffic is sent elsewhere before the kernel comes to its bridge's route.
type Capture struct {
	Ranges *cidr.Set
	// By is the route or the rule that takes the traffic.
	By Obstacle
}

// A Query says which routes and peers a snapshot must hold. A router can have a
// million, and one wide pin can overlap most of them.
type Query struct {
	// Pools are what blocks are cut from. An obstacle near them is kept before others, and a route to one of their
	// blocks may be a copy.
	Pools []cidr.Pool
	// IgnoreRoutes holds the route destinations that are waived.
	IgnoreRoutes cidr.List
	// Subnets are about to be judged. For each, the snapshot holds enough of what
	// overlaps it to refuse it and to say why.
	Subnets []netip.Prefix
	// Tolerated obstacles refuse nothing, so they are never what is enough.
	Tolerated []netip.Prefix
	// Areas are where blocks come from. Everything in them is accounted for.
	Areas []netip.Prefix
	// Elsewhere is how many other obstacles to keep, for display.
	Elsewhere int

	// Granted subnets, which may have no bridge, and Bridges are known to be Docker's.
	// The names of bridges decide the rest.
	Granted []netip.Prefix
	Bridges []string
	// NameServers count as well as the name servers that this process can read.
	NameServers []netip.Addr
	// Firewall has the firewall read too, which few decisions need.
	Firewall bool
	// Sample has the tracker learn from the snapshot. Samples must not overlap in time.
	Sample bool
}

// A Snapshot is what the host was using at one moment.
type Snapshot struct {
	// Pools and IgnoreRoutes are as in the query.
	Pools        []cidr.Pool
	IgnoreRoutes cidr.List
	// Taken is when it was begun.
	Taken     time.Time
	Obstacles []Obstacle
	// Bulk covers the obstacles in the query's areas that were too many to keep
	// one by one. It may cover more than they do, so it never refuses a pin.
	Bulk []netip.Prefix
	// Overlays holds the subnets of a Swarm's networks, as far as the agent has told of them.
	Overlays []netip.Prefix
	// BuiltInPools holds the pools of the built-in driver, if the agent has found them configured.
	BuiltInPools []netip.Prefix
	// Omitted counts the obstacles that are not in Obstacles.
	Omitted int
	// Waived holds what is no obstacle but still matters: whatever
	// IGNORE_ROUTES matched, and pieces of a default route.
	Waived   []Obstacle
	Captures []Capture
	// Steering holds the destinations of the steering routes.
	Steering []netip.Prefix
	// Detours are the policy rules that come before the main table.
	Detours   []Obstacle
	Links     []Link
	Addresses []Address
	// Defaults holds the default routes of all tables.
	Defaults []DefaultRoute
	// Uplinks are the subnets of the interfaces with a default route.
	Uplinks []netip.Prefix
	// Firewall is known only if the query has asked for it.
	Firewall Firewall
	// Skipped says which sources could not be read, and why.
	Skipped []string
}

// Networks returns the subnets of the container bridges.
func (s *Snapshot) Networks() []netip.Prefix {
	var subnets []netip.Prefix
	for _, a := range s.Addresses {
		if a.Container && !LinkLocal6(a.Addr) {
			subnets = append(subnets, a.Subnet)
		}
	}
	return subnets
}

// LANRange returns the private range from which most homes and offices are numbered.
func LANRange() netip.Prefix {
	return netip.MustParsePrefix("192.168.0.0/16")
}

// LowerLANRange returns the half of LANRange in which most of them lie.
func LowerLANRange() netip.Prefix {
	return netip.MustParsePrefix("192.168.0.0/17")
}

// UpperLANRange returns the other half.
func UpperLANRange() netip.Prefix {
	return netip.MustParsePrefix("192.168.128.0/17")
}

// ReserveRange returns the top of that half. It has 32 blocks, which is as many as a bare Docker has in all.
func ReserveRange() netip.Prefix {
	return netip.MustParsePrefix("192.168.224.0/19")
}

// PresumedLAN returns the ranges in which the host's site is taken to have LANs that the host cannot see. A
// site that numbers one from 192.168.0.0/16 has others there, but not in what it has put in POOLS.
func (s *Snapshot) PresumedLAN() []netip.Prefix {
	site := LANRange()
	if !slices.ContainsFunc(s.Addresses, func(a Address) bool { return !a.Container && site.Contains(a.Addr) }) &&
		!slices.ContainsFunc(s.Obstacles, func(o Obstacle) bool {
			return o.Kind == KindGateway && !o.Container && site.Overlaps(o.Prefix)
		}) {
		return nil
	}
	rest := cidr.SetOf(site)
	for _, pool := range s.Pools {
		rest.Remove(pool.Base)
	}
	return rest.Prefixes()
}

// PresumedLANName names that, for use inside a sentence.
const PresumedLANName = "192.168.0.0/16, where this host's site probably has other LANs"

// Own returns the host's addresses.
func (s *Snapshot) Own() map[netip.Addr]bool {
	own := make(map[netip.Addr]bool, len(s.Addresses))
	for _, a := range s.Addresses {
		own[a.Addr] = true
	}
	return own
}

// BareBridges counts the bridges that have no address of a family, as the bridge of an
// isolated network has none.
func (s *Snapshot) BareBridges(v6 bool) (n int) {
	addressed := map[string]bool{}
	for _, a := range s.Addresses {
		if a.Addr.Is6() == v6 && !LinkLocal6(a.Addr) {
			addressed[a.Link] = true
		}
	}
	for _, l := range s.Links {
		if l.Bridge && !addressed[l.Name] {
			n++
		}
	}
	return n
}
