package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/plugin"
)

const (
	// accessPoll is how often the proxy copies the permissions of dockerd's socket, besides at each call.
	accessPoll = 4 * time.Second
	// activatePatience is how long another plugin has to say what it is.
	activatePatience = 2 * time.Second
)

// A proxy is the socket at which dockerd's users reach the driver, whose own is
// root's alone. They can already do all that root can, unless the site restricts them: see changing.
type proxy struct {
	cfg        Config
	log        logrus.FieldLogger
	driver     *driverLink
	view       *view
	auditor    *auditor
	authorizer *authorizer
	routes     *http.ServeMux

	mu           sync.Mutex // guards all below
	engineSocket string
	listener     *socket.Listener // nil while there is none
	access       socket.Access    // as last copied from dockerd's socket
	said         job.Once
}

func newProxy(
	cfg Config, log logrus.FieldLogger, link *driverLink, view *view, auditor *auditor, authorizer *authorizer, metrics http.Handler,
) *proxy {
	p := &proxy{cfg: cfg, log: log, driver: link, view: view, auditor: auditor, authorizer: authorizer, routes: http.NewServeMux()}
	driver := link.Proxy(func(w http.ResponseWriter, _ *http.Request, _ error) {
		refuse(w, "the driver does not answer the agent")
	})
	// Docker's own calls are not among these.
	for _, path := range []string{
		"/Plugin.Activate", string(api.PickMethod), string(api.CheckMethod), string(api.SpaceMethod), string(api.StatusMethod),
		string(api.SampledMethod),
		string(api.ActivityMethod), string(api.FilesMethod),
	} {
		p.routes.Handle(path, driver)
	}
	for _, path := range []string{
		string(api.SetMethod), string(api.LoadFilesMethod), string(api.BeginRepairMethod), string(api.RepairMethod),
		string(api.DockerdRangesMethod),
	} {
		p.routes.Handle(path, p.changing(driver))
	}
	p.routes.HandleFunc(string(audit.Method), p.doctor)
	p.routes.Handle(api.MetricsPath, metrics)
	return p
}

// keepOpen listens beside dockerd's socket, once there is one, and gives the proxy
// the same users. It reports whether they were the same already.
func (p *proxy) keepOpen() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener == nil {
		p.engineSocket = p.cfg.Engine.Socket()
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
		refuse(w, "Docker's socket has changed; try again")
	case r.URL.Path == string(api.LastSettingsMethod): // It is for when the driver is off, and so cannot be proven.
		_ = json.NewEncoder(w).Encode(p.authorizer.driverSettings(r.Context()))
	case r.URL.Path == string(api.LastFilesMethod):
		_ = json.NewEncoder(w).Encode(p.authorizer.replica.Files())
	case !p.driver.proven.Load():
		refuse(w, "the agent has not seen this engine use its driver")
	default:
		p.routes.ServeHTTP(w, r)
	}
}

// changing passes on a call that changes something. A site's own authorization plugin would not
// get to see it, so where there is one, only root may make it.
func (p *proxy) changing(driver http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		conn, _ := r.Context().Value(connKey{}).(*net.UnixConn)
		if peer, err := socket.PeerOf(conn); err != nil || peer.UID != 0 {
			if name, err := p.siteAuthorizer(r.Context()); err != nil {
				refuse(w, fmt.Sprintf(
					"the agent cannot tell whether Docker restricts its users (%v), so nothing was changed; run this as root", err))
				return
			} else if name != "" {
				refuse(w, fmt.Sprintf(
					"Docker has the authorization plugin %s, which this would bypass, so nothing was changed; run it as root",
					text.Quote(name)))
				return
			}
		}
		driver.ServeHTTP(w, r)
	}
}

// siteAuthorizer returns an authorization plugin other than the guard, if there is one. dockerd
// names only the plugins that it started with, so any counts that a reload could have added.
func (p *proxy) siteAuthorizer(ctx context.Context) (string, error) {
	engine := p.view.engine()
	if engine == nil {
		return "", errors.New("dockerd does not answer")
	}
	info, infoErr := engine.Info(ctx)
	managed, err := engine.AllPlugins(ctx)
	names := info.Plugins.Authorization
	for _, m := range managed {
		if m.Enabled && m.Authorizes {
			names = append(names, m.Name)
		}
	}
	if p.cfg.Deployment.SeesHostFiles() {
		daemon, _ := dockerd.Find(dockerd.Search{Engine: p.cfg.Engine})
		names = append(names, daemon.Values(dockerd.Authorizers)...)
	}
	names = append(names, authorizersIn(ctx, filepath.Dir(p.cfg.Socket))...)
	return cmp.Or(slices.DeleteFunc(names, docker.NamesAgent)...), errors.Join(infoErr, err)
}

// authorizersIn asks the plugins that are host processes what they are, as dockerd would.
func authorizersIn(ctx context.Context, dir string) (names []string) {
	const activate api.Method[api.None, struct{ Implements []string }] = "/Plugin.Activate"
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		name := strings.TrimSuffix(entry.Name(), ".sock")
		path := filepath.Join(dir, entry.Name())
		if entry.IsDir() {
			path = filepath.Join(path, name+".sock")
		}
		other := client.New(path).Within(activatePatience)
		if answer, _ := client.Call(ctx, other, activate, api.None{}); slices.Contains(answer.Implements, docker.AuthorizerCapability) {
			names = append(names, name)
		}
		other.Close()
	}
	return names
}

// doctor audits for the caller, who cannot read tracked flows or IPsec policies.
func (p *proxy) doctor(w http.ResponseWriter, r *http.Request) {
	var req audit.Request
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, plugin.MaxQuestion)).Decode(&req)
	healer := p.view.healer.Load()
	if err != nil || healer == nil {
		refuse(w, "the agent cannot audit now")
		return
	}
	report, err := p.auditor.examineFor(r.Context(), healer, req)
	if err != nil {
		refuse(w, err.Error())
		return
	}
	_ = json.NewEncoder(w).Encode(report)
}

func refuse(w http.ResponseWriter, why string) {
	w.WriteHeader(http.StatusServiceUnavailable)
	_ = json.NewEncoder(w).Encode(codes.Refusal{Message: why})
}
