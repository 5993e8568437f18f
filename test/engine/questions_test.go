package engine_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// These tests ask what a person comes with, read the text that a person reads, and paste what it prints.

// commandsIn returns the lines of shell that an answer prints.
func commandsIn(r lab.Result) (commands []string) {
	for _, match := range regexp.MustCompile(`(?m)^    ((?:sudo|safe-ipam|docker) .*)$`).FindAllStringSubmatch(r.Stdout, -1) {
		commands = append(commands, match[1])
	}
	return commands
}

// onlyCommand returns the command of an answer that must have just one.
func onlyCommand(t lab.T, r lab.Result) string {
	t.Helper()
	commands := commandsIn(r)
	if len(commands) != 1 {
		t.Fatalf("want one command in:\n%s", r)
	}
	return commands[0]
}

func firstLine(r lab.Result) string {
	line, _, _ := strings.Cut(r.Stdout, "\n")
	return line
}

// mergingCompose has the host use a Compose that can merge an override, and returns its command.
func mergingCompose(d *lab.Docker) []string {
	d.T.Helper()
	for version, command := range d.Composes() {
		if !strings.HasPrefix(version, "1.") {
			d.Env = append(d.Env, "PATH="+filepath.Dir(command[0])+":"+os.Getenv("PATH"))
			return command
		}
	}
	d.T.Fatalf("no Compose 2 or later is installed")
	return nil
}

func TestAMachineIsOutOfReach(t *testing.T) {
	d, router := bareDocker(t)
	router.IP("addr add 10.20.0.5 dev lo", "addr add 10.30.0.5 dev lo")
	d.Docker("network create --subnet 10.20.0.0/24 --label com.docker.compose.project=erp legacy")
	d.Container("app", "--network legacy")
	d.Container("other", "")
	lab.Equal(t, "the host reaches it at first", d.Pings("10.20.0.5"), false)

	// Nothing leaves the host for the address, and nobody looks for it on the bridge.
	d.IP("neigh flush all")
	d.Run("iptables", "-A", "OUTPUT", "-d", "10.20.0.5")
	answer := d.CLI("doctor", "10.20.0.5").Expect(t, 1, "where no container has that address")
	lab.Equal(t, "the answer", firstLine(answer), "Network legacy of project erp hides 10.20.0.5.")
	lab.Equal(t, "complaints", answer.Stderr, "")
	lab.Equal(t, "packets sent", strings.Fields(d.Run("iptables", "-nvL", "OUTPUT", "1"))[0], "0")
	lab.Omits(t, d.Run("ip", "neigh"), "10.20.0.5")

	d.CLI("doctor").Expect(t, 0, "safe-ipam doctor ADDRESS")
	check := d.CLI("check", "10.20.0.5/32").Expect(t, 1, "network legacy", "safe-ipam doctor 10.20.0.5")
	lab.NeverSays(t, check.String(), "which is free", "plugin")
	lab.Omits(t, check.String(), "br-")
	d.CLI("doctor", "10.20.0.2").Expect(t, 0, "is the address of container app, on network legacy")
	d.CLI("doctor", "10.20.0.0/16").Expect(t, 1, "hides 10.20.0.0/24, a part of 10.20.0.0/16", "by the default route")
	d.CLI("doctor", "10.30.0.5").
		Expect(t, 0, "No Docker network hides 10.30.0.5", "to the router "+lab.RouterAddr+" on eth0", "containers go the same way")
	hosts := lab.WriteFile(t, d.Dir+"/hosts", "10.20.0.5 erp.example\n")
	d.Run("mount", "--bind", hosts, "/etc/hosts")
	d.CLI("doctor", "https://erp.example:8443/login").Expect(t, 1, "hides erp.example (10.20.0.5)")

	typed(d, onlyCommand(t, answer))
	lab.Equal(t, "the host and its containers reach it",
		fmt.Sprint(d.Pings("10.20.0.5"), d.Reaches("app", "10.20.0.5"), d.Reaches("other", "10.20.0.5")), "true true true")
	d.CLI("doctor", "10.20.0.5").Expect(t, 0, "No Docker network hides 10.20.0.5")
	d.CLI("check", "10.20.0.0/24").Expect(t, 1, "EXCLUDE")

	// A second cure keeps the first, and gets past a fixed address.
	d.Docker("network create --subnet 10.30.0.0/24 fixed")
	d.Container("db", "--network fixed --ip 10.30.0.9")
	typed(d, onlyCommand(t, d.CLI("doctor", "10.30.0.5").Expect(t, 1)))
	lab.Equal(t, "the container reaches the second", d.Reaches("db", "10.30.0.5"), true)
	for _, subnet := range []string{"10.20.0.0/24", "10.30.0.0/24"} {
		d.CLI("check", subnet).Expect(t, 1, "EXCLUDE")
	}

	// Docker has forgotten this one.
	d.IP("link add br-0123456789ab up type bridge", "addr add 10.40.0.1/24 dev br-0123456789ab")
	typed(d, onlyCommand(t, d.CLI("doctor", "10.40.0.5").Expect(t, 1, "The stray bridge br-0123456789ab hides 10.40.0.5")))
	d.CLI("doctor", "10.40.0.5").Expect(t, 0)

	// The driver names a network too, once the agent has told it.
	lab.Await(t, "a refusal with the name", func() bool {
		return strings.Contains(d.TryDocker("network create --ipam-driver safe-ipam --subnet "+d.Subnet("legacy").String()+" twin").
			Stderr, "(network legacy)")
	})
}

