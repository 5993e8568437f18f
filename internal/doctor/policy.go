package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/routes"
)

// auditPolicy asks the kernel where the network's traffic goes. Rules, marks and
// throw routes are too many to reason about from outside.
func (a *audit) auditPolicy(s site) {
	if !slices.ContainsFunc(a.snap.Addresses, func(own host.Address) bool { return own.Link == s.Bridge && own.Subnet == s.Subnet }) {
		return
	}
	targets := slices.Clone(s.InUse[:min(len(s.InUse), 16)])
	if spare, ok := s.spare(); ok {
		targets = append(targets, spare)
	}
	for _, o := range host.Overlapping(slices.Concat(a.snap.Obstacles, a.snap.Waived), s.Subnet) {
		if o.Ahead != 0 && ranges.Covers(s.Subnet, o.Prefix) {
			targets = append(targets, netipx.PrefixLastIP(o.Prefix))
		}
	}
	for _, target := range targets {
		way, err := routes.Lookup(netip.Addr{}, target)
		if err != nil {
			a.Skipped = append(a.Skipped, err.Error())
			return
		}
		if rule, captured := a.detour(s, target, way); captured {
			command, _ := rule.Bypass(s.Subnet)
			a.foundAt(s, api.PolicyCapture, api.Error,
				fmt.Sprintf("policy rule %d %s before the main table can send it to %s, so replies never reach the containers", rule.Ahead, describe(s, way), s.Bridge),
				"sudo "+command)
			return
		}
	}
}

// detour returns the rule that took a packet for target the wrong way.
func (a *audit) detour(s site, target netip.Addr, way host.Way) (host.Obstacle, bool) {
	if way.Link == s.Bridge || way.Table == host.TableMain || way.Table == host.TableLocal {
		return host.Obstacle{}, false
	}
	for _, rule := range a.snap.Detours {
		// An inverted rule matches what its prefix does not, so only the family counts.
		if rule.Prefix.Addr().Is4() == target.Is4() && (rule.Table == way.Table || way.Link == "") {
			return rule, true
		}
	}
	return host.Obstacle{}, false
}

func describe(s site, way host.Way) string {
	if way.Link == "" {
		return fmt.Sprintf("drops traffic for %s", s.Subnet)
	}
	return fmt.Sprintf("sends traffic for %s to %s by way of table %d", s.Subnet, way.Link, way.Table)
}
