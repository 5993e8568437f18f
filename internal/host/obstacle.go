// Package host describes a host's network state as plain values, and holds the
// rules that say which parts of it are obstacles, and which are Docker's own. It
// never reads the kernel.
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

// The kinds of obstacle. A flow is only ever remembered, and the last two are
// not seen on the host but known beforehand.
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
	KindExclude   Kind = "exclude"
	KindReserved  Kind = "reserved" // for loopback or multicast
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
	case KindExclude:
		what = o.Prefix.String() + " in EXCLUDE"
	case KindReserved:
		what = "the loopback space " + o.Prefix.String()
		if o.Prefix.Addr().IsMulticast() {
			what = "the multicast space " + o.Prefix.String()
		}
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

// Scoped reports whether the obstacle is IPv6 link-local. Every link has that
// space to itself, so no network can hide it.
func (o Obstacle) Scoped() bool {
	return linkLocal6(o.Prefix.Addr())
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