func TestAnAddressStaysFree(t *testing.T) {
	d, router := bareDocker(t)
	compose := mergingCompose(d)
	router.IP("addr add 172.18.0.77 dev lo", "addr add 10.40.0.77 dev lo")
	d.Docker("network create automatic")
	shop := composed(d, compose, "shop", fmt.Sprintf(`services:
  web: {image: %q, command: sleep 86400, stop_signal: SIGKILL, container_name: web}
networks:
  default: {ipam: {config: [{subnet: 10.40.0.0/24}]}}
`, lab.Image))
	shop("up", "-d")

	typed(d, onlyCommand(t, d.CLI("doctor", "172.18.0.77", "10.40.0.77").Expect(t, 1, "Network automatic hides", "of project shop hides")))
	typed(d, "cd shop", strings.Join(compose, " ")+" down", strings.Join(compose, " ")+" up -d")
	d.Docker("network rm automatic")
	for i := range 3 {
		d.Docker(fmt.Sprint("network create later", i))
	}
	lab.Equal(t, "the host reaches both", fmt.Sprint(d.Pings("172.18.0.77"), d.Pings("10.40.0.77")), "true true")
	lab.Equal(t, "the project does", d.Reaches("web", "10.40.0.77"), true)
}

func TestWhereContainersPacketsGo(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create --subnet 10.50.0.0/24 routed")
	d.Docker("network create --subnet 10.51.0.0/24 --internal closed")
	d.Docker("network create --driver macvlan --opt parent=eth0 --subnet 192.168.1.0/24 lan")
	d.IP("route add default dev tun0 table 7", "rule add pref 100 from 10.50.0.0/24 to 10.60.0.0/16 lookup 7",
		"route add unreachable 10.61.0.0/16")
	d.Sysctl("net/ipv4/conf/all/rp_filter", "0")

	d.CLI("doctor", "10.60.0.5").Expect(t, 0, "host go by the default route, to the router",
		"of table 7, straight out on tun0, for those on routed", "internal network, for those on closed", "the same way, for the others")
	d.CLI("doctor", "10.61.0.5").Expect(t, 0, "nowhere")
	d.CLI("doctor", "192.168.1.77").Expect(t, 0, "No Docker network hides", "straight out on the LAN, for those on lan")
	d.CLI("doctor", "10.50.0.1").Expect(t, 0, "this host's own address on network routed")
	d.IP("route add 10.50.0.0/25 via " + lab.RouterAddr)
	d.CLI("doctor", "10.50.0.9").Expect(t, 1, "Network routed hides 10.50.0.9 from its containers", "the route 10.50.0.0/25")
}

