package ipam

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
)

// explainFull says what fills each pool, and which setting would help.
func (d decider) explainFull(req Request) error {
	pools := d.candidates(req)
	if len(pools) == 0 {
		return fmt.Errorf("no %s pool is large enough for a /%d; ask for a smaller subnet, or add a wider range to POOLS", req.family(), req.bits)
	}
	var parts, advice []string
	advise := func(s string) {
		if !slices.Contains(advice, s) {
			advice = append(advice, s)
		}
	}
	for _, use := range d.usage(pools) {
		part := fmt.Sprintf("%s (%s of /%d) has %s given out, %s routed and %s excluded", use.Base, use.Blocks, use.Size, use.Given, use.Routed, use.Excluded)
		culprit, remedy := d.widestCulprit(use)
		if route, rejected := rejectingRoute(d.Snapshot, use.Base, everyEngine); rejected && req.engineChecks && use.Free.Sign()+use.Remembered.Sign() > 0 {
			culprit, remedy = route.String(), adviseAnySubnet(route, use.Size)
		} else if route, rejected = rejectingRoute(d.Snapshot, use.Base, someEngine); rejected && route.Prefix.Addr().IsUnspecified() && req.engineChecks && len(d.loop) > 0 {
			culprit, remedy = route.String(), adviseAnySubnet(route, use.Size)
		}
		if culprit != "" {
			part += ", the widest culprit being " + culprit
		}
		if parts = append(parts, part); remedy != "" {
			advise(remedy)
		}
	}
	advise("add a range to POOLS")
	return fmt.Errorf("no free %s block: %s; %s", req.family(), strings.Join(parts, "; "), strings.Join(advice, "; or "))
}

func (d decider) widestCulprit(use api.PoolUse) (culprit, remedy string) {
	bits := use.Base.Addr().BitLen() + 1
	consider := func(p netip.Prefix, what, how string) {
		if p.Overlaps(use.Base) && p.Bits() < bits {
			bits, culprit, remedy = p.Bits(), what, how
		}
	}
	for _, p := range d.held.overlapping(use.Base) {
		consider(p.ID.Subnet, "the network on "+p.ID.Subnet.String(), "remove unused networks, and if fewer exist than are given out, "+repairCommand)
	}
	if found := host.Overlapping(d.Obstacles, use.Base); len(found) > 0 {
		o := slices.MinFunc(found, func(o, p host.Obstacle) int { return cmp.Compare(o.Prefix.Bits(), p.Prefix.Bits()) })
		var how string
		if o.Kind.Ignorable() {
			how = withBypass(fmt.Sprintf("if %s has unused room, add it to IGNORE_ROUTES", o.Prefix), use.Base, o)
			if o.OnLink {
				how += fmt.Sprintf(" and ask with --subnet 0.0.0.0/%d", use.Size)
			}
		}
		consider(o.Prefix, o.String(), how)
	}
	for _, p := range d.Settings.Exclude {
		consider(p, p.String()+" in EXCLUDE", "narrow EXCLUDE")
	}
	return culprit, remedy
}
