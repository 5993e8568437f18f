package plugin

import (
	"errors"
	"io"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/control"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
)

// A trap panics in place of one log line, which the service writes mid-request.
type trap struct{ armed atomic.Bool }

func (*trap) Levels() []logrus.Level { return logrus.AllLevels }

func (t *trap) Fire(*logrus.Entry) error {
	if t.armed.Swap(false) {
		panic("boom")
	}
	return nil
}

func TestPanicEndsOnlyItsRequest(t *testing.T) {
	log, trap := logrus.New(), &trap{}
	log.SetOutput(io.Discard)
	log.AddHook(trap)
	socket := filepath.Join(t.TempDir(), "s")
	l, err := listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	s := newServer(service.New(settings.Parse(nil), "", log), log)
	go func() { _ = s.serve(t.Context(), l) }()
	release := func() error {
		_, err := control.Call[struct{}](control.New(socket), "/IpamDriver.ReleasePool", protocol.ReleasePoolRequest{PoolID: "10.0.0.0/24"})
		return err
	}

	trap.armed.Store(true)
	if err := release(); !errors.As(err, new(control.RemoteError)) || !strings.Contains(err.Error(), "hit a bug (boom)") {
		t.Errorf("got %v", err)
	}
	if err := release(); err != nil {
		t.Errorf("the next request got %v", err)
	}
}
