package dockerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"safe-ipam/internal/job"
)

// A Command is how a dockerd that no service manager runs was started.
type Command struct {
	daemon       Daemon
	program, dir string
	env          []string
	output       [2]*os.File
}

// IsReplaced reports whether the program that runs is gone from the disk, as after an upgrade of its package. It takes root.
func (d Daemon) IsReplaced() bool {
	program, _ := d.process.Executable()
	return strings.HasSuffix(program, " (deleted)")
}

// OwnSockets returns the paths of the Engine API's sockets, unless dockerd has the sockets from systemd.
// Each start makes them anew.
func (d Daemon) OwnSockets() (paths []string) {
	if slices.ContainsFunc(d.Values(Hosts), func(host string) bool { return strings.HasPrefix(host, "fd://") }) {
		return nil
	}
	for _, socket := range d.Sockets() {
		inRun := strings.Replace(socket, "/var/run/", "/run/", 1)
		paths = append(paths, inRun, strings.Replace(inRun, "/run/", "/var/run/", 1))
	}
	return paths
}

// Command reads dockerd's command from the running process. It takes root.
func (d Daemon) Command() (*Command, error) {
	program, programErr := d.process.Executable()
	dir, dirErr := d.process.Cwd()
	env, envErr := d.process.Environ()
	if err := errors.Join(programErr, dirErr, envErr); err != nil {
		return nil, fmt.Errorf("it cannot be told how dockerd was started (%w), so restart it in your usual way", err)
	}
	if d.IsReplaced() {
		return nil, errors.New("dockerd's program has been replaced since it was started, so restart it in your usual way")
	}
	c := &Command{daemon: d, program: program, dir: dir, env: env}
	for i := range c.output {
		var err error
		if c.output[i], err = os.OpenFile(fmt.Sprintf("/proc/%d/fd/%d", d.PID, i+1),
			os.O_WRONLY|os.O_APPEND|syscall.O_NOCTTY|syscall.O_NONBLOCK, 0); err != nil {
			c.output[i], _ = os.OpenFile(os.DevNull, os.O_WRONLY, 0) // A socket cannot be opened again.
		}
		_ = syscall.SetNonblock(int(c.output[i].Fd()), false)
	}
	return c, nil
}

// Restart stops that dockerd if it still runs, and starts another in the same way. A process of its own does both, so
// that Docker comes back whatever becomes of this one. It pauses in between, for a supervisor that no process shows,
// such as an inittab line. Restart returns when the new one has written its pid file, or has exited.
func (c *Command) Restart(ctx context.Context) error {
	const pollInterval = 100 * time.Millisecond
	const script = `if [ "$0" != 0 ] && kill "$0"; then while [ -e "/proc/$0/exe" ]; do sleep 0.1; done; sleep 0.5; fi; exec "$@"`
	pid := 0
	if c.daemon.Running() {
		pid = c.daemon.PID
	}
	cmd := exec.Command("/bin/sh", slices.Concat([]string{"-c", script, strconv.Itoa(pid), c.program}, c.daemon.Flags.args)...)
	cmd.Dir = cmp.Or(c.dir, "/")
	cmd.Env = c.env
	cmd.Stdout = c.output[0]
	cmd.Stderr = c.output[1]
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	for exited := job.Go(func() (bool, error) { return true, cmd.Wait() }); pidIn(c.daemon.pidFile) != cmd.Process.Pid; {
		select {
		case <-exited:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollInterval):
		}
	}
	return nil
}
