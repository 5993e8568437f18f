package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

// A dual-stack network has one subnet of each family under the same key.
type keyName struct {
	name string
	v6   bool
}

// lastTime returns the subnet that the request's key had, if it still fits and
// is clear of avoid. Keeping it matters more than the two sets in despite.
func (a *Allocator) lastTime(req Request, avoid []*ranges.Set, despite ...*ranges.Set) (Grant, bool) {
	key, ok := a.keys[keyName{req.key, req.v6}]
	ok = ok && slices.ContainsFunc(a.sources(), func(p settings.Pool) bool {
		return ranges.Covers(p.Base, key.Subnet) && key.Subnet.Bits() == cmp.Or(req.bits, key.Subnet.Bits())
	}) && !slices.ContainsFunc(avoid, func(set *ranges.Set) bool {
		return !slices.Contains(despite, set) && set.Overlaps(key.Subnet)
	})
	return Grant{ID: state.PoolID{Subnet: key.Subnet, Range: key.Subnet}, Reason: "the subnet that its key had last time"}, ok
}

// otherKeys returns the subnets that wait for other keys to come back.
func (a *Allocator) otherKeys(req Request) *ranges.Set {
	own := a.keys[keyName{req.key, req.v6}].Subnet
	var subnets []netip.Prefix
	for _, key := range a.keys {
		// Keys that have shared a subnet must not keep each other from it.
		if key.Subnet != own && !a.given.Covers(key.Subnet) {
			subnets = append(subnets, key.Subnet)
		}
	}
	return ranges.Of(subnets...)
}

const maxKeys = 1024

// rememberKey returns the change that ties a key to subnet.
func (a *Allocator) rememberKey(name string, subnet netip.Prefix) (change state.Change) {
	old, known := a.keys[keyName{name, subnet.Addr().Is6()}]
	if _, retrying := a.unconfirmed[old.Subnet]; name == "" || retrying {
		return change
	}
	change.Put.Keys = []state.Key{{Name: name, Subnet: subnet, Used: a.cfg.Now()}}
	if !known && len(a.keys) >= maxKeys {
		change.Delete.Keys = []state.Key{slices.MinFunc(slices.Collect(maps.Values(a.keys)), func(k, l state.Key) int {
			if inUse := a.given.Overlaps(k.Subnet); inUse != a.given.Overlaps(l.Subnet) {
				return compareBools(inUse, !inUse)
			}
			return k.Used.Compare(l.Used)
		})}
	}
	return change
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}
