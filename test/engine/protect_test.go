package engine_test

import (
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/protect"
	"safe-ipam/test/lab"
)

// No lab host has systemd, so only --restart restarts its dockerd. test/vm shows the default.

var protectNetworks = flag.Int("protect.networks", 34,
	"how many unedited networks each protected host makes; Docker's default pools hold 31")

// runProtect fails unless it exits with this status, and returns the result.
func runProtect(h *lab.Host, status int, args ...string) protect.Result {
	h.T.Helper()
	return lab.JSON[protect.Result](h.T, h.CLI(append([]string{"protect", "--json"}, args...)...).Expect(h.T, status))
}

// states returns the steps that are not ok, as "name:state".
func states(r protect.Result) string {
	var all []string
	for _, s := range r.Steps {
		if s.State != protect.OK {
			all = append(all, fmt.Sprint(s.Name, ":", s.State))
		}
	}
	return strings.Join(all, " ")
}

func daemonFile(h *lab.Host) *dockerd.File {
	h.T.Helper()
	config := dockerd.ReadConfig(dockerd.Flags{}, h.Path(lab.DaemonJSON))
	lab.Must(h.T, config.FileErr)
	return config.File
}

// bridgeSubnets returns those of all bridge networks.
func bridgeSubnets(d *lab.Docker) []netip.Prefix {
	d.T.Helper()
	all, err := cidr.ParseList(d.Run("sh", "-c",
		`docker network inspect --format '{{range .IPAM.Config}}{{.Subnet}} {{end}}' $(docker network ls -q --filter driver=bridge)`))
	lab.Must(d.T, err)
	return all
}

func keepsOut(d *lab.Docker, of ...string) {
	d.T.Helper()
	for _, subnet := range bridgeSubnets(d) {
		for _, span := range of {
			if subnet.Overlaps(netip.MustParsePrefix(span)) {
				d.T.Errorf("a network has %s, in %s", subnet, span)
			}
		}
	}
}

// processes tells each running container's process from any other.
func processes(d *lab.Docker) string {
	return d.Run("sh", "-c", `docker inspect --format '{{.Name}} {{.State.Pid}} {{.State.StartedAt}}' $(docker ps -q) | sort`)
}

func isProtected(d *lab.Docker) bool {
	return lab.JSON[audit.Protection](d.T, d.CLI("status", "--json")).Protected
}

// servePort publishes port 8080 from a container on a network.
func servePort(d *lab.Docker, network string) {
	d.Docker("run --detach --stop-signal KILL --name web --publish 8080:80 --network "+network+" "+lab.Image+" nc -ll -p 80 -e sh -c",
		"echo hello")
}

// reachesPort has a new machine behind the router connect to that.
func reachesPort(router *lab.Host, from, to string) {
	router.T.Helper()
	router.IP("addr add "+from+" dev lo", "route replace "+to+" dev lan src "+from)
	lab.Await(router.T, from+" to reach the port", func() bool {
		return router.Try("busybox", "nc", "-w", "2", to, "8080").Stdout == "hello\n"
	})
}

