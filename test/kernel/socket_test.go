package kernel_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"

	"safe-ipam/internal/client"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// begin sends the head of a request, and as much of its body as is given.
func begin(t *testing.T, h *lab.Host, call, header, body string) *net.UnixConn {
	t.Helper()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: h.Socket()})
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	// The plugin may hang up before all is sent, and has answered by then.
	_, _ = fmt.Fprintf(conn, "POST /%s HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n%s", call, header, body)
	return conn
}

func failure(t *testing.T, conn net.Conn) string {
	t.Helper()
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	lab.Must(t, err)
	defer func() { _ = resp.Body.Close() }()
	body, _ := io.ReadAll(resp.Body)
	if resp.StatusCode == http.StatusOK {
		t.Errorf("accepted: %s", body)
	}
	return string(body)
}

func TestBadRequests(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	id := pin(t, p, "")
	address(t, p, id)
	p.AwaitHint(t, "192.168.1.0/24")
	before := stateFile(t, h)
	send := func(call, body string) string {
		return failure(t, begin(t, h, "IpamDriver."+call, fmt.Sprint("Content-Length: ", len(body)), body))
	}

	for _, call := range []string{"RequestPool", "ReleasePool", "RequestAddress", "ReleaseAddress"} {
		for body, want := range map[string]string{
			``:                                     "the request is empty",
			`null`:                                 "null",
			`{}`:                                   `"Err"`,
			`[]`:                                   "not valid JSON",
			`{"PoolID":"10.72.0.0/24","Pool":"1`:   "not valid JSON",
			`{"PoolID":7,"Pool":7}`:                "not valid JSON",
			`{"PoolID":"10.72.0.0/24"} and more`:   "not valid JSON",
			`{"x":` + strings.Repeat("[", 500_000): "max depth",
		} {
			lab.Contains(t, send(call, body), want)
		}
		cut := begin(t, h, "IpamDriver."+call, "Content-Length: 500", `{"AddressSpace":"LocalDefault","PoolID":"10.72.0.0/24"}`)
		lab.Must(t, cut.CloseWrite())
		lab.Contains(t, failure(t, cut), "cut off")

		// The answer comes though the body never does, so it was not buffered.
		lab.Contains(t, failure(t, begin(t, h, "IpamDriver."+call, "Content-Length: 1048577", "")), "larger than 1 MiB")
		endless := "40000000\r\n" + strings.Repeat(" ", 1<<20+1)
		lab.Contains(t, failure(t, begin(t, h, "IpamDriver."+call, "Transfer-Encoding: chunked", endless)), "larger than 1 MiB")
	}
	lab.Contains(t, failure(t, begin(t, h, "IpamDriver.GetCapabilities", "Content-Length: 1048577", "")), "larger than 1 MiB")
	lab.Contains(t, send("RequestPool", `{"AddressSpace":"GlobalDefault","Pool":"10.0.0.0/99"}`), "prefix length")
	lab.Contains(t, send("RequestPool", `{"AddressSpace":"LocalDefault","Pool":"10.0.0.0/99"}`), "prefix length")
	lab.Contains(t, send("RequestPool", `{"AddressSpace":"LocalDefault","Pool":"10.1.0.0/24","SubPool":"10.2.0.0/25"}`), "outside")
	lab.Contains(t, send("RequestAddress", `{"PoolID":"10.72.0.0/24","Address":"x"}`), "not an IP address")
	lab.Equal(t, "state unchanged", bytes.Equal(before, stateFile(t, h)), true)
}

func TestUsersTextStaysText(t *testing.T) {
	h := lanHost(t)
	h.IP("addr add 10.9.0.1/24 dev e\x1b[2J")
	p := h.Serve()
	const hostile = "x\nlevel=info msg=forged \x1b[2J"
	_, _, err := p.RequestPool(protocol.RequestPoolRequest{Options: map[string]string{hostile: hostile}})
	refused(t, err, `x\nlevel=info`)
	_, err = p.Pin("10.9.0.0/24")
	refused(t, err, `e\x1b[2J`)
	_, err = client.Call[protocol.RequestAddressRequest, struct{}](context.Background(), p.Client.Client, "/IpamDriver.RequestAddress",
		protocol.RequestAddressRequest{PoolID: pin(t, p, ""), Options: map[string]string{"com.docker.network.endpoint.name": hostile}})
	lab.Must(t, err)
	lab.Omits(t, p.Log(), "\x1b", "\nlevel=info msg=forged")
}

