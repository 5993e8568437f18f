package guard

import (
	"context"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
)

// Attend keeps the engine's pools until ctx ends with that run of the engine. They are read
// now, since asking is slow, and since the reload that turns the guard on hides them.
func (g *Guard) Attend(ctx context.Context) {
	if pools, err := g.cfg.Engine.Pools(ctx); err == nil {
		g.pools.Store(&pools)
	}
	<-ctx.Done()
	g.pools.Store(nil)
}

// enginePools returns none if they cannot be known.
func (g *Guard) enginePools(ctx context.Context) []settings.Pool {
	if pools := g.pools.Load(); pools != nil {
		return *pools
	}
	pools, _ := g.cfg.Engine.Pools(ctx)
	return pools
}

// Witness runs calls, which must reach the engine or fail, and learns from them whether the
// guard is still in force. The engine drops one without a word.
func (g *Guard) Witness(calls func() error) error {
	before := g.calls.Load()
	err := calls()
	if err == nil && g.calls.Load() == before {
		g.callsWhenIdle.Store(before)
	}
	return err
}

// Counts says what the guard has done.
func (g *Guard) Counts() api.GuardCounts {
	return api.GuardCounts{Active: g.calls.Load() != g.callsWhenIdle.Load(), Steered: g.steered.Load(), Unjudged: g.unjudged.Load()}
}
