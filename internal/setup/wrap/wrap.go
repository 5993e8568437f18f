// Package wrap is a Docker-in-Docker entrypoint. It runs dockerd with the driver, the agent
// and the guard in place from the first request.
package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/plugin"
)

// Options say what to run.
type Options struct {
	// Command is dockerd, or a program that passes its last arguments on to dockerd.
	Command          []string
	Socket, StateDir string
	Settings         settings.Raw
	Engine           docker.Target
	// Notef says one line to whoever reads the container's log.
	Notef func(format string, args ...any)
}

// Run returns the command's exit status, or an error if it could not be protected.
func Run(opts Options) (status int, _ error) {
	if err := opts.Settings.Check(); err != nil {
		return 0, err
	}
	if _, err := exec.LookPath(opts.Command[0]); err != nil {
		return 0, fmt.Errorf("%w; give dockerd, or the image's own entrypoint, after --", err)
	}
	config := dockerd.ReadConfig(dockerd.ParseFlags(opts.Command[1:]), "")
	flags, socket, err := guardFlags(config)
	if err != nil {
		return 0, err
	}

	children := newSupervisor(opts.Notef)
	defer children.end()
	if err := opts.startHelper(children, opts.Socket, socket, "serve", "--state-dir", opts.StateDir); err != nil {
		return 0, err
	}
	driver := plugin.NewClient(opts.Socket)
	defer driver.Close()
	pools, err := poolFlags(config, driver, opts.Notef)
	if err == nil {
		err = opts.startHelper(children, docker.SocketOf(docker.HostAgentName), socket, "agent")
	}
	if err != nil {
		return 0, err
	}

	flags = append(flags, pools...)
	opts.Notef("running %s with %s", opts.Command[0], strings.Join(append(slices.Clip(flags), "added"), " "))
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	var unguarded atomic.Bool
	status, err = children.run(slices.Concat(opts.Command, flags), func(command *os.Process) {
		if !isGuarded(ctx, opts.Engine.At(socket)) {
			unguarded.Store(true)
			_ = command.Signal(syscall.SIGTERM)
		}
	}, func(sig os.Signal) {
		if sig == syscall.SIGHUP && len(config.InFile(dockerd.Authorizers)) == 0 {
			opts.Notef("a reload makes dockerd drop the guard, which it has as a flag; restart it, or name %s under %s in %s", docker.HostAgentName, dockerd.Authorizers, config.Path)
		}
	})
	if unguarded.Load() {
		return 0, fmt.Errorf("%s started dockerd without the added flags, so it was stopped; have it pass its arguments on, as with \"$@\"", opts.Command[0])
	}
	return status, err
}

// startHelper runs one of this program's own commands, and waits until it listens.
func (opts Options) startHelper(s *supervisor, listensAt, engineSocket string, args ...string) error {
	listening := func() bool {
		client, err := plugin.Dial(listensAt)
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
	return s.startHelper(append(args, "--socket", opts.Socket), append(env, "DOCKER_HOST=unix://"+engineSocket), listening)
}

// isGuarded waits for the engine, and reports false only if it answers without the guard.
func isGuarded(ctx context.Context, target docker.Target) bool {
	for ; ctx.Err() == nil; job.Sleep(ctx, 200*time.Millisecond) {
		if p := docker.ProbeGuard(ctx, target); p.State == docker.Guarded || p.State == docker.Unguarded {
			return p.State == docker.Guarded
		}
	}
	return true
}

// dockerd does not start with a setting that is both a flag and in its file, so nothing is
// added that either has.

// guardFlags returns the flags that put the guard in force, and the socket at which the agent
// will find the engine.
func guardFlags(c dockerd.Config) (flags []string, socket string, _ error) {
	switch {
	case c.FileErr != nil:
		return nil, "", c.FileErr
	case c.Guard() != "":
	case c.File.Has(string(dockerd.Authorizers)):
		return nil, "", fmt.Errorf("%s sets %s, so the guard cannot be added as a flag; add %q to that list", c.Path, dockerd.Authorizers, docker.HostAgentName)
	default:
		flags = append(flags, "--"+dockerd.Authorizers.Flag()+"="+docker.HostAgentName)
	}
	if sockets := c.Sockets(); len(sockets) > 0 {
		return flags, sockets[0], nil
	}
	host := "unix://" + docker.DefaultSocket
	if c.File.Has(string(dockerd.Hosts)) {
		return nil, "", fmt.Errorf("the agent needs a Unix socket of the engine's; add %q to %s in %s", host, dockerd.Hosts, c.Path)
	}
	return append(flags, "--host="+host), docker.DefaultSocket, nil
}

// poolFlags returns the flags that give docker0 and the built-in driver safe ranges.
func poolFlags(c dockerd.Config, driver api.Advisor, notef func(string, ...any)) ([]string, error) {
	status, err := driver.Status()
	if problem := cmp.Or(status.BadSetting, status.BadState); err != nil || problem != "" {
		return nil, cmp.Or(err, errors.New(problem))
	}
	for _, value := range c.Values(dockerd.BIP) {
		if bip, malformed := netip.ParsePrefix(value); malformed == nil { // Else dockerd says so itself.
			if err := checkBIP(bip, driver); err != nil {
				return nil, err
			}
		}
	}
	hasBIP := slices.ContainsFunc([]dockerd.Setting{dockerd.BIP, dockerd.Bridge, dockerd.FixedCIDR, dockerd.DefaultGateway}, c.Has)
	if hasBIP && c.Has(dockerd.Pools) {
		return nil, nil
	}
	chosen, verdict, err := dockerd.Choose(driver)
	if err != nil || !verdict.Accepted {
		return nil, cmp.Or(err, errors.New(verdict.Refusal))
	}
	// A setting that has docker0's usual address means docker0, unless that address is the uplink's.
	if usual := dockerd.BuiltInBIP(); (len(c.File.Mentioning(usual.Addr())) > 0 || c.Flags.Mentioning(usual.Addr()) != "") && checkBIP(usual, driver) == nil {
		chosen.BIP = usual
	}
	for _, warning := range verdict.Warnings {
		notef("%s", warning)
	}
	if hasBIP {
		chosen.BIP = netip.Prefix{}
	}
	if c.Has(dockerd.Pools) {
		chosen.Pools = nil
	}
	return chosen.Flags(), nil
}

// checkBIP judges a subnet that is given for docker0, which no guard gets to see.
func checkBIP(bip netip.Prefix, driver api.Advisor) error {
	verdicts, err := driver.Check([]api.Pin{{Subnet: bip.Masked().String(), Bridges: []string{"docker0"}, Fixed: []netip.Addr{bip.Addr()}}})
	if err != nil || verdicts[0].Accepted {
		return err
	}
	return fmt.Errorf("bip %s is harmful: subnet %s %s; leave it out, and a safe one is chosen", bip, bip.Masked(), cmp.Or(verdicts[0].Cause, verdicts[0].Refusal))
}

// A supervisor runs this process's children. As a container's first process it inherits orphans too,
// such as containerd's shims, so it waits for any child, and os/exec's Wait is of no use.
// One goroutine uses it.
type supervisor struct {
	notef           func(string, ...any)
	exited, signals chan os.Signal
	helpers         []*helper
}

// A helper is the driver or the agent.
type helper struct {
	args, env []string
	process   *os.Process
	started   time.Time
}

func newSupervisor(notef func(string, ...any)) *supervisor {
	runtime.LockOSThread() // The children's Pdeathsig follows the thread that starts them.
	s := &supervisor{notef: notef, exited: make(chan os.Signal, 1), signals: make(chan os.Signal, 8)}
	signal.Notify(s.exited, syscall.SIGCHLD)
	signal.Notify(s.signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2)
	return s
}

func start(cmd *exec.Cmd, ownGroup bool) (*os.Process, error) {
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM, Setpgid: ownGroup}
	err := cmd.Start()
	return cmd.Process, err
}

