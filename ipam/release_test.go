package ipam

import (
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

const onLAN = "network-driver=macvlan"

func (f *fixture) repair(subnets ...NetworkSubnet) string {
	f.t.Helper()
	f.now = f.now.Add(repair.Grace)
	steps, err := f.Repair(RepairRequest{Token: f.BeginRepair(), Subnets: subnets}, f.snap)
	f.must(err)
	var lines []string
	for _, step := range steps {
		lines = append(lines, step.String())
	}
	return strings.Join(lines, "\n")
}

func addrs(list string) []netip.Addr {
	all := []netip.Addr{}
	for _, s := range strings.Fields(list) {
		all = append(all, addr(s))
	}
	return all
}

// Two networks that share an id without a tag cannot be told apart.
func TestIDsWithoutATag(t *testing.T) {
	f := newFixture(t, given{})
	id, router := state.PoolID{GrantID: whole(prefixes("10.1.0.0/24")[0])}, state.Holder{Gateway: addr("10.1.0.1")}
	f.stored[id.GrantID] = state.Grant{ID: id.GrantID, LAN: true, Holders: []state.Holder{router, router}}
	f.restart()
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: id})
	tagged := f.expect("10.1.0.0/24", "10.1.0.0/24", onLAN).ID
	for _, goes := range []state.PoolID{id, id, tagged, tagged} {
		f.releaseAddress(goes, "10.1.0.1")
		f.release(goes)
		f.restart()
	}
	f.expectAddress("10.1.0.3", state.AddressRequest{Pool: id})
	f.releaseAddress(id, "10.1.0.2")
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: id})

	// So the last release looks like a repeat too, and it takes a repair.
	f.release(id)
	f.says(f.repair(), "free pool 10.1.0.0/24")
}

func TestAHalfMadeNetworkTakesItsAddressesAlong(t *testing.T) {
	f := newFixture(t, given{})
	f.expectAddress("10.1.0.1", state.AddressRequest{Pool: f.expect("10.1.0.0/24", "10.1.0.0/24", onLAN).ID})
	for range 2 {
		id := f.expect("10.1.0.0/24", "10.1.0.0/24", onLAN).ID
		f.expectAddress("10.1.0.9", state.AddressRequest{Pool: id, Addr: addr("10.1.0.9")})
		f.release(id)
	}
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: f.expect("10.1.0.0/24", "10.1.0.0/24", onLAN).ID})
}

func TestWhatABootFrees(t *testing.T) {
	f := newFixture(t, given{})
	id := f.expect("10.1.0.0/29", "10.1.0.0/29").ID
	unnamed := func(a string) state.AddressRequest { return state.AddressRequest{Pool: id, Addr: addr(a)} }
	named := func(a string) state.AddressRequest {
		return state.AddressRequest{Pool: id, Addr: addr(a), Endpoint: true}
	}
	f.expectAddress("10.1.0.1", unnamed("10.1.0.1")) // auxiliary
	f.expectAddress("10.1.0.2", unnamed("10.1.0.2")) // a container's, as its late release shows
	f.expectAddress("10.1.0.3", named("10.1.0.3"))
	f.expectAddress("10.1.0.4", unnamed("10.1.0.4")) // too late to be auxiliary
	f.expectAddress("10.1.0.5", state.AddressRequest{Pool: id})
	f.restart()
	f.refuseAddress(unnamed("10.1.0.1"), "already in use")
	f.refuseAddress(named("10.1.0.5"), "already in use")

	f.reboot()
	f.releaseAddress(id, "10.1.0.2")
	f.refuseAddress(named("10.1.0.1"), "auxiliary")
	f.expectAddress("10.1.0.1", unnamed("10.1.0.1"))
	f.refuseAddress(unnamed("10.1.0.1"), "already in use")
	f.reboot()
	for _, want := range []string{"10.1.0.5", "10.1.0.6", "10.1.0.2", "10.1.0.3", "10.1.0.4"} {
		f.expectAddress(want, state.AddressRequest{Pool: id})
	}
	f.refuseAddress(state.AddressRequest{Pool: id}, "no address is free")

	f.says(f.repair(NetworkSubnet{Subnet: id.Subnet, NoGateway: true}), "free address 10.1.0.1 ")
	f.expectAddress("10.1.0.1", named("10.1.0.1"))
}

func TestAnUnknownBootFreesNothing(t *testing.T) {
	f := newFixture(t, given{})
	id := f.expect("10.1.0.0/24", "10.1.0.0/24").ID
	f.expectAddress("10.1.0.1", state.AddressRequest{Pool: id})
	f.boot = 0
	f.restart()
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: id})
	f.reboot()
	f.expectAddress("10.1.0.3", state.AddressRequest{Pool: id})
}

func TestADoubledAddressOutlivesOneOfItsNetworks(t *testing.T) {
	f := newFixture(t, given{})
	grant := f.expect("10.1.0.0/24,10.1.0.0/25", "10.1.0.0/24,10.1.0.0/25", onLAN)
	f.says(grant.Warnings[0], "installed here before", "safe-ipam repair")
	f.expectAddress("10.1.0.1", state.AddressRequest{Pool: grant.ID})
	lost := NetworkSubnet{Network: "lost", Subnet: grant.ID.Subnet, LAN: true, NoGateway: true, InUse: addrs("10.1.0.1")}
	recent := lost
	recent.Network, recent.Range = "new", grant.ID.Range
	f.says(f.repair(lost, recent), "keep address 10.1.0.1 in 10.1.0.0/24: it is in use twice, on network lost, new")

	lostID := state.PoolID{GrantID: whole(lost.Subnet), Tag: 7}
	f.releaseAddress(grant.ID, "10.1.0.1")
	f.release(grant.ID)
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: lostID})
	f.releaseAddress(lostID, "10.1.0.2")
	f.repair(lost)
	f.releaseAddress(lostID, "10.1.0.1")
	f.expectAddress("10.1.0.1", state.AddressRequest{Pool: lostID})
}

func TestRepairInventsNothing(t *testing.T) {
	f := newFixture(t, given{})
	shown := NetworkSubnet{Network: "app", Subnet: prefixes("10.1.0.0/24")[0]}
	f.says(f.repair(shown), "restore address 10.1.0.1 in 10.1.0.0/24: it is the gateway")
	shown.NoGateway = true
	f.says(f.repair(shown), "free address 10.1.0.1 ")

	// A container that was created and never started has asked for nothing.
	shown.Fixed = addrs("10.1.0.1")
	if steps := f.repair(shown); steps != "" {
		t.Errorf("got %s", steps)
	}
	f.expectAddress("10.1.0.2", state.AddressRequest{Pool: state.PoolID{GrantID: whole(shown.Subnet)}})
}

func TestNetworksMaySplitASubnet(t *testing.T) {
	f := newFixture(t, given{})
	all, upper := f.expect("10.1.0.0/24", "10.1.0.0/24").ID, f.expect("10.1.0.0/24,10.1.0.128/25", "10.1.0.0/24,10.1.0.128/25").ID
	f.expectAddress("10.1.0.128", state.AddressRequest{Pool: all, Addr: addr("10.1.0.128")})
	f.expectAddress("10.1.0.129", state.AddressRequest{Pool: upper})
	f.expectAddress("10.1.0.130", state.AddressRequest{Pool: f.expect("10.1.0.0/23,10.1.0.128/26", "10.1.0.0/23,10.1.0.128/26").ID})
	for _, pin := range []string{"10.1.0.0/24", "10.1.0.0/24,10.1.0.128/25", "10.1.0.0/23"} {
		_, err := f.request(pin)
		f.refused(err, "given out")
	}
}
