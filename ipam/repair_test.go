package ipam

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

func TestRepair(t *testing.T) {
	prefix := netip.MustParsePrefix
	id := state.PoolID{GrantID: whole(prefix("10.72.0.0/24"))}
	listed := func(inUse ...netip.Addr) []NetworkSubnet {
		return []NetworkSubnet{{Network: "app", Subnet: id.Subnet, Gateway: addr("10.72.0.1"), InUse: inUse}}
	}
	onHost := func(a string) func(*fixture) {
		return func(f *fixture) { f.snap.Addresses = []host.Address{{Addr: addr(a), Subnet: id.Subnet, Link: "br0"}} }
	}
	// Each case starts with a gateway at .1 and a container at .2.
	for name, c := range map[string]struct {
		young     bool
		meanwhile func(*fixture) // after the repair has begun
		engine    RepairRequest
		want      string
	}{
		"in-line":        {engine: RepairRequest{Subnets: listed(addr("10.72.0.2"))}},
		"leaked-pool":    {want: "free pool 10.72.0.0/24"},
		"leaked-address": {engine: RepairRequest{Subnets: listed()}, want: "free address 10.72.0.2 in 10.72.0.0/24"},
		"young-pool":     {young: true, want: "keep pool 10.72.0.0/24"},
		"young-address":  {young: true, engine: RepairRequest{Subnets: listed()}, want: "keep address 10.72.0.2 in 10.72.0.0/24"},
		"pool-on-a-link": {meanwhile: onHost("10.72.0.1"), want: "keep pool 10.72.0.0/24"},
		"address-on-a-link": {
			meanwhile: onHost("10.72.0.2"),
			engine:    RepairRequest{Subnets: listed()},
			want:      "keep address 10.72.0.2 in 10.72.0.0/24",
		},
		"unproven-driver": {engine: RepairRequest{Unsure: []netip.Prefix{id.Subnet}}, want: "keep pool 10.72.0.0/24"},
		"subnet-not-shown": {
			engine: RepairRequest{Subnets: []NetworkSubnet{{Network: "app", Subnet: prefix("0.0.0.0/24")}}},
			want:   "keep pool 0.0.0.0/24, keep pool 10.72.0.0/24",
		},
		"lost-address": {
			engine: RepairRequest{Subnets: listed(addr("10.72.0.2"), addr("10.72.0.7"))},
			want:   "restore address 10.72.0.7 in 10.72.0.0/24",
		},
		"started-meanwhile": {
			meanwhile: func(f *fixture) { f.expectAddress("10.72.0.3", state.AddressRequest{Pool: id}) },
			engine:    RepairRequest{Subnets: listed(addr("10.72.0.2"))},
		},
		"stopped-meanwhile": {
			meanwhile: func(f *fixture) { _, _ = f.ReleaseAddress(id, addr("10.72.0.2")) },
			engine:    RepairRequest{Subnets: listed(addr("10.72.0.2"))},
		},
		"removed-meanwhile": {meanwhile: func(f *fixture) {
			f.release(state.PoolID{GrantID: id.GrantID, Tag: f.stored[id.GrantID].Holders[0].Tag})
		}, engine: RepairRequest{Subnets: listed(addr("10.72.0.2"))}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, given{})
			f.meta.Reconciled = true
			f.restart()
			f.expectAddress("10.72.0.1", state.AddressRequest{Pool: f.expect("10.72.0.0/24", "").ID, Gateway: true})
			f.expectAddress("10.72.0.2", state.AddressRequest{Pool: id})
			if f.now = f.now.Add(9 * time.Second); !c.young {
				f.now = f.now.Add(time.Second)
			}
			c.engine.Token = f.BeginRepair()
			if f.now = f.now.Add(time.Minute); c.meanwhile != nil {
				c.meanwhile(f)
			}

			for _, c.engine.DryRun = range []bool{true, false} {
				writes := f.writes
				steps, err := f.Repair(c.engine, f.snap)
				f.must(err)
				var got []string
				for _, step := range steps {
					what, _, _ := strings.Cut(step.String(), ": ")
					got = append(got, what)
				}
				wantWrite := !c.engine.DryRun && slices.ContainsFunc(steps, repair.Step.Changes)
				if strings.Join(got, ", ") != c.want || (f.writes > writes) != wantWrite {
					t.Errorf("dry run %v: got %v and %d writes, want %s", c.engine.DryRun, steps, f.writes-writes, c.want)
				}
			}
		})
	}
}

func TestRepairDoesNotSpanARestart(t *testing.T) {
	f := newFixture(t, given{})
	token := f.BeginRepair()
	f.restart()
	_, err := f.Repair(RepairRequest{Token: token}, f.snap)
	f.refused(err, "nothing was changed", "again")
}

func TestAnUnattendedRepairWaitsForANetworkInTheMaking(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*fixture, state.PoolID)
		want  repair.Action
	}{
		"slow-engine":      {func(*fixture, state.PoolID) {}, repair.Keep},
		"long-ago":         {func(f *fixture, _ state.PoolID) { f.now = f.now.Add(10 * time.Minute) }, repair.Free},
		"engine-restarted": {func(f *fixture, _ state.PoolID) { f.DockerdStarted() }, repair.Free},
		"driver-restarted": {func(f *fixture, _ state.PoolID) { f.restart() }, repair.Free},
		"had-a-container":  {func(f *fixture, id state.PoolID) { _, _, _ = f.RequestAddress(state.AddressRequest{Pool: id}) }, repair.Free},
	} {
		f := newFixture(t, given{})
		f.now = f.now.Add(time.Second)
		grant, err := f.RequestPool(Request{}, f.snap)
		f.must(err)
		c.event(f, grant.ID)
		f.now = f.now.Add(time.Minute)
		steps, err := f.Repair(RepairRequest{Token: f.BeginRepair(), Unattended: true}, f.snap)
		if f.must(err); len(steps) != 1 || steps[0].Action != c.want {
			t.Errorf("%s: got %v", name, steps)
		}
	}
}
