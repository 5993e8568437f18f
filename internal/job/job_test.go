package job

import (
	"context"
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
