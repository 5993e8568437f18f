package ipam

import (
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// This file describes the built-in driver's room, for the callers who choose its pools or audit them.

// SpaceAreas returns the areas that a snapshot must account for, to give a Space.
func SpaceAreas(policy Policy) []netip.Prefix {
	return append(cidr.Neighbourhoods(policy.Pools).Prefixes(), host.Summaries()...)
}

// SpaceQuery says what a snapshot must hold for Space.
func (a *Allocator) SpaceQuery(policy Policy) Query {
	query := a.Query(policy)
	query.Areas = SpaceAreas(query.Policy)
	query.Firewall = true
	return query
}

// Space describes the space from which dockerd's ranges could come.
func (a *Allocator) Space(snap *Snapshot) (Space, error) {
	if err := snap.Policy.Fault; err != nil {
		return Space{}, codes.Refuse(codes.BadSetting, "%v", err)
	}
	return a.decider(snap).space(), nil
}

func (d decider) space() Space {
	areas := append(host.Summaries(), cidr.Bases(d.Policy.Pools)...)
	areas = slices.DeleteFunc(areas, func(p netip.Prefix) bool { return p.Addr().Is6() })
	pools := d.candidates(Request{})
	grain := 24
	for _, pool := range pools {
		grain = max(grain, pool.Size)
	}
	within := func(set *cidr.Set) []netip.Prefix {
		blocks := &cidr.Set{}
		for _, area := range areas {
			blocks.Merge(set.Blocks(area, grain))
		}
		return blocks.Prefixes()
	}

	used := slices.Concat(d.Bulk, d.overlays().Prefixes(), within(d.Policy.Excluded.Set()), forbidden(nil).Prefixes())
	networks := d.Snapshot.Networks()
	for _, o := range d.Obstacles {
		if !o.Container && !o.Copy && !isWholeRoute(o) {
			used = append(used, o.Prefix)
		}
	}
	for id, e := range d.local.grants {
		if e.Bridged() {
			networks = append(networks, id.Subnet)
		} else {
			used = append(used, id.Subnet)
		}
	}
	near, remembered := d.hintSets(areas)
	return Space{
		Pools:      pools,
		Used:       within(cidr.SetOf(used...)),
		Routed:     d.wholeRoutes().Prefixes(),
		Captured:   within(d.captured()),
		Remembered: within(remembered),
		Near:       near.Prefixes(),
		Presumed:   d.PresumedLAN(),
		Networks:   networks,
		Awaited:    append(d.oftenPinned(), d.keys.awaitingOthers(Request{}, &d.local.subnets).Prefixes()...),
		OnLink:     slices.DeleteFunc(slices.Clone(d.Waived), func(o host.Obstacle) bool { return !o.OnLink }),
		Uplinks:    d.Uplinks,
		Firewall:   d.Firewall,
		Skipped:    d.Skipped,
		BadFiles:   d.Policy.BadFiles,
	}
}

// A Room says how the built-in driver stands.
type Room struct {
	// Exposure names a range that safe-ipam would avoid, and that the built-in driver could still give to a new network.
	Exposure string
	// Full says that steering has no block to leave open.
	Full bool
	// LastResort says where the open blocks lie, if none is clear.
	LastResort string
	// OpenInPresumedLAN holds the open blocks, if nothing else speaks against them.
	OpenInPresumedLAN []netip.Prefix
	// HeldBy is the firewall's rule that keeps Docker from better blocks outside its usual range, if one does.
	HeldBy *host.FirewallRule

	space builtInSpace
}

// Blocks counts the blocks that steering would leave Docker, last resorts included. It stops at a limit.
func (r Room) Blocks(limit int) int {
	return cidr.FreeBlocks(r.space.pools, limit, r.space.closed, r.space.skipped, r.space.doubtful)
}

// observer returns a decider for someone who has no state, but has been told of the driver's memory.
func observer(snap *Snapshot, hints []state.Hint) decider {
	// One snapshot cannot tell a peer from what a container has left. The driver can, and remembers it.
	snap = new(*snap)
	snap.Obstacles = slices.DeleteFunc(slices.Clone(snap.Obstacles), func(o host.Obstacle) bool { return o.Kind == host.KindPeer })
	return decider{Snapshot: snap, Allocator: New(state.Records{}, 0, time.Now), hints: hints}
}

// SpaceIn is Space for someone who has a snapshot of SpaceAreas, and the driver's memory.
func SpaceIn(snap *Snapshot, hints []state.Hint) Space {
	return observer(snap, hints).space()
}

// RoomIn judges the built-in driver's pools, given the subnets of its networks.
// It has the firewall read if the rules matter.
func RoomIn(pools []cidr.Pool, snap *Snapshot, hints []state.Hint, networks []netip.Prefix, readFirewall func() host.Firewall) Room {
	d := observer(snap, hints)
	builtIn := BuiltInRequest{Pools: pools, Taken: networks, Standing: true}
	if d.needsFirewall(builtIn) {
		d.Firewall = readFirewall()
	}
	space := d.builtInSpace(builtIn)
	open := space.open(fewestOpen)
	room := Room{Exposure: d.exposure(pools, space.skipped, open.worst), Full: space.isFull(), space: space}
	if open.worst == harmless || space.has(space.preferred, 1, harmless) {
		return room
	}
	room.LastResort = open.worst.String()
	if open.worst == inPresumedLAN {
		room.OpenInPresumedLAN = open.blocks.Take(host.UpperLANRange()).Prefixes()
	} else if len(space.preferred) < len(space.pools) && space.has(space.pools, 1, inPresumedLAN) {
		room.HeldBy = d.Firewall.OnlyDockerRange
	}
	return room
}

// exposure leaves out the harms that steering itself has to accept, up to the worst.
func (d decider) exposure(pools []cidr.Pool, skipped *cidr.Set, worst harm) string {
	shut := cidr.SetOf(d.Steering...)
	shut.Merge(skipped)
	var used []host.Obstacle
	for _, o := range d.Obstacles {
		accepted := isWholeRoute(o) && worst >= underWholeRoute
		if o.Kind == host.KindInterface {
			shut.Add(o.Prefix)
		} else if !o.Container && !accepted {
			used = append(used, o)
		}
	}
	for _, hint := range d.hints {
		if worst < isRemembered {
			used = append(used, hint.Obstacle())
		}
	}
	exposed := func(p netip.Prefix) bool {
		return slices.ContainsFunc(pools, func(pool cidr.Pool) bool {
			if !pool.Base.Overlaps(p) {
				return false
			}
			if cidr.Covers(pool.Base, p) {
				pool.Base = cidr.Widen(p, pool.Size)
			}
			return cidr.FreeBlocks([]cidr.Pool{pool}, 1, shut) > 0
		})
	}
	for _, pool := range pools {
		for _, blocks := range d.Policy.Excluded.Set().Blocks(pool.Base, pool.Size).Prefixes() {
			if block, open := cidr.FirstFree(netipx.RangeOfPrefix(blocks), pool.Size, shut); open {
				o, _ := d.Policy.Excluded.Find(block)
				return o.String()
			}
		}
	}
	if i := slices.IndexFunc(used, func(o host.Obstacle) bool { return exposed(o.Prefix) }); i >= 0 {
		return used[i].String()
	}
	if slices.ContainsFunc(cidr.SetOf(d.PresumedLAN()...).Take(host.LowerLANRange()).Prefixes(), exposed) {
		return host.PresumedLANName
	}
	return ""
}

// A Space describes the IPv4 space from which dockerd's ranges could come: Docker's own two private ranges, and POOLS.
type Space struct {
	Pools []cidr.Pool `json:"pools"`
	// Used holds what the host certainly uses, or is excluded.
	Used []netip.Prefix `json:"used,omitempty"`
	// Routed holds the private ranges that a route covers whole, and Captured the ranges whose traffic would
	// not reach a bridge.
	Routed   []netip.Prefix `json:"routed,omitempty"`
	Captured []netip.Prefix `json:"captured,omitempty"`
	// The next three are guesses: what the host has used before, the neighbourhoods of what it has used and uses,
	// and the presumed LAN.
	Remembered []netip.Prefix `json:"remembered,omitempty"`
	Near       []netip.Prefix `json:"near,omitempty"`
	Presumed   []netip.Prefix `json:"presumed,omitempty"`
	// Networks holds the subnets of Docker's, and Awaited the subnets that a pin or a key is likely to ask for.
	Networks []netip.Prefix `json:"networks,omitempty"`
	Awaited  []netip.Prefix `json:"awaited,omitempty"`
	// OnLink holds the link-scope routes that are no obstacles. Docker rejects a block under one all the same.
	OnLink []host.Obstacle `json:"on_link,omitempty"`
	// Uplinks are the subnets of the interfaces with a default route.
	Uplinks  []netip.Prefix `json:"uplinks,omitempty"`
	Firewall host.Firewall  `json:"firewall"`
	// Skipped and BadFiles are as in a Verdict.
	Skipped  []string `json:"skipped,omitempty"`
	BadFiles []string `json:"bad_files,omitempty"`
}
