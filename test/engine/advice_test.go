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
	"safe-ipam/test/lab"
)

// paste runs a finding's fix. The lab has no systemd, so it restarts Docker itself.
func paste(d *lab.Docker, f api.Finding) {
	d.T.Helper()
	for _, line := range f.Fix {
		if strings.HasPrefix(line, "sudo systemctl restart docker") {
			d.Restart(syscall.SIGTERM)
		} else {
			typed(d, "PATH="+filepath.Dir(lab.StaticBinary(d.T))+":$PATH", line)
		}
	}
}

// The probe's fixes are pasted in TestIncidentFirewall, and the installation's in
// TestDoctorOnTheInstallation and the tests of the guard.
func TestEachCureClearsItsFindingAndChangesNothingElse(t *testing.T) {
	d, router := docker(t)
	router.IP("addr add 10.35.0.200 dev lo")
	router.Echo()
	d.Docker("network create --subnet 10.30.0.0/24 bystander")
	d.Container("idle", "--network bystander")
	ip := func(lines ...string) func() { return func() { d.IP(lines...) } }
	for _, c := range []struct {
		code, subnet  string
		before, after func()
	}{
		{
			"gateway-swallowed",
			"10.31.0.0/24",
			nil,
			ip("addr add 10.31.0.77/24 dev wlan0", "route add default via 10.31.0.99 dev wlan0 metric 600"),
		},
		{"route-shadowed", "10.32.0.0/24", nil, ip("route add 10.32.0.0/16 dev tun0")},
		{"resolver-shadowed", "10.33.0.0/24", nil, func() { d.SetResolvers("10.33.0.53") }},
		{"exclude-shadowed", "10.34.0.0/24", nil, func() { d.CLI("set", "EXCLUDE=10.34.0.0/16").Expect(t, 0) }},
		{"peer-shadowed", "10.35.0.0/24", func() { d.Dial("10.35.0.200") }, nil},
		{"hint-shadowed", "10.36.0.0/24", func() {
			d.IP("route add 10.36.0.0/16 dev tun0")
			d.Client().AwaitHint(t, "10.36.0.0/16")
			d.IP("route del 10.36.0.0/16")
		}, nil},
		{"policy-capture", "10.37.0.0/24", func() { d.CLI("set", "IGNORE_ROUTES=10.37.0.0/16").Expect(t, 0) },
			ip("route add 10.37.0.0/16 dev tun0 table 52", "rule add pref 5270 lookup 52")},
	} {
		t.Log(c.code)
		if c.before != nil {
			c.before()
		}
		d.Docker("network create --internal --label team=a --opt com.docker.network.driver.mtu=1400 --subnet " + c.subnet + " app")
		d.Container("web", "--network app --network-alias www")
		if c.after != nil {
			c.after()
		}
		before := inspection(d)
		paste(d, diagnose(d, c.code)[0])
		diagnose(d, "")
		unchanged(d, before)
		lab.Equal(t, "the bystander", d.Addresses("idle"), "10.30.0.2")
		lab.Equal(t, "the host reaches it", d.Pings(d.Addresses("web")), true)
		lab.Equal(t, "it reaches the LAN", d.Reaches("web", lab.RouterAddr), false)
		d.Docker("rm --force web")
		d.Docker("network rm app")
	}
}

func TestCuresForTheInstallation(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("plugin create safe-ipam", lab.PluginDir(t))
	d.Docker("plugin enable safe-ipam")
	paste(d, diagnose(d, "wrong-alias")[0])
	diagnose(d, "")
	d.Network("app", "--opt com.docker.network.bridge.name=app0")
	d.Container("web", "--network app")
	before := inspection(d)

	d.Docker("plugin rm --force", lab.AgentName, lab.PluginName)
	paste(d, diagnose(d, "plugin-missing")[0])
	diagnose(d, "")

	d.IP("link set app0 down")
	paste(d, diagnose(d, "probe-routing", "--probe", "app")[0])
	diagnose(d, "", "--probe", "app")
	unchanged(d, before)
}

