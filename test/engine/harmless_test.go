package engine_test

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// The built-in driver accepts all that is here, and no harm comes of it.

// project returns a Compose file of the test data, and a function that runs the
// newest Compose on it.
func project(d *lab.Docker, name string) (file string, compose func(args ...string)) {
	file = lab.CopyFile(d.T, filepath.Join("testdata", name), filepath.Join(d.Dir, "app", "compose.yaml"))
	all := d.Composes()
	command := all[slices.Max(slices.Collect(maps.Keys(all)))]
	return file, func(args ...string) {
		d.T.Helper()
		d.Run(command[0], slices.Concat(command[1:], []string{"-f", file}, args)...)
	}
}

func TestRouterInAMacvlanContainer(t *testing.T) {
	t.Parallel()
	for want, flags := range map[string]string{"192.168.1.254": "--ip 192.168.1.254", "192.168.1.2": ""} {
		t.Run(want, func(t *testing.T) {
			d, _ := docker(t)
			up := func() {
				d.Network("lan", macvlanOnTheLAN+"--opt parent=eth0")
				lab.Equal(t, "address", d.Container("router", "--network lan "+flags), want)
			}
			reached := func() {
				d.IP("neigh flush all") // Docker 29 gives each start a new MAC address.
				lab.Equal(t, "the host reaches its gateway", d.Pings(want), true)
			}
			up()
			d.IP("link add shim link eth0 up type macvlan mode bridge", "addr add 192.168.1.250/32 dev shim",
				"route add "+want+" dev shim", "route replace default via "+want+" dev shim")
			d.Docker("restart router")
			d.AwaitSample(d.Client())
			d.Docker("stop router")
			reconfigure(d, "LOG_LEVEL=debug")
			d.Docker("start router")
			reached()

			d.Docker("rm --force router")
			d.Docker("network rm lan")
			up()
			reached()
		})
	}
}

func TestNameServerInAContainer(t *testing.T) {
	d, _ := docker(t)
	file, compose := project(d, "resolver-in-container.yaml")
	compose("up", "--detach")
	d.SetResolvers("172.20.0.2")
	d.CLI("check", "--strict", "-f", file).Expect(t, 0, "ok:")
	compose("down")
	reconfigure(d, "LOG_LEVEL=debug")
	d.AwaitSample(d.Client())

	d.CLI("check", "--strict", "-f", file).Expect(t, 0, "ok:")
	d.CLIAsNobody("check", "--strict", "-f", file).Expect(t, 2, "ok:", "the installed plugin's settings")
	compose("up", "--detach")
	lab.Equal(t, "the host reaches its name server", d.Pings("172.20.0.2"), true)
	lab.NeverSays(t, d.Daemon.Log(), "collides", "given out, but")

	compose("down")
	d.SetResolvers("172.20.0.2", "172.20.0.53")
	d.CLI("check", "-f", file).Expect(t, 1, "name server 172.20.0.53")
}

func TestDefaultGatewayInAContainer(t *testing.T) {
	d, _ := docker(t)
	file, compose := project(d, "vpn-gateway-container.yaml")
	compose("up", "--detach")
	d.IP("route replace default via 172.20.0.50")
	d.AwaitSample(d.Client())
	d.CLI("check", "--strict", "-f", file).Expect(t, 0, "ok:")
	diagnose(d, "")
	compose("down")
	compose("up", "--detach")
	lab.NeverSays(t, d.Daemon.Log(), "collides", "given out, but")
}

func TestAuxiliaryAddressOnASlowHost(t *testing.T) {
	d, _ := bareDocker(t)
	d.ServeRelayed(func(string) { time.Sleep(100 * time.Millisecond) })
	d.Network("lan", macvlanOnTheLAN+"--opt parent=eth0 --aux-address host="+lab.HostAddr)
	lab.Equal(t, "address", d.Container("web", "--network lan"), "192.168.1.2")
}

func TestIsolatedNetworksUnderAVPN(t *testing.T) {
	d, _ := docker(t, "POOLS=10.72.0.0/16")
	if isBefore(d, "28") {
		t.Skip("this engine has no isolated networks")
	}
	d.IP("route add 0.0.0.0/1 dev tun0")
	for i := range 3 {
		d.Network(fmt.Sprint("isolated", i), addressless(d))
	}
	time.Sleep(9 * time.Second) // The pause is the input: it must not make them look rejected.
	lab.Equal(t, "block", d.Network("plain", "").String(), "10.72.3.0/24")
}

func TestSlicesOfTheHostsIPv6Space(t *testing.T) {
	d, _ := docker(t)
	d.IP("addr add 2001:db8:23:42::1/64 dev eth0 nodad", "addr add 2001:db8:0:e00::1/64 dev lan0 nodad",
		"route add unreachable 2001:db8:0:e00::/56")
	for i, slice := range []string{"2001:db8:23:42:1::/80", "2001:db8:0:e05::/64"} {
		name := fmt.Sprint("app", i)
		d.Network(name, "--ipv6 --subnet "+slice)
		d.Container(name, "--network "+name)
		addr := d.Docker("inspect --format {{range.NetworkSettings.Networks}}{{.GlobalIPv6Address}}{{end}}", name)
		lab.Await(t, "the host to reach "+addr, func() bool { return d.Pings(addr) })
	}
	d.AwaitSample(d.Client())
	diagnose(d, "")
	lab.NeverSays(t, d.Daemon.Log(), "collides", "given out, but")
	d.TryDocker("network create --ipam-driver safe-ipam --ipv6 --subnet 2001:db8:23:42::/80 own").
		Expect(t, 1, "address 2001:db8:23:42::1 (eth0)")
}
