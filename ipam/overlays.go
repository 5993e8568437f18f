package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A cluster is the ledger of the global address space. Only a Swarm's leader is asked in it.
//
// A new leader greets the driver and then asks for everything again, by value. An old one is
// told nothing. And the engine also greets a driver that has merely restarted, with no replay.
// So each request for a subnet opens a record of its own, which no other can block or disturb, and
// a greeting only puts the overlays in doubt. Any call that names one shows that it is still held.
type cluster struct {
	overlays map[state.PoolID]*overlay
	held     int // how many there have been
	// replaying says that every call since the greeting could be part of a replay of subnets,
	// and replayed that some have looked like it.
	replaying, replayed bool
	// shown holds the subnets that a repair has found this leader to have, since the greeting. If one is
	// asked for after that, the driver was off at the election, and Swarm mixes the replay with new requests.
	shown map[netip.Prefix]bool
	// room is how many events the log may take before it is written afresh.
	room int
}

// An overlay records one subnet of one network, as one leader asked for it.
type overlay struct {
	id      state.PoolID
	gateway netip.Addr
	leases  map[netip.Addr]overlayLease
	taken   cidr.Set   // the gateway and the leases
	cursor  netip.Addr // where serial allocation goes on
	// retired hides it and lets its block be used last. It is dropped if that happens again.
	retired bool
	// suspended says that Swarm may have addresses in it that it has not asked for, so none is chosen.
	suspended bool

	// These are lost at a restart.
	confirmed   bool      // since the last greeting
	since, used time.Time // its first and its latest call
	serial      int       // It is higher for a later record.
}

type overlayLease struct {
	chosen   time.Time // as in its event
	listed   bool      // by OpList or OpReserve
	reserved bool      // by OpReserve, until Swarm asks for it

	// These are for repairs, and are lost at a restart.
	since   time.Time
	missing time.Time // since when no task or service has it
}

// apply is the only place where the records change.
func (c *cluster) apply(events []state.Event, now time.Time) {
	for _, e := range events {
		o := c.overlays[e.ID]
		if o == nil && e.Op == state.OpHold {
			o = &overlay{id: e.ID, leases: map[netip.Addr]overlayLease{}, since: now, used: now, serial: c.held}
			c.overlays[e.ID], c.held = o, c.held+1
		}
		if o == nil {
			continue
		}
		switch e.Op {
		case state.OpHold, state.OpRetire:
			o.retired = e.Op == state.OpRetire
		case state.OpSuspend, state.OpResume:
			o.suspended = e.Op == state.OpSuspend
		case state.OpDrop:
			delete(c.overlays, e.ID)
		case state.OpGateway:
			o.gateway = e.Addr
			o.taken.Add(cidr.Single(e.Addr))
		case state.OpGive, state.OpReserve:
			o.leases[e.Addr] = overlayLease{chosen: e.Chosen, since: now, listed: e.Op == state.OpReserve, reserved: e.Op == state.OpReserve}
			o.taken.Add(cidr.Single(e.Addr))
			o.cursor = slices.MaxFunc([]netip.Addr{o.cursor, e.Addr.Next()}, netip.Addr.Compare)
		case state.OpList:
			if l, held := o.leases[e.Addr]; held {
				l.listed = true
				o.leases[e.Addr] = l
			}
		case state.OpFree:
			delete(o.leases, e.Addr)
			o.taken.Remove(cidr.Single(e.Addr))
		}
	}
}

// sorted returns the overlays, oldest first.
func (c *cluster) sorted() []*overlay {
	return slices.SortedFunc(maps.Values(c.overlays), func(o, p *overlay) int { return cmp.Compare(o.serial, p.serial) })
}

