package ipam

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// sample lets the allocator observe the host as it is after all that went before.
func (f *fixture) sample() {
	f.now = f.now.Add(time.Second)
	f.snap.Taken = f.now
	f.must(f.Observe(f.snap))
}

func TestANameServerAtAnAutomaticAddress(t *testing.T) {
	for name, c := range map[string]struct {
		before, after bool // whether the host names it by the first sample after down, or only later
		options       []string
		accepted      bool
	}{
		"own":       {before: true, accepted: true},
		"newcomer":  {after: true},
		"tolerated": {options: []string{"allow-overlap=true"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, given{})
			nameIt := func(now bool) {
				if now {
					f.obstruct(host.KindResolver, "10.1.0.1/32", "")
				}
			}
			nameIt(c.options != nil)
			id := f.expect("10.1.0.0/24", "10.1.0.0/24", c.options...).ID
			f.expectAddress("10.1.0.1", state.AddressRequest{Pool: id})
			f.sample()
			nameIt(c.before)
			f.releaseAddress(id, "10.1.0.1")
			f.release(id)
			f.sample()
			nameIt(c.after)
			f.sample()
			f.restart()
			if grant, err := f.request("10.1.0.0/24"); (err == nil) != c.accepted || len(grant.Warnings) > 0 {
				t.Errorf("got %v, %v", grant.Warnings, err)
			}
		})
	}
}

func TestANameServerAtTheGateway(t *testing.T) {
	f := newFixture(t, given{})
	id := f.expect("10.1.0.0/24", "10.1.0.0/24").ID
	f.expectAddress("10.1.0.1", state.AddressRequest{Pool: id, Gateway: true})
	f.releaseAddress(id, "10.1.0.1")
	f.release(id)
	f.obstruct(host.KindResolver, "10.1.0.1/32", "")
	f.sample()
	f.restart()
	f.expect("10.1.0.0/24", "10.1.0.0/24")
}

// A state of format 1 may have such a container as the LAN's router.
func TestARouterContainerThatWasTakenForAMachine(t *testing.T) {
	f := lanFixture(t)
	id := f.expect("192.168.1.0/24", "192.168.1.0/24", onLAN).ID
	router := state.AddressRequest{Pool: id, Addr: addr("192.168.1.254"), Endpoint: true}
	f.refuseAddress(router, "start it before you add the route")
	f.leased[router.Addr] = state.Lease{Addr: router.Addr, Pool: id, Fixed: true}
	f.restart()
	f.expectAddress("192.168.1.254", router)
	f.sample()
	f.expectAddress("192.168.1.2", state.AddressRequest{Pool: id, Gateway: true})
}

func TestABlockThatComesBackUnused(t *testing.T) {
	f := newFixture(t, given{})
	giveBack := func(want string, options ...string) {
		t.Helper()
		id := f.expect(want, "", options...).ID
		f.expectAddress(id.Subnet.Addr().Next().String(), state.AddressRequest{Pool: id, Gateway: true})
		_, err := f.ReleasePool(id, nil)
		f.must(err)
	}
	// With no bridge to blame, it was some other failure.
	giveBack("10.72.0.0/24", "key=db")
	giveBack("10.72.0.0/24", "key=db")
	giveBack("10.72.1.0/24")
	giveBack("172.30.0.0/16", "prefer=172.30.0.0/16")
	giveBack("172.30.0.0/16", "prefer=172.30.0.0/16")

	used := f.expect("10.72.2.0/24", "").ID
	f.expectAddress("10.72.2.1", state.AddressRequest{Pool: used})
	_, err := f.ReleasePool(used, nil)
	f.must(err)
	f.release(f.expect("10.72.2.0/24", "").ID)

	f.snap.Links = []host.Link{{Name: "br-isolated", Bridge: true}}
	f.restart()
	f.says(f.expect("10.73.0.0/24", "", "prefer=172.30.0.0/16").Reason, "rejected by Docker before")
	f.now = f.now.Add(hintLife + day)
	f.expect("10.72.0.0/24", "")
}

func TestAWeakWishOutlastsAStrongOneThatCannotBeMet(t *testing.T) {
	f := newFixture(t, given{pools: "10.1.0.0/22"})
	f.release(f.expect("10.1.0.0/24", "10.1.0.0/24").ID)
	f.obstruct(host.KindRoute, "10.1.3.0/24", "tun0")
	f.now = f.now.Add(365 * day)
	for _, want := range []string{"10.1.1.0/24", "10.1.2.0/24", "10.1.0.0/24"} {
		f.says(f.expect(want, "").Warnings[0], "neighbourhood")
	}
}

func TestHistoryIsBounded(t *testing.T) {
	f := newFixture(t, given{})
	nth := func(i int) string { return fmt.Sprintf("10.%d.%d.0/24", 72+i>>8, i&255) }
	for i := range maxHistory + 1 {
		f.now = f.now.Add(time.Second)
		f.release(f.expect(nth(i), nth(i)).ID)
	}
	if len(f.past) != maxHistory || f.history.has(state.WasPinned, netip.MustParsePrefix(nth(0)), f.now) {
		t.Errorf("%d are stored, or the oldest is", len(f.past))
	}
}
