// Package audit examines Docker's networks, and the installation, against the
// host as it is now.
package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Caller is what only the command line knows, and passes on if the agent audits for it.
type Caller struct {
	// Settings apply where no plugin has any, and their lists add to the plugin's.
	Settings settings.Raw `json:"settings"`
	// ConfigFile is the daemon.json to name in a fix, if it is not the usual one.
	ConfigFile string `json:"config_file"`
}

// Method is the call by which the agent audits for the command line.
const Method api.Method[Caller, Report] = "/SafeIPAM.Doctor"

// Options say what to examine.
type Options struct {
	Caller
	Socket string
	Engine docker.Target
	// Probe names a network to make a connection from.
	Probe string

	// The rest is for those who audit again and again.

	// Docker is a connection to use in place of Engine. If it fails, so does the audit.
	Docker *docker.Client
	// Sampled spares the plugin a look at the routes.
	Sampled bool
	// Leaks returns the steps that a repair would take. By default a dry run is made.
	Leaks func(context.Context) ([]api.Step, error)
}

// A Report is the outcome of an audit.
type Report struct {
	Networks int           `json:"networks_checked"`
	Findings []api.Finding `json:"findings"`
	// Probe describes a probe that succeeded.
	Probe string `json:"probe,omitempty"`
	// Skipped says what could not be examined, and why.
	Skipped []string `json:"skipped"`
	// Complete says that nothing was, and Inconclusive that the engine or the probe was.
	Complete     bool `json:"complete"`
	Inconclusive bool `json:"inconclusive,omitempty"`

	// Seen holds the networks, as of Time.
	Seen docker.Networks `json:"-"`
	Time time.Time       `json:"-"`
	// Resolvers holds the host's name servers.
	Resolvers []netip.Addr `json:"resolvers,omitempty"`
	// Unsettled says that something may prove to be a leak once it is older.
	Unsettled bool `json:"-"`
}

// An audit holds all that is known, and what has been found.
type audit struct {
	Report
	configFile string
	settings   settings.Settings

	docker    *docker.Client // nil if it cannot be reached
	networks  docker.Networks
	installed []docker.Plugin

	plugin      *plugin.Client // nil if it cannot be reached
	unreachable error
	status      api.Status

	snap *host.Snapshot
}

// Run examines the host. It does what it can without root, Docker or the plugin.
func Run(ctx context.Context, opts Options) (Report, error) {
	a := &audit{Report: Report{Findings: []api.Finding{}, Skipped: []string{}}, settings: settings.Parse(opts.Settings)}
	a.configFile = cmp.Or(opts.ConfigFile, dockerd.DefaultConfigFile)
	interfaces, err := routes.NewTracker().Interfaces()
	if err != nil {
		return Report{}, err
	}
	addresses := interfaces.Addresses
	engine := opts.Docker
	if engine == nil {
		if engine, err = docker.Connect(ctx, opts.Engine); err == nil {
			defer engine.Close()
		}
	}
	if err == nil {
		a.networks, err = engine.Networks(ctx)
	}
	if err == nil {
		a.installed, err = engine.Plugins(ctx)
	}
	switch {
	case err == nil:
		a.docker = engine
	case opts.Docker != nil:
		return Report{}, err
	default:
		a.Skipped, a.Inconclusive = append(a.Skipped, fmt.Sprintf("Docker's networks, apart from their bridges: %v", err)), true
		a.networks = docker.Bridges(addresses)
	}
	if a.askPlugin(ctx, opts); a.plugin != nil {
		defer a.plugin.Close()
	}
	if err := a.readHost(addresses); err != nil {
		return Report{}, err
	}

	a.auditNetworks()
	a.auditInstallation(ctx, opts)
	if opts.Probe != "" {
		if err := a.probe(ctx, opts.Probe); err != nil {
			a.Skipped, a.Inconclusive = append(a.Skipped, fmt.Sprintf("the probe: %v", err)), true
		}
	}
	if ctx.Err() != nil {
		return Report{}, errors.New("interrupted")
	}
	a.Seen, a.Time = a.networks, time.Now()
	return a.finished(), nil
}

