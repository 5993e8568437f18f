package plugin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/systemd/watchdog"
)

// Serve answers requests and samples the host until it is told to stop. It listens before
// it loads anything, because dockerd dials half a second after the start.
func (d *Driver) Serve(running context.Context) error {
	const (
		lastSampleTime = 3 * time.Second
		closingTime    = 5 * time.Second
	)
	main, err := takeSocket(d.cfg.Socket)
	if err != nil {
		return err
	}
	d.log.WithField("socket", d.cfg.Socket).Info("listening")
	go watchdog.Notify(running, func() bool { return watchdog.Reaches(d.cfg.Socket) }) // Under systemd, Docker waits for this.

	// A call that meets a closing connection is sent again without its body, and so fails. So for a
	// moment each reply has dockerd close its own, and the sockets still take new ones.
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	defer context.AfterFunc(running, func() {
		d.draining.Store(true)
		time.AfterFunc(drainTime, stop)
	})()
	var wg sync.WaitGroup
	managed := d.cfg.Deployment == api.ManagedPlugin
	named := newHandler(d, managed)
	if managed {
		wg.Go(func() { newHandler(d, false).serveAlias(ctx, d.cfg.Alias) })
	}
	if d.cfg.Former != "" {
		wg.Go(func() { named.serveFormer(ctx, d.cfg.Former) })
	}
	if d.cfg.Deployment.SeesHostFiles() {
		go d.followFiles(ctx)
	}
	sampled := start(func() { d.sampler.run(ctx) })
	err = named.serve(ctx, main)
	stop()
	close(d.activity.stopping)
	wg.Wait()

	// Meanwhile, connections that dockerd has kept are still served. Replies matter
	// more than a last sample, and dockerd kills us after ten seconds.
	sampled(lastSampleTime)
	closed := start(d.Close)
	closed(closingTime)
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

// serveFormer listens for as long as dockerd tries a call again.
func (h handler) serveFormer(ctx context.Context, path string) {
	const retryWindow = 30 * time.Second // dockerd tries a call again for 15 s, and may begin late.
	ctx, cancel := context.WithTimeout(ctx, retryWindow)
	defer cancel()
	l, err := takeSocket(path)
	if err == nil {
		h.driver.log.Info("answering the calls that were made during the upgrade")
		err = errors.Join(h.serve(ctx, l), os.Remove(filepath.Dir(path)))
	}
	if err != nil {
		h.driver.log.WithError(err).Debug("calls that were made during the upgrade may be lost")
	}
}

func (h handler) serveAlias(ctx context.Context, path string) {
	const retryAfter = time.Second
	for said := (job.Once{}); ctx.Err() == nil; job.Sleep(ctx, retryAfter) {
		l, err := takeSocket(path)
		if err == nil {
			err = h.serve(ctx, l)
		}
		if said.IsNews(err) {
			h.driver.log.Errorf("only the tagged driver name leads to this plugin for now: %v", err)
		}
	}
}
