package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/state"
)

// history holds what this host's own networks have taught, by kind and range.
type history map[markKey]state.Mark

type markKey struct {
	kind   state.MarkKind
	prefix netip.Prefix
}

// maxMarks bounds each kind of mark.
const maxMarks = 1024

func keyOf(m state.Mark) markKey { return markKey{m.Kind, m.Prefix} }

// counts reports whether a mark still does. What a project's file asks for does
// not age, however long the project is up or down.
func counts(m state.Mark, now time.Time) bool {
	return m.Kind == state.MarkPinned || m.Kind == state.MarkFixed || now.Sub(m.Time) <= hintLife
}

func (h history) has(kind state.MarkKind, p netip.Prefix, now time.Time) bool {
	m, ok := h[markKey{kind, p}]
	return ok && counts(m, now)
}

// marked returns the ranges with a mark of one kind.
func (h history) marked(kind state.MarkKind, now time.Time) (prefixes []netip.Prefix) {
	for _, m := range h {
		if m.Kind == kind && counts(m, now) {
			prefixes = append(prefixes, m.Prefix)
		}
	}
	return prefixes
}

// mark adds marks of one kind to a change, and makes room for them. One that
// exists is renewed once a day at most.
func (h history) mark(change *state.Change, kind state.MarkKind, now time.Time, prefixes ...netip.Prefix) {
	fresh := map[netip.Prefix]bool{}
	for _, p := range prefixes {
		if old, known := h[markKey{kind, p}]; (!known || now.Sub(old.Time).Abs() >= day) && !fresh[p] && len(fresh) < maxMarks {
			fresh[p] = true
			change.Put.Marks = append(change.Put.Marks, state.Mark{Kind: kind, Prefix: p, Time: now})
		}
	}
	if len(fresh) == 0 {
		return
	}
	var others []state.Mark
	for _, m := range h {
		if m.Kind == kind && !fresh[m.Prefix] {
			others = append(others, m)
		}
	}
	if excess := len(others) + len(fresh) - maxMarks; excess > 0 {
		slices.SortFunc(others, func(m, n state.Mark) int { return cmp.Or(m.Time.Compare(n.Time), m.Prefix.Compare(n.Prefix)) })
		change.Delete.Marks = append(change.Delete.Marks, others[:excess]...)
	}
}
