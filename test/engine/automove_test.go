package engine_test

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

func TestAutoMoveGivesTheGatewayBack(t *testing.T) {
	parallel(t)
	h, wifi := lab.NewHost(t), lab.NewHost(t)
	h.Cable("wlan0", wifi, "lan")
	wifi.IP("addr add 172.18.0.1/24 dev lan", "addr add "+lab.Beyond+" dev lo")
	d := h.StartDocker()
	d.Guard()
	d.Docker("network create --subnet 172.18.0.0/16 app")
	d.Docker("network create --subnet 10.8.0.0/24 fixed")
	d.Docker("network create --subnet 10.9.0.0/24 ports")
	d.Container("web", "--network app")
	d.Container("db", "--network fixed --ip 10.8.0.9")
	d.Container("random", "--network ports --publish 80")
	before := inspection(d)
	join := func() { d.IP("addr add 172.18.0.50/24 dev wlan0", "route add default via 172.18.0.1 dev wlan0") }

	join()
	d.Daemon.AwaitLog("gateway-swallowed")
	lab.Equal(t, "online while the setting is off", d.PingsAfresh(wifi, lab.Beyond), false)
	d.IP("addr flush dev wlan0")
	d.Daemon.AwaitLog("cleared: ")
	lab.Equal(t, "its subnet while the setting is off", d.Subnet("app").String(), "172.18.0.0/16")
	d.CLI("set", "AUTO_MOVE=perhaps").Expect(t, 2, "true or false")
	d.CLI("set", "AUTO_MOVE=true").Expect(t, 0)

	join()
	lab.Await(t, "the gateway", func() bool { return d.PingsAfresh(wifi, lab.Beyond) })
	d.Daemon.AwaitLog("AUTO_MOVE: moved from 172.18.0.0/16 to 172.19.0.0/24")
	lab.Equal(t, "the container is online", d.Reaches("web", lab.Beyond), true)

	// One has been moved within the hour, and the other two need a person.
	d.IP("route add 10.0.0.0/9 dev tun0", "route add 172.19.0.0/16 dev tun0")
	d.Daemon.AwaitLog("container db has the fixed address")
	d.Daemon.AwaitLog("it takes a person to run 'safe-ipam move ports'")
	d.Docker("network create --label safe-ipam.allow-overlap=true --subnet 10.10.0.0/24 meant")
	d.Docker("network create --subnet 10.200.0.0/24 last")
	d.IP("route add 10.200.0.0/16 dev tun0")
	d.Daemon.AwaitLog("AUTO_MOVE: moved from 10.200.0.0/24")
	lab.Equal(t, "subnets", fmt.Sprint(d.Subnet("app"), d.Subnet("fixed"), d.Subnet("ports"), d.Subnet("meant")),
		"172.19.0.0/24 10.8.0.0/24 10.9.0.0/24 10.10.0.0/24")
	d.Docker("network rm meant last")
	unchanged(d, before)
}

// The client copies one network only, and with a metric, so no evidence marks its route as a copy.
// Each agent is new, and so knows of no earlier move.
func TestAutoMoveDoesNotChaseAMirror(t *testing.T) {
	d, _ := docker(t)
	d.Docker("network create --subnet 172.18.0.0/16 app")
	d.Container("web", "--network app")
	var subnets []netip.Prefix
	for round := range 3 {
		subnets = append(subnets, d.Subnet("app"))
		d.IP(fmt.Sprintf("route replace %s dev tun0 metric 50", d.Subnet("app")))
		// A network that does get moved, and later in the alphabet, shows that the agent has had its turn.
		d.Docker(fmt.Sprintf("network create --subnet 10.%d.0.0/24 witness", 200+round))
		d.IP(fmt.Sprintf("route add 10.%d.0.0/16 dev tun1", 200+round))
		agent := d.Agent("AUTO_MOVE=true")
		agent.AwaitLog(fmt.Sprintf("moved from 10.%d.0.0/24", 200+round))
		agent.Stop(syscall.SIGTERM)
		d.Docker("network rm witness")
	}

	// This client copies every bridge's route, new ones too, into a table that wins.
	d.Docker("network create --subnet 172.30.0.0/16 other")
	d.IP("route del 172.19.0.0/24 dev tun0", "rule add pref 100 lookup 52")
	d.Start(d.Command("sh", "-c", `while sleep 0.1; do ip route | while read -r to _ dev _; do
		case $dev in br-* | docker0) ip route replace "$to" dev tun0 table 52; esac; done; done`))
	lab.Await(t, "the copies", func() bool { return strings.Count(d.Try("ip", "route", "show", "table", "52").Stdout, "tun0") == 3 })
	agent := d.Agent("AUTO_MOVE=true")
	agent.AwaitLog("policy-capture")
	d.IP("route add 10.210.0.0/16 dev tun1")
	d.Docker("network create --subnet 10.210.0.0/24 witness")
	agent.AwaitLog("moved from 10.210.0.0/24")
	lab.Equal(t, "the other network", d.Subnet("other").String(), "172.30.0.0/16")
	lab.Equal(t, "subnets", fmt.Sprint(append(subnets, d.Subnet("app"))), "[172.18.0.0/16 172.19.0.0/24 172.19.0.0/24 172.19.0.0/24]")
}

func TestAgentFinishesAMoveThatWasKilled(t *testing.T) {
	s := newSaboteur(t, "default")
	s.killBeforeReconnecting()
	lab.Equal(t, "published port", echoes(s.router, 8080), false)
	s.Agent().AwaitLog("moved from 10.8.0.0/24")
	s.whole("after the agent")
}
