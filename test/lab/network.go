package lab

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"
)

// IP runs ip(8) with each line as its arguments. A "dev NAME" that does not
// exist yet is made as a veth that is up.
func (h *Host) IP(lines ...string) {
	h.T.Helper()
	for _, line := range lines {
		args := strings.Fields(line)
		for i, arg := range args[:len(args)-1] {
			if name := args[i+1]; arg == "dev" && !h.links[name] {
				h.links[name] = true
				if h.Try("ip", "link", "show", name).Status != 0 {
					peer := "peer" + strconv.Itoa(len(h.links))
					h.Run("ip", "link", "add", name, "up", "type", "veth", "peer", "name", peer)
					h.Run("ip", "link", "set", peer, "up")
				}
			}
		}
		h.Run("ip", args...)
	}
}

// Batch runs many ip(8) commands at once.
func (h *Host) Batch(commands io.Reader) {
	h.T.Helper()
	cmd := h.Command("ip", "-batch", "-")
	cmd.Stdin = commands
	if r := h.Exec(cmd); r.Status != 0 {
		h.T.Fatalf("ip -batch: %s", r)
	}
}

// Sysctl sets a kernel parameter of the host, such as net/ipv4/ip_forward.
func (h *Host) Sysctl(name, value string) {
	h.T.Helper()
	h.Run("sh", "-c", `echo "$1" >"/proc/sys/$0"`, name, value)
}

// The addresses that Connect gives.
const (
	HostAddr   = "192.168.1.20"
	RouterAddr = "192.168.1.1"
	// Beyond is a machine past the router. The range is reserved for examples.
	Beyond = "203.0.113.10"
)

// Connect puts the host on a LAN as eth0, and returns the LAN's router. Machines
// behind the router are further addresses on its loopback interface.
func (h *Host) Connect() (router *Host) {
	h.T.Helper()
	return h.ConnectAs(HostAddr + "/24")
}

// ConnectAs is Connect with another address. The router has the first of its subnet.
func (h *Host) ConnectAs(address string) (router *Host) {
	h.T.Helper()
	subnet := netip.MustParsePrefix(address).Masked()
	gateway := netip.PrefixFrom(subnet.Addr().Next(), subnet.Bits())
	router = NewHost(h.T)
	h.Cable("eth0", router, "lan")
	router.IP("addr add "+gateway.String()+" dev lan", "addr add "+Beyond+" dev lo")
	h.IP("addr add "+address+" dev eth0", "route add default via "+gateway.Addr().String())
	return router
}

// Cable joins an interface of this host to one of another.
func (h *Host) Cable(name string, other *Host, otherName string) {
	h.T.Helper()
	// The other host's namespace has no name here, so it is passed as a file.
	ns, err := os.Open(other.namespace("net"))
	Must(h.T, err)
	defer func() { _ = ns.Close() }()
	cmd := h.Command("ip", "link", "add", name, "up", "type", "veth", "peer", "name", otherName, "netns", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{ns}
	if r := h.Exec(cmd); r.Status != 0 {
		h.T.Fatalf("cabling %s: %s", name, r)
	}
	other.Run("ip", "link", "set", otherName, "up")
	h.links[name] = true
	other.links[otherName] = true
}

// EchoPort is where Echo listens.
const EchoPort = 7

// Echo starts a TCP echo server on all of the host's addresses.
func (h *Host) Echo() {
	h.T.Helper()
	var l net.Listener
	Must(h.T, h.Do(func() (err error) {
		l, err = (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), "tcp4", fmt.Sprintf(":%d", EchoPort))
		return err
	}))
	conns := make(chan net.Conn, 1<<16)
	go func() {
		defer close(conns)
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			conns <- conn
			go func() {
				_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 64))
				_ = conn.Close()
			}()
		}
	}()
	h.T.Cleanup(func() {
		_ = l.Close()
		for conn := range conns {
			abort(conn)
		}
	})
}

// Dial opens a connection to an echo server in the lab, until the end.
func (h *Host) Dial(addr string) net.Conn {
	h.T.Helper()
	var conn net.Conn
	Must(h.T, h.Do(func() (err error) {
		conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(netip.MustParseAddr(addr), EchoPort).String(), 20*time.Second)
		return err
	}))
	h.T.Cleanup(func() { abort(conn) })
	return conn
}

// Connects reports whether a TCP connection to a server in the lab is accepted in time. From may be empty.
func (h *Host) Connects(from, to string, port int, patience time.Duration) bool {
	return connects(h.namespace("net"), from, to, port, patience)
}

func connects(netns, from, to string, port int, patience time.Duration) bool {
	dialer := net.Dialer{Timeout: patience, LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	return nil == within([]string{netns}, func() error {
		conn, err := dialer.Dial("tcp4", net.JoinHostPort(to, strconv.Itoa(port)))
		if err == nil {
			abort(conn)
		}
		return err
	})
}

// abort closes without lingering, which would keep the namespace alive.
func abort(conn net.Conn) {
	_ = conn.(*net.TCPConn).SetLinger(0)
	_ = conn.Close()
}

// Echoes reports whether a connection to an echo server still works.
func Echoes(conn net.Conn) bool {
	_ = conn.SetDeadline(time.Now().Add(3 * time.Second))
	word := rand.Text() // The echo of an earlier try may still come.
	_, err := io.WriteString(conn, word+"\n")
	for lines := bufio.NewScanner(conn); err == nil && lines.Scan(); {
		if lines.Text() == word {
			return true
		}
	}
	return false
}

// PingsAfresh is one try of Pings, once the router has forgotten the host. A host that has its
// gateway's address on a bridge drops the router's questions, and so works only until then.
func (h *Host) PingsAfresh(router *Host, addr string) bool {
	router.Sysctl("net/ipv4/conf/all/arp_announce", "2") // It asks from the gateway's address, whichever was pinged.
	once := func() bool { return h.Try("busybox", "ping", "-c", "1", "-W", "1", addr).Status == 0 }
	if !once() {
		return false
	}
	router.IP("neigh flush all")
	return once()
}

// Pings reports whether the host reaches an address in the lab.
func (h *Host) Pings(addr string) bool {
	return h.Try("busybox", ping(addr)...).Status == 0
}

func ping(addr string) []string {
	return []string{"sh", "-c", `for try in 1 2 3; do busybox ping -c 1 -W 1 "$0" && exit; done; exit 1`, addr}
}
