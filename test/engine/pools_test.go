package engine_test

import (
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// Each test here is about a host that works while it is bare.

const home = lab.HostAddr + "/24"

func siteAt(t *testing.T, address string) site {
	parallel(t)
	return newSite(t, address)
}

func (s site) protect(args ...string) lab.Result {
	s.T.Helper()
	return s.CLI(append([]string{"protect", "--yes", "--restart"}, args...)...)
}

// create makes a network that names neither a driver nor a subnet, as soon as the agent has followed the host.
func (s site) create(name string) netip.Prefix {
	s.T.Helper()
	var r lab.Result
	eventually(func(int) bool { r = s.TryDocker("network create", name); return r.Status == 0 })
	r.Expect(s.T, 0)
	return s.Subnet(name)
}

func liesIn(t lab.T, subnet netip.Prefix, span string) {
	t.Helper()
	if !netip.MustParsePrefix(span).Contains(subnet.Addr()) {
		t.Errorf("%s is not in %s", subnet, span)
	}
}

func (s site) isOpenToOutsiders() bool {
	return s.router.Connects(lab.Beyond, s.addr, 8080, 4*quickly)
}

func (s site) awaitSteering(span string) {
	s.T.Helper()
	lab.Await(s.T, span+" to be steered around", func() bool { return s.SteersAround(span) })
}

func TestAnAllowListGoesOnWorking(t *testing.T) {
	s := siteAt(t, home)
	s.raise("allow-list")
	file := lab.WriteFile(t, filepath.Join(s.Dir, "shop", "compose.yaml"),
		"services: {app: {container_name: app, image: "+lab.Image+", command: sleep 999, stop_signal: SIGKILL}}")
	composes := s.Composes()
	command := composes[slices.Max(slices.Collect(maps.Keys(composes)))]
	downAndUp := func() bool {
		typed(s.Docker, strings.Join(command, " ")+" -f "+file+" down", strings.Join(command, " ")+" -f "+file+" up -d")
		return s.Running("app").Connects(s.addr, lab.EchoPort, 4*quickly)
	}
	lab.Equal(t, "the database, from a bare host's container", downAndUp(), true)

	s.protect().
		Expect(t, 0, "a new network is a /24", "no longer chooses a subnet in 192.168.0.0/17", "but not the reserve 192.168.224.0/19")
	lab.Equal(t, "the database, from a protected host's", downAndUp(), true)
	diagnose(s.Docker, "")

	// Under a VPN the firewall's range comes before the reserve.
	vpns["company-via"].change(s.Host, "add")
	s.awaitSteering("172.21.255.0/24")
	lab.Equal(t, "the database, under a VPN", downAndUp(), true)
	s.CLI("doctor").Expect(t, 1, "[last-resort-block]", "add its like for 192.168.224.0/19")
	s.Run("iptables", "-I", "INPUT", "-s", "192.168.224.0/19", "-p", "tcp", "--dport", "7", "-j", "ACCEPT")
	s.create("prompt") // No event tells of a new rule.
	s.awaitSteering("172.18.5.0/24")
	lab.Equal(t, "the database, from the reserve", downAndUp(), true)
	liesIn(t, s.Subnet("shop_default"), "192.168.224.0/19")
}

func TestPoolsCanBeChosenAgain(t *testing.T) {
	s := siteAt(t, home)
	s.raise("allow-list")
	s.protect("--pools", "10.200.0.0/14").Expect(t, 0, "Docker leaves 172.16.0.0/12, because POOLS says so",
		"rule 1 of the firewall's chain INPUT (table filter) names 172.16.0.0/12")
	liesIn(t, s.create("elsewhere"), "10.200.0.0/14")
	stale := diagnose(s.Docker, "stale-reference")[0]
	lab.Contains(t, typed(s.Docker, stale.Fix...), "-A INPUT -s 172.16.0.0/12")

	s.protect("--pools", "172.16.0.0/12").Expect(t, 0, "done daemon-config")
	lab.Equal(t, "the next subnet", s.create("back").String(), "172.18.0.0/24")
	lab.Equal(t, "left to do", states(runProtect(s.Host, 0, "--check", "--pools", "172.16.0.0/12")), "")
}

func TestNoFirewalledPortIsOpened(t *testing.T) {
	s := siteAt(t, "10.0.0.5/24")
	s.raise("ufw-docker")
	for i := range 6 {
		s.create(fmt.Sprint("old", i))
	}
	s.protect().Expect(t, 0)
	liesIn(t, s.create("new"), "172.16.0.0/12")
	s.IP("route add 172.16.0.0/12 via 10.0.0.1")
	s.awaitSteering("172.24.255.0/24")
	liesIn(t, s.create("routed"), "192.168.0.0/16")
	servePort(s.Docker, "routed")
	lab.Equal(t, "the port, from the LAN", s.router.Connects("", s.addr, 8080, surely), true)
	lab.Equal(t, "the port is open to outsiders", s.isOpenToOutsiders(), false)

	s.IP("route add 10.0.0.0/8 via 10.0.0.1")
	s.TryDocker("network create --ipam-driver safe-ipam named").Expect(t, 1, "chain DOCKER-USER", "name it with POOLS=198.18.0.0/15")
}

func TestACommonPinStaysFree(t *testing.T) {
	s := siteAt(t, "10.0.0.5/24")
	s.protect().Expect(t, 0)
	s.create("one")
	s.create("two")
	s.Docker.Docker("network create --subnet 172.22.1.0/24 mail")
}

func TestThePlanNamesWhatDocker0LeavesBehind(t *testing.T) {
	s := siteAt(t, home)
	s.Container("relay",
		"--add-host mail:172.17.0.1 --publish 172.17.0.1:2525:25 --env DB=postgres://app:hunter2@172.17.0.1:5432/app --env OTHER=10.9.9.9")
	plan := s.CLI("protect", "--dry-run", "--exclude", "172.17.0.0/16").Expect(t, 0,
		"extra_hosts of container relay names 172.17.0.1, but docker0 moves to 172.16.128.1/24", "a published port of container relay",
		"the variable DB of container relay")
	lab.Omits(t, plan.String(), "hunter2", "OTHER")
	lab.Omits(t, s.CLI("protect", "--dry-run").Expect(t, 0, "todo daemon-config").String(), "relay")

	s.Docker.Docker("rm --force relay")
	s.Container("relay", "--add-host mail:172.17.0.1")
	s.protect("--exclude", "172.17.0.0/16").Expect(t, 0)
	lab.Contains(t, diagnose(s.Docker, "stale-reference")[0].Message, "extra_hosts of container relay names 172.17.0.1")
	s.Docker.Docker("rm --force relay")
	diagnose(s.Docker, "")
}

func TestMoveHeedsReferences(t *testing.T) {
	s := siteAt(t, home)
	s.raise("allow-list")
	s.create("free")
	s.create("named")
	s.Container("web", "--network free")
	s.Docker.Docker("create --name proxy --env TRUSTED=127.0.0.1,172.19.0.0/16", lab.Image, "true")
	s.IP("route add 172.18.0.0/15 via " + lab.RouterAddr)

	// A network stays in the range that the firewall names.
	s.CLI("move", "free").Expect(t, 0, "to 172.20.0.0/24")
	lab.Equal(t, "the database", s.Running("web").Connects(s.addr, lab.EchoPort, surely), true)
	s.CLI("move", "named").Expect(t, 1, "the variable TRUSTED of container proxy names 172.19.0.0/16", "add --renumber")
	s.CLI("protect", "--dry-run").Expect(t, 0, "safe-ipam move --renumber named", "the variable TRUSTED of container proxy")
	typed(s.Docker, diagnose(s.Docker, "route-shadowed")[0].Fix...)
	lab.Contains(t, diagnose(s.Docker, "stale-reference")[0].Message, "TRUSTED", "172.20.1.0/24")
	s.Docker.Docker("rm proxy")
	diagnose(s.Docker, "")
}

func TestACompanyVPNLeavesRoom(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"company-via", "company-on-link"} {
		t.Run(name, func(t *testing.T) {
			s := siteAt(t, home)
			s.protect().Expect(t, 0)
			lab.Equal(t, "the reserve is closed", s.SteersAround("192.168.224.0/19"), true)
			vpns[name].change(s.Host, "add")
			lab.Await(t, "the reserve to be opened", func() bool { return !s.SteersAround("192.168.255.0/24") })
			liesIn(t, s.create("x"), "192.168.224.0/19")

			s.Restart(syscall.SIGTERM)
			s.AwaitAgent()
			liesIn(t, s.create("y"), "192.168.224.0/19")
			s.Client().AwaitHint(t, "172.16.0.0/12")
			vpns[name].change(s.Host, "del")
			s.awaitSteering("172.18.0.0/16")
			typed(s.Docker, findingOf(s.Docker, "last-resort-block").Fix...)
			lab.NeverSays(t, s.CLI("doctor").Expect(t, 0, "This host is protected").Stdout, "last-resort-block")
		})
	}
}

