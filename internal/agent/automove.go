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
	"safe-ipam/ipam/codes"
)

// An autoMover carries out AUTO_MOVE, and whatever that says it finishes a move that was killed.
// It works beside the watcher, which never waits for it.
type autoMover struct {
	log      logrus.FieldLogger
	view     *view
	enforcer *enforcer
	job      *job.Job
	scope    atomic.Int32 // a moveScope

	moving   sync.Mutex // held for the length of a move
	badValue job.Once   // obey's own

	// The maps below are the job's own.
	resting   map[task]time.Time   // until when
	offTheAir map[string]time.Time // since when, by network
	said      map[string]string    // the last problem, by network
}

func newAutoMover(log logrus.FieldLogger, view *view, enforcer *enforcer) *autoMover {
	return &autoMover{
		log:       log,
		view:      view,
		enforcer:  enforcer,
		job:       job.New(job.Pace{}),
		resting:   map[task]time.Time{},
		offTheAir: map[string]time.Time{},
		said:      map[string]string{},
	}
}

// A moveScope says which networks AUTO_MOVE lets the agent move.
type moveScope int32

const (
	movesNone      moveScope = iota // It is false.
	movesOffTheAir                  // It is not set.
	movesColliding                  // It is true.
)

const (
	// offTheAirGrace is how long a network has to be off the air before it is moved. A route may be away for only a moment.
	offTheAirGrace = 5 * time.Second
	// finishPatience is how long an agent that is told to stop waits for a move. dockerd kills a plugin after 10 s.
	finishPatience = 8 * time.Second
	// shortRest follows any try, and longRest one that the containers have felt.
	shortRest, longRest = time.Minute, time.Hour
)

// A task is a network to move, or one whose move is to be finished.
type task struct {
	network string
	finish  bool
	// offTheAir says that its containers have nothing to lose.
	offTheAir bool
}

// obey follows the value of the setting.
func (m *autoMover) obey(value string) {
	on, err := settings.ParseSwitch(value)
	if m.badValue.IsNews(err) {
		m.log.Errorf("no network is moved, because AUTO_MOVE=%v; mend it with 'safe-ipam set AUTO_MOVE=true'", err)
	}
	scope := movesNone
	switch {
	case on:
		scope = movesColliding
	case settings.AutoMove.Same(value, ""):
		scope = movesOffTheAir
	}
	if m.scope.Swap(int32(scope)) != int32(scope) {
		m.job.Kick()
	}
}

func (m *autoMover) currentScope() moveScope {
	return moveScope(m.scope.Load())
}

// run moves networks for as long as one connection to dockerd lasts.
func (m *autoMover) run(ctx context.Context, engine *docker.Client, driver api.Advisor, examine examination) {
	m.job.Run(ctx, func(ctx context.Context) error {
		permitted := m.permitted()
		if len(permitted) == 0 {
			return nil
		}
		// The watcher's report may be from before a move, or from a Wi-Fi that the host has left.
		report, err := examine(ctx)
		mover := &move.Mover{Docker: engine, Advisor: driver, Progress: func(string) {}}
		due := m.due(report)
		for _, t := range slices.SortedFunc(maps.Keys(due), func(a, b task) int { return cmp.Compare(a.network, b.network) }) {
			if _, ok := permitted[t]; ok && (t.finish || m.currentScope() != movesNone) {
				m.moving.Lock()
				result := mover.Move(ctx, due[t])
				m.moving.Unlock()
				m.conclude(t, result)
			}
		}
		return err
	}, func(err error) { m.log.Warnf("no network is moved for now: %v", err) })
}

// permitted returns the moves that the last audit calls for, and that may be made.
// One that was begun may always be finished.
func (m *autoMover) permitted() map[task]move.Request {
	maps.DeleteFunc(m.resting, func(_ task, until time.Time) bool { return time.Now().After(until) })
	latest := m.view.report()
	m.noteOffTheAir(latest)
	due := m.due(latest)
	var targets []string
	for t := range due {
		if !t.finish {
			targets = append(targets, "the network "+t.network)
		}
	}
	if !m.enforcer.permits(metrics.Move, targets...) {
		maps.DeleteFunc(due, func(t task, _ move.Request) bool { return !t.finish })
	}
	return due
}

