package ipam

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/ranges"
	"safe-ipam/internal/state"
)

// A cluster is the ledger of the global address space. Only a Swarm's leader is asked in it.
//
// A new leader greets the driver and then asks for everything again, by value. An old one is
// told nothing. And the engine also greets a driver that has merely restarted, with no replay.
// So each request for a subnet opens a book of its own, which no other can block or disturb, and
// a greeting only puts the books in doubt. Any call that names one shows that it is still held.
type cluster struct {
	overlays map[state.PoolID]*overlay
	// replaying says that every call since the greeting could be part of a replay of subnets,
	// and replayed that some have looked like it.
	replaying, replayed bool
	// room is how many events the log may take before it is written afresh.
	room int
}

// An overlay is the book of one subnet of one network, as one leader asked for it.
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
	serial      int       // It is higher for a later book.
}

type overlayLease struct {
	chosen time.Time // as in its event
	listed bool      // by OpList

	// These are for repairs, and are lost at a restart.
	since   time.Time
	missing time.Time // since when no task or service has it
}

func newCluster(log state.Log, boot state.Boot, now time.Time) *cluster {
	c := &cluster{overlays: map[state.PoolID]*overlay{}}
	if log.Boot == boot { // No leader outlives the machine.
		c.apply(log.Events, now)
	}
	c.greeted()
	return c
}

func (c *cluster) greeted() {
	c.replaying, c.replayed = true, false
	for _, o := range c.overlays {
		o.confirmed = false
	}
}

// apply is the only place where the records change.
func (c *cluster) apply(events []state.Event, now time.Time) {
	for _, e := range events {
		o := c.overlays[e.ID]
		if o == nil && e.Op == state.OpHold {
			o = &overlay{id: e.ID, leases: map[netip.Addr]overlayLease{}, since: now, used: now, serial: c.nextSerial()}
			c.overlays[e.ID] = o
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

func (c *cluster) nextSerial() (serial int) {
	for _, o := range c.overlays {
		serial = max(serial, o.serial+1)
	}
	return serial
}

// sorted returns the books, oldest first.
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

// retirement lets go of a book in two steps. No sign that Swarm is done with one is
// certain, and its overlay would get no more addresses if it were dropped in error.
func (o *overlay) retirement() state.Event {
	if o.retired {
		return o.event(state.OpDrop, netip.Addr{})
	}
	return o.event(state.OpRetire, netip.Addr{})
}

// subnets returns those of the books that are retired, or of those that are not.
func (c *cluster) subnets(retired bool) (subnets []netip.Prefix) {
	for id, o := range c.overlays {
		if o.retired == retired {
			subnets = append(subnets, id.Subnet)
		}
	}
	return subnets
}

// rival returns a book that is sure to be held, and is in the way of id.
func (c *cluster) rival(id state.PoolID) *overlay {
	for _, o := range c.overlays {
		if o.confirmed && o.id != id && o.id.Subnet.Overlaps(id.Subnet) {
			return o
		}
	}
	return nil
}

// record commits events of the global address space.
func (a *Allocator) record(events ...state.Event) error {
	const slack = 4096
	c, log := a.cluster, state.Log{Events: events}
	if len(events) == 0 {
		return nil
	}
	room := c.room - len(events)
	if room < 0 {
		log = state.Log{Whole: true, Boot: a.cfg.Boot, Events: append(c.events(), events...)}
		room = len(log.Events) + slack
	}
	if err := a.cfg.Commit(state.Change{Overlays: log}); err != nil {
		return err
	}
	c.room = room
	c.apply(events, a.cfg.Now())
	return nil
}
