package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// An objection is a reason to refuse a pin.
type objection struct {
	cause string // follows "subnet X"
	aside string // advice beyond choosing another subnet
}

// unusable returns the space in which no network can work.
func unusable() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("127.0.0.0/8"),
		netip.MustParsePrefix("::1/128"),
		netip.MustParsePrefix("224.0.0.0/4"),
		netip.MustParsePrefix("ff00::/8"),
	}
}

// judge accepts a pin, or refuses it in one line that says what to do.
func (a *Allocator) judge(req Request, id state.PoolID, snap *host.Snapshot) (Grant, error) {
	grant, objection := a.examine(req, id, snap)
	if objection == nil {
		return grant, nil
	}
	line := fmt.Sprintf("subnet %s %s; omit the subnet", id.Subnet, objection.cause)
	if free, err := a.choose(Request{v6: req.v6, bits: id.Subnet.Bits()}, snap); err == nil {
		line += fmt.Sprintf(", or use %s, which is free", free.ID)
	} else {
		line += ", or pin one that 'safe-ipam pick' prints"
	}
	if objection.aside != "" {
		line += "; " + objection.aside
	}
	if !req.lan && slices.ContainsFunc(snap.Addresses, func(own host.Address) bool { return own.Subnet == id.Subnet && !own.Container }) {
		line += "; a macvlan or ipvlan network on this subnet needs the IPAM option network-driver=macvlan or ipvlan"
	}
	return Grant{}, errors.New(line)
}

func (a *Allocator) examine(req Request, id state.PoolID, snap *host.Snapshot) (Grant, *objection) {
	subnet := id.Subnet
	inWay := slices.DeleteFunc(host.Overlapping(snap.Obstacles, subnet), req.replacing)
	if !req.lan && len(inWay) > 0 && inWay[0].Kind == host.KindGateway {
		return Grant{}, &objection{cause: fmt.Sprintf("contains %s and would cut its connectivity", inWay[0])}
	}
	if o := a.objectToSharing(req, subnet); o != nil {
		return Grant{}, o
	}
	if i := slices.IndexFunc(a.cfg.Settings.Exclude, subnet.Overlaps); i >= 0 && !req.lan {
		return Grant{}, &objection{cause: fmt.Sprintf("overlaps %s, which EXCLUDE marks as in use", a.cfg.Settings.Exclude[i])}
	}
	if i := slices.IndexFunc(unusable(), subnet.Overlaps); i >= 0 {
		space := "loopback"
		if unusable()[i].Addr().IsMulticast() {
			space = "multicast"
		}
		return Grant{}, &objection{cause: fmt.Sprintf("overlaps the %s space %s, where no network can work", space, unusable()[i])}
	}

	grant := Grant{ID: id, Reason: "pinned, and clear of every obstacle"}
	switch {
	case req.lan:
		grant.Reason = "pinned to a LAN with network-driver"
		return grant, nil
	case len(inWay) == 0:
	case a.mayOverlap(req, subnet):
		grant.Reason = "pinned, with overlap allowed"
		grant.Warnings = []string{withBypass(fmt.Sprintf("subnet %s overlaps %s, as allowed", subnet, inWay[0]), subnet, inWay)}
		for _, o := range inWay {
			if o.Kind != host.KindPeer { // No peer's address is ever stored.
				grant.tolerated = append(grant.tolerated, o.Prefix)
			}
		}
	default:
		return Grant{}, objectTo(subnet, inWay)
	}
	a.warn(&grant, snap)
	if !ranges.Of(a.privateRanges()...).Covers(subnet) && !subnet.Addr().IsLinkLocalUnicast() {
		grant.Warnings = append(grant.Warnings, fmt.Sprintf("subnet %s is public address space, so this host will not reach whoever has those addresses", subnet))
	}
	return grant, nil
}

func (a *Allocator) mayOverlap(req Request, subnet netip.Prefix) bool {
	return req.allowOverlap || ranges.Of(a.cfg.Settings.AllowOverlap...).Covers(subnet)
}

// replacing reports whether o belongs to a network that the pin would replace.
func (req Request) replacing(o host.Obstacle) bool {
	return o.Kind != host.KindGateway && (o.Container || slices.Contains(req.bridges, o.Link)) &&
		slices.ContainsFunc(req.replaces, func(p netip.Prefix) bool { return ranges.Covers(p, o.Prefix) })
}

func (a *Allocator) objectToSharing(req Request, subnet netip.Prefix) *objection {
	// A lost bridge network still shows as an interface. A lost LAN network does
	// not, and a new one on its subnet would give its addresses out again.
	if req.lan && a.meta.SetAside != "" {
		return &objection{
			cause: "may hold addresses that are in use, because the state file was damaged and set aside as " + a.meta.SetAside,
			aside: "to use this subnet, first " + repairCommand,
		}
	}
	for _, p := range a.overlappingPools(subnet) {
		if (!p.LAN || !req.lan) && !slices.Contains(req.replaces, p.ID.Subnet) {
			return &objection{
				cause: fmt.Sprintf("overlaps %s, a subnet given out to another network", p.ID.Subnet),
				aside: "if that network is gone, " + repairCommand,
			}
		}
	}
	return nil
}

func objectTo(subnet netip.Prefix, inWay []host.Obstacle) *objection {
	o, verb := inWay[0], "overlaps"
	if o.Prefix.IsSingleIP() {
		verb = "contains"
	}
	if o.Container && o.Kind == host.KindInterface {
		return &objection{cause: fmt.Sprintf("%s %s, which is another Docker network's", verb, o)}
	}
	return &objection{
		cause: fmt.Sprintf("%s %s and would hide it from this host", verb, o),
		aside: withBypass("if the overlap is meant, set the IPAM option allow-overlap=true or add the subnet to ALLOW_OVERLAP", subnet, inWay),
	}
}

// withBypass adds the policy rule that subnet needs, if one of the obstacles
// would capture its traffic whatever safe-ipam is told to allow.
func withBypass(message string, subnet netip.Prefix, obstacles []host.Obstacle) string {
	for _, o := range obstacles {
		if command, needed := o.Bypass(subnet); needed {
			return fmt.Sprintf("%s, and run '%s', or that rule or table will capture the network's traffic", message, command)
		}
	}
	return message
}

// warn adds the warnings that chosen and pinned subnets share.
func (a *Allocator) warn(grant *Grant, snap *host.Snapshot) {
	subnet := grant.ID.Subnet
	for _, o := range host.Overlapping(snap.Waived, subnet) {
		if o.Ahead != 0 {
			grant.Warnings = append(grant.Warnings, withBypass(fmt.Sprintf("subnet %s overlaps %s, which is ignored; check that it is unused", subnet, o), subnet, []host.Obstacle{o}))
			break
		}
	}
	var lowest state.Hint
	for hint := range a.memory() {
		if hint.Prefix.Overlaps(subnet) && !slices.Contains(grant.tolerated, hint.Prefix) && (!grant.hinted || hint.Prefix.Compare(lowest.Prefix) < 0) {
			lowest, grant.hinted = hint, true
		}
	}
	if grant.hinted {
		grant.Warnings = append(grant.Warnings, fmt.Sprintf("subnet %s overlaps %s, which this host cannot reach while the network exists", subnet, lowest))
	}
}
