// Package job runs background work at a pace that suits the host.
package job

import (
	"context"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A Job is background work that runs when kicked, and then rests in proportion
// to the processor time that it took. So it is prompt on a small host, and cheap
// on a large one however often it is kicked.
type Job struct {
	// settle is the time from a kick to the run, in which a burst of changes can end.
	settle time.Duration
	// rest is the pause after a run, as a multiple of its cost.
	rest time.Duration
	// Idle is the same for the pause in which nobody kicks, if that makes over a minute.
	Idle  time.Duration
	kicks chan struct{}
}

// New returns a job that waits for settle after a kick, and rests for that multiple of its cost.
func New(settle, rest time.Duration) *Job { return &Job{settle, rest, 2000, make(chan struct{}, 1)} }

// Kick asks for a run that starts after now. It never blocks.
func (j *Job) Kick() {
	select {
	case j.kicks <- struct{}{}:
	default:
	}
}

// Run does the work at once, and again until ctx ends. Unkicked, it does so each
// minute, or as rarely as Idle says: by default, within a 2,000th of a core. The
// context that work gets lasts until the next run.
func (j *Job) Run(ctx context.Context, work func(context.Context)) {
	for ctx.Err() == nil {
		round, end := context.WithCancel(ctx)
		took := cost(func() { work(round) })
		Sleep(ctx, j.rest*took)
		select {
		case <-ctx.Done():
		case <-time.After(max(time.Minute, j.Idle*took)):
		case <-j.kicks:
			Sleep(ctx, j.settle)
		}
		end()
		select {
		case <-j.kicks: // The coming run answers this one too.
		default:
		}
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
