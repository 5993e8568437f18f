// Package install installs the driver and the agent, and turns the guard on and off. The driver is a managed
// plugin, and so is the agent unless it can be a service of the host. Plugins take only the Engine API.
// It may be killed at any step, and is finished by running it again.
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

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/systemd"
	"safe-ipam/ipam/codes"
)

// Options say what to install.
type Options struct {
	Engine docker.Target
	// Binary is the path of the program to install, if it is not this one.
	Binary string
	// Socket is the driver's bare one, for changing settings with no restart.
	Socket string
	// Settings holds the settings that were given. The others stay as they are.
	Settings settings.Raw
	NoAgent  bool
	// KeepDriver has Uninstall remove only the agent.
	KeepDriver bool
	// OnlyUpgrade installs nothing that is not in use already, as suits a package's upgrade.
	OnlyUpgrade bool
	// Progress is told what the work has come to, or what it waits for.
	Progress func(doing string)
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

func (o Outcome) changed() bool { return o.Action != "" && o.Action != Unchanged && o.Action != Absent }

// A Result is the outcome of an install or an uninstall.
type Result struct {
	Changed bool    `json:"changed"`
	Driver  Outcome `json:"driver"`
	Agent   Outcome `json:"agent"`
	// Guard is there if an upgrade has moved it, or turned it off. Its problem is why that is not finished.
	Guard *Outcome `json:"guard,omitempty"`
	// Set holds the given settings, if they were changed with no restart.
	Set []settings.Value `json:"set,omitempty"`
}

type installer struct {
	Options
	docker *docker.Client
	info   docker.Info
	// services is as of readServices.
	services systemd.Services
}

// begin connects, and waits for its turn. End gives it up.
func begin(ctx context.Context, opts Options) (_ *installer, end func(), _ error) {
	opts.Engine.Anywhere = true
	engine, err := docker.Connect(ctx, opts.Engine)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot reach Docker: %w", err)
	}
	info, err := engine.Info(ctx)
	var unlock func()
	if err == nil {
		// Runs from different machines do not see the lock. They go by plugins' ids, and try again.
		lock := socket.Lock{Name: fmt.Sprintf("safe-ipam-install-%.8x", sha256.Sum256([]byte(info.ID))), Engine: opts.Engine.Socket()}
		unlock, err = lock.Take(ctx, func() { opts.Progress("waiting for another install to end") })
	}
	if err != nil {
		engine.Close()
		return nil, nil, err
	}
	return &installer{Options: opts, docker: engine, info: info}, func() {
		engine.RemoveReader(context.WithoutCancel(ctx))
		unlock()
		engine.Close()
	}, nil
}

// Run makes the driver and the agent match this binary and the given settings, and changes
// nothing else. An agent that cannot run is no error: see Outcome.Problem.
func Run(ctx context.Context, opts Options) (r Result, err error) {
	err = opts.Settings.Check()
	if err == nil && opts.Engine.Elsewhere() == nil {
		err = site.Check(opts.Settings[settings.ExcludeFrom])
	}
	if err != nil {
		return r, fmt.Errorf("%w; nothing was changed", err)
	}
	in, end, err := begin(ctx, opts)
	if err != nil {
		return r, err
	}
	defer end()
	if err := in.readServices(ctx); err != nil {
		return r, err
	}
	binary, err := in.readBinary(ctx)
	if err != nil {
		return r, err
	}
	// From here Ctrl-C would leave the driver off, and the rest takes seconds.
	ctx = context.WithoutCancel(ctx)
	driver := driverSpec(binary)
	agent := agentSpec(binary, in.engineSocket())
	r.Driver = Outcome{Name: driver.name, Action: Unchanged}
	r.Agent = Outcome{Name: agent.name, Action: Unchanged}
	if in.OnlyUpgrade {
		err = in.upgradeService(ctx, driver, agent, &r)
	} else {
		err = in.install(ctx, driver, agent, &r)
	}
	guardChanged := r.Guard != nil && r.Guard.changed()
	r.Changed = r.Changed || r.Driver.changed() || r.Agent.changed() || guardChanged
	return r, err
}

func (in *installer) install(ctx context.Context, driver, agent spec, r *Result) error {
	if err := in.putInPlace(ctx, driver, agent, nil, r); err != nil {
		return err
	}
	// Settings that the driver cannot be told take new plugins.
	stale, err := in.applySettings(ctx, driver, r)
	if stale != nil {
		err = in.putInPlace(ctx, driver, agent, stale, r)
	}
	return err
}

func (in *installer) engineSocket() string {
	if socket := in.Engine.Socket(); socket != "" && in.info.Confinement() != docker.Desktop {
		return socket
	}
	return "/run/docker.sock"
}

