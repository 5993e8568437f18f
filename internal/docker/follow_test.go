package docker

import (
	"bufio"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnIdleTimeoutIsNotTakenForAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, daemons := net.Pipe()
		go func() {
			defer func() { _ = daemons.Close() }()
			for requests, err := bufio.NewReader(daemons), error(nil); err == nil; _, err = http.ReadRequest(requests) {
				_ = daemons.SetDeadline(time.Now().Add(5 * time.Minute))
			}
		}()
		const uptime = 61 * time.Minute
		start := time.Now()
		time.AfterFunc(uptime, func() { _ = daemons.Close() })
		if holdOpen(ours); time.Since(start) != uptime {
			t.Errorf("held for %v, want %v", time.Since(start), uptime)
		}
	})
}

func TestADaemonThatSystemdHasStoppedIsNotWoken(t *testing.T) {
	renew := func(path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)) }
	for name, c := range map[string]struct {
		event func(socket, pid string) error
		ago   time.Duration
		wakes bool
	}{
		"stopping":        {func(_, _ string) error { return nil }, 0, true},
		"stopped":         {func(_, pid string) error { return os.Remove(pid) }, time.Hour, true},
		"started-again":   {func(_, pid string) error { return renew(pid) }, 0, false},
		"never-stopped":   {func(_, _ string) error { return nil }, time.Minute, false},
		"socket-made-new": {func(socket, pid string) error { _ = os.Remove(pid); return renew(socket) }, 0, false},
	} {
		dir := t.TempDir()
		socket, pid := filepath.Join(dir, "docker.sock"), filepath.Join(dir, "docker.pid")
		for _, path := range []string{socket, pid} {
			if err := os.WriteFile(path, nil, 0o600); err != nil {
				t.Fatal(err)
			}
		}
		left := filesOf(socket)
		left.lost = time.Now().Add(-c.ago)
		if err := c.event(socket, pid); err != nil || left.wouldWake() != c.wakes {
			t.Errorf("%s: got %v, %v", name, left.wouldWake(), err)
		}
	}
}
