package engine_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/move"
	"safe-ipam/test/lab"
)

// inspection returns all that dockerd says of its networks and containers, but for ids of
// networks and endpoints, and addresses. A restart would show in it.
func inspection(d *lab.Docker) string {
	d.T.Helper()
	all := lab.JSON[[]map[string]any](d.T, d.TryDocker("network inspect", strings.Fields(d.Docker("network ls --format {{.Name}}"))...))
	for _, network := range all {
		maps.DeleteFunc(network, func(key string, _ any) bool { return key == "Id" || key == "Created" || key == "Status" })
	}
	all = append(all,
		lab.JSON[[]map[string]any](d.T, d.TryDocker("inspect", slices.Sorted(strings.FieldsSeq(d.Docker("ps --all --quiet")))...))...)
	content, err := json.MarshalIndent(all, "", " ")
	lab.Must(d.T, err)
	return regexp.MustCompile(
		`"(NetworkID|EndpointID|MacAddress|Subnet|IPRange|\w*Gateway|(?:Global)?IP(?:v\d)?Address|IPPrefixLen)": ("[^"]+"|[1-9]\d*)`).
		ReplaceAllString(string(content), "$1")
}

// unchanged fails at the first line in which two inspections differ, unless it has a key to ignore.
func unchanged(d *lab.Docker, before string, ignore ...string) {
	d.T.Helper()
	lines := func(s string) []string {
		return slices.DeleteFunc(strings.Split(s, "\n"), func(line string) bool {
			return slices.Contains(ignore, strings.Trim(line, " ,"))
		})
	}
	was, is := lines(before), lines(inspection(d))
	for i := range max(len(was), len(is)) {
		if i >= min(len(was), len(is)) || was[i] != is[i] {
			around := func(lines []string) string { return strings.Join(lines[max(i-8, 0):min(i+5, len(lines))], "\n") }
			d.T.Fatalf("inspect had\n%s\nand has\n%s", around(was), around(is))
		}
	}
}

// moved runs the command, and returns its results.
func moved(d *lab.Docker, status int, args ...string) []move.Result {
	d.T.Helper()
	return lab.JSON[struct{ Moves []move.Result }](d.T, d.CLI(append([]string{"move", "--json"}, args...)...).Expect(d.T, status)).Moves
}

// echoes reports whether a port of the host leads to a container that runs echoServer.
func echoes(from *lab.Host, port int) bool {
	return strings.Contains(from.Try("sh", "-c", fmt.Sprintf("busybox nc -w 3 %s %d </dev/null", lab.HostAddr, port)).Stdout, "hello")
}

const echoServer = `[nc, -ll, -p, "80", -e, sh, -c, "echo hello"]`

// composed writes a Compose file, and returns what runs Compose on it.
func composed(d *lab.Docker, compose []string, name, content string) func(args ...string) lab.Result {
	file := lab.WriteFile(d.T, filepath.Join(d.Dir, name, "docker-compose.yml"), content)
	return func(args ...string) lab.Result {
		d.T.Helper()
		return d.Try(compose[0], slices.Concat(compose[1:], []string{"-f", file}, args)...).Expect(d.T, 0)
	}
}

