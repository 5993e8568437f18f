package ipam

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// The model's world is 128 addresses, numbered, that straddle two /16s. Each half
// is a pool. It answers every question by looking at each address in turn.
const (
	worldSize  = 128
	modelPools = "base=10.0.255.192/26,size=29 base=10.1.0.0/26,size=28"
)

func nth(i int) netip.Addr {
	n := 0xffc0 + i
	return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
}

func indexOf(addr netip.Addr) int {
	b := addr.As4()
	return int(b[1])<<16 + int(b[2])<<8 + int(b[3]) - 0xffc0
}

type block struct{ from, size int }

func (b block) has(i int) bool        { return i >= b.from && i < b.from+b.size }
func (b block) overlaps(c block) bool { return b.has(c.from) || c.has(b.from) }

func (b block) prefix() netip.Prefix {
	bits := 32
	for n := b.size; n > 1; n /= 2 {
		bits--
	}
	return netip.PrefixFrom(nth(b.from), bits)
}

func drawBlock(t *rapid.T, within block) block {
	size := min(within.size, 1<<rapid.IntRange(0, 5).Draw(t, "width"))
	return block{within.from + size*rapid.IntRange(0, within.size/size-1).Draw(t, "index"), size}
}

type modelNetwork struct {
	subnet, dynamic block
	lan             bool
	tag             state.Tag
}

func (n modelNetwork) id() state.PoolID {
	return state.PoolID{GrantID: state.GrantID{Subnet: n.subnet.prefix(), Range: n.dynamic.prefix()}, Tag: n.tag}
}

func (n modelNetwork) shares(other modelNetwork) bool {
	return n.subnet == other.subnet && n.dynamic == other.dynamic
}

func (n modelNetwork) usable(i int) bool {
	return n.subnet.has(i) && (n.subnet.size <= 2 || i != n.subnet.from && i != n.subnet.from+n.subnet.size-1)
}

type modelAddress struct {
	owner       modelNetwork
	held, fixed bool
	restored    bool // so the plugin knows only its owner's grant
}

type model struct {
	f        *fixture
	excluded block
	routes   []block
	pinned   []block
	networks []modelNetwork
	removed  []modelNetwork // since the last repair
	addrs    [worldSize]modelAddress
	gateways map[modelNetwork]int
}

func (m *model) sharers(n modelNetwork) []modelNetwork {
	return slices.DeleteFunc(slices.Clone(m.networks), func(other modelNetwork) bool { return !n.shares(other) })
}

func (m *model) hasGateway(n modelNetwork) bool {
	_, has := m.gateways[n]
	return has
}

func (m *model) isGateway(i int) bool {
	return slices.Contains(slices.Collect(maps.Values(m.gateways)), i)
}

func (m *model) blocked(asked modelNetwork) bool {
	b := asked.subnet
	return slices.ContainsFunc(m.networks, func(n modelNetwork) bool {
		splits := asked.dynamic != b && !asked.shares(n)
		return n.subnet.overlaps(b) && (n.lan && !asked.lan || !n.lan && !splits)
	}) || !asked.lan && (b.overlaps(m.excluded) || slices.ContainsFunc(m.routes, b.overlaps))
}

// agree compares an outcome with the model's, and reports whether it took effect.
func (m *model) agree(t *rapid.T, got string, err error, want string) bool {
	if m.f.full && want != "" && errors.Is(err, errFull) {
		return false
	}
	if err != nil {
		got = ""
	}
	if got != want || errors.Is(err, errFull) {
		t.Fatalf("got %q (%v), want %q", got, err, want)
	}
	return err == nil
}

func (m *model) automatic(t *rapid.T) {
	sizes, subnet := []int{8, 16}, ""
	if rapid.Bool().Draw(t, "sized") {
		b := drawBlock(t, block{0, 64})
		sizes, subnet = []int{b.size, b.size}, fmt.Sprint("0.0.0.0/", b.prefix().Bits())
	}
	var ranked [4][]block // by the preferences that they miss
	for pool, size := range sizes {
		for from := pool * 64; from < pool*64+64; from += size {
			b, rank := block{from, size}, 0
			if slices.ContainsFunc(m.routes, block{pool * 64, 64}.overlaps) {
				rank += 2
			}
			if slices.ContainsFunc(m.pinned, b.overlaps) {
				rank++
			}
			if !m.blocked(modelNetwork{subnet: b, dynamic: b}) {
				ranked[rank] = append(ranked[rank], b)
			}
		}
	}
	free, want := slices.Concat(ranked[:]...), ""
	if len(free) > 0 {
		want = free[0].prefix().String()
	}
	if grant, err := m.f.request(subnet); m.agree(t, grant.ID.GrantID.String(), err, want) {
		m.networks = append(m.networks, modelNetwork{free[0], free[0], false, grant.ID.Tag})
	}
}

