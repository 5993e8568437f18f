package ipam

import (
	"crypto/rand"
	"maps"
	"net/netip"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/state"
)

// A journal notes what the engine has asked for since a repair began. The
// engine's records are read while containers start and stop, so for these they
// may already be out of date.
type journal struct {
	began  time.Time
	grants map[state.GrantID]bool
	addrs  map[netip.Addr]bool
}

// journals holds one for each repair that has begun.
type journals map[api.Token]*journal

// open drops the journals of abandoned repairs, and returns the rest.
func (js journals) open(now time.Time) journals {
	const patience = 10 * time.Minute
	maps.DeleteFunc(js, func(_ api.Token, j *journal) bool { return now.Sub(j.began) > patience })
	return js
}

func (js journals) touchGrant(id state.GrantID, now time.Time) {
	for _, j := range js.open(now) {
		j.grants[id] = true
	}
}

func (js journals) touchAddress(id state.GrantID, addr netip.Addr, gateway bool, now time.Time) {
	for _, j := range js.open(now) {
		j.addrs[addr] = true
		j.grants[id] = j.grants[id] || gateway // Its network is being made or removed.
	}
}

// BeginRepair starts a journal. Call it before reading the engine's records.
func (a *Allocator) BeginRepair() api.Token {
	token, now := api.Token(rand.Text()), a.cfg.Now()
	a.repairs.open(now)[token] = &journal{began: now, grants: map[state.GrantID]bool{}, addrs: map[netip.Addr]bool{}}
	return token
}

// Issued reports whether token names a repair of this allocator's.
func (a *Allocator) Issued(token api.Token) bool {
	return a.repairs.open(a.cfg.Now())[token] != nil
}