func TestStatusShowsDockersNetworks(t *testing.T) {
	d, _ := bareDocker(t)
	for _, args := range [][]string{
		{"status"}, {"status", "--verbose"}, {"doctor"}, {"pick"}, {"check", "10.9.0.0/24"}, {"daemon-config"}, {"metrics"},
	} {
		lab.Omits(t, d.CLI(args...).Expect(t, 0).Stderr, "safe-ipam.sock")
		lab.Omits(t, d.CLIAs(d.DockerGroup(), args...).Stderr, "safe-ipam.sock")
	}

	d.CLI("protect", "--yes", "--restart").Expect(t, 0)
	var rows []string
	for i := range 17 {
		d.Docker(fmt.Sprintf("network create --label com.docker.compose.project=p%d p%[1]d_default", i))
		rows = append(rows, fmt.Sprintf("p%d_default p%[1]d %s", i, d.Subnet(fmt.Sprintf("p%d_default", i))))
	}
	d.Echo()
	d.SetResolvers(d.Container("web", "--network p3_default")) // Neither that nor its connection makes it a hidden machine.
	talk(d, "web", lab.HostAddr)
	status := d.CLI("status").
		Expect(t, 0, append(rows, rows[3]+" 2 of 254 ok", "Docker has room for 1000 more networks at least in its pools, 172.18.0.0/16")...)
	lab.Equal(t, "the first line", firstLine(status), "This host is protected.")
	lab.NeverSays(t, status.String(), "Settings")
	lab.Omits(t, status.String(), "10.72.0.0", "\x1b")
	lab.Equal(t, "for the docker group", d.CLIAs(d.DockerGroup(), "status").Stdout, status.Stdout)
	d.CLI("status", "--verbose").Expect(t, 0, rows[0], "10.72.0.0/13 in /24", "PROTECT_HOST")
	d.CLI("status", "--json").Expect(t, 0, `"docker_networks"`, `"pools"`, `"obstacles"`, `"setting_values"`)

	firstLines := func(want string) {
		t.Helper()
		for _, args := range [][]string{{"status"}, {"doctor"}, {"protect", "--dry-run"}} {
			lab.Equal(t, args[0], firstLine(d.CLI(args...)), want)
		}
	}
	d.CLI("set", "AUTO_MOVE=false").Expect(t, 0)
	d.Docker("network create --subnet 10.5.0.0/24 clash")
	d.IP("route add 10.5.0.0/16 via " + lab.RouterAddr)
	firstLines("This host is protected, but network clash collides.")
	d.CLI("status").Expect(t, 0, "clash - 10.5.0.0/24 1 of 254 collides")
	d.Docker("network rm clash")

	d.Docker("network create --subnet 192.168.1.0/25 taker")
	lab.Await(t, "the rescue", func() bool { return strings.Contains(d.CLI("status").Stdout, "isolated") })
	firstLines("This host is protected, but network taker is isolated.")
	d.Docker("network rm taker")

	d.Stop(syscall.SIGTERM)
	firstLines("This host is protected, but Docker is not running.")
}

func TestOneCauseHasOneCommand(t *testing.T) {
	t.Parallel()
	for _, protected := range []bool{false, true} {
		t.Run(fmt.Sprint("protected=", protected), func(t *testing.T) {
			parallel(t)
			s := newSite(t, "192.168.1.20/24")
			if protected {
				s.CLI("protect", "--yes", "--restart").Expect(t, 0)
			}
			for _, name := range []string{"shop", "blog"} {
				s.Docker.Docker("network create " + name)
				s.Container(name, "--network "+name)
			}
			vpns["company-table"].change(s.Host, "add")
			lab.Equal(t, "a container is online", s.Reaches("shop", lab.Beyond), false)

			answer := s.CLI("doctor").Expect(t, 1, "networks blog, bridge and shop: each subnet overlaps the route 172.16.0.0/12")
			lab.Contains(t, firstLine(answer), "3 networks are cut off")
			lab.Equal(t, "causes", len(regexp.MustCompile(`(?m)^(error|warning) `).FindAllString(answer.Stdout, -1)), 1)
			lab.NeverSays(t, answer.String(), "daemon-config")
			lab.Omits(t, answer.String(), "br-")
			for line := range strings.Lines(s.CLI("protect", "--dry-run", "--restart").Stdout) {
				if len(line) > 300 {
					t.Errorf("a line of the plan has %d characters: %s", len(line), line)
				}
			}

			typed(s.Docker, onlyCommand(t, answer))
			s.CLI("doctor").Expect(t, 0, "ok: no problem")
			lab.Equal(t, "the containers are online", s.Reaches("shop", lab.Beyond) && s.Reaches("blog", lab.Beyond), true)
		})
	}
}

