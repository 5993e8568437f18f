// Package docker calls the Engine API for the command line and the agent, and has
// the one model of a Docker network.
package docker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errhttp"
	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"
	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

// The API versions of the engines that changed something of note.
const (
	docker25 = "1.44"
	// From 28 a bridge can be isolated, or do without IPv4, and no gateway is asked for that
	// a network would not use.
	docker28 = "1.48"
)

// A Client calls one engine. It is safe for concurrent use.
//
// It has Docker's own client make most calls. Those that the guard needs, and all that return
// networks or pools, it makes itself: that client pings before its first call, keeps the API version
// of an engine that has since been upgraded, and rejects whole answers for one odd address.
type Client struct {
	Target  Target
	http    *http.Client
	api     *client.Client
	version atomic.Pointer[string] // the newest of the API that the engine speaks, from its last answer
}

// NewClient returns a client for an engine that need not be running yet.
func NewClient(target Target) *Client {
	c := &Client{Target: target, http: &http.Client{Transport: &http.Transport{
		DialContext:           func(ctx context.Context, _, _ string) (net.Conn, error) { return target.dial(ctx) },
		ResponseHeaderTimeout: time.Minute,
	}}}
	c.version.Store(new(string))
	// This fails only for a host that cannot be dialled either, which Connect reports.
	c.api, _ = client.New(client.WithHost(target.Host()), client.WithHTTPClient(c.http), client.WithScheme("http"), client.WithAPIVersionFromEnv())
	return c
}

// Connect is NewClient for an engine that has to answer now.
func Connect(ctx context.Context, target Target) (*Client, error) {
	timeout := 5 * time.Second
	if target.Anywhere {
		timeout = time.Minute // ssh may ask for a password.
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c := NewClient(target)
	if _, err := c.call(ctx, http.MethodGet, "/_ping"); err != nil {
		c.Close()
		return nil, fmt.Errorf("no answer from the Docker daemon at %s: %w", target.Host(), err)
	}
	return c, nil
}

// Close drops the idle connections.
func (c *Client) Close() {
	c.http.CloseIdleConnections()
	if c.api != nil {
		_ = c.api.Close()
	}
}

func (c *Client) since(version string) bool {
	return versions.GreaterThanOrEqualTo(*c.version.Load(), version)
}

// TakesHostBits reports whether the engine accepts a subnet such as 10.1.0.5/24, as before Docker 25.
func (c *Client) TakesHostBits() bool {
	return !c.since(docker25)
}

// call makes one call at the engine's newest API version, and returns the body of a good answer.
func (c *Client) call(ctx context.Context, method, path string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://docker"+path, nil)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode >= http.StatusMultipleChoices {
		var failure struct{ Message string }
		_ = json.NewDecoder(resp.Body).Decode(&failure) // The status says enough.
		return nil, fmt.Errorf("%s (%w)", failure.Message, errhttp.ToNative(resp.StatusCode))
	}
	c.version.Store(new(resp.Header.Get("Api-Version")))
	return io.ReadAll(resp.Body)
}

func get[Answer any](ctx context.Context, c *Client, path string) (answer Answer, _ error) {
	body, err := c.call(ctx, http.MethodGet, path)
	if err == nil {
		err = json.Unmarshal(body, &answer)
	}
	return answer, err
}

// doing says in an error what the call was for.
func doing(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), err)
}

// Serving reports whether the engine has finished starting. It asks for a path that does
// not exist, which no authorization plugin gets to see.
func (c *Client) Serving(ctx context.Context) bool {
	_, err := c.call(ctx, http.MethodGet, "/safe-ipam")
	return errdefs.IsNotFound(err)
}

// A GuardState says what becomes of the engine's calls.
type GuardState string

// The states.
const (
	Guarded   GuardState = "guarded"   // They pass through the guard.
	Unguarded GuardState = "unguarded" // They are answered without it.
	Blocked   GuardState = "blocked"   // They hang or fail in an authorization plugin.
	Unknown   GuardState = "unknown"   // The engine is out of reach, or turns this caller away.
)