func TestAStoppedAgentLeavesTheReserveOpen(t *testing.T) {
	s := siteAt(t, home)
	s.protect().Expect(t, 0)
	s.Docker.Docker("plugin disable --force", lab.AgentName)
	vpns["company-on-link"].change(s.Host, "add")
	liesIn(t, s.create("x"), "192.168.224.0/19")
}

// A bare Docker keeps docker0 through a restart, and so starts under any routes.
func TestDockerAlwaysStarts(t *testing.T) {
	t.Parallel()
	for name, hinder := range map[string]func(site){
		"every pool is excluded": func(s site) {
			s.CLI("set", "EXCLUDE="+allPrivate).Expect(s.T, 0)
			lab.Await(s.T, "no block to be left", func() bool {
				return strings.Contains(s.CLI("doctor").Stdout, "[engine-pools-exhausted]")
			})
			s.Managed(lab.AgentName).Signal(syscall.SIGKILL)
		},
		"a VPN has every pool": func(s site) { vpns["private-on-link"].change(s.Host, "add") },
		"a VPN has everything": func(s site) { vpns["halves-on-link"].change(s.Host, "add") },
		"a VPN is up at boot, with no agent": func(s site) {
			s.Docker.Docker("plugin disable --force", lab.AgentName)
			s.Stop(syscall.SIGTERM)
			s.IP("route flush proto 213", "link del docker0")
			vpns["company-on-link"].change(s.Host, "add")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := siteAt(t, home)
			s.protect().Expect(t, 0)
			hinder(s)
			s.Restart(syscall.SIGTERM)
			lab.Equal(t, "a container's address", s.Container("web", ""), "172.17.0.2")
		})
	}
}

