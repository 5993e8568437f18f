package agent

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

// An exporter serves the metrics over TCP, and nothing else.
type exporter struct {
	log     logrus.FieldLogger
	metrics http.Handler

	address string
	server  *http.Server // nil unless it listens at address
	said    job.Once
}

// listen follows the value of METRICS. If the address is taken, the next call tries again.
func (e *exporter) listen(value string) {
	address, err := settings.ParseListenAddress(value)
	if e.server != nil && address != e.address {
		_ = e.server.Close()
		e.server = nil
	}
	e.address = address
	if e.server == nil && address != "" {
		var l net.Listener
		if l, err = net.Listen("tcp", address); err == nil {
			mux := http.NewServeMux()
			mux.Handle("GET /metrics", e.metrics)
			e.server = serve(l, mux)
			e.log.WithField("address", address).Info("serving metrics")
		}
	}
	if e.said.IsNews(err) {
		e.log.Errorf("no metrics are served: %v; give another address with 'safe-ipam set METRICS=HOST:PORT'", err)
	}
}

// connKey leads from a request's context to its connection.
type connKey struct{}

// serve answers on l until the server is closed.
func serve(l net.Listener, handler http.Handler) *http.Server {
	const (
		readTimeout   = 30 * time.Second
		answerTimeout = 5 * time.Minute // An audit of a large host is slow.
	)
	server := &http.Server{Handler: handler, ReadTimeout: readTimeout, WriteTimeout: answerTimeout, IdleTimeout: answerTimeout}
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	}
	go func() { _ = server.Serve(l) }()
	return server
}
