// Package job runs background work at a pace that suits the host.
package job

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"
)

// A Job is background work that runs when kicked, and then rests in proportion
// to the processor time that it took. So it is prompt on a small host, and cheap
// on a large one however often it is kicked.
type Job struct {
	pace  Pace
	kicks chan struct{}
}

// A Pace says how prompt a job is, and how much of a core it may take. The zero value runs at once after each kick.
type Pace struct {
	// Settle is the time from a kick to the run, in which a burst of changes can end.
	Settle time.Duration
	// Rest is the pause after a run, as a multiple of the run's cost.
	Rest Multiple
	// Idle is the same for the pause in which nobody kicks, if it makes over a minute. By default it is UsualIdle.
	Idle Multiple
}

// A Multiple is a pause, in units of the processor time that a run took.
type Multiple int

const (
	// UsualRest keeps a job that is kicked all the time within a twentieth of a core.
	UsualRest Multiple = 20
	// UsualIdle keeps a job that nobody kicks within a 2,000th of a core.
	UsualIdle Multiple = 2000
	// LongIdle suits a job that is kicked for nearly all that it could find.
	LongIdle Multiple = 5000
)

const (
	// shortestIdle is the least time between two runs that nobody has asked for.
	shortestIdle = time.Minute
	// retryStep is added to the wait after each failure in a row, for eagerTries of them.
	retryStep  = time.Second / 2
	eagerTries = 10
)

// New returns a job that has yet to be run.
func New(pace Pace) *Job {
	pace.Idle = cmp.Or(pace.Idle, UsualIdle)
	return &Job{pace: pace, kicks: make(chan struct{}, 1)}
}

// Kick asks for a run that starts after now. It never blocks.
func (j *Job) Kick() {
	select {
	case j.kicks <- struct{}{}:
	default:
	}
}

// KickAfter is Kick, after a pause.
func (j *Job) KickAfter(d time.Duration) {
	time.AfterFunc(d, j.Kick)
}

// Run does the work at once, and again until ctx ends. Unkicked, it does so each
// minute, or as rarely as its pace says. The
// context that work gets lasts until the next run.
//
// Work that fails or panics is tried again: soon at first, and later only at that pace.
// Failed hears of each error once.
func (j *Job) Run(ctx context.Context, work func(context.Context) error, failed func(error)) {
	var said Once
	for failures := 0; ctx.Err() == nil; {
		round, end := context.WithCancel(ctx)
		var err error
		took := cost(func() { err = Safely(func() error { return work(round) }) })
		if ctx.Err() == nil && said.IsNews(err) {
			failed(err)
		}
		failures++
		if err == nil {
			failures = 0
		} else if failures <= eagerTries {
			j.KickAfter(time.Duration(failures) * retryStep)
		}
		j.pause(ctx, took)
		end()
	}
}

func (j *Job) pause(ctx context.Context, took time.Duration) {
	Sleep(ctx, time.Duration(j.pace.Rest)*took)
	select {
	case <-ctx.Done():
	case <-time.After(max(shortestIdle, time.Duration(j.pace.Idle)*took)):
	case <-j.kicks:
		Sleep(ctx, j.pace.Settle)
	}
	select {
	case <-j.kicks: // The coming run answers this one too.
	default:
	}
}

// cost returns the processor time that f takes, in the kernel too. Time on the
// clock would make a job rest longest when the host is busy with other things.
func cost(f func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before)
	f()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// Poll calls look now and once in each period, until ctx ends. All polls follow the
// clock, so that they wake the process together: that costs more than a look does.
func Poll(ctx context.Context, period time.Duration, look func()) {
	for ; ctx.Err() == nil; Sleep(ctx, time.Until(time.Now().Truncate(period).Add(period))) {
		look()
	}
}

// A Result is what a function has returned.
type Result[T any] struct {
	Value T
	Err   error
}

// Go runs f safely in a goroutine, for a caller who may not be able to wait for it.
func Go[T any](f func() (T, error)) <-chan Result[T] {
	done := make(chan Result[T], 1)
	go func() {
		var r Result[T]
		r.Err = Safely(func() (err error) {
			r.Value, err = f()
			return err
		})
		done <- r
	}()
	return done
}

// Safely keeps a panic in f from ending the process, which Docker may be waiting for.
func Safely(f func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			debug.PrintStack()
			err = fmt.Errorf("safe-ipam hit a bug (%v); try again, and report it with its log", cause)
		}
	}()
	return f()
}

// Once keeps an error that lasts from being reported at each try. The zero value is
// ready to use.
type Once struct{ last string }

// IsNews reports whether err is an error, and not the error of the last call.
func (o *Once) IsNews(err error) bool {
	last := o.last
	o.last = ""
	if err != nil {
		o.last = err.Error()
	}
	return err != nil && o.last != last
}
