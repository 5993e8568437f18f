package engine_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/test/lab"
)

const denied = "authorization denied by plugin safe-ipam-agent"

// A frontEnd makes the network app_default, and names no driver. Subnet may be empty.
type frontEnd struct {
	up   func(subnet string) (_ string, ok bool)
	down func()
}

// clients returns the docker command, the bare API and every Compose.
func clients(d *lab.Docker) map[string]frontEnd {
	remove := func() { d.Docker("network rm app_default") }
	pinned := func(format, subnet string) string {
		if subnet == "" {
			return ""
		}
		return fmt.Sprintf(format, subnet)
	}
	all := map[string]frontEnd{
		"docker": {func(subnet string) (string, bool) {
			r := d.TryDocker("network create " + pinned("--subnet %s", subnet) + " app_default")
			return r.String(), r.Status == 0
		}, remove},
		"the API": {func(subnet string) (string, bool) {
			r := d.Create(`{"Name": "app_default"` + pinned(`, "IPAM": {"Config": [{"Subnet": %q}]}`, subnet) + `}`)
			return r.String(), r.Status == http.StatusCreated
		}, remove},
	}
	for version, command := range d.Composes() {
		compose := func(args ...string) lab.Result {
			return d.Try(command[0], append(append(command[1:len(command):len(command)], "-p", "app", "-f", "compose.yaml"), args...)...)
		}
		all["Compose "+version] = frontEnd{func(subnet string) (string, bool) {
			lab.WriteFile(d.T, filepath.Join(d.Dir, "compose.yaml"),
				"services: {web: {image: '"+lab.Image+"', command: sleep 600, stop_signal: SIGKILL}}\n"+
					pinned("networks: {default: {ipam: {config: [{subnet: %s}]}}}\n", subnet))
			r := compose("up", "-d")
			return r.String(), r.Status == 0
		}, func() { compose("down").Expect(d.T, 0) }}
	}
	return all
}

func mustBringUp(t *testing.T, c frontEnd, subnet string) {
	t.Helper()
	if output, ok := c.up(subnet); !ok {
		t.Fatal(output)
	}
}

func TestGuardRefusesTheNestedPin(t *testing.T) {
	h, egress := nested(t)
	d := h.StartDocker()
	d.Guard()
	all := clients(d)
	for name, c := range all {
		output, ok := c.up("172.30.0.0/16")
		lab.Equal(t, name+" succeeds", ok, false)
		lab.Contains(t, output, "network app_default: subnet 172.30.0.0/16 contains this host's default gateway 172.30.0.1 (eth0)",
			"use 10.72.0.0/16, which is free")
		lab.Equal(t, "egress after "+name, egress(), true)
	}

	d.SwitchGuard("off")
	for name, c := range all {
		mustBringUp(t, c, "172.30.0.0/16")
		lab.Await(t, "the outage by "+name+" without the guard", func() bool { return !egress() })
		c.down()
		lab.Await(t, "egress to return", egress)
	}
}

// lanPeer is a machine behind the router, in the block that Docker takes after its 172.x ones.
const lanPeer = "192.168.20.5"

func fill(d *lab.Docker, subnets ...string) {
	for _, subnet := range subnets {
		d.Docker("network create --subnet", subnet, "old-"+strings.ReplaceAll(subnet, "/", "-"))
	}
}

// nearLANPeer returns a dockerd whose next block holds that.
// Its host lies outside 192.168.0.0/16, or all of that would be shut.
func nearLANPeer(t *testing.T) *lab.Docker {
	parallel(t)
	h := lab.NewHost(t)
	router := h.ConnectAs("10.0.1.20/24")
	router.IP("addr add " + lanPeer + " dev lo")
	router.Echo()
	d := h.StartDocker()
	fill(d, "172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13", "192.168.0.0/20")
	return d
}

