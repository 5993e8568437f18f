// Package metrics puts what the driver and an audit know into Prometheus's terms.
package metrics

import (
	"io"
	"math/big"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
)

// An Audit is what is known of the engine's networks.
type Audit struct {
	// Time is zero if there has been none.
	Time     time.Time
	Findings []api.Finding
	Subnets  []api.EngineSubnet
}

// A Source gives the metrics. Collecting them reads no routes, and does not call the engine.
type Source struct {
	Version, Commit string
	// Driver is nil if it cannot be reached.
	Driver *control.Client
	// Guard is nil where there is no agent to have one.
	Guard func() api.GuardCounts
	// Latest returns the last audit, and whether the engine answers now.
	Latest func() (_ Audit, engineUp bool)
}

// Handler serves the metrics.
func (s Source) Handler() http.Handler {
	return promhttp.HandlerFor(s.registry(), promhttp.HandlerOpts{MaxRequestsInFlight: 8})
}

// Write prints the metrics once.
func (s Source) Write(w io.Writer) error {
	families, err := s.registry().Gather()
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			return err
		}
	}
	return err
}

func (s Source) registry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{s})
	return registry
}

type collector struct{ Source }

// Describe leaves the collector unchecked, which spares a collection at the start.
func (collector) Describe(chan<- *prometheus.Desc) {}

// A sink takes the samples of one collection.
type sink chan<- prometheus.Metric

// metric returns the function that adds a sample of a metric.
func (s sink) metric(kind prometheus.ValueType, name, help string, labels ...string) func(float64, ...string) {
	desc := prometheus.NewDesc("safe_ipam_"+name, help, labels, nil)
	return func(value float64, labels ...string) {
		m, err := prometheus.NewConstMetric(desc, kind, value, labels...)
		if err != nil {
			m = prometheus.NewInvalidMetric(desc, err)
		}
		s <- m
	}
}

func (s sink) gauge(name, help string, labels ...string) func(float64, ...string) {
	return s.metric(prometheus.GaugeValue, name, help, labels...)
}

func (s sink) flag(name, help string, set bool) {
	s.gauge(name, help)(map[bool]float64{true: 1}[set])
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	s := sink(ch)
	audit, engineUp := c.Latest()
	pulse, status, up := c.askDriver()
	s.flag("up", "Whether the driver answers.", up)
	s.flag("engine_up", "Whether the engine answers.", engineUp)
	var guard api.GuardCounts
	if c.Guard != nil {
		guard = c.Guard()
	}
	s.guard(guard)
	s.gauge("build_info", "The version of this program, and of the running driver.", "version", "commit", "driver_version")(1, c.Version, c.Commit, pulse.Version)
	if !audit.Time.IsZero() {
		s.gauge("last_audit_timestamp_seconds", "When the findings were last brought up to date.")(float64(audit.Time.Unix()))
		s.findings(audit.Findings)
	}
	if up {
		status.NameNetworks(audit.Subnets)
		s.counters(pulse)
		s.pools(status.Pools)
		s.networks(status.Networks)
	}
}

func (c collector) askDriver() (pulse api.Pulse, status api.Status, up bool) {
	if c.Driver == nil {
		return pulse, status, false
	}
	driver := c.Driver.Within(4 * time.Second) // Prometheus gives up after ten.
	pulse, err := driver.Pulse(api.PulseRequest{})
	if err == nil {
		status, err = driver.Sampled()
	}
	return pulse, status, err == nil
}

func (s sink) guard(counts api.GuardCounts) {
	s.flag("guard_active", "Whether calls of the Engine API pass through the guard.", counts.Active)
	s.metric(prometheus.CounterValue, "guard_steered_total", "Creates in which the guard has steered the built-in driver.")(float64(counts.Steered))
	s.metric(prometheus.CounterValue, "guard_unjudged_total", "Networks that the guard has let through with no verdict.")(float64(counts.Unjudged))
}

func (s sink) findings(findings []api.Finding) {
	counts := map[[3]string]float64{}
	for _, f := range findings {
		counts[[3]string{string(f.Code), string(f.Severity), f.Network}]++
	}
	add := s.gauge("findings", "What doctor finds now.", "code", "severity", "network")
	for labels, count := range counts {
		add(count, labels[:]...)
	}
}

func (s sink) counters(pulse api.Pulse) {
	// A series that began at its first refusal would show no increase.
	counts := map[api.Code]uint64{}
	for _, code := range api.RefusalCodes() {
		counts[code] = 0
	}
	for code, count := range pulse.Refusals {
		counts[code] = count
	}
	add := s.metric(prometheus.CounterValue, "refusals_total", "Calls of the engine that the driver has refused, or had the guard refuse.", "code")
	for code, count := range counts {
		add(float64(count), string(code))
	}
	s.metric(prometheus.CounterValue, "repairs_total", "Subnets and addresses that repairs have freed or restored.")(float64(pulse.Repairs))
}

func (s sink) pools(pools []api.PoolUse) {
	add, seen := s.gauge("pool_blocks", "The blocks of each pool.", "pool", "state"), map[string]bool{}
	for _, p := range pools {
		if base := p.Base.String(); !seen[base] {
			seen[base] = true
			for state, n := range map[string]*big.Int{"given_out": p.Given, "routed": p.Routed, "excluded": p.Excluded, "remembered": p.Remembered, "free": p.Free} {
				add(float(n), base, state)
			}
		}
	}
}

// networks gives, of a dual-stack network, the family that will run out first.
func (s sink) networks(grants []api.NetworkUse) {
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
	add := s.gauge("network_addresses", "The addresses of each of the driver's networks.", "network", "state")
	for key, u := range uses {
		if other, dual := uses[family{key.network, !key.v6}]; !dual || u.free < other.free || u.free == other.free && !key.v6 {
			add(u.used, key.network, "used")
			add(u.free, key.network, "free")
		}
	}
}

func float(n *big.Int) float64 {
	f, _ := n.Float64()
	return f
}