func TestCureForDocker0(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	router := h.Connect()
	const kept = `"labels": ["a=b"], "default-address-pools": [{"base": "10.200.0.0/16", "size": 26}]`
	file := lab.WriteFile(t, h.Dir+"/own.json",
		`{"bip": "172.17.0.1/16", "metrics-addr": "172.17.0.1:9323", "experimental": true, "host-gateway-ip": "172.17.0.1", `+kept+`}`)
	h.IP("link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0") // dockerd may listen before it has made one.
	d := h.StartDocker("--config-file", file)
	d.Docker("network create app")

	d.IP("route add 172.17.5.0/24 via " + lab.RouterAddr)
	paste(d, diagnose(d, "route-shadowed")[0])
	diagnose(d, "")
	lab.Equal(t, "subnets", fmt.Sprint(d.Subnet("bridge"), d.Subnet("app")), "172.16.128.0/24 10.200.0.0/26")
	d.Container("web", "--add-host host:host-gateway")
	lab.Contains(t, d.Docker("exec web busybox cat /etc/hosts"), "172.16.128.1\thost")
	lab.Contains(t, d.Run("busybox", "wget", "-qO-", "http://172.16.128.1:9323/metrics"), "engine_daemon")
	d.CLI("daemon-config", "--merge", file, "--write").Expect(t, 0, "need no change")

	// No route shows this one, so the fix has to say what to avoid.
	d.Docker("rm --force web")
	d.Echo()
	knock(router, "172.16.128.200", lab.EchoPort)
	paste(d, awaitFinding(d, codes.PeerShadowed))
	lab.Equal(t, "docker0 has left", d.Subnet("bridge").String() != "172.16.128.0/24", true)
	lab.Omits(t, d.CLI("doctor").String(), "network bridge")
}

// knock makes a machine behind the router try to connect to the host, until the end.
func knock(router *lab.Host, from string, port int) {
	router.IP("addr add " + from + " dev lo")
	router.IP("route replace " + lab.HostAddr + " dev lan src " + from)
	router.Start(router.Command("sh", "-c",
		fmt.Sprintf("while :; do busybox nc -w 5 %s %d </dev/null; sleep 0.2; done", lab.HostAddr, port)))
}

func awaitFinding(d *lab.Docker, code codes.Code) (found api.Finding) {
	d.T.Helper()
	lab.Await(d.T, string(code), func() bool {
		findings := lab.JSON[audit.Report](d.T, d.CLI("doctor", "--json")).Findings
		i := slices.IndexFunc(findings, func(f api.Finding) bool { return f.Code == code })
		if i >= 0 {
			found = findings[i]
		}
		return i >= 0
	})
	return found
}

func TestDoctorSeesAMachineThatCannotConnect(t *testing.T) {
	t.Parallel()
	for name, port := range map[string]int{"to-the-host": lab.EchoPort, "to-a-published-port": 8080} {
		t.Run(name, func(t *testing.T) {
			d, router := bareDocker(t)
			d.InstallBoth("--auto-move", "true")
			d.Echo()
			d.Sysctl("net/ipv4/conf/all/rp_filter", "2")
			d.Docker("network create --subnet 192.168.16.0/20 app")
			d.Docker("run --detach --stop-signal KILL --name web --network app --publish 8080:80 "+lab.Image+" nc -ll -p 80 -e sh -c",
				"echo hello")

			// A container dies in a handshake, and the host goes on looking for it.
			gone := d.Container("gone", "--network app")
			d.Run("nsenter", "--net", "--target", d.Docker("inspect --format {{.State.Pid}} gone"), "iptables", "-I", "INPUT", "-j", "DROP")
			d.TryDocker("exec gone nc -w 1 " + lab.HostAddr + " 7")
			// The kernel drops the connection once it gives up looking, so it is made to look for longer.
			d.Sysctl("net/ipv4/neigh/br-"+d.Docker("network inspect --format {{.Id}} app")[:12]+"/mcast_solicit", "60")
			d.Docker("stop gone")
			d.IP("neigh flush all")
			d.Try("busybox", "ping", "-c", "1", "-W", "1", gone).Expect(t, 1)
			diagnose(d, "hint-shadowed") // It lies in the presumed LAN.
			lab.Contains(t, d.Run("ss", "-tn", "state", "syn-recv"), gone)

			knock(router, "192.168.20.5", port)
			f := awaitFinding(d, codes.PeerShadowed)
			lab.Contains(t, f.Message, "hides 192.168.20.5, which is trying to connect")
			lab.Equal(t, "unproven", f.Unproven, true)
			d.CLI("doctor").Expect(t, 1)
			d.CLI("move", "--colliding").Expect(t, 0, "no network collides")
			d.Docker("network create --ipam-driver safe-ipam prompt") // The agent audits at once.
			d.Daemon.AwaitLog("is trying to connect")
			d.CLI("check", "192.168.32.0/20").Expect(t, 0)
			lab.Equal(t, "its subnet", d.Subnet("app").String(), "192.168.16.0/20")

			lab.Equal(t, "it connects", echoes(router, 8080), false)
			paste(d, f)
			lab.Equal(t, "it connects after the cure", echoes(router, 8080), true)
			diagnose(d, "")
		})
	}
}

