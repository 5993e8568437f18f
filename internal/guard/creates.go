package guard

import (
	"crypto/sha256"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/steering"
	"safe-ipam/ipam"
)

const (
	// createTimeout ends a create whose end dockerd does not report, as when another
	// authorization plugin has refused it. One that is only slow is judged when it is made.
	createTimeout = 30 * time.Second
	// inheritedTimeout is how long the routes of a crashed guard stay, from the last sign of a
	// create that it had let through. dockerd may have many queued.
	inheritedTimeout = 3 * time.Second
)

// A create is one that is under way, from dockerd's question until its report. The two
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

// creates holds the creates that are under way, and the steering routes for as long as any wants a block.
//
// The routes are the latest create's, whose verdict has left room for all the others.
// The union of all verdicts might leave none.
type creates struct {
	log    logrus.FieldLogger
	routes *steering.Routes

	mu             sync.Mutex // guards all below, and the pending
	pending        []*create
	inherited      *create // holds the routes that were found at the start
	turns, steered uint64  // the last turn given out, and the turn that the routes are for
}

func newCreates(log logrus.FieldLogger, routes *steering.Routes) *creates {
	c := &creates{log: log, routes: routes}
	c.mu.Lock()
	go func() { // The routes may still be being read.
		defer c.mu.Unlock()
		if routes.IsHeld() {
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
	if slices.Contains(c.pending, cr) { // Otherwise no drop would release the routes.
		c.routes.Hold()
	}
	for _, other := range c.pending {
		if other.turn != 0 && other != c.inherited && !exists(other.name) {
			blocks++
		}
	}
	return blocks
}

// steer lists the ranges for a create, unless it is over or a later one has done so.
func (c *creates) steer(cr *create, verdict ipam.Verdict) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cr.turn < c.steered || !slices.Contains(c.pending, cr) {
		return nil
	}
	c.steered = cr.turn
	return c.routes.Override(verdict)
}

func (c *creates) admit(cr *create, approved approval) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cr.admitted = true
	cr.approved = approved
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

func (c *creates) drop(cr *create) {
	cr.timer.Stop()
	c.pending = slices.DeleteFunc(c.pending, func(other *create) bool { return other == cr })
	if slices.ContainsFunc(c.pending, func(other *create) bool { return other.turn != 0 }) {
		return
	}
	if err := c.routes.Release(); err != nil {
		c.log.Warnf("%v; it matches no packet, and goes with the next create", err)
	}
}