// spawn gives the helper a process group of its own, so that Ctrl-C does not stop it before dockerd.
func (s *supervisor) spawn(h *helper) (err error) {
	cmd := exec.Command("/proc/self/exe", h.args...)
	cmd.Args[0], cmd.Env = "safe-ipam", h.env
	h.started = time.Now()
	h.process, err = start(cmd, true)
	return err
}

// reap collects every child that has ended, and returns the wait status of each by its pid.
func (s *supervisor) reap() map[int]syscall.WaitStatus {
	ended := map[int]syscall.WaitStatus{}
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return ended
		}
		for _, h := range s.running() {
			if h.process.Pid == pid {
				_ = h.process.Release()
				h.process = nil
			}
		}
		ended[pid] = status
	}
}

func (s *supervisor) startHelper(args, env []string, ready func() bool) error {
	h := &helper{args: args, env: env}
	s.helpers = append(s.helpers, h)
	if err := s.spawn(h); err != nil {
		return err
	}
	for deadline := time.After(time.Minute); !ready(); {
		select {
		case <-s.exited:
			if s.reap(); h.process == nil {
				return fmt.Errorf("'safe-ipam %s' has failed, for the reason above", args[0])
			}
		case <-s.signals:
			return errors.New("a signal came before dockerd was started")
		case <-deadline:
			return fmt.Errorf("'safe-ipam %s' does not listen; its log is above", args[0])
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

// run runs the command to its end, and returns its exit status as a shell would. Meanwhile it
// passes on signals, and keeps the helpers running. Watch runs beside it.
func (s *supervisor) run(argv []string, watch func(*os.Process), passed func(os.Signal)) (int, error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin = os.Stdin
	command, err := start(cmd, false)
	if err != nil {
		return 0, err
	}
	go watch(command)
	for again := (<-chan time.Time)(nil); ; again = s.restart() {
		select {
		case sig := <-s.signals:
			_ = command.Signal(sig)
			passed(sig)
		case <-again:
		case <-s.exited:
			if status, ended := s.reap()[command.Pid]; ended && status.Signaled() {
				return 128 + int(status.Signal()), nil
			} else if ended {
				return status.ExitStatus(), nil
			}
		}
	}
}

// restart starts the helpers that have ended, each at most once a second. It says when to look again.
func (s *supervisor) restart() (again <-chan time.Time) {
	for _, h := range s.helpers {
		if h.process != nil {
			continue
		}
		if time.Since(h.started) < time.Second || s.spawn(h) != nil {
			again = time.After(time.Second / 4)
		} else {
			s.notef("'safe-ipam %s' had ended, and is started again", h.args[0])
		}
	}
	return again
}

func (s *supervisor) running() []*helper {
	return slices.DeleteFunc(slices.Clone(s.helpers), func(h *helper) bool { return h.process == nil })
}

// end stops the helpers.
func (s *supervisor) end() {
	for _, h := range s.running() {
		_ = h.process.Signal(syscall.SIGTERM)
	}
	for deadline := time.After(8 * time.Second); len(s.running()) > 0; s.reap() {
		select {
		case <-s.exited:
		case <-deadline:
			for _, h := range s.running() {
				_ = h.process.Kill()
			}
			return
		}
	}
}
