package ipam

import (
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/overlay"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// lead asks for an overlay and its gateway as Swarm does, which gives the subnet back after a refusal.
func (f *fixture) lead(subnet string, gateway netip.Addr) (id state.PoolID, _ netip.Addr, _ error) {
	req, err := ParseRequest(subnet, "", false, nil)
	f.must(err)
	if subnet != "" {
		id, err = f.PinOverlay(req)
	} else {
		var grant Grant
		grant, err = f.ChooseOverlay(req.AsOverlay(), f.snap)
		id = grant.ID
	}
	if err != nil {
		return id, gateway, err
	}
	if gateway, err = f.RequestOverlayAddress(state.AddressRequest{Pool: id, Addr: gateway, Gateway: true}); err != nil {
		_, _ = f.ReleaseOverlay(id)
	}
	return id, gateway, err
}

func (f *fixture) expectOverlay(want string) state.PoolID {
	f.t.Helper()
	id, _, err := f.lead("", netip.Addr{})
	if err != nil || id.Subnet.String() != want {
		f.t.Fatalf("got %s, %v; want %s", id, err, want)
	}
	return id
}

// A raftNetwork is what Swarm's store has of an overlay, with the id that its leader has.
type raftNetwork struct {
	id      state.PoolID
	gateway netip.Addr
	addrs   map[netip.Addr]bool
}

func TestManagersAgainstAStore(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	rapid.Check(t, func(t *rapid.T) {
		const blocks, room = 4, 5 // A /29 has five addresses beside its gateway.
		var managers []*fixture
		for range 3 {
			managers = append(managers, newFixture(t, given{pools: "base=10.9.0.0/27,size=29"}))
		}
		leader, store, replayed := managers[0], []*raftNetwork{}, true
		some := func(t *rapid.T) *raftNetwork {
			if len(store) == 0 {
				t.Skip()
			}
			return store[rapid.IntRange(0, len(store)-1).Draw(t, "network")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"create": func(t *rapid.T) {
				id, gateway, err := leader.lead("", netip.Addr{})
				switch {
				case err != nil && len(store) < blocks && replayed:
					t.Fatalf("a free block was refused: %v", err)
				case err != nil:
				case slices.ContainsFunc(store, func(n *raftNetwork) bool { return n.id.Subnet == id.Subnet }):
					t.Fatalf("%s was given twice", id)
				default:
					store = append(store, &raftNetwork{id, gateway, map[netip.Addr]bool{}})
				}
			},
			"remove": func(t *rapid.T) {
				n := some(t)
				_, err := leader.ReleaseOverlay(n.id)
				leader.must(err)
				store = slices.DeleteFunc(store, func(other *raftNetwork) bool { return other == n })
			},
			"start": func(t *rapid.T) {
				n := some(t)
				addr, err := leader.RequestOverlayAddress(state.AddressRequest{Pool: n.id, Serial: true})
				if (err == nil) != (len(n.addrs) < room) || n.addrs[addr] || addr == n.gateway {
					t.Fatalf("got %s, %v, beside %v", addr, err, n.addrs)
				}
				if err == nil {
					n.addrs[addr] = true
				}
			},
			"repeat and stop": func(t *rapid.T) {
				n := some(t)
				for _, addr := range slices.SortedFunc(maps.Keys(n.addrs), netip.Addr.Compare)[:min(1, len(n.addrs))] {
					_, err := leader.RequestOverlayAddress(state.AddressRequest{Pool: n.id, Addr: addr})
					leader.refused(err, "already in use")
					_, err = leader.ReleaseOverlayAddress(n.id, addr)
					leader.must(err)
					delete(n.addrs, addr)
				}
			},
			"restart the driver": func(*rapid.T) {
				leader.restart()
				leader.DockerdStarted()
			},
			"fail over": func(t *rapid.T) {
				leader = rapid.SampledFrom(managers).Draw(t, "leader")
				leader.DockerdStarted()
				var err error
				for _, n := range store {
					n.id, _, err = leader.lead(n.id.Subnet.String(), n.gateway)
					leader.must(err)
				}
				for _, n := range store {
					for addr := range n.addrs {
						_, err = leader.RequestOverlayAddress(state.AddressRequest{Pool: n.id, Addr: addr})
						leader.must(err)
					}
				}
				replayed = len(store) > 0 // An empty replay looks like a restart of the driver.
			},
			"": func(t *rapid.T) {
				want, got := map[netip.Prefix]int{}, map[netip.Prefix]int{}
				for _, n := range store {
					want[n.id.Subnet] = 1 + len(n.addrs)
				}
				for _, use := range leader.Status(leader.snap).Networks {
					got[use.Subnet] = use.Used
				}
				records := len(slices.Concat(leader.leader.Subnets()))
				if replayed && !maps.Equal(got, want) || records > 3*blocks {
					t.Fatalf("the leader has %v in %d overlays, and the store %v", got, records, want)
				}
			},
		})
	})
}

func TestOverlaysStayApartFromLocalNetworks(t *testing.T) {
	f := newFixture(t, given{})
	f.expectOverlay("10.79.255.0/24")
	f.obstruct(host.KindRoute, "10.79.3.0/24", "tun0")
	f.expectOverlay("10.78.255.0/24")
	f.obstruct(host.KindRoute, "10.72.0.0/14", "tun0")
	f.obstruct(host.KindRoute, "10.76.0.0/15", "tun0")
	f.expect("10.78.0.0/24", "")
	f.snap.Links = []host.Link{{Name: host.SwarmBridge}}
	f.snap.Obstacles = slices.DeleteFunc(f.snap.Obstacles, func(o host.Obstacle) bool { return o.Prefix.Bits() == 15 })
	f.expect("10.76.0.0/24", "")

	f = newFixture(t, given{pools: "10.1.0.0/24 10.2.0.0/23"})
	f.snap.Overlays = []netip.Prefix{netip.MustParsePrefix("10.2.0.0/24")}
	f.expectOverlay("10.2.1.0/24")
	f.expectOverlay("10.1.0.0/24")
	_, err := f.request("")
	f.refused(err, "no free IPv4 block")
}

func TestAPinOnAnotherOverlay(t *testing.T) {
	f := newFixture(t, given{})
	first := f.expectOverlay("10.79.255.0/24")
	_, _, err := f.lead("10.79.0.0/16", addr("10.79.0.1"))
	f.refused(err, "given out to an overlay")

	// After a restart this cannot be told from a replay. It must not disturb the first, or fail in the next replay.
	f.restart()
	_, _, err = f.lead("10.79.255.0/24", addr("10.79.255.1"))
	f.must(err)
	_, err = f.RequestOverlayAddress(state.AddressRequest{Pool: first})
	f.must(err)
	f.DockerdStarted()
	for range 2 {
		_, _, err = f.lead("10.79.255.0/24", addr("10.79.255.1"))
		f.must(err)
	}
	_, _, err = f.lead("10.79.255.0/24", netip.Addr{})
	f.refused(err, "given out to an overlay")

	f.reboot()
	_, err = f.RequestOverlayAddress(state.AddressRequest{Pool: first})
	f.refused(err, "no record", "restart Docker")
}

func TestTheLogStaysShort(t *testing.T) {
	f := newFixture(t, given{})
	id := f.expectOverlay("10.79.255.0/24")
	for range 10_000 {
		addr, err := f.RequestOverlayAddress(state.AddressRequest{Pool: id, Serial: true})
		f.must(err)
		_, err = f.ReleaseOverlayAddress(id, addr)
		f.must(err)
	}
	if n := len(f.log.Events); n > 5000 {
		t.Errorf("the log has %d events", n)
	}
}

func TestRepairOfOverlays(t *testing.T) {
	subnet := netip.MustParsePrefix("10.79.255.0/24")
	start := newFixture(t, given{}).now
	// The nodes have joined so many seconds after the start, or for 0, some have yet to.
	leading := func(nodes int, joined time.Duration, inUse ...string) *overlay.Swarm {
		o := overlay.Network{Network: "app", Subnet: subnet, Nodes: nodes}
		if joined != 0 {
			o.Joined = start.Add(joined * time.Second)
		}
		for _, a := range inUse {
			o.InUse = append(o.InUse, cidr.Single(addr("10.79.255."+a)))
		}
		return &overlay.Swarm{Leader: true, Overlays: []overlay.Network{o}}
	}
	// Each case starts with .2 and .3 given out, after two and four seconds, and has a repair each minute.
	for name, c := range map[string]struct {
		records []*overlay.Swarm
		want    string
		held    int
	}{
		"unknown":         {[]*overlay.Swarm{nil, nil}, ";", 2},
		"a node's":        {[]*overlay.Swarm{leading(1, 0, "2"), leading(1, 0, "2"), leading(1, 0, "2")}, ";;", 2},
		"a task's":        {[]*overlay.Swarm{leading(1, 0, "2"), leading(1, 0), leading(1, 0)}, ";keep 10.79.255.2;free 10.79.255.2", 1},
		"no tasks":        {[]*overlay.Swarm{leading(0, 0, "2"), leading(0, 0, "2")}, "keep 10.79.255.3;free 10.79.255.3", 1},
		"after the nodes": {[]*overlay.Swarm{leading(1, 3), leading(1, 3)}, "keep 10.79.255.3;free 10.79.255.3", 1},
		"a node joins": {
			[]*overlay.Swarm{leading(1, 3), leading(1, 0), leading(1, 3), leading(1, 5)}, "keep 10.79.255.3;;keep 10.79.255.3;", 2,
		},
		"a clock was set": {[]*overlay.Swarm{leading(2, 3), leading(1, 1)}, ";", 2},
		"a follower":      {[]*overlay.Swarm{{}, {}}, "free invalid IP;", 0},
		"missed in once": {
			[]*overlay.Swarm{{Leader: true}, leading(1, 0), {Leader: true}, leading(1, 0)}, "free invalid IP;;free invalid IP;", 2,
		},
		"lost": {[]*overlay.Swarm{{}, {}, leading(1, 0)}, "free invalid IP;;keep invalid IP lost", 0},
	} {
		f := newFixture(t, given{})
		id := f.expectOverlay(subnet.String())
		for range 2 {
			f.now = f.now.Add(2 * time.Second)
			_, err := f.RequestOverlayAddress(state.AddressRequest{Pool: id})
			f.must(err)
		}
		var got []string
		for _, records := range c.records {
			if !slices.ContainsFunc(got, func(line string) bool { return line != "" }) {
				f.restart() // This loses only since when an address is missing.
			}
			f.now = f.now.Add(time.Minute)
			steps, err := f.Repair(RepairRequest{Token: f.BeginRepair(), Swarm: records}, f.snap)
			f.must(err)
			var line string
			for _, s := range steps {
				line += fmt.Sprint(s.Action, " ", s.Address) + map[bool]string{true: " lost"}[s.Lost]
			}
			got = append(got, line)
		}
		held := 0
		for _, use := range f.leader.Uses() {
			held += addressUse(use.ID, use.Taken).Used - 1 // The gateway is no lease.
		}
		if strings.Join(got, ";") != c.want || held != c.held {
			t.Errorf("%s: got %q with %d held, want %q with %d", name, strings.Join(got, ";"), held, c.want, c.held)
		}
	}
}

// A dockerd that is killed releases nothing of a node's part, and asks for it again.
func TestRepairOfAPart(t *testing.T) {
	f, subnet := newFixture(t, given{}), netip.MustParsePrefix("10.79.255.0/24")
	join := func(tasks ...string) state.PoolID {
		req, err := ParseRequest(subnet.String(), "", false, nil)
		f.must(err)
		f.now = f.now.Add(time.Minute)
		grant, err := f.RequestPool(req.AsPart(), f.snap)
		f.must(err)
		// The service confirms it anyway.
		_, _, _ = f.RequestAddress(state.AddressRequest{Pool: grant.ID, Addr: addr("10.79.255.1"), Gateway: true})
		for _, task := range tasks {
			f.expectAddress(task, state.AddressRequest{Pool: grant.ID, Addr: addr(task)})
		}
		return grant.ID
	}
	join("10.79.255.2", "10.79.255.4")
	live := join("10.79.255.3")

	f.now = f.now.Add(time.Minute)
	token := f.BeginRepair()
	part := NetworkSubnet{Network: "app", Overlay: true, Subnet: subnet, InUse: []netip.Addr{addr("10.79.255.3")}}
	f.ConfirmAddress(state.AddressRequest{Pool: live, Addr: addr("10.79.255.4")}) // for a task that starts after the records were read
	_, err := f.Repair(RepairRequest{Token: token, Unattended: true, Subnets: []NetworkSubnet{part}}, f.snap)
	f.must(err)
	if got := slices.SortedFunc(maps.Keys(f.local.leases), netip.Addr.Compare); !slices.Equal(got,
		append(part.InUse, addr("10.79.255.4"))) {
		t.Errorf("%v are held", got)
	}
	if got := f.local.grants[live.GrantID].Gateways(); len(got) != 1 {
		t.Errorf("the gateways are %v", got)
	}
	if f.release(live); len(f.local.grants) > 0 {
		t.Errorf("the part outlasts its release")
	}
}

func TestAnOverlayRequestIsLinearInThePools(t *testing.T) {
	allocated := func(pools int) uint64 {
		var list []string
		for i := range pools {
			list = append(list, fmt.Sprintf("10.%d.%d.0/24", i>>8, i&255))
		}
		f := newFixture(t, given{pools: strings.Join(list, ",")})
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _, err := f.lead("", netip.Addr{})
		runtime.ReadMemStats(&after)
		f.must(err)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(300), allocated(3000); many > 25*few {
		t.Errorf("ten times the pools take %d times the memory", many/few)
	}
}
