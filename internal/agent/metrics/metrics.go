// Package metrics puts what the driver and an audit know into Prometheus's terms.
package metrics

import (
	"context"
	"io"
	"math/big"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/client"
	"safe-ipam/internal/guard"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// A Source gives the metrics. Gathering them reads no routes, and does not call dockerd.
type Source struct {
	Version, Commit string
	Driver          *client.Client
	// Guard is nil where there is none.
	Guard func() guard.Counts
	// WouldAct is nil where there is no agent.
	WouldAct func() map[Action]uint64
	// Latest returns the last audit, if there has been one, and whether dockerd answers now.
	Latest func() (_ audit.Report, engineUp bool)
}

// An Action is something that the agent does unless MODE is warn.
type Action string

// The actions.
const (
	Steer  Action = "steer"
	Rescue Action = "rescue"
	Move   Action = "move"
)

// Handler serves the metrics.
func (s Source) Handler() http.Handler {
	return promhttp.HandlerFor(s, promhttp.HandlerOpts{MaxRequestsInFlight: 8})
}

// Write prints the metrics once.
func (s Source) Write(w io.Writer) error {
	families, err := s.Gather()
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			return err
		}
	}
	return err
}

// A scrape holds the metrics of one moment.
type scrape struct{ *prometheus.Registry }

func (s scrape) gauge(name, help string, labels ...string) func(...string) prometheus.Gauge {
	return promauto.With(s).NewGaugeVec(prometheus.GaugeOpts{Namespace: "safe_ipam", Name: name, Help: help}, labels).WithLabelValues
}

func (s scrape) counter(name, help string, labels ...string) func(...string) prometheus.Counter {
	return promauto.With(s).NewCounterVec(prometheus.CounterOpts{Namespace: "safe_ipam", Name: name, Help: help}, labels).WithLabelValues
}

func (s scrape) flag(name, help string, set bool) {
	if gauge := s.gauge(name, help)(); set {
		gauge.Set(1)
	}
}

// Gather implements prometheus.Gatherer.
func (s Source) Gather() ([]*dto.MetricFamily, error) {
	const scrapeTimeout = 8 * time.Second
	m := scrape{prometheus.NewRegistry()}
	latest, engineUp := s.Latest()
	m.flag("engine_up", "Whether Docker answers.", engineUp)
	if !latest.Time.IsZero() {
		m.gauge("last_audit_timestamp_seconds", "When the findings were last brought up to date.")().Set(float64(latest.Time.Unix()))
		m.flag("protected", "Whether a network that names no driver and no subnet is kept off all that the host uses.", latest.Protected)
	}
	findings := m.gauge("findings", "What doctor finds now.", "code", "severity", "network")
	for _, f := range latest.Findings {
		findings(string(f.Code), string(f.Severity), f.Network).Inc()
	}

	var counts guard.Counts
	if s.Guard != nil {
		counts = s.Guard()
	}
	m.flag("guard_active", "Whether calls of the Engine API pass through the guard.", counts.Active)
	m.counter("guard_steered_total", "Creates in which the guard has steered the built-in driver.")().Add(float64(counts.Steered))
	m.counter("guard_unjudged_total", "Networks that the guard has let through with no verdict.")().Add(float64(counts.Unjudged))

	if s.WouldAct != nil {
		counted := s.WouldAct()
		undone := m.counter("would_act_total", "What the agent has left undone because MODE is warn.", "action")
		for _, action := range []Action{Steer, Rescue, Move} {
			undone(string(action)).Add(float64(counted[action]))
		}
	}

	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout) // Prometheus gives up after ten.
	defer cancel()
	var status api.Status
	activity, err := s.Driver.Activity(ctx)
	if err == nil {
		status, err = client.Call(ctx, s.Driver, api.SampledMethod, api.None{})
	}
	m.flag("up", "Whether the driver answers.", err == nil)
	m.gauge("build_info", "The version of this program, and of the running driver.", "version", "commit", "driver_version")(s.Version,
		s.Commit, activity.Version).Set(1)
	if err == nil {
		status.NameNetworks(latest.Seen.PluginSubnets())
		m.flag("enforcing", "Whether MODE is enforce.", status.Settings.Mode != settings.Warn)
		ranges := m.gauge("file_ranges", "The ranges that count of each range file.", "file")
		for _, f := range status.RangeFiles {
			ranges(text.Plain(f.Path)).Set(float64(f.Ranges))
		}
		m.counters(activity)
		m.pools(status.Pools)
		m.networks(status.Networks)
	}
	return m.Gather()
}

func (s scrape) counters(activity api.Activity) {
	refusals := s.counter("refusals_total", "Calls of Docker that the driver has refused, or had the guard refuse.", "code")
	wouldRefuse := s.counter("would_refuse_total", "Calls that were let through only because MODE is warn.", "code")
	for _, code := range codes.Refusals() { // A series that began at its first refusal would show no increase.
		refusals(string(code)).Add(float64(activity.Refusals[code]))
		wouldRefuse(string(code)).Add(float64(activity.WouldRefuse[code]))
	}
	s.counter("repairs_total", "Subnets and addresses that repairs have freed or restored.")().Add(float64(activity.Repairs))
}

func (s scrape) pools(pools []ipam.PoolUse) {
	blocks := s.gauge("pool_blocks", "The blocks of each pool.", "pool", "state")
	for _, p := range slices.Backward(pools) { // Of two with one base, the first counts.
		for state, n := range map[string]*big.Int{
			"given_out":  p.Given,
			"routed":     p.Routed,
			"excluded":   p.Excluded,
			"remembered": p.Remembered,
			"free":       p.Free,
		} {
			blocks(p.Base.String(), state).Set(float(n))
		}
	}
}

// networks gives, of a dual-stack network, the family that will run out first.
func (s scrape) networks(grants []ipam.NetworkUse) {
	type family struct {
		network string
		v6      bool
	}
	type use struct{ used, free float64 }
	uses := map[family]use{}
	for _, g := range grants {
		names := g.Names
		if len(names) == 0 {
			names = []string{g.Subnet.String()}
		}
		for _, name := range names {
			key := family{name, g.Subnet.Addr().Is6()}
			uses[key] = use{uses[key].used + float64(g.Used), uses[key].free + max(0, float(g.Capacity)-float64(g.Used))}
		}
	}
	addresses := s.gauge("network_addresses", "The addresses of each of the driver's networks.", "network", "state")
	for key, u := range uses {
		if other, dual := uses[family{key.network, !key.v6}]; !dual || u.free < other.free || u.free == other.free && !key.v6 {
			addresses(key.network, "used").Set(u.used)
			addresses(key.network, "free").Set(u.free)
		}
	}
}

func float(n *big.Int) float64 {
	f, _ := n.Float64()
	return f
}
