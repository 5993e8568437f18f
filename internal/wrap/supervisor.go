package wrap

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"
)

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
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM, Setpgid: ownGroup}
	err := cmd.Start()
	return cmd.Process, err
}

// spawn gives the helper a process group of its own, so that Ctrl-C does not stop it before dockerd.
func (s *supervisor) spawn(h *helper) (err error) {
	cmd := exec.Command("/proc/self/exe", h.args...)
	cmd.Args[0] = "safe-ipam"
	cmd.Env = h.env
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
	const (
		patience     = time.Minute
		pollInterval = 10 * time.Millisecond // dockerd's start waits for the helper.
	)
	h := &helper{args: args, env: env}
	s.helpers = append(s.helpers, h)
	if err := s.spawn(h); err != nil {
		return err
	}
	for deadline := time.After(patience); !ready(); {
		select {
		case <-s.exited:
			s.reap()
			if h.process == nil {
				return fmt.Errorf("'safe-ipam %s' has failed, for the reason above", args[0])
			}
		case <-s.signals:
			return errors.New("a signal came before dockerd was started")
		case <-deadline:
			return fmt.Errorf("'safe-ipam %s' does not listen; its log is above", args[0])
		case <-time.After(pollInterval):
		}
	}
	return nil
}

// run runs the command to its end, and returns its exit status as a shell would. Meanwhile it
// passes on signals, and keeps the helpers running. Watch runs beside it.
func (s *supervisor) run(argv []string, watch func(*os.Process), passes func(os.Signal) bool) (int, error) {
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
			if passes(sig) {
				_ = command.Signal(sig)
			}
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
	const (
		shortestRun = time.Second
		retryAfter  = time.Second / 4
	)
	for _, h := range s.helpers {
		if h.process != nil {
			continue
		}
		if time.Since(h.started) < shortestRun || s.spawn(h) != nil {
			again = time.After(retryAfter)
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
	const patience = 8 * time.Second // Docker kills a container after 10 s.
	for _, h := range s.running() {
		_ = h.process.Signal(syscall.SIGTERM)
	}
	for deadline := time.After(patience); len(s.running()) > 0; s.reap() {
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