func TestProtectKeepsUneditedNetworksOffTheSite(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		address, site string
		offices       []string
	}{
		{"192.168.1.20/24", "192.168.0.0/16", []string{"192.168.16.5", "192.168.32.5"}},
		{"172.17.1.20/24", "172.17.0.0/16", []string{"172.17.16.5", "172.17.32.5"}},
		{"172.31.1.20/20", "172.31.0.0/16", []string{"172.31.16.5", "172.31.32.5"}},
		{"10.0.1.20/24", "10.0.0.0/8", []string{"10.73.0.5", "10.72.0.5"}},
	} {
		t.Run(c.address, func(t *testing.T) {
			parallel(t)
			h := lab.NewHost(t)
			router := h.ConnectAs(c.address)
			d := h.StartDocker()
			lab.Contains(t, strings.SplitN(d.CLI("doctor").Expect(t, 0, "warning [unprotected]", "sudo safe-ipam protect").
				Stdout, "\n", 2)[0], "This host is not protected")

			r := runProtect(h, 0, "--yes", "--restart")
			lab.Equal(t, "steps", states(r), "install:done daemon-config:done restart:done")
			lab.Equal(t, "changed and protected", r.Changed && r.Protected, true)
			pools, _ := daemonFile(h).Pools()
			lab.Equal(t, "room for 1,000 networks", cidr.CountBlocks(pools) >= 1000, true)

			// Compose makes half of them, in one project.
			project := "services: {a: {image: " + lab.Image + ", command: 'true', networks: [NAMES]}}\nnetworks: {NAMES}"
			composes := d.Composes()
			for i := 0; i < *protectNetworks/2; i++ {
				d.Docker("network create", fmt.Sprint("net", i))
			}
			for i, version := range slices.Sorted(maps.Keys(composes)) {
				var names []string
				for n := i; n < *protectNetworks/2; n += len(composes) {
					names = append(names, fmt.Sprint("n", n))
				}
				file := lab.WriteFile(t, filepath.Join(d.Dir, fmt.Sprint("project", i), "compose.yaml"),
					strings.ReplaceAll(project, "NAMES", strings.Join(names, ", ")))
				d.Run(composes[version][0], append(composes[version][1:], "-f", file, "up", "--no-start")...)
			}
			lab.Equal(t, "networks", len(bridgeSubnets(d)), *protectNetworks+1)
			keepsOut(d, c.site)
			servePort(d, "net0")
			for _, office := range c.offices {
				reachesPort(router, office, strings.Split(c.address, "/")[0])
			}
			lab.Equal(t, "doctor's first line", strings.SplitN(d.CLI("doctor").Expect(t, 0).Stdout, "\n", 2)[0], "This host is protected.")
			lab.Equal(t, "steering routes", d.Steering(), map[string]string{"192.168.0.0/16": "192.168.224.0/19"}[c.site])
			lab.Equal(t, "a second run", states(runProtect(h, 0, "--check")), "")
		})
	}
}

func TestProtectAsksFirst(t *testing.T) {
	d, _ := bareDocker(t)
	d.CLI("protect").Expect(t, 2, "todo install", "add --yes")
	d.CLI("protect", "--dry-run").Expect(t, 0, "todo daemon-config", "pending restart", "systemd does not run it")
	lab.Equal(t, "the plan", states(runProtect(d.Host, 1, "--check", "--restart")), "install:todo daemon-config:todo restart:todo")
	d.CLI("protect", "--yes", "--exclude", "10/8").Expect(t, 2, "did you mean 10.0.0.0/8?", "nothing was changed")
	d.CLIAs(d.DockerGroup(), "protect", "--yes").Expect(t, 2, "sudo")
	answer := func(line string) lab.Result {
		cmd := d.Command("script", "--quiet", "--return", "--command", lab.StaticBinary(t)+" protect", "/dev/null")
		cmd.Stdin = strings.NewReader(line)
		return d.Exec(cmd)
	}
	answer("n\n").Expect(t, 1, "Go ahead? [y/N]", "nothing was changed")
	d.CLI("unprotect").Expect(t, 0, "There is nothing to take back")
	lab.Equal(t, "what is there", d.Run("ls", "-A", "/etc/docker")+d.Docker("plugin ls -q"),
		map[bool]string{true: "key.json"}[isDocker20(d)])

	answer("y\n").Expect(t, 0, "done install", "This host is protected, and a restart of Docker is pending")
	d.CLI("protect").Expect(t, 0, "There is nothing to change")
	d.CLI("unprotect").Expect(t, 0, "remove the driver and the agent")
	lab.Equal(t, "what is left", d.Run("ls", "-A", "/etc/docker")+d.Docker("plugin ls -q")+d.Steering(),
		map[bool]string{true: "key.json"}[isDocker20(d)])
}

