package compose

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/move"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// This file says what to do about a pin that is refused: move the network that is in its way, or else move the pin.

// mostInWay is how many networks may have to move for one pin. Beyond that, moving the pin disturbs less.
const mostInWay = 3

// advise returns the finding for a refused pin, and whether moving the pin is its cure.
func (c *checker) advise(n Network, pin ipam.Pin, verdict ipam.Verdict) (_ api.Finding, repin bool, _ error) {
	if verdict.Cause == "" || !verdict.Code.IsCollision() && verdict.Code != codes.SubnetTaken {
		return finding.PinRefused.With(verdict.Refusal), false, nil
	}
	inWay := c.site.Existing.Where(func(e docker.Network) bool {
		return !c.project.owns(n, e) && slices.ContainsFunc(e.Prefixes(), verdict.Subnet.Overlaps)
	})
	cause := verdict.Cause
	if verdict.Code == codes.SubnetTaken && len(inWay) > 0 {
		cause += fmt.Sprintf(" (network %s)", inWay[0].Name)
	}
	if n.File == "" && verdict.Subnet.IsSingleIP() { // Nobody pins that.
		f := finding.PinDoesNotFit.With(verdict.Subnet, cause)
		f.Fix = []string{fmt.Sprintf("safe-ipam doctor %s  # if that is a machine which is out of reach", verdict.Subnet.Addr())}
		return f, false, nil
	}

	switch fits, err := c.fitsWithout(pin, inWay); {
	case err != nil:
		return api.Finding{}, false, err
	case fits:
		return c.adviseMove(verdict.Subnet, inWay), false, nil
	case n.File == "" || n.File == "-" || !n.IsBridge():
		return finding.PinRefused.With(strings.Replace(verdict.Refusal, verdict.Cause, cause, 1)), false, nil
	}
	if verdict.Alternatives != "" {
		cause += "; " + verdict.Alternatives
	}
	return finding.PinDoesNotFit.With(verdict.Subnet, cause), true, nil
}

// fitsWithout reports whether these networks can be moved with no more ado, and the pin would then be accepted.
func (c *checker) fitsWithout(pin ipam.Pin, inWay docker.Networks) (bool, error) {
	if len(inWay) == 0 || len(inWay) > mostInWay ||
		slices.ContainsFunc(inWay, func(e docker.Network) bool { return !c.site.IsAutomatic(e) }) {
		return false, nil
	}
	theirs := inWay.Occupied()
	pin.Replaces = slices.Concat(pin.Replaces, theirs.Replaces)
	pin.Bridges = slices.Concat(pin.Bridges, theirs.Bridges)
	verdicts, err := c.site.Advisor.Check([]ipam.Pin{pin})
	return err == nil && verdicts[0].Accepted, err
}

// adviseMove keeps the move off the project's pins. By itself it only keeps off the subnet that it leaves.
func (c *checker) adviseMove(subnet netip.Prefix, inWay docker.Networks) api.Finding {
	verb := " is"
	if len(inWay) > 1 {
		verb = " are"
	}
	f := finding.PinTaken.With(subnet, text.And(inWay.Names())+verb)

	var flags string
	for _, pinned := range c.project.Pinned() {
		if len(inWay) > 1 || !cidr.SetOf(inWay.Prefixes()...).Covers(pinned) {
			flags += fmt.Sprintf("--exclude %s ", pinned)
		}
	}
	f.Fix = []string{move.Command(flags, inWay.Names()...)}
	return f
}

// isAutomatic reports whether Docker has chosen a network's subnets, and nothing has come to rely on them.
// dockerd does not say who chose. A project's files do, and else the subnet has to look like a block of the pools.
func isAutomatic(ctx context.Context, target docker.Target, n docker.Network, s *Site) bool {
	engine := docker.NewClient(target)
	defer engine.Close()
	endpoints, err := engine.Endpoints(ctx, n)
	if err != nil || move.Movable(n) != nil || move.NeedsRenumber(n, references.Find(ctx, engine, s.Existing)) {
		return false
	}
	if deployed, err := LoadDeployed(ctx, n.LabelsWith(endpoints)); err == nil {
		return !slices.ContainsFunc(n.Prefixes(), deployed.Pins)
	}
	blocks := slices.Concat(s.BuiltInPools, docker.DefaultPools())
	return !slices.ContainsFunc(n.Configs(), func(config docker.IPAMConfig) bool {
		isBlock := cidr.IsBlock(blocks, config.Subnet) ||
			config.Subnet.Bits() == 24 && pools.MayHaveGiven(settings.Parse(nil), config.Subnet)
		return config.IPRange.IsValid() || config.Subnet.Addr().Is4() && !isBlock
	})
}
