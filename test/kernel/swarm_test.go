package kernel_test

import (
	"path/filepath"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

func TestOverlaysOutliveTheDriver(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	id, subnet, err := p.Overlay("", "")
	lab.Must(t, err)
	for _, want := range []string{"10.79.255.2", "10.79.255.3", "10.79.255.4"} {
		lab.Equal(t, "address", address(t, p, id), want)
		p.Stop(syscall.SIGKILL)
		p = h.Serve()
		lab.Must(t, p.Greet())
	}

	// Nothing stops a replay, or this node's own request for the same.
	p.Shut()
	h.IP("route add 10.79.255.0/24 dev tun0")
	p = h.Serve("POOLS=nonsense")
	id, _, err = p.Overlay(subnet.String(), "10.79.255.1")
	lab.Must(t, err)
	for _, id := range []string{id, pin(t, p, subnet.String())} {
		_, err = p.RequestAddress(id, "10.79.255.3")
		lab.Must(t, err)
	}
	p.AwaitLog("overlay 10.79.255.0/24 now collides with the route 10.79.255.0/24 (tun0)")
}

func TestCheckOfAStack(t *testing.T) {
	h := lanHost(t)
	check := func(network string) lab.Result {
		return h.CLI("check", "-f",
			lab.WriteFile(t, filepath.Join(h.Dir, "stack.yaml"), "networks: {back: {driver: overlay, "+network+"}}"))
	}
	const harmful = "config: [{subnet: 192.168.0.0/16}]"
	lab.NeverSays(t, check("ipam: {driver: 'safe-ipam:v1'}").Expect(t, 0).Stdout, "warning")
	check("attachable: true").Expect(t, 0, "[unprotected]", "driver: safe-ipam:v1")
	check("ipam: {driver: safe-ipam}").Expect(t, 1, "[pin-invalid]", "tagged name")
	check("ipam: {"+harmful+"}").Expect(t, 1, "[pin-refused]", "hide it from the overlay's containers", "use 10.79.0.0/16")
	check("labels: {safe-ipam.allow-overlap: 'true'}, ipam: {driver: 'safe-ipam:v1', "+harmful+"}").Expect(t, 0, "[pin-risky]")
}

func TestSwarmFlagsLeaveRoomAtBothEnds(t *testing.T) {
	h := lanHost(t)
	h.CLI("daemon-config", "--swarm").Expect(t, 0, "--default-addr-pool=10.78.0.0/16 --default-addr-pool-mask-length=24")
	h.CLI("daemon-config", "--swarm", "--pools", "10.200.0.0/16").Expect(t, 0, "--default-addr-pool=10.200.128.0/18 ")
	lab.Equal(t, "flags with no room", h.CLI("daemon-config", "--swarm", "--pools", "10.200.0.0/24").Expect(t, 1).Stdout, "")
}

// dockerd forgets its overlays when it is killed, and then asks for the same again.
func TestANodeIsGivenWhatItStillHolds(t *testing.T) {
	p := lanHost(t).Serve()
	_, subnet, err := p.Overlay("", "")
	lab.Must(t, err)
	var id string
	for range 2 {
		id = pin(t, p, subnet.String())
		lab.Contains(t, id, "node/10.79.255.0/24#")
		_, err = p.RequestAddress(id, "10.79.255.9")
		lab.Must(t, err)
	}
	// The address has passed to the second, and goes with its task.
	lab.Must(t, p.ReleaseAddress(id, "10.79.255.9"))
	lab.Contains(t, p.Log(), `"address released" address=10.79.255.9`)

	// A network that leaves an address to the driver is none of Swarm's.
	_, subnet, err = p.Overlay("", "")
	lab.Must(t, err)
	local := pin(t, p, subnet.String())
	_, err = p.RequestAddress(local, address(t, p, local))
	refused(t, err, "already in use")
}
