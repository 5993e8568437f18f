// Package wrap is a Docker-in-Docker entrypoint. It runs dockerd with the driver, the agent
// and the guard in place from the first request.
package wrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"safe-ipam/internal/control"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

// Options say what to run.
type Options struct {
	// Command is dockerd, or a program that passes its last arguments on to dockerd.
	Command          []string
	Socket, StateDir string
	Settings         settings.Raw
	Engine           engine.Target
	// Notef says one line to whoever reads the container's log.
	Notef func(format string, args ...any)
}

// Run returns the command's exit status, or an error if it could not be protected.
func Run(opts Options) (status int, _ error) {
	for _, name := range settings.AllNames() {
		if err := name.Check(opts.Settings[name]); err != nil {
			return 0, err
		}
	}
	if _, err := exec.LookPath(opts.Command[0]); err != nil {
		return 0, fmt.Errorf("%w; give dockerd, or the image's own entrypoint, after --", err)
	}
	config := dockerd.ReadConfig(dockerd.ParseFlags(opts.Command[1:]), "")
	flags, socket, err := guardFlags(config)
	if err != nil {
		return 0, err
	}

	family := newFamily(opts.Notef)
	defer family.end()
	if err := opts.startHelper(family, opts.Socket, socket, "serve", "--state-dir", opts.StateDir); err != nil {
		return 0, err
	}
	driver := control.New(opts.Socket)
	defer driver.Close()
	pools, err := poolFlags(config, driver, opts.Notef)
	if err == nil {
		err = opts.startHelper(family, engine.SocketOf(engine.HostAgentName), socket, "agent")
	}
	if err != nil {
		return 0, err
	}

	flags = append(flags, pools...)
	opts.Notef("running %s with %s", opts.Command[0], strings.Join(append(slices.Clip(flags), "added"), " "))
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	var unguarded atomic.Bool
	status, err = family.run(slices.Concat(opts.Command, flags), func(command *os.Process) {
		if !isGuarded(ctx, opts.Engine.At(socket)) {
			unguarded.Store(true)
			_ = command.Signal(syscall.SIGTERM)
		}
	}, func(sig os.Signal) {
		if sig == syscall.SIGHUP && len(config.InFile(dockerd.Authorizers)) == 0 {
			opts.Notef("a reload makes dockerd drop the guard, which it has as a flag; restart it, or name %s under %s in %s", engine.HostAgentName, dockerd.Authorizers, config.Path)
		}
	})
	if unguarded.Load() {
		return 0, fmt.Errorf("%s started dockerd without the added flags, so it was stopped; have it pass its arguments on, as with \"$@\"", opts.Command[0])
	}
	return status, err
}

// startHelper runs one of this program's own commands, and waits until it listens.
func (opts Options) startHelper(f *family, listensAt, engineSocket string, args ...string) error {
	listening := func() bool {
		client, err := control.Dial(listensAt)
		if err == nil {
			client.Close()
		}
		return err == nil
	}
	if listening() {
		return fmt.Errorf("another safe-ipam is listening on %s; wrap starts its own, so stop that one", listensAt)
	}
	// A CI job's DOCKER_ variables are for its client, and may lead to another engine.
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "DOCKER_") })
	for name, value := range opts.Settings {
		env = append(env, string(name)+"="+value)
	}
	return f.startHelper(append(args, "--socket", opts.Socket), append(env, "DOCKER_HOST=unix://"+engineSocket), listening)
}

// isGuarded waits for the engine, and reports false only if it answers without the guard.
func isGuarded(ctx context.Context, target engine.Target) bool {
	direct := target.Direct()
	defer direct.Close()
	for ; ctx.Err() == nil; job.Sleep(ctx, 200*time.Millisecond) {
		if p := direct.Probe(ctx); p.Passage == engine.Guarded || p.Passage == engine.Unguarded {
			return p.Passage == engine.Guarded
		}
	}
	return true
}

var errInterrupted = errors.New("a signal came before dockerd was started")
