package engine_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/ipam/repair"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// populate starts containers on a network of each driver name, two of them at
// fixed addresses that automatic ones would otherwise take.
func populate(d *lab.Docker, tagged string) {
	d.Network("bare", "--subnet 10.9.0.0/24 --aux-address printer=10.9.0.4")
	d.Docker("network create --ipam-driver " + tagged + " tagged")
	d.Container("fixed1", "--network bare --ip 10.9.0.2")
	d.Container("fixed2", "--network bare --ip 10.9.0.3")
	d.Container("auto1", "--network bare")
	d.Container("auto2", "--network tagged")
}

// allStart starts what populate made, in the worst order, and two more.
func allStart(d *lab.Docker) {
	t := d.T
	t.Helper()
	d.Container("new1", "--network bare")
	d.Container("new2", "--network tagged")
	owners := map[string]string{"10.9.0.1": "the gateway", "10.9.0.4": "the printer", "10.72.0.1": "the gateway"}
	for _, name := range []string{"new1", "new2", "auto1", "auto2", "fixed1", "fixed2"} {
		d.Docker("start", name)
		addr := d.Addresses(name)
		if owner := owners[addr]; owner != "" {
			t.Errorf("%s and %s both have %s", name, owner, addr)
		}
		owners[addr] = name
		lab.Equal(t, name+" reaches beyond the gateway", d.Reaches(name, lab.Beyond), true)
	}
	lab.Equal(t, "fixed addresses", owners["10.9.0.2"]+" "+owners["10.9.0.3"], "fixed1 fixed2")
	lab.Equal(t, "next block", d.Network("another", "").String(), "10.72.1.0/24")
}

func TestLifeCycle(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		flags []string
		event func(*lab.Docker)
	}{
		"daemon-restart": {nil, func(d *lab.Docker) { d.Restart(syscall.SIGTERM) }},
		"daemon-killed":  {nil, func(d *lab.Docker) { d.Restart(syscall.SIGKILL) }},
		"live-restore": {[]string{"--live-restore"}, func(d *lab.Docker) {
			d.Restart(syscall.SIGTERM)
			lab.Equal(d.T, "running containers", len(strings.Fields(d.Docker("ps -q"))), 4)
		}},
		"plugin-restart": {nil, func(d *lab.Docker) { reconfigure(d, "LOG_LEVEL=debug") }},
		"plugin-killed": {nil, func(d *lab.Docker) {
			pid := d.Run("busybox", "pidof", "safe-ipam")
			d.Run("sh", "-c", "kill -9 "+pid)
			lab.Await(d.T, "Docker to restart the plugin", func() bool { return strings.Count(d.Daemon.Log(), "msg=listening") == 2 })
		}},
		"reinstall": {nil, func(d *lab.Docker) {
			d.Docker("stop fixed2")
			d.Docker("plugin rm --force", lab.PluginName)
			lab.Await(d.T, "a new installation", func() bool {
				return d.TryDocker("plugin create", lab.PluginName, lab.PluginDir(d.T)).Status == 0
			})
			d.Docker("plugin enable", lab.PluginName)
			d.TryDocker("run --rm --network bare "+lab.Image+" true").Expect(d.T, 125, "safe-ipam repair")
			d.CLI("repair").Expect(d.T, 0, "restore pool 10.9.0.0/24", "10.9.0.1 in 10.9.0.0/24: it is the gateway", "10.9.0.4",
				"restore pool 10.72.0.0/24")
			d.CLI("repair").Expect(d.T, 0, "nothing to change")
		}},
		"damaged-state": {nil, func(d *lab.Docker) {
			d.Docker("plugin disable --force", lab.PluginName)
			lab.Must(d.T, os.Truncate(filepath.Join(stateDir(d), store.FileName), 9000))
			d.Docker("plugin enable", lab.PluginName)
			d.TryDocker("run --rm --network bare "+lab.Image+" true").Expect(d.T, 125, "damaged", "safe-ipam repair")
			d.CLI("repair").Expect(d.T, 0, "restore pool 10.9.0.0/24")
			status, err := d.Client().Status()
			lab.Must(d.T, err)
			lab.Equal(d.T, "problem after the repair", status.BadState, "")
		}},
		"lost-release": {nil, func(d *lab.Docker) {
			d.Network("doomed", "--subnet 10.8.0.0/24")
			d.Docker("plugin disable --force", lab.PluginName)
			stopped := d.Start(d.Command("docker", "stop", "fixed1"))
			d.Docker("network rm doomed")
			lab.Await(d.T, "the stop", stopped.Exited)
			d.Docker("plugin enable", lab.PluginName)

			d.TryDocker("start fixed1").Expect(d.T, 1, "already in use", "safe-ipam repair")
			d.CLI("repair", "--dry-run").Expect(d.T, 0, "would free address 10.9.0.2", "would free pool 10.8.0.0/24")
			d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.8.0.0/24 doomed").Expect(d.T, 1, "safe-ipam repair")
			result := lab.JSON[struct{ Steps []repair.Step }](d.T, d.CLI("repair", "--json").Expect(d.T, 0))
			lab.Equal(d.T, "steps", fmt.Sprint(result.Steps),
				"[free pool 10.8.0.0/24: no network has it free address 10.9.0.2 in 10.9.0.0/24: no container has it]")
			d.Network("doomed", "--subnet 10.8.0.0/24")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			d, _ := bareDocker(t, c.flags...)
			d.Install()
			populate(d, lab.PluginName)
			c.event(d)
			allStart(d)
		})
	}
}

