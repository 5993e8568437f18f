package guard

import (
	"crypto/sha256"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/steer"
)

const (
	// ticketLife ends a create whose end the engine does not report, as when another
	// authorization plugin has refused it. One that is only slow is judged when it is made.
	ticketLife = 30 * time.Second
	// heirLife is how long the routes of a crashed guard stay, from the last sign of a
	// create that it had let through. The engine may have many queued.
	heirLife = 3 * time.Second
)

// A ticket stands for one create, from the engine's question until its report. The two
// carry no id, so they are matched by the body's digest; creates that share one are alike.
type ticket struct {
	digest   [sha256.Size]byte
	name     string
	admitted bool
	cleared  clearance
	// turn is its place among the creates that want a block, or zero if it wants none.
	turn  uint64
	timer *time.Timer
}

// creates holds those that are under way, and the steering routes that they share.
//
// The routes are those of the latest create, whose ruling has left room for all the others.
// The union of all rulings might leave none. They go when no create needs them.
type creates struct {
	log logrus.FieldLogger

	mu             sync.Mutex // guards all below, and the tickets
	tickets        []*ticket
	heir           *ticket // holds the routes that were found at the start
	routes         *steer.Table
	turns, steered uint64 // the last turn given out, and the one that the routes are for
}

func newCreates(log logrus.FieldLogger) *creates {
	c := &creates{log: log}
	c.mu.Lock()
	go func() { // The engine's start waits for ours, and the table may be huge.
		defer c.mu.Unlock()
		var err error
		if c.routes, err = steer.Found(); err != nil {
			log.Warn(err)
		}
		if !c.routes.Empty() {
			c.heir = c.add(&ticket{turn: c.nextTurn()}, heirLife)
		}
	}()
	return c
}

func (c *creates) nextTurn() uint64 {
	c.turns++
	return c.turns
}

func (c *creates) add(t *ticket, life time.Duration) *ticket {
	t.timer = time.AfterFunc(life, func() { c.close(t) })
	c.tickets = append(c.tickets, t)
	return t
}

func (c *creates) open(body []byte, name string) *ticket {
	t := &ticket{digest: sha256.Sum256(body), name: name}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.add(t, ticketLife)
}

// demand notes that a create wants a block, and counts all that do and have none yet.
func (c *creates) demand(t *ticket, exists func(name string) bool) (blocks int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t.turn = c.nextTurn()
	for _, other := range c.tickets {
		if other.turn != 0 && other != c.heir && !exists(other.name) {
			blocks++
		}
	}
	return blocks
}

// steer lists the ranges for a create, unless it is over or a later one has done so.
func (c *creates) steer(t *ticket, avoid []netip.Prefix) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.turn < c.steered || !slices.Contains(c.tickets, t) {
		return nil
	}
	c.steered = t.turn
	return c.routes.Set(avoid)
}

func (c *creates) admit(t *ticket, cleared clearance) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t.admitted, t.cleared = true, cleared
}

// finish ends the create with this body, and returns what was cleared for it.
func (c *creates) finish(body []byte) clearance {
	digest := sha256.Sum256(body)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.tickets {
		if t.admitted && t.digest == digest {
			c.drop(t)
			return t.cleared
		}
	}
	if slices.Contains(c.tickets, c.heir) {
		c.heir.timer.Reset(heirLife)
	}
	return clearance{}
}

func (c *creates) close(t *ticket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(t)
}

// shut ends every create.
func (c *creates) shut() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.tickets) > 0 {
		c.drop(c.tickets[0])
	}
	c.steered = ^uint64(0) // No turn is later.
}

func (c *creates) drop(t *ticket) {
	t.timer.Stop()
	c.tickets = slices.DeleteFunc(c.tickets, func(other *ticket) bool { return other == t })
	if slices.ContainsFunc(c.tickets, func(other *ticket) bool { return other.turn != 0 }) {
		return
	}
	if err := c.routes.Set(nil); err != nil {
		c.log.Warnf("%v; it matches no packet, and goes with the next create", err)
	}
}
