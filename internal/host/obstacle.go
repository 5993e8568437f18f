// Package host describes a host's network state as plain values, and holds the
// rules that say which parts of it are obstacles. It never reads the kernel.
package host

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/ranges"
	"safe-ipam/internal/text"
)

// A Kind says why a range is in use.
type Kind string

// The kinds of obstacle. A flow is only ever remembered.
const (
	KindGateway   Kind = "gateway"
	KindInterface Kind = "interface"
	KindRoute     Kind = "route"
	KindNextHop   Kind = "next-hop"
	KindResolver  Kind = "resolver"
	KindRule      Kind = "rule"
	KindIPsec     Kind = "ipsec"
	KindPeer      Kind = "peer"
	KindFlow      Kind = "flow"
)

// rank orders kinds by how well they explain a refusal.
func (k Kind) rank() int {
	return slices.Index([]Kind{
		KindGateway, KindInterface, KindRoute, KindNextHop, KindResolver, KindRule, KindIPsec, KindPeer, KindFlow,
	}, k)
}

// Ignorable reports whether IGNORE_ROUTES applies to this kind.
func (k Kind) Ignorable() bool {
	return k == KindRoute || k == KindRule || k == KindIPsec
}

// FromTable reports whether obstacles of this kind come from the routing table.
func (k Kind) FromTable() bool {
	return k == KindGateway || k == KindRoute || k == KindNextHop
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
	Table  uint32       `json:"table,omitempty"`
	// Ahead is the priority of a rule that reaches this before the main table.
	Ahead uint32 `json:"rule_priority,omitempty"`
	// OnLink marks an IPv4 link-scope route of the main table. The engine
	// rejects an automatic block that overlaps one.
	OnLink bool `json:"-"`
	// Container marks what belongs to a container network, and so is no hint.
	Container bool `json:"container,omitempty"`
}

// String names the obstacle and its source, for use inside a sentence.
func (o Obstacle) String() string {
	var what string
	switch o.Kind {
	case KindGateway:
		what = "this host's default gateway " + o.Prefix.Addr().String()
	case KindInterface:
		what = "the interface subnet " + o.Prefix.String()
	case KindRoute:
		what = "the route " + o.Prefix.String()
	case KindNextHop:
		what = "the next hop " + o.Prefix.Addr().String()
	case KindResolver:
		what = "the name server " + o.Prefix.Addr().String()
	case KindRule:
		what = "the policy rule to " + o.Prefix.String()
	case KindIPsec:
		what = "the IPsec policy for " + o.Prefix.String()
	case KindPeer:
		what = "the live peer " + o.Prefix.Addr().String()
	default:
		what = "traffic with " + o.Prefix.String()
	}
	if source := o.Source(); source != "" {
		return what + " (" + source + ")"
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
	case o.Link != "":
		where = append(where, text.Plain(o.Link))
	}
	if o.Table != 0 && o.Table != TableMain {
		where = append(where, fmt.Sprintf("table %d", o.Table))
	}
	return strings.Join(where, ", ")
}

// Bypass returns the command that keeps subnet's traffic in the main table, if
// the obstacle would otherwise capture it.
func (o Obstacle) Bypass(subnet netip.Prefix) (command string, needed bool) {
	if o.Ahead == 0 {
		return "", false
	}
	ip := "ip"
	if subnet.Addr().Is6() {
		ip = "ip -6"
	}
	return fmt.Sprintf("%s rule add to %s lookup main pref %d", ip, subnet, o.Ahead-1), true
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
func Overlapping(obstacles []Obstacle, p netip.Prefix) []Obstacle {
	var found []Obstacle
	for _, o := range obstacles {
		if o.Prefix.Overlaps(p) {
			found = append(found, o)
		}
	}
	slices.SortFunc(found, Compare)
	return found
}

// An Address is an address of one of the host's interfaces.
type Address struct {
	Addr netip.Addr `json:"address"`
	// Subnet is the on-link range, or the far end of a point-to-point link.
	Subnet    netip.Prefix `json:"subnet"`
	Link      string       `json:"link"`
	Container bool         `json:"container,omitempty"`
}

// A Snapshot is what the host was using at one moment.
type Snapshot struct {
	Obstacles []Obstacle
	// Bulk covers the obstacles in the focus's areas that were too many to keep
	// one by one. It may cover more than they do, so it never refuses a pin.
	Bulk []netip.Prefix
	// Omitted counts the obstacles that are not in Obstacles.
	Omitted int
	// Waived holds what is no obstacle but still matters: whatever
	// IGNORE_ROUTES matched, and pieces of a default route.
	Waived []Obstacle
	// Detours are the policy rules that come before the main table.
	Detours   []Obstacle
	Addresses []Address
	// Uplinks are the subnets of the interfaces with a default route.
	Uplinks []netip.Prefix
	// Skipped says which sources could not be read, and why.
	Skipped []string
}

// Networks returns the subnets of the container bridges.
func (s *Snapshot) Networks() []netip.Prefix {
	var subnets []netip.Prefix
	for _, a := range s.Addresses {
		if a.Container && !linkLocal6(a.Addr) {
			subnets = append(subnets, a.Subnet)
		}
	}
	return subnets
}

// Own returns the host's addresses.
func (s *Snapshot) Own() map[netip.Addr]bool {
	own := make(map[netip.Addr]bool, len(s.Addresses))
	for _, a := range s.Addresses {
		own[a.Addr] = true
	}
	return own
}

// Private returns the address space that the internet does not route, and that
// networks use.
func Private() []netip.Prefix {
	return append(summaries(),
		netip.MustParsePrefix("100.64.0.0/10"),
		netip.MustParsePrefix("198.18.0.0/15"),
		netip.MustParsePrefix("fc00::/8"),
	)
}

// summaries returns the ranges that a leak guard covers whole.
func summaries() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("10.0.0.0/8"),
		netip.MustParsePrefix("172.16.0.0/12"),
		netip.MustParsePrefix("192.168.0.0/16"),
		netip.MustParsePrefix("fd00::/8"),
	}
}

// guardsLeaks reports whether rejecting dst only keeps private addresses off
// the internet. Anything narrower is a claim on the range.
func guardsLeaks(dst netip.Prefix) bool {
	return dst.Bits() <= 16 && slices.ContainsFunc(summaries(), func(p netip.Prefix) bool { return ranges.Covers(dst, p) })
}

// isDefault reports whether dst is a default route, or one of the pieces into
// which a VPN cuts one.
func isDefault(dst netip.Prefix) bool {
	if dst.Addr().Is4() {
		return dst.Bits() < 8
	}
	return dst.Bits() < 7
}

func linkLocal6(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast()
}
