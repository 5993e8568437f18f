package kernel_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	protocol "github.com/docker/go-plugins-helpers/ipam"

	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

func next(t *testing.T, p *lab.Plugin) string {
	t.Helper()
	verdict, err := p.Pick(ipam.PickRequest{})
	lab.Must(t, err)
	return verdict.Subnet.String()
}

func stateFile(t *testing.T, h *lab.Host) []byte {
	t.Helper()
	b, err := os.ReadFile(filepath.Join(h.StateDir(), store.FileName))
	lab.Must(t, err)
	return b
}

func TestVPNThatCameAndWent(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	h.IP("route add 10.72.0.0/15 dev tun0")
	p.AwaitHint(t, "10.72.0.0/15")
	h.IP("link del tun0")
	p.Shut()

	p = h.Serve()
	lab.Equal(t, "block", next(t, p), "10.74.0.0/24")
	lab.Must(t, p.ReleasePool(pin(t, p, "10.73.0.0/24")))
	lab.Contains(t, p.Log(), "level=warning", "the route 10.72.0.0/15 (tun0), last seen on")

	for _, c := range []struct {
		days int
		want string
	}{{29, "10.74.0.0/24"}, {31, "10.72.0.0/24"}} {
		p.Shut()
		s, records, err := store.Open(h.StateDir())
		lab.Must(t, err)
		for i := range records.Hints {
			records.Hints[i].Seen = time.Now().AddDate(0, 0, -c.days)
		}
		lab.Must(t, s.Commit(state.Change{Put: state.Records{Hints: records.Hints}}))
		lab.Must(t, s.Close())
		p = h.Serve()
		lab.Equal(t, fmt.Sprint("block after days: ", c.days), next(t, p), c.want)
	}
}

func TestLaterCollisionIsLoggedOnce(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 10.50.0.0/16 via 192.168.1.1")
	p := h.Serve("ALLOW_OVERLAP=10.50.0.0/16")
	pin(t, p, "10.50.0.0/24")
	id := pin(t, p, "")
	h.IP("link add br-0123456789ab up type bridge", "addr add 10.72.0.1/24 dev br-0123456789ab")

	h.IP("addr add 10.72.3.9/16 dev wlan0")
	p.AwaitLog("network 10.72.0.0/24 now collides with the interface subnet 10.72.0.0/16 (wlan0)")
	h.IP("route add 10.72.0.0/17 dev wlan0", "route add 10.99.0.0/16 dev wlan0")
	p.AwaitHint(t, "10.99.0.0/16")
	lab.Equal(t, "address during the collision", address(t, p, id), "10.72.0.1")
	h.IP("link del wlan0")
	p.AwaitLog("network 10.72.0.0/24 no longer collides")

	// A link that goes down takes its routes along, and the kernel announces none.
	h.IP("route add 10.0.0.0/9 dev tun0 metric 5")
	p.AwaitLog("network 10.72.0.0/24 now collides with the route 10.0.0.0/9 (tun0)")
	h.IP("link set tun0 down")
	p.AwaitLog("network 10.72.0.0/24 no longer collides with the route 10.0.0.0/9 (tun0)")

	lab.Equal(t, "warnings", strings.Count(p.Log(), "10.72.0.0/24 now collides"), 2)
	lab.Equal(t, "all-clears", strings.Count(p.Log(), "10.72.0.0/24 no longer collides"), 2)
	lab.Omits(t, p.Log(), "collides with the route 10.50.0.0/16")
}

func TestSamplerRecoversFromLostEvents(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	p.AwaitHint(t, "192.168.1.0/24")

	p.Signal(syscall.SIGSTOP)
	var flood bytes.Buffer
	for i := range 20000 {
		fmt.Fprintf(&flood, "route add 11.0.%d.%d/32 via 192.168.1.1\n", i>>8, i&255)
	}
	h.Batch(&flood)
	h.IP("route add 10.80.0.0/16 via 192.168.1.1")
	lab.Equal(t, "the kernel has dropped events", h.Run("awk", "NR > 1 && $9 > 0", "/proc/net/netlink") != "", true)
	p.Signal(syscall.SIGCONT)

	p.AwaitHint(t, "10.80.0.0/16")
	h.IP("route add 10.81.0.0/16 via 192.168.1.1")
	p.AwaitHint(t, "10.81.0.0/16")
}

func TestSteadyHostCausesNoWrites(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	// A subnet that has given out no address is stored with a guess at its gateway, and the next sample drops the guess.
	address(t, p, pin(t, p, "198.51.100.0/24"))
	p.AwaitHint(t, "192.168.1.0/24")
	before := stateFile(t, h)

	// Public ranges are never remembered, and the warning shows that a sample ran.
	h.IP("route add 198.51.100.0/25 via 192.168.1.1")
	p.AwaitLog("now collides")
	h.IP("route del 198.51.100.0/25")
	p.AwaitLog("no longer collides")
	if !bytes.Equal(before, stateFile(t, h)) {
		t.Error("the state file was written")
	}
}