func TestMoveComposeProjects(t *testing.T) {
	d, router := docker(t)
	service := func(name, more string) string {
		return fmt.Sprintf("  %s: {image: %q, container_name: %[1]s, stop_signal: SIGKILL, command: %[3]s, %[4]s}\n", name, lab.Image,
			echoServer, more)
	}
	const shared = "  shared: {external: true}\n"
	shop := "services:\n" +
		service("web", `ports: ["8080:80"], links: ["db:database"], networks: {default: {aliases: [www]}, shared: {aliases: [shop]}}`) +
		service("db", `ports: ["8081:80"]`) + service("idle", `networks: {default: {aliases: [spare]}}`) +
		"networks:\n  default: {labels: {team: a}, driver_opts: {com.docker.network.driver.mtu: '1400'}}\n" + shared
	blog := "services:\n" + service("blog", `ports: ["8082:80"], networks: [shared]`) + "networks:\n" + shared

	for version, compose := range d.Composes() {
		t.Log("Compose", version)
		d.Docker("network create --attachable --label owner=ops shared")
		projects := []func(...string) lab.Result{composed(d, compose, "shop", shop), composed(d, compose, "blog", blog)}
		for _, run := range projects {
			run("up", "-d")
		}
		d.Docker("stop idle")
		vpn := []string{"172.18.0.0/15 dev tun0", "172.20.0.0/14 dev tun0"}
		d.IP("route add "+vpn[0], "route add "+vpn[1])
		before, ids, old := inspection(d), d.Docker("ps --all --quiet"), d.Subnet("shared")

		d.CLI("move", "--colliding", "--dry-run").
			Expect(t, 0, "network shared: would move from "+old.String()+" to 172.24.0.0/24, with 2 containers",
				"/16 to 172.24.1.0/24, with 3 containers")
		lab.Equal(t, "after a dry run", d.Subnet("shared"), old)
		lab.NeverSays(t, d.CLI("move", "--colliding").Expect(t, 0, "network shared: moved", "network shop_default: moved").String(), "pin")
		unchanged(d, before)
		diagnose(d, "")
		for _, port := range []int{8080, 8081, 8082} {
			lab.Equal(t, fmt.Sprint("port ", port), echoes(router, port), true)
		}
		for _, pair := range [][2]string{
			{"web", "db"}, {"web", "database"}, {"db", "www"}, {"blog", "shop"}, {"web", "blog"}, {"db", lab.Beyond},
		} {
			lab.Equal(t, fmt.Sprint(pair), d.Reaches(pair[0], pair[1]), true)
		}
		started := d.Docker("inspect --format {{.State.StartedAt}} web db blog")
		for _, run := range projects {
			run("up", "-d")
		}
		lab.Equal(t, "containers after up", d.Docker("ps --all --quiet"), ids)
		lab.Equal(t, "their starts", d.Docker("inspect --format {{.State.StartedAt}} web db blog"), started)
		lab.Equal(t, "the one that was stopped", d.Reaches("web", "spare"), true)
		for _, run := range projects {
			run("down")
		}
		d.Docker("network rm shared")
		d.IP("route del "+vpn[0], "route del "+vpn[1])
	}
}

func TestMoveNamesAPinThatWouldComeBack(t *testing.T) {
	d, _ := bareDocker(t)
	lab.WriteFile(t, filepath.Join(d.Dir, "pinned", ".env"), "NET=10.9.0.0/24\n")
	for _, compose := range d.Composes() {
		run := composed(d, compose, "pinned", "services: {web: {image: '"+lab.Image+"', stop_signal: SIGKILL, command: [sleep, '999']}}\n"+
			"networks: {default: {ipam: {config: [{subnet: $NET}]}}}")
		run("up", "-d")
		d.CLI("move", "pinned_default").Expect(t, 0, "pinned/docker-compose.yml pins 10.9.0.0/24", "make it 10.72.0.0/24")
		run("down")
	}
	d.Docker("network create --label com.docker.compose.project=gone gone_default")
	d.CLI("move", "gone_default").Expect(t, 0, "project gone cannot be read; if one pins")
}

