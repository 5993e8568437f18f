package routes

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// The firewall is read from the kernel, because a managed plugin has neither iptables-save nor nft, and many hosts
// have only one of them.

// FirewallRules returns the rules of nftables and of iptables-legacy that have addresses written in them, and the ipsets
// that those use. It leaves out Docker's own rules.
func FirewallRules() ([]host.FirewallRule, error) {
	modern, err := uninterrupted(listNftables)
	if err != nil {
		return nil, fmt.Errorf("cannot read the firewall: %w", err)
	}
	legacy, err := listLegacyTables()
	if err != nil {
		return nil, fmt.Errorf("cannot read the firewall of iptables-legacy: %w", err)
	}
	var rules []host.FirewallRule
	usesIPSets := false
	for _, r := range slices.Concat(modern, legacy) {
		usesIPSets = usesIPSets || r.usesIPSet
		if len(r.Sources)+len(r.Destinations) > 0 && !r.isDockers() {
			r.Shape = string(r.shape)
			rules = append(rules, r.FirewallRule)
		}
	}
	if !usesIPSets {
		return rules, nil
	}
	sets, err := listIPSets()
	if err != nil {
		return nil, fmt.Errorf("cannot read the firewall's ipsets: %w", err)
	}
	return append(rules, sets...), nil
}

// ReadFirewall says what the firewall means for the choice of a range.
func ReadFirewall() host.Firewall {
	return host.FirewallOf(FirewallRules())
}

// A firewallRule is a rule that is being parsed.
type firewallRule struct {
	host.FirewallRule
	shape []byte
	// sparesLink says that the rule applies to all interfaces but one, as in "! -o docker0".
	sparesLink bool
	usesIPSet  bool
}

// isDockers reports whether dockerd has written the rule. It does so in chains and tables of its own, but for
// masquerading and, from Docker 28, for dropping packets that are routed straight to a container.
func (r firewallRule) isDockers() bool {
	if r.isInDockersChain() {
		return true
	}
	shared := r.Table == "nat" && r.Chain == "POSTROUTING" || r.Table == "raw" && r.Chain == "PREROUTING"
	wholeRange := slices.ContainsFunc(r.Sources, host.CoversPrivateRange)
	aboutBridge := r.sparesLink && !wholeRange
	hairpin := slices.Equal(r.Sources, r.Destinations)
	return shared && (aboutBridge || hairpin)
}

func (r firewallRule) isInDockersChain() bool {
	return strings.HasPrefix(r.Table, "docker-") || strings.HasPrefix(r.Chain, "DOCKER") && r.Chain != "DOCKER-USER"
}

// addExtension takes a match or a target of iptables, which both back ends store in the same way.
func (r *firewallRule) addExtension(name string, revision int, info []byte) {
	const (
		addrSize         = 16 // of the union nf_inet_addr
		sourceRange      = 1 << 0
		destinationRange = 1 << 1
	)
	addrAt := func(offset int) netip.Addr {
		size := addrSize
		if r.Family == "ip" {
			size = 4
		}
		if len(info) < offset+size {
			return netip.Addr{}
		}
		return addrOf(info[offset : offset+size])
	}
	switch name {
	case "comment":
		return
	case "set":
		r.usesIPSet = true
	case "iprange": // struct xt_iprange_mtinfo
		if len(info) <= 4*addrSize {
			return
		}
		flags := info[4*addrSize]
		if flags&sourceRange != 0 {
			r.Sources = append(r.Sources, span(addrAt(0), addrAt(addrSize))...)
		}
		if flags&destinationRange != 0 {
			r.Destinations = append(r.Destinations, span(addrAt(2*addrSize), addrAt(3*addrSize))...)
		}
		info = []byte{flags}
	case "DNAT": // struct nf_nat_range, which has a count before it in revision 0
		to := addrAt(4)
		if revision == 0 {
			to = addrAt(8)
		}
		r.Destinations = append(r.Destinations, span(to, to)...)
	}
	r.shape = append(append(r.shape, name...), info...)
}

// span returns the addresses from first to last.
func span(first, last netip.Addr) []netip.Prefix {
	return netipx.IPRangeFrom(first, last).Prefixes()
}

// masked returns the range that a rule tests for with an address and a mask.
// A mask with holes gives none, and nor does an empty one.
func masked(addr, mask []byte) []netip.Prefix {
	p, ok := netipx.FromStdIPNet(&net.IPNet{IP: addr, Mask: mask})
	if !ok || p.Bits() == 0 {
		return nil
	}
	return []netip.Prefix{p.Masked()}
}

// local returns the members of a set that could be a container's. A list of banned addresses can have a million others.
func local(members []netip.Prefix) []netip.Prefix {
	private := cidr.SetOf(host.Private()...)
	return slices.Clone(slices.DeleteFunc(members, func(p netip.Prefix) bool { return !private.Overlaps(p) }))
}

func listIPSets() (rules []host.FirewallRule, _ error) {
	sets, err := netlink.IpsetListAll()
	for _, set := range sets {
		var members []netip.Prefix
		for _, entry := range set.Entries {
			addr, _ := netipx.FromStdIP(entry.IP)
			members = append(members, netip.PrefixFrom(addr, cmp.Or(int(entry.CIDR), addr.BitLen())))
		}
		members = local(members)
		if len(members) > 0 {
			rules = append(rules, host.FirewallRule{Table: set.SetName, Sources: members})
		}
	}
	return rules, err
}

// isUnsupported reports whether an error says that the kernel was built without what was asked for.
func isUnsupported(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL)
}
