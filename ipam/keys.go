package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
)

// A dual-stack network has one subnet of each family under the same key.
type keyName struct {
	name string
	v6   bool
}

// keys holds the subnet that each named network had last.
type keys map[keyName]state.Key

const maxKeys = 1024

func nameOf(k state.Key) keyName {
	return keyName{k.Name, k.Subnet.Addr().Is6()}
}

// lastTime returns the subnet that the request's key had, if it still fits and
// is clear of avoid.
func (ks keys) lastTime(req Request, pools []cidr.Pool, avoid []*cidr.Set) (netip.Prefix, bool) {
	key, ok := ks[keyName{req.key, req.v6}]
	return key.Subnet, ok && slices.ContainsFunc(pools, func(p cidr.Pool) bool {
		return cidr.Covers(p.Base, key.Subnet) && key.Subnet.Bits() == cmp.Or(req.bits, key.Subnet.Bits())
	}) && !slices.ContainsFunc(avoid, func(set *cidr.Set) bool { return set.Overlaps(key.Subnet) })
}

// awaitingOthers returns the subnets that wait for other keys to come back.
func (ks keys) awaitingOthers(req Request, granted *cidr.Set) *cidr.Set {
	own := ks[keyName{req.key, req.v6}].Subnet
	var subnets []netip.Prefix
	for _, key := range ks {
		// Keys that have shared a subnet must not keep each other from it.
		if key.Subnet != own && !granted.Covers(key.Subnet) {
			subnets = append(subnets, key.Subnet)
		}
	}
	return cidr.SetOf(subnets...)
}

// tie returns the change that stores a key, and makes room for it.
func (ks keys) tie(key state.Key, granted *cidr.Set) (change state.Change) {
	change.Put.Keys = []state.Key{key}
	if _, known := ks[nameOf(key)]; !known && len(ks) >= maxKeys {
		change.Delete.Keys = []state.Key{slices.MinFunc(slices.Collect(maps.Values(ks)), func(k, l state.Key) int {
			return cmp.Or(compareBools(granted.Overlaps(k.Subnet), granted.Overlaps(l.Subnet)), k.Used.Compare(l.Used))
		})}
	}
	return change
}