func TestGuardSteersAroundTheHiddenLAN(t *testing.T) {
	d := nearLANPeer(t)
	conn, daemon, reloads := d.Dial(lanPeer), d.Daemon, takesAReload(d)
	fill(d, "192.168.48.0/20", "192.168.64.0/18", "192.168.128.0/17")
	d.Guard()
	d.CLI("status", "--verbose").Expect(t, 0, lanPeer)

	// Two blocks are left, and Docker 20.10 takes them in turn.
	all := clients(d)
	for name, c := range all {
		for range 2 {
			mustBringUp(t, c, "")
			lab.Equal(t, "subnet by "+name, d.Subnet("app_default").String(), "192.168.32.0/20")
			lab.Equal(t, "the connection to the LAN", lab.Echoes(conn), true)
			lab.Equal(t, "routes left", d.Steering(), "")
			c.down()
		}
	}
	lab.Equal(t, "dockerd has stopped", daemon.Exited(), !reloads)

	d.Docker("network create last")
	d.TryDocker("network create more").Expect(t, 1, denied, "network more: Docker's address pools hold no safe block", "safe-ipam protect")
	d.TryDocker("network create last").Expect(t, 1, "already exists")
	d.CLI("metrics").
		Expect(t, 0, "safe_ipam_guard_active 1", `safe_ipam_refusals_total{code="no-block"} 1`, "safe_ipam_guard_unjudged_total 0",
			fmt.Sprint("safe_ipam_guard_steered_total ", 2*len(all)+1))

	d.SwitchGuard("off")
	for name, c := range all {
		mustBringUp(t, c, "")
		lab.Equal(t, "the LAN after "+name+" without the guard", lab.Echoes(conn), false)
		c.down()
		conn = d.Dial(lanPeer)
	}
	lab.Await(t, "the metric to follow", func() bool { return strings.Contains(d.CLI("metrics").Stdout, "safe_ipam_guard_active 0") })
}

// The kernel tier puts the cases' pins to the guard. Only a dockerd can show what it makes of steering.
func TestGuardSteersToWhatTheDriverAccepts(t *testing.T) {
	t.Parallel()
	seen, cases := map[string]bool{}, lab.HostCases(t)
	for _, name := range slices.Sorted(maps.Keys(cases)) {
		c := cases[name]
		// The options of an automatic block are the driver's alone, so cases that differ only in those are one.
		host := fmt.Sprint(c.Sysctl, c.IP, c.Resolvers, c.Peers, c.Settings)
		if c.Pinned() || seen[host] {
			continue
		}
		seen[host] = true
		t.Run(name, func(t *testing.T) {
			parallel(t)
			h := c.Host(t)
			p := h.Serve(c.Env()...)
			flags := []string{"--bridge=none", "--iptables=false", "--ip-forward=false", "--authorization-plugin=safe-ipam-agent"}
			for _, pool := range settings.Parse(settings.Raw{settings.Pools: c.Settings["POOLS"]}).Pools {
				flags = append(flags, "--default-address-pool="+pool.String())
			}
			h.Agent()
			d := h.StartBareDocker(flags...)

			verdicts, err := p.Check([]ipam.Pin{{}})
			lab.Must(t, err)
			r := d.Create(`{"Name": "app"}`)
			switch refusal := lab.JSON[struct{ Message string }](t, r).Message; {
			case strings.HasPrefix(verdicts[0].Refusal, "bad setting"):
				r.Expect(t, http.StatusCreated) // That stops the driver's networks alone.
			case verdicts[0].Accepted && r.Status != http.StatusCreated && isDocker20(d) &&
				strings.Contains(h.Run("ip", "route"), "0.0.0.0/1 dev"):
				lab.Omits(t, refusal, denied) // That dockerd takes no block under such a route.
			case verdicts[0].Accepted:
				r.Expect(t, http.StatusCreated)
				block := d.Subnet("app")
				d.Docker("network rm app")
				verdicts, err = p.Check([]ipam.Pin{{Subnet: block.String()}})
				lab.Must(t, err)
				lab.Equal(t, "the driver's refusal of "+block.String(), verdicts[0].Refusal, "")
			case r.Status == http.StatusCreated:
				// The last resort lies under a route for a whole private range, and under nothing narrower.
				block := d.Subnet("app")
				d.Docker("network rm app")
				h.CLI("check", block.String()).Expect(t, 1, "the route 10.0.0.0/8")
				h.CLI("check", block.String(), "--ignore-routes", "10.0.0.0/8").Expect(t, 0)
			default:
				lab.Contains(t, refusal, denied, "safe-ipam protect")
			}
			lab.Equal(t, "routes left", h.Steering(), "")
		})
	}
}

