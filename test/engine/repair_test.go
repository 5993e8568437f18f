package engine_test

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

func TestRepairRebuildsEveryKindOfNetwork(t *testing.T) {
	d, _ := docker(t, "ALLOW_OVERLAP=10.21.0.0/16")
	d.IP("link set dev eth1 up", "link set dev eth2 up", "link set dev eth3 up", "route add 10.20.0.0/14 via "+lab.RouterAddr)
	const macvlan = "--driver macvlan --ipam-opt network-driver=macvlan --subnet 192.168.1.0/24 "
	for name, flags := range map[string]string{
		"automatic": "--ipv6",
		"anysize":   "--subnet 0.0.0.0/26",
		"ranged":    "--subnet 10.9.0.0/16 --ip-range 10.9.5.0/24 --gateway 10.9.0.254 --aux-address a=10.9.5.1",
		"named":     "--subnet 10.8.0.0/24 --opt com.docker.network.bridge.name=mine",
		"isolated":  "--subnet 10.6.0.0/24 " + addressless(d),
		"no-ipv6":   "--subnet 10.5.0.0/24 --subnet fd05::/64",
		"allowed":   "--subnet 10.20.0.0/24 --ipam-opt allow-overlap=true",
		"setting":   "--subnet 10.21.0.0/24",
		"gateless":  "--driver macvlan --opt parent=eth2 --subnet 10.4.0.0/24",
		"lan0":      macvlan + "--opt parent=eth0 --gateway 192.168.1.1",
		"lan1":      macvlan + "--opt parent=eth1 --gateway 192.168.1.1",
	} {
		d.Network(name, flags)
		d.Container(name, "--network "+name)
	}
	d.Network("empty", "--subnet 0.0.0.0/27")
	d.Network("empty-isolated", "--subnet 10.3.0.0/24 "+addressless(d))
	d.Network("empty-gateless", "--driver macvlan --opt parent=eth3 --subnet 10.2.0.0/24")
	d.Docker("network create --config-only --ipam-driver safe-ipam --subnet 10.7.0.0/24 config")
	d.CLI("repair").Expect(t, 0, "nothing to change")

	records := func() string {
		d.Docker("plugin disable --force", lab.PluginName)
		s, records, err := store.Open(stateDir(d))
		lab.Must(t, err)
		lab.Must(t, s.Close())
		var lines []string
		for _, p := range records.Grants {
			lines = append(lines, fmt.Sprintln(p.ID, len(p.Holders), p.Gateways(), p.Tolerated, p.LAN, p.Router, p.Reserved))
		}
		for _, l := range records.Leases {
			lines = append(lines, fmt.Sprintln(l.Addr, l.Pool.GrantID, l.Use, l.Held, l.Fixed))
		}
		return strings.Join(lines, "")
	}
	before := records()
	emptyStateDir(d)
	d.Docker("plugin enable", lab.PluginName)
	d.CLI("repair", "--dry-run").Expect(t, 0, "would restore pool")
	lab.Equal(t, "held after a dry run", given(d), "")
	d.CLI("repair").Expect(t, 0, "restore pool")
	d.AwaitSample(d.Client())
	lab.NeverSays(t, d.Daemon.Log(), "collides")
	lab.Equal(t, "records", records(), before)
}

func TestRepairWhileContainersStart(t *testing.T) {
	d, _ := docker(t)
	d.Network("app", "--subnet 10.9.0.0/24")
	var wg sync.WaitGroup
	var done atomic.Bool
	for _, line := range []string{
		"docker run --rm --network app --ip 10.9.0.50 busybox:lab true",
		"docker run --rm --network app busybox:lab true",
		"docker network create --ipam-driver safe-ipam --subnet 10.8.0.0/24 brief && docker network rm brief",
	} {
		wg.Go(func() {
			for !done.Load() {
				if r := d.Try("sh", "-c", line); r.Status != 0 {
					t.Error(r)
				}
			}
		})
	}
	for range 25 {
		if r := d.CLI("repair"); r.Status != 0 || !strings.Contains(r.Stdout, "nothing to change") {
			t.Error(r)
		}
	}
	done.Store(true)
	wg.Wait()
	lab.Equal(t, "held", given(d), "10.9.0.0/24")
	lab.Equal(t, "address", d.Container("web", "--network app"), "10.9.0.2")
}

func TestRepairRefusesAnotherEngine(t *testing.T) {
	d, _ := docker(t)
	d.Network("app", "")
	other := lab.NewHost(t).StartDocker("--host", "unix://"+d.Dir+"/other.sock")
	d.Env = append(d.Env, "DOCKER_HOST=unix://"+d.Dir+"/other.sock")
	d.CLI("repair").Expect(t, 1, "not the plugin's engine")

	other.Install()
	other.Network("app", "")
	d.CLI("repair").Expect(t, 1, "not the plugin's engine")
	lab.Equal(t, "held", given(d), "10.72.0.0/24")
}
