package engine_test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"safe-ipam/internal/dockerd"
	"safe-ipam/test/lab"
)

// These are the ways in which a block that looks free can be a bad one.

// addressless returns the flags of a bridge network that has no address on the host.
func addressless(d *lab.Docker) string {
	if isBefore(d, "28") {
		return "--opt com.docker.network.bridge.inhibit_ipv4=true"
	}
	return "--internal --opt com.docker.network.bridge.gateway_mode_ipv4=isolated"
}

// works reports whether a new container on the network gets answers from the host.
func works(d *lab.Docker, network string) bool {
	return d.TryDocker("run --rm --network "+network+" "+lab.Image+" ping -c 2 -W 2 "+lab.HostAddr).Status == 0
}

// advised returns the last command that the log tells the user to run.
func advised(d *lab.Docker, about string) string {
	d.T.Helper()
	d.Daemon.AwaitLog(about)
	found := regexp.MustCompile(regexp.QuoteMeta(about)+`.*?run '([^']*)'`).FindAllStringSubmatch(d.Daemon.Log(), -1)
	if found == nil {
		d.T.Fatalf("the log gives no command about %s", about)
	}
	return found[len(found)-1][1]
}

func TestTunnelThatCapturesThePools(t *testing.T) {
	d, _ := docker(t)
	const room = "pref 5269 to 172.16.0.0/12 lookup main"
	d.IP("route add default dev tailscale0 table 52", "rule add pref 5270 lookup 52", "rule add "+room)
	d.Docker("network create control")
	lab.Equal(t, "the built-in driver's network works", works(d, "control"), true)

	picked := strings.TrimSpace(d.CLI("pick").Stdout)
	lab.Equal(t, "block", d.Network("app", "").String(), picked)
	lab.Equal(t, "our network works", works(d, "app"), true)
	config := lab.JSON[dockerd.Ranges](t, d.CLI("daemon-config").Expect(t, 0))
	for _, p := range []netip.Prefix{config.BIP, config.Pools[0].Base} {
		lab.Equal(t, p.String()+" is where there is room", netip.MustParsePrefix("172.16.0.0/12").Overlaps(p), true)
	}
	d.CLI("check", "--strict", "10.72.0.0/24").Expect(t, 1, "ip rule add to 10.72.0.0/24 lookup main pref 5269")

	d.IP("rule del " + room)
	d.Daemon.AwaitLog("network " + picked + " now collides with the route 0.0.0.0/0 (tailscale0, table 52), which captures")
	const rule = "ip rule add to 10.72.0.0/24 lookup main pref 5269"
	file := lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"), "networks: {new: {ipam: {driver: safe-ipam}}}")
	d.CLI("check", "-f", file).Expect(t, 0, rule)
	d.CLI("pick").Expect(t, 0, rule)
	d.CLI("daemon-config").Expect(t, 0, "ip rule add to 172.18.0.0/16 lookup main pref 5269")
	d.Network("last", "")
	lab.Equal(t, "a captured network works", works(d, "last"), false)
	typed(d, advised(d, "subnet 10.72.0.0/24 lies under"))
	lab.Equal(t, "it works with the rule", works(d, "last"), true)
}

func TestBridgeWithNoAddressInTheWay(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ before, hidden, retry, next string }{
		"one-block":   {"10.72.0.0/24", "10.72.1.0/24", "10.72.2.0/24", "10.72.3.0/24"},
		"many-blocks": {"", "10.72.0.0/16", "10.73.0.0/24", "10.73.1.0/24"},
	} {
		t.Run(name, func(t *testing.T) {
			d, _ := docker(t)
			if c.before != "" {
				d.Network("before", "")
			}
			d.Docker("network create "+addressless(d)+" --subnet "+c.hidden, "hidden")
			d.TryDocker("network create --ipam-driver safe-ipam --ipam-opt key=app app").Expect(t, 1, "overlap")
			for range 2 {
				lab.Equal(t, "block of the key", d.Network("app", "--ipam-opt key=app").String(), c.retry)
				lab.Equal(t, "next block", d.Network("plain", "").String(), c.next)
				d.Docker("network rm app plain")
			}
			if c.before != "" {
				d.Docker("network rm before")
				lab.Equal(t, "block of the earlier network", d.Network("before", "").String(), c.before)
			}
		})
	}
}

