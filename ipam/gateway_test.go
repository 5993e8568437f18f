package ipam

import (
	"fmt"
	"net/netip"
	"testing"

	"safe-ipam/ipam/state"
)

func TestTheGatewayIsStoredWithItsSubnet(t *testing.T) {
	const first, second, last = "10.1.0.1", "10.1.0.2", "10.1.0.254"
	for name, c := range map[string]struct {
		// killed has the driver restart between the subnet and the request.
		killed bool
		// asked is the request. Without one, the host is sampled.
		asked *state.AddressRequest
		// got is the answer, writes counts the request's, and stored holds the gateways on the disk.
		got    string
		writes int
		stored string
	}{
		"any gateway":        {asked: &state.AddressRequest{Gateway: true}, got: first, stored: first},
		"the first by value": {asked: &state.AddressRequest{Gateway: true, Addr: addr(first)}, got: first, stored: first},
		"another by value": {
			asked: &state.AddressRequest{Gateway: true, Addr: addr(last)}, got: last, writes: 1, stored: last,
		},
		"a container and no gateway":    {asked: &state.AddressRequest{}, got: first, writes: 1},
		"an auxiliary address likewise": {asked: &state.AddressRequest{Addr: addr(first)}, got: first, writes: 1},
		"no request":                    {writes: 1},
		"a kill, and any gateway":       {killed: true, asked: &state.AddressRequest{Gateway: true}, got: first, stored: first},
		"a kill, and another": {
			killed: true, asked: &state.AddressRequest{Gateway: true, Addr: addr(last)}, got: last, writes: 1, stored: last,
		},
		"a kill, and a container": {killed: true, asked: &state.AddressRequest{}, got: second, writes: 1, stored: first},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, given{pools: "10.1.0.0/24"})
			id := f.expect("10.1.0.0/24", "").ID
			if c.killed {
				f.restart()
			}
			before := f.writes
			if c.asked == nil {
				f.DropGuesses()
				f.must(f.store(nil))
			} else {
				c.asked.Pool = id
				f.expectAddress(c.got, *c.asked)
			}
			var stored netip.Addr
			if c.stored != "" {
				stored = addr(c.stored)
			}
			got := fmt.Sprint(f.writes-before, " writes, and ", f.stored[id.GrantID].Holders[0].Gateway)
			if want := fmt.Sprint(c.writes, " writes, and ", stored); got != want {
				t.Errorf("got %s; want %s", got, want)
			}
		})
	}
}