// A Probe is the outcome of asking the guard to show itself.
type Probe struct {
	State GuardState
	// Plugin is the name under which the engine has the guard.
	Plugin string
	// PoolsUnknown says that the guard cannot tell the built-in driver's pools.
	PoolsUnknown bool
	// Err says why the state is blocked or unknown.
	Err error
}

// ProbeGuard makes the one call that the guard always refuses, since a refusal is all that can
// come back from it. That leaves an error line in dockerd's log.
func ProbeGuard(ctx context.Context, target Target) Probe {
	const timeout = 5 * time.Second
	c := NewClient(target)
	defer c.Close()
	ping, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := c.call(ping, http.MethodGet, api.GuardProbe)
	if err == nil {
		return Probe{State: Unguarded}
	}
	if denial := regexp.MustCompile(`denied by plugin (\S+): `).FindStringSubmatch(err.Error()); denial != nil && NamesAgent(denial[1]) {
		return Probe{State: Guarded, Plugin: denial[1], PoolsUnknown: api.ParseTag(err.Error()).Code == api.PoolsUnknown}
	}
	if errdefs.IsInternal(err) {
		return Probe{State: Blocked, Err: err}
	}
	rest, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if ping.Err() != nil && c.Serving(rest) {
		return Probe{State: Blocked, Err: fmt.Errorf("an authorization plugin has not answered in %v", timeout)}
	}
	return Probe{State: Unknown, Err: err}
}

// Info is what an engine says of itself.
type Info struct {
	ID, DockerRootDir, OperatingSystem string
	SecurityOptions                    []string
	DefaultAddressPools                []struct {
		Base string
		Size int
	}
	Swarm swarm.Info
}

// Info asks the engine.
func (c *Client) Info(ctx context.Context) (Info, error) {
	return get[Info](ctx, c, "/info")
}

// Arch returns the engine's architecture, as Go names it.
func (c *Client) Arch(ctx context.Context) (string, error) {
	version, err := c.api.ServerVersion(ctx, client.ServerVersionOptions{})
	return version.Arch, err
}

// Desktop is the confinement of Docker Desktop.
const Desktop = "Docker Desktop"

// Confinement names what keeps the engine's networks in a namespace or a machine of their own, if anything does.
func (i Info) Confinement() string {
	switch {
	case strings.Contains(i.OperatingSystem, Desktop):
		return Desktop
	case slices.Contains(i.SecurityOptions, "name=rootless"):
		return "rootless Docker"
	}
	return ""
}

// Pools returns the built-in driver's IPv4 pools, or none if the engine does not say. After
// a reload, Docker 27 to 29 show no base for a configured pool, until their next start.
func (i Info) Pools() (pools []settings.Pool) {
	if len(i.DefaultAddressPools) == 0 {
		for _, base := range []string{"172.17.0.0/16", "172.18.0.0/16", "172.19.0.0/16", "172.20.0.0/14", "172.24.0.0/14", "172.28.0.0/14"} {
			pools = append(pools, settings.Pool{Base: netip.MustParsePrefix(base), Size: 16})
		}
		return append(pools, settings.Pool{Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20})
	}
	for _, p := range i.DefaultAddressPools {
		if base := parseCIDR(p.Base); base.Addr().Is4() {
			pools = append(pools, settings.Pool{Base: base.Masked(), Size: max(p.Size, base.Bits())})
		}
	}
	return pools
}

// SwarmProblem says why the records of the engine's Swarm cannot be read just now, if they cannot.
func (i Info) SwarmProblem() string {
	switch state := i.Swarm.LocalNodeState; {
	case i.Swarm.Error != "":
		return i.Swarm.Error
	case state != "" && state != swarm.LocalNodeStateInactive && state != swarm.LocalNodeStateActive:
		return "this node is " + string(state)
	case i.Swarm.ControlAvailable && i.Swarm.Cluster == nil:
		return "the leader does not answer"
	}
	return ""
}

// SwarmPools returns the pools of Swarm's own IPAM driver. Only a manager knows them.
func (i Info) SwarmPools() []netip.Prefix {
	if i.Swarm.Cluster == nil {
		return nil
	}
	return swarmPools(i.Swarm.Cluster.DefaultAddrPool)
}

func swarmPools(given []netip.Prefix) []netip.Prefix {
	if len(given) == 0 {
		return []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
	}
	return given
}

