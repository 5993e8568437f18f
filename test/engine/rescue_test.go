package engine_test

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

func bridgeNamed(name string) string {
	return " --opt com.docker.network.bridge.name=" + name + " " + name
}

func isIsolated(d *lab.Docker, bridge string) bool {
	return strings.Contains(d.Run("ip", "link", "show", "dev", bridge), "withholds") &&
		d.Run("ip", "-4", "-o", "addr", "show", "dev", bridge) == ""
}

func awaitIsolation(d *lab.Docker, bridge string) {
	d.T.Helper()
	lab.Await(d.T, bridge+" to be isolated", func() bool { return isIsolated(d, bridge) })
}

func awaitAddress(d *lab.Docker, bridge, address string) {
	d.T.Helper()
	lab.Await(d.T, "the address of "+bridge+" to be back", func() bool {
		shown := d.Run("ip", "addr", "show", "dev", bridge) + d.Run("ip", "link", "show", "dev", bridge)
		return strings.Contains(shown, "inet "+address) && !strings.Contains(shown, "withholds")
	})
}

// awaitRescuer returns once the agent has judged the host as it is now. A bridge that does have to be isolated shows that.
func awaitRescuer(d *lab.Docker) {
	d.T.Helper()
	d.Docker("network create --subnet 10.251.0.0/24" + bridgeNamed("witness"))
	d.IP("addr add 10.251.0.50/24 dev witness-lan", "route add default via 10.251.0.1 dev witness-lan table 251",
		"rule add fwmark 251 lookup 251 pref 251")
	awaitIsolation(d, "witness")
	d.IP("rule del pref 251", "addr flush dev witness-lan")
	d.Docker("network rm witness")
}

// A laptop is a protected host with no cable, and the access point of the Wi-Fis that it joins.
type laptop struct {
	*lab.Docker
	wifi *lab.Host
}

func newLaptop(t *testing.T, flags ...string) laptop {
	parallel(t)
	h, wifi := lab.NewHost(t), lab.NewHost(t)
	h.Cable("wlan0", wifi, "lan")
	wifi.IP("addr add " + lab.Beyond + " dev lo")
	l := laptop{&lab.Docker{Host: h}, wifi}
	l.join("192.168.1.20/24", "192.168.1.1")
	l.Docker = h.StartDocker()
	runProtect(h, 0, append([]string{"--yes", "--restart"}, flags...)...)
	return l
}

// join leaves one Wi-Fi for another, as NetworkManager does.
func (l laptop) join(address, gateway string) {
	_, bits, _ := strings.Cut(address, "/")
	l.wifi.IP("addr flush dev lan", "addr add "+gateway+"/"+bits+" dev lan")
	l.IP("addr flush dev wlan0", "addr add "+address+" dev wlan0 metric 600", "route add default via "+gateway+" dev wlan0 metric 600")
}

// awaitLog returns the last group of a pattern in the log of dockerd, which holds the agent's.
func (l laptop) awaitLog(pattern string) string {
	l.T.Helper()
	line := regexp.MustCompile(pattern)
	lab.Await(l.T, "the log line "+pattern, func() bool { return line.MatchString(l.Daemon.Log()) })
	match := line.FindStringSubmatch(l.Daemon.Log())
	return match[len(match)-1]
}

func TestALaptopsContainersComeBackByThemselves(t *testing.T) {
	l := newLaptop(t)
	composes := l.Composes()
	composed(l.Docker, composes[slices.Max(slices.Collect(maps.Keys(composes)))], "shop", `version: "2.4"
services: {web: {container_name: web, image: `+lab.Image+`, command: sleep 999, stop_signal: SIGKILL, ports: ["80"]}}`)("up", "--detach")
	before := processes(l.Docker)
	// The first Wi-Fi has the bridge's address for its gateway.
	// The second spares the host, and takes the replies to the container.
	for _, wifi := range []struct {
		gateway, bits string
	}{{"1", "24"}, {"126", "25"}} {
		lan := strings.TrimSuffix(l.Subnet("shop_default").Addr().String(), "0")
		l.join(lan+"50/"+wifi.bits, lan+wifi.gateway)
		lab.Await(t, "the laptop to be online", func() bool { return l.PingsAfresh(l.wifi, lab.Beyond) })
		l.awaitLog("moved from " + lan)
		lab.Equal(t, "its container is online", l.Reaches("web", lab.Beyond), true)
	}
	lab.Equal(t, "the container", processes(l.Docker), before)
}