// events returns the fewest that make up the ledger.
func (c *cluster) events() (events []state.Event) {
	for _, o := range c.sorted() {
		events = append(events, o.event(state.OpHold, netip.Addr{}))
		if o.gateway.IsValid() {
			events = append(events, o.event(state.OpGateway, o.gateway))
		}
		for _, addr := range slices.SortedFunc(maps.Keys(o.leases), netip.Addr.Compare) {
			l := o.leases[addr]
			events = append(events, state.Event{Op: state.OpGive, ID: o.id, Addr: addr, Chosen: l.chosen})
			if l.reserved {
				events[len(events)-1].Op = state.OpReserve
			} else if l.listed {
				events = append(events, o.event(state.OpList, addr))
			}
		}
		if o.suspended {
			events = append(events, o.event(state.OpSuspend, netip.Addr{}))
		}
		if o.retired {
			events = append(events, o.event(state.OpRetire, netip.Addr{}))
		}
	}
	return events
}

func (o *overlay) event(op state.Op, addr netip.Addr) state.Event {
	return state.Event{Op: op, ID: o.id, Addr: addr}
}

// lost reports whether it only keeps the block of an overlay whose record is gone. No call names it, for it has no tag.
func (o *overlay) lost() bool {
	return o.id.Tag == 0
}

// revival returns what takes back a retirement, if there was one.
func (o *overlay) revival() []state.Event {
	if !o.retired {
		return nil
	}
	return []state.Event{o.event(state.OpHold, netip.Addr{})}
}

// retirement lets go of a record in two steps. No sign that Swarm is done with one is
// certain, and its overlay would get no more addresses if it were dropped in error.
func (o *overlay) retirement() state.Event {
	if o.retired {
		return o.event(state.OpDrop, netip.Addr{})
	}
	return o.event(state.OpRetire, netip.Addr{})
}

// subnets returns those of the overlays that are retired, or of those that are not.
func (c *cluster) subnets(retired bool) (subnets []netip.Prefix) {
	for id, o := range c.overlays {
		if o.retired == retired {
			subnets = append(subnets, id.Subnet)
		}
	}
	return subnets
}

// rival returns a record that is sure to be held, and is in the way of id.
func (c *cluster) rival(id state.PoolID) *overlay {
	for _, o := range c.overlays {
		if o.confirmed && o.id != id && o.id.Subnet.Overlaps(id.Subnet) {
			return o
		}
	}
	return nil
}

// record commits events of the global address space.
func (a *Allocator) record(events ...state.Event) {
	const slack = 4096
	c, log := a.cluster, state.Log{Events: events}
	if len(events) == 0 {
		return
	}
	room := c.room - len(events)
	if room < 0 {
		log = state.Log{Whole: true, Boot: a.boot, Events: append(c.events(), events...)}
		room = len(log.Events) + slack
	}
	c.room = room
	c.apply(events, a.clock())
	a.unstored = append(a.unstored, state.Change{Overlays: log})
	if slices.ContainsFunc(events, func(e state.Event) bool { return e.Op == state.OpHold || e.Op == state.OpDrop }) {
		a.noteLed()
	}
}

// noteLed brings the durable list of overlays in line with the log.
func (a *Allocator) noteLed() {
	var led []state.GrantID
	for id := range a.cluster.overlays {
		led = append(led, id.GrantID)
	}
	slices.SortFunc(led, state.GrantID.Compare)
	if meta, led := a.meta, slices.Compact(led); !slices.Equal(led, meta.Led) || led != nil && meta.LedBoot != a.boot {
		meta.Led, meta.LedBoot = led, a.boot
		a.commit(state.Change{Put: state.Records{Meta: &meta}})
	}
}

