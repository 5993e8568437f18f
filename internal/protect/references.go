package protect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

// usualRange returns the part of some pools from which most networks come, as a reference must name it to hold them.
func usualRange(configured []cidr.Pool) netip.Prefix {
	if len(configured) == 0 {
		return netip.MustParsePrefix("172.18.0.0/15")
	}
	return configured[0].Base.Masked()
}

// former returns what Docker had before the record's edits.
func (r record) former(c dockerd.Config) (f audit.Former) {
	before := without(c, r.Edits)
	poolsBefore, _ := before.Pools() // With bad ones dockerd did not start.
	poolsNow, _ := c.Pools()
	f.Range = usualRange(poolsBefore)
	f.Referenced = r.Referenced
	f.Written = slices.DeleteFunc(poolsNow, func(p cidr.Pool) bool { return slices.Contains(poolsBefore, p) })

	bipBefore := before.File.Text(string(dockerd.BIP))
	if bipBefore == "" && len(poolsBefore) == 0 {
		bipBefore = dockerd.BuiltInBIP().String()
	}
	if bip, err := netip.ParsePrefix(bipBefore); err == nil && c.File.Text(string(dockerd.BIP)) != before.File.Text(string(dockerd.BIP)) {
		f.Docker0 = bip.Addr()
	}
	return f
}

// FormerRanges returns what a dockerd had before protect changed its settings.
func FormerRanges(d dockerd.Daemon) audit.Former {
	r, _ := readRecord(d.Config) // The audit reports a record that cannot be read.
	return r.former(d.Config)
}

// A rangeChange is what a new daemon.json does to the addresses that are in use.
type rangeChange struct {
	// configured holds the pools that the file has now, and next is what it sets anew.
	configured []cidr.Pool
	next       dockerd.Ranges
	// docker0 holds the addresses of that bridge and its containers.
	docker0  []netip.Addr
	networks docker.Networks
}

// surveyReferences finds the references that the new ranges would leave behind.
func (s *session) surveyReferences(ctx context.Context, h dockerd.Host) {
	if len(s.config.ranges.Changes) == 0 {
		return
	}
	own, containers := h.Docker0()
	if bip, err := netip.ParsePrefix(s.daemon.File.Text(string(dockerd.BIP))); !own.IsValid() && err == nil {
		own = bip
	}
	change := rangeChange{
		next:     s.config.ranges.Ranges,
		docker0:  append(containers, cmp.Or(own, dockerd.BuiltInBIP()).Addr()),
		networks: s.report.Seen,
	}
	change.configured, _ = s.daemon.Pools() // SafeRanges has read them.
	effects, referenced := change.leavesBehind(references.Find(ctx, s.engine, s.report.Seen))
	isKnown := func(effect string) bool { return slices.Contains(s.config.ranges.Effects, effect) } // The confirmed ranges have theirs.
	s.config.ranges.Effects = slices.Concat(s.config.ranges.Effects, slices.DeleteFunc(effects, isKnown))
	s.config.referenced = referenced
}

// leavesBehind words the references that matter to the change, and returns the addresses of networks that they name.
func (c rangeChange) leavesBehind(list references.List) (effects []string, referenced []netip.Addr) {
	said := map[string]bool{}
	say := func(change references.Change, outcome string) []references.Match {
		matches := list.LeftBehindBy(change)
		for _, m := range matches {
			if !said[m.String()] {
				said[m.String()] = true
				effects = append(effects, fmt.Sprintf("%s, %s", m, outcome))
			}
		}
		return matches
	}
	if bip := c.next.BIP; bip.IsValid() && !slices.Contains(c.docker0, bip.Addr()) {
		say(references.Change{
			Old: references.Singles(c.docker0...),
			New: []netip.Prefix{bip.Masked()},
		}, fmt.Sprintf("but docker0 moves to %s", bip))
	}

	var main, reserve []netip.Prefix
	for _, pool := range c.next.Pools {
		switch {
		case pool.Base.Addr().Is6() || slices.Contains(c.configured, pool):
		case pools.IsReserve(pool):
			reserve = append(reserve, pool.Base)
		default:
			main = append(main, pool.Base)
		}
	}
	for _, m := range say(references.Change{Old: c.automaticAddresses(), New: main},
		"but a network that is made again, as by 'compose down' and 'up', gets any subnet in "+text.List(main)) {
		referenced = append(referenced, m.Old.Addr())
	}
	say(references.Change{Old: []netip.Prefix{usualRange(c.configured)}, New: reserve},
		"but not the reserve "+text.List(reserve)+", which serves while a VPN routes the other pools")
	for _, why := range list.Unread {
		effects = append(effects, "not all places that may name Docker's addresses were looked at: "+why)
	}
	return effects, referenced
}

// automaticAddresses returns the addresses in the subnets that Docker has probably chosen from its pools, and the first
// that it would choose.
func (c rangeChange) automaticAddresses() []netip.Prefix {
	now := c.configured
	if len(now) == 0 {
		now = docker.DefaultPools()
	}
	isBlock := func(p netip.Prefix) bool { return cidr.IsBlock(now, p) }
	var addresses []netip.Addr
	for _, n := range c.networks.BuiltIn() {
		if n.Bridge() != host.DefaultBridge && slices.ContainsFunc(n.Prefixes(), isBlock) {
			addresses = append(addresses, n.Addresses()...)
		}
	}
	if first := usualRange(c.configured).Addr().Next(); !slices.Contains(c.docker0, first) {
		addresses = append(addresses, first)
	}
	return references.Singles(addresses...)
}
