package lab

import (
	"context"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	protocol "github.com/docker/go-plugins-helpers/ipam"

	"safe-ipam/internal/client"
)

// A Plugin is safe-ipam serve, running on a host.
type Plugin struct {
	*Process
	Client
}

// StateDir is where Serve keeps the state.
func (h *Host) StateDir() string {
	return filepath.Join(h.Dir, "state")
}

// SafeIPAM prepares a safe-ipam command. Only those that run for long get the race detector,
// which makes each start many times slower.
func (h *Host) SafeIPAM(args ...string) *exec.Cmd {
	h.T.Helper()
	binary := StaticBinary(h.T)
	if slices.ContainsFunc(args, func(arg string) bool {
		return slices.Contains([]string{"serve", "agent", "wrap", "move", "--watch"}, arg)
	}) {
		binary = Binary(h.T)
	}
	cmd := h.Command(binary, args...)
	cmd.Env = append(cmd.Env, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// CLI runs a safe-ipam command.
func (h *Host) CLI(args ...string) Result {
	h.T.Helper()
	return h.Exec(h.SafeIPAM(args...))
}

// CLIAsNobody runs a safe-ipam command without root.
func (h *Host) CLIAsNobody(args ...string) Result {
	h.T.Helper()
	return h.CLIAs(nil, args...)
}

// Serve starts the plugin as a host process. Settings are NAME=VALUE.
func (h *Host) Serve(settings ...string) *Plugin {
	h.T.Helper()
	cmd := h.SafeIPAM("serve", "--state-dir", h.StateDir())
	cmd.Env = append(cmd.Env, settings...)
	return h.ServeWith(cmd)
}

// ServeWith starts a command that serves the default socket, and waits for it.
func (h *Host) ServeWith(cmd *exec.Cmd) *Plugin {
	h.T.Helper()
	p := &Plugin{h.Start(cmd), h.Client()}
	Await(h.T, "the plugin to listen", func() bool {
		if p.Exited() {
			h.T.Fatalf("the plugin has exited: %s", p.Log())
		}
		_, err := client.Call[struct{}, struct{}](context.Background(), p.Client.Client, "/Plugin.Activate", struct{}{})
		return err == nil
	})
	return p
}

// Shut stops the plugin as dockerd or systemd would.
func (p *Plugin) Shut() {
	p.t.Helper()
	if status := p.Stop(syscall.SIGTERM); status != 0 {
		p.t.Fatalf("the plugin exited with status %d", status)
	}
}

// A Client plays dockerd's part on the plugin's socket.
type Client struct {
	*client.Client
}

// Socket returns the name by which this process reaches the plugin's socket.
func (h *Host) Socket() string {
	return h.Path(client.DefaultSocket)
}

// Client returns a client of whichever plugin has the host's default socket.
func (h *Host) Client() Client {
	c := client.New(h.Socket())
	h.T.Cleanup(c.Close)
	return Client{c}
}

// RequestPool asks for a pool, and returns its id and subnet.
func (c Client) RequestPool(req protocol.RequestPoolRequest) (string, netip.Prefix, error) {
	req.AddressSpace = "LocalDefault"
	resp, err := client.Call[protocol.RequestPoolRequest, protocol.RequestPoolResponse](context.Background(), c.Client,
		"/IpamDriver.RequestPool", req)
	if err != nil {
		return "", netip.Prefix{}, err
	}
	subnet, err := netip.ParsePrefix(resp.Pool)
	return resp.PoolID, subnet, err
}

// Pin asks for a subnet, or for any if that is empty.
func (c Client) Pin(subnet string) (id string, err error) {
	id, _, err = c.RequestPool(protocol.RequestPoolRequest{Pool: subnet})
	return id, err
}

// Greet does what dockerd does at its start, and when it comes to lead a Swarm.
func (c Client) Greet() error {
	_, err := client.Call[struct{}, struct{}](context.Background(), c.Client, "/IpamDriver.GetCapabilities", struct{}{})
	return err
}

// Overlay asks for a subnet and its gateway as a Swarm's leader does. Either may be empty.
func (c Client) Overlay(subnet, gateway string) (id string, _ netip.Prefix, _ error) {
	resp, err := client.Call[protocol.RequestPoolRequest, protocol.RequestPoolResponse](context.Background(), c.Client,
		"/IpamDriver.RequestPool", protocol.RequestPoolRequest{AddressSpace: "GlobalDefault", Pool: subnet})
	if err != nil {
		return "", netip.Prefix{}, err
	}
	_, err = client.Call[protocol.RequestAddressRequest, struct{}](context.Background(), c.Client, "/IpamDriver.RequestAddress",
		protocol.RequestAddressRequest{
			PoolID: resp.PoolID, Address: gateway, Options: map[string]string{"RequestAddressType": "com.docker.network.gateway"},
		})
	return resp.PoolID, netip.MustParsePrefix(resp.Pool), err
}

// ReleasePool gives a pool back.
func (c Client) ReleasePool(id string) error {
	_, err := client.Call[protocol.ReleasePoolRequest, struct{}](context.Background(), c.Client, "/IpamDriver.ReleasePool",
		protocol.ReleasePoolRequest{PoolID: id})
	return err
}

// RequestAddress asks for an address, or for any if that is empty.
func (c Client) RequestAddress(id, addr string) (string, error) {
	resp, err := client.Call[protocol.RequestAddressRequest, protocol.RequestAddressResponse](context.Background(), c.Client,
		"/IpamDriver.RequestAddress", protocol.RequestAddressRequest{PoolID: id, Address: addr})
	if err != nil {
		return "", err
	}
	given, err := netip.ParsePrefix(resp.Address)
	return given.Addr().String(), err
}

// ReleaseAddress gives an address back.
func (c Client) ReleaseAddress(id, addr string) error {
	_, err := client.Call[protocol.ReleaseAddressRequest, struct{}](context.Background(), c.Client, "/IpamDriver.ReleaseAddress",
		protocol.ReleaseAddressRequest{PoolID: id, Address: addr})
	return err
}

// AwaitHint waits until the plugin remembers a range, and returns all it does.
func (c Client) AwaitHint(t T, prefix string) (remembered []string) {
	t.Helper()
	Await(t, prefix+" to be remembered", func() bool {
		status, err := c.Status()
		Must(t, err)
		remembered = nil
		for _, hint := range status.Hints {
			remembered = append(remembered, hint.Prefix.String())
		}
		return slices.Contains(remembered, prefix)
	})
	return remembered
}

// AwaitSample waits until the plugin has sampled the host as it is now, and has
// logged what it found. It leaves two routes in 100.126.0.0/15, and works once.
func (h *Host) AwaitSample(c Client) {
	h.T.Helper()
	// A sample is remembered before it is logged, so it takes two to be sure of one.
	for _, marker := range []string{"100.126.0.0/16", "100.127.0.0/16"} { // A full memory keeps wide ones.
		h.IP("route add blackhole " + marker)
		c.AwaitHint(h.T, marker)
	}
}
