package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// Exclusions are all that is excluded, less the holes. No question to them costs more with more
// entries elsewhere. They are never changed, and the zero value excludes nothing.
type Exclusions struct {
	// sorted does its work on first use, since a policy is made under the driver's lock.
	sorted func() *sortedExclusions
}

type sortedExclusions struct {
	set     cidr.Set
	entries []host.Exclusion
}

// NewExclusions returns the entries that list gives, less the holes. It calls list on first use, and keeps the result.
func NewExclusions(list func() []host.Exclusion, holes []netip.Prefix) Exclusions {
	return Exclusions{sync.OnceValue(func() *sortedExclusions { return sortExclusions(list(), holes) })}
}

func sortExclusions(entries []host.Exclusion, holes []netip.Prefix) *sortedExclusions {
	slices.SortFunc(entries, func(e, f host.Exclusion) int {
		// Of two entries for one range, the one with a label explains more.
		return cmp.Or(e.Prefix.Compare(f.Prefix), len(f.Label)-len(e.Label))
	})
	x := &sortedExclusions{entries: entries}
	for _, e := range entries {
		x.set.Add(e.Prefix) // In order, each goes at the end.
	}
	for _, hole := range holes {
		x.set.Remove(hole)
	}
	return x
}

// Sort makes ready for the first question, which would otherwise take long with long lists.
func (x Exclusions) Sort() { x.get() }

func (x Exclusions) get() *sortedExclusions {
	if x.sorted == nil {
		return &sortedExclusions{}
	}
	return x.sorted()
}

// Set returns the excluded addresses. The caller must not change it.
func (x Exclusions) Set() *cidr.Set {
	return &x.get().set
}

// Find returns the obstacle that best explains why a subnet is excluded, if any of it is:
// the narrowest entry around the subnet, or else the widest inside it.
func (x Exclusions) Find(subnet netip.Prefix) (_ host.Obstacle, found bool) {
	e, found := x.get().find(subnet)
	return host.Obstacle{Prefix: e.Prefix, Kind: host.KindExclude, Exclusion: &e}, found
}

func (x *sortedExclusions) find(subnet netip.Prefix) (best host.Exclusion, found bool) {
	if !x.set.Overlaps(subnet) {
		return best, false
	}
	for bits := subnet.Bits(); bits >= 0; bits-- {
		if i, exact := x.search(cidr.Widen(subnet, bits)); exact {
			return x.entries[i], true
		}
	}
	first, _ := x.search(subnet)
	for _, e := range x.entries[first:] {
		if !subnet.Contains(e.Prefix.Addr()) {
			break
		}
		isWider := !found || e.Prefix.Bits() < best.Prefix.Bits()
		if isWider && x.set.Overlaps(e.Prefix) {
			best, found = e, true
		}
	}
	return best, found
}

func (x *sortedExclusions) search(p netip.Prefix) (int, bool) {
	return slices.BinarySearchFunc(x.entries, p, func(e host.Exclusion, p netip.Prefix) int { return e.Prefix.Compare(p) })
}
