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
		j := New(Pace{Settle: time.Second})
		var runs atomic.Int64
		go j.Run(t.Context(), func(context.Context) error { runs.Add(1); return nil }, nil)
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

func TestAPanicIsTriedAgainAndReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs, reports atomic.Int64
		go New(Pace{}).Run(t.Context(), func(context.Context) error {
			if runs.Add(1) <= 3 {
				panic("oops")
			}
			return nil
		}, func(err error) {
			if strings.Contains(err.Error(), "oops") {
				reports.Add(1)
			}
		})
		if time.Sleep(30 * time.Second); runs.Load() != 4 || reports.Load() != 1 {
			t.Errorf("%d runs and %d reports, want 4 and 1", runs.Load(), reports.Load())
		}
	})
}
