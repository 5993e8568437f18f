package steering

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// Routes are the steering routes of a host, as its agent keeps them. Standing routes are listed
// between creates. While the guard holds the routes for a create, that create's take their place.
// Routes are safe for concurrent use.
type Routes struct {
	log    logrus.FieldLogger
	scarce atomic.Bool // as of the last Stand

	mu        sync.Mutex // guards all below
	table     Table
	standing  []netip.Prefix
	reserve   []netip.Prefix // the part of standing that closes the reserve
	held      bool
	connected bool // to a running dockerd
	closed    bool
}

// TakeOver returns the routes that an earlier process has left. If standing is set, they stand until
// the first call of Stand. Otherwise they can only be a create's, and so are held.
func TakeOver(log logrus.FieldLogger, standing bool) *Routes {
	r := &Routes{log: log}
	r.mu.Lock()
	go func() { // dockerd's start waits for the agent's, and the routing table may be huge.
		defer r.mu.Unlock()
		var err error
		if r.table, err = Found(); err != nil {
			log.Warn(err)
		}
		if standing {
			r.standing = r.table.Ranges()
		} else {
			r.held = len(r.table) > 0
		}
	}()
	return r
}

// Stand has the ranges of a verdict stand between creates. The zero verdict has none stand.
func (r *Routes) Stand(verdict ipam.Verdict) error {
	r.scarce.Store(verdict.Scarce)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.standing = verdict.Avoid
	r.reserve = verdict.Reserve
	r.table.Reconcile(verdict.Steering)
	return r.listStanding()
}

// Hold leaves the routes as they are, until Override or Release is called.
func (r *Routes) Hold() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = true
}

// IsHeld reports whether a create needs the routes.
func (r *Routes) IsHeld() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.held
}

// Override lists the ranges of the verdict on a create, for which the routes are held.
func (r *Routes) Override(verdict ipam.Verdict) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.table.Reconcile(verdict.Steering)
	return r.table.Set(verdict.Avoid, true)
}

// Release lists the standing routes again.
func (r *Routes) Release() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = false
	return r.listStanding()
}

// SetConnected notes whether dockerd runs.
func (r *Routes) SetConnected(connected bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.connected = connected && !r.closed
	if !connected {
		_ = r.listStanding() // The next Stand tries again, and says what fails.
	}
}

// FollowBridges does what cannot wait when a bridge comes up, until ctx ends. It puts the standing routes on a new
// docker0, and calls steer after each new network while dockerd has only a few blocks open.
func (r *Routes) FollowBridges(ctx context.Context, steer func()) {
	watchBridges(ctx, func(name string) {
		if name == host.DefaultBridge {
			if err := r.relist(); err != nil {
				r.log.Warn(err)
			}
		}
		if r.scarce.Load() {
			steer()
		}
	})
}

// relist lists the standing routes afresh, since a docker0 that has just come up has none.
func (r *Routes) relist() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.table.Reconcile(nil)
	return r.listStanding()
}

// Close removes the routes, or leaves the standing ones for the next agent. It opens the reserve,
// since nobody would be there to do so when a VPN closes the other pools.
func (r *Routes) Close(leaveStanding bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.connected = false
	r.held = false
	r.standing = slices.DeleteFunc(r.standing, func(p netip.Prefix) bool { return !leaveStanding || slices.Contains(r.reserve, p) })
	if err := r.listStanding(); err != nil {
		r.log.Warnf("%v; it matches no packet", err)
	}
}

// listStanding lists the standing routes, unless a create needs its own. The caller holds the lock.
func (r *Routes) listStanding() error {
	if r.held {
		return nil
	}
	return r.table.Set(r.standing, r.connected)
}