func TestGuardReadsRequestsAsTheEngineDoes(t *testing.T) {
	d, _ := bareDocker(t)
	d.IP("route add 10.50.0.0/16 via "+lab.RouterAddr, "route add fd50::/48 dev eth0")
	d.Guard()
	post := func(path string, body io.Reader) lab.Result { return d.Post(context.Background(), path, body) }
	const pin, secret = `{"Name": "bad", "Labels": {"token": "hunter2"}, "IPAM": {"Config": [{"Subnet": "10.50.1.0/24"}]}}`, "hunter2"
	const hides = "network bad: subnet 10.50.1.0/24 overlaps the route 10.50.0.0/16 (eth0)"
	for _, path := range []string{"/v1.41/networks/create", "/v1.41.0/networks/create?x=/y", "/networks/%63reate"} {
		post(path, strings.NewReader(pin)).Expect(t, http.StatusForbidden, hides, "label safe-ipam.allow-overlap=true")
	}
	// A body of unknown length goes in chunks, and Docker 20.10 does not show it to the plugin.
	post("/networks/create", io.MultiReader(strings.NewReader(pin))).Expect(t, http.StatusForbidden, hides)
	post("/networks/create", io.MultiReader(strings.NewReader(`{"Name": "chunked"}`))).Expect(t, http.StatusCreated)

	for body, want := range map[string]string{
		`{"name": "bad", "ipam": {"CONFIG": [{"subnet": "10.50.1.0/24"}]}, "dRiVeR": "bridge"}`:                                   hides,
		`{"Name": "bad", "Internal": true, "IPAM": {"Driver": "default", "Config": [{"Subnet": "10.50.1.9/24"}]}}`:                hides,
		`{"Name": "bad", "IPAM": {"Config": [{"Subnet": "10.9.0.0/24"}, {"Subnet": "10.50.1.0/24", "IPRange": "10.50.1.0/25"}]}}`: hides,
		`{"Name": "bad", "IPAM": {"Options": {"network-driver": "macvlan"}, "Config": [{"Subnet": "10.50.1.0/24"}]}}`:             hides,
		`{"Name": "bad", "EnableIPv6": true, "IPAM": {"Config": [{"Subnet": "fd50:0:0:1::/64"}]}}`:                                "overlaps the route fd50::/48",
		`{"Name": "a\nlevel=error \u001b[2J", "IPAM": {"Config": [{"Subnet": "10.50.1.0/24"}]}}`:                                  `network 'a\\nlevel=error \\x1b[2J': subnet`,
		`{"Name": "bad", "Labels": {"safe-ipam.allow-overlap": "true"}, "IPAM": {"Config": [{"Subnet": "192.168.0.0/16"}]}}`:      "default gateway",
	} {
		d.Create(body).Expect(t, http.StatusForbidden, want)
	}
	lab.Omits(t, d.Create(`{"Name": `+secret).String(), denied)

	d.Docker("network create --config-only --subnet 10.50.1.0/24 config")
	d.TryDocker("network create --config-from config bad").Expect(t, 1, hides)
	d.Docker("network create --config-only --subnet 10.50.2.0/24 --label safe-ipam.allow-overlap=true allowed")
	d.Docker("network create --config-from allowed fine")

	// Each of these leaves the host with no address on one dockerd, and with one on the other.
	for i, options := range []string{
		`"Internal": true, "Options": {"com.docker.network.bridge.gateway_mode_ipv4": "isolated"}`,
		`"EnableIPv4": false, "EnableIPv6": true`,
	} {
		r := d.Create(fmt.Sprintf(
			`{"Name": "mode%d", %s, "IPAM": {"Config": [{"Subnet": "10.50.1%[1]d.0/24"}, {"Subnet": "fd99:%[1]d::/64"}]}}`, i, options))
		lab.Equal(t, "refusal with "+options, strings.Contains(r.String(), denied), isBefore(d, "28"))
	}
	if !isBefore(d, "28") {
		post("/v1.47/networks/create", strings.NewReader(`{"EnableIPv4": false, `+pin[1:])).Expect(t, http.StatusForbidden, hides)
	}
	lab.Omits(t, d.Docker("network ls --format {{.Name}}"), "bad")
	lab.Omits(t, d.Run("ip", "addr"), "10.50.1")
	for line := range strings.Lines(d.Daemon.Log()) {
		if strings.Contains(line, "plugin=") {
			lab.Omits(t, line, secret)
		}
	}
}

