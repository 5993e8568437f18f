package plugin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/coreos/go-systemd/daemon"

	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
)

// DefaultSocket is where the engine looks for a driver named safe-ipam.
const DefaultSocket = "/run/docker/plugins/safe-ipam.sock"

// Sockets says where to listen.
type Sockets struct {
	// Main must be free, or Serve fails.
	Main string
	// Alias is optional, and is taken as soon as it is free. A managed plugin is
	// known to the engine only by its tagged name, so it also listens in the
	// host's plugin directory, where the engine looks up the bare one.
	Alias string
	// Former is optional too. It is where the plugin that this one has replaced listened, and
	// where the engine goes on trying the calls that it made meanwhile.
	Former string
}

// Serve answers requests and samples the host until ctx ends. It listens before
// it loads anything, because the engine dials half a second after the start.
func (d *Driver) Serve(ctx context.Context, sockets Sockets) error {
	main, err := socket.Listen(sockets.Main)
	if err != nil {
		return err
	}
	d.log.WithField("socket", sockets.Main).Info("listening")
	_, _ = daemon.SdNotify(false, "READY=1") // Under systemd, Docker waits for this.

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var wg sync.WaitGroup
	named := newHandler(d, sockets.Alias != "")
	if sockets.Alias != "" {
		wg.Go(func() { newHandler(d, false).serveAlias(ctx, sockets.Alias) })
	}
	if sockets.Former != "" {
		wg.Go(func() { named.serveFormer(ctx, sockets.Former) })
	}
	sampled := start(func() { d.sampler.run(ctx) })
	err = named.serve(ctx, main)
	stop()
	close(d.activity.stopping)
	wg.Wait()

	// Meanwhile, connections that the engine has kept are still served. Replies matter
	// more than a last sample, and the engine kills us after ten seconds.
	sampled(3 * time.Second)
	closed := start(d.Close)
	closed(5 * time.Second)
	return err
}

// start runs f in the background, and returns a function that waits for it with a timeout.
func start(f func()) (wait func(time.Duration)) {
	ctx, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		f()
	}()
	return func(timeout time.Duration) { job.Sleep(ctx, timeout) }
}

func (h handler) serve(ctx context.Context, l *socket.Listener) error {
	defer l.Release()
	defer context.AfterFunc(ctx, l.Release)()
	if err := h.Serve(l); ctx.Err() == nil {
		return err
	}
	return nil
}

// serveFormer listens for as long as the engine tries a call again.
func (h handler) serveFormer(ctx context.Context, path string) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	l, err := socket.Listen(path)
	if err == nil {
		h.driver.log.Info("answering the calls that were made during the upgrade")
		err = errors.Join(h.serve(ctx, l), os.Remove(filepath.Dir(path)))
	}
	if err != nil {
		h.driver.log.WithError(err).Debug("calls that were made during the upgrade may be lost")
	}
}

func (h handler) serveAlias(ctx context.Context, path string) {
	for said := (job.Once{}); ctx.Err() == nil; job.Sleep(ctx, time.Second) {
		l, err := socket.Listen(path)
		if err == nil {
			err = h.serve(ctx, l)
		}
		if said.IsNews(err) {
			h.driver.log.Errorf("only the tagged driver name leads to this plugin for now: %v", err)
		}
	}
}
