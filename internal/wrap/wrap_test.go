package wrap

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// A nestedHost has its uplink on one subnet.
type nestedHost struct {
	api.Advisor
	uplink netip.Prefix
}

func (nestedHost) Status() (api.Status, error) { return api.Status{}, nil }

func (h nestedHost) Check(pins []ipam.Pin) ([]ipam.Verdict, error) {
	return []ipam.Verdict{
		{Accepted: !h.uplink.Overlaps(netip.MustParsePrefix(pins[0].Subnet)), Code: codes.GatewaySwallowed, Cause: "contains the gateway"},
	}, nil
}

func (h nestedHost) Space() (ipam.Space, error) {
	uplinks := []netip.Prefix{h.uplink}
	return ipam.Space{Pools: settings.Parse(nil).Pools, Used: uplinks, Uplinks: uplinks}, nil
}

func TestWhichFlagsAreAdded(t *testing.T) {
	const (
		guard = "--config-file=" + dockerd.WrapConfigFile
		bip   = " --bip=10.72.0.1/24"
	)
	poolsIn := func(bases ...string) (flags string) {
		for _, base := range append(bases, "192.168.224.0/19") {
			flags += " --default-address-pool=base=" + base + ",size=24"
		}
		return flags
	}
	pool, usual := poolsIn("10.73.0.0/16", "10.74.0.0/16", "10.75.0.0/16", "10.76.0.0/16"), poolsIn("172.18.0.0/16", "172.19.0.0/16",
		"172.20.0.0/16", "172.21.0.0/16")
	for name, c := range map[string]struct{ args, file, uplink, want string }{
		"nothing is given":         {want: guard + bip + pool},
		"the guard is in the file": {file: `{"authorization-plugins": ["safe-ipam-agent"]}`, want: guard + bip + pool},
		"another plugin as a flag": {args: "--authorization-plugin opa", want: "--authorization-plugin=safe-ipam-agent" + bip + pool},
		"another in the file":      {file: `{"authorization-plugins": ["opa"]}`, want: guard + bip + pool},
		"a safe bip":               {args: "--bip=10.9.0.1/24", want: guard + pool},
		"a harmful bip": {
			file: `{"bip": "172.30.0.1/16"}`,
			want: "bip 172.30.0.1/16 is harmful: subnet 172.30.0.0/16 contains the gateway; leave it out",
		},
		"no bridge":               {args: "-b none", want: guard + pool},
		"pools":                   {file: `{"default-address-pools": []}`, want: guard + bip},
		"a setting needs docker0": {args: "--dns 172.17.0.1", want: guard + " --bip=172.17.0.1/16" + usual},
		"or means the uplink":     {args: "--dns 172.17.0.1", uplink: "172.17.0.0/16", want: guard + " --bip=172.16.128.1/24" + usual},
		"an uplink elsewhere":     {uplink: "10.0.0.0/24", want: guard + " --bip=172.17.0.1/16" + usual},
		"only TCP, as a flag":     {args: "-H tcp://0.0.0.0:2375", want: guard + " --host=unix:///var/run/docker.sock" + bip + pool},
		"only TCP, in the file":   {file: `{"hosts": ["tcp://0.0.0.0:2375"]}`, want: "the agent needs a Unix socket"},
		"a bad file":              {file: `{"bip": }`, want: "is not valid JSON at line 1"},
	} {
		config := dockerd.ReadConfig(dockerd.ParseFlags(strings.Fields(c.args)),
			lab.WriteFile(t, filepath.Join(t.TempDir(), "daemon.json"), c.file))
		flags, _, err := guardFlags(config)
		var pools []string
		if err == nil {
			pools, err = poolFlags(config, nestedHost{
				uplink: netip.MustParsePrefix(cmp.Or(c.uplink, "172.30.0.0/16")),
			}, view{namesDockerRange: func() bool { return false }}, t.Logf)
		}
		if err != nil {
			lab.Contains(t, name+": "+err.Error(), c.want)
		} else {
			lab.Equal(t, name, strings.Join(append(flags, pools...), " "), c.want)
		}
	}
}
