package ipam

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

func (f *fixture) rememberFlows(prefixes ...string) {
	var outsiders []netip.Prefix
	for _, p := range prefixes {
		outsiders = append(outsiders, netip.MustParsePrefix(p))
	}
	f.must(f.ObserveFlows(outsiders, f.snap))
}

func TestHintsAreGivenUpInOrder(t *testing.T) {
	f := newFixture(t, given{pools: "10.1.0.0/24 10.2.0.0/23 10.3.0.0/24"})
	f.release(f.expect("10.1.0.0/24", "", "key=db").ID)
	f.rememberFlows("10.2.0.0/24")

	f.expect("10.3.0.0/24", "")
	f.says(f.expect("10.2.1.0/24", "").Warnings[0], "neighbourhood")
	f.says(strings.Join(f.expect("10.2.0.0/24", "").Warnings, " "), "used before", "traffic with 10.2.0.0/24")
	f.says(f.expect("10.1.0.0/24", "").Warnings[0], "other keys")
}

func TestKeyKeepsItsSubnetWhileThatIsSafe(t *testing.T) {
	f := newFixture(t, given{})
	first := f.expect("10.72.0.0/24", "")
	f.release(f.expect("10.72.1.0/24", "", "key=db").ID)
	f.release(first.ID)

	f.obstruct(host.KindRoute, "10.72.9.0/24", "tun0") // Only a neighbour.
	f.release(f.expect("10.72.1.0/24", "", "key=db").ID)
	f.rememberFlows("10.72.1.0/24")
	f.release(f.expect("10.73.0.0/24", "", "key=db").ID)
	f.obstruct(host.KindPeer, "10.73.0.9/32", "")
	f.release(f.expect("10.74.0.0/24", "", "key=db").ID)
	f.expect("10.74.0.0/26", "", "key=db", "size=26")
}

func TestKeysAreBounded(t *testing.T) {
	f := newFixture(t, given{})
	f.expect("10.72.0.0/24", "", "key=running")
	for i := range maxKeys + 5 {
		f.now = f.now.Add(time.Second)
		grant, err := f.request("", fmt.Sprint("key=job", i))
		f.must(err)
		f.release(grant.ID)
	}
	_, running := f.keys[keyName{name: "running"}]
	if _, oldest := f.keys[keyName{name: "job0"}]; len(f.keys) != maxKeys || !running || oldest {
		t.Errorf("%d keys; the one in use kept: %v; the oldest kept: %v", len(f.keys), running, oldest)
	}
}

func TestPreferIsJudgedAsAPin(t *testing.T) {
	f := newFixture(t, given{})
	f.obstruct(host.KindRoute, "172.30.0.0/16", "tun0")
	f.says(f.expect("10.72.0.0/24", "", "prefer=172.30.1.0/24").Reason, "the preferred 172.30.1.0/24 overlaps the route")
	f.expect("172.30.1.0/24", "", "prefer=172.30.1.0/24", "allow-overlap=True")
	f.expect("172.31.0.0/16", "", "prefer=fd00::/64,172.31.0.0/16")
	f.expect("10.72.1.0/24", "", "prefer=172.31.0.0/16")
	f.expect("10.72.2.0/24", "", "prefer=fd00::/64")
}

func TestFullPoolsSayWhatFillsThem(t *testing.T) {
	f := newFixture(t, given{pools: "10.1.0.0/22", exclude: "10.1.3.7"})
	f.obstruct(host.KindRoute, "10.1.0.0/23", "tun0")
	f.expect("10.1.2.0/24", "")
	_, err := f.request("")
	f.refused(err, "1 given out, 2 routed and 1 excluded", "the route 10.1.0.0/23 (tun0)", "IGNORE_ROUTES", "POOLS")
}

func TestHugePoolsAreNeverListed(t *testing.T) {
	f := newFixture(t, given{pools: "base=10.0.0.0/8,size=30 base=fd00::/16,size=126"})
	f.obstruct(host.KindRoute, "10.0.0.0/9", "tun0")
	f.obstruct(host.KindRoute, "fd00::/17", "tun0")
	f.expect("10.128.0.0/30", "")
	f.expectAddress("fd00:8000::1", state.AddressRequest{Pool: f.expect("fd00:8000::/48", "::/48").ID})
	if free := f.Status(f.snap).Pools[1].Free.String(); free != "649037107014621998662654747475968" { // 2^109 - 2^78
		t.Errorf("%s blocks are free", free)
	}
}

func TestDefaultIPv6PoolIsRandomAndKept(t *testing.T) {
	f := newFixture(t, given{})
	ula := f.meta.ULA
	if other := newFixture(t, given{}).meta.ULA; ula == other || ula.Bits() != 48 || ula.Addr().As16()[0] != 0xfd {
		t.Errorf("got %s and %s", ula, other)
	}
	f.restart()
	f.expect(netip.PrefixFrom(ula.Addr(), 64).String(), "::/0")
}

func TestRejectLoopIsToldFromIsolatedNetworks(t *testing.T) {
	f := newFixture(t, given{pools: "10.0.0.0/8"})
	f.snap.Waived = []host.Obstacle{{Prefix: netip.MustParsePrefix("0.0.0.0/1"), Kind: host.KindRoute, Link: "tun0", OnLink: true}}
	granted := func() Grant {
		f.now = f.now.Add(time.Minute)
		grant, err := f.request("")
		f.must(err)
		return grant
	}
	for i := range 300 { // A dockerd that accepts asks for a gateway, or makes a bridge without one.
		_, _, err := f.RequestAddress(state.AddressRequest{Pool: granted().ID, Gateway: true})
		f.must(err)
		granted()
		f.snap.Links = append(f.snap.Links, host.Link{Name: fmt.Sprint("br", i), Bridge: true})
	}
	for range 256 {
		granted()
	}
	_, err := f.request("")
	f.refused(err, "0.0.0.0/1 (tun0)", "--subnet 0.0.0.0/24")
}