func (a *audit) finished() Report {
	order := []api.Severity{api.Error, api.Warning, api.Note}
	slices.SortStableFunc(a.Findings, func(f, g api.Finding) int {
		return slices.Index(order, f.Severity) - slices.Index(order, g.Severity)
	})
	a.Complete = len(a.Skipped) == 0
	return a.Report
}

// askPlugin takes the plugin's settings from the plugin, or else from the engine.
func (a *audit) askPlugin(ctx context.Context, opts Options) {
	if a.plugin, a.unreachable = plugin.Dial(opts.Socket); a.unreachable == nil {
		method := api.StatusMethod
		if opts.Sampled {
			method = api.SampledMethod
		}
		if a.status, a.unreachable = plugin.Call(ctx, a.plugin, method, api.None{}); a.unreachable != nil {
			a.plugin.Close()
		}
	}
	theirs := a.status.Settings
	if a.unreachable != nil {
		a.plugin = nil
		if len(a.installed) > 0 || errors.Is(a.unreachable, fs.ErrPermission) {
			a.Skipped = append(a.Skipped, fmt.Sprintf("the plugin's state, pools and memory: %v", a.unreachable))
		}
		if len(a.installed) > 0 {
			if theirs = settings.Parse(a.installed[0].Settings); theirs.Err != nil {
				a.status.BadSetting, a.status.BadNames = theirs.Err.Error(), theirs.Bad
			}
		}
	}
	if theirs.Pools != nil {
		a.settings.Pools = theirs.Pools
	}
	a.settings.Exclude = slices.Concat(a.settings.Exclude, theirs.Exclude)
	a.settings.IgnoreRoutes = slices.Concat(a.settings.IgnoreRoutes, theirs.IgnoreRoutes)
	a.settings.AllowOverlap = slices.Concat(a.settings.AllowOverlap, theirs.AllowOverlap)
}

// readHost takes a snapshot around the networks' subnets. Where the engine does
// not show one, its bridge's address does.
func (a *audit) readHost(addresses []host.Address) (err error) {
	query := host.Query{Settings: a.settings}
	for _, n := range a.networks {
		if n.Bridge() != "" {
			query.Bridges = append(query.Bridges, n.Bridge())
		}
		for i := range n.Subnets {
			n.Subnets[i] = n.Subnets[i].Completed(addresses)
			query.Subnets = append(query.Subnets, n.Subnets[i].Subnet)
		}
	}
	if a.snap, err = routes.NewTracker().Snapshot(query); err != nil {
		return err
	}
	a.Skipped = append(a.Skipped, a.snap.Skipped...)
	for _, o := range a.snap.Obstacles {
		if o.Kind == host.KindResolver {
			a.Resolvers = append(a.Resolvers, o.Prefix.Addr())
		}
	}
	return nil
}

func (a *audit) found(code api.Code, severity api.Severity, message string, fix ...string) {
	a.Findings = append(a.Findings, api.Finding{Code: code, Severity: severity, Message: message, Fix: fix})
}

func (a *audit) errorAt(s networkSubnet, code api.Code, message string, fix ...string) {
	a.Findings = append(a.Findings, api.Finding{Code: code, Severity: api.Error, Network: s.Network, Subnet: s.Subnet, Message: message, Fix: fix})
}

// A Watcher audits whenever something has changed, and tells of each finding once
// when it arises and once when it clears.
type Watcher struct {
	routes.Watcher
	changed func(Event)
	failed  func(error)
	open    []api.Finding
}

// NewWatcher returns a watcher that knows of no finding. Failed hears of each new
// reason for an audit to fail.
func NewWatcher(changed func(Event), failed func(error)) *Watcher {
	w := &Watcher{Watcher: routes.Watcher{Job: job.New(time.Second, 20), Tracker: routes.NewTracker()}, changed: changed, failed: failed}
	w.Idle = 5000 // Nearly all that an audit could find is announced.
	return w
}

