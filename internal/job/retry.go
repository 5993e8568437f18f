package job

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"
)

// KickAfter is Kick, after a pause.
func (j *Job) KickAfter(d time.Duration) {
	time.AfterFunc(d, j.Kick)
}

// Poll calls look now and every four seconds, until ctx ends. All polls keep one beat,
// because waking the process costs more than a look does.
func Poll(ctx context.Context, look func()) {
	const beat = 4 * time.Second
	for ; ctx.Err() == nil; Sleep(ctx, time.Until(time.Now().Truncate(beat).Add(beat))) {
		look()
	}
}

// Retrying makes work that can fail into work for j, which then tries again: soon at
// first, and later only at its own pace. Failed hears of each error once.
func Retrying(j *Job, failed func(error), work func(context.Context) error) func(context.Context) {
	const eagerTries = 10
	var failures int
	var said Once
	return func(ctx context.Context) {
		err := Safely(func() error { return work(ctx) })
		if ctx.Err() != nil {
			return
		}
		if said.IsNews(err) {
			failed(err)
		}
		if failures++; err == nil {
			failures = 0
		} else if failures <= eagerTries {
			j.KickAfter(time.Duration(failures) * time.Second / 2)
		}
	}
}

// Safely makes an error of a panic in f. With the guard on, a crash of the agent stops Docker's API.
func Safely(f func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("safe-ipam hit a bug (%v), at %s", cause, debug.Stack())
		}
	}()
	return f()
}

// Once keeps an error that lasts from being reported at each try. The zero value is
// ready to use.
type Once struct{ last string }

// IsNews reports whether err is an error, and not that of the last call.
func (o *Once) IsNews(err error) bool {
	last := o.last
	if o.last = ""; err != nil {
		o.last = err.Error()
	}
	return err != nil && o.last != last
}
