package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/ranges"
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
	// room is how many events the log may take before it is written afresh.
	room int
}

// An overlay records one subnet of one network, as one leader asked for it.
type overlay struct {
	id      state.PoolID
	gateway netip.Addr
	leases  map[netip.Addr]overlayLease
	taken   ranges.Set // the gateway and the leases
	cursor  netip.Addr // where serial allocation goes on
	// retired hides it and lets its block be used last. It is dropped if that happens again.
	retired bool

	// These are lost at a restart.
	confirmed   bool      // since the last greeting
	since, used time.Time // its first and its latest call
	serial      int       // It is higher for a later record.
}

type overlayLease struct {
	chosen time.Time // as in its event
	listed bool      // by OpList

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
		case state.OpDrop:
			delete(c.overlays, e.ID)
		case state.OpGateway:
			o.gateway = e.Addr
			o.taken.Add(ranges.Single(e.Addr))
		case state.OpGive:
			o.leases[e.Addr] = overlayLease{chosen: e.Chosen, since: now}
			o.taken.Add(ranges.Single(e.Addr))
			o.cursor = slices.MaxFunc([]netip.Addr{o.cursor, e.Addr.Next()}, netip.Addr.Compare)
		case state.OpList:
			if l, held := o.leases[e.Addr]; held {
				l.listed = true
				o.leases[e.Addr] = l
			}
		case state.OpFree:
			delete(o.leases, e.Addr)
			o.taken.Remove(ranges.Single(e.Addr))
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
			events = append(events, state.Event{Op: state.OpGive, ID: o.id, Addr: addr, Chosen: o.leases[addr].chosen})
			if o.leases[addr].listed {
				events = append(events, o.event(state.OpList, addr))
			}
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
}

// What follows answers a Swarm's leader. Nobody sees its refusals, and a replay looks like a new
// pin, so the host has a say only in the blocks that the driver chooses.

// ChooseOverlay gives out a block of the global address space. Snap is as for RequestPool.
func (a *Allocator) ChooseOverlay(req Request, snap *host.Snapshot) (Grant, error) {
	req.others = slices.Concat(a.cluster.subnets(false), snap.Overlays)
	grant, err := a.decider(snap).decide(req)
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
	return a.holdOverlay(req.pin), nil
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
	if o != nil {
		o.confirmed, o.used = true, a.clock()
	}
	return o
}

// replayAdvice is the cure for a lost record. The Engine API does not show all that was in it.
const replayAdvice = "restart Docker on this manager, so that Swarm tells the next leader's driver what it holds"

// RequestOverlayAddress gives out an address of the global address space.
func (a *Allocator) RequestOverlayAddress(req AddressRequest) (addr netip.Addr, err error) {
	c, o, subnet := a.cluster, a.overlay(req.Pool), req.Pool.Subnet
	c.replaying = c.replaying && req.Gateway && req.Addr.IsValid()
	if o == nil {
		return addr, api.Refuse(api.StateLost, "safe-ipam has no record of overlay subnet %s, as happens after the plugin is reinstalled, and cannot tell which addresses are free; %s", subnet, replayAdvice)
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
	case !addr.IsValid():
		if free, _, ok := firstFreeAddress(o.id.GrantID, o.cursor, req.Serial, &o.taken); ok {
			return free, nil
		}
		return addr, noAddress(o.id.Range, "run fewer tasks on this overlay, or create it again with the IPAM option size=22 or less")
	case o.taken.Contains(addr):
		return addr, api.Refuse(api.AddressTaken, "address %s is already in use in overlay subnet %s; choose another", addr, subnet)
	}
	return addr, checkUsable(addr, subnet)
}

