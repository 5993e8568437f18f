package audit

import (
	"fmt"
	"io/fs"
	"math/big"
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// app returns an audit of a host with one network, on 172.20.0.0/24 with a container at .2.
func app() (*audit, networkSubnet) {
	n := docker.Network{Name: "app", Driver: "bridge", Options: map[string]string{"com.docker.network.bridge.name": "br-app"},
		Subnets: []ipam.NetworkSubnet{
			{
				Network: "app",
				Bridge:  "br-app",
				Subnet:  prefix("172.20.0.0/24"),
				Gateway: addr("172.20.0.1"),
				InUse:   []netip.Addr{addr("172.20.0.2")},
			},
		}}
	n.IPAM.Driver = "safe-ipam"
	return &audit{docker: &docker.Client{}, networks: docker.Networks{n}, snap: &ipam.Snapshot{Snapshot: host.Snapshot{
		Links:     []host.Link{{Name: "eth0"}, {Name: "br-app"}},
		Addresses: []host.Address{{Addr: addr("192.168.1.20"), Link: "eth0"}, {Addr: addr("172.20.0.1"), Link: "br-app", Container: true}},
		Obstacles: []host.Obstacle{{Prefix: n.Subnets[0].Subnet, Kind: host.KindInterface, Link: "br-app", Container: true}},
	}}}, subnetsOf(n)[0]
}

func (a *audit) summary() string {
	var all []string
	for _, f := range a.Findings {
		all = append(all, fmt.Sprint(f.Severity, " ", f.Code))
	}
	return strings.Join(all, ", ")
}

func TestOverlaps(t *testing.T) {
	obstacle := func(kind host.Kind, p, link string) []host.Obstacle {
		return []host.Obstacle{{Prefix: prefix(p), Kind: kind, Link: link}}
	}
	vpn, stranger := obstacle(host.KindRoute, "172.16.0.0/12", "tun0"), addr("172.20.0.99")
	for name, c := range map[string]struct {
		obstacles        []host.Obstacle
		raw              settings.Raw
		peer             evidence
		hinted, noEngine bool
		want             string
	}{
		"healthy": {},
		"gateway": {
			obstacles: append(obstacle(host.KindGateway, "172.20.0.1/32", "eth0"), vpn...),
			want:      "error gateway-swallowed, warning route-shadowed",
		},
		"own-gateway": {obstacles: obstacle(host.KindGateway, "172.20.0.2/32", "br-app")},
		"two-routes":  {obstacles: append(obstacle(host.KindRule, "172.20.0.0/16", ""), vpn...), want: "warning route-shadowed"},
		"allowed":     {obstacles: vpn, raw: settings.Raw{settings.AllowOverlap: "172.20.0.0/16"}, want: "note route-shadowed"},
		"excluded": {
			raw:  settings.Raw{settings.AllowOverlap: "172.20.0.0/16", settings.Exclude: "172.20.0.7"},
			want: "warning exclude-shadowed",
		},
		"resolver":           {obstacles: obstacle(host.KindResolver, "172.20.0.53/32", ""), want: "warning resolver-shadowed"},
		"own-resolver":       {obstacles: obstacle(host.KindResolver, "172.20.0.2/32", "")},
		"resolver-no-engine": {obstacles: obstacle(host.KindResolver, "172.20.0.53/32", ""), noEngine: true},
		"sure-peer": {
			obstacles: vpn, peer: evidence{addr: stranger, weight: sure}, want: "warning route-shadowed, warning peer-shadowed",
		},
		"unsure-peer":      {peer: evidence{addr: stranger}, hinted: true, want: "note peer-shadowed"},
		"hint":             {hinted: true, want: "note hint-shadowed"},
		"unsure-adds-none": {obstacles: vpn, peer: evidence{addr: stranger}, hinted: true, want: "warning route-shadowed"},
	} {
		a, s := app()
		a.snap.Obstacles, a.snap.Policy = append(a.snap.Obstacles, c.obstacles...), settings.Parse(c.raw).Policy()
		if c.hinted {
			a.status.Hints = []state.Hint{{Prefix: prefix("172.20.0.0/16")}}
		}
		if c.noEngine {
			a.docker = nil
		}
		a.egress = &host.Egress{Gateways: []host.Gateway{{Destination: host.Destination{Addr: addr("172.20.0.1")}, Uplink: "eth0"}}}
		a.auditOverlaps(s, c.peer)
		lab.Equal(t, name, a.summary(), c.want)
	}
}

func TestEvidenceOfAHiddenPeer(t *testing.T) {
	here := addr("192.168.1.20")
	for name, c := range map[string]struct{ socket, flow, want string }{
		"container":        {socket: "172.20.0.2", flow: "172.20.0.2", want: "invalid IP false"},
		"elsewhere":        {socket: "10.0.0.9", want: "invalid IP false"},
		"high-address":     {socket: "172.20.0.99", want: "172.20.0.99 true"},
		"former-container": {socket: "172.20.0.3", want: "172.20.0.3 false"},
		"left-by-eth0":     {socket: "172.20.0.3", flow: "172.20.0.4", want: "172.20.0.4 true"},
	} {
		a, s := app()
		found := a.shadowedPeers([]networkSubnet{s}, traffic{
			sockets: func(state routes.TCPState) ([]routes.Socket, error) {
				if state == routes.HalfOpen {
					return nil, nil
				}
				return []routes.Socket{{Local: here, Remote: addr(c.socket)}}, nil
			},
			flows: func(yield func(routes.Flow)) error {
				to, _ := netip.ParseAddr(c.flow)
				yield(routes.Flow{Src: here, Dst: to, ReplySrc: to, ReplyDst: here, Replied: true})
				return nil
			}})[0]
		lab.Equal(t, name, fmt.Sprint(found.addr, found.weight == sure), c.want)
	}
}

func TestPlugin(t *testing.T) {
	for name, c := range map[string]struct {
		installed     []docker.Plugin
		unreachable   error
		findsBareName bool
		want          string
	}{
		"missing":     {nil, fs.ErrNotExist, false, "error plugin-missing"},
		"disabled":    {[]docker.Plugin{{Name: "safe-ipam:v1"}}, fs.ErrNotExist, false, "error plugin-off"},
		"no-socket":   {[]docker.Plugin{{Name: "safe-ipam:v1", Enabled: true}}, fs.ErrNotExist, false, "error plugin-off"},
		"not-root":    {[]docker.Plugin{{Name: "safe-ipam:v1", Enabled: true}}, fs.ErrPermission, false, ""},
		"wrong-alias": {[]docker.Plugin{{Name: "safe-ipam:latest", Enabled: true}}, fs.ErrPermission, false, "error wrong-alias"},
		"alias-works": {[]docker.Plugin{{Name: "safe-ipam:latest", Enabled: true}}, fs.ErrPermission, true, "note wrong-alias"},
	} {
		a, _ := app()
		a.installed, a.unreachable = c.installed, c.unreachable
		a.auditPlugin(func() bool { return c.findsBareName })
		lab.Equal(t, name, a.summary(), c.want)
	}
}

func TestBadSettingIsNamedInTheFix(t *testing.T) {
	a := &audit{installed: []docker.Plugin{{Name: "it's:v1", Settings: settings.Raw{settings.Exclude: "10/8"}}}}
	a.askPlugin(t.Context())
	lab.Must(t, a.readSettings(t.Context()))
	a.auditInstallation(t.Context())
	lab.Equal(t, "findings", a.summary(), "error bad-setting")
	lab.Equal(t, "fix", a.Findings[0].Fix[1], `docker plugin set 'it'\''s:v1' EXCLUDE=`)
}

func TestPoolsAreNearlyFullAtATenth(t *testing.T) {
	for free, want := range map[int64]string{9: "warning pool-nearly-full", 10: ""} {
		a, _ := app()
		a.status.Pools = []ipam.PoolUse{
			{Pool: cidr.NewPool(prefix("10.0.0.0/16")), Given: big.NewInt(90), Free: big.NewInt(free), Remembered: big.NewInt(1)},
		}
		a.auditPools()
		lab.Equal(t, fmt.Sprint(free, " free"), a.summary(), want)
	}
}
