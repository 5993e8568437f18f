package settings

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// An Exclusion is an entry of EXCLUDE, or of a range file.
type Exclusion struct {
	Range
	// File is empty for EXCLUDE.
	File string
}

// String names it, for use inside a sentence.
func (e Exclusion) String() string {
	if e.File == "" {
		return e.Prefix.String() + " in EXCLUDE"
	}
	return e.Against(netip.Prefix{})
}

// Against names it as what a subnet overlaps.
func (e Exclusion) Against(subnet netip.Prefix) string {
	file := text.Plain(filepath.Base(e.File))
	switch {
	case e.File == "":
		return e.Prefix.String() + ", which EXCLUDE marks as in use"
	case e.Label == "":
		return fmt.Sprintf("%s (%s)", e.Prefix, file)
	case e.Prefix == subnet:
		return fmt.Sprintf("%s (%s)", text.Quote(e.Label), file)
	}
	return fmt.Sprintf("%s (%s) at %s", text.Quote(e.Label), file, e.Prefix)
}

// Exclusions are all that is excluded, less the holes. No question to them costs more with more
// entries elsewhere. They are never changed, and the zero value excludes nothing.
type Exclusions struct {
	// sorted does its work on first use, since settings are made under the driver's lock.
	sorted func() *sortedExclusions
}

type sortedExclusions struct {
	set     cidr.Set
	entries []Exclusion
}

func newExclusions(listed []netip.Prefix, files []RangeFile, holes []netip.Prefix) Exclusions {
	return Exclusions{sync.OnceValue(func() *sortedExclusions { return sortExclusions(listed, files, holes) })}
}

// Sort makes ready for the first question, which would otherwise take long with long lists.
func (x Exclusions) Sort() { x.get() }

func (x Exclusions) get() *sortedExclusions {
	if x.sorted == nil {
		return &sortedExclusions{}
	}
	return x.sorted()
}

func sortExclusions(listed []netip.Prefix, files []RangeFile, holes []netip.Prefix) *sortedExclusions {
	all := slices.Clone(listed)
	for _, f := range files {
		for _, r := range f.Ranges {
			all = append(all, r.Prefix)
		}
	}
	x := &sortedExclusions{set: *cidr.SetOf(all...), entries: make([]Exclusion, 0, len(all))}
	for _, hole := range holes {
		x.set.Remove(hole)
	}
	for _, f := range files {
		for _, r := range f.Ranges {
			x.entries = append(x.entries, Exclusion{r, f.Path})
		}
	}
	for _, p := range listed {
		x.entries = append(x.entries, Exclusion{Range: Range{Prefix: p}})
	}
	// Of two for one range, that with a label explains more.
	slices.SortFunc(x.entries, func(e, f Exclusion) int {
		if order := e.Prefix.Compare(f.Prefix); order != 0 {
			return order
		}
		return len(f.Label) - len(e.Label)
	})
	return x
}

// Set returns the addresses. The caller must not change it.
func (x Exclusions) Set() *cidr.Set {
	return &x.get().set
}

// Find returns the entry that best explains why a subnet is excluded, if any of it is:
// the narrowest around it, or else the widest inside it.
func (x Exclusions) Find(subnet netip.Prefix) (_ Exclusion, found bool) {
	return x.get().find(subnet)
}

func (x *sortedExclusions) find(subnet netip.Prefix) (best Exclusion, found bool) {
	if !x.set.Overlaps(subnet) {
		return best, false
	}
	for bits := subnet.Bits(); bits >= 0; bits-- {
		if i, exact := x.search(cidr.Widen(subnet, bits)); exact {
			return x.entries[i], true
		}
	}
	i, _ := x.search(subnet)
	for ; i < len(x.entries) && subnet.Contains(x.entries[i].Prefix.Addr()); i++ {
		if e := x.entries[i]; (!found || e.Prefix.Bits() < best.Prefix.Bits()) && x.set.Overlaps(e.Prefix) {
			best, found = e, true
		}
	}
	return best, found
}

func (x *sortedExclusions) search(p netip.Prefix) (int, bool) {
	return slices.BinarySearchFunc(x.entries, p, func(e Exclusion, p netip.Prefix) int { return e.Prefix.Compare(p) })
}
