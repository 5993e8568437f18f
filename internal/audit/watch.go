package audit

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/routes"
)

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
	const settle = time.Second // A project's networks and containers come in a burst.
	audits := job.New(job.Pace{Settle: settle, Rest: job.UsualRest, Idle: job.LongIdle})
	return &Watcher{Watcher: routes.Watcher{Job: audits, Tracker: routes.NewTracker()}, changed: changed, failed: failed}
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
			w.KickAfter(repair.Grace)
		}
		audited(report)
		for _, event := range changes(w.open, report.Findings, time.Now()) {
			w.changed(event)
		}
		w.open = report.Findings
		return nil
	}, w.failed)
}

// confirmed believes a new finding only if two audits in a row have it. dockerd and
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

// stillApplying returns the findings but for the findings about a network that a later audit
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
	file     string
	code     codes.Code
	severity api.Severity
}

func identify(f api.Finding) identity {
	return identity{subject{f.Network, f.Subnet}, f.File, f.Code, f.Severity}
}

// changes returns the events from one audit to the next.
//
// A VPN's route over a network is a warning while it is up, and a note while it is
// remembered. Each switch is one piece of news, so the note gets no event of its own.
func changes(before, after []api.Finding, now time.Time) (events []Event) {
	raised, cleared := routes.Diff(before, after, identify)
	graveRaised := graveSubjects(raised)
	graveCleared := graveSubjects(cleared)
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
