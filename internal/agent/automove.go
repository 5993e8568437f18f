package agent

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
)

// An autoMover carries out AUTO_MOVE, and with or without it finishes a move that was killed.
// It works beside the watcher, which never waits for it.
type autoMover struct {
	log        *logrus.Logger
	job        *job.Job
	on         atomic.Bool
	latest     *atomic.Pointer[audit.Report] // has the watcher's confirmed findings
	unenforced *unenforced

	moving   sync.Mutex         // held for the length of a move
	badValue job.Once           // obey's own
	resting  map[task]time.Time // until when; the job's own, like said
	said     map[string]string  // the last problem, by network
}

// A task is a network to move, or one whose move is to be finished.
type task struct {
	network string
	finish  bool
}

// obey follows the value of the setting.
func (m *autoMover) obey(value string) {
	on, err := settings.ParseSwitch(value)
	if m.badValue.IsNews(err) {
		m.log.Errorf("no network is moved, because AUTO_MOVE=%v; mend it with 'safe-ipam set AUTO_MOVE=true'", err)
	}
	if m.on.Swap(on) != on {
		m.job.Kick()
	}
}

func (m *autoMover) run(ctx context.Context, engine *docker.Client, driver api.Advisor, examine func(context.Context) (audit.Report, error)) {
	m.job.Run(ctx, func(ctx context.Context) error {
		maps.DeleteFunc(m.resting, func(_ task, until time.Time) bool { return time.Now().After(until) })
		confirmed := m.due(*m.latest.Load())
		var undone []string
		maps.DeleteFunc(confirmed, func(t task, _ move.Request) (spared bool) {
			if spared = !t.finish && m.unenforced.warns.Load(); spared {
				undone = append(undone, "the network "+t.network)
			}
			return spared
		})
		if m.unenforced.would(m.log, metrics.Move, undone...); len(confirmed) == 0 {
			return nil
		}
		// The watcher's report may be from before a move, or from a Wi-Fi that the host has left.
		report, err := examine(ctx)
		mover := &move.Mover{Docker: engine, Advisor: driver, Waiting: func() {}}
		due := m.due(report)
		for _, t := range slices.SortedFunc(maps.Keys(due), func(a, b task) int { return cmp.Compare(a.network, b.network) }) {
			if _, ok := confirmed[t]; ok && (t.finish || m.on.Load()) {
				m.moving.Lock()
				result := mover.Move(ctx, due[t])
				m.moving.Unlock()
				m.conclude(t, result)
			}
		}
		return err
	}, func(err error) { m.log.Warnf("no network is moved for now: %v", err) })
}

// finish waits for a move that is under way. One that takes longer is left to the next agent.
func (m *autoMover) finish(patience time.Duration) {
	select {
	case <-job.Go(func() (locked bool, _ error) { m.moving.Lock(); return true, nil }):
	case <-time.After(patience):
	}
}

// due returns the moves that a report calls for, and that may be made now.
func (m *autoMover) due(report audit.Report) map[task]move.Request {
	requests := map[task]move.Request{}
	for _, f := range report.Findings {
		t := task{f.Network, f.Code == api.MoveUnfinished}
		_, resting := m.resting[t]
		// Only what the host's own routes show counts, since no packet can forge that.
		gateway := f.Code == api.GatewaySwallowed || f.Code == api.NetworkIsolated
		grave := (gateway || f.Code == api.RouteShadowed) && f.Severity != api.Note && !f.Futile
		movable := slices.ContainsFunc(report.Seen.Named(f.Network), func(n docker.Network) bool { return move.Movable(n) == nil })
		if resting || !t.finish && (!m.on.Load() || !grave || !movable) {
			continue
		}
		req, known := requests[t]
		if !known {
			req = move.Request{Network: f.Network, Resolvers: report.Resolvers, Cautious: true, OnlyFinish: t.finish}
		}
		// A host without its gateway has more to lose than a port number.
		req.Leave, req.Cautious = append(req.Leave, f.Subnet), req.Cautious && !gateway
		requests[t] = req
	}
	return requests
}

// conclude logs a result, and lets the network rest: for an hour if its containers have felt it.
func (m *autoMover) conclude(t task, result move.Result) {
	log, doer := m.log.WithField("network", result.Network), "AUTO_MOVE"
	if t.finish {
		doer = "finishing an interrupted move"
	}
	switch {
	case result.Outcome == move.Moved:
		log.Warnf("%s: %s", doer, result)
		for _, note := range result.Notes {
			log.Warn(note)
		}
		if result.Labels[0][docker.ComposeLabel+"project"] != "" {
			log.Info("if its Compose file pins the old subnet, remove the pin, or the next 'down' and 'up' brings that back")
		}
	case result.Problem != m.said[t.network] && result.Problem != "":
		log.Errorf("%s did not move it: %s", doer, result.Problem)
	}
	m.said[t.network], m.resting[t] = result.Problem, time.Now().Add(time.Minute)
	if result.Outcome == move.Moved || result.Offline > 0 {
		m.resting[task{network: t.network}] = time.Now().Add(time.Hour)
	}
	if result.Outcome == move.Stuck && result.Offline > 0 {
		m.resting[t] = time.Now().Add(time.Hour) // Each try cuts off the containers that do connect.
	}
}
