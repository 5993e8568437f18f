package routes

import (
	"math"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/host"
)

func surveyRules(survey *host.Survey) error {
	rules, err := retry(listRules)
	if err != nil {
		return err
	}
	survey.Rules(rules[unix.AF_INET])
	survey.Rules(rules[unix.AF_INET6])
	return nil
}

// listRules returns the policy rules by family, in order of priority.
func listRules() (map[byte][]host.Rule, error) {
	const header = unix.SizeofRtMsg // struct fib_rule_hdr has the same size.
	rules := map[byte][]host.Rule{}
	err := dump(unix.NETLINK_ROUTE, unix.RTM_GETRULE, make([]byte, header), header, func(msg []byte) {
		family, bits, tos, table, action := msg[0], msg[1], msg[3], msg[4], msg[7]
		to := unspecified(family)
		rule := host.Rule{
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
				rule.Selective = rule.Selective || uint32Of(value) >= 8 && uint32Of(value) != math.MaxUint32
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

func ruleAction(action byte) host.Action {
	switch action {
	case unix.FR_ACT_TO_TBL:
		return host.Forward
	case unix.FR_ACT_BLACKHOLE, unix.FR_ACT_UNREACHABLE, unix.FR_ACT_PROHIBIT:
		return host.Reject
	}
	return host.Pass
}

func surveyIPsec(survey *host.Survey) error {
	seen := map[netip.Prefix]bool{}
	// Asked for all families at once, the library misreads IPv6 selectors.
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		policies, err := retry(func() ([]netlink.XfrmPolicy, error) { return netlink.XfrmPolicyList(family) })
		if err != nil {
			return explain(err)
		}
		for _, p := range policies {
			bypass := p.Action == netlink.XFRM_POLICY_ALLOW && len(p.Tmpls) == 0
			// A forwarding policy repeats one of the other two, in either direction.
			if bypass || p.Dir != netlink.XFRM_DIR_OUT && p.Dir != netlink.XFRM_DIR_IN {
				continue
			}
			selector := p.Dst
			if p.Dir == netlink.XFRM_DIR_IN {
				selector = p.Src
			}
			if remote, ok := netipx.FromStdIPNet(selector); ok && remote.IsValid() && !seen[remote] {
				seen[remote] = true
				survey.IPsec(remote.Masked())
			}
		}
	}
	return nil
}
