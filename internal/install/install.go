// Package install makes the driver and the agent managed plugins, through the Engine
// API alone. It may be killed at any step, and is finished by running it again.
package install

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/socket"
)

// Options say what to install.
type Options struct {
	Engine engine.Target
	// Binary is the path of the program that the plugins run.
	Binary string
	// Socket is the driver's bare one, for changing settings with no restart.
	Socket string
	// Settings holds those that were given. The others stay as they are.
	Settings settings.Raw
	NoAgent  bool
	// Waiting is called if another run has to end first.
	Waiting func()
}

// An Action is what was done to a plugin.
type Action string

// The actions.
const (
	Unchanged Action = "unchanged"
	Installed Action = "installed"
	Replaced  Action = "replaced"
	Enabled   Action = "enabled"
	Removed   Action = "removed"
	Absent    Action = "absent"
)

// An Outcome is what became of one plugin.
type Outcome struct {
	Name   string `json:"name"`
	Action Action `json:"action"`
	// Grants lists what the plugin may use.
	Grants []string `json:"grants,omitempty"`
	// Problem says why it does not do its work, if it does not.
	Problem string `json:"problem,omitempty"`
}

func (o Outcome) changed() bool { return o.Action != Unchanged && o.Action != Absent }

// A Result is the outcome of an install or an uninstall.
type Result struct {
	Changed bool    `json:"changed"`
	Driver  Outcome `json:"driver"`
	Agent   Outcome `json:"agent"`
	// Guard is there if an upgrade has turned it off. Its problem is why it is still so.
	Guard *Outcome `json:"guard,omitempty"`
	// Set holds the given settings, if they were changed with no restart.
	Set []settings.Value `json:"set,omitempty"`
}

type installer struct {
	Options
	docker *engine.Engine
	arch   string
}

// begin connects, and waits for its turn. End gives it up.
func begin(ctx context.Context, opts Options) (_ *installer, end func(), _ error) {
	opts.Engine.Anywhere = true
	docker, err := engine.Connect(ctx, opts.Engine)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot reach Docker: %w", err)
	}
	id, arch, err := docker.Identity(ctx)
	var unlock func()
	if err == nil {
		// Runs from different machines do not see the lock. They go by plugins' ids, and try again.
		unlock, err = socket.Lock(ctx, fmt.Sprintf("safe-ipam-install-%.8x", sha256.Sum256([]byte(id))), opts.Waiting)
	}
	if err != nil {
		docker.Close()
		return nil, nil, err
	}
	docker.DismissCourier(ctx)
	return &installer{opts, docker, arch}, func() { unlock(); docker.Close() }, nil
}

// Install makes the plugins match this binary and the given settings, and changes
// nothing else. An agent that cannot run is no error: see Outcome.Problem.
func Install(ctx context.Context, opts Options) (r Result, err error) {
	for _, name := range settings.AllNames() {
		if err := name.Check(opts.Settings[name]); err != nil {
			return r, fmt.Errorf("%w; nothing was changed", err)
		}
	}
	in, end, err := begin(ctx, opts)
	if err != nil {
		return r, err
	}
	defer end()
	binary, err := readBinary(opts.Binary, in.arch)
	if err != nil {
		return r, err
	}
	// From here Ctrl-C would leave the driver off, and the rest takes seconds.
	ctx = context.WithoutCancel(ctx)

	driver, agent := driverPart(binary), agentPart(binary, in.agentSocket(ctx))
	r.Driver.Name, r.Agent.Name = driver.name, agent.name
	if err := in.putInPlace(ctx, driver, agent, nil, &r); err != nil {
		return r, err
	}
	if err := in.applySettings(ctx, driver, agent, &r); err != nil {
		return r, err
	}
	r.Changed = r.Driver.changed() || r.Agent.changed() || r.Set != nil || r.Guard != nil && r.Guard.changed()
	return r, nil
}

// putInPlace makes both plugins as they should be, and anew if that is how to change a stale setting.
func (in *installer) putInPlace(ctx context.Context, driver, agent part, stale []settings.Name, r *Result) error {
	renewAgent := slices.ContainsFunc(stale, func(name settings.Name) bool { return slices.Contains(agent.settings, name) })
	pause, err := in.mustPause(ctx, agent, renewAgent)
	if err != nil {
		return err
	}
	action, err := in.converge(ctx, driver, len(stale) > 0)
	if r.Driver.note(action); errors.Is(err, errTooNew) {
		return err
	}
	if err != nil {
		return fmt.Errorf("%w; the settings and the state are safe on the engine, and 'safe-ipam install' goes on from here", err)
	}
	if in.NoAgent {
		r.Agent.Action, err = in.remove(ctx, agent.name)
		return err
	}
	if pause {
		if err := in.pause(ctx); err != nil {
			return err
		}
	}
	action, err = in.converge(ctx, agent, renewAgent)
	r.Agent.note(action)
	in.resume(ctx, r)
	r.Agent.Grants = []string{
		"the Engine API, which is as good as root, through the directory " + agent.spec.Sources["engine"],
		"the driver's socket",
		"the host's network and CAP_NET_ADMIN, to read routes and connections, and for the guard to steer",
	}
	if err == nil {
		err = in.awaitAgent(agent)
	}
	if r.Agent.Problem = ""; err != nil {
		r.Agent.Problem = err.Error()
	}
	return nil
}

func (o *Outcome) note(action Action) {
	if o.Action == "" || action != Unchanged {
		o.Action = action
	}
}

// agentSocket returns the engine's socket as the engine's own machine names it.
func (in *installer) agentSocket(ctx context.Context) string {
	const usual = "/run/docker.sock"
	if standing, _ := in.docker.Standing(ctx); standing.Confinement == "Docker Desktop" {
		return usual
	}
	return cmp.Or(in.Engine.Socket(), usual)
}

// awaitAgent waits until the agent has reached both the engine and the driver. That
// can be seen only from the engine's own machine.
func (in *installer) awaitAgent(agent part) error {
	socket := in.Engine.Socket()
	if socket == "" || path.Dir(socket) != agent.spec.Sources["engine"] {
		return nil
	}
	door := control.New(api.DoorBeside(socket)).Within(5 * time.Second)
	defer door.Close()
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(100 * time.Millisecond) {
		status, err := door.Sampled()
		if err == nil && !status.Agent {
			err = control.RemoteError("the driver has not heard from it")
		}
		switch {
		case err == nil:
			return nil
		case time.Now().Before(deadline):
		case errors.As(err, new(control.RemoteError)):
			return fmt.Errorf("it runs, but %w; Docker's log has its reason", err)
		default:
			return fmt.Errorf("it runs, but does not answer beside %s, so it may not see that socket: that takes a directory that holds the socket itself, "+
				"and not a mount of it; Docker's log has its reason", socket)
		}
	}
}
