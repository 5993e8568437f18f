package plugin

import (
	"crypto/rand"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
)

// An activity counts what the driver has done, for the agent and the metrics.
type activity struct {
	stopping chan struct{}

	mu      sync.Mutex // guards all below, and is never held while waiting
	now     api.Activity
	freed   map[netip.Addr]bool
	changed chan struct{} // closed and replaced when the cursor moves
}

func newActivity() *activity {
	return &activity{
		stopping: make(chan struct{}),
		changed:  make(chan struct{}),
		freed:    map[netip.Addr]bool{},
		now: api.Activity{
			Cursor:      api.Cursor{Instance: rand.Text()},
			Refusals:    map[codes.Code]uint64{},
			WouldRefuse: map[codes.Code]uint64{},
		},
	}
}

// note makes a change under the lock, and wakes the callers who wait for one.
func (a *activity) note(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	a.now.Changes++
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *activity) revise() {
	a.note(func() { a.now.Revision++ })
}

// refused counts a refusal, or one that MODE=warn has overruled.
func (a *activity) refused(code codes.Code, unenforced bool) {
	if !slices.Contains(codes.Refusals(), code) {
		code = codes.BadRequest
	}
	a.note(func() {
		if unenforced {
			a.now.WouldRefuse[code]++
		} else {
			a.now.Refusals[code]++
		}
	})
}

func (a *activity) repaired(step repair.Step) {
	const maxFreed = 4096
	a.note(func() {
		a.now.Repairs++
		if step.Action == repair.Free && step.Address.IsValid() {
			if len(a.freed) == maxFreed {
				clear(a.freed)
			}
			a.freed[step.Address] = true
		}
	})
}

func (a *activity) given(addr netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.freed, addr)
}

// read returns a copy of the counts, and a channel that is closed when they change.
func (a *activity) read() (api.Activity, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.now
	now.Refusals = maps.Clone(now.Refusals)
	now.WouldRefuse = maps.Clone(now.WouldRefuse)
	now.Freed = slices.Collect(maps.Keys(a.freed))
	return now, a.changed
}

// awaitActivity says what the driver has done since it started, once any of it is news to the caller.
func (d *Driver) awaitActivity(req api.ActivityRequest) (api.Activity, error) {

	now, changed := d.activity.read()
	if now.Cursor == req.After {
		select {
		case <-changed:
		case <-d.activity.stopping:
		case <-time.After(api.ActivityWait):
		}
		now, _ = d.activity.read()
	}
	now.Version = d.cfg.Version
	now.Managed = d.cfg.Deployment == api.ManagedPlugin
	now.Installation = d.cfg.Installation
	if c := d.config.Load(); c.loaded {
		now.Stored = &c.record.Stored
		now.Files = c.Files.Digest
	}
	return now, nil
}
