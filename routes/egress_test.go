package routes

import (
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/routes/host"
)

func TestUsedDefaults(t *testing.T) {
	route := func(dst, gateway, link string, table, metric uint32) host.DefaultRoute {
		via, _ := netip.ParseAddr(gateway)
		return host.DefaultRoute{Dst: netip.MustParsePrefix(dst), Gateway: via, Link: link, Table: table, Metric: metric}
	}
	const all, main = "0.0.0.0/0", host.TableMain
	cable, wifi := route(all, "192.168.1.1", "eth0", main, 100), route(all, "172.18.0.1", "wlan0", main, 600)
	for name, c := range map[string]struct {
		more  []host.DefaultRoute
		taken Way
		want  string
	}{
		"a worse metric":     {taken: Way{"eth0", main}, want: "192.168.1.1"},
		"the better is down": {taken: Way{"wlan0", main}, want: "172.18.0.1"},
		"an unused table": {
			more: []host.DefaultRoute{route(all, "172.19.0.1", "eth1", 100, 0)}, taken: Way{"eth0", main}, want: "192.168.1.1",
		},
		"a table in use": {
			more: []host.DefaultRoute{route(all, "172.19.0.1", "eth1", 100, 0)}, taken: Way{"eth1", 100}, want: "172.19.0.1",
		},
		"multipath": {
			more:  []host.DefaultRoute{route(all, "172.19.0.1", "eth1", main, 100)},
			taken: Way{"eth1", main},
			want:  "192.168.1.1 172.19.0.1",
		},
		"openvpn-def1": {
			more:  []host.DefaultRoute{route("0.0.0.0/1", "10.8.0.1", "vpn", main, 0)},
			taken: Way{"vpn", main},
			want:  "10.8.0.1 192.168.1.1",
		},
		"networkmanager-vpn":  {more: []host.DefaultRoute{route(all, "", "tun0", main, 50)}, taken: Way{"tun0", main}, want: "192.168.1.1"},
		"a modem comes first": {more: []host.DefaultRoute{route(all, "", "ppp0", main, 50)}, taken: Way{"ppp0", main}},
	} {
		snap := &host.Snapshot{
			Defaults: append([]host.DefaultRoute{wifi, cable}, c.more...), Links: []host.Link{{Name: "tun0", Tunnel: true}},
		}
		var got []string
		for _, used := range usedDefaults(snap, []wayOut{{Way: c.taken}}) {
			got = append(got, used.Gateway.String())
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %v, want %s", name, got, c.want)
		}
	}
}
