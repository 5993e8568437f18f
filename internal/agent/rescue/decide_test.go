package rescue

import (
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

// to returns a destination that a route of the main table takes.
func to(addr, link string, bits int) host.Destination {
	return host.Destination{Addr: netip.MustParseAddr(addr), Link: link, Bits: bits, Table: host.TableMain}
}

func TestDecide(t *testing.T) {
	const isolate, restore, leave = "isolate", "restore", ""
	gateway := func(d host.Destination, strict bool) []host.Gateway {
		return []host.Gateway{{Destination: d, Uplink: "wlan0", Strict: strict}}
	}
	elsewhere := gateway(to("192.168.1.1", "wlan0", 24), false)
	servers := func(all ...host.Destination) host.Egress { return host.Egress{Gateways: elsewhere, NameServers: all} }
	hidden, wouldBeHidden := to("172.18.0.53", "br0", 16), to("172.18.0.53", "wlan0", 0)
	wifi := []host.Address{{Addr: netip.MustParseAddr("172.18.0.50"), Subnet: netip.MustParsePrefix("172.18.0.0/24"), Link: "wlan0"}}
	for name, c := range map[string]struct {
		Site
		// isolated says that the bridge is, and putBack that dockerd has given it its address again.
		isolated, putBack bool
		want              string
	}{
		"it has the gateway's address": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.0.1", "lo", 32), false)}}, want: isolate,
		},
		"a gateway that is on-link": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.1.1", "br0", 16), false)}}, want: leave,
		},
		"that with rp_filter=1": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.1.1", "br0", 16), true)}}, want: isolate,
		},
		"it loses to the LAN's route": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.1.1", "wlan0", 24), true)}}, want: leave,
		},
		"the gateway in use is elsewhere": {Site: Site{Egress: servers()}, want: leave},
		"it hides the only name server":   {Site: Site{Egress: servers(hidden)}, want: isolate},
		"another name server works":       {Site: Site{Egress: servers(hidden, to("9.9.9.9", "wlan0", 0))}, want: leave},
		"the name server is a container":  {Site: Site{Egress: servers(hidden), Servers: []netip.Addr{hidden.Addr}}, want: leave},
		"it may be one":                   {Site: Site{Egress: servers(hidden), ServersUnknown: true}, want: leave},
		"the host serves at the bridge":   {Site: Site{Egress: servers(to("172.18.0.1", "lo", 32))}, want: leave},
		"the host is offline anyway":      {Site: Site{Egress: host.Egress{NameServers: []host.Destination{hidden}}}, want: leave},
		"still on that Wi-Fi": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.0.1", "wlan0", 24), false)}}, isolated: true, want: leave,
		},
		"there, after a restart of dockerd": {
			Site:     Site{Egress: host.Egress{Gateways: gateway(to("172.18.0.1", "lo", 32), false)}},
			isolated: true,
			putBack:  true,
			want:     isolate,
		},
		"between two leases":          {Site: Site{Addresses: wifi}, isolated: true, want: leave},
		"off that Wi-Fi, and offline": {isolated: true, want: restore},
		"on another":                  {Site: Site{Egress: servers()}, isolated: true, want: restore},
		"the LAN's route is still away": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.1.1", "wlan0", 0), true)}}, isolated: true, want: leave,
		},
		"the LAN's route is back": {
			Site: Site{Egress: host.Egress{Gateways: gateway(to("172.18.1.1", "wlan0", 24), true)}}, isolated: true, want: restore,
		},
		"it would hide the name server": {
			Site: Site{Egress: servers(wouldBeHidden), ServersUnknown: true}, isolated: true, want: leave,
		},
		"that has proven to be a container": {
			Site: Site{Egress: servers(wouldBeHidden), Servers: []netip.Addr{hidden.Addr}}, isolated: true, want: restore,
		},
	} {
		b := Bridge{Link: host.Link{Name: "br0"}, Address: netip.MustParsePrefix("172.18.0.1/16"), lacksAddress: c.isolated && !c.putBack}
		if c.isolated {
			b.Withheld = b.Address
		}
		toIsolate, toRestore := c.Decide([]Bridge{b})
		lab.Equal(t, name, strings.Repeat(isolate, len(toIsolate))+strings.Repeat(restore, len(toRestore)), c.want)
	}
}
