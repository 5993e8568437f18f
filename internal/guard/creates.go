package guard

import (
	"crypto/sha256"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/steering"
)

const (
	// createTimeout ends a create whose end the engine does not report, as when another
	// authorization plugin has refused it. One that is only slow is judged when it is made.
	createTimeout = 30 * time.Second
	// inheritedTimeout is how long the routes of a crashed guard stay, from the last sign of a
	// create that it had let through. The engine may have many queued.
	inheritedTimeout = 3 * time.Second
)

// A create is one that is under way, from the engine's question until its report. The two
// carry no id, so they are matched by the body's digest; creates that share one are alike.
type create struct {
	digest   [sha256.Size]byte
	name     string
	admitted bool
	approved approval
	// turn is its place among the creates that want a block, or zero if it wants none.
	turn  uint64
	timer *time.Timer
}

// creates holds those that are under way, and the steering routes that they share.
//
// The routes are those of the latest create, whose verdict has left room for all the others.
// The union of all verdicts might leave none. When no create needs them, the standing ones take their place.
type creates struct {
	log logrus.FieldLogger

	mu             sync.Mutex // guards all below, and the pending
	pending        []*create
	inherited      *create // holds the routes that were found at the start
	routes         steering.Table
	standing       []netip.Prefix
	reserve        []netip.Prefix // the part of standing that closes the reserve
	connected      bool           // to a running dockerd
	ended          bool
	turns, steered uint64 // the last turn given out, and the one that the routes are for
}

func newCreates(log logrus.FieldLogger, standing bool) *creates {
	c := &creates{log: log}
	c.mu.Lock()
	go func() { // The engine's start waits for ours, and the table may be huge.
		defer c.mu.Unlock()
		var err error
		if c.routes, err = steering.Found(); err != nil {
			log.Warn(err)
		}
		if standing {
			c.standing = c.routes.Ranges()
		} else if len(c.routes) > 0 {
			c.turns++
			c.inherited = c.add(&create{turn: c.turns}, inheritedTimeout)
		}
	}()
	return c
}

func (c *creates) add(cr *create, life time.Duration) *create {
	cr.timer = time.AfterFunc(life, func() { c.close(cr) })
	c.pending = append(c.pending, cr)
	return cr
}

func (c *creates) open(body []byte, name string) *create {
	cr := &create{digest: sha256.Sum256(body), name: name}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.add(cr, createTimeout)
}

// wantBlock notes that a create wants a block, and counts all that do and have none yet.
func (c *creates) wantBlock(cr *create, exists func(name string) bool) (blocks int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.turns++
	cr.turn = c.turns
	for _, other := range c.pending {
		if other.turn != 0 && other != c.inherited && !exists(other.name) {
			blocks++
		}
	}
	return blocks
}

// steer lists the ranges for a create, unless it is over or a later one has done so.
func (c *creates) steer(cr *create, verdict api.Verdict) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.routes.Reconcile(verdict.Steering)
	if c.ended || cr.turn < c.steered || !slices.Contains(c.pending, cr) {
		return nil
	}
	c.steered = cr.turn
	return c.routes.Set(verdict.Avoid, true)
}

func (c *creates) admit(cr *create, approved approval) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cr.admitted, cr.approved = true, approved
}

// finish ends the create with this body, and returns what was approved for it.
func (c *creates) finish(body []byte) approval {
	digest := sha256.Sum256(body)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cr := range c.pending {
		if cr.admitted && cr.digest == digest {
			c.drop(cr)
			return cr.approved
		}
	}
	if slices.Contains(c.pending, c.inherited) {
		c.inherited.timer.Reset(inheritedTimeout)
	}
	return approval{}
}

func (c *creates) close(cr *create) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(cr)
}

// shut ends every create. It opens the reserve, since nobody would be there to do so when a VPN closes the other pools.
func (c *creates) shut(leaveStanding bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended, c.connected = true, false
	c.standing = slices.DeleteFunc(c.standing, func(p netip.Prefix) bool { return !leaveStanding || slices.Contains(c.reserve, p) })
	for len(c.pending) > 0 {
		c.drop(c.pending[0])
	}
	_ = c.rest() // A drop has said what fails.
}

func (c *creates) drop(cr *create) {
	cr.timer.Stop()
	c.pending = slices.DeleteFunc(c.pending, func(other *create) bool { return other == cr })
	if err := c.rest(); err != nil {
		c.log.Warnf("%v; it matches no packet, and goes with the next create", err)
	}
}

// keep sets the standing routes.
func (c *creates) keep(verdict api.Verdict) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return nil
	}
	c.standing, c.reserve = verdict.Avoid, verdict.Reserve
	c.routes.Reconcile(verdict.Steering)
	return c.rest()
}

// setConnected notes whether dockerd runs.
func (c *creates) setConnected(connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.connected = connected && !c.ended
	if !connected {
		_ = c.rest() // The next keep tries again, and says what fails.
	}
}

// restore lists the standing routes again, since a docker0 that has just come up has none.
func (c *creates) restore() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return nil
	}
	c.routes.Reconcile(nil)
	return c.rest()
}

// rest lists the standing routes, unless a create needs its own.
func (c *creates) rest() error {
	if slices.ContainsFunc(c.pending, func(other *create) bool { return other.turn != 0 }) {
		return nil
	}
	return c.routes.Set(c.standing, c.connected)
}
