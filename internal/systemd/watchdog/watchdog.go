// Package watchdog has a plugin ended when it hangs, for dockerd would wait for it for ever.
package watchdog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
)

// pingPatience is how long a healthy plugin may take to answer on a busy host.
const pingPatience = 5 * time.Second

// ping makes dockerd's first call to a plugin. It returns the process that listens, if any does.
func ping(path string, patience time.Duration) (pid int, _ error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return 0, err
	}
	defer func() { _ = conn.Close() }()
	peer, _ := socket.PeerOf(conn)
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err = io.WriteString(conn, "POST /Plugin.Activate HTTP/1.0\r\n\r\n"); err == nil {
		_, err = conn.Read(make([]byte, 512))
	}
	return peer.PID, err
}

// Reaches reports whether the plugin at path answers.
func Reaches(path string) bool {
	_, err := ping(path, pingPatience)
	return err == nil
}

// Kill kills the plugin at path.
func Kill(path string) error {
	pid, err := ping(path, pingPatience)
	if pid <= 0 {
		return cmp.Or(err, errors.New("its process cannot be seen from here"))
	}
	return syscall.Kill(pid, syscall.SIGKILL)
}

// stopTime is what the driver and the agent may need to finish their work when they are told to stop.
// Their units allow less, because an older systemd gives a process that hangs the same time.
const stopTime = 9 * time.Second

// Notify tells systemd that this process is ready. If its unit has a watchdog, it then
// keeps that quiet for as long as the process is healthy. When ctx ends, it asks for the time to stop in order.
func Notify(ctx context.Context, healthy func() bool) {
	context.AfterFunc(ctx, func() {
		_, _ = daemon.SdNotify(false, fmt.Sprint("EXTEND_TIMEOUT_USEC=", stopTime.Microseconds()))
	})
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
	if limit, _ := daemon.SdWatchdogEnabled(false); limit > 0 {
		job.Poll(ctx, limit*2/5, func() {
			if healthy() {
				_, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog)
			}
		})
	}
}

// A Health is what has become of a plugin.
type Health int

// The states of a plugin.
const (
	Answers Health = iota
	Absent
	Killed
)

// A Pace says how often a plugin is called, and how long it has to answer.
type Pace struct {
	Period, Patience time.Duration
}

// The paces for the driver, and for the guard, which every call of the Engine API waits for.
var (
	DriverPace = Pace{Period: 4 * time.Second, Patience: pingPatience}
	GuardPace  = Pace{Period: time.Second, Patience: 2 * time.Second}
)

// Watch calls the plugin at path once in each period, and reports on it. It kills one that has twice
// left a call unanswered: once may mean only that the whole machine was paused.
func Watch(ctx context.Context, path string, pace Pace, report func(Health)) {
	job.Poll(ctx, pace.Period, func() {
		pid, err := ping(path, pace.Patience)
		if err == nil {
			report(Answers)
			return
		}
		process, lost := os.FindProcess(pid) // This holds on to the process, whatever becomes of its id.
		if lost == nil {
			defer func() { _ = process.Release() }()
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			job.Sleep(ctx, pace.Period) // It may be starting again.
		}
		switch again, err := ping(path, pace.Patience); {
		case err == nil:
			report(Answers)
		case errors.Is(err, os.ErrDeadlineExceeded) && pid > 0 && again == pid && !socket.IsLink(path) && process.Kill() == nil:
			report(Killed)
		default:
			report(Absent)
		}
	})
}