// ReadInit reads the request of docker swarm init, and returns the pools that Swarm's own
// driver would get. It is not new if it is unreadable, or recovers a Swarm that exists.
func ReadInit(body []byte) (pools []netip.Prefix, isNew bool) {
	var request struct {
		DefaultAddrPool []string
		ForceNewCluster bool
	}
	err := json.NewDecoder(bytes.NewReader(body)).Decode(&request)
	for _, pool := range request.DefaultAddrPool {
		pools = append(pools, parseCIDR(strings.TrimSpace(pool)).Masked())
	}
	return swarmPools(pools), err == nil && !request.ForceNewCluster && !slices.Contains(pools, netip.Prefix{})
}

// A Follower follows an engine through its restarts.
type Follower struct {
	// Session is called for each connection. It must return when ctx ends, with that.
	Session func(ctx context.Context, c *Client)
	// Changed is called when a network or a plugin has come or gone, or the engine has reloaded.
	Changed func()
	// Lost is called once for each time that there is no connection.
	Lost func(error)
}

// Follow connects to the engine again and again, until ctx ends.
func (f Follower) Follow(ctx context.Context, target Target) {
	var left daemonFiles
	for said := false; ctx.Err() == nil; job.Sleep(ctx, time.Second) {
		if left.wouldWake() {
			continue
		}
		c, err := Connect(ctx, target)
		if err == nil {
			left = filesOf(target.Socket())
			err, said = f.session(ctx, c), false
			left.lost = time.Now()
		}
		if !said && ctx.Err() == nil {
			said = true
			f.Lost(err)
		}
	}
}

func (f Follower) session(ctx context.Context, c *Client) error {
	defer c.Close()
	group, ctx := errgroup.WithContext(ctx)
	filters := client.Filters{}.Add("type", "network", "plugin", "daemon").Add("event", "create", "update", "destroy", "enable", "disable", "remove", "reload")
	events := c.api.Events(ctx, client.EventsListOptions{Filters: filters})
	group.Go(func() error {
		for {
			select {
			case <-events.Messages:
				f.Changed()
			case err := <-events.Err:
				return err
			}
		}
	})
	group.Go(func() error { return c.awaitShutdown(ctx) })
	f.Session(ctx, c)
	return group.Wait()
}

// awaitShutdown holds an idle connection, which a daemon closes as soon as it begins
// to stop. Docker 29 would go on to wait 5 s for the stream of events to end.
func (c *Client) awaitShutdown(ctx context.Context) error {
	conn, err := c.Target.dial(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	holdOpen(conn)
	return errors.New("it has stopped")
}

// holdOpen returns when conn is closed. It pings, because Docker 20.10 would otherwise
// close it after five minutes.
func holdOpen(conn net.Conn) {
	for err := os.ErrDeadlineExceeded; errors.Is(err, os.ErrDeadlineExceeded); {
		_ = conn.SetDeadline(time.Now().Add(2 * time.Minute))
		_, _ = io.WriteString(conn, "GET /_ping HTTP/1.1\r\nHost: docker\r\n\r\n")
		_, err = io.Copy(io.Discard, conn)
	}
}

// daemonFiles holds when a daemon's socket and pid file were written, while it ran.
type daemonFiles struct {
	socket                    string
	socketTime, pidTime, lost time.Time
}

func filesOf(socket string) daemonFiles {
	modified := func(path string) (at time.Time) {
		if info, err := os.Stat(path); err == nil {
			at = info.ModTime()
		}
		return at
	}
	return daemonFiles{socket: socket, socketTime: modified(socket), pidTime: modified(filepath.Join(filepath.Dir(socket), "docker.pid"))}
}

// wouldWake reports whether the daemon is stopping or has stopped, while its socket
// lives on. Then systemd holds that, and a connection would undo 'systemctl stop docker'.
func (was daemonFiles) wouldWake() bool {
	const longestStop = 20 * time.Second
	now := filesOf(was.socket)
	return !was.socketTime.IsZero() && !was.pidTime.IsZero() && now.socketTime.Equal(was.socketTime) &&
		(now.pidTime.IsZero() || now.pidTime.Equal(was.pidTime) && time.Since(was.lost) < longestStop)
}