func TestAGatewayThatIsOnLink(t *testing.T) {
	d, router := bareDocker(t)
	router.IP("addr add 172.31.1.1/32 dev lan", "route add 203.0.113.20 dev lan")
	d.IP("addr flush dev eth0", "addr add 203.0.113.20/32 dev eth0", "route add default via 172.31.1.1 dev eth0 onlink")
	d.Docker("network create --subnet 172.31.0.0/16" + bridgeNamed("app"))
	d.Container("web", "--network app")
	lab.Equal(t, "the container's egress on the bare host", d.Reaches("web", lab.Beyond), true)

	r := runProtect(d.Host, 0, "--yes", "--auto-move", "false")
	awaitRescuer(d)
	lab.Equal(t, "steps", states(r), "install:done daemon-config:done restart:pending")
	lab.Equal(t, "the container's egress", d.Reaches("web", lab.Beyond), true)
	lab.Equal(t, "the host's", d.PingsAfresh(router, lab.Beyond), true)
	d.CLI("doctor").Expect(t, 0, "note [gateway-swallowed]", "takes nothing")
}

func TestADefaultRouteThatIsNotUsed(t *testing.T) {
	d, _ := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--auto-move", "false")
	d.Docker("network create --subnet 10.50.0.0/16" + bridgeNamed("app"))
	d.Container("web", "--network app")
	d.IP("route add 10.50.0.1 dev eth1")
	for _, spare := range []string{"table 100", "metric 600"} {
		d.IP("route add default via 10.50.0.1 dev eth1 " + spare)
		awaitRescuer(d)
		lab.Equal(t, "the container's egress beside a route with "+spare, d.Reaches("web", lab.Beyond), true)
	}
	d.IP("rule add from " + lab.HostAddr + " lookup 100")
	awaitIsolation(d, "app")
}

// With a strict filter the host drops the router's ARP requests while the LAN's route is away, and so has to be rescued.
func TestARouteThatIsAwayForAMoment(t *testing.T) {
	d, router := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--auto-move", "false")
	d.Docker("network create --subnet 192.168.0.0/16" + bridgeNamed("wide"))
	d.Container("web", "--network wide")
	const away, back = "route del 192.168.1.0/24 dev eth0", "route add 192.168.1.0/24 dev eth0"
	for _, filter := range []string{"2", "1"} {
		d.Sysctl("net/ipv4/conf/eth0/rp_filter", filter)
		d.IP(away)
		awaitRescuer(d)
		lab.Equal(t, "isolated with rp_filter="+filter, isIsolated(d, "wide"), filter == "1")
		lab.Equal(t, "the host's egress", d.PingsAfresh(router, lab.Beyond), true)
		d.IP(back)
		awaitAddress(d, "wide", "192.168.0.1/16")
		lab.Equal(t, "the container's egress", d.Reaches("web", lab.Beyond), true)
	}
}

func TestAHiddenNameServer(t *testing.T) {
	l := newLaptop(t, "--auto-move", "false")
	l.wifi.IP("addr add 172.17.0.53 dev lo")
	l.SetResolvers("172.17.0.53", "9.9.9.9")
	l.join("172.17.40.20/24", "172.17.40.1")
	awaitRescuer(l.Docker)
	lab.Equal(t, "isolated while another name server works", isIsolated(l.Docker, "docker0"), false)
	lab.NeverSays(t, l.CLI("doctor").Expect(t, 1, "[resolver-shadowed]", "traffic still gets out").Stdout, "cuts this host")

	l.SetResolvers("172.17.0.53")
	lab.Await(t, "the name server", func() bool { return l.Pings("172.17.0.53") })
	l.CLI("doctor").Expect(t, 1, "hid every name server")

	// At home the host asks a container, and keeps doing so while that is stopped.
	l.join("192.168.1.20/24", "192.168.1.1")
	l.Docker.Docker("network create" + bridgeNamed("dns"))
	l.SetResolvers(l.Container("resolver", "--network dns"))
	l.Docker.Docker("stop resolver")
	awaitAddress(l.Docker, "docker0", "172.17.0.1/16")
	l.IP("route add 10.9.0.0/16 via 192.168.1.1") // Any change has the name servers read again.
	awaitRescuer(l.Docker)
	lab.Equal(t, "the network of the host's own name server is isolated", isIsolated(l.Docker, "dns"), false)

	// Docker does not know of an address that a container has given itself.
	shared := strings.TrimSuffix(l.Subnet("dns").Addr().String(), "0") + "200"
	l.Container("balancer", "--network dns --cap-add NET_ADMIN")
	l.Docker.Docker("exec balancer ip addr add " + shared + " dev eth0")
	l.SetResolvers(shared)
	awaitRescuer(l.Docker)
	lab.Equal(t, "the name server at a virtual address", l.Pings(shared), true)
}

