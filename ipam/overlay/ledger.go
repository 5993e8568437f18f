// Package overlay is the ledger of the global address space, in which a Swarm's leader gives out overlays.
//
// A new leader greets the driver and then asks for everything again, by value. An old leader is
// told nothing. And dockerd also greets a driver that has merely restarted, with no replay.
// So each request for a subnet opens a record of its own, which no other can block or disturb, and
// a greeting only puts the records in doubt. Any call that names a record shows that it is still held.
package overlay

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
)

// A Ledger holds a leader's overlays. It is not safe for concurrent use.
type Ledger struct {
	boot  state.Boot
	clock func() time.Time
	store func(state.Log)

	records map[state.PoolID]*record
	opened  int // how many records there have been

	// replaying says that every call since the greeting could be part of a replay of subnets,
	// and replayed that some calls have looked like a replay.
	replaying, replayed bool
	// shown holds the subnets that a repair has found this leader to have, since the greeting. If one is
	// asked for after that, the driver was off at the election, and Swarm mixes the replay with new requests.
	shown map[netip.Prefix]bool
	// room is how many events the log may take before it is written afresh.
	room int
}

// New returns an empty ledger, which passes each change to store.
func New(boot state.Boot, clock func() time.Time, store func(state.Log)) *Ledger {
	return &Ledger{boot: boot, clock: clock, store: store, records: map[state.PoolID]*record{}}
}

// Load goes on from a log. An overlay of meta that the log lacks is still Swarm's, and keeps its block.
// No leader outlives the machine, so after a reboot such an overlay is retired until Swarm replays it.
func (l *Ledger) Load(log state.Log, meta state.Meta) {
	if !log.Boot.Predates(l.boot) {
		l.apply(log.Events)
	}
	logged := l.IDs()
	var events []state.Event
	for _, grant := range meta.Led {
		if _, found := slices.BinarySearchFunc(logged, grant, state.GrantID.Compare); found {
			continue
		}
		id := state.PoolID{GrantID: grant}
		events = append(events, state.Event{Op: state.OpHold, ID: id})
		if meta.LedBoot.Predates(l.boot) {
			events = append(events, state.Event{Op: state.OpRetire, ID: id})
		}
	}
	l.commit(events...)
}

// A record is one subnet of one network, as one leader asked for it.
type record struct {
	id      state.PoolID
	gateway netip.Addr
	leases  map[netip.Addr]lease
	taken   cidr.Set   // the gateway and the leases
	cursor  netip.Addr // where serial allocation goes on
	// retired hides the record and lets its block be used last. A record that is retired twice is dropped.
	retired bool
	// suspended says that Swarm may have addresses in the subnet that it has not asked for, so none is chosen.
	suspended bool

	// The fields below are lost at a restart.
	confirmed   bool      // since the last greeting
	since, used time.Time // its first and its latest call
	serial      int       // It is higher for a later record.
}

type lease struct {
	chosen   time.Time // as in its event
	listed   bool      // by OpList or OpReserve
	reserved bool      // by OpReserve, until Swarm asks for the address

	// The fields below are for repairs, and are lost at a restart.
	since   time.Time
	missing time.Time // since when no task or service has the address
}

// commit applies events, and has them stored.
func (l *Ledger) commit(events ...state.Event) {
	// slack is how many events the log may grow by, beyond twice its shortest form.
	const slack = 4096
	if len(events) == 0 {
		return
	}
	log := state.Log{Events: events}
	l.room -= len(events)
	if l.room < 0 {
		log = state.Log{Whole: true, Boot: l.boot, Events: append(l.shortestLog(), events...)}
		l.room = len(log.Events) + slack
	}
	l.apply(events)
	l.store(log)
}

// apply is the only place where the records change.
func (l *Ledger) apply(events []state.Event) {
	now := l.clock()
	for _, e := range events {
		r := l.records[e.ID]
		if r == nil && e.Op == state.OpHold {
			r = &record{id: e.ID, leases: map[netip.Addr]lease{}, since: now, used: now, serial: l.opened}
			l.records[e.ID] = r
			l.opened++
		}
		switch {
		case r == nil:
		case e.Op == state.OpDrop:
			delete(l.records, e.ID)
		default:
			r.apply(e, now)
		}
	}
}

