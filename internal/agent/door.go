package agent

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"

	"safe-ipam/internal/api"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/socket"
)

// A door is the socket at which the engine's users reach the driver, whose own is
// root's alone. They can already do all that root can, so it gives them nothing new.
type door struct {
	*agent
	engineSocket, path string
	routes             *http.ServeMux

	mu       sync.Mutex       // guards all below
	listener *socket.Listener // nil while there is none
	access   socket.Access    // as last copied from the engine's socket
	said     job.Once
}

func newDoor(a *agent, metrics http.Handler) *door {
	d := &door{agent: a, routes: http.NewServeMux()}
	driver := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: "safe-ipam"}) },
		Transport: a.driver.Transport(),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
			refuse(w, "the driver does not answer the agent")
		},
	}
	// Docker's own calls are not among these.
	for _, path := range []string{
		"/Plugin.Activate", api.PickPath, api.CheckPath, api.StatusPath, api.SampledPath, api.PulsePath, api.SetPath, api.BeginRepairPath, api.RepairPath,
	} {
		d.routes.Handle(path, driver)
	}
	d.routes.HandleFunc(api.DoctorPath, d.doctor)
	d.routes.Handle(api.MetricsPath, metrics)
	return d
}

// keepOpen listens beside the engine's socket, once there is one, and gives the door
// the same users. It reports whether they were the same already.
func (d *door) keepOpen() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	same, err := d.follow()
	if !errors.Is(err, fs.ErrNotExist) && d.said.IsNews(err) {
		d.log.Warnf("only root gets the driver's answers: %v", err)
	}
	return same
}

func (d *door) follow() (same bool, err error) {
	if d.listener == nil {
		if d.engineSocket = d.Engine.Socket(); d.engineSocket == "" {
			return false, nil
		}
	}
	access, err := socket.AccessTo(d.engineSocket)
	if err != nil || d.listener != nil && access == d.access {
		return err == nil, err
	}
	if d.listener == nil {
		d.path = api.DoorBeside(d.engineSocket)
		if d.listener, err = socket.Listen(d.path); err != nil {
			return false, err
		}
		serve(d.listener, d).SetKeepAlivesEnabled(false) // Each call then meets the permissions of its day.
	}
	if err = access.Grant(d.path); err == nil {
		d.access = access
	}
	return false, err
}

func (d *door) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.listener != nil {
		d.listener.Release()
	}
}

func (d *door) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case !d.keepOpen():
		refuse(w, "the engine's socket has changed; try again")
	case !d.proven.Load():
		refuse(w, "the agent has not seen this engine use its driver")
	default:
		d.routes.ServeHTTP(w, r)
	}
}

// doctor audits for the caller, who cannot read tracked flows or IPsec policies.
func (d *door) doctor(w http.ResponseWriter, r *http.Request) {
	var own settings.Raw
	s := d.session.Load()
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&own); err != nil || s == nil {
		refuse(w, "the agent cannot audit now")
		return
	}
	report, err := doctor.Run(r.Context(), doctor.Options{Socket: d.Socket, Docker: s.docker, Settings: own, Leaks: doctor.DryRepair(s.repairer)})
	if err != nil {
		refuse(w, err.Error())
		return
	}
	_ = json.NewEncoder(w).Encode(report)
}

func refuse(w http.ResponseWriter, why string) {
	w.WriteHeader(http.StatusServiceUnavailable)
	_ = json.NewEncoder(w).Encode(struct{ Err string }{why})
}