// loadOverlays goes on from a log. What that lacks is still Swarm's, and keeps its block. No leader
// outlives the machine, so after a reboot the same is retired until Swarm replays it.
func (a *Allocator) loadOverlays(log state.Log) {
	if !predates(log.Boot, a.boot) {
		a.cluster.apply(log.Events, a.clock())
	}
	logged := map[state.GrantID]bool{}
	for id := range a.cluster.overlays {
		logged[id.GrantID] = true
	}
	var events []state.Event
	for _, id := range a.meta.Led {
		if logged[id] {
			continue
		}
		if events = append(events, state.Event{Op: state.OpHold, ID: state.PoolID{GrantID: id}}); predates(a.meta.LedBoot, a.boot) {
			events = append(events, state.Event{Op: state.OpRetire, ID: state.PoolID{GrantID: id}})
		}
	}
	a.record(events...)
	a.noteLed()
}

// What follows answers a Swarm's leader. Nobody sees its refusals, and a replay looks like a new
// pin, so the host has a say only in the blocks that the driver chooses.

// ChooseOverlay gives out a block of the global address space. Snap is as for RequestPool.
func (a *Allocator) ChooseOverlay(req Request, snap *host.Snapshot) (Grant, error) {
	req.others = slices.Concat(a.cluster.subnets(false), snap.Overlays)
	grant, err := a.decider(snap).obey(req)
	if a.cluster.replaying = false; err == nil {
		grant.ID = a.holdOverlay(grant.ID.GrantID)
	}
	return grant, err
}

// PinOverlay gives out the subnet that a request names, unless it is plainly another overlay's.
func (a *Allocator) PinOverlay(req Request) (state.PoolID, error) {
	if rival := a.cluster.rival(state.PoolID{GrantID: req.pin}); rival != nil && !a.cluster.replaying {
		return state.PoolID{}, overlayTaken(req.pin.Subnet, rival.id.Subnet)
	}
	id := a.holdOverlay(req.pin)
	if a.cluster.shown[id.Subnet] {
		a.record(state.Event{Op: state.OpSuspend, ID: id})
	}
	return id, nil
}

func overlayTaken(subnet, rival netip.Prefix) error {
	return api.Refuse(api.SubnetTaken, "subnet %s overlaps %s, a subnet given out to an overlay; create the network again with no subnet, or if that overlay is gone, %s",
		subnet, rival, repairCommand)
}

func (a *Allocator) holdOverlay(grant state.GrantID) state.PoolID {
	id := state.PoolID{GrantID: grant}
	for id.Tag == 0 || a.cluster.overlays[id] != nil {
		id.Tag = newTag(state.Grant{})
	}
	a.record(state.Event{Op: state.OpHold, ID: id})
	a.overlay(id)
	return id
}

// overlay returns the record that a call names, which shows it to be held.
func (a *Allocator) overlay(id state.PoolID) *overlay {
	o := a.cluster.overlays[id]
	if o == nil || o.lost() {
		return nil
	}
	o.confirmed, o.used = true, a.clock()
	return o
}

// replayAdvice is the cure for a lost record. The Engine API does not show all that was in it.
const replayAdvice = "restart Docker on this manager, so that Swarm tells the next leader's driver what it holds"

// RequestOverlayAddress gives out an address of the global address space.
func (a *Allocator) RequestOverlayAddress(req AddressRequest) (addr netip.Addr, err error) {
	c, o, subnet := a.cluster, a.overlay(req.Pool), req.Pool.Subnet
	c.replaying = c.replaying && req.Gateway && req.Addr.IsValid()
	if o == nil {
		return addr, api.Refuse(api.StateLost, "safe-ipam has no record of overlay subnet %s, as after a reinstall or damage to its files, and cannot tell which addresses are free; %s", subnet, replayAdvice)
	}
	if req.Gateway && !req.Addr.IsValid() { // A replay names its gateway, so this network is new.
		if rival := c.rival(o.id); rival != nil {
			return addr, overlayTaken(subnet, rival.id.Subnet)
		}
	}
	if addr, err = o.address(req); err != nil {
		return addr, err
	}

	given := o.event(state.OpGive, addr)
	if req.Gateway && !o.gateway.IsValid() {
		given.Op = state.OpGateway
	} else if !req.Addr.IsValid() {
		given.Chosen = a.clock()
	}
	events := append(o.revival(), given)
	if c.replaying && !c.replayed {
		for _, former := range c.overlays {
			if !former.confirmed {
				events = append(events, former.retirement())
			}
		}
	}
	a.record(events...)
	if c.replayed = c.replayed || c.replaying; !req.Addr.IsValid() {
		o.cursor = addr.Next()
	}
	return addr, nil
}

