package kernel_test

import (
	"testing"

	"safe-ipam/test/lab"
)

func TestCheckOfANetworkOnTheHostsOwnBridge(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	h.IP("link add br0 up type bridge", "link set dev eth0 master br0", "addr add 192.168.50.9/24 dev br0",
		"route add default via 192.168.50.1")
	h.SetResolvers("192.168.50.2")
	check := func(ipam string) lab.Result {
		return h.CLI("check", "-f", lab.WriteFile(t, h.Dir+"/compose.yaml",
			"services: {a: {image: x}}\nnetworks: {default: {driver_opts: {com.docker.network.bridge.name: br0}, ipam: {"+ipam+"}}}"))
	}
	check("config: [{subnet: 192.168.50.0/24, gateway: 192.168.50.9}]").Expect(t, 0)
	check("config: [{subnet: 192.168.50.0/24, gateway: 192.168.50.1}]").Expect(t, 1, "would cut its connectivity")
	// The driver is not told of the bridge.
	check("driver: safe-ipam, config: [{subnet: 192.168.50.0/24, gateway: 192.168.50.9}]").Expect(t, 1)

	doctor := func(gateway string) lab.Result {
		h.Env = []string{"DOCKER_HOST=" +
			lab.FakeEngine{Networks: []string{`{"Id": "1", "Name": "lan", "Driver": "bridge", "Options": {"com.docker.network.bridge.name": "br0"},
			"IPAM": {"Config": [{"Subnet": "192.168.50.0/24", "Gateway": "` + gateway + `"}]}}`}}.Start(t)}
		return h.CLI("doctor")
	}
	doctor("192.168.50.9").Expect(t, 0)
	h.IP("addr add 192.168.50.1/24 dev br0")
	doctor("192.168.50.1").Expect(t, 1, "[gateway-swallowed]")
}

func TestDaemonConfigJudgesAsCheckDoes(t *testing.T) {
	h := lanHost(t)
	merge := func(content string) lab.Result {
		return h.CLI("daemon-config", "--merge", lab.WriteFile(t, h.Dir+"/daemon.json", content)).Expect(t, 0)
	}
	lab.Omits(t, merge(`{"bip": "9.9.9.1/24", "default-address-pools": [{"base": "9.8.0.0/16", "size": 24}]}`).
		Expect(t, 0, "not private address space").Stdout, `"9.`)

	h.IP("addr add 10.1.15.0/32 dev flannel.1", "route add 10.1.0.0/16 dev flannel.1")
	lab.Contains(t, merge(`{"bip": "10.1.15.1/24"}`).Stdout, `"bip": "10.1.15.1/24"`)
	lab.Omits(t, merge(`{"bip": "10.1.16.1/24"}`).Stdout, "10.1.16.1") // That is another node's.
}

func TestLinkLocalSpace(t *testing.T) {
	h := lanHost(t)
	h.CLI("check", "169.254.0.0/16").Expect(t, 0, "[pin-risky]", "metadata")
	h.IP("route add 169.254.0.0/16 dev eth0 scope link metric 1000")
	lab.Equal(t, "under a catch-all route", h.CLI("check", "169.254.170.0/24").Stdout, "ok: 169.254.170.0/24\n")
	h.IP("link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0",
		"route replace 169.254.0.0/16 dev docker0 scope link metric 1000")
	lab.Equal(t, "with that route on docker0", h.CLI("check", "169.254.170.0/24").Stdout, "ok: 169.254.170.0/24\n")
	h.IP("addr add 169.254.170.7/16 dev eth1")
	h.CLI("check", "169.254.170.0/24").Expect(t, 1, "169.254.170.7")
}

func TestWhatDockerTakesAtItsNextStart(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 172.16.0.0/12 via " + lab.RouterAddr) // Docker then gets its ranges from the driver's pools.
	p := h.Serve()
	write := func() (result struct{ Changed *bool }) {
		return lab.JSON[struct{ Changed *bool }](t, h.CLI("daemon-config", "--merge", lab.DaemonJSON, "--write", "--json").Expect(t, 0))
	}
	if first, second := write().Changed, write().Changed; first == nil || second == nil || !*first || *second {
		t.Errorf("changed: %v, and then %v", first, second)
	}
	p.Shut()
	p = h.Serve()
	lab.Equal(t, "the next block", subnetOf(pin(t, p, "")), "10.72.1.0/24")
	_, err := p.Pin("10.72.0.0/25")
	refused(t, err, "10.72.0.0/24, which dockerd takes at its next start")
	_, err = p.Pin("192.168.0.0/16")
	refused(t, err, "use 10.77.0.0/16") // Those before it are Docker's pools.

	// A file that is edited by hand counts from the next command.
	lab.WriteFile(t, h.Path(lab.DaemonJSON), `{"fixed-cidr": "10.72.2.0/24"}`)
	h.CLI("pick", "--size", "23").Expect(t, 0, "10.72.4.0/23")
	pin(t, p, "10.72.0.0/25")
}

func TestARefusalDoesNotSuggestAWholePool(t *testing.T) {
	lanHost(t).CLI("check", "192.168.0.0/16", "--pools", "10.200.0.0/16").Expect(t, 1, "use 10.200.0.0/24")
}