func TestUpgradeFromARegistry(t *testing.T) {
	d, _ := bareDocker(t)
	registry, newer := d.StartRegistry(), lab.PluginDir(t)
	lab.WriteFile(t, filepath.Join(newer, "rootfs", "newer"), "")
	publish(d, registry+"/safe-ipam:old", lab.PluginDir(t))
	publish(d, registry+"/safe-ipam:new", newer)
	d.Docker("plugin install --grant-all-permissions --alias safe-ipam:v1", registry+"/safe-ipam:old", "EXCLUDE=10.5.0.0/16")
	populate(d, lab.PluginName)

	d.Docker("plugin disable --force safe-ipam:v1")
	d.Docker("plugin upgrade --grant-all-permissions --skip-remote-check safe-ipam:v1", registry+"/safe-ipam:new")
	d.Docker("plugin enable safe-ipam:v1")
	d.Run("test", "-e", filepath.Join(stateDir(d), "..", "rootfs", "newer"))
	allStart(d)
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.5.0.0/24 excluded").Expect(t, 1, "EXCLUDE")
}

func TestReboot(t *testing.T) {
	t.Parallel()
	for _, managed := range []bool{true, false} {
		t.Run(fmt.Sprint("managed=", managed), func(t *testing.T) {
			d, router := bareDocker(t)
			if managed {
				d.Install()
				populate(d, lab.PluginName)
			} else {
				// Only a host process sees the new boot id, so only here is a release lost too.
				p := d.Serve()
				populate(d, "safe-ipam")
				d.Docker("stop fixed1")
				_, err := p.RequestAddress("10.9.0.0/24", "10.9.0.2")
				lab.Must(t, err)
			}
			d.Docker("update --restart always auto1 fixed2")

			router.PowerOff()
			d.Reboot()
			if d.Connect(); !managed {
				d.Serve()
			}
			d.StartDaemon()
			lab.Await(t, "containers to restart", func() bool { return len(strings.Fields(d.Docker("ps -q"))) == 2 })
			allStart(d)
		})
	}
}

func TestChangedPools(t *testing.T) {
	d, _ := docker(t, "POOLS=10.100.0.0/16")
	reconfigure(d, "POOLS=10.200.0.0/16")
	lab.Equal(t, "block after a change with no networks", d.Network("old", "").String(), "10.200.0.0/24")
	d.Network("keyed", "--ipam-opt key=db")
	d.Docker("network rm keyed")
	d.Container("ca", "--network old")

	reconfigure(d, "POOLS=172.24.0.0/33")
	d.TryDocker("network create --ipam-driver safe-ipam new").Expect(t, 1, "POOLS", "172.24.0.0/33", "docker plugin set")
	lab.Equal(t, "address under a bad setting", d.Container("cb", "--network old"), "10.200.0.3")

	reconfigure(d, "POOLS=172.24.0.0/16")
	lab.Equal(t, "address in the old network", d.Container("cc", "--network old"), "10.200.0.4")
	lab.Equal(t, "new block", d.Network("new", "").String(), "172.24.0.0/24")
	lab.Equal(t, "new block for an old key", d.Network("keyed", "--ipam-opt key=db").String(), "172.24.1.0/24")
	for _, path := range []string{d.Socket(), stateDir(d), filepath.Join(stateDir(d), store.FileName)} {
		info, err := os.Stat(path)
		lab.Must(t, err)
		lab.Equal(t, "others' access to "+path, info.Mode()&0o077, 0)
	}
}