func (o *overlay) address(req AddressRequest) (netip.Addr, error) {
	addr, subnet := req.Addr, o.id.Subnet
	switch {
	case !addr.IsValid() && o.suspended && !req.Gateway:
		return addr, api.Refuse(api.StateLost, "this leader's driver has missed some of Swarm's replay of overlay subnet %s, and cannot tell which addresses are free; without the agent, %s", subnet, repairCommand)
	case !addr.IsValid():
		if free, _, ok := firstFreeAddress(o.id.GrantID, o.cursor, req.Serial, &o.taken); ok {
			return free, nil
		}
		return addr, noAddress(o.id.Range, "run fewer tasks on this overlay, or create it again with the IPAM option size=22 or less")
	case o.taken.Contains(addr) && !o.leases[addr].reserved:
		return addr, api.Refuse(api.AddressTaken, "address %s is already in use in overlay subnet %s; choose another", addr, subnet)
	}
	return addr, checkUsable(addr, subnet)
}

// ReleaseOverlayAddress takes an address back, and reports whether the overlay held it. A
// gateway goes with its subnet.
func (a *Allocator) ReleaseOverlayAddress(id state.PoolID, addr netip.Addr) (known bool) {
	o := a.overlay(id)
	if a.repairs.touchOverlayAddress(addr, a.clock()); o == nil {
		return false
	}
	if _, held := o.leases[addr]; !held {
		return addr == o.gateway
	}
	a.record(append(o.revival(), o.event(state.OpFree, addr))...)
	return true
}

// ReleaseOverlay takes a subnet back, and reports whether it was held.
func (a *Allocator) ReleaseOverlay(id state.PoolID) (known bool) {
	o := a.overlay(id)
	if a.repairs.touchGrant(id.GrantID, a.clock()); o == nil {
		return false
	}
	delete(a.cluster.shown, id.Subnet)
	a.record(o.event(state.OpDrop, netip.Addr{}))
	return true
}

// Leads reports whether a request names a subnet that this driver has given out as a leader.
func (a *Allocator) Leads(req Request) bool {
	return slices.ContainsFunc(a.meta.Led, func(id state.GrantID) bool { return id.Subnet == req.pin.Subnet })
}

// overlaySubnets returns those that this driver knows of, as a leader or as a node.
func (a *Allocator) overlaySubnets() []netip.Prefix {
	subnets := a.cluster.subnets(false)
	for id, e := range a.local.grants {
		if e.Overlay {
			subnets = append(subnets, id.Subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// ConfirmAddress notes that Swarm has given an address of a node's part to a new endpoint. A lease that is left on it, as by
// a killed engine, passes to that endpoint. Otherwise a repair that is under way would free it, and its release would not.
func (a *Allocator) ConfirmAddress(req AddressRequest) {
	l, recorded := a.local.leases[req.Addr]
	if !recorded || l.owner.ID != req.Pool.GrantID {
		return
	}
	record := l.record(req.Addr)
	record.Pool, record.Held, record.Boot, record.Since = req.Pool, true, a.boot, a.clock()
	a.commit(state.Change{Put: state.Records{Leases: []state.Lease{record}}})
	a.repairs.touchAddress(req.Pool.GrantID, req.Addr, false, record.Since)
}

// IsLocal reports whether id is that of a network which has shown itself to be no overlay.
func (a *Allocator) IsLocal(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && !e.Overlay && e.serves(id.Tag)
}