func TestMoveDualStack(t *testing.T) {
	t.Parallel()
	for name, driver := range map[string]string{"built-in": "default", "ours": "safe-ipam"} {
		t.Run(name, func(t *testing.T) {
			d, _ := bareDocker(t)
			d.Guard()
			d.Docker("network create --internal --ipv6 --subnet 10.8.0.0/24 --subnet fd00:8::/64 --label a=b --ipam-opt key=vault " +
				"--opt com.docker.network.bridge.name=vault0 --opt com.docker.network.enable_ipv6=true --ipam-driver " + driver + " vault")
			d.Container("one", "--network vault --network-alias first --ip6 fd00:8::99 --link-local-ip 169.254.1.1")
			d.Container("two", "--network name=vault,driver-opt=colour=red")
			d.Post(t.Context(), "/v1.41/containers/create?name=mac", strings.NewReader(
				`{"Image": "`+lab.Image+
					`", "Cmd": ["sleep", "999"], "MacAddress": "02:00:00:00:00:01", "HostConfig": {"NetworkMode": "vault"}}`)).
				Expect(t, 201)
			d.Docker("start mac")
			keepsMAC := isBefore(d, "25") || !isBefore(d, "29.3")
			if !keepsMAC {
				d.CLI("move", "vault", "--renumber").Expect(t, 1, "container mac has the chosen MAC address")
				d.Docker("rm --force mac")
			}
			d.Container("paused", "--network vault")
			d.Docker("pause paused")
			d.Docker("create --name unborn --network vault --network-alias late " + lab.Image + " sleep 999")
			before := inspection(d)

			d.IP("route add 10.8.0.0/16 dev tun0")
			typed(d, diagnose(d, "route-shadowed")[0].Fix[0])
			unchanged(d, before)
			lab.Contains(t, d.Addresses("one"), "10.72.0.", " fd00:8::99")
			lab.Contains(t, d.Docker("exec one ip addr"), "169.254.1.1")
			if keepsMAC {
				lab.Contains(t, d.Docker("exec mac ip addr"), "02:00:00:00:00:01")
			}
			lab.Equal(t, "by name", d.Reaches("two", "first"), true)
			lab.Equal(t, "the LAN from an internal network", d.Reaches("two", lab.RouterAddr), false)

			d.IP("route add fd00:8::/48 dev tun0")
			d.CLIAs(d.DockerGroup(), "move", "vault").Expect(t, 1, "container one has the fixed address fd00:8::99; add --renumber")
			typed(d, diagnose(d, "route-shadowed")[0].Fix...)
			unchanged(d, before)
			lab.Contains(t, d.Addresses("one"), "10.72.0.", "::99")
			lab.Omits(t, d.Addresses("one"), "fd00:8::")

			// Only memory speaks against this one.
			d.CLI("move", "vault", "--renumber", "--subnet", "fd00:9::/64").Expect(t, 0)
			d.IP("route add fd00:9::/48 dev tun0")
			d.Client().AwaitHint(t, "fd00:9::/48")
			d.IP("route del fd00:9::/48")
			paste(d, diagnose(d, "hint-shadowed")[0])
			d.Docker("start unborn")
			lab.Equal(t, "one that had never run", d.Reaches("one", "late"), true)
			diagnose(d, "")
		})
	}
}

func TestMoveKeepsOffsets(t *testing.T) {
	d, _ := docker(t)
	d.Docker("network create --subnet 10.8.0.0/16 --gateway 10.8.0.254 --ip-range 10.8.1.0/25 --aux-address nas=10.8.0.9 app")
	d.Container("db", "--network app --ip 10.8.2.7")
	d.Container("off", "--network app --ip 10.8.0.8")
	d.Container("web", "--network app")
	d.Docker("stop off")
	before := inspection(d)
	d.CLI("move", "app").
		Expect(t, 1, "refused: network app: container off has the fixed address 10.8.0.8; add --renumber to make that 10.72.0.8")
	d.CLI("move", "app", "--renumber", "--subnet", "10.9.0.0/24").Expect(t, 1, "too small", "/22 or larger")
	d.CLI("move", "app", "--renumber", "--subnet", "192.168.0.0/16").Expect(t, 1, "default gateway")
	d.CLI("move", "app", "--renumber", "--subnet", "172.17.0.0/16").Expect(t, 1, "another network has")
	d.CLI("move", "app", "--renumber", "--subnet", "fd00::/64").Expect(t, 1, "no subnet of the same family")
	d.CLI("move", "app", "--subnet", "10.8.0.0/16").Expect(t, 0, "nothing to change")
	unchanged(d, before)

	d.CLI("move", "app", "--renumber", "--adopt").
		Expect(t, 0, "to 10.72.0.0/22 and to the IPAM driver safe-ipam", "10.8.2.7, which becomes 10.72.2.7")
	d.Docker("start off")
	lab.Equal(t, "addresses", d.Addresses("db")+" "+d.Addresses("off")+" "+d.Addresses("web"), "10.72.2.7 10.72.0.8 10.72.1.0")
	lab.Contains(t, d.Docker("network inspect app"), `"10.72.0.254"`, `"10.72.1.0/25"`, `"nas": "10.72.0.9"`)
	lab.Equal(t, "the driver holds", given(d), "10.72.0.0/22")

	// Only the driver changes, and a size that Docker 20.10 shows in place of the subnet is kept.
	d.Docker("network create --subnet 10.7.0.0/24 stay")
	d.CLI("move", "stay", "--adopt", "--subnet", "10.7.0.0/24").Expect(t, 0, "moved to the IPAM driver safe-ipam")
	d.Network("small", "--subnet 0.0.0.0/28")
	shift := moved(d, 0, "small")[0].Subnets[0]
	lab.Equal(t, "sizes", fmt.Sprint(shift.From.Bits(), shift.To.Bits(), shift.From.Addr().IsUnspecified()), "28 28 false")
	lab.Equal(t, "its subnet", d.Subnet("small"), shift.To)
	diagnose(d, "")
}

