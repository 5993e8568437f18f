package guard

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"testing"

	"github.com/docker/go-plugins-helpers/authorization"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/steering"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// asks returns what the guard puts to the driver about a create, and its answer to dockerd
// when the driver gives the verdict. dockerd has a bridge network and an overlay.
func asks(t *testing.T, uri, body string, verdict ipam.Verdict) (question, refusal string) {
	socket := lab.ServeSocket(t, lab.FakeEngine{Networks: []string{
		`{"Id": "1", "Name": "old", "Driver": "bridge", "IPAM": {"Config": [{"Subnet": "172.18.0.0/16"}]}}`,
		`{"Id": "2", "Name": "mesh", "Driver": "overlay", "Scope": "swarm", "IPAM": {"Config": [{"Subnet": "10.0.1.0/24"}]}}`,
		`{"Id": "3", "Name": "config", "ConfigOnly": true, "IPAM": {"Config": [{"Subnet": "10.5.0.0/24"}]}}`,
	}})
	log := logrus.New()
	log.SetOutput(io.Discard)
	engine := docker.NewClient(docker.NewTarget().At(socket))
	// These routes know of none on the host, and no verdict here adds any.
	g := New(Config{Engine: engine, Pools: &docker.PoolCache{Engine: engine}, Routes: &steering.Routes{}, Log: log})
	g.cfg.Authorize = func(_ context.Context, req ipam.ForeignRequest) (api.Ruling, error) {
		for _, pin := range req.Pins {
			question += fmt.Sprint("pin ", pin.Subnet, " ", pin.Options, pin.Others)
		}
		if auto := req.Automatic; auto != nil {
			question += fmt.Sprint("automatic /", auto.Size, " beside ", auto.Taken)
		}
		return api.Ruling{Verdict: verdict}, nil
	}
	refusal = g.before(&authorization.Request{RequestMethod: http.MethodPost, RequestURI: uri, RequestBody: []byte(body)})
	return question, refusal
}

func TestWhichCreatesAreJudged(t *testing.T) {
	const pin, automatic = `"IPAM": {"Config": [{"Subnet": "10.9.0.1/24"}]}`, "automatic /0 beside [172.18.0.0/16]"
	for name, c := range map[string]struct{ body, want string }{
		"plain":                {`"Name": "app"`, automatic},
		"any block of a size":  {`"IPAM": {"Config": [{"Subnet": "0.0.0.0/26"}]}`, "automatic /26 beside [172.18.0.0/16]"},
		"pinned":               {pin, "pin 10.9.0.0/24 map[] []"},
		"allowed by its label": {pin + `, "Labels": {"safe-ipam.allow-overlap": "true"}`, "pin 10.9.0.0/24 map[allow-overlap:true] []"},
		"only IPv6 is pinned": {
			`"EnableIPv6": true, "IPAM": {"Config": [{"Subnet": "fd09::/64"}]}`, "pin fd09::/64 map[] []" + automatic,
		},
		"IPv6 is off":          {`"IPAM": {"Config": [{"Subnet": "fd09::/64"}]}`, automatic},
		"from a configuration": {`"ConfigFrom": {"Network": "config"}`, "pin 10.5.0.0/24 map[] []"},
		"a pinned overlay":     {pin + `, "Driver": "overlay"`, "pin 10.9.0.0/24 map[] [10.0.1.0/24]"},
		"our automatic overlay": {
			`"Driver": "overlay", "IPAM": {"Driver": "safe-ipam:v1", "Options": {"size": "26"}}`, "pin  map[size:26] [10.0.1.0/24]",
		},
		"Swarm's own overlay":  {`"Driver": "overlay"`, ""},
		"the driver's":         {`"IPAM": {"Driver": "safe-ipam", "Config": [{"Subnet": "10.9.0.0/24"}]}`, ""},
		"macvlan":              {pin + `, "Driver": "macvlan"`, ""},
		"no address":           {pin + `, "Options": {"com.docker.network.bridge.inhibit_ipv4": "true"}`, ""},
		"a name that is taken": {pin + `, "Name": "old"`, ""},
		"not JSON":             {`"Name": `, ""},
	} {
		question, refusal := asks(t, "/v1.44/networks/create", "{"+c.body+"}", ipam.Verdict{Accepted: true})
		lab.Equal(t, name, question+refusal, c.want)
	}
	question, _ := asks(t, "/v1.44/volumes/create", "{"+pin+"}", ipam.Verdict{})
	lab.Equal(t, "another call", question, "")
}

func TestWhichRefusalsAreLeftToTheEngine(t *testing.T) {
	for name, c := range map[string]struct {
		body, subnet string
		code         codes.Code
		want         string
	}{
		"a route": {
			`{"Name": "my app", "IPAM": {"Config": [{"Subnet": "10.9.0.0/24"}]}}`,
			"10.9.0.0/24",
			codes.RouteShadowed,
			"network 'my app': no",
		},
		"another bridge": {
			`{"Name": "app", "IPAM": {"Config": [{"Subnet": "172.18.0.0/24"}]}}`, "172.18.0.0/24", codes.RouteShadowed, "",
		},
		"a gateway on that": {
			`{"Name": "app", "IPAM": {"Config": [{"Subnet": "172.18.0.0/24"}]}}`,
			"172.18.0.0/24",
			codes.GatewaySwallowed,
			"network app: no",
		},
		"no block":                {`{"Name": "app"}`, "", codes.NoBlock, "network app: no"},
		"no block, body withheld": {"", "", codes.NoBlock, ""},
	} {
		subnet, _ := netip.ParsePrefix(c.subnet)
		_, refusal := asks(t, "/networks/create", c.body, ipam.Verdict{Refusal: "no", Code: c.code, Subnet: subnet})
		lab.Equal(t, name, refusal, c.want)
	}
}

func TestWhatTheSecondLookSkips(t *testing.T) {
	prefix := netip.MustParsePrefix
	steered := left([]cidr.Pool{{Base: prefix("10.200.0.0/16"), Size: 24}}, []netip.Prefix{prefix("10.200.0.0/18")})
	for subnet, want := range map[string]string{
		"10.9.0.0/24":    "true true",
		"10.200.64.0/24": "true false",
		"10.200.1.0/24":  "false false",
		"10.8.0.0/24":    "false false",
	} {
		pins := []netip.Prefix{prefix("10.9.0.0/24")}
		lab.Equal(t, subnet,
			fmt.Sprint(approval{pins, steered, true}.covers(prefix(subnet)), approval{pins, steered, false}.covers(prefix(subnet))), want)
	}
}
