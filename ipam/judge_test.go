package ipam

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

func prefixes(list string) []netip.Prefix {
	parsed, err := cidr.ParseList(list)
	if err != nil {
		panic(err)
	}
	return parsed
}

// A host on a LAN, whose default route and one name server are containers on br-app.
func judgedHost() View {
	obstacle := func(kind host.Kind, prefix, link string) host.Obstacle {
		return host.Obstacle{Prefix: prefixes(prefix)[0], Kind: kind, Link: link, Container: link == "br-app"}
	}
	ignored := obstacle(host.KindRoute, "10.6.0.0/16", "tailscale0")
	ignored.Ahead = 5270
	return View{
		Policy: given{exclude: "10.4.0.0/16", allow: "10.3.1.0/24"}.policy(),
		Obstacles: []host.Obstacle{
			obstacle(host.KindInterface, "192.168.1.0/24", "eth0"), obstacle(host.KindGateway, "192.168.1.1", "eth0"),
			obstacle(host.KindInterface, "172.20.0.0/24", "br-app"), obstacle(host.KindGateway, "172.20.0.50", "br-app"),
			obstacle(host.KindResolver, "172.20.0.2", ""), obstacle(host.KindRoute, "10.3.0.0/16", "tun0"),
			obstacle(host.KindPeer, "10.5.0.9", ""), obstacle(host.KindInterface, "fe80::/64", ""),
		},
		Captures: []host.Capture{{Ranges: cidr.SetOf(ignored.Prefix), By: ignored}},
		Grants:   []state.Grant{{ID: whole(prefixes("172.20.0.0/24")[0])}, {ID: whole(prefixes("10.8.0.0/24")[0]), LAN: true}},
		Hints:    []state.Hint{{Prefix: prefixes("10.7.0.0/16")[0]}, {Prefix: prefixes("10.3.0.0/16")[0]}},
	}
}

func TestJudge(t *testing.T) {
	allow, lan, app := map[string]string{"allow-overlap": "true"}, map[string]string{"network-driver": "macvlan"}, prefixes("172.20.0.0/24")
	const swallowed = "gateway-swallowed 192.168.1.1/32 needs a LAN, route-shadowed 192.168.1.0/24 "
	for name, c := range map[string]struct {
		subnets string
		network Network
		want    string
	}{
		"harmless":                {"10.9.0.0/24", Network{}, ""},
		"gateway":                 {"192.168.0.0/16", Network{}, swallowed + "needs overlap"},
		"gateway-allowed":         {"192.168.0.0/16", Network{Options: allow}, swallowed + "lifted"},
		"gateway-as-a-fixed-one":  {"192.168.0.0/16", Network{Fixed: []netip.Addr{addr("192.168.1.1")}}, swallowed + "needs overlap"},
		"lan-by-driver":           {"192.168.1.0/24 10.4.0.0/24 10.8.0.0/24", Network{Driver: "ipvlan"}, ""},
		"lan-by-option":           {"192.168.1.0/24", Network{Options: lan}, ""},
		"driver-beats-the-option": {"192.168.1.0/24", Network{Driver: "bridge", Options: lan}, swallowed + "needs overlap"},
		"bridge-on-a-lan-grant":   {"10.8.0.0/25", Network{}, "subnet-taken 10.8.0.0/24 needs a LAN"},
		"lan-on-a-bridge-grant":   {"172.20.0.128/25", Network{Options: lan}, "subnet-taken 172.20.0.0/24 stands"},
		"route":                   {"10.3.0.0/24", Network{}, "route-shadowed 10.3.0.0/16 needs overlap"},
		"route-by-the-setting":    {"10.3.1.0/24", Network{}, "route-shadowed 10.3.0.0/16 lifted"},
		"route-tolerated":         {"10.3.0.0/24", Network{Tolerated: prefixes("10.3.0.0/16")}, "route-shadowed 10.3.0.0/16 lifted"},
		"excluded":                {"10.4.0.0/24", Network{Options: allow}, "exclude-shadowed 10.4.0.0/16 needs a LAN"},
		"multicast":               {"239.1.0.0/16", Network{Options: lan}, "subnet-unusable 224.0.0.0/4 stands"},
		"link-local":              {"fe80::/64", Network{}, ""},
		"several-subnets": {
			"10.9.0.0/24 10.5.0.0/24 10.6.0.0/24",
			Network{},
			"peer-shadowed 10.5.0.9/32 needs overlap, policy-capture 10.6.0.0/16 lifted",
		},
		"warnings": {
			"10.7.0.0/24 198.51.100.0/24", Network{}, "hint-shadowed 10.7.0.0/16 lifted, subnet-public 198.51.100.0/24 lifted",
		},

		"own-containers": {
			"172.20.0.0/24", Network{Current: app, Bridges: []string{"br-app"}, Fixed: []netip.Addr{addr("172.20.0.2")}}, "",
		},
		"own-containers-unknown": {"172.20.0.0/24", Network{Current: app}, ""},
		"resolver-not-its-own": {
			"172.20.0.0/24", Network{Current: app, Fixed: []netip.Addr{}}, "resolver-shadowed 172.20.0.2/32 needs overlap",
		},
		"leftover-bridge": {
			"172.20.0.128/25", Network{Current: app, Bridges: []string{"br-new"}}, "route-shadowed 172.20.0.0/24 needs overlap",
		},
		"anothers-containers": {"172.20.0.0/24", Network{},
			"gateway-swallowed 172.20.0.50/32 needs a LAN, subnet-taken 172.20.0.0/24 stands, " +
				"route-shadowed 172.20.0.0/24 needs overlap, resolver-shadowed 172.20.0.2/32 needs overlap"},
	} {
		var conflicts []Conflict
		for _, c.network.Subnet = range prefixes(c.subnets) {
			conflicts = append(conflicts, Judge(c.network, judgedHost())...)
		}
		var got []string
		for _, conflict := range conflicts {
			lift := map[Lift]string{LiftNone: "stands", LiftLAN: "needs a LAN", LiftOverlap: "needs overlap"}[conflict.Lift]
			if conflict.Lifted {
				lift = "lifted"
			}
			got = append(got, fmt.Sprint(conflict.Code, " ", conflict.With.Prefix, " ", lift))
		}
		if strings.Join(got, ", ") != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