func TestAdviceForAGatewayInsideDocker0(t *testing.T) {
	l := newLaptop(t)
	l.Container("web", "")
	l.join("172.17.0.50/24", "172.17.0.1")
	advice := l.awaitLog(`is taken off the host;.* until '([^']*)'`)
	lab.Equal(t, "the laptop is online", l.PingsAfresh(l.wifi, lab.Beyond), true)
	lab.Contains(t, strings.Join(findingOf(l.Docker, "network-isolated").Fix, "\n"), advice)
	typed(l.Docker, advice)
	lab.Equal(t, "its container is online", l.Reaches("web", lab.Beyond), true)
	diagnose(l.Docker, "")
}

func TestRescue(t *testing.T) {
	d, router := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--restart", "--auto-move", "false")
	isolated := func(bridge string) {
		t.Helper()
		awaitIsolation(d, bridge)
		lab.Equal(t, "egress", d.PingsAfresh(router, lab.Beyond), true)
	}
	d.Docker("network create --subnet 192.168.1.0/24" + bridgeNamed("lab"))
	isolated("lab")
	d.Container("box-a", "--network lab --restart always")
	d.Container("box-b", "--network lab --restart always")
	lab.Equal(t, "one container from the other", d.Reaches("box-a", "box-b"), true)

	d.Restart(syscall.SIGTERM)
	isolated("lab")
	d.AwaitAgent()
	paste(d, diagnose(d, "network-isolated")[0])
	lab.Equal(t, "a container's egress", d.Reaches("box-a", lab.Beyond), true)
	diagnose(d, "")

	// This one holds the gateway, and loses to the LAN's own route.
	d.Docker("network create --subnet 192.168.0.0/23" + bridgeNamed("wide"))
	// A better uplink comes and goes, under a VPN whose own packets take it.
	d.Docker("network create --subnet 10.50.0.0/24" + bridgeNamed("home"))
	d.IP("tuntap add name vpn mode tun", "link set vpn up", "route add default dev vpn metric 5", "route del default via "+lab.RouterAddr,
		"route add default via "+lab.RouterAddr+" metric 100",
		"addr add 10.50.0.77/24 dev usb0 metric 50", "route add default via 10.50.0.1 dev usb0 metric 50")
	awaitIsolation(d, "home")
	lab.Contains(t, d.Run("ip", "addr", "show", "wide"), "192.168.0.1/23")
	d.IP("link del usb0", "link del vpn")
	awaitAddress(d, "home", "10.50.0.1/24")
	d.Docker("network rm wide")

	// The host's own bridge is not touched, even with the gateway's address on it.
	d.IP("link add br0 up type bridge", "link set dev port0 master br0", "addr add 10.60.0.9/24 dev br0",
		"route add default via 10.60.0.1 metric 700")
	d.Docker("network create --subnet 10.60.0.0/24 --gateway 10.60.0.1 --opt com.docker.network.bridge.name=br0 own")
	d.Docker("network create --subnet 192.168.1.0/25" + bridgeNamed("later"))
	isolated("later")
	lab.Contains(t, d.Run("ip", "addr", "show", "br0"), "inet 10.60.0.")
	d.Docker("network rm later")

	d.CLI("protect", "--yes", "--guard", "--unsupervised", "--restart").Expect(t, 0, "done guard")
	d.TryDocker("network create --subnet 192.168.1.0/24 again").Expect(t, 1, "default gateway")
}

// Such a network needs no way out, so it works although the LAN's route beats its own.
func TestAnInternalNetworkIsNotOffTheAir(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create --internal --subnet 192.168.1.0/24 --gateway 192.168.1.254 backend")
	d.Container("db", "--network backend --ip 192.168.1.99")
	d.CLI("doctor").Expect(t, 1, "warning [gateway-swallowed]")
}
