// Package lab builds throwaway hosts, routers, Docker daemons and registries for
// the tests, the demo and the benchmarks.
//
// Every host has network, mount and PID namespaces of its own, and no link to
// the real machine. Its first process ends when the lab does, even by SIGKILL,
// and the kernel then takes everything else down with it.
package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
)

// T is the part of testing.TB that the lab uses. Run provides another.
type T interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// A Tier is what a test needs beyond plain values.
type Tier string

// The tiers.
const (
	Kernel  Tier = "a real kernel"
	Engine  Tier = "a real Docker daemon"
	Machine Tier = "a virtual machine"
)

// Lacks says why the tier cannot run here, if it cannot.
func (tier Tier) Lacks() error {
	if os.Geteuid() != 0 {
		return errors.New("it takes root")
	}
	programs := []string{"ip", "iptables"}
	switch tier {
	case Engine:
		programs = append(programs, dockerd(), "docker", "busybox")
	case Machine:
		programs = append(programs, "qemu-system-x86_64", "qemu-img", "ssh")
	}
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is not installed", program)
		}
	}
	probe := exec.Command("true")
	probe.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID}
	if err := probe.Run(); err != nil {
		return fmt.Errorf("namespaces cannot be made: %w", err)
	}
	return nil
}

// Test runs a package of tests that need the tier, and returns its exit status.
// They were asked for, so it is a failure if they cannot run.
func (tier Tier) Test(run func() int) int {
	if err := tier.Lacks(); err != nil {
		fmt.Printf("The tests on %s cannot run, because %v. 'make test' runs the others.\n", tier, err)
		return 1
	}
	return run()
}

func dockerd() string {
	return cmp.Or(os.Getenv("DOCKERD"), "dockerd")
}

// Await polls until done returns true, and fails after two minutes.
func Await(t T, what string, done func() bool) {
	t.Helper()
	for pause, deadline := 5*time.Millisecond, time.Now().Add(2*time.Minute); !done(); pause = min(2*pause, 400*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

// Must fails if there is an error.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// TempDir returns a directory that any user may enter, and that is removed at
// the end. Its path is short, because socket paths must be.
func TempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "lab")
	Must(t, err)
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Errorf("%v", err)
		}
	})
	Must(t, os.Chmod(dir, 0o755))
	return dir
}

// WriteFile writes a file and the directories above it, and returns its path.
func WriteFile(t T, path, content string) string {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Must(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// Run gives a program what a test has: it runs body, cleans up, also after
// Ctrl-C, and exits.
func Run(tier Tier, body func(T)) {
	if err := tier.Lacks(); err != nil {
		fmt.Fprintf(os.Stderr, "This needs %s, and cannot run because %v.\n", tier, err)
		os.Exit(2)
	}
	p := &program{}
	interrupted := make(chan os.Signal, 1)
	done := make(chan struct{})
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	go func() {
		defer close(done)
		body(p)
	}()
	select {
	case <-done:
	case <-interrupted:
		p.Errorf("interrupted")
	}
	p.clean()
	if p.Failed() {
		os.Exit(1)
	}
}

// Scope runs body, and then cleans up what it made.
func Scope(t T, body func(T)) {
	inner := &program{}
	t.Cleanup(inner.clean)
	defer func() {
		inner.clean()
		if inner.Failed() {
			t.Errorf("stopping")
		}
	}()
	body(inner)
}

type program struct {
	mu       sync.Mutex
	cleanups []func()
	failed   bool
}

func (*program) Helper() {}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

func (p *program) clean() {
	p.mu.Lock()
	cleanups := p.cleanups
	p.cleanups = nil
	p.mu.Unlock()
	for _, f := range slices.Backward(cleanups) {
		var wg sync.WaitGroup
		wg.Go(f) // A Fatalf in it must not end the others.
		wg.Wait()
	}
}

func (p *program) Failed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failed
}

func (*program) Logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
}

func (p *program) Errorf(format string, args ...any) {
	p.Logf(format, args...)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failed = true
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}