func TestMoveSaysWhatItWouldBreak(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create --driver macvlan --opt parent=eth0 --subnet 192.168.1.0/24 lan")
	d.CLI("move", "bridge", "lan", "host").
		Expect(t, 1, "network bridge: only dockerd's settings", "network lan: only a bridge", "network host: only a bridge")
	d.CLI("move", "absent").Expect(t, 2, "docker network ls")
	d.CLI("move").Expect(t, 2, "--colliding")
	d.CLI("move", "lan", "--subnet", "10.1/16").Expect(t, 2, "10.1/16")
	d.CLI("move", "--colliding").Expect(t, 0, "no network collides")

	id := d.Docker("network create --subnet 10.8.0.0/24 app")
	for _, c := range []struct {
		flags  string
		status int
		says   string
	}{
		{"--publish 10.8.0.1:80:80", 1, "publishes a port on 10.8.0.1"},
		{"--add-host host:10.8.0.1", 1, "extra_hosts of container web names 10.8.0.1, and not the new subnet 10.72.0.0/24; add --renumber"},
		{"--dns 10.8.0.1", 1, "dns of container web names 10.8.0.1"},
		{"--dns 10.8.0.53 --publish 80", 0, "leaves the choice of a port to Docker"},
	} {
		d.Container("web", "--network app "+c.flags)
		d.CLI("move", "--dry-run", id[:12]).Expect(t, c.status, "network app:", c.says)
		d.Docker("rm --force web")
	}

	d.IP("route add 10.99.0.0/16 via " + d.Container("vpn", "--network app"))
	d.CLI("move", "app").Expect(t, 1, "this host has a route", "10.8.0.2")
	d.IP("route del 10.99.0.0/16")

	d.Container("byid", "--network "+id)
	if d.Docker("create --name unborn --network " + id[:12] + " " + lab.Image + " sleep 999"); isDocker20(d) {
		d.CLI("move", "app").Expect(t, 0)
		d.Docker("restart --time 0 byid unborn")
		lab.Equal(t, "they still meet", d.Reaches("byid", "unborn"), true)
	} else {
		d.CLI("move", "app").Expect(t, 1, "names the network by its id")
	}

	d.Docker("network create --subnet 10.9.0.0/24 low")
	d.Container("fixed", "--network low --ip 10.9.0.2")
	d.Container("other", "--network low")
	d.Docker("stop fixed")
	d.CLI("move", "low", "--renumber").Expect(t, 0, "container other now has the fixed address of fixed")
}

// A network that is broken often has containers that keep crashing.
func TestMoveTakesAlongAContainerThatKeepsRestarting(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create app")
	d.Container("web", "--network app")
	d.Docker("run --detach --name crash --restart always --network app --network-alias again "+lab.Image+" sh -c",
		"nc -w 1 web 80 </dev/null && exec busybox sleep 999")
	for range 3 {
		d.CLI("move", "app").Expect(t, 0, "with 2 containers")
	}
	d.Docker("exec --detach web nc -ll -p 80 -e true")
	lab.Await(t, "it to stay up", func() bool {
		return strings.HasPrefix(d.TryDocker("exec crash busybox cat /proc/1/cmdline").Stdout, "busybox")
	})
	lab.Equal(t, "by its alias", d.Reaches("web", "again"), true)
	lab.Equal(t, "on the new subnet", d.Subnet("app").Contains(netip.MustParseAddr(d.Addresses("crash"))), true)
}

func TestMoveKeepsAChosenMACOrRefuses(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create app")
	macs := map[string]string{"up": "02:11:11:11:11:01", "stopped": "02:11:11:11:11:02", "new": "02:11:11:11:11:03"}
	for name, mac := range macs {
		d.CreateWithMAC(name, "app", mac, `"Links": ["up:peer"]`)
	}
	d.Docker("start up stopped")
	d.Docker("stop stopped")
	version := d.Docker("version --format {{.Server.APIVersion}}")
	if r := d.CLI("move", "app"); version >= "1.44" && version < "1.54" {
		r.Expect(t, 1, "chosen MAC address")
	} else {
		r.Expect(t, 0, "moved")
	}
	for name, mac := range macs {
		d.Docker("start", name)
		lab.Contains(t, d.Docker("exec "+name+" ip link"), mac)
		lab.Equal(t, "the links of "+name, d.Docker("inspect --format {{.NetworkSettings.Networks.app.Links}}", name), "[up:peer]")
	}
}