func (m *model) pin(t *rapid.T) {
	n := modelNetwork{subnet: drawBlock(t, block{0, worldSize}), lan: rapid.Bool().Draw(t, "lan")}
	n.dynamic = drawBlock(t, n.subnet)
	if len(m.networks) > 0 && rapid.Bool().Draw(t, "share") {
		other := m.anyNetwork(t)
		n.subnet, n.dynamic = other.subnet, rapid.SampledFrom([]block{other.dynamic, other.dynamic, drawBlock(t, other.subnet)}).
			Draw(t, "range")
	}
	var options []string
	if n.lan {
		options = []string{"network-driver=macvlan"}
	}
	want := n.id().String()
	if m.blocked(n) {
		want = ""
	}
	if grant, err := m.f.request(n.id().String(), options...); m.agree(t, grant.ID.GrantID.String(), err, want) {
		n.tag = grant.ID.Tag
		m.networks, m.pinned = append(m.networks, n), append(m.pinned, n.subnet)
	}
}

func (m *model) anyNetwork(t *rapid.T) modelNetwork {
	if len(m.networks) == 0 {
		t.Skip("no network")
	}
	return rapid.SampledFrom(m.networks).Draw(t, "network")
}

// releasePool removes a network. Only one that is half-made keeps its gateway and
// its addresses to the end, and the plugin has the tag of such a one.
func (m *model) releasePool(t *rapid.T) {
	n := m.anyNetwork(t)
	tagged := slices.ContainsFunc(m.f.stored[n.id().GrantID].Holders, func(h state.Holder) bool { return h.Tag == n.tag })
	if !tagged {
		if m.f.full || slices.ContainsFunc(m.sharers(n), func(other modelNetwork) bool { return m.hasGateway(other) != m.hasGateway(n) }) {
			t.Skip("the plugin cannot tell which network it is")
		}
		for range 2 {
			m.f.releaseAddress(n.id(), nth(m.gateways[n]).String())
		}
	}
	for i, a := range m.addrs {
		if a.owner == n && a.held && a.restored && !m.f.full {
			m.f.releaseAddress(n.id(), nth(i).String())
			m.addrs[i].held = false
		}
	}
	if _, err := m.f.ReleasePool(n.id(), bridgeOf(n.id())); m.agree(t, "done", err, "done") {
		m.remove(n, true)
		m.removed = append(m.removed, n)
	}
}

func (m *model) remove(n modelNetwork, heard bool) {
	m.networks = slices.DeleteFunc(m.networks, func(other modelNetwork) bool { return other == n })
	delete(m.gateways, n)
	left := m.sharers(n)
	for i, a := range m.addrs {
		switch {
		case !a.owner.shares(n) || len(left) > 0 && a.owner != n:
		case len(left) == 0 || heard && !a.restored:
			m.addrs[i] = modelAddress{}
		default:
			m.addrs[i] = modelAddress{owner: left[0], fixed: a.fixed, restored: true}
		}
	}
}

// repeatRelease must change nothing, whoever has the subnet by now.
func (m *model) repeatRelease(t *rapid.T) {
	if len(m.removed) == 0 {
		t.Skip("no network was removed")
	}
	n := rapid.SampledFrom(m.removed).Draw(t, "removed network")
	for i := range n.subnet.size {
		m.f.releaseAddress(n.id(), nth(n.subnet.from+i).String())
	}
	m.f.release(n.id())
}

// free returns the addresses that a network may get unasked, the first first.
func (m *model) free(n modelNetwork) []int {
	var first, last []int
	for i, a := range m.addrs {
		switch {
		case !n.usable(i) || !n.dynamic.has(i) || a.held || m.isGateway(i):
		case a.fixed:
			last = append(last, i)
		default:
			first = append(first, i)
		}
	}
	return slices.Concat(first, last)
}

// ask makes a request that must get the first candidate, or fail if there is none.
func (m *model) ask(t *rapid.T, req state.AddressRequest, candidates []int) bool {
	var want string
	if len(candidates) > 0 {
		want = nth(candidates[0]).String()
	}
	addr, _, err := m.f.RequestAddress(req)
	return m.agree(t, addr.String(), err, want)
}

func drawAddress(t *rapid.T, n modelNetwork) int {
	return (n.subnet.from + rapid.IntRange(0, n.subnet.size).Draw(t, "offset")) % worldSize
}

