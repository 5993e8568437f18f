package plugin

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
)

// A snare holds whoever logs an error, until its context ends.
type snare struct{ until context.Context }

func (snare) Levels() []logrus.Level { return []logrus.Level{logrus.ErrorLevel} }

func (s snare) Fire(*logrus.Entry) error {
	<-s.until.Done()
	return nil
}

func TestStuckSamplerDoesNotPreventAnOrderlyStop(t *testing.T) {
	log := logrus.New()
	log.SetOutput(io.Discard)
	log.AddHook(snare{t.Context()})
	// The sampler begins by logging that this is no directory for the state.
	svc := New(Config{StateDir: os.DevNull, Socket: filepath.Join(t.TempDir(), "s")}, log)
	ctx, stop := context.WithCancel(t.Context())
	stop()

	if err := svc.Serve(ctx); err != nil {
		t.Fatal(err)
	}
	if _, err := svc.beginRepair(api.None{}); err == nil || !strings.Contains(err.Error(), "is stopping") {
		t.Errorf("the service still takes requests: got %v", err)
	}
}
