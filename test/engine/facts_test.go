package engine_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

func TestNameServersBehindAStub(t *testing.T) {
	d, _ := bareDocker(t)
	d.SetResolvers("127.0.0.53")
	upstream := func(server string) {
		lab.WriteFile(t, d.Path("/run/systemd/resolve/resolv.conf"), "nameserver "+server)
	}
	upstream("10.53.0.53")
	d.Guard()
	for _, driver := range []string{"safe-ipam", "default"} {
		d.TryDocker("network create --subnet 10.53.0.0/24 --ipam-driver "+driver+" app").Expect(t, 1, "the name server 10.53.0.53")
	}
	upstream("10.54.0.53")
	lab.Await(t, "the driver to hear of a change", func() bool {
		status, _ := d.Client().Status()
		return slices.Contains(host.Prefixes(status.Obstacles), netip.MustParsePrefix("10.54.0.53/32"))
	})
	d.Network("app", "--subnet 10.53.0.0/24")
}

func TestGuardKeepsExclude(t *testing.T) {
	d, _ := bareDocker(t)
	d.Guard()
	refuses := func(subnet string) {
		t.Helper()
		d.TryDocker("network create --subnet "+subnet+" app").Expect(t, 1, "EXCLUDE marks as in use")
	}
	d.CLI("set", "EXCLUDE=10.20.0.0/16", "METRICS=127.0.0.1:9477").Expect(t, 0)
	d.Daemon.AwaitLog("serving metrics") // So the agent has heard.
	d.Docker("plugin disable --force", lab.PluginName)
	d.Restart(syscall.SIGTERM)
	refuses("10.20.1.0/24")
	d.CLI("check", "10.20.1.0/24").Expect(t, 1, "EXCLUDE marks as in use")

	d.Docker("plugin set "+lab.PluginName, "EXCLUDE=10.30.0.0/16,10.40.0.0/61")
	d.Docker("plugin enable", lab.PluginName)
	refuses("10.30.1.0/24")
	paste(d, diagnose(d, "bad-setting")[0])
	diagnose(d, "")
	refuses("10.30.1.0/24")
}

func TestDoctorSaysWhenDockerHasNoBlockLeft(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{
		"default": "{}", "configured": `{"default-address-pools": [{"base": "10.99.0.0/22", "size": 24}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			parallel(t)
			h := lab.NewHost(t)
			h.Connect()
			h.IP("route add 172.20.0.0/14 dev tun0", "route add 172.24.0.0/13 dev tun0", "route add 192.168.0.0/16 dev tun0")
			setDaemonJSON(h, config)
			d := h.StartDocker()
			diagnose(d, "")
			for i := 0; d.TryDocker("network create", fmt.Sprint("net", i)).Status == 0; i++ {
				if i == 4 {
					t.Fatal("the pools have not ended")
				}
			}
			paste(d, diagnose(d, "engine-pools-exhausted")[0])
			d.Docker("network create last")
		})
	}
}

func TestDocker0UnderLiveRestore(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	lab.WriteFile(t, h.Path(lab.DaemonJSON), `{"live-restore": true}`)
	d := h.StartDocker(h.StartContainerd())
	d.InstallBoth("--exclude", "172.17.0.0/16")
	d.Container("web", "")
	d.Docker("network create --subnet 192.168.16.0/21 app")
	collision := diagnose(d, "exclude-shadowed")[0]
	d.CLI("daemon-config", "--merge", lab.DaemonJSON, "--write").Expect(t, 0)

	// That has promised a block to docker0, which nothing else may take.
	d.CLI("move", "app").Expect(t, 0)
	d.CLI("move", "--subnet", "172.16.128.0/24", "app").Expect(t, 1, "next start")
	d.Network("ours", "")

	paste(d, collision)
	diagnose(d, "")
	lab.Equal(t, "the container", d.Addresses("web"), "172.16.128.2")

	taken := d.Subnet("app").Addr().Next()
	setDaemonJSON(h, strings.Replace(daemonJSON(d), "172.16.128.1/", taken.String()+"/", 1))
	paste(d, diagnose(d, "bad-daemon-config")[0])
	diagnose(d, "")
}