func (m *model) address(t *rapid.T) {
	n := m.anyNetwork(t)
	req, byValue, candidates := state.AddressRequest{Pool: n.id(), Endpoint: true}, rapid.Bool().Draw(t, "by value"), m.free(n)
	if byValue {
		i := drawAddress(t, n)
		if req.Addr, candidates = nth(i), nil; n.usable(i) && !m.addrs[i].held && !m.isGateway(i) {
			candidates = []int{i}
		}
	}
	if m.ask(t, req, candidates) {
		m.addrs[candidates[0]] = modelAddress{owner: n, held: true, fixed: byValue || m.addrs[candidates[0]].fixed}
	}
}

func (m *model) gateway(t *rapid.T) {
	n := m.anyNetwork(t)
	if m.hasGateway(n) {
		t.Skip("it has one")
	}
	req, candidates := state.AddressRequest{Pool: n.id(), Gateway: true}, m.free(n)
	if rapid.Bool().Draw(t, "by value") {
		i := drawAddress(t, n)
		if req.Addr, candidates = nth(i), nil; n.usable(i) && !m.addrs[i].held && (n.lan || !m.isGateway(i)) {
			candidates = []int{i}
		}
	} else if n.lan { // It shares the gateway that its LAN has, if any.
		var shared []int
		for _, id := range slices.SortedFunc(maps.Keys(m.f.stored), state.GrantID.Compare) {
			for _, gateway := range m.f.stored[id].Gateways() {
				if m.f.stored[id].LAN {
					shared = append(shared, indexOf(gateway))
				}
			}
		}
		candidates = append(slices.DeleteFunc(shared, func(i int) bool { return !n.usable(i) }), candidates...)
	}
	if m.ask(t, req, candidates) {
		m.gateways[n], m.addrs[candidates[0]] = candidates[0], modelAddress{}
	}
}

func (m *model) releaseAddress(t *rapid.T) {
	n := m.anyNetwork(t)
	i := n.subnet.from + rapid.IntRange(0, n.subnet.size-1).Draw(t, "offset")
	a, shared := m.addrs[i], len(m.sharers(n)) > 1
	if shared && (m.isGateway(i) || a.restored && a.owner != n) {
		t.Skip("a restored holder could be taken for another")
	}
	if _, err := m.f.ReleaseAddress(n.id(), nth(i)); !m.agree(t, "done", err, "done") {
		return
	}
	if m.hasGateway(n) && m.gateways[n] == i {
		delete(m.gateways, n)
	} else if a.owner == n {
		m.addrs[i].held = false
	}
}

func (m *model) reboot(t *rapid.T) {
	if m.f.full {
		t.Skip("the disk is full")
	}
	m.f.reboot()
	for i := range m.addrs {
		m.addrs[i].held = false
	}
}

// repair lets dockerd remove networks and containers unheard, and perhaps the
// plugin lose its state. The model is dockerd, so a repair must come back to it.
func (m *model) repair(t *rapid.T) {
	if m.f.full {
		t.Skip("the disk is full")
	}
	m.removed = nil // dockerd repeats releases before it answers anyone.
	for _, n := range slices.Clone(m.networks) {
		if rapid.IntRange(0, 7).Draw(t, "remove") == 7 {
			m.remove(n, false)
		}
	}
	lost := rapid.IntRange(0, 2).Draw(t, "lose the state") == 0
	for i := range m.addrs {
		a := &m.addrs[i]
		a.held, a.restored = a.held && rapid.IntRange(0, 3).Draw(t, "stop") < 3, a.restored || lost
	}
	if lost {
		m.pinned = nil
		clear(m.f.stored)
		clear(m.f.leased)
		clear(m.f.past)
		m.f.restart()
	}

	m.f.now = m.f.now.Add(repair.Grace)
	for _, again := range []bool{false, true} {
		steps, err := m.f.Repair(RepairRequest{Token: m.f.BeginRepair(), Subnets: m.records()}, m.f.snap)
		if m.f.must(err); again && len(steps) > 0 {
			t.Fatalf("a second repair found %v", steps)
		}
	}
}

// records returns what dockerd would show.
func (m *model) records() (subnets []NetworkSubnet) {
	for _, n := range m.networks {
		s := NetworkSubnet{
			Network:   "net",
			Subnet:    n.subnet.prefix(),
			Range:     n.dynamic.prefix(),
			LAN:       n.lan,
			NoGateway: true,
			Auxiliary: []netip.Addr{},
		}
		if m.hasGateway(n) {
			s.Gateway = nth(m.gateways[n])
		}
		for i, a := range m.addrs {
			if a.owner == n && a.held {
				s.InUse = append(s.InUse, nth(i))
			}
			if a.owner == n && a.fixed {
				s.Fixed = append(s.Fixed, nth(i))
			}
		}
		subnets = append(subnets, s)
	}
	return subnets
}

