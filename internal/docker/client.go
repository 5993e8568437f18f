// Package docker calls the Engine API for the command line and the agent, and has
// the one model of a Docker network.
package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errhttp"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/codes"
)

// The API versions of the releases of Docker that changed something of note.
const (
	docker23 = "1.42"
	docker25 = "1.44"
	// From 28 a bridge can be isolated, or do without IPv4, and no gateway is asked for that
	// a network would not use.
	// See https://github.com/moby/moby/pull/49261.
	docker28 = "1.48"
	// From 29 no gateway is asked for on any macvlan or ipvlan network.
	docker29 = "1.52"
	// From 25 until 29.3, connecting a container ignores the MAC address that is asked for:
	// https://github.com/moby/moby/pull/52040
	docker293 = "1.54"
)

// A Client calls one dockerd. It is safe for concurrent use.
//
// It has Docker's own client make most calls. The calls that the guard needs, and all that return
// networks or pools, it makes itself: that client pings before its first call, keeps the API version
// of a dockerd that has since been upgraded, and rejects whole answers for one odd address.
type Client struct {
	Target  Target
	http    *http.Client
	api     *client.Client
	version atomic.Pointer[string] // the newest of the API that dockerd speaks, from its last answer
}

// NewClient returns a client for a dockerd that need not be running yet.
func NewClient(target Target) *Client {
	const answerTimeout = time.Minute
	c := &Client{Target: target, http: &http.Client{Transport: &http.Transport{
		DialContext:           func(ctx context.Context, _, _ string) (net.Conn, error) { return target.dial(ctx) },
		ResponseHeaderTimeout: answerTimeout,
		MaxIdleConnsPerHost:   inspectsAtOnce,
	}}}
	c.version.Store(new(string))
	// This fails only for a host that cannot be dialled either, which Connect reports.
	c.api, _ = client.New(client.WithHost(target.Host()), client.WithHTTPClient(c.http), client.WithScheme("http"),
		client.WithAPIVersionFromEnv())
	return c
}

// Connect is NewClient for a dockerd that has to answer now.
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

// CountsRoutesFromZero reports whether dockerd rejects an automatic subnet under a link-scope route that starts at 0.0.0.0.
func (c *Client) CountsRoutesFromZero() bool {
	return !c.since(docker28)
}

// EndpointsAtOnce returns how many containers may join or leave networks at a time. One by one takes twice as long,
// but before Docker 23 dockerd can deadlock when two do so on one network.
func (c *Client) EndpointsAtOnce() int {
	if !c.since(docker23) {
		return 1
	}
	return 8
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

// TakesHostBits reports whether dockerd accepts a subnet such as 10.1.0.5/24, as before Docker 25.
// See https://github.com/moby/moby/pull/45759.
func (c *Client) TakesHostBits() bool {
	return !c.since(docker25)
}

// call makes one call at dockerd's newest API version, and returns the body of a good answer.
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

// Serving reports whether dockerd has finished starting. It asks for a path that does
// not exist, which no authorization plugin gets to see.
func (c *Client) Serving(ctx context.Context) bool {
	_, err := c.call(ctx, http.MethodGet, "/safe-ipam")
	return errdefs.IsNotFound(err)
}

// A GuardState says what becomes of dockerd's calls.
type GuardState string

// The states.
const (
	Guarded   GuardState = "guarded"   // They pass through the guard.
	Unguarded GuardState = "unguarded" // They are answered without it.
	Blocked   GuardState = "blocked"   // They hang or fail in an authorization plugin.
	Unknown   GuardState = "unknown"   // dockerd is out of reach, or turns this caller away.
)

// A Probe is the outcome of asking the guard to show itself.
type Probe struct {
	State GuardState
	// Plugin is the name under which dockerd has the guard.
	Plugin string
	// PoolsUnknown says that the guard cannot tell the built-in driver's pools.
	PoolsUnknown bool
	// Err says why the state is blocked or unknown.
	Err error
}

// ProbeGuard makes the one call that the guard always refuses, since a refusal is all that can
// come back from it. The probe leaves an error line in dockerd's log.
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
		return Probe{State: Guarded, Plugin: denial[1], PoolsUnknown: codes.ParseTag(err.Error()).Code == codes.PoolsUnknown}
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
