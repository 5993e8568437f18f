package lab

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/docker/go-plugins-helpers/authorization"

	"safe-ipam/internal/client"
)

// ServeRelayed is Serve with a relay between dockerd and the plugin. When the
// plugin has answered a call, such as ReleasePool, dockerd hears of it only once
// answered has returned. So a test can stop dockerd at an exact point.
func (h *Host) ServeRelayed(answered func(call string)) *Plugin {
	h.T.Helper()
	const behind = "/run/behind-the-relay.sock"
	h.Run("mkdir", "-p", filepath.Dir(client.DefaultSocket))
	relay := h.relayTo(behind)
	relay.ModifyResponse = func(r *http.Response) error {
		answered(strings.TrimPrefix(r.Request.URL.Path, "/IpamDriver."))
		return nil
	}
	h.serve(client.DefaultSocket, relay)
	return h.ServeWith(h.SafeIPAM("serve", "--socket", behind, "--state-dir", h.StateDir()))
}

// RelayEngine serves dockerd's API on a second socket, and returns a setting of
// DOCKER_HOST for that. Each call goes through intercept, which may pass it on.
func (d *Docker) RelayEngine(intercept func(w http.ResponseWriter, r *http.Request, engine http.Handler)) string {
	d.T.Helper()
	const front = "/run/relayed.sock"
	relay := d.relayTo("/run/docker.sock")
	d.serve(front, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { intercept(w, r, relay) }))
	return "DOCKER_HOST=unix://" + front
}

// ServeAuthorizer serves another authorization plugin, which allows every call once see has returned.
func (h *Host) ServeAuthorizer(name string, see func(method, uri string)) {
	h.T.Helper()
	h.Run("mkdir", "-p", filepath.Dir(client.DefaultSocket))
	h.serve(filepath.Join(filepath.Dir(client.DefaultSocket), name+".sock"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var req authorization.Request
		if json.NewDecoder(r.Body).Decode(&req) == nil && r.URL.Path == "/"+authorization.AuthZApiRequest {
			see(req.RequestMethod, req.RequestURI)
		}
		_, _ = io.WriteString(w, `{"Allow": true, "Implements": ["authz"]}`)
	}))
}

func (h *Host) relayTo(socket string) *httputil.ReverseProxy {
	path := h.Path(socket)
	relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "relayed"})
	relay.ErrorLog = log.New(io.Discard, "", 0)
	relay.Transport = &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}}
	return relay
}

func (h *Host) serve(socket string, handler http.Handler) {
	h.T.Helper()
	l, err := net.Listen("unix", h.Path(socket))
	Must(h.T, err)
	l.(*net.UnixListener).SetUnlinkOnClose(false) // By then the path may lead elsewhere.
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(l) }()
	h.T.Cleanup(func() { _ = server.Close() })
}
