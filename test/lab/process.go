package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
)

// A Process runs in the background on a host, until the host is powered off.
type Process struct {
	t      T
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Start starts cmd, with its output in a log that is shown after a failure.
func (h *Host) Start(cmd *exec.Cmd) *Process {
	h.T.Helper()
	name := filepath.Base(cmd.Path)
	log, err := os.CreateTemp(h.Dir, name+"-*.log")
	Must(h.T, err)
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	Must(h.T, h.start(cmd))

	p := &Process{t: h.T, cmd: cmd, log: log.Name(), exited: make(chan struct{})}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait()
	}()
	h.T.Cleanup(func() {
		output := p.Log()
		if strings.Contains(output, "WARNING: DATA RACE") {
			h.T.Errorf("%s has a data race:\n%s", name, output)
		} else if h.T.Failed() && output != "" {
			h.T.Logf("the log of %s:\n%s", name, excerpt(output))
		}
	})
	return p
}

// excerpt returns the end of a log, after its last errors, which a stack trace or a shutdown would push out of sight.
func excerpt(log string) string {
	cut := max(0, len(log)-2000)
	faults := regexp.MustCompile(`(?m)^(panic: |.*level=(error|fatal) ).*\n`).FindAllString(log[:cut], -1)
	return strings.Join(faults[max(0, len(faults)-5):], "") + log[cut:]
}

// Pid returns the process's id as this process sees it.
func (p *Process) Pid() int {
	return p.cmd.Process.Pid
}

// Log returns the output so far.
func (p *Process) Log() string {
	output, _ := os.ReadFile(p.log)
	return string(output)
}

// AwaitLog waits until the output holds s.
func (p *Process) AwaitLog(s string) {
	p.t.Helper()
	Await(p.t, "the log line "+s, func() bool { return strings.Contains(p.Log(), s) })
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Signal sends a signal.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.cmd.Process.Signal(sig)
}

// Stop sends a signal, waits for the end, and returns the exit status.
func (p *Process) Stop(sig syscall.Signal) int {
	p.t.Helper()
	p.Signal(sig)
	Await(p.t, "a process to end", p.Exited)
	return p.cmd.ProcessState.ExitCode()
}
