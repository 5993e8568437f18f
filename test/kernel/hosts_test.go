package kernel_test

import (
	"fmt"
	"net"
	"strings"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"golang.org/x/sys/unix"

	"safe-ipam/test/lab"
)

type hostCase struct{ lab.HostCase }

func TestHosts(t *testing.T) {
	for name, c := range lab.HostCases(t) {
		t.Run(name, hostCase{c}.run)
	}
}

func (c hostCase) run(t *testing.T) {
	t.Parallel()
	p := c.Host(t).Serve(c.Env()...)
	_, block, err := p.RequestPool(protocol.RequestPoolRequest{Pool: c.Subnet, Options: c.Options, V6: c.IPv6})

	switch {
	case c.Refuse != nil:
		refused(t, err, c.Refuse...)
		lab.Equal(t, "log lines for the refusal", strings.Count(p.Log(), "refused: "), 1)
		return
	case err != nil:
		t.Fatal(err)
	case c.Accept:
		lab.Equal(t, "subnet", block.String(), c.Subnet)
	case c.Want.IsValid():
		lab.Equal(t, "block", block, c.Want)
	case c.Avoid == nil:
		t.Fatal("the case expects nothing")
	}
	for _, avoid := range c.Avoid {
		if block.Overlaps(avoid) {
			t.Errorf("%s overlaps %s", block, avoid)
		}
	}
	lab.Equal(t, "IPv6", block.Addr().Is6(), c.IPv6)
	lab.Equal(t, "log lines for the grant", strings.Count(p.Log(), "subnet given out"), 1)
	lab.Contains(t, p.Log(), block.String(), "reason=", c.Logged)
	if c.Unlogged != "" {
		lab.NeverSays(t, p.Log(), c.Unlogged)
	}
}

// On a cluster's LAN, every other node is a next hop.
func TestLANWithManyNextHops(t *testing.T) {
	h := lanHost(t)
	for node := 2; node < 50; node++ {
		h.IP(fmt.Sprintf("route add 10.244.%d.0/24 via 192.168.1.%[1]d", node))
	}
	p := h.Serve()
	id, _, err := p.RequestPool(protocol.RequestPoolRequest{
		Pool: "192.168.1.0/24", Options: map[string]string{"network-driver": "macvlan"},
	})
	lab.Must(t, err)
	lab.Equal(t, "address", address(t, p, id), "192.168.1.50")
}

func TestUnreadableHostIsNotGuessedAt(t *testing.T) {
	p := lanHost(t).Serve()
	id := pin(t, p, "")
	// With no descriptors left it cannot open a netlink socket.
	lab.Must(t, unix.Prlimit(p.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: 1024}, nil))
	_, err := p.Pin("192.168.1.0/24")
	refused(t, err, "cannot read the host's addresses", "does not guess")
	lab.Equal(t, "address meanwhile", address(t, p, id), "10.72.0.1")
}

// The kernel describes a link in one message, which its altnames can take to 64 KiB.
func TestLinkWithLongAltnames(t *testing.T) {
	for _, count := range []int{300, 496} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			h := lanHost(t)
			p := h.Serve()
			p.AwaitHint(t, "192.168.1.0/24")
			var names strings.Builder
			for i := range count {
				fmt.Fprintf(&names, "link property add dev eth0 altname %0127d\n", i)
			}
			h.Batch(strings.NewReader(names.String()))

			h.IP("route add 10.72.0.0/16 via 192.168.1.1")
			p.AwaitHint(t, "10.72.0.0/16")
			_, err := p.Pin("192.168.0.0/16")
			refused(t, err, "default gateway 192.168.1.1 (eth0)")
			h.CLI("pick", "--socket", "").Expect(t, 0, "10.73.0.0/24")
			h.IP("link add docker0 up type bridge", "addr add 10.72.0.1/24 dev docker0")
			h.CLI("doctor").Expect(t, 1, "[route-shadowed]", "10.72.0.0/16 (eth0)")
		})
	}
}

func TestLivePeerOverIPv6(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	router := h.Connect()
	router.IP("addr add fd01::1/64 dev lan nodad", "addr add fd20::7 dev lo")
	h.IP("addr add fd01::2/64 dev eth0 nodad", "route add default via fd01::1")
	var l net.Listener
	lab.Must(t, router.Do(func() (err error) { l, err = net.Listen("tcp6", fmt.Sprintf("[::]:%d", lab.EchoPort)); return err }))
	t.Cleanup(func() { _ = l.Close() })
	h.Dial("fd20::7")
	_, err := h.Serve().Pin("fd20::/64")
	refused(t, err, "live peer fd20::7")
}