func TestABusyHostHasRoomUntilItsRestart(t *testing.T) {
	s := siteAt(t, home)
	for i := range 14 {
		s.create(fmt.Sprint("old", i))
	}
	s.Container("web", "--network old0")
	s.CLI("protect", "--yes").Expect(t, 0, "172.16.128.0/17", "This host is protected, and a restart of Docker is pending")
	liesIn(t, s.create("x"), "192.168.192.0/18")
	cure := findingOf(s.Docker, "last-resort-block")
	for i := range 7 {
		liesIn(t, s.create(fmt.Sprint("more", i)), "192.168.128.0/17")
	}
	s.TryDocker("network create none-left").Expect(t, 1)

	typed(s.Docker, cure.Fix...)
	liesIn(t, s.create("y"), "172.16.128.0/17")
	diagnose(s.Docker, "hint-shadowed hint-shadowed hint-shadowed hint-shadowed hint-shadowed hint-shadowed hint-shadowed hint-shadowed")
}

func TestProtectUnderAVPNThatTakesEverything(t *testing.T) {
	s := siteAt(t, home)
	vpns["halves-on-link"].change(s.Host, "add")
	r := s.protect().Expect(t, 2, "failed daemon-config", "Docker rejects every subnet under the route", "disconnect that VPN")
	lab.Equal(t, "pools are written", daemonFile(s.Host).Has("default-address-pools"), false)
	lab.Equal(t, "dockerd was restarted", s.Daemon.Exited(), false)
	if lab.Equal(t, "other pools are suggested", strings.Contains(r.Stdout, "--pools 10.72.0.0/13"),
		!isBefore(s.Docker, "28")); !isBefore(s.Docker, "28") {
		typed(s.Docker, findingOf(s.Docker, "engine-pools-exhausted").Fix...)
		liesIn(t, s.create("x"), "10.72.0.0/13")
	}
}

// WSL2 gives its machine another /20 of 172.16.0.0/12 at each boot.
func TestAHostThatLivesInDockersRange(t *testing.T) {
	s := siteAt(t, "172.28.70.5/20")
	s.Docker.Docker("create --name relay --env SMTP=172.17.0.1:25", lab.Image, "true")
	lab.NeverSays(t, s.CLI("protect", "--dry-run").Expect(t, 0, "becomes 172.18.0.0/16", "bip is set to 172.17.0.1/16").
		Stdout, "Docker leaves")
	s.Docker.Docker("rm relay")
	s.protect().Expect(t, 0, "Docker leaves 172.16.0.0/12, because this host itself lives there")

	s.Stop(syscall.SIGTERM)
	s.router.IP("addr add 172.17.80.1/20 dev lan")
	s.IP("link del docker0", "addr flush dev eth0", "addr add 172.17.90.237/20 dev eth0", "route add default via 172.17.80.1")
	s.StartDaemon()
	s.Container("web", "")
	lab.Equal(t, "the gateway, from a container", s.Reaches("web", "172.17.80.1"), true)
}

