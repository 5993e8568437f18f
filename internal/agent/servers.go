package agent

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/socket"
)

// A proxy is the socket at which the engine's users reach the driver, whose own is
// root's alone. They can already do all that root can, so it gives them nothing new.
type proxy struct {
	*agent
	routes *http.ServeMux

	mu           sync.Mutex // guards all below
	engineSocket string
	listener     *socket.Listener // nil while there is none
	access       socket.Access    // as last copied from the engine's socket
	said         job.Once
}

func newProxy(a *agent, metrics http.Handler) *proxy {
	p := &proxy{agent: a, routes: http.NewServeMux()}
	driver := a.driver.Proxy(func(w http.ResponseWriter, _ *http.Request, _ error) {
		refuse(w, "the driver does not answer the agent")
	})
	// Docker's own calls are not among these.
	for _, path := range []string{
		"/Plugin.Activate", string(api.PickMethod), string(api.CheckMethod), string(api.StatusMethod), string(api.SampledMethod),
		string(api.ActivityMethod), string(api.SetMethod), string(api.BeginRepairMethod), string(api.RepairMethod),
	} {
		p.routes.Handle(path, driver)
	}
	p.routes.HandleFunc(string(audit.Method), p.doctor)
	p.routes.Handle(api.MetricsPath, metrics)
	return p
}

// keepOpen listens beside the engine's socket, once there is one, and gives the proxy
// the same users. It reports whether they were the same already.
func (p *proxy) keepOpen() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener == nil {
		p.engineSocket = p.Engine.Socket()
	}
	access, err := socket.AccessTo(p.engineSocket)
	if err == nil && p.listener != nil && access == p.access {
		return true
	}
	if err == nil && p.listener == nil {
		if p.listener, err = socket.Listen(api.AgentSocket(p.engineSocket)); err == nil {
			serve(p.listener, p).SetKeepAlivesEnabled(false) // Each call then meets the permissions of its day.
		}
	}
	if err == nil {
		if err = access.Grant(api.AgentSocket(p.engineSocket)); err == nil {
			p.access = access
		}
	}
	if !errors.Is(err, fs.ErrNotExist) && p.said.IsNews(err) {
		p.log.Warnf("only root gets the driver's answers: %v", err)
	}
	return false
}

func (p *proxy) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != nil {
		p.listener.Release()
	}
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case !p.keepOpen():
		refuse(w, "the engine's socket has changed; try again")
	case !p.proven.Load():
		refuse(w, "the agent has not seen this engine use its driver")
	default:
		p.routes.ServeHTTP(w, r)
	}
}

// doctor audits for the caller, who cannot read tracked flows or IPsec policies.
func (p *proxy) doctor(w http.ResponseWriter, r *http.Request) {
	var opts audit.Options
	healer := p.healer.Load()
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&opts.Caller); err != nil || healer == nil {
		refuse(w, "the agent cannot audit now")
		return
	}
	opts.Socket, opts.Docker, opts.Leaks = p.Socket, healer.Docker, healer.DryRun
	report, err := audit.Run(r.Context(), opts)
	if err != nil {
		refuse(w, err.Error())
		return
	}
	_ = json.NewEncoder(w).Encode(report)
}

func refuse(w http.ResponseWriter, why string) {
	w.WriteHeader(http.StatusServiceUnavailable)
	_ = json.NewEncoder(w).Encode(api.Refusal{Message: why})
}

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
	if e.address = address; e.server == nil && address != "" {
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

// serve answers on l until the server is closed.
func serve(l net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{Handler: handler, ReadTimeout: 30 * time.Second, WriteTimeout: 5 * time.Minute, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(l) }()
	return server
}