func TestPoolOverlaps(t *testing.T) {
	t.Parallel()
	for name, protected := range map[string]bool{"bare": false, "protected": true} {
		t.Run(name, func(t *testing.T) {
			d, _ := bareDocker(t)
			compose := mergingCompose(d)
			if protected {
				d.CLI("protect", "--yes", "--restart").Expect(t, 0)
			}
			d.Docker("network create p3")
			d.Container("worker", "--network p3")
			// On the protected host p3 is a /24, and the next block lies in the pin too.
			file := lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"), fmt.Sprintf(`services:
  web: {image: %q, command: sleep 86400, stop_signal: SIGKILL}
networks:
  default: {ipam: {config: [{subnet: 172.18.0.0/16}]}}
`, lab.Image))
			up := slices.Concat(compose[1:], []string{"-p", "shop", "up", "-d"})
			d.Try(compose[0], up...).Expect(t, 1, "Pool overlaps")

			answer := d.CLI("check").Expect(t, 1, "p3 is in the way")
			lab.NeverSays(t, answer.String(), "omit the subnet")
			lab.Omits(t, answer.String(), "br-")
			d.CLI("check", "172.18.0.0/16").Expect(t, 1, "p3 is in the way")
			d.CLI("check", "--fix", "--write").Expect(t, 1, "p3 is in the way", "No file of this project has to change")
			overrides, _ := filepath.Glob(strings.TrimSuffix(file, "yaml") + "override.*")
			lab.Equal(t, "overrides", len(overrides), 0)
			if !protected {
				lab.Equal(t, "the command", onlyCommand(t, answer), "safe-ipam move p3")
			}

			typed(d, onlyCommand(t, answer))
			d.Run(compose[0], up...)
			lab.Equal(t, "the other container is online", d.Reaches("worker", lab.Beyond), true)
		})
	}
}

func TestPoolsAreFullySubnetted(t *testing.T) {
	d, _ := bareDocker(t, "--iptables=false")
	for i := 0; d.TryDocker(fmt.Sprint("network create n", i)).Status == 0; i++ {
		if i > 31 {
			t.Fatal("Docker's default pools hold more than 31 networks")
		}
	}
	answer := d.CLI("doctor").Expect(t, 1, "no block left")
	lab.Contains(t, firstLine(answer), "Docker can make no network")
	lab.Contains(t, firstLine(d.CLI("status").Expect(t, 0, "room for 0 more networks")), "Docker can make no network")
	typed(d, commandsIn(answer)[0])
	d.Docker("network create one-more")
	d.CLI("doctor").Expect(t, 0)
}

func TestAPinDoesNotFit(t *testing.T) {
	const project = `services:
  dns:
    image: IMAGE
    container_name: dns
    command: sleep 86400
    stop_signal: SIGKILL
    networks: {default: {ipv4_address: "NET.254", ipv6_address: "fd00:1::53"}}
  web:
    image: IMAGE
    container_name: web
    command: sleep 86400
    stop_signal: SIGKILL
    dns: ["NET.254"]
    extra_hosts: ["resolver:NET.254", "resolver6:fd00:1::53"]
    ports: ["NET.1:8080:80"]
    environment: ["UPSTREAM=NET.254:53", "PASSWORD=$${NOT_A_VARIABLE}"]
    volumes: ["./web.conf:/web.conf:ro"]
networks:
  default:
    enable_ipv6: true
    ipam: {config: [{subnet: "NET.0/24", gateway: "NET.1", ip_range: "NET.128/26"}, {subnet: "fd00:1::/64"}]}
`
	t.Parallel()
	for name, net := range map[string]string{"in-a-variable": "${NET:-172.22.1}", "in-full": "172.22.1"} {
		t.Run(name, func(t *testing.T) {
			parallel(t)
			h := lab.NewHost(t)
			h.ConnectAs("172.22.1.20/24")
			h.IP("addr add fd00:1::20/64 dev eth0 nodad")
			d := h.StartDocker()
			compose := strings.Join(mergingCompose(d), " ")
			content := strings.NewReplacer("IMAGE", lab.Image, "NET", net).Replace(project)
			file := lab.WriteFile(t, filepath.Join(d.Dir, "shop", "compose.yaml"), content)
			lab.WriteFile(t, filepath.Join(d.Dir, "shop", "web.conf"), "# for the proxy\nresolver 172.22.1.254;\n")
			const mine = "# Mine.\nservices:\n  web:\n    labels: {owner: me}\n"
			override := lab.WriteFile(t, filepath.Join(d.Dir, "shop", "compose.override.yaml"), mine)
			inShop := func(line string) lab.Result {
				return d.Try("sh", "-c", "PATH="+filepath.Dir(lab.StaticBinary(t))+":$PATH; cd shop; "+line)
			}
			files := func() string { return inShop("cat .env *").Stdout }

			answer := inShop("safe-ipam check").Expect(t, 1, "default gateway 172.22.1.1")
			lab.NeverSays(t, answer.String(), "omit the subnet")
			before := files()
			inShop("safe-ipam check --fix").Expect(t, 1, "Nothing is changed yet")
			lab.Equal(t, "the files after a mere look", files(), before)

			inShop(onlyCommand(t, answer)).Expect(t, 0, "web.conf:2 172.22.1.254 172.16.128.254")
			lab.Omits(t, inShop(compose+" config").Expect(t, 0, "owner: me").Stdout, "172.22.1.", "fd00:1:")
			lab.Equal(t, "the project's own file", d.Run("cat", file)+"\n", content)
			lab.Equal(t, "the user's override", strings.HasPrefix(d.Run("cat", override), mine), true)
			inShop(compose+" up -d").Expect(t, 0)
			lab.Equal(t, "it is online", d.Pings(lab.Beyond) && d.Reaches("web", lab.Beyond) && d.Reaches("web", "172.16.128.254"), true)
			lab.Contains(t, d.Docker("exec web busybox env"), "UPSTREAM=172.16.128.254:53", "PASSWORD=${NOT_A_VARIABLE}")
			lab.Contains(t, d.Docker("port web"), "172.16.128.1:8080")

			after := files()
			inShop("safe-ipam check --fix --write").Expect(t, 0, "No file of this project has to change")
			lab.Equal(t, "the files after a second run", files(), after)
		})
	}
}

func TestANetworkIsFull(t *testing.T) {
	d, _ := docker(t)
	for name, flags := range map[string]string{
		"tiny":   "--subnet 10.6.0.0/29",
		"ours":   "--subnet 10.7.0.0/29 --ipam-driver safe-ipam",
		"ranged": "--subnet 10.8.0.0/24 --ip-range 10.8.0.8/30 --gateway 10.8.0.1",
	} {
		d.Docker("network create " + flags + " " + name)
		run := func(i int) lab.Result {
			return d.TryDocker(fmt.Sprintf("run --detach --stop-signal KILL --name %s%d --network %[1]s %[3]s sleep 86400", name,
				i, lab.Image))
		}
		last := 0
		for ; run(last).Status == 0; last++ {
			if last == 1 {
				d.CLI("doctor").Expect(t, 0)
			}
		}
		answer := d.CLI("doctor").Expect(t, 1, "[network-nearly-full]: network "+name)
		lab.Contains(t, firstLine(d.CLI("status")), "network "+name+" is nearly full")
		typed(d, commandsIn(answer)[0])
		d.Docker(fmt.Sprint("start ", name, last))
		lab.Equal(t, "the last container reaches the first", d.Reaches(fmt.Sprint(name, last), d.Addresses(name+"0")), true)
		d.CLI("doctor").Expect(t, 0)
		typed(d, "docker rm --force $(docker ps --all --quiet)")
	}
}

func TestProtectWarnsOfSwarmsPool(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.ConnectAs("10.0.0.20/24")
	d := h.StartDocker()
	d.CLI("protect", "--dry-run").Expect(t, 0, "docker swarm init", "default gateway 10.0.0.1")
	done := d.CLI("protect", "--yes", "--restart").Expect(t, 0, "Swarm's default pool 10.0.0.0/8")
	typed(d, regexp.MustCompile(`docker swarm init --.*`).FindString(done.Stdout))
	lab.Await(t, "ingress", func() bool { return strings.Contains(d.TryDocker("network inspect ingress").Stdout, `"Subnet"`) })
	d.CLI("doctor").Expect(t, 0, "ok: no problem")
	lab.NeverSays(t, d.CLI("protect", "--dry-run").String(), "swarm init")
}

func TestAnAliasThatWorks(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("plugin create safe-ipam", lab.PluginDir(t))
	d.Docker("plugin enable safe-ipam")
	d.CLI("doctor").Expect(t, 1, "error [wrong-alias]")

	d.Docker("network create --ipam-driver safe-ipam:latest tagged")
	lab.NeverSays(t, d.CLI("doctor").Expect(t, 0, "note [wrong-alias]").String(), "--force")
	d.Docker("network rm tagged")

	d.Docker("volume ls") // That has dockerd look through the host's plugins.
	d.Docker("network create --ipam-driver safe-ipam bare")
	lab.NeverSays(t, d.CLI("doctor").Expect(t, 0, "note [wrong-alias]").String(), "--force")
}

func TestAFirewallsFixOutlastsTheNetwork(t *testing.T) {
	t.Parallel()
	for name, hasLookalike := range map[string]bool{"plain": false, "with-br-lan": true} {
		t.Run(name, func(t *testing.T) {
			d, router := bareDocker(t)
			d.Echo()
			if hasLookalike {
				d.Cable("br-lan", router, "second")
				d.IP("addr add 10.9.0.2/24 dev br-lan")
				router.IP("addr add 10.9.0.1/24 dev second")
			}
			for i, firewall := range []string{
				`nft 'add table inet filter; add chain inet filter input { type filter hook input priority 0; }; add rule inet filter input meta l4proto tcp reject'`,
				`nft delete table inet filter; iptables -A INPUT -p tcp -j REJECT`,
			} {
				typed(d, firewall)
				d.Docker("network create app")
				answer := d.CLI("doctor", "--probe", "app").Expect(t, 1, "[probe-firewall]")
				lab.Omits(t, answer.String(), d.Docker("network inspect --format {{.Id}} app")[:12])
				typed(d, commandsIn(answer)[i])

				d.Docker("network rm app")
				d.Docker(fmt.Sprint("network create between", i))
				d.Docker("network create app")
				d.CLI("doctor", "--probe", "app").Expect(t, 0, "works")
				lab.Equal(t, "the LAN gets in", router.Connects("", lab.HostAddr, lab.EchoPort, time.Second) ||
					hasLookalike && router.Connects("", "10.9.0.2", lab.EchoPort, time.Second), false)
				d.Docker("network rm app")
			}
		})
	}
}

func TestAHealthyWrapLogsNoError(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	d := scratchVarLib(h)
	wrap := entrypoint(h, "safe-ipam wrap -- dockerd")
	wrap.AwaitLog(lab.AgentReady)
	d.Network("app", "")
	d.Docker("network create plain")
	for line := range strings.Lines(wrap.Log()) {
		if strings.Contains(line, "level=error") && strings.Contains(line, "safe-ipam") {
			t.Errorf("the log has: %s", line)
		}
	}
	d.TryDocker("network create --subnet 192.168.1.0/24 bad").Expect(t, 1, denied)
	wrap.Stop(syscall.SIGTERM)
}
