package plugin

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// agentTimeout is how long an agent may be silent before its news no longer counts. It calls after each api.ActivityWait.
const agentTimeout = api.ActivityWait + 10*time.Second

// agentNews holds what the agent has said. Each is nil until it has.
type agentNews struct {
	heard   atomic.Pointer[time.Time]
	news    atomic.Pointer[api.AgentNews]
	foreign atomic.Pointer[[]api.ForeignSubnet]
}

func (n *agentNews) latest() api.AgentNews {
	return *cmp.Or(n.news.Load(), &api.AgentNews{})
}

func (d *Driver) hearAgent(news api.AgentNews) (none api.None, _ error) {
	if before := d.agent.news.Swap(&news); before == nil || !slices.Equal(before.NameServers, news.NameServers) {
		d.sampler.Kick()
	}
	d.agentStartedWith(news.Start)
	d.agent.heard.Store(new(time.Now()))
	return none, nil
}

// alive reports whether there is an agent to keep the news true.
func (n *agentNews) alive() bool {
	heard := n.heard.Load()
	return heard != nil && time.Since(*heard) < agentTimeout
}

// setForeign replaces the list of the subnets of other IPAM drivers' networks.
func (d *Driver) setForeign(subnets []api.ForeignSubnet) (none api.None, _ error) {
	var serving []netip.Addr
	for _, f := range subnets {
		if !f.Subnet.IsValid() {
			return none, errors.New("a network has no subnet in this request, so nothing was changed")
		}
		serving = append(serving, slices.DeleteFunc(f.Serving, func(addr netip.Addr) bool { return !f.Subnet.Contains(addr) })...)
	}
	d.agent.foreign.Store(&subnets)
	return none, d.do(func(a *ipam.Allocator) { a.NoteServing(serving) })
}

// addForeign adds to a snapshot the networks that no address of the host shows, and the names of all.
//
// The list is a moment old, and a network that has just been removed must refuse no
// pin. So one with a bridge counts only while the bridge is there, and one without
// only keeps automatic blocks away.
func (n *agentNews) addForeign(snap *host.Snapshot) {
	snap.BuiltInPools = n.latest().BuiltInPools
	foreign := n.foreign.Load()
	if foreign == nil || !n.alive() {
		return
	}

	exists, shown := map[string]bool{}, map[host.Address]bool{}
	for _, l := range snap.Links {
		exists[l.Name] = true
	}
	for _, own := range snap.Addresses {
		shown[host.Address{Subnet: own.Subnet, Link: own.Link}] = true
	}
	names := map[string]string{}
	for _, f := range *foreign {
		names[f.Bridge] = f.Network
		switch {
		case f.Overlay:
			snap.Overlays = append(snap.Overlays, f.Subnet)
		case f.Bridge == "":
			snap.Bulk = append(snap.Bulk, f.Subnet)
		case exists[f.Bridge] && !shown[host.Address{Subnet: f.Subnet, Link: f.Bridge}]:
			snap.Obstacles = append(snap.Obstacles, host.Obstacle{
				Prefix:    f.Subnet,
				Kind:      host.KindInterface,
				Link:      f.Bridge,
				Container: true,
			})
		}
	}
	for i, o := range snap.Obstacles {
		if o.Container && o.Link != "" {
			snap.Obstacles[i].Network = names[o.Link]
		}
	}
}