// check holds the ledger to its invariants, to the disk, and to the model.
func (m *model) check(t *rapid.T) {
	m.f.DropGuesses() // TestTheGatewayIsStoredWithItsSubnet sees to them.
	m.f.must(m.f.store(nil))
	l := m.f.local
	expect := func(ok bool, format string, args ...any) {
		if !ok {
			t.Fatalf(format, args...)
		}
	}
	networks, gateways := 0, map[netip.Addr]int{}
	for id, e := range l.grants {
		networks += len(e.Holders)
		expect(e.ID == id && reflect.DeepEqual(e.Grant, m.f.stored[id]), "%s is %+v, and stored as %+v", id, e.Grant, m.f.stored[id])
		expect(len(e.Holders) == 1 || len(e.Holders) > 1 && e.LAN, "%s has the holders %v", id, e.Holders)
		for _, other := range l.grants {
			expect(other == e || e.LAN && other.LAN || id.Range != id.Subnet || other.ID.Range != other.ID.Subnet ||
				!other.ID.Subnet.Overlaps(id.Subnet), "%s overlaps %s", id, other.ID)
		}
		for _, gateway := range e.Gateways() {
			gateways[gateway]++
			expect(whole(id.Subnet).Usable().Contains(gateway), "%s has the gateway %s", id, gateway)
		}
	}
	expect(networks == len(m.networks) && len(l.grants) == len(m.f.stored) && len(l.leases) == len(m.f.leased),
		"the ledger, the disk and the model differ in size")
	expect(maps.Equal(gateways, l.gateways), "the gateways are %v, and counted as %v", gateways, l.gateways)

	for i, a := range m.addrs {
		addr := nth(i)
		lease, recorded := l.leases[addr]
		gateway := gateways[addr] > 0
		expect(lease.held == a.held && lease.fixed == a.fixed && recorded == (a.held || a.fixed) && gateway == m.isGateway(i),
			"%s is %+v, want %+v", addr, lease, a)
		expect(l.taken.Contains(addr) == (gateway || lease.held) && l.recorded.Contains(addr) == (gateway || recorded),
			"%s is indexed wrongly", addr)
		expect(l.subnets.Contains(addr) == slices.ContainsFunc(m.networks, func(n modelNetwork) bool { return n.subnet.has(i) }),
			"the subnets are wrong about %s", addr)
		if stored := m.f.leased[addr]; recorded {
			expect(!gateway, "%s is both a gateway and a lease", addr)
			expect(lease.owner == l.grants[a.owner.id().GrantID] && whole(lease.owner.ID.Subnet).Usable().Contains(addr),
				"%s belongs to %s", addr, lease.owner.ID)
			expect(stored.Pool == lease.record(addr).Pool && stored.Held == lease.held && stored.Fixed == lease.fixed &&
				stored.Boot == lease.boot, "%s is stored as %+v", addr, stored)
		}
	}
}

func (m *model) changeRoutes(t *rapid.T) {
	m.routes, m.f.snap.Obstacles = nil, nil
	for range rapid.IntRange(0, 3).Draw(t, "routes") {
		// One that equals a network's subnet would be taken for its bridge.
		if b := drawBlock(t, block{0, worldSize}); !slices.ContainsFunc(m.networks, func(n modelNetwork) bool { return n.subnet == b }) {
			m.routes = append(m.routes, b)
			m.f.obstruct(host.KindRoute, b.prefix().String(), "tun0")
		}
	}
}

func TestAgainstABruteForceModel(t *testing.T) {
	_, _ = flag.Set("rapid.seed", "1"), flag.Set("rapid.steps", "150")
	rapid.Check(t, func(t *rapid.T) {
		m := &model{excluded: drawBlock(t, block{0, worldSize}), gateways: map[modelNetwork]int{}}
		m.f = newFixture(t, given{pools: modelPools, exclude: m.excluded.prefix().String()})
		t.Repeat(map[string]func(*rapid.T){
			"automatic":       m.automatic,
			"pin":             m.pin,
			"release pool":    m.releasePool,
			"repeat release":  m.repeatRelease,
			"address":         m.address,
			"another address": m.address,
			"gateway":         m.gateway,
			"reboot":          m.reboot,
			"repair":          m.repair,
			"":                m.check, // after every step
			"release address": m.releaseAddress,
			"change routes":   m.changeRoutes,
			"restart":         func(*rapid.T) { m.f.restart() },
			"disk":            func(t *rapid.T) { m.f.full = rapid.IntRange(0, 3).Draw(t, "full") == 3 },
		})
	})
}