func TestPeersAreKeptAsRanges(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	router := h.Connect()
	router.IP("addr add 10.72.8.40 dev lo")
	router.Echo()
	h.Dial("10.72.8.40")
	h.Dial(lab.Beyond)
	p := h.Serve()
	p.AwaitHint(t, "10.72.8.0/24")
	lab.Omits(t, string(stateFile(t, h)), "203.0.113")

	_, err := p.Pin("10.72.8.0/24")
	refused(t, err, "live peer 10.72.8.40")
	id, _, err := p.RequestPool(protocol.RequestPoolRequest{Pool: "10.72.8.0/24", Options: map[string]string{"allow-overlap": "true"}})
	lab.Must(t, err)
	lab.Omits(t, string(stateFile(t, h)), "10.72.8.40")
	lab.Must(t, p.ReleasePool(id))
	h.IP("addr flush dev eth0") // The socket stays, but can never carry anything again.
	pin(t, p, "10.72.8.0/24")
}

func TestSpoofedPacketsPlantNothing(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	router := h.Connect()
	h.Run("iptables", "-A", "INPUT", "-m", "conntrack", "--ctstate", "NEW") // Starts the tracking.
	h.Echo()
	h.EchoUDP()
	router.Echo()
	p := h.Serve()
	p.AwaitHint(t, "192.168.1.0/24")
	block, size := next(t, p), len(stateFile(t, h))

	var sources []netip.Addr
	for i := range 1000 {
		sources = append(sources, netip.AddrFrom4([4]byte{10, byte(72 + i%8), byte(i / 8), 9}))
	}
	lab.Equal(t, "the router reaches the host", lab.Echoes(router.Dial(lab.HostAddr)), true)
	router.Spoof(sources, netip.MustParseAddr(lab.HostAddr))
	answered := 0
	for flow := range strings.Lines(h.Run("conntrack", "-L")) {
		if strings.Contains(flow, "src=10.7") && !strings.Contains(flow, "UNREPLIED") {
			answered++
		}
	}
	if answered < 2*len(sources) {
		t.Fatalf("the host answered only %d spoofed flows", answered)
	}

	// A real peer that leaves only a flow behind shows that the flood was sampled.
	router.IP("addr add 172.31.5.5 dev lo")
	lab.Equal(t, "the host reaches a real peer", h.Pings("172.31.5.5"), true)
	hints := p.AwaitHint(t, "172.31.5.0/24")
	if want := []string{"172.31.5.0/24", "192.168.1.0/24"}; !slices.Equal(hints, want) {
		t.Errorf("remembered %v, want %v", hints, want)
	}
	lab.Equal(t, "block", next(t, p), block)
	lab.Equal(t, "size of the state", len(stateFile(t, h)), size)
}

func TestInboundHandshakeIsRemembered(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	router := h.Connect()
	h.Run("iptables", "-A", "INPUT", "-m", "conntrack", "--ctstate", "NEW")
	h.Echo()
	router.IP("addr add 10.72.3.3 dev lo", "route add "+lab.HostAddr+" dev lan src 10.72.3.3")
	lab.Must(t, router.Dial(lab.HostAddr).Close())
	lab.Await(t, "the socket to close", func() bool { return h.Run("ss", "-Ht", "state", "established") == "" })
	h.Serve().AwaitHint(t, "10.72.3.0/24")
}

func TestWithoutCapNetAdmin(t *testing.T) {
	h := lanHost(t)
	p := h.ServeWith(h.Command("setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin", lab.Binary(t), "serve", "--state-dir",
		h.StateDir()))
	h.IP("route add 10.72.0.0/16 dev tun0")
	p.AwaitHint(t, "10.72.0.0/16")
	lab.Equal(t, "address", address(t, p, pin(t, p, "")), "10.73.0.1")

	p.AwaitLog("tracked flows")
	status, err := p.Status()
	lab.Must(t, err)
	lab.Contains(t, strings.Join(status.Skipped, "\n"), "IPsec policies", "tracked flows", "CAP_NET_ADMIN")
}

func TestMoreRoutesThanAreKept(t *testing.T) {
	h := lanHost(t)
	var routes bytes.Buffer
	for i := range 60000 {
		fmt.Fprintf(&routes, "route add 10.%d.%d.8/30 via 192.168.1.1\n", i>>8, i&255)
	}
	h.Batch(&routes)
	p := h.Serve("POOLS=10.0.0.0/8")
	lab.Equal(t, "block past the last route", subnetOf(pin(t, p, "")), "10.235.0.0/24")
	_, err := p.Pin("10.234.95.0/24")
	refused(t, err, "10.234.95.8/30")
	pin(t, p, "10.234.95.128/25") // Between two routes.
}

func TestManyClientsDoNotPushOutAVPN(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	router := h.Connect()
	router.IP("route add local 10.0.0.0/8 dev lo")
	router.Echo()
	const clients = 2100
	for i := range clients {
		h.Dial(fmt.Sprintf("10.%d.%d.9", i>>8, i&255))
	}
	p := h.Serve()
	lab.Equal(t, "size of the memory", len(p.AwaitHint(t, "10.0.0.0/24")), 2048)

	h.IP("route add 10.72.0.0/25 dev tun0")
	h.AwaitSample(p.Client)
	h.IP("link del tun0")
	lab.Equal(t, "block", next(t, p), "10.73.0.0/24")
}
