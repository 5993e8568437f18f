// Package control calls a running plugin over its socket.
package control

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
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

// A Client is an api.Advisor that asks the plugin.
type Client struct {
	http *http.Client
}

// New returns a client for the socket, which need not exist yet.
func New(socket string) *Client {
	return &Client{&http.Client{
		Timeout: time.Minute,
		Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}},
	}}
}

// Within returns a client that shares c's connections, and gives up after d.
func (c *Client) Within(d time.Duration) *Client {
	return &Client{&http.Client{Timeout: d, Transport: c.http.Transport}}
}

// Transport returns the way to the socket, for passing calls on.
func (c *Client) Transport() http.RoundTripper {
	return c.http.Transport
}

// Dial returns a client if the plugin answers, and otherwise says why not. The
// error is fs.ErrPermission if the socket may be there but is closed to us.
func Dial(socket string) (*Client, error) {
	if socket == "" {
		return nil, errors.New("--socket is empty")
	}
	c := New(socket)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	_, err := c.post(ctx, "/Plugin.Activate", nil)
	if err == nil {
		return c, nil
	}
	switch c.Close(); {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%s needs root: %w", socket, fs.ErrPermission)
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s does not exist", socket)
	}
	return nil, fmt.Errorf("%s does not answer", socket)
}

// A RemoteError is the plugin's own refusal, as opposed to a failure to reach it.
type RemoteError string

func (e RemoteError) Error() string { return string(e) }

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
	var failure struct{ Err string }
	if json.Unmarshal(reply, &failure) != nil || failure.Err == "" {
		return nil, fmt.Errorf("the plugin answered %s to %s; make sure that it is safe-ipam, of the same version as this command", resp.Status, path)
	}
	return nil, RemoteError(failure.Err)
}

// Call makes one call, of Docker's protocol or of safe-ipam's own.
func Call[Response, Request any](c *Client, path string, request Request) (Response, error) {
	return CallContext[Response](context.Background(), c, path, request)
}

// CallContext is Call, until ctx ends.
func CallContext[Response, Request any](ctx context.Context, c *Client, path string, request Request) (response Response, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	if body, err = c.post(ctx, path, body); err != nil {
		return response, err
	}
	err = json.Unmarshal(body, &response)
	return response, err
}

// Pick implements api.Advisor.
func (c *Client) Pick(req api.PickRequest) (api.Verdict, error) {
	return Call[api.Verdict](c, api.PickPath, req)
}

// Check implements api.Advisor.
func (c *Client) Check(pins []api.Pin) ([]api.Verdict, error) {
	return Call[[]api.Verdict](c, api.CheckPath, append([]api.Pin{}, pins...))
}

// Status implements api.Advisor.
func (c *Client) Status() (api.Status, error) {
	return Call[api.Status](c, api.StatusPath, struct{}{})
}

// BeginRepair asks for the token of a new repair.
func (c *Client) BeginRepair() (api.Token, error) {
	return Call[api.Token](c, api.BeginRepairPath, struct{}{})
}

// Repair hands the engine's records to the plugin.
func (c *Client) Repair(req api.RepairRequest) ([]api.Step, error) {
	return Call[[]api.Step](c, api.RepairPath, req)
}

// Set changes settings.
func (c *Client) Set(edits []settings.Edit) (api.SetResult, error) {
	return Call[api.SetResult](c, api.SetPath, edits)
}

// Sampled is Status as of the plugin's last sample of the host.
func (c *Client) Sampled() (api.Status, error) {
	return Call[api.Status](c, api.SampledPath, struct{}{})
}

// Pulse asks what the plugin has done since it started.
func (c *Client) Pulse(req api.PulseRequest) (api.Pulse, error) {
	return Call[api.Pulse](c, api.PulsePath, req)
}

// NextPulse is Pulse for those who follow the plugin, and call it in a loop. It pauses
// first, and gives up on a plugin that hangs, or when ctx ends.
func (c *Client) NextPulse(ctx context.Context, req api.PulseRequest) (api.Pulse, error) {
	pause := time.Second / 4
	if req.After == (api.Mark{}) {
		pause = time.Second // The plugin will not hold this one back.
	}
	job.Sleep(ctx, pause)
	return CallContext[api.Pulse](ctx, c.Within(api.PulseWait+5*time.Second), api.PulsePath, req)
}

// Metrics returns the agent's metrics, as text.
func (c *Client) Metrics(ctx context.Context) ([]byte, error) {
	return c.post(ctx, api.MetricsPath, nil)
}

// SetForeign tells the plugin of the networks of other IPAM drivers.
func (c *Client) SetForeign(subnets []api.ForeignSubnet) error {
	_, err := Call[struct{}](c, api.ForeignPath, append([]api.ForeignSubnet{}, subnets...))
	return err
}

// Close drops the client's idle connections.
func (c *Client) Close() {
	c.http.CloseIdleConnections()
}
