package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"

	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"

	"safe-ipam/internal/settings"
)

// A Direct makes single calls, with no ping or negotiation before them. The guard has no
// time for those, and they hang when the guard does.
type Direct struct {
	http *http.Client
}

// Direct returns a client for an engine that need not be running yet.
func (t Target) Direct() *Direct {
	return &Direct{&http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		options, err := t.clientOptions()
		if err != nil {
			return nil, err
		}
		c, err := client.New(options...)
		if err != nil {
			return nil, err
		}
		return c.Dialer()(ctx)
	}}}}
}

// Close drops the idle connections.
func (d *Direct) Close() {
	d.http.CloseIdleConnections()
}

// A statusError is an answer other than success.
type statusError struct {
	status  int
	Message string
}

func (e statusError) Error() string { return fmt.Sprintf("%s (status %d)", e.Message, e.status) }

// call makes a call at the engine's newest API version, and passes a good answer to read.
func (d *Direct) call(ctx context.Context, method, path string, read func(*http.Response) error) error {
	req, err := http.NewRequestWithContext(ctx, method, "http://docker"+path, nil)
	if err != nil {
		return err
	}
	resp, err := d.http.Do(req)
	if err != nil {
		return errors.Unwrap(err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode >= http.StatusMultipleChoices {
		failure := statusError{status: resp.StatusCode}
		_ = json.NewDecoder(resp.Body).Decode(&failure) // The status says enough.
		return failure
	}
	return read(resp)
}

func ignoreAnswer(*http.Response) error { return nil }

// get also reports whether the engine is older than Docker 28.
func get[Answer any](ctx context.Context, d *Direct, path string) (answer Answer, old bool, _ error) {
	err := d.call(ctx, http.MethodGet, path, func(resp *http.Response) error {
		old = versions.LessThan(resp.Header.Get("Api-Version"), docker28)
		return json.NewDecoder(resp.Body).Decode(&answer)
	})
	return answer, old, err
}

// Serving reports whether the engine has finished starting. It asks for a path that does
// not exist, which no authorization plugin gets to see.
func (d *Direct) Serving(ctx context.Context) bool {
	return errors.As(d.call(ctx, http.MethodGet, "/safe-ipam", ignoreAnswer), new(statusError))
}

// Networks lists the networks as they were asked for.
func (d *Direct) Networks(ctx context.Context) (Listing, error) {
	specs, old, err := get[[]Spec](ctx, d, "/networks")
	for i := range specs {
		specs[i].old = old
	}
	return Listing{specs, old}, err
}

// Network returns one network.
func (d *Direct) Network(ctx context.Context, id string) (Spec, error) {
	spec, old, err := get[Spec](ctx, d, "/networks/"+url.PathEscape(id))
	spec.old = old
	return spec, err
}

// RemoveNetwork removes one.
func (d *Direct) RemoveNetwork(ctx context.Context, id string) error {
	return d.call(ctx, http.MethodDelete, "/networks/"+url.PathEscape(id), ignoreAnswer)
}

// PluginName returns the name of the plugin that a name or the start of an id stands for,
// or nothing if there is none.
func (d *Direct) PluginName(ctx context.Context, reference string) (string, error) {
	plugin, _, err := get[struct{ Name string }](ctx, d, (&url.URL{Path: "/plugins/" + reference + "/json"}).EscapedPath())
	if failure, ok := errors.AsType[statusError](err); ok && failure.status == http.StatusNotFound {
		return "", nil
	}
	return plugin.Name, err
}

// Pools returns the built-in driver's IPv4 pools, or none if the engine does not say. After
// a reload, Docker 29 gives each configured pool a blank base, until its next start.
func (d *Direct) Pools(ctx context.Context) (pools []settings.Pool, _ error) {
	info, _, err := get[struct{ DefaultAddressPools []settings.Pool }](ctx, d, "/info")
	if err != nil {
		return nil, err
	}
	if len(info.DefaultAddressPools) == 0 {
		return builtInPools(), nil
	}
	for _, p := range info.DefaultAddressPools {
		if p.Base.Addr().Is4() {
			pools = append(pools, settings.Pool{Base: p.Base.Masked(), Size: max(p.Size, p.Base.Bits())})
		}
	}
	return pools, nil
}

// InSwarm reports whether the engine is part of a Swarm.
func (d *Direct) InSwarm(ctx context.Context) (bool, error) {
	info, _, err := get[struct {
		Swarm struct{ LocalNodeState string }
	}](ctx, d, "/info")
	return err == nil && info.Swarm.LocalNodeState != "inactive", err
}

// AreBuiltIn reports whether pools are those of an engine that was given none.
func AreBuiltIn(pools []settings.Pool) bool {
	return slices.Equal(pools, builtInPools())
}

func builtInPools() (pools []settings.Pool) {
	for _, base := range []string{"172.17.0.0/16", "172.18.0.0/16", "172.19.0.0/16", "172.20.0.0/14", "172.24.0.0/14", "172.28.0.0/14"} {
		pools = append(pools, settings.Pool{Base: netip.MustParsePrefix(base), Size: 16})
	}
	return append(pools, settings.Pool{Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20})
}