func TestOurBridgeWithNoAddressIsNotInTheWay(t *testing.T) {
	d, _ := docker(t)
	d.Network("ours", addressless(d))

	// Under this route the driver's blocks lie in Docker's default pools, and it takes steering to keep the two apart.
	runProtect(d.Host, 0, "--yes", "--no-restart")
	d.IP("route add 10.0.0.0/8 via " + lab.RouterAddr)
	routed := d.Network("routed", addressless(d))
	liesIn(t, routed, "172.22.0.0/15")
	lab.Await(t, "steering", func() bool { return d.SteersAround(routed.String()) })
	for i := range 8 { // As far as 172.25.0.0/16.
		d.Docker(fmt.Sprint("network create builtin", i))
	}
}

func TestPinsKeepTheirPlace(t *testing.T) {
	d, _ := docker(t, "POOLS=172.22.0.0/15")
	d.Network("project", "--subnet 172.22.2.0/24")
	d.Docker("network rm project")
	reconfigure(d, "LOG_LEVEL=debug")
	for i := range 3 {
		d.Network(fmt.Sprint("auto", i), "")
	}
	d.Network("project", "--subnet 172.22.2.0/24")
	d.Docker("network create --subnet 172.22.1.0/24 mailcow")
}

func TestVPNClientThatCopiesRoutes(t *testing.T) {
	t.Parallel()
	for name, where := range map[string]string{"main": "", "own-table": "table 52"} {
		t.Run(name, func(t *testing.T) {
			d, _ := docker(t)
			d.Network("first", "")
			subnet := d.Network("app", "--ipam-opt key=app").String()
			d.Docker("network rm first")
			d.IP("rule add pref 5270 lookup 52", "route prepend 172.17.0.0/16 dev cscotun0 "+where,
				"route prepend "+subnet+" dev cscotun0 "+where)
			lab.Equal(t, "a copied network works", works(d, "app"), false)
			logged := advised(d, "network "+subnet+" now collides")

			for _, f := range diagnose(d, "policy-capture policy-capture") {
				if typed(d, f.Fix...); f.Network == "app" {
					lab.Equal(t, "the log's cure", "sudo "+strings.ReplaceAll(logged, "&& ", "sudo "), strings.Join(f.Fix, " "))
				}
			}
			lab.Equal(t, "both work when cured", works(d, "app") && works(d, "bridge"), true)
			diagnose(d, "")
			d.Daemon.AwaitLog("network " + subnet + " no longer collides")

			// The client notices a while after the bridge has gone.
			d.Docker("network rm app")
			d.AwaitSample(d.Client())
			d.IP("link del cscotun0")
			lab.Omits(t, fmt.Sprint(d.Client().AwaitHint(t, "192.168.1.0/24")), "10.72.", "172.17.")
			lab.Equal(t, "block of the key", d.Network("app", "--ipam-opt key=app").String(), subnet)
		})
	}
}

func TestRoutesThroughItsOwnBridgeHideNothing(t *testing.T) {
	d, _ := docker(t)
	file := lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"),
		"networks: {app: {name: app, ipam: {driver: safe-ipam, config: [{subnet: 10.9.0.0/16}]}}}")
	d.Network("app", "--subnet 10.9.0.0/16")
	via := d.Container("router", "--network app")
	for i := range 40 {
		d.IP(fmt.Sprintf("route add 10.9.%d.0/24 via %s", i+1, via))
	}
	d.CLI("check", "--strict", "-f", file).Expect(t, 0, "ok:")
	d.IP("route add 10.9.200.0/24 via " + lab.RouterAddr)
	d.CLI("check", "-f", file).Expect(t, 1, "the route 10.9.200.0/24 (eth0)")
	d.CLI("doctor").Expect(t, 1, "the route 10.9.200.0/24 (eth0)")
}
