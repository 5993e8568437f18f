package docker

import (
	"context"
	"sync/atomic"

	"safe-ipam/internal/cidr"
)

// A PoolCache keeps the built-in driver's IPv4 pools for one run of dockerd. Asking for them is slow,
// and the reload that turns the guard on hides them. It is safe for concurrent use.
type PoolCache struct {
	// Engine is asked while nothing is kept.
	Engine *Client
	kept   atomic.Pointer[[]cidr.Pool]
}

// Keep keeps the pools of a run, which may be hidden already.
func (c *PoolCache) Keep(pools []cidr.Pool) { c.kept.Store(&pools) }

// Forget ends the run.
func (c *PoolCache) Forget() { c.kept.Store(nil) }

// AreHidden reports whether this run of dockerd is known not to show its pools.
func (c *PoolCache) AreHidden() bool {
	kept := c.kept.Load()
	return kept != nil && len(*kept) == 0
}

// Get returns the pools, or none if they cannot be known.
func (c *PoolCache) Get(ctx context.Context) []cidr.Pool {
	if kept := c.kept.Load(); kept != nil {
		return *kept
	}
	info, err := c.Engine.Info(ctx)
	if err != nil {
		return nil
	}
	return info.Pools()
}
