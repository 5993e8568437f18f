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
	"slices"
	"strings"
	"time"

	protocol "github.com/docker/go-plugins-helpers/ipam"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/job"
	"safe-ipam/internal/socket"
	"safe-ipam/ipam/codes"
)

// dockerd tries for 15 s to reach a driver that is not there. The wait is too short for a slow upgrade, and
// at its start, where it does so for one container after another, far too long. So at those times another process
// holds the driver's socket: it puts a link there to one of its own, which a driver replaces as it starts.

const (
	// holdPoll is how often the holder looks whether the driver is back.
	holdPoll = 100 * time.Millisecond
	// longestUpgrade ends the hold for an upgrade that has been killed.
	longestUpgrade = 2 * time.Minute
	// lastCallsTime is left to the calls that are being passed on when a hold ends.
	lastCallsTime = 5 * time.Second
)

func release(path string) {
	if client.IsHeld(path) {
		_ = os.Remove(path) // Whoever wants the path says what fails.
	}
}

// takeSocket listens at one of the driver's own paths.
func takeSocket(path string) (*socket.Listener, error) {
	release(path)
	return socket.Listen(path)
}

// HoldForUpgrade keeps the calls to the bare name's socket, and to the socket of the plugin that is replaced,
// waiting until a driver has them again.
func HoldForUpgrade(ctx context.Context, alias, former string) error {
	ctx, cancel := context.WithTimeout(ctx, longestUpgrade)
	defer cancel()
	dir := filepath.Dir(alias)
	defer func() { _ = os.Remove(filepath.Dir(former)) }() // The new driver may be using it.
	tagged := job.Go(func() (api.None, error) { return api.None{}, hold(ctx, former, dir, "tagged", passOn(former)) })
	return errors.Join(hold(ctx, alias, dir, "bare", passOn(alias)), (<-tagged).Err)
}

// HoldForStart refuses the calls to the bare name's socket at once, while dockerd starts and has no managed driver running.
func HoldForStart(ctx context.Context, alias string) error {
	dir, driver := filepath.Dir(alias), passOn(alias)
	return hold(ctx, alias, dir, "start", func(w http.ResponseWriter, r *http.Request) {
		managed, _ := filepath.Glob(filepath.Join(dir, "*", filepath.Base(alias)))
		switch {
		case slices.ContainsFunc(managed, socket.IsLive):
			driver(w, r)
		case r.URL.Path == "/Plugin.Activate":
			reply(w, http.StatusOK, struct{ Implements []string }{[]string{"IpamDriver"}})
		case r.URL.Path == capabilitiesPath:
			reply(w, http.StatusOK, protocol.CapabilitiesResponse{})
		case r.URL.Path == addressSpacesPath:
			reply(w, http.StatusOK, addressSpaces())
		default:
			refuseAsAway(w, r, nil)
		}
	})
}

// hold answers at path whenever nothing else does, until ctx ends.
func hold(ctx context.Context, path, pluginDir, name string, handler http.HandlerFunc) error {
	own := filepath.Join(pluginDir, client.HeldDir, name)
	l, err := socket.Listen(own)
	if err != nil {
		return err
	}
	defer func() {
		l.Release()
		_ = os.Remove(filepath.Dir(own))
	}()
	server := &http.Server{Handler: handler}
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.Serve(l) }()

	link, _ := filepath.Rel(filepath.Dir(path), own) // dockerd may know the directory by another name.
	free := 0
	job.Poll(ctx, holdPoll, func() {
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			free = 0
		} else if free++; free > 1 && os.MkdirAll(filepath.Dir(path), 0o700) == nil { // It is free for a moment as a driver takes it.
			_ = os.Symlink(link, path)
		}
	})

	if now, _ := os.Readlink(path); now == link {
		release(path)
	}
	last, cancel := context.WithTimeout(context.Background(), lastCallsTime)
	defer cancel()
	return errors.Join(server.Shutdown(last), server.Close())
}

func refuseAsAway(w http.ResponseWriter, _ *http.Request, _ error) {
	refusal := codes.Refuse(codes.Unavailable,
		"the driver is away, and is being put back; try again, and if that fails run 'sudo safe-ipam install'")
	reply(w, http.StatusInternalServerError, codes.Refusal{Code: refusal.Code, Message: refusal.Tagged()})
}

// passOn gives each of dockerd's calls to the next driver that listens at path.
func passOn(path string) http.HandlerFunc {
	driver := client.New(path).Proxy(refuseAsAway)
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := readBody(w, r) // Only after that is it noticed if dockerd gives up.
		if err != nil || r.URL.Path != "/Plugin.Activate" && !strings.HasPrefix(r.URL.Path, "/IpamDriver.") {
			refuseAsAway(w, r, err)
			return
		}
		for r.Context().Err() == nil && (client.IsHeld(path) || !socket.IsLive(path)) {
			job.Sleep(r.Context(), holdPoll)
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		driver.ServeHTTP(w, r)
	}
}