// finish waits for a move that is under way. One that takes longer is left to the next agent.
func (m *autoMover) finish() {
	ended := make(chan struct{})
	go func() {
		m.moving.Lock() // The lock is kept, so no other move begins.
		close(ended)
	}()
	select {
	case <-ended:
	case <-time.After(finishPatience):
	}
}

// noteOffTheAir starts the grace of each network that has just gone off the air, and ends the grace of the others.
func (m *autoMover) noteOffTheAir(report audit.Report) {
	since := map[string]time.Time{}
	for _, f := range report.Findings {
		if !f.OffTheAir {
			continue
		}
		since[f.Network] = m.offTheAir[f.Network]
		if since[f.Network].IsZero() {
			since[f.Network] = time.Now()
			m.job.KickAfter(offTheAirGrace)
		}
	}
	m.offTheAir = since
}

// due returns the moves that a report calls for, and that may be made now.
func (m *autoMover) due(report audit.Report) map[task]move.Request {
	requests := map[task]move.Request{}
	for _, f := range report.Findings {
		t, wanted := m.taskFor(f, report)
		if _, resting := m.resting[t]; resting || !wanted {
			continue
		}
		req, known := requests[t]
		if !known {
			req = move.Request{Network: f.Network, Resolvers: report.Resolvers, Cautious: true, OnlyFinish: t.finish}
		}
		// A host without its gateway has more to lose than a port number, and so have containers that are off the air.
		isUrgent := t.offTheAir || f.Code == codes.GatewaySwallowed && f.Severity == api.Error
		req.Leave = append(req.Leave, f.Subnet)
		req.Cautious = req.Cautious && !isUrgent
		requests[t] = req
	}
	return requests
}

// taskFor returns the task that a finding calls for, if AUTO_MOVE allows the task.
func (m *autoMover) taskFor(f api.Finding, report audit.Report) (_ task, wanted bool) {
	since, isOffTheAir := m.offTheAir[f.Network]
	t := task{network: f.Network, finish: f.Code == codes.MoveUnfinished}
	switch scope := m.currentScope(); {
	case t.finish:
		return t, true
	case scope == movesNone ||
		!slices.ContainsFunc(report.Seen.Named(f.Network), func(n docker.Network) bool { return move.Movable(n) == nil }):
		return t, false
	case isOffTheAir:
		t.offTheAir = true
		return t, f.OffTheAir && time.Since(since) >= offTheAirGrace && (report.Protecting || scope == movesColliding)
	default:
		// Only what the host's own routes show counts, since no packet can forge that.
		shown := f.Code == codes.GatewaySwallowed || f.Code == codes.RouteShadowed
		return t, scope == movesColliding && shown && f.Severity != api.Note && !f.Futile
	}
}

// conclude logs a result, and lets the network rest: for an hour if its containers have felt it.
func (m *autoMover) conclude(t task, result move.Result) {
	log := m.log.WithField("network", result.Network)
	doer := "AUTO_MOVE"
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
	m.said[t.network] = result.Problem
	if result.Outcome == move.Moved || result.Offline > 0 {
		m.resting[task{network: t.network}] = time.Now().Add(longRest)
	}
	switch {
	case result.Outcome == move.Stuck && result.Offline > 0:
		m.resting[t] = time.Now().Add(longRest) // Each try cuts off the containers that do connect.
	case result.Outcome == move.Moved && t.offTheAir:
		delete(m.offTheAir, t.network) // If it goes off the air again, as on the next Wi-Fi, it only has its grace to wait.
	case m.resting[t].IsZero():
		m.resting[t] = time.Now().Add(shortRest)
		m.job.KickAfter(shortRest)
	}
}