func TestProtectStopsNoContainer(t *testing.T) {
	d, router := bareDocker(t)
	d.Docker("network create app")
	servePort(d, "app")
	for i := range 19 {
		d.Container(fmt.Sprint("c", i), []string{"", "--network app"}[i%2])
	}
	before := processes(d)

	// While the restart is pending, Docker has only its default pools.
	lab.Equal(t, "steps", states(runProtect(d.Host, 0, "--yes", "--no-restart")), "install:done daemon-config:done restart:pending")
	d.CLI("status").Expect(t, 0, "This host is protected, and a restart of Docker is pending. Docker has room for 21 more networks now. "+
		"The next restart or reboot brings the new address pools.")
	lab.Equal(t, "changed by a second run", runProtect(d.Host, 0, "--yes", "--no-restart").Changed, false)
	made := 0
	for ; made < 13+8; made++ { // The rest of 172.16.0.0/12, and the upper half of the presumed LAN.
		lab.Await(t, "an open block", func() bool { return d.TryDocker("network create", fmt.Sprint("net", made)).Status == 0 })
	}
	d.TryDocker("network create none-left").Expect(t, 1)
	keepsOut(d, "192.168.0.0/17")
	reachesPort(router, "192.168.16.5", lab.HostAddr)
	lab.Equal(t, "datagrams lost to a steering route", len(func() []int { router.EchoUDP(); return d.LostTOS("192.168.16.5") }()), 0)
	lab.Equal(t, "the containers", processes(d), before)
	exhausted := findingOf(d, "engine-pools-exhausted")

	// The pools were chosen while there was room in Docker's own ranges. They are full now, so the cure adds more.
	paste(d, exhausted)
	lab.Equal(t, "containers that run again", len(d.RunningAddresses()), 20)
	d.Docker("network create more")
	lab.Equal(t, "the next subnet", d.Subnet("more").String(), "172.16.128.0/24")
	reachesPort(router, "192.168.32.5", lab.HostAddr)
	for i := range made {
		d.Docker("network rm", fmt.Sprint("net", i))
	}
	lab.Await(t, "only the reserve to be closed", func() bool { return d.Steering() == "192.168.224.0/19" })
	diagnose(d, "")
	d.CLI("protect", "--yes").Expect(t, 0, "There is nothing to change", "This host is protected.")

	d.Restart(syscall.SIGTERM)
	d.AwaitAgent()
	d.Network("named", "")
	lab.Await(t, "protection", func() bool { return isProtected(d) })
}

func TestProtectMovesWhatCollides(t *testing.T) {
	d, router := bareDocker(t)
	for i, name := range []string{"plain", "fixed", "jump"} {
		d.Docker("network create --subnet", fmt.Sprintf("10.50.%d.0/24", i), name)
	}
	d.Docker("network create --subnet 192.168.16.0/20 old")
	d.Container("box-a", "--network plain")
	d.Container("box-b", "--network fixed --ip 10.50.1.7")
	d.Env = append(d.Env, "SSH_CONNECTION="+d.Container("box-c", "--network jump")+" 50000 10.50.2.1 22")
	d.Container("box-d", "")
	router.IP("addr add 172.17.0.9 dev lo")
	d.IP("route add 10.50.0.0/16 via "+lab.RouterAddr, "route add 172.16.0.0/15 via "+lab.RouterAddr)
	before := processes(d)

	r := d.CLI("protect", "--yes", "--no-restart").
		Expect(t, 1, "This host is not protected, and a restart of Docker is pending", "docker0's new subnet",
			"done move network plain: moved from 10.50.0.0/24", "safe-ipam move --renumber fixed", "this SSH session passes through it",
			"safe-ipam move old")
	lab.Equal(t, "the containers after "+r.String(), processes(d), before)
	lab.Equal(t, "the subnets left", fmt.Sprint(d.Subnet("fixed"), d.Subnet("jump"), d.Subnet("old")),
		"10.50.1.0/24 10.50.2.0/24 192.168.16.0/20")
	d.CLI("doctor").Expect(t, 1, "[unprotected]", "protect --yes --restart")

	// docker0 moves only at a start with no container.
	d.Env = d.Env[:len(d.Env)-1]
	lab.Equal(t, "steps", states(runProtect(d.Host, 0, "--yes", "--restart")), "restart:done move:pending move:done")
	lab.Equal(t, "containers that run again", len(d.RunningAddresses()), 4)
	keepsOut(d, "172.16.0.0/15")
	lab.Equal(t, "the machine that docker0 hid", d.Pings("172.17.0.9"), true)
}

