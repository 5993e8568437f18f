package plugin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/coreos/go-systemd/daemon"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/service"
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
func Serve(ctx context.Context, svc *service.Service, sockets Sockets, log logrus.FieldLogger) error {
	main, err := socket.Listen(sockets.Main)
	if err != nil {
		return err
	}
	log.WithField("socket", sockets.Main).Info("listening")
	_, _ = daemon.SdNotify(false, "READY=1") // Under systemd, Docker waits for this.
	s := newServer(svc, log)
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	var wg sync.WaitGroup
	if sockets.Alias != "" {
		wg.Go(func() { s.serveAlias(ctx, sockets.Alias) })
	}
	named := s.forName(sockets.Alias != "")
	if sockets.Former != "" {
		wg.Go(func() { named.serveFormer(ctx, sockets.Former) })
	}
	sampled := make(chan struct{})
	go func() {
		defer close(sampled)
		svc.Sample(ctx)
	}()
	err = named.serve(ctx, main)
	stop()
	wg.Wait()

	finished := make(chan struct{})
	go func() {
		defer close(finished)
		// Meanwhile, connections that the engine has kept are still served.
		select {
		case <-sampled:
		case <-time.After(3 * time.Second): // Replies matter more than a last sample.
		}
		s.working.Lock()
		defer s.working.Unlock()
		svc.Close()
	}()
	select {
	case <-finished:
	case <-time.After(5 * time.Second): // The engine kills us after ten.
	}
	return err
}

func (s *server) serve(ctx context.Context, l *socket.Listener) error {
	defer l.Release()
	defer context.AfterFunc(ctx, l.Release)()
	if err := s.Serve(l); ctx.Err() == nil {
		return err
	}
	return nil
}

// serveFormer listens for as long as the engine tries a call again.
func (s *server) serveFormer(ctx context.Context, path string) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	l, err := socket.Listen(path)
	if err == nil {
		s.log.Info("answering the calls that were made during the upgrade")
		err = errors.Join(s.serve(ctx, l), os.Remove(filepath.Dir(path)))
	}
	if err != nil {
		s.log.WithError(err).Debug("calls that were made during the upgrade may be lost")
	}
}

func (s *server) serveAlias(ctx context.Context, path string) {
	var last string
	for ctx.Err() == nil {
		l, err := socket.Listen(path)
		if err == nil {
			err = s.serve(ctx, l)
		}
		if err != nil && err.Error() != last {
			last = err.Error()
			s.log.Errorf("only the tagged driver name leads to this plugin for now: %v", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}
