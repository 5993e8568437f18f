package plugin

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// This file is the driver's side of its exchange with the agent.

// An activity counts what the driver has done, for the agent and the metrics.
type activity struct {
	stopping chan struct{}

	mu      sync.Mutex // guards all below, and is never held while waiting
	now     api.Activity
	freed   map[netip.Addr]bool
	changed chan struct{} // closed and replaced when the cursor moves
}

// note makes a change under the lock, and wakes those who wait for one.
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

func (a *activity) refused(code api.Code) {
	if !slices.Contains(api.RefusalCodes(), code) {
		code = api.BadRequest
	}
	a.note(func() { a.now.Refusals[code]++ })
}

func (a *activity) repaired(step api.Step) {
	const maxFreed = 4096
	a.note(func() {
		if a.now.Repairs++; step.Action == api.Free && step.Address.IsValid() {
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
	now.Refusals, now.Freed = maps.Clone(now.Refusals), slices.Collect(maps.Keys(a.freed))
	return now, a.changed
}

// awaitActivity says what the driver has done since it started, once that is news to the caller.
func (d *Driver) awaitActivity(req api.ActivityRequest) (api.Activity, error) {
	if req.Agent != nil {
		d.agent.start.Store(req.Agent)
		d.agent.heard.Store(new(time.Now()))
		d.agentStartedWith(*req.Agent)
	}
	now, changed := d.activity.read()
	if now.Cursor == req.After {
		select {
		case <-changed:
		case <-d.activity.stopping:
		case <-time.After(api.ActivityWait):
		}
		now, _ = d.activity.read()
	}
	now.Version, now.Managed, now.Installation = d.cfg.Version, d.cfg.Managed, d.cfg.Installation
	now.Settings = d.config.Load().stored.InForce()
	return now, nil
}

// agentNews holds what the agent has said. Each is nil until it has.
type agentNews struct {
	heard   atomic.Pointer[time.Time]
	start   atomic.Pointer[settings.Start]
	foreign atomic.Pointer[[]api.ForeignSubnet]
}

// alive reports whether there is an agent to keep the news true.
func (n *agentNews) alive() bool {
	heard := n.heard.Load()
	return heard != nil && time.Since(*heard) < 30*time.Second
}

// setForeign replaces the list of the subnets of other IPAM drivers' networks.
func (d *Driver) setForeign(subnets []api.ForeignSubnet) (none api.None, _ error) {
	var serving []netip.Addr
	for _, f := range subnets {
		if !f.Subnet.IsValid() {
			return none, errors.New("a network has no subnet in this request, so nothing was changed")
		}
		serving = append(serving, slices.DeleteFunc(f.Serving, func(addr netip.Addr) bool { return !f.Subnet.Contains(addr) })...)
	}
	d.agent.foreign.Store(&subnets)
	return none, d.do(func(a *ipam.Allocator) { a.NoteServing(serving) })
}

// addForeign adds to a snapshot the networks that no address of the host shows.
//
// The list is a moment old, and a network that has just been removed must refuse no
// pin. So one with a bridge counts only while the bridge is there, and one without
// only keeps automatic blocks away.
func (n *agentNews) addForeign(snap *host.Snapshot) *host.Snapshot {
	foreign := n.foreign.Load()
	if foreign == nil || !n.alive() {
		return snap
	}

	exists, shown := map[string]bool{}, map[host.Address]bool{}
	for _, l := range snap.Links {
		exists[l.Name] = true
	}
	for _, own := range snap.Addresses {
		shown[host.Address{Subnet: own.Subnet, Link: own.Link}] = true
	}
	for _, f := range *foreign {
		switch {
		case f.Overlay:
			snap.Overlays = append(snap.Overlays, f.Subnet)
		case f.Bridge == "":
			snap.Bulk = append(snap.Bulk, f.Subnet)
		case exists[f.Bridge] && !shown[host.Address{Subnet: f.Subnet, Link: f.Bridge}]:
			snap.Obstacles = append(snap.Obstacles, host.Obstacle{Prefix: f.Subnet, Kind: host.KindInterface, Link: f.Bridge, Container: true})
		}
	}
	return snap
}
