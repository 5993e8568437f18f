package docker

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/moby/moby/client"
	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/job"
)

// A Follower follows a dockerd through its restarts.
type Follower struct {
	// Session is called for each connection. It must return when ctx ends, as it does with the connection.
	Session func(ctx context.Context, c *Client)
	// Changed is called when a network or a plugin has come or gone, or dockerd has reloaded.
	Changed func()
	// Lost is called once for each time that there is no connection.
	Lost func(error)
}

// Follow connects to dockerd again and again, until ctx ends.
func (f Follower) Follow(ctx context.Context, target Target) {
	const reconnectAfter = time.Second
	var left daemonFiles
	for said := false; ctx.Err() == nil; job.Sleep(ctx, reconnectAfter) {
		if left.wouldWake() {
			continue
		}
		c, err := Connect(ctx, target)
		if err == nil {
			left = filesOf(target.Socket())
			err = f.session(ctx, c)
			said = false
			left.lost = time.Now()
		}
		if !said && ctx.Err() == nil {
			said = true
			f.Lost(err)
		}
	}
}

func (f Follower) session(ctx context.Context, c *Client) error {
	defer c.Close()
	group, ctx := errgroup.WithContext(ctx)
	filters := client.Filters{}.Add("type", "network", "plugin", "daemon").
		Add("event", "create", "update", "destroy", "enable", "disable", "remove", "reload")
	events := c.api.Events(ctx, client.EventsListOptions{Filters: filters})
	group.Go(func() error {
		for {
			select {
			case <-events.Messages:
				f.Changed()
			case err := <-events.Err:
				return err
			}
		}
	})
	group.Go(func() error { return c.awaitShutdown(ctx) })
	f.Session(ctx, c)
	return group.Wait()
}

// awaitShutdown holds an idle connection, which a dockerd closes as soon as it begins
// to stop. Docker 29 would go on to wait 5 s for the stream of events to end.
func (c *Client) awaitShutdown(ctx context.Context) error {
	conn, err := c.Target.dial(ctx)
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
	const pingTimeout = 2 * time.Minute
	for err := os.ErrDeadlineExceeded; errors.Is(err, os.ErrDeadlineExceeded); {
		_ = conn.SetDeadline(time.Now().Add(pingTimeout))
		_, _ = io.WriteString(conn, "GET /_ping HTTP/1.1\r\nHost: docker\r\n\r\n")
		_, err = io.Copy(io.Discard, conn)
	}
}

// daemonFiles holds when a dockerd's socket and pid file were written, while it ran.
type daemonFiles struct {
	socket                    string
	socketTime, pidTime, lost time.Time
}

func filesOf(socket string) daemonFiles {
	modified := func(path string) (at time.Time) {
		if info, err := os.Stat(path); err == nil {
			at = info.ModTime()
		}
		return at
	}
	return daemonFiles{socket: socket, socketTime: modified(socket), pidTime: modified(filepath.Join(filepath.Dir(socket), "docker.pid"))}
}

// wouldWake reports whether dockerd is stopping or has stopped, while its socket
// lives on. Then systemd holds the socket, and a connection would undo 'systemctl stop docker'.
func (was daemonFiles) wouldWake() bool {
	const longestStop = 20 * time.Second
	now := filesOf(was.socket)
	wasSeen := !was.socketTime.IsZero() && !was.pidTime.IsZero()
	hasSameSocket := now.socketTime.Equal(was.socketTime)
	isStopping := now.pidTime.Equal(was.pidTime) && time.Since(was.lost) < longestStop
	return wasSeen && hasSameSocket && (now.pidTime.IsZero() || isStopping)
}
