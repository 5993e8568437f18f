package ipam

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

func (f *fixture) authorize(asked ForeignRequest) Verdict {
	v, err := ParseForeign(asked)
	f.must(err)
	return f.Authorize(v, asked.Automatic, f.snap)
}

// The model looks at each block of a pool. The pool is one neighbourhood.
func TestSteeringAgainstAModel(t *testing.T) {
	pool, random := cidr.Pool{Base: netip.MustParsePrefix("10.200.0.0/17"), Size: 24}, rand.New(rand.NewPCG(1, 2))
	some := func(most, widest int) (list []netip.Prefix) {
		for range random.IntN(most + 1) {
			addr := netip.AddrFrom4([4]byte{10, 200, byte(random.IntN(128)), byte(random.IntN(256))})
			list = append(list, netip.PrefixFrom(addr, widest+random.IntN(10)).Masked())
		}
		return list
	}
	var refusals, kept, givenUp int
	for range 2000 {
		f := newFixture(t, given{})
		routes, memory, taken, wanted := some(4, 17), some(3, 17), some(4, 19), 1+random.IntN(20)
		for _, p := range routes {
			f.obstruct(host.KindRoute, p.String(), "eth0")
		}
		for _, p := range memory {
			f.hints[p] = state.Hint{Prefix: p, Kind: host.KindRoute, Seen: f.now}
		}
		verdict := f.authorize(ForeignRequest{Automatic: &BuiltInRequest{Pools: []cidr.Pool{pool}, Taken: taken, Blocks: wanted}})

		var safe, clean, left []netip.Prefix
		for i := range 128 {
			block := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 200, byte(i), 0}), 24)
			for list, avoid := range map[*[]netip.Prefix][]netip.Prefix{
				&safe: routes, &clean: slices.Concat(routes, memory), &left: verdict.Avoid,
			} {
				if !slices.ContainsFunc(slices.Concat(avoid, taken), block.Overlaps) {
					*list = append(*list, block)
				}
			}
		}
		want := clean
		switch {
		case len(safe) == 0:
			refusals++
			f.says(verdict.Refusal, "no safe block", "safe-ipam protect")
			continue
		case len(clean) < min(wanted, len(safe)):
			// The lowest of the remembered blocks are opened too.
			remembered := slices.DeleteFunc(slices.Clone(safe), func(p netip.Prefix) bool { return slices.Contains(clean, p) })
			want = slices.Concat(clean, remembered[:min(len(remembered), mostOpen-len(clean))])
			slices.SortFunc(want, netip.Prefix.Compare)
			givenUp++
		default:
			if len(memory)+len(routes) > 0 { // The whole pool is then a neighbourhood, of which the lowest blocks are opened.
				want = clean[:min(len(clean), mostOpen)]
			}
			kept++
		}
		if verdict.Refusal != "" || !slices.Equal(left, want) || len(routes)+len(memory) == 0 && verdict.Avoid != nil {
			t.Fatalf("routes %v, memory %v, taken %v, %d wanted: %+v leaves %v, want %v", routes, memory, taken, wanted,
				verdict, left, want)
		}
		for _, piece := range verdict.Avoid {
			if piece.Bits() < pool.Size && slices.ContainsFunc(slices.Concat(routes, taken), func(p netip.Prefix) bool {
				return p != piece && cidr.Covers(piece, p)
			}) {
				t.Fatalf("%s has one of %v or %v inside", piece, routes, taken)
			}
		}
	}
	if min(refusals, kept, givenUp) < 20 {
		t.Errorf("too few cases of a kind: %d refused, %d kept the hints, %d gave them up", refusals, kept, givenUp)
	}
}

