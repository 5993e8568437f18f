package ipam

import (
	"crypto/rand"
	"net/netip"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/state"
)

// A journal notes what the engine has asked for since a repair began. The
// engine's records are read while containers start and stop, so for these they
// may already be out of date.
type journal struct {
	began time.Time
	pools map[state.PoolID]bool
	addrs map[netip.Addr]bool
}

// BeginRepair starts a journal. Call it before reading the engine's records.
func (a *Allocator) BeginRepair() api.Token {
	a.expireRepairs()
	token := api.Token(rand.Text())
	a.repairs[token] = &journal{began: a.cfg.Now(), pools: map[state.PoolID]bool{}, addrs: map[netip.Addr]bool{}}
	return token
}

// Issued reports whether token names a repair of this allocator's.
func (a *Allocator) Issued(token api.Token) bool {
	a.expireRepairs()
	return a.repairs[token] != nil
}

func (a *Allocator) expireRepairs() {
	const patience = 10 * time.Minute
	for token, j := range a.repairs {
		if a.cfg.Now().Sub(j.began) > patience {
			delete(a.repairs, token)
		}
	}
}

func (a *Allocator) touchPool(id state.PoolID) {
	a.expireRepairs()
	for _, j := range a.repairs {
		j.pools[id] = true
	}
}

func (a *Allocator) touchAddress(id state.PoolID, addr netip.Addr, gateway bool) {
	a.expireRepairs()
	for _, j := range a.repairs {
		j.addrs[addr] = true
		j.pools[id] = j.pools[id] || gateway // Its network is being made or removed.
	}
}
