package engine_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/ipam/codes"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// diagnose runs doctor, which must report exactly these codes, each with a fix.
func diagnose(d *lab.Docker, want string, args ...string) []api.Finding {
	d.T.Helper()
	r := d.CLI(append([]string{"doctor", "--json"}, args...)...)
	report := lab.JSON[audit.Report](d.T, r)
	if !report.Protecting { // The tests of protect see to that one.
		report.Findings = slices.DeleteFunc(report.Findings, func(f api.Finding) bool { return f.Code == codes.Unprotected })
	}
	var got []string
	for _, f := range report.Findings {
		if got = append(got, string(f.Code)); len(f.Fix) == 0 {
			d.T.Errorf("%s has no fix", f.Code)
		}
	}
	if strings.Join(got, " ") != want {
		d.T.Fatalf("want the codes %q in:\n%s", want, r)
	}
	lab.Equal(d.T, "exit status 1", r.Status == 1, api.AnyOf(report.Findings, api.Error, api.Warning))
	return report.Findings
}

// findingOf returns one of doctor's findings, which must have one with that code.
func findingOf(d *lab.Docker, code codes.Code) api.Finding {
	d.T.Helper()
	r := d.CLI("doctor", "--json")
	findings := lab.JSON[audit.Report](d.T, r).Findings
	i := slices.IndexFunc(findings, func(f api.Finding) bool { return f.Code == code })
	if i < 0 {
		d.T.Fatalf("want the code %s in:\n%s", code, r)
	}
	return findings[i]
}

func TestIncidentNestedPin(t *testing.T) {
	h, egress := nested(t)
	d := h.StartDocker()
	file := lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"), "networks: {app: {ipam: {config: [{subnet: 172.30.0.0/16}]}}}")
	d.CLI("check", "-f", file).Expect(t, 1, "network app", "default gateway 172.30.0.1")
	d.CLI("doctor").Expect(t, 0, "ok: no problem with 1 network")
	lab.Equal(t, "egress at first", egress(), true)

	d.Docker("network create --subnet 172.30.0.0/16 app")
	lab.Await(t, "the outage", func() bool { return !egress() })
	d.CLI("doctor").Expect(t, 1, "error [gateway-swallowed]: network app:", "172.30.0.1 (eth0)")
	typed(d, diagnose(d, "gateway-swallowed")[0].Fix...)
	lab.Equal(t, "egress after the fix", egress(), true)
	diagnose(d, "")
}

func TestIncidentHiddenLAN(t *testing.T) {
	d, router := bareDocker(t)
	router.IP("addr add 192.168.17.5 dev lo", "addr add 192.168.40.9 dev lo")
	router.Echo()
	d.Container("client", "")
	talk(d, "client", "192.168.17.5")
	d.Dial("192.168.40.9")
	diagnose(d, "")

	d.Docker("network create --subnet 192.168.16.0/20 one")
	d.Docker("network create --subnet 192.168.32.0/20 two")
	findings := diagnose(d, "peer-shadowed peer-shadowed")
	lab.Contains(t, findings[0].Message, "192.168.17.5")
	lab.Contains(t, findings[1].Message, "192.168.40.9")
}

func TestIncidentFirewall(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create app")
	d.Container("web", "--network app")
	links := func() string { return d.Run("ls", "/sys/class/net") }
	before := links()
	d.CLI("doctor", "--probe", "app").Expect(t, 0, "ok: network app: a connection from 172.18.255.254")
	d.CLI("doctor", "--probe", "absent").Expect(t, 2, "docker network ls")

	for i, firewall := range []string{
		`nft 'add table inet filter; add chain inet filter input { type filter hook input priority 0; policy drop; }; add rule inet filter input iifname docker0 accept'`,
		`nft delete table inet filter; iptables -P INPUT DROP; iptables -A INPUT -i docker0 -j ACCEPT`,
	} {
		typed(d, firewall)
		lab.Equal(t, "a container reaches the host", d.Reaches("web", "172.18.0.1"), false)
		f := diagnose(d, "probe-firewall", "--probe", "app")[0]
		lab.Contains(t, f.Message+fmt.Sprint(f.Fix), "trusts docker0 but not this network", "nft ", "iptables", "ufw",
			"firewall-cmd", "NixOS")
		typed(d, f.Fix[i])
		lab.Equal(t, "a container reaches the host after the fix", d.Reaches("web", "172.18.0.1"), true)
	}
	lab.Equal(t, "links after probing", links(), before)

	d.Run("iptables", "-F", "INPUT")
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		probe := d.Start(d.SafeIPAM("doctor", "--probe", "app"))
		lab.Await(t, "the probe to begin", func() bool { return links() != before })
		probe.Stop(sig)
		lab.Await(t, "the probe's link to go", func() bool { return links() == before })
	}

	d.Run("iptables", "-P", "INPUT", "ACCEPT")
	d.IP("route add default dev tun0 table 52", "rule add pref 5270 lookup 52")
	findings := diagnose(d, "policy-capture policy-capture", "--probe", "app")
	lab.Equal(t, "what follows from it", findings[0].Consequences[0].Code, codes.ProbeRouting)
	typed(d, slices.Concat(findings[0].Fix, findings[1].Fix)...)
	diagnose(d, "", "--probe", "app")
}