func TestSteeringGivesUpTheNeighbourhoodFirst(t *testing.T) {
	f := newFixture(t, given{})
	remembered := netip.MustParsePrefix("192.168.20.0/24")
	f.hints[remembered] = state.Hint{Prefix: remembered, Kind: host.KindFlow, Seen: f.now}
	f.expect("172.18.5.0/24", "172.18.5.0/24") // It has no bridge for dockerd to see.
	builtIn := BuiltInRequest{
		Pools: []cidr.Pool{
			{Base: netip.MustParsePrefix("172.18.0.0/15"), Size: 16}, {Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20},
		},
	}
	for blocks, want := range map[int]string{
		1:  "172.18.0.0/16 192.168.0.0/16",
		2:  "172.18.0.0/16 192.168.0.0/17 192.168.128.0/18 192.168.192.0/20",
		16: "172.18.0.0/16 192.168.16.0/20",
		17: "172.18.0.0/16",
	} {
		builtIn.Blocks = blocks
		avoid, _ := cidr.ParseList(want)
		if got := cidr.SetOf(f.authorize(ForeignRequest{Automatic: &builtIn}).Avoid...).Prefixes(); !slices.Equal(got, avoid) {
			t.Errorf("for %d blocks: got %v, want %v", blocks, got, avoid)
		}
	}
}

// onLAN gives the host an address in a /24.
func (f *fixture) onLAN(address string) {
	addr := netip.MustParseAddr(address)
	subnet := netip.PrefixFrom(addr, 24).Masked()
	f.snap.Addresses = append(f.snap.Addresses, host.Address{Addr: addr, Subnet: subnet, Link: "eth0"})
	f.obstruct(host.KindInterface, subnet.String(), "eth0")
}

func TestThePresumedLAN(t *testing.T) {
	builtIn := BuiltInRequest{Pools: []cidr.Pool{{Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20}}}
	steer := func(address, pools string) (*fixture, Verdict) {
		f := newFixture(t, given{pools: pools})
		f.onLAN(address)
		return f, f.authorize(ForeignRequest{Automatic: &builtIn})
	}
	f, verdict := steer("192.168.1.20", "")
	if got := fmt.Sprint(cidr.SetOf(verdict.Avoid...).Prefixes()); got != "[192.168.0.0/17 192.168.128.0/18]" {
		t.Errorf("%s is avoided", got)
	}
	builtIn.Taken = []netip.Prefix{host.UpperLANRange()}
	f.says(f.authorize(ForeignRequest{Automatic: &builtIn}).Refusal, "probably has other LANs", "safe-ipam protect")
	builtIn.Taken = nil
	f.expect("192.168.16.0/20", "192.168.16.0/20")

	if _, verdict = steer("10.0.1.20", ""); verdict.Refusal != "" || verdict.Avoid != nil {
		t.Errorf("on another site: %+v", verdict)
	}
	_, verdict = steer("192.168.1.20", "192.168.128.0/17")
	if got := cidr.SetOf(verdict.Avoid...).Prefixes(); !slices.Equal(got, []netip.Prefix{netip.MustParsePrefix("192.168.0.0/17")}) {
		t.Errorf("with its upper half in POOLS, %v is avoided", got)
	}
}