func TestAPoolLeavesTheSwarmsRange(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	setDaemonJSON(h, `{"default-address-pools": [{"base": "10.0.0.0/8", "size": 24}]}`)
	d := h.StartDocker()
	d.Docker("swarm init --advertise-addr", lab.HostAddr)
	h.CLI("protect", "--yes", "--restart").Expect(t, 0, "from which the Swarm's overlays get their subnets")
	d.Docker("network create plain")
	liesIn(t, d.Subnet("plain"), "172.16.0.0/12")
}

func TestSteeringNeverOutranksARoutingDaemon(t *testing.T) {
	s := siteAt(t, home)
	s.protect().Expect(t, 0)
	s.Container("web", "") // This gives docker0 a carrier, as on a host in use.
	const office = "192.168.224.0/19"
	s.awaitSteering(office)
	config := lab.WriteFile(t, filepath.Join(s.Dir, "staticd.conf"), "ip route "+office+" "+lab.RouterAddr+"\n")
	s.Run("install", "-d", "-o", "frr", "-g", "frr", "/run/frr")
	s.Run("mount", "-t", "tmpfs", "tmpfs", "/var/tmp") // FRR keeps its crash logs there.
	s.Start(s.Command("/usr/lib/frr/zebra", "--vty_port", "0", "--config_file", "/dev/null"))
	lab.Await(t, "zebra", func() bool { return s.Try("test", "-S", "/run/frr/zserv.api").Status == 0 })
	s.Start(s.Command("/usr/lib/frr/staticd", "--vty_port", "0", "--config_file", config))

	// zebra has weighed the two once it lists both.
	inKernel := func() bool { return strings.Contains(s.Run("ip", "route", "show", office), "via "+lab.RouterAddr) }
	weighed := func() bool {
		known := s.Try("vtysh", "-c", "show ip route "+office).Stdout
		return strings.Contains(known, `"kernel"`) && strings.Contains(known, `"static"`)
	}
	lab.Await(t, "FRR's route beside the steering route", func() bool { return weighed() && inKernel() })
	s.IP("route flush proto 213")
	s.awaitSteering(office)
	lab.Await(t, "zebra to see the steering route again", weighed)
	lab.Equal(t, "FRR's route is in the kernel", inKernel(), true)
}

// That release gave this host a pool in 198.18.0.0/15.
func TestUpgradeOfAProtectedHost(t *testing.T) {
	src := releaseSource(t, "8ba3abb")
	s := siteAt(t, "10.0.0.5/24")
	s.raise("ufw-docker")
	s.Run("make", "-C", src, "build")
	for i := range 6 {
		s.create(fmt.Sprint("old", i))
	}
	s.Run(src+"/build/safe-ipam", "protect", "--yes", "--restart")
	s.Run(src+"/build/safe-ipam", "set", "EXCLUDE=198.18.0.0/24") // This takes a steering route.
	s.awaitSteering("198.18.0.0/24")
	s.Docker.Docker("network create --subnet 198.18.1.0/24 exposed") // Docker 29 would come to that pool last.
	servePort(s.Docker, "exposed")
	lab.Await(t, "the port to be open to outsiders", s.isOpenToOutsiders)
	before := fmt.Sprint(bridgeSubnets(s.Docker))

	steps := strings.Split(strings.TrimSpace(snippet(t, "CHANGELOG.md", "Since 8ba3abb", "sh")), "\n")
	lab.Contains(t, typed(s.Docker, steps[0]), "taken out", "safe-ipam move exposed")
	lab.Equal(t, "the subnets", fmt.Sprint(bridgeSubnets(s.Docker)), before)
	s.awaitSteering("198.18.255.0/24")
	lab.Omits(t, s.Run("ip", "route", "show", "proto", "213"), "dev lo")
	lab.Equal(t, "a network before the restart is in 198.18.0.0/15",
		s.create("meanwhile").Overlaps(netip.MustParsePrefix("198.18.0.0/15")), false)

	typed(s.Docker, findingOf(s.Docker, "subnet-public").Fix...)
	lab.Equal(t, "the port, from the LAN", s.router.Connects("", s.addr, 8080, surely), true)
	lab.Equal(t, "the port is open to outsiders", s.isOpenToOutsiders(), false)
	s.protect().Expect(t, 0, "done restart")
	lab.Omits(t, s.Run("cat", lab.DaemonJSON), "198.18")
	diagnose(s.Docker, "")
	s.CLI("unprotect").Expect(t, 0)
	lab.Omits(t, s.Run("ls", "/etc/docker"), "daemon.json")
}