func TestIncidentChangedRange(t *testing.T) {
	d, _ := docker(t, "POOLS=10.200.0.0/16")
	d.Network("old", "--subnet 0.0.0.0/24")
	d.Container("web", "--network old")
	reconfigure(d, "POOLS=172.24.0.0/16")
	d.Network("new", "")
	d.CLI("status", "--verbose").Expect(t, 0, "networks 172.24.0.0/24 1 of 254 used new", "left to drain 10.200.0.0/24 2 of 254 used old")
}

func TestDoctorOnNetworks(t *testing.T) {
	d, _ := docker(t, "EXCLUDE=10.4.0.0/16")
	d.Echo()
	d.IP("route add 10.5.0.0/16 via "+lab.RouterAddr, "route add default dev wg0 table 9",
		"rule add pref 11 not fwmark 9 lookup 9", "rule add pref 10 lookup main suppress_prefixlength 0",
		"rule add pref 9 to 203.0.113.0/24 lookup main")

	// None of these is a problem.
	d.Network("meant", "--subnet 10.5.1.0/24 --ipam-opt allow-overlap=true")
	d.Docker("network create --driver macvlan --opt parent=eth0 --subnet 192.168.1.0/24 lan")
	d.Network("app", "--ipv6 --subnet 10.6.0.0/24") // Its dead connection stays, so no later network may land here.
	d.SetResolvers(strings.Fields(d.Container("dns", "--network app"))...)
	talk(d, "dns", lab.HostAddr)
	d.Container("gone", "--network app")
	talk(d, "gone", lab.HostAddr)
	d.Docker("network disconnect app gone")
	diagnose(d, "peer-shadowed route-shadowed")
	d.CLI("doctor").Expect(t, 0, "ok: no problem with 4 networks")
	d.Docker("rm --force dns gone")
	d.Docker("network rm meant app")

	d.SetResolvers("10.3.0.53")
	d.Docker("network create --subnet 10.3.0.0/24 n1")
	d.Docker("network create --subnet 10.4.0.0/24 n2")
	d.Docker("network create --subnet 10.5.0.0/24 n3")
	for _, f := range diagnose(d, "resolver-shadowed exclude-shadowed route-shadowed") {
		typed(d, f.Fix...)
	}
	diagnose(d, "")
}

func TestDoctorOnTheInstallation(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("plugin create safe-ipam", lab.PluginDir(t))
	d.Docker("plugin enable safe-ipam")
	d.TryDocker("network create --ipam-driver safe-ipam app").Expect(t, 1, "invalid ipam driver")
	diagnose(d, "wrong-alias")
	d.Docker("plugin rm --force safe-ipam")
	lab.Await(t, "a new installation", func() bool { return d.TryDocker("plugin create", lab.PluginName, lab.PluginDir(t)).Status == 0 })
	typed(d, diagnose(d, "plugin-off")[0].Fix...)
	d.Network("app", "")
	diagnose(d, "")

	reconfigure(d, "POOLS=10.72.0.0/12")
	bad := diagnose(d, "bad-setting")[0]
	lab.Contains(t, fmt.Sprint(bad), "did you mean 10.64.0.0/12", "safe-ipam set POOLS=")
	paste(d, bad)
	diagnose(d, "")
	reconfigure(d, "POOLS=10.72.0.0/24")
	paste(d, diagnose(d, "pool-nearly-full")[0])
	diagnose(d, "")
	lab.Equal(t, "the unused network is still there", d.Subnet("app").String(), "10.72.0.0/24")
	reconfigure(d, "POOLS=")

	lab.Must(t, os.Remove(d.Socket()))
	typed(d, diagnose(d, "plugin-off")[0].Fix...)

	_, err := d.Client().Pin("10.9.0.0/24")
	lab.Must(t, err)
	lab.Await(t, "the leak to be old enough", func() bool { return d.CLI("doctor").Status == 1 })
	typed(d, diagnose(d, "state-leaked")[0].Fix...)

	d.Docker("plugin disable --force", lab.PluginName)
	lab.Must(t, os.Truncate(filepath.Join(stateDir(d), store.FileName), 0))
	d.Docker("plugin enable", lab.PluginName)
	typed(d, diagnose(d, "bad-state")[0].Fix...)
	diagnose(d, "")

	d.Docker("plugin rm --force", lab.PluginName)
	lab.Contains(t, diagnose(d, "plugin-missing")[0].Message, "no container can start on app")
}