func TestSteeringFollowsTheHost(t *testing.T) {
	d, _ := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--restart")
	made := 0
	create := func() {
		for range 3 {
			made++
			d.Docker("network create", fmt.Sprint("net", made))
		}
	}
	steered := func(span string) {
		t.Helper()
		lab.Await(t, span+" to be steered around", func() bool { return d.SteersAround(span) })
	}
	d.IP("route add 172.18.0.0/17 via " + lab.RouterAddr)
	steered("172.18.0.0/17")
	create()
	d.CLI("set", "EXCLUDE+=172.19.0.0/16").Expect(t, 0)
	steered("172.19.0.0/16")
	keepsOut(d, "172.18.0.0/17")

	// A VPN that is down is remembered, and routes that someone removes come back.
	d.Client().AwaitHint(t, "172.18.0.0/17")
	d.IP("route del 172.18.0.0/17", "route flush proto 213")
	steered("172.18.0.0/17")
	d.Network("named", "")

	// A route over all of 172.16.0.0/12 leaves the reserve. Docker 29 loses its place in a range that has a network inside.
	d.IP("route add 172.16.0.0/12 via " + lab.RouterAddr)
	steered("172.21.0.0/16")
	lab.Await(t, "the reserve to be opened", func() bool { return !d.SteersAround("192.168.255.0/24") })
	create()
	liesIn(t, d.Subnet("net4"), "192.168.224.0/19")
	d.IP("route del 172.16.0.0/12")

	d.Docker("plugin disable --force", lab.AgentName)
	steered("172.19.0.0/16")
	d.IP("route flush proto 213")
	create()
	pools, _ := daemonFile(d.Host).Pools()
	lab.Equal(t, "in the pools with no agent", cidr.SetOf(cidr.Bases(pools)...).Covers(d.Subnet("net9")), true)
	d.CLI("doctor").Expect(t, 1, "This host is not protected", "[unprotected]: a new network that names no driver could cut off")
	d.CLI("metrics").Expect(t, 0, "safe_ipam_protected 0")

	d.Docker("plugin enable", lab.AgentName)
	lab.Await(t, "the metric", func() bool { return strings.Contains(d.CLI("metrics").Stdout, "safe_ipam_protected 1") })
	setDaemonJSON(d.Host, "{}")
	d.CLI("doctor").Expect(t, 1, "This host is protected, but", "warning [engine-pools-missing]")
}

// Without a bip, dockerd takes docker0's subnet from its pools at each start.
func TestSteeringLetsDockerStart(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	const own = `{"default-address-pools": [{"base": "10.99.0.0/22", "size": 24}]}`
	setDaemonJSON(h, own)
	d := h.StartDocker()
	lab.Equal(t, "steps", states(runProtect(h, 0, "--yes")), "install:done")
	lab.Equal(t, "the administrator's pools", d.Run("cat", lab.DaemonJSON), own)
	d.CLI("set", "EXCLUDE=10.99.0.0/16").Expect(t, 0)
	lab.Await(t, "steering", func() bool { return d.Steering() != "" })
	d.TryDocker("network create none-left").Expect(t, 1)
	d.Restart(syscall.SIGTERM)
}

