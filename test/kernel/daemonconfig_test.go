package kernel_test

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

func TestDaemonConfigChangesOnlyWhatCollides(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 172.17.0.0/16 via 192.168.1.1", "route add 10.201.0.0/24 via 192.168.1.1")
	const (
		safe, colliding = `{"base":"10.200.0.0/16","size":26}`, `{"base":"10.201.0.0/16","size":26}`
		pools           = `"default-address-pools":[` + safe + `]`
		oldBIP, newBIP  = `"bip":"172.17.0.1/16"`, `"bip":"172.16.128.1/24"`
		usual           = `"default-address-pools":[{"base":"172.18.0.0/16","size":24},{"base":"172.19.0.0/16","size":24},` +
			`{"base":"172.20.0.0/16","size":24},{"base":"172.21.0.0/16","size":24},{"base":"192.168.224.0/19","size":24}]`
	)
	for _, c := range []struct {
		before, after string // With no after, the file must stay as it is.
		status        int
		says          string
	}{
		{`"bip":"10.9.0.1/24","dns":["10.9.0.1"],"fixed-cidr":"10.9.0.0/25",` + pools, "", 0, "need no change"},
		{`"bridge":"none",` + pools, "", 0, "need no change"},
		{`"bridge":"none"`, `"bridge":"none",` + usual, 0, "default-address-pools becomes"},
		{
			oldBIP + "," + pools,
			newBIP + "," + pools,
			0,
			"bip becomes 172.16.128.1/24, because subnet 172.17.0.0/16 overlaps the route 172.17.0.0/16",
		},
		{
			newBIP + `,"default-address-pools":[` + colliding + "," + safe + "]",
			newBIP + "," + pools,
			0,
			"pool 10.201.0.0/16 is taken out, because",
		},
		{oldBIP + `,"metrics-addr":"172.17.0.1:9323","host-gateway-ip":"172.17.0.1","dns":["172.17.0.10"],"insecure-registries":["172.17.0.1/16"],` + pools,
			newBIP + `,"metrics-addr":"172.16.128.1:9323","host-gateway-ip":"172.16.128.1","dns":["172.17.0.10"],"insecure-registries":["172.17.0.1/16"],` + pools, 0, "metrics-addr follows docker0"},
		{
			oldBIP + `,"hosts":["tcp://172.17.0.1:2375"],` + pools,
			newBIP + `,"hosts":["tcp://172.16.128.1:2375"],` + pools,
			0,
			"hosts follows docker0",
		},
		{oldBIP + `,"dns":["172.17.0.1"]`, "", 2, `names in "dns"; have whatever listens there listen on 172.16.128.1 too`},
		{oldBIP + `,"registry-mirrors":["http://172.17.0.1/"]`, "", 2, `names in "registry-mirrors"`},
		{`"bridge":"br0"`, `"bridge":"br0",` + usual, 0, "default-address-pools becomes"},
		{`"default-gateway":"172.17.0.254"`, "", 2, `sets "default-gateway"`},
		{`"bip":"docker0"`, "", 2, "is not an IPv4 address with a prefix length"},
		{`"default-address-pools":"10.0.0.0/8"`, "", 2, "other than a list of pools"},
	} {
		path := lab.WriteFile(t, filepath.Join(lab.TempDir(t), "daemon.json"), "{"+c.before+"}")
		h.CLI("daemon-config", "--merge", path, "--write").Expect(t, c.status, c.says)
		if c.status == 0 {
			h.CLI("daemon-config", "--merge", path, "--write").Expect(t, 0, "need no change")
		}
		content, err := os.ReadFile(path)
		lab.Must(t, err)
		lab.Equal(t, c.before, strings.Join(strings.Fields(string(content)), ""), "{"+cmp.Or(c.after, c.before)+"}")
	}
}

func TestDaemonConfigWarnsOfAHostWithNoUplink(t *testing.T) {
	const warning = "no uplink yet"
	lab.NewHost(t).CLI("daemon-config").Expect(t, 0, warning)
	lab.NeverSays(t, lanHost(t).CLI("daemon-config").String(), warning)
}