func TestDoctorDoesNotOverstate(t *testing.T) {
	d, _ := docker(t)
	d.Docker("network create --subnet 192.168.1.0/24 --opt com.docker.network.bridge.inhibit_ipv4=true bare")
	d.Docker("network create --subnet 10.5.0.0/24 --opt com.docker.network.bridge.name=mine named")
	d.AwaitSample(d.Client())
	diagnose(d, "")
	lab.Equal(t, "online", d.Pings(lab.Beyond), true)

	d.IP("route add 10.0.0.0/8 dev tun0")
	message := diagnose(d, "route-shadowed")[0].Message
	lab.Contains(t, message, "overlaps the route 10.0.0.0/8", "the rest of that range is not affected")
	d.IP("route del 10.0.0.0/8")

	complete := func(r lab.Result) string {
		report := lab.JSON[audit.Report](t, r.Expect(t, 0))
		return fmt.Sprint(report.Complete, len(report.Skipped) > 0)
	}
	lab.Equal(t, "as root", complete(d.CLI("doctor", "--json")), "true false")
	lab.Equal(t, "as another user", complete(d.CLIAs(d.DockerGroup(), "doctor", "--json")), "false true")
}

func TestDaemonConfigBesideFlags(t *testing.T) {
	d, _ := bareDocker(t, "--bip", "10.200.0.1/24", "--dns", "10.200.0.1")
	read := func() string {
		content, _ := os.ReadFile(d.Path(lab.DaemonJSON))
		return string(content)
	}
	write := []string{"daemon-config", "--merge", lab.DaemonJSON, "--write"}
	d.CLI(write...).Expect(t, 0, "default-address-pools becomes 172.18.0.0/16")
	written := read()
	lab.Omits(t, written, "bip")
	d.Restart(syscall.SIGTERM)
	d.Docker("network create app")
	lab.Equal(t, "subnet", d.Subnet("app").String(), "172.18.0.0/24")
	d.CLI(write...).Expect(t, 0, "need no change")

	d.IP("route add 10.200.0.0/16 dev tun0")
	d.CLI(write...).Expect(t, 2, "dockerd has bip as a flag", "--bip=10.72.0.1/24")
	d.IP("route del 10.200.0.0/16")
	lab.Equal(t, "the file", read(), written)

	if !isDocker20(d) {
		lab.WriteFile(t, d.Path(lab.DaemonJSON), `{"dns": ["10.1.1.1"]}`)
		d.CLI(write...).Expect(t, 2, "dockerd would not start", "dns")
		lab.Equal(t, "the file", read(), `{"dns": ["10.1.1.1"]}`)
	}
}

func TestDaemonConfigKeepsASafeDocker0(t *testing.T) {
	d, _ := bareDocker(t)
	lab.WriteFile(t, d.Path(lab.DaemonJSON), `{"dns": ["172.17.0.1"]}`)
	d.CLI("daemon-config", "--merge", lab.DaemonJSON, "--write").Expect(t, 0, "bip is set to 172.17.0.1/16")
	d.Restart(syscall.SIGTERM)
	lab.Equal(t, "docker0", d.Subnet("bridge").String(), "172.17.0.0/16")

	// dockerd would not start with docker0 on another network's subnet.
	d.Docker("network create --subnet 10.9.0.0/24 app")
	lab.WriteFile(t, d.Path(lab.DaemonJSON), `{"bip": "10.9.0.1/24"}`)
	d.CLI("daemon-config", "--merge", lab.DaemonJSON, "--write").Expect(t, 0, "bip becomes", "another Docker network's")
	d.Restart(syscall.SIGTERM)
}