func TestProtectKilledAtEachStep(t *testing.T) {
	d, _ := bareDocker(t)
	setDaemonJSON(d.Host, `{"labels": ["a=b"]}`)
	d.Docker("network create --subnet 10.50.0.0/24 app")
	d.Container("web", "--network app")
	d.Container("sidecar", "--network container:web")
	d.IP("route add 10.50.0.0/16 via " + lab.RouterAddr)
	has := func(path, part string) func() bool {
		return func() bool { return holds(path, part) }
	}
	plugins := func(n int) func() bool {
		return func() bool {
			found, _ := filepath.Glob(d.DataRoot() + "/plugins/*/config.json")
			return len(found) >= n
		}
	}
	answers := func(path, part string) func() bool {
		return func() bool { return strings.Contains(d.Get(path, time.Second).Stdout, part) }
	}
	file := d.Path(lab.DaemonJSON)
	record := file + ".safe-ipam-protect"
	for i, reached := range []func() bool{
		has(record, "added"), plugins(1), plugins(2), has(record, "edits"), has(file, "bip"), has(record, `"restart"`), d.Daemon.Exited,
		answers("/containers/json", `"/web"`), answers("/networks", "safe-ipam-move-"),
	} {
		if reached() {
			t.Fatalf("point %d is reached before the run that is to be killed there", i)
		}
		killWhen(t, d.Start(d.SafeIPAM("protect", "--yes", "--restart")), reached)
	}
	lab.Equal(t, "protected", runProtect(d.Host, 0, "--yes", "--restart").Protected, true)
	lab.Equal(t, "left to do", states(runProtect(d.Host, 0, "--check")), "")
	lab.Equal(t, "the containers", containerStates(d), "sidecar:running web:running")
	lab.Equal(t, "their egress", d.Reaches("sidecar", lab.Beyond), true)
	keepsOut(d, "10.50.0.0/16")

	d.CLI("unprotect").Expect(t, 0)
	lab.Equal(t, "daemon.json", strings.Join(strings.Fields(d.Run("cat", lab.DaemonJSON)), ""), `{"labels":["a=b"]}`)
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")
}

func TestUnprotectKeepsWhatIsOthers(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	setDaemonJSON(h, `{"bip": "10.98.0.1/24", "default-address-pools": [{"base": "192.168.64.0/18", "size": 24}]}`)
	d := h.StartDocker()
	d.InstallBoth("--exclude", "10.20.0.0/16", "--log-level", "debug")
	runProtect(h, 0, "--yes", "--no-restart", "--exclude", "10.30.0.0/16", "--log-level", "error")
	lab.Equal(t, "steering", d.Steering(), "192.168.64.0/18")
	d.TryDocker("network create plain").Expect(t, 1)
	d.CLI("set", "LOG_LEVEL=warning").Expect(t, 0)
	d.Run("sed", "-i", `s/"default-address-pools": \[/"mtu": 1400, &{"base": "10.97.0.0\/16", "size": 24},/`, lab.DaemonJSON)

	d.CLI("unprotect", "--dry-run").Expect(t, 0, "todo daemon-config")
	d.CLI("unprotect").Expect(t, 0, "done daemon-config")
	lab.Equal(t, "daemon.json", strings.Join(strings.Fields(d.Run("cat", lab.DaemonJSON)), ""),
		`{"bip":"10.98.0.1/24","mtu":1400,"default-address-pools":[{"base":"192.168.64.0/18","size":24},{"base":"10.97.0.0/16","size":24}]}`)
	lab.Equal(t, "steering", d.Steering(), "")
	d.CLI("status", "--verbose").Expect(t, 0, "This host is not protected", "10.20.0.0/16", "LOG_LEVEL set warning", "agent connected")
	d.CLI("doctor").Expect(t, 0, "[unprotected]")
	d.CLI("unprotect").Expect(t, 0, "There is nothing to take back")

	// What protect has installed goes, but for a driver that is in use.
	d.CLI("uninstall").Expect(t, 0)
	runProtect(h, 0, "--yes", "--no-restart")
	d.Network("app", "")
	d.CLI("unprotect").Expect(t, 0, "the driver stays, since app uses it")
	lab.Equal(t, "what is left", d.Docker("plugin ls --format {{.Name}}")+d.Steering(), lab.PluginName)
	d.Container("web", "--network app")
}

