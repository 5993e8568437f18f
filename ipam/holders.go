package ipam

import (
	"math/rand/v2"
	"slices"

	"safe-ipam/ipam/state"
)

// A dockerd that is killed while it removes a network repeats that network's
// releases at its next start. So each network holds its grant under a tag of its
// own, and a release names one holder or none.

func untagged(h state.Holder) bool { return h.Tag == 0 }

// newTag returns a tag that the grant does not know. It is random, because ids
// outlive a lost state.
func newTag(g state.Grant) state.Tag {
	for {
		tag := state.Tag(rand.Uint32())
		if tag != 0 && !slices.Contains(g.Released, tag) &&
			!slices.ContainsFunc(g.Holders, func(h state.Holder) bool { return h.Tag == tag }) {
			return tag
		}
	}
}

// holder returns the index of the holder that a tag names, or -1. An untagged
// holder answers to any tag that has not let go before; one that fits comes first.
func (e *entry) holder(tag state.Tag, fits func(state.Holder) bool) int {
	if i := slices.IndexFunc(e.Holders, func(h state.Holder) bool { return h.Tag == tag }); i >= 0 && tag != 0 {
		return i
	}
	if slices.Contains(e.Released, tag) {
		return -1
	}
	if i := slices.IndexFunc(e.Holders, func(h state.Holder) bool { return untagged(h) && fits(h) }); i >= 0 {
		return i
	}
	return slices.IndexFunc(e.Holders, untagged)
}

// withoutGateway fits a network that is about to ask for its gateway, or that has
// released it.
func withoutGateway(h state.Holder) bool { return !h.Gateway.IsValid() }

// serves reports whether a tag may have addresses. Ids without one cannot be told
// apart, so they may unless they can only be the ids of a lost network on this LAN.
func (e *entry) serves(tag state.Tag) bool {
	if tag == 0 {
		return !e.LAN || slices.ContainsFunc(e.Holders, untagged)
	}
	return e.holder(tag, withoutGateway) >= 0
}

// withHolder returns the grant's record with one holder replaced.
func (e *entry) withHolder(i int, h state.Holder) []state.Grant {
	record := e.Grant
	record.Holders = slices.Clone(record.Holders)
	record.Holders[i] = h
	return []state.Grant{record}
}

// withoutHolder returns the grant's record once the holder at i has let go.
func (e *entry) withoutHolder(i int, tag state.Tag) []state.Grant {
	const maxReleased = 64 // Only the removals under way at a kill are repeated.
	record := e.Grant
	record.Holders = slices.Delete(slices.Clone(record.Holders), i, i+1)
	record.Released = append(slices.Clone(record.Released[max(0, len(record.Released)+1-maxReleased):]), tag)
	return []state.Grant{record}
}
