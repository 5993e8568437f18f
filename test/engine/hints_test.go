package engine_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

// talk keeps a connection open from a container to an echo server, and returns a
// function that says whether it still carries data.
func talk(d *lab.Docker, container, addr string) (alive func() bool) {
	d.T.Helper()
	d.Docker("exec --detach "+container+" sh -c", fmt.Sprintf(": >/in; busybox tail -f /in | nc %s %d >/out", addr, lab.EchoPort))
	words := 0
	alive = func() bool {
		words++
		script := `echo "$0" >>/in; for try in $(busybox seq 60); do busybox grep -qx "$0" /out && exit; sleep 0.1; done; exit 1`
		return d.TryDocker("exec "+container+" sh -c", script, fmt.Sprint("word", words)).Status == 0
	}
	lab.Await(d.T, "a connection to "+addr, alive)
	return alive
}

func TestLANBehindTheRouter(t *testing.T) {
	d, router := bareDocker(t, "--default-address-pool", "base=192.168.16.0/20,size=20", "--bip", "172.17.0.1/16")
	d.Install("POOLS=base=192.168.16.0/20,size=20 base=192.168.32.0/20,size=20")
	router.IP("addr add 192.168.17.5 dev lo")
	router.Echo()
	d.Container("client", "")
	alive := talk(d, "client", "192.168.17.5")
	lab.Omits(t, d.Run("ss", "-Htn"), "192.168.17.5")

	d.Client().AwaitHint(t, "192.168.17.0/24")
	lab.Equal(t, "block", d.Network("safe", "").String(), "192.168.32.0/20")
	lab.Equal(t, "connection with safe-ipam", alive(), true)

	d.Docker("network create unsafe")
	lab.Equal(t, "the built-in driver's block", d.Subnet("unsafe").String(), "192.168.16.0/20")
	lab.Equal(t, "connection with the built-in driver", alive(), false)
}

func TestNoFalseAlarms(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ flags, subnet string }{
		"automatic":             {"--ipam-driver safe-ipam", "10.72.0.0/24"},
		"pinned":                {"--ipam-driver safe-ipam --subnet 10.72.5.0/24", "10.72.5.0/24"},
		"built-in":              {"--subnet 10.72.0.0/24", "10.72.0.0/24"},
		"built-in-named-bridge": {"--subnet 10.72.0.0/24 --opt com.docker.network.bridge.name=mine", "10.72.0.0/24"},
	} {
		t.Run(name, func(t *testing.T) {
			d, router := docker(t)
			d.Echo()
			router.Echo()
			traffic := fmt.Sprintf("for to in %s %s; do sleep 999 | nc $to %d & done; wait", lab.HostAddr, lab.Beyond, lab.EchoPort)
			sockets := func() []string { return strings.Fields(d.Run("ss", "-Htn", "state", "established")) }
			for round := range 6 {
				d.Docker("network create " + c.flags + " app")
				lab.Equal(t, fmt.Sprint("subnet in round ", round), d.Subnet("app").String(), c.subnet)
				before := sockets()
				d.Docker("run --detach --name web --network app "+lab.Image+" sh -c", traffic)
				addr := d.Addresses("web")
				lab.Await(t, "a connection to the host", func() bool {
					return slices.ContainsFunc(sockets(), func(end string) bool {
						return strings.HasPrefix(end, addr+":") && !slices.Contains(before, end)
					})
				})
				lab.Equal(t, "the host reaches the container", d.Pings(addr), true)
				if round%2 == 1 { // The host's socket now stays open for good.
					d.Docker("network disconnect app web")
				}
				d.Docker("rm --force web")
				d.Docker("network rm app")

				d.CLI("check", "--strict", c.subnet).Expect(t, 0)
			}

			// The leftovers are still no hints after a restart, and real peers are.
			reconfigure(d, "LOG_LEVEL=info")
			lab.Contains(t, fmt.Sprint(sockets()), strings.TrimSuffix(c.subnet, "0/24")+"2:")
			router.IP("addr add 172.31.5.5 dev lo")
			d.Pings("172.31.5.5")
			lab.Equal(t, "memory", strings.Join(d.Client().AwaitHint(t, "172.31.5.0/24"), " "), "172.31.5.0/24 192.168.1.0/24")
			lab.Equal(t, "automatic block", d.Network("auto", "").String(), "10.72.0.0/24")
			lab.NeverSays(t, d.Daemon.Log(), "collides", "given out, but")
		})
	}
}

func TestPeerTurnsUpWhereANetworkWas(t *testing.T) {
	d, router := docker(t)
	d.Network("app", "--subnet 10.9.0.0/24")
	d.Container("web", "--network app")
	d.Docker("rm --force web")
	d.Docker("network rm app")
	d.IP("route add 10.99.0.0/16 dev tun0")
	d.Client().AwaitHint(t, "10.99.0.0/16")

	router.IP("addr add 10.9.0.2 dev lo")
	router.Echo()
	d.Dial("10.9.0.2")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.9.0.0/24 app").Expect(t, 1, "live peer 10.9.0.2")
}

// A network cannot hide its own container from the host, whoever is asked.
func TestDefaultRouteThroughOwnContainer(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]string{"usual bridge": "", "named bridge": "--opt com.docker.network.bridge.name=vpn0"} {
		t.Run(name, func(t *testing.T) {
			d, _ := docker(t)
			file := lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"),
				"networks: {vpn: {name: vpn, ipam: {driver: safe-ipam, config: [{subnet: 10.9.0.0/24}]}}}")
			d.Network("vpn", "--subnet 10.9.0.0/24 "+flags)
			d.IP("route add default via " + d.Container("gateway", "--network vpn") + " metric 9")

			d.AwaitSample(d.Client())
			lab.NeverSays(t, d.Daemon.Log(), "collides")
			diagnose(d, "")
			d.CLI("check", "--strict", "-f", file).Expect(t, 0, "ok:")
			d.CLI("check", "10.9.0.0/25").Expect(t, 1, "default gateway 10.9.0.2")
		})
	}
}
