package lab

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"

	"safe-ipam/plugin"
)

// ServeRelayed is Serve with a relay between the engine and the plugin. When the
// plugin has answered a call, such as ReleasePool, the engine hears of it only once
// answered has returned. So a test can stop the engine at an exact point.
func (h *Host) ServeRelayed(answered func(call string)) *Plugin {
	h.T.Helper()
	const behind = "/run/behind-the-relay.sock"
	h.Run("mkdir", "-p", filepath.Dir(plugin.DefaultSocket))
	l, err := net.Listen("unix", h.Socket())
	Must(h.T, err)
	l.(*net.UnixListener).SetUnlinkOnClose(false) // By then the path may lead elsewhere.

	path, relay := h.Path(behind), httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "plugin"})
	relay.ErrorLog = log.New(io.Discard, "", 0)
	relay.Transport = &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}}
	relay.ModifyResponse = func(r *http.Response) error {
		answered(strings.TrimPrefix(r.Request.URL.Path, "/IpamDriver."))
		return nil
	}
	server := &http.Server{Handler: relay}
	go func() { _ = server.Serve(l) }()
	h.T.Cleanup(func() { _ = server.Close() })
	return h.ServeWith(h.SafeIPAM("serve", "--socket", behind, "--state-dir", h.StateDir()))
}