func TestStalledClientsBlockNobody(t *testing.T) {
	h := lanHost(t)
	p := h.Serve()
	for range 100 {
		begin(t, h, "IpamDriver.RequestPool", "Content-Length: 500", `{"AddressSpace":`)
	}
	lab.Equal(t, "address", address(t, p, pin(t, p, "")), "10.72.0.1")
	p.Shut()
}

func TestSocketOwnership(t *testing.T) {
	h := lanHost(t)
	first := h.Serve()
	h.CLI("serve", "--state-dir", h.Dir+"/other").Expect(t, 2, "already listening")
	pin(t, first, "")

	first.Stop(syscall.SIGKILL)
	second := h.Serve() // It takes over the dead socket.
	lab.Must(t, os.Remove(h.Socket()))
	third := h.Serve()
	_, err := third.Pin("")
	refused(t, err, "another safe-ipam is using", "--state-dir")

	second.Shut()
	third.Close()
	lab.Equal(t, "block, once the state is free", subnetOf(pin(t, third, "")), "10.72.1.0/24")
	third.Shut()
	if _, err := os.Lstat(h.Socket()); err == nil {
		t.Error("the socket was left behind")
	}

	lab.WriteFile(t, h.Socket(), "precious")
	h.CLI("serve", "--state-dir", h.StateDir()).Expect(t, 2, "not a socket")
}

func TestOnlyRootGetsIn(t *testing.T) {
	h := lanHost(t)
	lab.Must(t, os.Mkdir(h.StateDir(), 0o755))
	p := h.ServeWith(h.Command("sh", "-c", `umask 0; exec "$0" serve --state-dir "$1"`, lab.Binary(t), h.StateDir()))
	pin(t, p, "")
	for path, want := range map[string]fs.FileMode{
		h.Socket(): 0o600, h.StateDir(): 0o700, filepath.Join(h.StateDir(), store.FileName): 0o600,
	} {
		info, err := os.Stat(path)
		lab.Must(t, err)
		lab.Equal(t, path, info.Mode().Perm(), want)
	}
	// The command works all the same, without knowing of the pool.
	r := h.CLIAsNobody("pick").Expect(t, 0, client.DefaultSocket+" needs root")
	lab.Equal(t, "stdout", r.Stdout, "10.72.0.0/24\n")
}

func TestPluginChangesNothingInTheKernel(t *testing.T) {
	h := lanHost(t)
	h.Sysctl("net/ipv6/conf/all/disable_ipv6", "1") // Its addresses settle by themselves.
	h.IP("route add 10.5.0.0/16 dev tun0 table 9", "rule add to 10.6.0.0/16 lookup 9",
		"xfrm policy add dst 10.7.0.0/16 dir out action block")
	h.Run("iptables", "-A", "OUTPUT", "-m", "conntrack", "--ctstate", "NEW")
	kernel := func() string {
		return h.Run("sh", "-c",
			"ip addr; ip route show table all; ip rule; ip neigh; ip xfrm policy; nft list ruleset; iptables -vS; grep Ip: /proc/net/snmp")
	}
	before := kernel()

	p := h.Serve()
	id := pin(t, p, "")
	lab.Must(t, p.ReleaseAddress(id, address(t, p, id)))
	_, err := p.Pin("10.7.0.0/24")
	refused(t, err, "IPsec")
	p.AwaitHint(t, "10.5.0.0/16")
	lab.Must(t, p.ReleasePool(id))
	p.Shut()
	lab.Equal(t, "addresses, routes, rules, firewall and packet counters", kernel(), before)
}

// Whoever can open a directory can lock it.
func TestAUsersLockStallsNobody(t *testing.T) {
	h := lanHost(t)
	h.Run("mkdir", "-p", filepath.Dir(client.DefaultSocket), h.StateDir())
	for _, dir := range []string{filepath.Dir(client.DefaultSocket), h.StateDir()} {
		h.StartAsNobody("flock", dir, "sh", "-c", "echo locked; exec sleep 86400").AwaitLog("locked")
	}
	pin(t, h.Serve(), "")
}