func TestGuardAllowsWhatIsHarmless(t *testing.T) {
	d, _ := bareDocker(t)
	d.IP("route add 10.50.0.0/16 via "+lab.RouterAddr, "link add br0 up type bridge", "addr add 10.60.0.7/24 dev br0",
		"link set dev port0 master br0")
	d.Guard("--allow-overlap", "10.50.9.0/24")

	d.Docker("network create --driver macvlan --opt parent=eth0 --subnet 192.168.1.0/24 --gateway 192.168.1.1 --ip-range " +
		"192.168.1.192/27 lan")
	d.Container("onlan", "--network lan")
	lab.Equal(t, "the router from macvlan", d.Reaches("onlan", lab.RouterAddr), true)
	d.Docker("network create --opt com.docker.network.bridge.inhibit_ipv4=true --subnet 10.50.1.0/24 inhibited")
	d.Docker("network create --label safe-ipam.allow-overlap=true --subnet 10.50.2.0/24 labelled")
	d.Docker("network create --subnet 10.50.9.0/24 allowed")
	d.Create(`{"Name": "v6off", "IPAM": {"Config": [{"Subnet": "10.9.0.0/24"}, {"Subnet": "ff00::/64"}]}}`).Expect(t, http.StatusCreated)
	d.TryDocker("network create --opt com.docker.network.bridge.name=br0 --subnet 10.60.0.0/24 readdressed").Expect(t, 1, denied)
	d.Docker("network create --opt com.docker.network.bridge.name=br0 --subnet 10.60.0.0/24 --gateway 10.60.0.7 adopted")
	lab.Equal(t, "the driver's own", d.Network("named", "").String(), "10.72.0.0/24")
	lab.Contains(t, d.CLI("doctor").String(), "note [route-shadowed]: network labelled")
	d.CLI("check", "-f", lab.WriteFile(t, filepath.Join(d.Dir, "labelled.yaml"), "name: x\nservices: {web: {image: web}}\n"+
		"networks: {default: {labels: {safe-ipam.allow-overlap: 'true'}, ipam: {config: [{subnet: 10.50.3.0/24}]}}}\n")).
		Expect(t, 0, "as allowed")

	// Cluster tools act on these words of dockerd's.
	d.TryDocker("network create --subnet 10.9.0.0/24 v6off").Expect(t, 1, "already exists")
	d.TryDocker("network create --subnet 10.9.0.0/24 other").Expect(t, 1, "Pool overlaps with other one")

	// A bad setting stops the driver's networks alone.
	reconfigure(d, "POOLS=nonsense")
	d.Docker("network create plain")
	d.TryDocker("network create --subnet 10.50.4.0/24 bad").Expect(t, 1, "overlaps the route")
}

// The container is the host's name server, and leaves a connection to the host behind.
func TestGuardLetsAProjectComeBack(t *testing.T) {
	d, _ := bareDocker(t)
	d.Echo()
	d.Guard()
	compose := ""
	for _, command := range d.Composes() {
		compose = strings.Join(command, " ") + " -p app"
	}
	lab.WriteFile(t, filepath.Join(d.Dir, "docker-compose.yml"), fmt.Sprintf(`services:
  dns: {image: %q, command: sh -c 'sleep 600 | nc %s 7', stop_signal: SIGKILL, networks: {default: {ipv4_address: 10.53.0.53}}}
networks: {default: {ipam: {config: [{subnet: 10.53.0.0/24}]}}}`, lab.Image, lab.HostAddr))
	typed(d, compose+" up -d")
	d.SetResolvers("10.53.0.53")
	lab.Await(t, "the name server to be known as a container", func() bool {
		verdicts, err := d.Client().Check([]ipam.Pin{
			{Subnet: "10.53.0.0/24", Bridges: []string{"br-" + d.Docker("network ls -q --filter name=app_default")}},
		})
		return err == nil && verdicts[0].Accepted
	})
	for round := range 20 {
		if round == 15 {
			d.Docker("plugin disable --force", lab.PluginName)
		}
		lab.Await(t, "the container's connection", func() bool {
			return strings.Contains(d.Run("ss", "-tn", "state", "established"), "10.53.0.53")
		})
		d.Docker("network disconnect app_default", d.Docker("ps -q"))
		typed(d, compose+" down", compose+" up -d")
	}
}

func TestGuardWithoutTheDriver(t *testing.T) {
	d := nearLANPeer(t)
	conn := d.Dial(lanPeer)
	d.Guard("--exclude", "192.168.32.0/20")
	d.Container("web", "")
	protects := func(name string) {
		d.TryDocker("network create --subnet 192.168.32.0/24 bad").Expect(t, 1, "which EXCLUDE marks as in use")
		d.Docker("network create", name)
		lab.Equal(t, d.Subnet(name).String()+" is in use", d.Subnet(name).Addr().Less(netip.MustParseAddr("192.168.48.0")), false)
		lab.Equal(t, "the connection to the LAN", lab.Echoes(conn), true)
	}

	driver := d.Managed(lab.PluginName)
	driver.Signal(syscall.SIGSTOP)
	lab.Contains(t, typed(d, "docker ps", "docker exec web true", "docker run --rm "+lab.Image+" true", "docker network ls"), "web")
	protects("stopped")
	driver.Signal(syscall.SIGCONT)

	d.Docker("plugin disable --force", lab.PluginName)
	protects("disabled")
	d.Restart(syscall.SIGTERM) // This agent has never heard from the driver.
	d.Daemon.AwaitLog("nothing is healed")
	protects("restarted")
}