// ReleaseOverlayAddress takes an address back, and reports whether the overlay held it. A
// gateway goes with its subnet.
func (a *Allocator) ReleaseOverlayAddress(id state.PoolID, addr netip.Addr) (known bool) {
	o := a.overlay(id)
	if o == nil {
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
	a.record(o.event(state.OpDrop, netip.Addr{}))
	return true
}

// Leads reports whether a request names a subnet that this driver has given out as a leader.
func (a *Allocator) Leads(req Request) bool {
	return slices.Contains(a.cluster.subnets(false), req.pin.Subnet)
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

// IsLocal reports whether id is that of a network which has shown itself to be no overlay.
func (a *Allocator) IsLocal(id state.PoolID) bool {
	e := a.local.grants[id.GrantID]
	return e != nil && !e.Overlay && e.serves(id.Tag)
}

// repairCluster brings the global address space in line with Swarm's records, and returns the
// overlays that those show to be held. It restores nothing: the Engine API does not show the address
// that each node has in an overlay, so only a replay can.
func (r *repair) repairCluster(swarm api.SwarmRecords) (held []*overlay) {
	listed := map[state.GrantID][]api.Overlay{}
	for _, n := range swarm.Overlays {
		id, _ := state.NewGrantID(n.Subnet, n.Range)
		listed[id] = append(listed[id], n)
	}
	// Of several overlays for one network, the present leader's is in use, or else is the latest.
	overlays := r.cluster.sorted()
	slices.SortStableFunc(overlays, func(o, p *overlay) int { return compareBools(o.confirmed, p.confirmed) })
	twins := maps.Clone(listed)
	for _, o := range slices.Backward(overlays) {
		id := o.id.GrantID
		switch {
		case len(listed[id]) > 0:
			listed[id], held = listed[id][1:], append(held, o)
			r.events = append(r.events, o.revival()...)
			if len(twins[id]) == 1 {
				r.freeOverlayLeases(o, twins[id][0])
			}
		case r.recent(o.used) && !o.retired:
			r.keepYoung(id.Subnet, netip.Addr{}, youngGrant)
		case r.recent(o.used):
		case o.retired:
			r.events = append(r.events, o.retirement())
		default:
			r.events = append(r.events, o.retirement())
			r.step(api.Free, id.Subnet, netip.Addr{}, map[bool]string{true: "no overlay has it", false: "this node no longer leads the Swarm"}[swarm.Leader])
		}
	}
	for _, id := range slices.SortedFunc(maps.Keys(listed), state.GrantID.Compare) {
		for _, n := range listed[id] {
			r.noteLost(id, n)
		}
	}
	return held
}

// noteLost reports an overlay that has no record, unless it is about to get one or has just gone.
func (r *repair) noteLost(id state.GrantID, n api.Overlay) {
	switch {
	case r.journal.grants[id] || n.Unsure:
	case r.recent(r.started):
		r.keepYoung(id.Subnet, netip.Addr{}, youngGrant)
	default:
		r.step(api.Keep, id.Subnet, netip.Addr{}, "the driver has no record of "+networkNames([]string{n.Network})+", so it gets no addresses; "+replayAdvice)
		r.steps[len(r.steps)-1].Lost = true
	}
}

// freeOverlayLeases frees what no task or service has, and can be no node's own address. Swarm
// itself leaks the address of a task that is removed while it waits for the driver.
//
// An address has to be missing from two repairs, well apart. Swarm records it only after it has
// been given, and releases it only after its task has ended, which would hit the next owner.
func (r *repair) freeOverlayLeases(o *overlay, n api.Overlay) {
	const absence = 2 * api.Grace
	if n.Partial || n.Unsure {
		return
	}
	inUse := ranges.Of(n.InUse...)
	mayFree := o.freeable(n, inUse)
	for _, addr := range slices.SortedFunc(maps.Keys(o.leases), netip.Addr.Compare) {
		l := o.leases[addr]
		switch {
		case !l.since.Before(r.journal.began): // The records may be about its last owner.
		case inUse.Contains(addr):
			l.missing = time.Time{}
			if !l.listed {
				r.events = append(r.events, o.event(state.OpList, addr))
			}
		case !mayFree(l):
			l.missing = time.Time{}
		case l.missing.IsZero() || r.journal.began.Sub(l.missing) < absence:
			l.missing = cmp.Or(l.missing, r.now)
			r.keepYoung(o.id.Subnet, addr, "it was first found without a task or service under 20 s ago")
		default:
			r.events = append(r.events, o.event(state.OpFree, addr))
			r.step(api.Free, o.id.Subnet, addr, "no task or service has it")
		}
		o.leases[addr] = l
	}
}

// freeable returns a test for a lease that cannot be a node's own: one that Swarm has shown
// as a task's or a service's, or that was chosen when every node already had its address.
func (o *overlay) freeable(n api.Overlay, inUse *ranges.Set) func(overlayLease) bool {
	tooLate := func(l overlayLease) bool { return n.Nodes == 0 || !n.Joined.IsZero() && l.chosen.After(n.Joined) }
	candidates := 0
	for addr, l := range o.leases {
		if !inUse.Contains(addr) && !l.listed && !tooLate(l) {
			candidates++
		}
	}
	// If that leaves the nodes too few, a clock has been set.
	return func(l overlayLease) bool { return l.listed || tooLate(l) && candidates >= n.Nodes }
}

// addPart takes a node's part of an overlay. It keeps what is on record from being freed, and
// restores nothing, since a node is given what it asks for with or without a record.
func (r *repair) addPart(s api.EngineSubnet) {
	id, _ := state.NewGrantID(s.Subnet, s.Range)
	c := cmp.Or(r.parts[id], &claim{inUse: map[netip.Addr]bool{}})
	for _, addr := range s.InUse {
		c.inUse[addr] = true
	}
	c.names, c.unlisted = append(c.names, s.Network), c.unlisted+s.Unlisted
	r.parts[id] = c
}

func (r *repair) isPart(e *entry) bool {
	return e.Overlay && r.parts[e.ID] != nil && r.claims[e.ID] == nil
}

// freeFormerHolders frees the holds on a node's part that a killed engine left. Its successor
// has asked again, so the latest are the live ones.
func (r *repair) freeFormerHolders(e *entry, c *claim) {
	switch surplus := len(e.Holders) - len(c.names); {
	case surplus <= 0 || !r.isPart(e):
	case r.journal.grants[e.ID] || r.recent(e.Since):
		r.keepYoung(e.ID.Subnet, netip.Addr{}, youngGrant)
	default:
		record := e.Grant
		record.Holders = slices.Clone(record.Holders[surplus:])
		assignGateways(record.Holders, e.Gateways())
		r.change.Put.Grants = append(r.change.Put.Grants, record)
		r.step(api.Free, e.ID.Subnet, netip.Addr{}, overcounted(e.Grant, c))
	}
}
