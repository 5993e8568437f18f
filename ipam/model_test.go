package ipam

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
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
}

func (n modelNetwork) id() state.GrantID {
	return state.GrantID{Subnet: n.subnet.prefix(), Range: n.dynamic.prefix()}
}

func (n modelNetwork) usable(i int) bool {
	return n.subnet.has(i) && (n.subnet.size <= 2 || i != n.subnet.from && i != n.subnet.from+n.subnet.size-1)
}

type modelAddress struct {
	owner       modelNetwork
	held, fixed bool
}

type model struct {
	f        *fixture
	excluded block
	routes   []block
	networks []modelNetwork // one that is shared appears more than once
	addrs    [worldSize]modelAddress
}

func (m *model) blocked(b block, lan bool) bool {
	return slices.ContainsFunc(m.networks, func(n modelNetwork) bool { return n.subnet.overlaps(b) && (!lan || !n.lan) }) ||
		!lan && (b.overlaps(m.excluded) || slices.ContainsFunc(m.routes, b.overlaps))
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
	var clean, near []block
	for pool, size := range sizes {
		for from := pool * 64; from < pool*64+64; from += size {
			if b := (block{from, size}); m.blocked(b, false) {
				continue
			} else if slices.ContainsFunc(m.routes, block{pool * 64, 64}.overlaps) {
				near = append(near, b)
			} else {
				clean = append(clean, b)
			}
		}
	}
	free, want := slices.Concat(clean, near), ""
	if len(free) > 0 {
		want = free[0].prefix().String()
	}
	if grant, err := m.f.request(subnet); m.agree(t, grant.ID.String(), err, want) {
		m.networks = append(m.networks, modelNetwork{free[0], free[0], false})
	}
}

func (m *model) pin(t *rapid.T) {
	n := modelNetwork{subnet: drawBlock(t, block{0, worldSize}), lan: rapid.Bool().Draw(t, "lan")}
	n.dynamic = drawBlock(t, n.subnet)
	var options []string
	if n.lan {
		options = []string{"network-driver=macvlan"}
	}
	want := n.id().String()
	if m.blocked(n.subnet, n.lan) {
		want = ""
	}
	if grant, err := m.f.request(n.id().String(), options...); m.agree(t, grant.ID.String(), err, want) {
		m.networks = append(m.networks, n)
	}
}

func (m *model) anyNetwork(t *rapid.T) modelNetwork {
	if len(m.networks) == 0 {
		t.Skip("no network")
	}
	return rapid.SampledFrom(m.networks).Draw(t, "network")
}

func (m *model) releasePool(t *rapid.T) {
	n := m.anyNetwork(t)
	if _, err := m.f.ReleasePool(n.id()); !m.agree(t, "done", err, "done") {
		return
	}
	i := slices.Index(m.networks, n)
	m.networks = slices.Delete(m.networks, i, i+1)
	for i, a := range m.addrs {
		if a.owner == n && !slices.Contains(m.networks, n) {
			m.addrs[i] = modelAddress{}
		}
	}
}

func (m *model) address(t *rapid.T) {
	n := m.anyNetwork(t)
	req, byValue := AddressRequest{Pool: n.id()}, rapid.Bool().Draw(t, "by value")
	var first, last []int
	for i, a := range m.addrs {
		switch {
		case !n.usable(i) || !n.dynamic.has(i) || a.held:
		case a.fixed:
			last = append(last, i)
		default:
			first = append(first, i)
		}
	}
	candidates := slices.Concat(first, last)
	if byValue {
		i := (n.subnet.from + rapid.IntRange(0, n.subnet.size).Draw(t, "offset")) % worldSize
		if req.Addr, candidates = nth(i), nil; n.usable(i) && !m.addrs[i].held {
			candidates = []int{i}
		}
	}
	var want string
	if len(candidates) > 0 {
		want = nth(candidates[0]).String()
	}
	if addr, _, err := m.f.RequestAddress(req); m.agree(t, addr.String(), err, want) {
		m.addrs[candidates[0]] = modelAddress{n, true, byValue || m.addrs[candidates[0]].fixed}
	}
}

func (m *model) releaseAddress(t *rapid.T) {
	n := m.anyNetwork(t)
	i := n.subnet.from + rapid.IntRange(0, n.subnet.size-1).Draw(t, "offset")
	if _, err := m.f.ReleaseAddress(n.id(), nth(i)); m.agree(t, "done", err, "done") && m.addrs[i].owner == n {
		m.addrs[i].held = false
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
	_, _ = flag.Set("rapid.seed", "1"), flag.Set("rapid.steps", "200")
	rapid.Check(t, func(t *rapid.T) {
		m := &model{excluded: drawBlock(t, block{0, worldSize})}
		m.f = newFixture(t, settings.Raw{settings.Pools: modelPools, settings.Exclude: m.excluded.prefix().String()})
		t.Repeat(map[string]func(*rapid.T){
			"automatic":       m.automatic,
			"pin":             m.pin,
			"release pool":    m.releasePool,
			"address":         m.address,
			"another address": m.address,
			"release address": m.releaseAddress,
			"change routes":   m.changeRoutes,
			"restart":         func(*rapid.T) { m.f.restart() },
			"disk":            func(t *rapid.T) { m.f.full = rapid.IntRange(0, 3).Draw(t, "full") == 3 },
		})
	})
}