func TestTheOrderOfLastResorts(t *testing.T) {
	pools := []cidr.Pool{
		{Base: netip.MustParsePrefix("172.18.0.0/15"), Size: 16},
		{Base: netip.MustParsePrefix("172.20.0.0/22"), Size: 24},
		{Base: netip.MustParsePrefix("192.168.252.0/22"), Size: 24},
	}
	for name, c := range map[string]struct {
		routes, captured, memory, exclude string
		allowList                         bool
		open                              string
	}{
		"clear blocks": {open: "[172.18.0.0/15 172.20.0.0/22]"},
		"the reserve":  {routes: "172.16.0.0/12", open: "[192.168.252.0/22]"},
		"the reserve, then memory": {
			memory: "172.16.0.0/12", exclude: "192.168.252.0/23", open: "[172.18.0.0/15 172.20.0.0/22 192.168.254.0/23]",
		},
		"memory before a route": {routes: "172.16.0.0/12", memory: "192.168.0.0/16", open: "[192.168.252.0/22]"},
		"under whole routes":    {routes: "172.16.0.0/12 192.168.0.0/16", open: "[172.18.0.0/15 172.20.0.0/22 192.168.252.0/22]"},
		"never a narrower route": {
			routes: "172.16.0.0/13 192.168.0.0/16", exclude: "192.168.255.0/24", open: "[192.168.252.0/23 192.168.254.0/24]",
		},
		"unless that is captured": {captured: "172.16.0.0/12", allowList: true, open: "[192.168.252.0/22]"},
		"the firewall's range":    {routes: "172.16.0.0/12", allowList: true, open: "[172.18.0.0/15 172.20.0.0/22]"},
	} {
		f := newFixture(t, given{exclude: c.exclude})
		f.onLAN("192.168.1.20")
		for _, route := range strings.Fields(c.routes) {
			f.obstruct(host.KindRoute, route, "tun0")
		}
		if p, err := netip.ParsePrefix(c.memory); err == nil {
			f.hints[p] = state.Hint{Prefix: p, Kind: host.KindRoute, Seen: f.now}
		}
		if p, err := netip.ParsePrefix(c.captured); err == nil {
			f.snap.Obstacles = append(f.snap.Obstacles, host.Obstacle{Prefix: p, Kind: host.KindRoute, Table: 52, Ahead: 5270})
		}
		if c.allowList {
			f.snap.Firewall.OnlyDockerRange = &host.FirewallRule{}
		}
		open := cidr.SetOf(cidr.Bases(pools)...)
		open.Subtract(cidr.SetOf(f.authorize(ForeignRequest{Automatic: &BuiltInRequest{Pools: pools, Standing: true}}).Avoid...))
		if got := fmt.Sprint(open.Prefixes()); got != c.open {
			t.Errorf("%s: %s is open, want %s", name, got, c.open)
		}
	}
}

// Whatever Exposure finds, standing steering must end.
func TestStandingSteeringLeavesNoExposure(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pools := []cidr.Pool{{Base: netip.MustParsePrefix("10.72.0.0/15"), Size: 24}, {Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20}}
	some := func() netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(70 + random.IntN(6)), byte(random.IntN(256)), 0}), 16+random.IntN(12)).
			Masked()
	}
	exposed := 0
	for range 500 {
		excluded, route, remembered := some(), some(), some()
		f := newFixture(t, given{exclude: excluded.String()})
		lan := []string{"192.168.1.20", "172.31.1.20"}[random.IntN(2)]
		f.onLAN(lan)
		f.obstruct(host.KindRoute, route.String(), "tun0")
		hint := state.Hint{Prefix: netip.PrefixFrom(remembered.Addr(), 24), Kind: host.KindFlow, Seen: f.now}
		f.hints[hint.Prefix] = hint

		exposure := func() string {
			return RoomIn(pools, f.snap, []state.Hint{hint}, nil, func() host.Firewall { return host.Firewall{Read: true} }).Exposure
		}

		want := lan == "192.168.1.20" || slices.ContainsFunc([]netip.Prefix{excluded, route, hint.Prefix}, pools[0].Base.Overlaps)
		if found := exposure(); (found != "") != want {
			t.Fatalf("on %s with %s, %s and %s, the exposure is %q", lan, excluded, route, hint.Prefix, found)
		} else if want {
			exposed++
		}
		f.snap.Steering = f.authorize(ForeignRequest{Automatic: &BuiltInRequest{Pools: pools, Standing: true}}).Avoid
		if found := exposure(); found != "" {
			t.Fatalf("on %s with %s, %s and %s, the routes %v leave %s", lan, excluded, route, hint.Prefix, f.snap.Steering, found)
		}
	}
	if exposed < 50 || exposed > 450 {
		t.Errorf("too few cases of a kind: %d of 500 are exposed", exposed)
	}
}
