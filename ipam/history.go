package ipam

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/ipam/state"
)

// history holds what this host's own networks have taught, by kind and range.
type history map[historyKey]state.HistoryEntry

type historyKey struct {
	kind   state.HistoryKind
	prefix netip.Prefix
}

// maxHistory bounds each kind.
const maxHistory = 1024

func keyOf(m state.HistoryEntry) historyKey { return historyKey{m.Kind, m.Prefix} }

// counts reports whether an entry still does. What a project's file asks for does
// not age, however long the project is up or down.
func counts(m state.HistoryEntry, now time.Time) bool {
	return m.Kind == state.WasPinned || m.Kind == state.WasFixed || now.Sub(m.Time) <= hintLife
}

func (h history) has(kind state.HistoryKind, p netip.Prefix, now time.Time) bool {
	m, ok := h[historyKey{kind, p}]
	return ok && counts(m, now)
}

// ranges returns the ranges with an entry of one kind.
func (h history) ranges(kind state.HistoryKind, now time.Time) (prefixes []netip.Prefix) {
	for _, m := range h {
		if m.Kind == kind && counts(m, now) {
			prefixes = append(prefixes, m.Prefix)
		}
	}
	return prefixes
}

// add puts entries of one kind in a change, and makes room for them. One that
// exists is renewed once a day at most.
func (h history) add(change *state.Change, kind state.HistoryKind, now time.Time, prefixes ...netip.Prefix) {
	fresh := map[netip.Prefix]bool{}
	for _, p := range prefixes {
		if old, known := h[historyKey{kind, p}]; (!known || now.Sub(old.Time).Abs() >= day) && !fresh[p] && len(fresh) < maxHistory {
			fresh[p] = true
			change.Put.History = append(change.Put.History, state.HistoryEntry{Kind: kind, Prefix: p, Time: now})
		}
	}
	if len(fresh) == 0 {
		return
	}
	var others []state.HistoryEntry
	for _, m := range h {
		if m.Kind == kind && !fresh[m.Prefix] {
			others = append(others, m)
		}
	}
	if excess := len(others) + len(fresh) - maxHistory; excess > 0 {
		slices.SortFunc(others, func(m, n state.HistoryEntry) int { return cmp.Or(m.Time.Compare(n.Time), m.Prefix.Compare(n.Prefix)) })
		change.Delete.History = append(change.Delete.History, others[:excess]...)
	}
}
