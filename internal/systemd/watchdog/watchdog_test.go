package watchdog_test

import (
	"context"
	"net"
	"path/filepath"
	"testing"
	"time"

	"safe-ipam/internal/systemd/watchdog"
	"safe-ipam/test/lab"
)

func TestAProcessThatStopsAsksSystemdForTime(t *testing.T) {
	systemd, err := net.ListenPacket("unixgram", filepath.Join(t.TempDir(), "notify"))
	lab.Must(t, err)
	defer func() { _ = systemd.Close() }()
	lab.Must(t, systemd.SetDeadline(time.Now().Add(10*time.Second)))
	t.Setenv("NOTIFY_SOCKET", systemd.LocalAddr().String())
	next := func() string {
		message := make([]byte, 64)
		n, _, err := systemd.ReadFrom(message)
		lab.Must(t, err)
		return string(message[:n])
	}

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go watchdog.Notify(ctx, func() bool { return true })
	lab.Equal(t, "at the start", next(), "READY=1")
	stop()
	lab.Equal(t, "at the stop", next(), "EXTEND_TIMEOUT_USEC=9000000")
}
