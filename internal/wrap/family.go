package wrap

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

// A family is this process's children. As a container's first process it inherits orphans too,
// such as containerd's shims, so it waits for any child, and os/exec's Wait is of no use.
// One goroutine uses it.
type family struct {
	notef           func(string, ...any)
	exited, signals chan os.Signal
	helpers         map[int]*helper // those that run, by pid
	order           []*helper
}

// A helper is the driver or the agent.
type helper struct {
	args, env []string
	process   *os.Process
	started   time.Time
}

func newFamily(notef func(string, ...any)) *family {
	runtime.LockOSThread() // The children's Pdeathsig follows the thread that starts them.
	f := &family{notef: notef, exited: make(chan os.Signal, 1), signals: make(chan os.Signal, 8), helpers: map[int]*helper{}}
	signal.Notify(f.exited, syscall.SIGCHLD)
	signal.Notify(f.signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2)
	return f
}

func start(cmd *exec.Cmd, ownGroup bool) (*os.Process, error) {
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM, Setpgid: ownGroup}
	err := cmd.Start()
	return cmd.Process, err
}

// spawn gives the helper a process group of its own, so that Ctrl-C does not stop it before dockerd.
func (f *family) spawn(h *helper) (err error) {
	cmd := exec.Command("/proc/self/exe", h.args...)
	cmd.Args[0], cmd.Env = "safe-ipam", h.env
	if h.process, err = start(cmd, true); err == nil {
		h.started, f.helpers[h.process.Pid] = time.Now(), h
	}
	return err
}

// reap collects every child that has ended, and returns the wait status of each by its pid.
func (f *family) reap() map[int]syscall.WaitStatus {
	ended := map[int]syscall.WaitStatus{}
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return ended
		}
		if h := f.helpers[pid]; h != nil {
			_ = h.process.Release()
			h.process = nil
			delete(f.helpers, pid)
		}
		ended[pid] = status
	}
}

func (f *family) startHelper(args, env []string, ready func() bool) error {
	h := &helper{args: args, env: env}
	f.order = append(f.order, h)
	if err := f.spawn(h); err != nil {
		return err
	}
	for deadline := time.After(time.Minute); !ready(); {
		select {
		case <-f.exited:
			if f.reap(); h.process == nil {
				return fmt.Errorf("'safe-ipam %s' has failed, for the reason above", args[0])
			}
		case <-f.signals:
			return errInterrupted
		case <-deadline:
			return fmt.Errorf("'safe-ipam %s' does not listen; its log is above", args[0])
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

// run runs the command to its end, and returns its exit status as a shell would. Meanwhile it
// passes on signals, and keeps the helpers running. Watch runs beside it.
func (f *family) run(argv []string, watch func(*os.Process), passed func(os.Signal)) (int, error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin = os.Stdin
	command, err := start(cmd, false)
	if err != nil {
		return 0, err
	}
	go watch(command)
	for again := (<-chan time.Time)(nil); ; again = f.revive() {
		select {
		case sig := <-f.signals:
			_ = command.Signal(sig)
			passed(sig)
		case <-again:
		case <-f.exited:
			if status, ended := f.reap()[command.Pid]; ended && status.Signaled() {
				return 128 + int(status.Signal()), nil
			} else if ended {
				return status.ExitStatus(), nil
			}
		}
	}
}

// revive starts the helpers that have ended, each at most once a second. It says when to look again.
func (f *family) revive() (again <-chan time.Time) {
	for _, h := range f.order {
		if h.process != nil {
			continue
		}
		if time.Since(h.started) < time.Second || f.spawn(h) != nil {
			again = time.After(time.Second / 4)
		} else {
			f.notef("'safe-ipam %s' had ended, and is started again", h.args[0])
		}
	}
	return again
}

// end stops the helpers.
func (f *family) end() {
	for _, h := range f.helpers {
		_ = h.process.Signal(syscall.SIGTERM)
	}
	for deadline := time.After(8 * time.Second); len(f.helpers) > 0; f.reap() {
		select {
		case <-f.exited:
		case <-deadline:
			for _, h := range f.helpers {
				_ = h.process.Kill()
			}
			return
		}
	}
}
