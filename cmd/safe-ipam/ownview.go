package main

import (
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/routes"
)

// readHost returns this process's own view of the host, in full around the subnets.
func readHost(subnets ...netip.Prefix) (*host.Snapshot, error) {
	return routes.Snapshot(host.Focus{Settings: settings.Parse(nil), Subnets: subnets}, host.Known{})
}

// A widened plugin is also told what this process sees. A managed one cannot read the name
// servers behind systemd-resolved, for one.
type widened struct {
	api.Advisor
	host func() (*host.Snapshot, error) // read once, however many picks there are
}

func widen(plugin api.Advisor) widened {
	return widened{plugin, sync.OnceValues(func() (*host.Snapshot, error) { return readHost() })}
}

func (w widened) Check(pins []api.Pin) ([]api.Verdict, error) {
	subnets := make([]netip.Prefix, len(pins))
	for i, pin := range pins {
		subnet, _ := netip.ParsePrefix(pin.Subnet)
		subnets[i] = subnet.Masked()
	}
	snap, err := readHost(slices.DeleteFunc(slices.Clone(subnets), func(p netip.Prefix) bool { return !p.IsValid() })...)
	if err != nil {
		return nil, err
	}
	pins = slices.Clone(pins)
	for i, pin := range pins {
		pins[i].Seen = slices.DeleteFunc(host.Overlapping(snap.Obstacles, subnets[i]), func(o host.Obstacle) bool {
			// It takes the plugin's records to tell a peer from a container, and its own reading to judge the rest.
			return o.Kind == host.KindPeer || o.Container || o.Sparse || o.Copy || o.Kind == host.KindResolver && slices.Contains(pin.Planned, o.Prefix.Addr())
		})
		pins[i].Seen = pins[i].Seen[:min(len(pins[i].Seen), 16)] // The most telling come first.
	}
	return w.Advisor.Check(pins)
}

func (w widened) Pick(req api.PickRequest) (api.Verdict, error) {
	snap, err := w.host()
	if err != nil {
		return api.Verdict{}, err
	}
	for _, o := range snap.Obstacles {
		if o.Kind == host.KindResolver {
			req.Avoid = append(slices.Clip(req.Avoid), o.Prefix)
		}
	}
	return w.Advisor.Pick(req)
}
