package service

import (
	"context"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A job is background work that runs when kicked, and then rests in proportion
// to the processor time that it took. So it is prompt on a small host, and cheap
// on a large one however often it is kicked.
type job struct {
	work func()
	// rest is the pause after a run, as a multiple of its cost.
	rest             time.Duration
	minRest, maxRest time.Duration
	kicks            chan struct{}
}

func newJob(work func(), rest, minRest, maxRest time.Duration) *job {
	return &job{work: work, rest: rest, minRest: minRest, maxRest: maxRest, kicks: make(chan struct{}, 1)}
}

// kick asks for a run that starts after now. It never blocks.
func (j *job) kick() {
	select {
	case j.kicks <- struct{}{}:
	default:
	}
}

func (j *job) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-j.kicks:
		}
		sleep(ctx, min(max(j.rest*cost(j.work), j.minRest), j.maxRest))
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

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
