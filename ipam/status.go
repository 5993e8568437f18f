package ipam

import (
	"math/big"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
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
	led := map[state.GrantID]bool{}
	for _, o := range slices.Backward(a.cluster.sorted()) {
		if id := o.id.GrantID; !o.retired && !led[id] {
			use := addressUse(id, &o.taken)
			use.Networks, use.Since, use.Overlay, use.ClusterWide = 1, o.since, true, true
			status.Networks, led[id] = append(status.Networks, use), true
		}
	}
	for _, e := range a.local.sorted() {
		if use := addressUse(e.ID, &a.local.taken); !e.Overlay || !led[e.ID] {
			use.Networks, use.Since, use.Overlay, use.LAN = len(e.Holders), e.Since, e.Overlay, e.LAN
			status.Networks = append(status.Networks, use)
		}
	}
	slices.SortStableFunc(status.Networks, func(u, v api.NetworkUse) int { return u.Subnet.Compare(v.Subnet) })
	current := ranges.Of(s.Bases()...)
	for i, use := range status.Networks {
		status.Networks[i].Draining = s.Err == nil && !use.LAN && !current.Covers(use.Subnet)
	}
	return status
}

// addressUse counts within the range that automatic addresses come from.
func addressUse(id state.GrantID, taken *ranges.Set) api.NetworkUse {
	use := api.NetworkUse{Subnet: id.Subnet, Range: id.Range, Names: []string{}, Capacity: new(big.Int)}
	single := settings.Pool{Base: id.Range, Size: id.Range.Addr().BitLen()}
	if span := dynamic(id); span.IsValid() {
		use.Capacity = countBlocks(ranges.Of(span.Prefixes()...), single)
	}
	use.Used = int(countBlocks(taken, single).Int64())
	return use
}
