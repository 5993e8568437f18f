package ipam

import (
	"math/big"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
)

// Status describes the pools, the networks and what is in their way.
func (a *Allocator) Status(snap *host.Snapshot) api.Status {
	d, s := a.decider(snap), snap.Settings
	status := api.Status{
		Settings: api.Settings{
			Pools:        s.Pools,
			Exclude:      append([]netip.Prefix{}, s.Exclude...),
			IgnoreRoutes: append([]netip.Prefix{}, s.IgnoreRoutes...),
			AllowOverlap: append([]netip.Prefix{}, s.AllowOverlap...),
			LogLevel:     s.LogLevel.String(),
		},
		Pools:     d.usage(s.Pools),
		Networks:  []api.NetworkUse{},
		Obstacles: append([]host.Obstacle{}, snap.Obstacles...),
		Omitted:   snap.Omitted,
		Hints:     d.hints,
		Skipped:   append([]string{}, snap.Skipped...),
	}
	slices.SortFunc(status.Obstacles, host.Compare)
	slices.SortFunc(status.Hints, lowestFirst)
	if s.Err != nil {
		status.BadSetting, status.BadNames = s.Err.Error(), s.Bad
	}
	if a.meta.SetAside != "" {
		status.BadState = "the state file was damaged and set aside as " + a.meta.SetAside + "; " + repairCommand
	}
	current := ranges.Of(s.Bases()...)
	for _, e := range a.local.sorted() {
		use := a.local.networkUse(e)
		use.Draining = s.Err == nil && !e.LAN && !current.Covers(e.ID.Subnet)
		status.Networks = append(status.Networks, use)
	}
	return status
}

// networkUse counts within the range that automatic addresses come from.
func (l *ledger) networkUse(e *entry) api.NetworkUse {
	use := api.NetworkUse{Subnet: e.ID.Subnet, Range: e.ID.Range, Names: []string{}, Networks: len(e.Holders), LAN: e.LAN, Since: e.Since, Capacity: new(big.Int)}
	single := settings.Pool{Base: e.ID.Range, Size: e.ID.Range.Addr().BitLen()}
	if span := dynamic(e.ID); span.IsValid() {
		use.Capacity = countBlocks(ranges.Of(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(&l.taken, single).Int64())
	return use
}
