package kernel_test

import (
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/BurntSushi/toml"
	protocol "github.com/docker/go-plugins-helpers/ipam"
	"golang.org/x/sys/unix"

	"safe-ipam/test/lab"
)

// A hostCase is a host, one request, and the right result.
type hostCase struct {
	Sysctl    map[string]string
	IP        []string // arguments to ip(8); each "dev NAME" is a veth that is up
	Resolvers []string
	Peers     []string // machines behind the gateway, each with a connection open
	Settings  map[string]string

	Subnet  string
	Options map[string]string
	IPv6    bool

	Want             netip.Prefix   // exactly this block
	Avoid            []netip.Prefix // any block that overlaps none of these
	Accept           bool           // the pin
	Refuse           []string       // a refusal that holds all of these
	Logged, Unlogged string
}

func hostCases(t *testing.T) (cases map[string]hostCase) {
	files, _ := filepath.Glob("testdata/*.toml")
	for _, file := range files {
		meta, err := toml.DecodeFile(file, &cases)
		if err != nil || len(meta.Undecoded()) > 0 {
			t.Fatalf("%s: %v, unknown fields %v", file, err, meta.Undecoded())
		}
	}
	if len(cases) == 0 {
		t.Fatal("no cases")
	}
	return cases
}

func TestHosts(t *testing.T) {
	for name, c := range hostCases(t) {
		t.Run(name, c.run)
	}
}

func (c hostCase) settings() (settings []string) {
	for name, value := range c.Settings {
		settings = append(settings, name+"="+value)
	}
	return settings
}

func (c hostCase) host(t *testing.T) *lab.Host {
	h := lab.NewHost(t)
	h.SetResolvers(c.Resolvers...)
	for name, value := range c.Sysctl {
		h.Sysctl(name, value)
	}
	if len(c.Peers) == 0 {
		h.IP(c.IP...)
		return h
	}
	router := lab.NewHost(t)
	h.Cable("eth0", router, "lan")
	h.IP(c.IP...)
	gateway := strings.Fields(h.Run("ip", "route", "show", "default"))[2]
	router.IP("addr add " + gateway + "/24 dev lan")
	router.Echo()
	for _, peer := range c.Peers {
		router.IP("addr add " + peer + " dev lo")
		h.Dial(peer)
	}
	return h
}

func (c hostCase) run(t *testing.T) {
	t.Parallel()
	p := c.host(t).Serve(c.settings()...)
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
		lab.Omits(t, p.Log(), c.Unlogged)
	}
}

// On a cluster's LAN, every other node is a next hop.
func TestLANWithManyNextHops(t *testing.T) {
	h := lanHost(t)
	for node := 2; node < 50; node++ {
		h.IP(fmt.Sprintf("route add 10.244.%d.0/24 via 192.168.1.%[1]d", node))
	}
	p := h.Serve()
	id, _, err := p.RequestPool(protocol.RequestPoolRequest{Pool: "192.168.1.0/24", Options: map[string]string{"network-driver": "macvlan"}})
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
