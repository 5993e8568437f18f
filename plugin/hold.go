package plugin

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
)

const (
	// longestHold ends the wait for an upgrade that was killed.
	longestHold = 2 * time.Minute
	holdPoll    = 100 * time.Millisecond
)

// takeSocket takes one of the driver's sockets, from Hold too.
func takeSocket(path string) (*socket.Listener, error) {
	if socket.IsLink(path) {
		_ = os.Remove(path) // Listen says what fails.
	}
	return socket.Listen(path)
}

// Hold keeps the engine's calls waiting while a driver is replaced. Whenever nothing is at path, it puts a link there to
// a socket of its own, and it passes each call on once a driver has taken the path back.
func Hold(ctx context.Context, path, own string) error {
	l, err := socket.Listen(own)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: holding(path)}
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.Serve(l) }()

	ctx, cancel := context.WithTimeout(ctx, longestHold)
	defer cancel()
	link, _ := filepath.Rel(filepath.Dir(path), own) // The engine knows this directory by another name.
	wasFree := false                                 // It may be free for a moment as a driver takes it.
	job.Poll(ctx, holdPoll, func() {
		_, err := os.Lstat(path)
		free := errors.Is(err, fs.ErrNotExist)
		if free && wasFree && os.MkdirAll(filepath.Dir(path), 0o755) == nil {
			_ = os.Symlink(link, path)
		}
		wasFree = free
	})

	if socket.IsLink(path) {
		_ = os.Remove(path)
	}
	last, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	defer l.Release()
	return errors.Join(server.Shutdown(last), server.Close())
}

func holding(path string) http.HandlerFunc {
	unavailable := func(w http.ResponseWriter, _ *http.Request, _ error) {
		reply(w, http.StatusInternalServerError, api.Refusal{Message: api.Refuse(api.Unavailable, "the driver is being replaced; if that lasts, run 'safe-ipam install'").Tagged()})
	}
	driver := NewClient(path).Proxy(unavailable)
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := readBody(w, r) // Only after that is it noticed if the engine gives up.
		if err != nil || r.URL.Path != "/Plugin.Activate" && !strings.HasPrefix(r.URL.Path, "/IpamDriver.") {
			unavailable(w, r, err)
			return
		}
		for r.Context().Err() == nil {
			if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				break
			}
			job.Sleep(r.Context(), holdPoll)
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		driver.ServeHTTP(w, r)
	}
}