func TestDoctorOnAnEngineElsewhere(t *testing.T) {
	d, _ := bareDocker(t)
	socket := "unix://" + d.Dir + "/other.sock"
	other := lab.NewHost(t).StartDocker("--host", socket)
	other.Docker("network create one")
	other.Docker("network create two")

	d.Docker("context create far --docker host=" + socket)
	d.Env = append(d.Env, "DOCKER_HOST=")
	diagnose(d, "")
	d.Docker("context use far")
	diagnose(d, "host-hidden")

	lab.CopyFile(t, lab.Binary(t), filepath.Join(d.Dir, "docker-config", "cli-plugins", "docker-ipam"))
	d.TryDocker("ipam doctor").Expect(t, 1, "[host-hidden]")
	d.TryDocker("--context default ipam doctor").Expect(t, 0, "ok: no problem")
	d.TryDocker("ipam pick --size 20").Expect(t, 0, "10.72.0.0/20")
	d.TryDocker("ipam pick --help").Expect(t, 0, "docker ipam pick")
	d.TryDocker("ipam frobnicate").Expect(t, 2, "unknown command")
}

func TestCheckAProjectThatIsUp(t *testing.T) {
	d, _ := docker(t, "POOLS=10.7.0.0/24")
	pins := "      config: [{subnet: 10.9.0.0/24}]\n  plain:\n    driver_opts: {com.docker.network.bridge.name: mine}\n" +
		"    ipam: {config: [{subnet: 10.8.0.0/24}]}\n" +
		"  last:\n    ipam: {driver: safe-ipam}\n"
	content := strings.Replace(composeFile, "container_name: two", "container_name: two\n    networks: [plain, last]", 1) + pins
	file := lab.WriteFile(t, filepath.Join(d.Dir, "app", "compose.yaml"), content)
	for version, command := range d.Composes() {
		d.Run(command[0], slices.Concat(command[1:], []string{"-f", file, "up", "-d"})...)
		t.Log("Compose", version)
		d.CLI("check", "--strict", "-f", file).Expect(t, 0, "network default: 10.9.0.0/24", "network plain: 10.8.0.0/24")
		d.CLI("check", "--strict", "-f", file, "--socket", "").Expect(t, 0)
		d.CLI("check", "-f", file, "-p", "twin").Expect(t, 1, "a subnet given out", "another Docker network's")
		d.CLI("check", "-f", file, "--socket", "", "--exclude", "10.9.0.0/16").Expect(t, 1, "EXCLUDE")
		d.Run(command[0], slices.Concat(command[1:], []string{"-f", file, "down"})...)
	}
}

func TestDaemonConfigForANestedDaemon(t *testing.T) {
	outer, router := bareDocker(t)
	outer.Container("job", "")
	h := outer.Inside("job")
	router.IP("addr add 172.19.0.5 dev lo", "addr add 10.72.0.5 dev lo")
	h.IP("route add 172.18.0.0/15 via 172.17.0.1", "route add 10.72.0.0/16 via 172.17.0.1")

	d := h.StartDocker(strings.Fields(h.CLI("daemon-config", "--flags").Expect(t, 0).Stdout)...)
	d.Docker("network create plain")
	lab.Equal(t, "addresses", d.Container("one", "")+" "+d.Container("two", "--network plain"), "10.73.0.2 10.73.1.2")
	outer.IP("neigh flush all")
	for _, addr := range []string{lab.Beyond, "172.19.0.5", "10.72.0.5"} {
		lab.Equal(t, "reaches "+addr, d.Reaches("one", addr) && d.Reaches("two", addr), true)
	}

	plain := outer.Inside("job")
	d.PowerOff()
	plain.IP("link del docker0")
	defaults := plain.StartDocker()
	defaults.Docker("network create hit")
	lab.Equal(t, "the LAN with Docker's defaults", plain.Pings("172.19.0.5"), false)
}
