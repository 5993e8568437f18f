package engine

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/moby/moby/client"
)

// An Attendant follows an engine through its restarts.
type Attendant struct {
	// Session is called for each connection. It must return when ctx ends, with that.
	Session func(ctx context.Context, e *Engine)
	// Changed is called when a network or a plugin has come or gone, or the engine has reloaded.
	Changed func()
	// Lost is called once for each time that there is no connection.
	Lost func(error)
}

// Attend connects to the engine again and again, until ctx ends.
func (a Attendant) Attend(ctx context.Context, target Target) {
	var left traces
	for said := false; ctx.Err() == nil; {
		if !left.wouldWake() {
			e, err := Connect(ctx, target)
			if err == nil {
				left = tracesOf(target.Socket())
				err, said = a.attend(ctx, e), false
				left.lost = time.Now()
			}
			if !said && ctx.Err() == nil {
				said = true
				a.Lost(err)
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}

func (a Attendant) attend(ctx context.Context, e *Engine) error {
	defer e.Close()
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, end := context.WithCancel(ctx)
	defer end()

	filters := client.Filters{}.Add("type", "network", "plugin", "daemon").Add("event", "create", "update", "destroy", "enable", "disable", "remove", "reload")
	events := e.api.Events(ctx, client.EventsListOptions{Filters: filters})
	stopping := make(chan error, 1)
	wg.Go(func() { stopping <- e.awaitShutdown(ctx) })
	wg.Go(func() { a.Session(ctx, e) })
	for {
		select {
		case <-events.Messages:
			a.Changed()
		case err := <-events.Err:
			return err
		case err := <-stopping:
			return err
		}
	}
}

// awaitShutdown holds an idle connection, which a daemon closes as soon as it begins
// to stop. Docker 29 would go on to wait 5 s for the stream of events to end.
func (e *Engine) awaitShutdown(ctx context.Context) error {
	conn, err := e.api.Dialer()(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	holdOpen(conn)
	return errors.New("it has stopped")
}

// holdOpen returns when conn is closed. It pings, because Docker 20.10 would otherwise
// close it after five minutes.
func holdOpen(conn net.Conn) {
	for err := os.ErrDeadlineExceeded; errors.Is(err, os.ErrDeadlineExceeded); {
		_ = conn.SetDeadline(time.Now().Add(2 * time.Minute))
		_, _ = io.WriteString(conn, "GET /_ping HTTP/1.1\r\nHost: docker\r\n\r\n")
		_, err = io.Copy(io.Discard, conn)
	}
}

// traces are a daemon's socket and pid file, as they were while it ran.
type traces struct {
	socket, pid string
	was         map[string]time.Time
	lost        time.Time
}

func tracesOf(socket string) traces {
	t := traces{socket: socket, pid: filepath.Join(filepath.Dir(socket), "docker.pid")}
	t.was = map[string]time.Time{t.socket: modified(t.socket), t.pid: modified(t.pid)}
	return t
}

func modified(path string) time.Time {
	if info, err := os.Stat(path); err == nil {
		return info.ModTime()
	}
	return time.Time{}
}

// wouldWake reports whether the daemon is stopping or has stopped, while its socket
// lives on. Then systemd holds that, and a connection would undo 'systemctl stop docker'.
func (t traces) wouldWake() bool {
	const longestStop = 20 * time.Second
	if t.was[t.socket].IsZero() || t.was[t.pid].IsZero() || !modified(t.socket).Equal(t.was[t.socket]) {
		return false
	}
	pid := modified(t.pid)
	return pid.IsZero() || pid.Equal(t.was[t.pid]) && time.Since(t.lost) < longestStop
}
