package job

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestABurstOfKicksIsOneRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := New(time.Second, 0)
		var runs atomic.Int64
		go j.Run(t.Context(), func(context.Context) { runs.Add(1) })
		expect := func(after time.Duration, want int64) {
			t.Helper()
			if time.Sleep(after); runs.Load() != want {
				t.Errorf("%d runs, want %d", runs.Load(), want)
			}
		}
		expect(time.Second, 1)
		for range 9 {
			j.Kick()
			expect(100*time.Millisecond, 1)
		}
		expect(50*time.Second, 2)
	})
}

func TestAPanicIsOnlyAFailure(t *testing.T) {
	var failure error
	Retrying(New(0, 0), func(err error) { failure = err }, func(context.Context) error { panic("oops") })(t.Context())
	if failure == nil || !strings.Contains(failure.Error(), "oops") {
		t.Errorf("got %v", failure)
	}
}