func TestMemoryIsBoundedAndSettles(t *testing.T) {
	f := newFixture(t, given{})
	f.obstruct(host.KindRoute, "172.20.0.0/16", "vpn")
	f.must(f.Observe(f.snap))
	f.now, f.snap.Obstacles = f.now.Add(3*day), nil
	for i := range 2 * maxHints {
		f.obstruct(host.KindRoute, fmt.Sprintf("10.0.%d.%d/32", i>>8, i&255), "pod")
	}
	f.must(f.Observe(f.snap))
	if _, kept := f.hints[netip.MustParsePrefix("172.20.0.0/16")]; !kept || len(f.hints) != maxHints {
		t.Errorf("%d hints; the VPN kept: %v", len(f.hints), kept)
	}

	writes := f.writes
	f.now = f.now.Add(time.Hour)
	if f.must(f.Observe(f.snap)); f.writes != writes {
		t.Error("an unchanged host caused a write")
	}
	f.now = f.now.Add(31 * day)
	if f.must(f.Observe(&Snapshot{})); len(f.hints) != 0 {
		t.Errorf("%d hints outlived 30 days", len(f.hints))
	}
}

func TestAFullMemoryKeepsTheHostsOwnLAN(t *testing.T) {
	f := newFixture(t, given{})
	for i := range 2 * maxHints {
		f.obstruct(host.KindRoute, fmt.Sprintf("10.%d.%d.0/24", i>>8, i&255), "bgp")
	}
	f.obstruct(host.KindInterface, "192.168.1.0/24", "eth0")
	f.must(f.Observe(f.snap))
	if _, kept := f.hints[netip.MustParsePrefix("192.168.1.0/24")]; !kept {
		t.Error("routes of the same width pushed it out")
	}
}

func TestIgnoringARouteOverridesItsMemory(t *testing.T) {
	f := newFixture(t, given{})
	f.obstruct(host.KindRoute, "10.0.0.0/8", "tun0")
	f.must(f.Observe(f.snap))
	f.snap.Obstacles = nil
	f.expect("172.22.2.0/24", "")
	f.configure(given{ignore: "10.0.0.0/8"})
	f.expect("10.72.0.0/24", "")
}

// A snapshot keeps only the routes near its pools, so it is good for no others.
func TestARequestKeepsTheSettingsOfItsQuery(t *testing.T) {
	f := newFixture(t, given{})
	read := func(pools string) *Snapshot {
		snap := &Snapshot{Policy: f.Query(given{pools: pools}.policy()).Policy}
		snap.Obstacles = []host.Obstacle{{Prefix: netip.MustParsePrefix("10.2.0.0/24"), Kind: host.KindRoute}}
		return snap
	}
	before, after := read("10.1.0.0/16"), read("10.2.0.0/16")
	f.snap = before
	f.expect("10.1.0.0/24", "")
	f.snap = after
	f.expect("10.2.1.0/24", "")
}

func TestBadOptionsListTheValidOnes(t *testing.T) {
	f := newFixture(t, given{})
	for _, option := range []string{
		"size=0", "size=33", "size=big", "prefer=", "prefer=10.0.0.1/24", "prefer=10.0.0.1", "prefer=0.0.0.0/24",
		"prefer=10.1.0.0/24,10.2.0.0/24", "key=", "key=a\nb", "allow-overlap=maybe", "network-driver=bridge", "allow_overlap=true",
	} {
		_, err := f.request("", option)
		name, _, _ := strings.Cut(option, "=")
		f.refused(err, name, "the options are size=N, prefer=CIDR, key=NAME, allow-overlap=true and network-driver")
	}
}

func FuzzRequest(f *testing.F) {
	f.Add("10.1.0.0/24", "10.1.0.128/25", "network-driver", "macvlan", false)
	f.Add("", "", "prefer", "10.9.0.0/24 fd00::/64", true)
	f.Add("0.0.0.0/26", "", "size", "20", false)
	f.Add("::/0", "", "key", "db", true)
	f.Add("192.168.0.0/16", "", "allow-overlap", "true", false)
	f.Fuzz(func(t *testing.T, subnet, within, name, value string, v6 bool) {
		a := newFixture(t, given{})
		a.obstruct(host.KindGateway, "192.168.1.1/32", "eth0")
		req, err := ParseRequest(subnet, within, v6, map[string]string{name: value})
		var grant Grant
		if err == nil {
			grant, err = a.RequestPool(req, a.snap)
		}
		if err != nil {
			if text.Plain(err.Error()) != err.Error() {
				t.Fatalf("not one plain line: %q", err)
			}
			return
		}
		if !grant.ID.Subnet.IsValid() || grant.ID.Subnet.Contains(netip.MustParseAddr("192.168.1.1")) && name != "network-driver" {
			t.Fatalf("granted %s", grant.ID)
		}
		if addr, _, err := a.RequestAddress(state.AddressRequest{Pool: grant.ID}); err == nil && !grant.ID.Range.Contains(addr) {
			t.Fatalf("gave out %s in %s", addr, grant.ID)
		}
	})
}
