package kernel_test

import (
	"fmt"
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

	Want   netip.Prefix   // exactly this block
	Avoid  []netip.Prefix // any block that overlaps none of these
	Accept bool           // the pin
	Refuse []string       // a refusal that holds all of these
	Logged string
}

func TestHosts(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.toml")
	if len(files) == 0 {
		t.Fatal("no cases")
	}
	for _, file := range files {
		var cases map[string]hostCase
		meta, err := toml.DecodeFile(file, &cases)
		if err != nil || len(meta.Undecoded()) > 0 {
			t.Fatalf("%s: %v, unknown fields %v", file, err, meta.Undecoded())
		}
		for name, c := range cases {
			t.Run(name, c.run)
		}
	}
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
	var settings []string
	for name, value := range c.Settings {
		settings = append(settings, name+"="+value)
	}
	p := c.host(t).Serve(settings...)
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
