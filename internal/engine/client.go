package engine

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"regexp"
	"time"

	"github.com/moby/moby/client"
)

// newClient returns a client that older engines' answers do not upset. Its
// transport can be replaced but not wrapped, so a first client does the dialling,
// TLS included.
func newClient(options []client.Opt) (*client.Client, error) {
	direct, err := client.New(options...)
	if err != nil {
		return nil, err
	}
	transport := gatewayMender{
		next:    &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return direct.Dialer()(ctx) }},
		streams: regexp.MustCompile(`/(events|archive|plugins/create)$`),
		pattern: regexp.MustCompile(`"Gateway":"(?:([0-9a-f:.]+)/\d+|(?:<|\\u003c)nil(?:>|\\u003e))"`),
	}
	return client.New(
		client.WithHost(direct.DaemonHost()),
		client.WithHTTPClient(&http.Client{Transport: transport}),
		client.WithScheme("http"),
		client.WithAPIVersionFromEnv(),
	)
}

// A gatewayMender rewrites the "fd00::1/64" and "<nil>" that Docker 20.10 gives
// as an IPv6 gateway. Either makes the client reject the whole answer.
type gatewayMender struct {
	next    http.RoundTripper
	streams *regexp.Regexp // the paths whose calls may take any time, and have no gateway
	pattern *regexp.Regexp
}

func (m gatewayMender) RoundTrip(req *http.Request) (*http.Response, error) {
	if m.streams.MatchString(req.URL.Path) {
		return m.next.RoundTrip(req)
	}
	ctx, cancel := context.WithTimeout(req.Context(), time.Minute)
	defer cancel()
	resp, err := m.next.RoundTrip(req.WithContext(ctx))
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(resp.Body)
	_ = resp.Body.Close()
	if err != nil {
		return nil, err
	}
	resp.Body = io.NopCloser(bytes.NewReader(m.pattern.ReplaceAll(body, []byte(`"Gateway":"$1"`))))
	return resp, nil
}
