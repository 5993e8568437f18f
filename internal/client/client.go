// Package client calls the driver and the agent over their sockets.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
)

// A Client calls a running driver, or the agent, over its socket. A refusal is an api.Refusal.
type Client struct {
	http *http.Client
	// Given adds to the driver's settings in each question.
	Given settings.Given
}

// New returns a client for the socket, which need not exist yet.
func New(socket string) *Client {
	const callTimeout = time.Minute // A repair of a large state is slow.
	return &Client{http: &http.Client{
		Timeout: callTimeout,
		Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}},
	}}
}

// Within returns a client that shares c's connections, and gives up after d.
func (c *Client) Within(d time.Duration) *Client {
	return &Client{http: &http.Client{Timeout: d, Transport: c.http.Transport}}
}

// Dial returns a client if the plugin answers, and otherwise says why not. The
// error is fs.ErrPermission if the socket may be there but is closed to us.
func Dial(socket string) (*Client, error) {
	const greetingTimeout = 5 * time.Second
	if socket == "" {
		return nil, errors.New("--socket is empty")
	}
	if IsHeld(socket) {
		return nil, fmt.Errorf("%s has no driver just now", socket)
	}
	c := New(socket)
	ctx, cancel := context.WithTimeout(context.Background(), greetingTimeout)
	defer cancel()
	_, err := c.post(ctx, "/Plugin.Activate", nil)
	if err == nil {
		return c, nil
	}
	c.Close()
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission) && socket == DefaultSocket && !Listens():
		return nil, fmt.Errorf("%s %w", socket, ErrNoSocket)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%s needs root: %w", socket, fs.ErrPermission)
	}
	return nil, fmt.Errorf("%s does not answer", socket)
}

// ErrNoSocket ends the error for a socket that is not there.
var ErrNoSocket = errors.New("does not exist")

// Listens reports whether a driver runs here. Only root can look into its socket's
// directory, but the kernel lists the socket for everyone.
func Listens() bool {
	sockets, _ := os.ReadFile("/proc/net/unix")
	return regexp.MustCompile(`(?m)/docker/plugins/(\w+/)?safe-ipam\.sock$`).Match(sockets)
}

func (c *Client) post(ctx context.Context, path string, body []byte) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://safe-ipam"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, fmt.Errorf("asking the plugin: %w", errors.Unwrap(err))
	}
	defer func() { _ = resp.Body.Close() }()
	reply, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode == http.StatusOK {
		return reply, err
	}
	var failure codes.Refusal
	if json.Unmarshal(reply, &failure) != nil || failure.Message == "" {
		return nil, fmt.Errorf("the plugin answered %s to %s; make sure that it is safe-ipam, of the same version as this command",
			resp.Status, path)
	}
	return nil, failure
}

// Call makes one call, of Docker's protocol or of safe-ipam's own.
func Call[Request, Response any](
	ctx context.Context, c *Client, method api.Method[Request, Response], request Request,
) (response Response, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	if body, err = c.post(ctx, string(method), body); err != nil {
		return response, err
	}
	err = json.Unmarshal(body, &response)
	return response, err
}

// Proxy returns a handler that passes calls on to the socket.
func (c *Client) Proxy(failed func(http.ResponseWriter, *http.Request, error)) http.Handler {
	rewrite := func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: "safe-ipam"}) }
	return &httputil.ReverseProxy{Rewrite: rewrite, Transport: c.http.Transport, ErrorHandler: failed}
}

// Asker returns what this process brings to a question.
func (c *Client) Asker() api.Asker {
	servers, _ := routes.NameServers()
	return api.Asker{Given: c.Given, NameServers: servers}
}

// Pick implements api.Advisor.
func (c *Client) Pick(req ipam.PickRequest) (ipam.Verdict, error) {
	return Call(context.Background(), c, api.PickMethod, api.PickRequest{Asker: c.Asker(), PickRequest: req})
}

// Check implements api.Advisor.
func (c *Client) Check(pins []ipam.Pin) ([]ipam.Verdict, error) {
	req := api.CheckRequest{Asker: c.Asker(), Pins: pins}
	for _, pin := range pins {
		req.NameServers = slices.DeleteFunc(req.NameServers, func(addr netip.Addr) bool { return slices.Contains(pin.Planned, addr) })
	}
	return Call(context.Background(), c, api.CheckMethod, req)
}

// Space implements api.Advisor.
func (c *Client) Space() (ipam.Space, error) {
	return Call(context.Background(), c, api.SpaceMethod, c.Asker())
}

// Status implements api.Advisor.
func (c *Client) Status() (api.Status, error) {
	return Call(context.Background(), c, api.StatusMethod, api.Asker{Given: c.Given})
}

// NoteDockerdRanges implements api.Advisor.
func (c *Client) NoteDockerdRanges(engine state.DockerdRanges) error {
	_, err := Call(context.Background(), c, api.DockerdRangesMethod, engine)
	return err
}

// NextActivity is Activity for the callers who follow the plugin, and call it in a loop. It pauses
// first, and gives up on a plugin that hangs, or when ctx ends.
func (c *Client) NextActivity(ctx context.Context, req api.ActivityRequest) (api.Activity, error) {
	const (
		answerTime = 5 * time.Second // beyond the time for which the driver holds the answer back
		usualPause = time.Second / 4 // It lets a burst of calls end.
		longPause  = time.Second
	)
	pause := usualPause
	if req.After == (api.Cursor{}) {
		pause = longPause // The plugin will not hold this one back.
	}
	job.Sleep(ctx, pause)
	return Call(ctx, c.Within(api.ActivityWait+answerTime), api.ActivityMethod, req)
}

// Metrics returns the agent's metrics, as text.
func (c *Client) Metrics(ctx context.Context) ([]byte, error) {
	return c.post(ctx, api.MetricsPath, nil)
}

// Close drops the client's idle connections.
func (c *Client) Close() {
	c.http.CloseIdleConnections()
}

// DefaultSocket is where dockerd looks for a driver named safe-ipam.
const DefaultSocket = "/run/docker/plugins/safe-ipam.sock"

// HeldDir has the sockets of the processes that stand in for a driver which is away. dockerd would take a socket
// that lay in its plugin directory itself for a plugin.
const HeldDir = "safe-ipam-held"

// IsHeld reports whether a path leads to such a stand-in, and not to a driver.
func IsHeld(path string) bool {
	target, _ := os.Readlink(path)
	return filepath.Base(filepath.Dir(target)) == HeldDir
}
