package doctor

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/job"
	"safe-ipam/routes"
)

// A Watcher audits whenever something has changed, and tells of each finding once
// when it arises and once when it clears.
type Watcher struct {
	changed func(Event)
	failed  func(error)
	job     *job.Job
	tracker *host.Tracker
	open    []api.Finding
}

// NewWatcher returns a watcher that knows of no finding. Failed hears of each new
// reason for an audit to fail.
func NewWatcher(changed func(Event), failed func(error)) *Watcher {
	w := &Watcher{changed: changed, failed: failed, job: job.New(time.Second, 20), tracker: host.NewTracker()}
	w.job.Idle = 5000 // Nearly all that an audit could find is announced.
	return w
}

// Kick asks for an audit, after a change of the engine or the plugin.
func (w *Watcher) Kick() {
	w.job.Kick()
}

// Subnets returns those of the container bridges that it has seen come or go.
func (w *Watcher) Subnets() []netip.Prefix {
	return w.tracker.Former()
}

// Run watches the host until ctx ends, and passes each sound report to audited. What
// is open stays so until a later Run.
func (w *Watcher) Run(ctx context.Context, audit func(context.Context) (Report, error), audited func(Report)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { w.watchInterfaces(ctx) })
	wg.Go(func() { w.watchUnannounced(ctx) })
	w.job.Run(ctx, job.Retrying(w.job, w.failed, func(ctx context.Context) error {
		// Listening starts before the reading, so that no change falls between them.
		routes.OnNextChange(ctx, func(error) { w.Kick() })
		report, err := w.confirmed(ctx, audit)
		if err != nil {
			return err
		}
		if report.Unsettled {
			w.job.KickAfter(api.Grace)
		}
		audited(report)
		for _, event := range changes(w.open, report.Findings, time.Now()) {
			w.changed(event)
		}
		w.open = report.Findings
		return nil
	}))
}

// confirmed believes a new finding only if two audits in a row have it. The engine and
// the host are not read at one moment, so a network that comes or goes can fake one.
func (w *Watcher) confirmed(ctx context.Context, audit func(context.Context) (Report, error)) (Report, error) {
	first, err := audit(ctx)
	if err != nil || len(missingFrom(w.open, first.Findings)) == 0 {
		return first, err
	}
	second, err := audit(ctx)
	unconfirmed := missingFrom(slices.Concat(w.open, first.stillApplying(second)), second.Findings)
	if second.Findings = missingFrom(unconfirmed, second.Findings); len(unconfirmed) > 0 {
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

func (w *Watcher) watchInterfaces(ctx context.Context) {
	for ; ctx.Err() == nil; job.Sleep(ctx, time.Second) {
		_ = routes.WatchInterfaces(ctx, func(e host.Event) { // It is tried again.
			if w.tracker.Notice(e) {
				w.Kick()
			}
		})
	}
}

func (w *Watcher) watchUnannounced(ctx context.Context) {
	last := routes.Unannounced()
	job.Poll(ctx, func() {
		if now := routes.Unannounced(); !slices.Equal(now, last) {
			last = now
			w.Kick()
		}
	})
}