func (r *record) apply(e state.Event, now time.Time) {
	switch e.Op {
	case state.OpHold, state.OpRetire:
		r.retired = e.Op == state.OpRetire
	case state.OpSuspend, state.OpResume:
		r.suspended = e.Op == state.OpSuspend
	case state.OpGateway:
		r.gateway = e.Addr
		r.taken.Add(cidr.Single(e.Addr))
	case state.OpGive, state.OpReserve:
		reserved := e.Op == state.OpReserve
		r.leases[e.Addr] = lease{chosen: e.Chosen, since: now, listed: reserved, reserved: reserved}
		r.taken.Add(cidr.Single(e.Addr))
		if next := e.Addr.Next(); r.cursor.Less(next) {
			r.cursor = next
		}
	case state.OpList:
		if l, held := r.leases[e.Addr]; held {
			l.listed = true
			r.leases[e.Addr] = l
		}
	case state.OpFree:
		delete(r.leases, e.Addr)
		r.taken.Remove(cidr.Single(e.Addr))
	}
}

// sorted returns the records, oldest first.
func (l *Ledger) sorted() []*record {
	return slices.SortedFunc(maps.Values(l.records), func(a, b *record) int { return cmp.Compare(a.serial, b.serial) })
}

// shortestLog returns the fewest events that make up the ledger.
func (l *Ledger) shortestLog() (events []state.Event) {
	for _, r := range l.sorted() {
		events = append(events, r.event(state.OpHold))
		if r.gateway.IsValid() {
			events = append(events, r.addressEvent(state.OpGateway, r.gateway))
		}
		for _, addr := range r.addresses() {
			lease := r.leases[addr]
			given := state.Event{Op: state.OpGive, ID: r.id, Addr: addr, Chosen: lease.chosen}
			if lease.reserved {
				given.Op = state.OpReserve
			}
			events = append(events, given)
			if lease.listed && !lease.reserved {
				events = append(events, r.addressEvent(state.OpList, addr))
			}
		}
		if r.suspended {
			events = append(events, r.event(state.OpSuspend))
		}
		if r.retired {
			events = append(events, r.event(state.OpRetire))
		}
	}
	return events
}

// addresses returns the leased addresses, lowest first.
func (r *record) addresses() []netip.Addr {
	return slices.SortedFunc(maps.Keys(r.leases), netip.Addr.Compare)
}

func (r *record) event(op state.Op) state.Event {
	return state.Event{Op: op, ID: r.id}
}

func (r *record) addressEvent(op state.Op, addr netip.Addr) state.Event {
	return state.Event{Op: op, ID: r.id, Addr: addr}
}

// lost reports whether the record only keeps the block of an overlay whose real record is gone.
// No call names it, for it has no tag.
func (r *record) lost() bool {
	return r.id.Tag == 0
}

// revival returns the event that takes back a retirement, if there was one.
func (r *record) revival() []state.Event {
	if !r.retired {
		return nil
	}
	return []state.Event{r.event(state.OpHold)}
}

// retirement lets go of a record in two steps. No sign that Swarm is done with an overlay is
// certain, and the overlay would get no more addresses if its record were dropped in error.
func (r *record) retirement() state.Event {
	if r.retired {
		return r.event(state.OpDrop)
	}
	return r.event(state.OpRetire)
}

// IDs returns the id of each overlay that has a record, once and in order.
func (l *Ledger) IDs() (ids []state.GrantID) {
	for id := range l.records {
		ids = append(ids, id.GrantID)
	}
	slices.SortFunc(ids, state.GrantID.Compare)
	return slices.Compact(ids)
}

// Subnets returns the subnets of the records that are held, and of the records that are retired.
func (l *Ledger) Subnets() (held, retired []netip.Prefix) {
	for id, r := range l.records {
		if r.retired {
			retired = append(retired, id.Subnet)
		} else {
			held = append(held, id.Subnet)
		}
	}
	return held, retired
}

// A Use describes an overlay that is held.
type Use struct {
	ID    state.GrantID
	Since time.Time
	// Taken holds the gateway and the leases. The caller must not change it.
	Taken *cidr.Set
	// Lost says that only the block is known, so that the overlay gets no addresses.
	Lost bool
}

// Uses describes each overlay that is held by its latest record, the latest first.
func (l *Ledger) Uses() (uses []Use) {
	listed := map[state.GrantID]bool{}
	for _, r := range slices.Backward(l.sorted()) {
		id := r.id.GrantID
		if r.retired || listed[id] {
			continue
		}
		listed[id] = true
		uses = append(uses, Use{ID: id, Since: r.since, Taken: &r.taken, Lost: r.lost()})
	}
	return uses
}
