package ipam

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

func verdict(subnet netip.Prefix, grant Grant, err error, snap *host.Snapshot) api.Verdict {
	if err != nil {
		return api.Verdict{Subnet: subnet, Refusal: err.Error(), Skipped: snap.Skipped}
	}
	return api.Verdict{Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings, Hinted: grant.hinted, Skipped: snap.Skipped}
}

// Pick returns the block that the next network would get, and reserves nothing.
func (a *Allocator) Pick(pick api.PickRequest, snap *host.Snapshot) api.Verdict {
	req := Request{v6: pick.IPv6, bits: pick.Size, avoid: pick.Avoid, engineChecks: true}
	if pick.Size < 0 || pick.Size > 128 || pick.Size > 32 && !pick.IPv6 {
		return verdict(netip.Prefix{}, Grant{}, fmt.Errorf("/%d is not an %s prefix length", pick.Size, req.family()), snap)
	}
	grant, err := a.decide(req, snap)
	if err != nil {
		req.engineChecks = false // The engine does not check a block that is then pinned.
		grant, err = a.decide(req, snap)
	}
	return verdict(netip.Prefix{}, grant, err, snap)
}

// ParsePin is ParseRequest for a question from the command line.
func ParsePin(pin api.Pin) (Request, error) {
	req, err := ParseRequest(pin.Subnet, pin.Range, false, pin.Options)
	req.replaces, req.bridges = pin.Replaces, pin.Bridges
	return req, err
}

// Check decides on a request as RequestPool does, and reserves nothing.
func (a *Allocator) Check(req Request, snap *host.Snapshot) api.Verdict {
	grant, err := a.decide(req, snap)
	return verdict(req.pin.Subnet, grant, err, snap)
}

// Status describes the pools, the networks and what is in their way.
func (a *Allocator) Status(snap *host.Snapshot) api.Status {
	s := a.cfg.Settings
	status := api.Status{
		Settings: api.Settings{
			Pools:        a.sources(),
			Exclude:      append([]netip.Prefix{}, s.Exclude...),
			IgnoreRoutes: append([]netip.Prefix{}, s.IgnoreRoutes...),
			AllowOverlap: append([]netip.Prefix{}, s.AllowOverlap...),
			LogLevel:     s.LogLevel.String(),
		},
		Pools:     a.usage(a.sources(), snap),
		Networks:  []api.NetworkUse{},
		Obstacles: append([]host.Obstacle{}, snap.Obstacles...),
		Omitted:   snap.Omitted,
		Hints:     slices.AppendSeq([]state.Hint{}, a.memory()),
		Skipped:   append([]string{}, snap.Skipped...),
	}
	slices.SortFunc(status.Obstacles, host.Compare)
	slices.SortFunc(status.Hints, func(h, k state.Hint) int { return h.Prefix.Compare(k.Prefix) })
	if s.Err != nil {
		status.BadSetting = s.Err.Error()
	}
	if a.meta.SetAside != "" {
		status.BadState = "the state file was damaged and set aside as " + a.meta.SetAside + "; " + repairCommand
	}
	current := ranges.Of(a.sourceRanges()...)
	for _, p := range a.sortedPools() {
		use := a.networkUse(p)
		use.Draining = s.Err == nil && !p.LAN && !current.Covers(p.ID.Subnet)
		status.Networks = append(status.Networks, use)
	}
	return status
}

// networkUse counts within the range that automatic addresses come from.
func (a *Allocator) networkUse(p *pool) api.NetworkUse {
	use := api.NetworkUse{Subnet: p.ID.Subnet, Range: p.ID.Range, Names: []string{}, Networks: p.Networks, LAN: p.LAN, Since: p.Since, Capacity: new(big.Int)}
	single := settings.Pool{Base: p.ID.Range, Size: p.ID.Range.Addr().BitLen()}
	if span := dynamic(p.ID); span.IsValid() {
		use.Capacity = countBlocks(ranges.Of(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(&a.taken, single).Int64())
	return use
}
