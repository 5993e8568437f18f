package ipam

import (
	"net/netip"
	"testing"
	"time"

	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

var addr = netip.MustParseAddr

func TestSerialAllocation(t *testing.T) {
	f := newFixture(t, given{})
	req := state.AddressRequest{Pool: f.expect("10.1.0.0/29", "10.1.0.0/29").ID, Serial: true}
	f.expectAddress("10.1.0.1", req)
	_, err := f.ReleaseAddress(req.Pool, addr("10.1.0.1"))
	f.must(err)
	for _, want := range []string{"10.1.0.2", "10.1.0.3", "10.1.0.4", "10.1.0.5", "10.1.0.6", "10.1.0.1"} {
		f.expectAddress(want, req)
	}
	_, _, err = f.RequestAddress(req)
	f.refused(err, "no address is free in 10.1.0.0/29")
}

func TestGatewayOutlivesAReboot(t *testing.T) {
	f := newFixture(t, given{})
	id := f.expect("10.72.0.0/24", "").ID
	f.expectAddress("10.72.0.1", state.AddressRequest{Pool: id, Gateway: true})
	f.boot++
	f.restart()
	_, _, err := f.RequestAddress(state.AddressRequest{Pool: id, Addr: addr("10.72.0.1")})
	f.refused(err, "gateway")
}

func lanFixture(t *testing.T) *fixture {
	f := newFixture(t, given{})
	f.obstruct(host.KindGateway, "192.168.1.254/32", "eth0")
	f.obstruct(host.KindNextHop, "192.168.1.2/32", "eth0")
	f.snap.Addresses = []host.Address{{Addr: addr("192.168.1.1"), Subnet: netip.MustParsePrefix("192.168.1.0/24"), Link: "eth0"}}
	return f
}

func TestLANNetworksShareOnlyTheGateway(t *testing.T) {
	f := lanFixture(t)
	whole, half := f.expect("192.168.1.0/24", "192.168.1.0/24", onLAN).
		ID, f.expect("192.168.1.0/24,192.168.1.0/25", "192.168.1.0/24,192.168.1.0/25", onLAN).ID
	f.expectAddress("192.168.1.254", state.AddressRequest{Pool: whole, Gateway: true})
	f.expectAddress("192.168.1.254", state.AddressRequest{Pool: half, Gateway: true})
	f.expectAddress("192.168.1.3", state.AddressRequest{Pool: whole})
	f.expectAddress("192.168.1.4", state.AddressRequest{Pool: half})

	f.release(whole)
	_, _, err := f.RequestAddress(state.AddressRequest{Pool: half, Addr: addr("192.168.1.254")})
	f.refused(err, "gateway")
	_, err = f.request("192.168.1.0/25", "allow-overlap=true")
	f.refused(err, "given out", "safe-ipam repair")
}

func TestHostAddressIsForAuxiliaryUseOnly(t *testing.T) {
	f := lanFixture(t)
	id := f.expect("192.168.1.0/24", "192.168.1.0/24", "network-driver=ipvlan").ID
	f.refuseAddress(state.AddressRequest{Pool: id, Addr: addr("192.168.1.1"), Endpoint: true}, "belongs to this host")
	f.now = f.now.Add(time.Hour)
	f.restart()
	f.expectAddress("192.168.1.1", state.AddressRequest{Pool: id, Addr: addr("192.168.1.1")})

	// Once a container has come, no more are asked for.
	f.expectAddress("192.168.1.3", state.AddressRequest{Pool: id})
	f.restart()
	f.refuseAddress(state.AddressRequest{Pool: id, Addr: addr("192.168.1.2")}, "router")
}

func TestHostMovesWithinItsLAN(t *testing.T) {
	f := lanFixture(t)
	id := f.expect("192.168.1.0/24", "192.168.1.0/24", "network-driver=macvlan").ID
	f.snap.Addresses[0].Addr = addr("192.168.1.3")
	f.must(f.Observe(f.snap))
	f.expectAddress("192.168.1.1", state.AddressRequest{Pool: id, Addr: addr("192.168.1.1"), Endpoint: true})
	f.restart()
	f.expectAddress("192.168.1.4", state.AddressRequest{Pool: id})
}
