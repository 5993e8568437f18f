// Package repair has what the repairs of both address spaces share: the steps that they report,
// and the journals that keep them off whatever dockerd does meanwhile.
package repair

import (
	"crypto/rand"
	"maps"
	"net/netip"
	"time"

	"safe-ipam/ipam/state"
)

// abandonedAfter is when the journal of a repair that never ends is dropped.
const abandonedAfter = 10 * time.Minute

// A Token names a repair that has begun.
type Token string

// A Journal notes what dockerd has asked for since a repair began. dockerd's records are read while
// containers start and stop, so for these subnets and addresses they may already be out of date.
type Journal struct {
	Began    time.Time
	Grants   map[state.GrantID]bool
	Addrs    map[netip.Addr]bool
	Released map[netip.Addr]bool // in the global address space
}

// IsRecent reports whether a time is under Grace before the repair began, or later.
func (j *Journal) IsRecent(t time.Time) bool {
	return j.Began.Sub(t) < Grace
}

// Journals holds a journal for each repair that has begun.
type Journals map[Token]*Journal

// Begin starts a journal.
func (js Journals) Begin(now time.Time) Token {
	token := Token(rand.Text())
	js.open(now)[token] = &Journal{
		Began:    now,
		Grants:   map[state.GrantID]bool{},
		Addrs:    map[netip.Addr]bool{},
		Released: map[netip.Addr]bool{},
	}
	return token
}

// Has reports whether a token names a repair that is still open.
func (js Journals) Has(token Token, now time.Time) bool {
	return js.open(now)[token] != nil
}

// open drops the journals of abandoned repairs, and returns the rest.
func (js Journals) open(now time.Time) Journals {
	maps.DeleteFunc(js, func(_ Token, j *Journal) bool { return now.Sub(j.Began) > abandonedAfter })
	return js
}

// NoteGrant notes the request or the release of a subnet.
func (js Journals) NoteGrant(id state.GrantID, now time.Time) {
	for _, j := range js.open(now) {
		j.Grants[id] = true
	}
}

// NoteAddress notes the request or the release of an address in the local address space.
func (js Journals) NoteAddress(id state.GrantID, addr netip.Addr, gateway bool, now time.Time) {
	for _, j := range js.open(now) {
		j.Addrs[addr] = true
		if gateway { // Its network is being made or removed.
			j.Grants[id] = true
		}
	}
}

// NoteOverlayRelease notes the release of an address in the global address space.
func (js Journals) NoteOverlayRelease(addr netip.Addr, now time.Time) {
	for _, j := range js.open(now) {
		j.Released[addr] = true
	}
}