// Run watches the host until ctx ends, and passes each sound report to audited. What
// is open stays so until a later Run.
func (w *Watcher) Run(ctx context.Context, audit func(context.Context) (Report, error), audited func(Report)) {
	w.Watcher.Run(ctx, func(ctx context.Context) error {
		report, err := w.confirmed(ctx, audit)
		if err != nil {
			return err
		}
		if report.Unsettled {
			w.KickAfter(api.Grace)
		}
		audited(report)
		for _, event := range changes(w.open, report.Findings, time.Now()) {
			w.changed(event)
		}
		w.open = report.Findings
		return nil
	}, w.failed)
}

// confirmed believes a new finding only if two audits in a row have it. The engine and
// the host are not read at one moment, so a network that comes or goes can fake one.
func (w *Watcher) confirmed(ctx context.Context, audit func(context.Context) (Report, error)) (Report, error) {
	first, err := audit(ctx)
	if raised, _ := routes.Diff(w.open, first.Findings, identify); err != nil || len(raised) == 0 {
		return first, err
	}
	second, err := audit(ctx)
	unconfirmed, _ := routes.Diff(slices.Concat(w.open, first.stillApplying(second)), second.Findings, identify)
	second.Findings, _ = routes.Diff(unconfirmed, second.Findings, identify)
	if len(unconfirmed) > 0 {
		w.Kick()
	}
	return second, err
}

// stillApplying returns the findings but for those about a network that a later audit
// has not seen. One that is made again under the same name is another network.
func (r Report) stillApplying(later Report) []api.Finding {
	exists, gone := map[string]bool{}, map[string]bool{}
	for _, n := range later.Seen {
		exists[n.ID] = true
	}
	for _, n := range r.Seen {
		gone[n.Name] = !exists[n.ID]
	}
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f api.Finding) bool { return gone[f.Network] })
}

// A Change is what has happened to a finding.
type Change string

// The changes.
const (
	Raised  Change = "raised"
	Cleared Change = "cleared"
)

// An Event is a finding that has arisen or cleared.
type Event struct {
	Time   time.Time `json:"time"`
	Change Change    `json:"event"`
	api.Finding
	// Remains holds the notes that have taken the place of a cleared finding.
	Remains []api.Finding `json:"remains,omitempty"`
}

// A subject is what a finding is about. For the installation it is the zero value.
type subject struct {
	network string
	subnet  netip.Prefix
}

// An identity leaves out the message, in which counts and dates change.
type identity struct {
	subject
	code     api.Code
	severity api.Severity
}

func identify(f api.Finding) identity {
	return identity{subject{f.Network, f.Subnet}, f.Code, f.Severity}
}

// changes returns the events from one audit to the next.
//
// A VPN's route over a network is a warning while it is up, and a note while it is
// remembered. Each switch is one piece of news, so the note gets no event of its own.
func changes(before, after []api.Finding, now time.Time) (events []Event) {
	raised, cleared := routes.Diff(before, after, identify)
	graveRaised, graveCleared := graveSubjects(raised), graveSubjects(cleared)
	remains := map[subject][]api.Finding{}
	raised = slices.DeleteFunc(raised, func(f api.Finding) bool {
		at := identify(f).subject
		if f.Severity == api.Note && graveCleared[at] {
			remains[at] = append(remains[at], f)
			return true
		}
		return false
	})
	for _, f := range cleared {
		if at := identify(f).subject; f.Severity != api.Note || !graveRaised[at] {
			events = append(events, Event{now, Cleared, f, remains[at]})
		}
	}
	for _, f := range raised {
		events = append(events, Event{now, Raised, f, nil})
	}
	return events
}

// graveSubjects returns the subnets that have a finding worse than a note.
func graveSubjects(findings []api.Finding) map[subject]bool {
	grave := map[subject]bool{}
	for _, f := range findings {
		if f.Severity != api.Note && f.Network != "" {
			grave[identify(f).subject] = true
		}
	}
	return grave
}