// putInPlace makes the driver and the agent as they should be, and a plugin anew if it has a stale setting.
func (in *installer) putInPlace(ctx context.Context, driver, agent spec, stale []settings.Name, r *Result) (err error) {
	renewAgent := slices.ContainsFunc(stale, func(name settings.Name) bool { return slices.Contains(agent.settings, name) })
	deployment := in.wantedDeployment(ctx)
	var pause bool
	switch {
	case in.NoAgent:
		err = in.mayRemoveAgent(ctx)
	case deployment == api.Service:
		err = mayRunService(agent.binary)
	default:
		pause, err = in.mustPause(ctx, agent, renewAgent)
	}
	if err == nil {
		err = in.converge(ctx, driver, len(stale) > 0, &r.Driver)
	}
	switch {
	case err != nil:
		return err
	case in.NoAgent:
		r.Agent, err = in.removeAgent(ctx)
		return err
	case deployment == api.Service:
		err = in.runService(ctx, agent, r)
	default:
		err = in.runManagedAgent(ctx, agent, pause, renewAgent, r)
	}
	if err == nil && agent.engineSocket == in.Engine.Socket() { // The agent's socket can be seen only from dockerd's own machine.
		err = awaitAgent(ctx, agent.engineSocket)
	}
	r.Agent.Problem = ""
	if err != nil {
		r.Agent.Problem = err.Error()
	}
	return nil
}

func (in *installer) runManagedAgent(ctx context.Context, agent spec, pause, renew bool, r *Result) (err error) {
	r.Agent.Grants = []string{
		"the Engine API, which is as good as root, through the directory " + path.Dir(agent.engineSocket),
		"the driver's socket",
		"the host's network and CAP_NET_ADMIN, to read routes and connections, and for the guard to steer",
	}
	if pause {
		err = in.pause(ctx)
	}
	if err == nil {
		err = in.converge(ctx, agent, renew, &r.Agent)
	}
	if d, found := in.localDaemon(); found && d.Paused() {
		r.Guard = in.resume(ctx, d)
	}
	return err
}

// awaitAgent waits until the agent has reached both dockerd and the driver.
func awaitAgent(ctx context.Context, engineSocket string) error {
	const (
		callTimeout = 5 * time.Second
		patience    = 20 * time.Second // The agent first has to prove that dockerd uses this driver.
		pause       = 100 * time.Millisecond
	)
	agent := client.New(api.AgentSocket(engineSocket)).Within(callTimeout)
	defer agent.Close()
	return retry.Do(ctx, retry.WithMaxDuration(patience, retry.NewConstant(pause)), func(context.Context) error {
		switch status, err := client.Call(ctx, agent, api.SampledMethod, api.None{}); {
		case err == nil && status.Agent:
			return nil
		case err == nil || errors.As(err, new(codes.Refusal)):
			return retry.RetryableError(fmt.Errorf("it runs, but %w; its log has the reason",
				cmp.Or(err, errors.New("the driver has not heard from it"))))
		}
		return retry.RetryableError(fmt.Errorf("it runs, but does not answer beside %s, so it may not see that socket: "+
			"that takes a directory that holds the socket itself, "+
			"and not a mount of it; its log has the reason", engineSocket))
	})
}

// Survey returns what Run would do to the driver and the agent, apart from their settings.
func Survey(ctx context.Context, engine *docker.Client) (r Result, _ error) {
	in := &installer{Options: Options{Engine: engine.Target}, docker: engine}
	if err := in.readServices(ctx); err != nil {
		return r, err
	}
	binary, err := in.readBinary(ctx)
	if err != nil {
		return r, err
	}
	for outcome, s := range map[*Outcome]spec{&r.Driver: driverSpec(binary), &r.Agent: agentSpec(binary, in.engineSocket())} {
		found, err := in.find(ctx, s.name)
		if err != nil {
			return r, err
		}
		*outcome = Outcome{Name: s.name, Action: s.plan(found, false)}
		if outcome.Action == Unchanged && (found.backup != nil || found.trial != nil) {
			outcome.Action = Replaced // An upgrade was killed at its end.
		}
	}
	if in.wantedDeployment(ctx) == api.Service {
		r.Agent.Name = systemd.AgentUnit
		switch {
		case in.services.AgentRuns(binary):
			r.Agent.Action = Unchanged
		case in.services.HasAgent() || r.Agent.Action != Installed:
			r.Agent.Action = Replaced
		}
	}
	r.Changed = r.Driver.changed() || r.Agent.changed()
	return r, nil
}