func TestAFailedRestartIsPutBack(t *testing.T) {
	d, _ := bareDocker(t)
	d.Stop(syscall.SIGTERM)
	// This dockerd finds no iptables while its file has pools.
	iptables := d.Run("sh", "-c", "command -v iptables")
	shim := lab.WriteFile(t, d.Dir+"/iptables",
		"#!/bin/sh\n! grep -qs pools "+lab.DaemonJSON+" || exit 3\nexec "+d.Dir+"/xtables-multi \"${0##*/}\" \"$@\"\n")
	lab.CopyFile(t, iptables, d.Dir+"/xtables-multi") // One program serves ip6tables too.
	d.Run("sh", "-c", `chmod +x "$0" && mount --bind "$0" "$1"`, shim, iptables)
	d.StartDaemon()
	d.Container("web", "")

	d.CLI("protect", "--yes", "--restart").
		Expect(t, 2, "dockerd did not come back", "its settings are put back, and it runs again", "This host is not protected")
	lab.Equal(t, "the container", containerStates(d), "web:running")
	lab.Omits(t, d.Run("ls", "/etc/docker"), "daemon.json")
	lab.Equal(t, "what is left", d.Docker("plugin ls -q")+d.Steering(), "")
}

func TestProtectBeforeTheFirstStart(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.ConnectAs("172.17.1.20/24")
	r := runProtect(h, 0, "--yes", "--exclude", "10.73.0.0/16")
	lab.Equal(t, "steps", states(r), "install:done install:pending daemon-config:done")
	lab.Equal(t, "changed by a second run", runProtect(h, 0, "--yes").Changed, false)
	h.CLI("status").Expect(t, 0, "This host is protected, but Docker is not running.")

	d := h.StartDocker()
	d.Docker("network create first")
	keepsOut(d, "172.16.0.0/12", "10.73.0.0/16")
	lab.Equal(t, "steps once it runs", states(runProtect(h, 0, "--yes")), "install:done")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.73.1.0/24 bad").Expect(t, 1, "EXCLUDE")
	lab.Equal(t, "left to do", states(runProtect(h, 0, "--check")), "")
}

func TestProtectOnASwarmNode(t *testing.T) {
	d, router := bareDocker(t)
	d.Docker("swarm init --default-addr-pool 10.200.0.0/16 --advertise-addr", lab.HostAddr)
	lab.Await(t, "ingress to join", func() bool {
		return strings.Contains(d.TryDocker("network inspect docker_gwbridge").Stdout, "gateway_ingress-sbox")
	})
	router.IP("addr add 172.18.0.9 dev lo")
	d.IP("route add 172.18.0.0/15 via " + lab.RouterAddr)
	d.CLI("protect", "--yes", "--no-restart").Expect(t, 1, "the new subnet of docker_gwbridge")

	runProtect(d.Host, 0, "--yes", "--restart")
	keepsOut(d, "172.18.0.0/15")
	lab.Equal(t, "the machine that it hid", d.Pings("172.18.0.9"), true)
	lab.Await(t, "ingress to join again", func() bool {
		return strings.Contains(d.TryDocker("network inspect docker_gwbridge").Stdout, "gateway_ingress-sbox")
	})
	lab.Contains(t, d.Docker("network inspect docker_gwbridge"), `"com.docker.network.bridge.enable_icc": "false"`)
	lab.Equal(t, "left to do", states(runProtect(d.Host, 0, "--check")), "")
}
