package routes

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A Rule is a routing policy rule.
type Rule struct {
	To              netip.Prefix // zero-length if the rule has no "to"
	Priority, Table uint32
	Action          Action
	Inverted        bool
	// Selective marks a rule that also matches on a source, mark or the like.
	Selective bool
	// MinBits is the shortest route that it takes from its table.
	MinBits int
	// Goto is the priority that it jumps to, if it does.
	Goto uint32
}

func readRules(b *builder) error {
	rules, err := uninterrupted(listRules)
	if err == nil {
		b.Rules(rules[unix.AF_INET])
		b.Rules(rules[unix.AF_INET6])
	}
	return err
}

// listRules returns the policy rules by family, in order of priority.
func listRules() (map[byte][]Rule, error) {
	const header = unix.SizeofRtMsg // struct fib_rule_hdr has the same size.
	rules := map[byte][]Rule{}
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETRULE, make([]byte, header), header, func(msg []byte) {
		family, bits, tos, table, action := msg[0], msg[1], msg[3], msg[4], msg[7]
		to := unspecified(family)
		rule := Rule{
			Table:     uint32(table),
			Action:    ruleAction(action),
			Inverted:  uint32Of(msg[8:])&unix.FIB_RULE_INVERT != 0,
			Selective: tos != 0,
		}
		for kind, value := range attributes(msg[header:]) {
			switch kind {
			case unix.FRA_DST:
				to = addrOf(value)
			case unix.FRA_PRIORITY:
				rule.Priority = uint32Of(value)
			case unix.FRA_TABLE:
				rule.Table = uint32Of(value)
			case unix.FRA_SUPPRESS_PREFIXLEN:
				// wg-quick consults main for all but default routes, bridges included.
				rule.MinBits = int(int32(uint32Of(value))) + 1 // It is -1 if none is set.
			case unix.FRA_GOTO:
				rule.Goto = uint32Of(value)
			case unix.FRA_PROTOCOL, unix.FRA_PAD:
			default:
				rule.Selective = true
			}
		}
		if rule.To = netip.PrefixFrom(to, int(bits)).Masked(); rule.To.IsValid() {
			rules[family] = append(rules[family], rule)
		}
	})
	return rules, err
}

func ruleAction(action byte) Action {
	switch action {
	case unix.FR_ACT_TO_TBL:
		return Forward
	case unix.FR_ACT_BLACKHOLE, unix.FR_ACT_UNREACHABLE, unix.FR_ACT_PROHIBIT:
		return Reject
	}
	return Pass
}

func readIPsec(b *builder) error {
	selectors, err := uninterrupted(listIPsec)
	slices.SortFunc(selectors, netip.Prefix.Compare)
	for _, remote := range slices.Compact(selectors) {
		b.IPsec(remote)
	}
	return err
}

// listIPsec returns the remote selector of each policy that is no bypass. The
// library's listing takes an IPv6 selector such as fd10::/62 for an IPv4 one.
func listIPsec() (selectors []netip.Prefix, err error) {
	const header = nl.SizeofXfrmUserpolicyInfo
	err = dump(unix.NETLINK_XFRM, nl.XFRM_MSG_GETPOLICY, nil, header, func(msg []byte) {
		policy := nl.DeserializeXfrmUserpolicyInfo(msg)
		bypass := netlink.PolicyAction(policy.Action) == netlink.XFRM_POLICY_ALLOW
		for kind := range attributes(msg[header:]) {
			bypass = bypass && kind != nl.XFRMA_TMPL
		}
		addr, bits := policy.Sel.Daddr, policy.Sel.PrefixlenD
		switch netlink.Dir(policy.Dir) {
		case netlink.XFRM_DIR_OUT:
		case netlink.XFRM_DIR_IN:
			addr, bits = policy.Sel.Saddr, policy.Sel.PrefixlenS
		default:
			return // A forwarding policy repeats one of those, in either direction.
		}
		size := unspecified(byte(policy.Sel.Family)).BitLen() / 8
		if remote := netip.PrefixFrom(addrOf(addr[:size]), int(bits)); remote.IsValid() && !bypass {
			selectors = append(selectors, remote.Masked())
		}
	})
	return selectors, err
}
