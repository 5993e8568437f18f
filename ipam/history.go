package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/state"
)

// history holds what this host's own networks have taught, by kind and range.
type history map[precedentKey]state.Precedent

type precedentKey struct {
	kind   state.PrecedentKind
	prefix netip.Prefix
}

// maxPrecedents bounds each kind.
const maxPrecedents = 1024

func keyOf(m state.Precedent) precedentKey { return precedentKey{m.Kind, m.Prefix} }

// counts reports whether a precedent still does. What a project's file asks for does
// not age, however long the project is up or down.
func counts(m state.Precedent, now time.Time) bool {
	return m.Kind == state.WasPinned || m.Kind == state.WasFixed || now.Sub(m.Time) <= hintLife
}

func (h history) has(kind state.PrecedentKind, p netip.Prefix, now time.Time) bool {
	m, ok := h[precedentKey{kind, p}]
	return ok && counts(m, now)
}

// ranges returns those with a precedent of one kind.
func (h history) ranges(kind state.PrecedentKind, now time.Time) (prefixes []netip.Prefix) {
	for _, m := range h {
		if m.Kind == kind && counts(m, now) {
			prefixes = append(prefixes, m.Prefix)
		}
	}
	return prefixes
}

// add puts precedents of one kind in a change, and makes room for them. One that
// exists is renewed once a day at most.
func (h history) add(change *state.Change, kind state.PrecedentKind, now time.Time, prefixes ...netip.Prefix) {
	fresh := map[netip.Prefix]bool{}
	for _, p := range prefixes {
		if old, known := h[precedentKey{kind, p}]; (!known || now.Sub(old.Time).Abs() >= day) && !fresh[p] && len(fresh) < maxPrecedents {
			fresh[p] = true
			change.Put.History = append(change.Put.History, state.Precedent{Kind: kind, Prefix: p, Time: now})
		}
	}
	if len(fresh) == 0 {
		return
	}
	var others []state.Precedent
	for _, m := range h {
		if m.Kind == kind && !fresh[m.Prefix] {
			others = append(others, m)
		}
	}
	if excess := len(others) + len(fresh) - maxPrecedents; excess > 0 {
		slices.SortFunc(others, func(m, n state.Precedent) int { return cmp.Or(m.Time.Compare(n.Time), m.Prefix.Compare(n.Prefix)) })
		change.Delete.History = append(change.Delete.History, others[:excess]...)
	}
}
