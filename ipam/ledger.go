package ipam

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
)

// A ledger holds the subnets and the addresses that have been given out in one
// address space.
type ledger struct {
	grants map[state.GrantID]*entry
	leases map[netip.Addr]lease

	// Derived from the records above.
	subnets  cidr.Set           // of all grants
	gateways map[netip.Addr]int // by how many networks each is used
	taken    cidr.Set           // gateways, and leases that are held or kept
	recorded cidr.Set           // the same, and fixed addresses that are not held
}

// An entry is a grant, with what may be lost at a restart.
type entry struct {
	state.Grant
	cursor    netip.Addr // where serial allocation goes on
	lan       lanView    // as last seen
	contested bool       // see choose
	unused    bool       // see Unused
	// storedGateway is a guess that only the disk has: see commitWithGateway.
	storedGateway netip.Addr
	// loaded says that the record is as it came from the disk.
	loaded bool
}

// A lease is a state.Lease in a third of the space.
type lease struct {
	owner       *entry
	boot        state.Boot
	since       int64 // Unix milliseconds
	tag         state.Tag
	use         state.Use
	held, fixed bool
}

func (l lease) record(addr netip.Addr) state.Lease {
	return state.Lease{
		Addr:  addr,
		Pool:  state.PoolID{GrantID: l.owner.ID, Tag: l.tag},
		Use:   l.use,
		Held:  l.held,
		Fixed: l.fixed,
		Boot:  l.boot,
		Since: time.UnixMilli(l.since),
	}
}

func byID(e, f *entry) int { return e.ID.Compare(f.ID) }

func (l *ledger) sorted() []*entry {
	return slices.SortedFunc(maps.Values(l.grants), byID)
}

// overlapping returns the grants that overlap subnet, lowest first.
func (l *ledger) overlapping(subnet netip.Prefix) (found []*entry) {
	if !l.subnets.Overlaps(subnet) {
		return nil
	}
	for id, e := range l.grants {
		if id.Subnet.Overlaps(subnet) {
			found = append(found, e)
		}
	}
	slices.SortFunc(found, byID)
	return found
}

// leasesOf returns the records of a grant's leases, lowest first.
func (l *ledger) leasesOf(e *entry) (records []state.Lease) {
	for r := range l.recorded.Within(e.ID.Subnet) {
		for addr := r.From(); r.Contains(addr); addr = addr.Next() {
			if lease := l.leases[addr]; lease.owner == e {
				records = append(records, lease.record(addr))
			}
		}
	}
	return records
}

// apply is the only place where the records, and what derives from them, change.
func (l *ledger) apply(change state.Change) {
	for _, r := range change.Delete.Leases {
		delete(l.leases, r.Addr)
		l.reindex(r.Addr)
	}
	for _, g := range change.Delete.Grants {
		l.setGateways(l.grants[g.ID].Gateways(), nil)
		delete(l.grants, g.ID)
		others := l.overlapping(g.ID.Subnet)
		l.subnets.Remove(g.ID.Subnet)
		for _, other := range others {
			l.subnets.Add(other.ID.Subnet)
		}
	}
	for _, g := range change.Put.Grants {
		if l.grants[g.ID] == nil {
			l.grants[g.ID] = &entry{}
			l.subnets.Add(g.ID.Subnet)
		}
		l.setGateways(l.grants[g.ID].Gateways(), g.Gateways())
		l.grants[g.ID].Grant = g
		l.grants[g.ID].storedGateway = netip.Addr{}
		l.grants[g.ID].loaded = false
	}
	for _, r := range change.Put.Leases {
		l.leases[r.Addr] = lease{
			owner: l.grants[r.Pool.GrantID],
			boot:  r.Boot,
			since: r.Since.UnixMilli(),
			tag:   r.Pool.Tag,
			use:   r.Use,
			held:  r.Held,
			fixed: r.Fixed,
		}
		l.reindex(r.Addr)
	}
}

func (l *ledger) setGateways(before, after []netip.Addr) {
	for _, addr := range after {
		l.gateways[addr]++
		l.reindex(addr)
	}
	for _, addr := range before {
		l.gateways[addr]--
		if l.gateways[addr] == 0 {
			delete(l.gateways, addr)
		}
		l.reindex(addr)
	}
}

func (l *ledger) reindex(addr netip.Addr) {
	include := func(set *cidr.Set, in bool) {
		if in {
			set.Add(cidr.Single(addr))
		} else {
			set.Remove(cidr.Single(addr))
		}
	}
	lease, recorded := l.leases[addr]
	gateway := l.gateways[addr] > 0
	include(&l.taken, gateway || lease.held || lease.use == state.UseKept)
	include(&l.recorded, gateway || recorded)
}
