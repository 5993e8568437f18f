package lab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Host is a set of namespaces that behaves like a machine of its own.
type Host struct {
	T T
	// Dir is on the real disk, so it survives Reboot.
	Dir string
	// Env is added to the environment of every command.
	Env []string

	init  *exec.Cmd
	alive io.Closer
	links map[string]bool
	// initPID is the process id of init, or 0 while the host is off. The handlers of the lab's
	// servers read it on goroutines of their own, also while the host is being powered off.
	initPID atomic.Int64
}

// initScript is a host's first process. It hides all that dockerd shares
// with the machine, says that it is ready, and then reaps orphans until its
// input closes.
const initScript = `set -e
mount --make-rprivate /
mount -t proc proc /proc
resolv=$(readlink -m /etc/resolv.conf)
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/cgroup
mount --rbind /sys/fs/cgroup /run/cgroup
umount -l /sys
mount -t sysfs sysfs /sys
mount --move /run/cgroup /sys/fs/cgroup
if [ -d /etc/docker ]; then mount -t tmpfs tmpfs /etc/docker; fi
if [ -d /etc/safe-ipam ]; then mount -t tmpfs tmpfs /etc/safe-ipam; fi
if [ -d /etc/systemd/system ]; then mount -t tmpfs -o ro tmpfs /etc/systemd/system; fi
case $resolv in /run/*) mkdir -p "${resolv%/*}" && touch "$resolv" ;; esac
if [ -e "$resolv" ]; then mount --bind "$1/resolv.conf" "$resolv"; fi
mount --make-rshared /
ip link set lo up
echo ready
exec 3<&0
cat <&3 >/dev/null &
wait`

// NewHost returns a host with nothing but a loopback interface.
func NewHost(t T) *Host {
	t.Helper()
	return newHost(t, "")
}

// newHost joins the network namespace at netns, or makes one if that is empty.
func newHost(t T, netns string) *Host {
	t.Helper()
	h := &Host{T: t, Dir: TempDir(t)}
	h.SetResolvers()
	t.Cleanup(h.PowerOff)
	h.boot(netns)
	return h
}

func (h *Host) boot(netns string) {
	h.T.Helper()
	cmd := exec.Command("sh", "-c", initScript, "init", h.Dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID, Setsid: true}
	var complaints strings.Builder
	cmd.Stderr = &complaints
	alive, err := cmd.StdinPipe()
	Must(h.T, err)
	ready, err := cmd.StdoutPipe()
	Must(h.T, err)
	if netns == "" {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWNET
		Must(h.T, cmd.Start())
	} else {
		Must(h.T, within([]string{netns}, cmd.Start))
	}
	h.init = cmd
	h.alive = alive
	h.links = map[string]bool{"lo": true}
	h.initPID.Store(int64(cmd.Process.Pid))
	if line, _ := bufio.NewReader(ready).ReadString('\n'); line != "ready\n" {
		h.PowerOff()
		h.T.Fatalf("cannot set up a host: %s", complaints.String())
	}
	// A daemon started in the real namespace would rewrite the real firewall.
	theirs, _ := os.Readlink(h.namespace("net"))
	if ours, _ := os.Readlink("/proc/thread-self/ns/net"); theirs == ours || theirs == "" {
		h.T.Fatalf("the host has no network namespace of its own")
	}
}

// PowerOff kills all of the host's processes at once.
func (h *Host) PowerOff() {
	if h.initPID.Swap(0) == 0 {
		return
	}
	_ = h.alive.Close()
	_ = h.init.Wait()
}

func (h *Host) isOn() bool {
	return h.initPID.Load() != 0
}

// Reboot cuts the power, and starts again with the same disk and a new boot id.
func (h *Host) Reboot() {
	h.T.Helper()
	h.PowerOff()
	h.boot("")
	id, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	Must(h.T, err)
	h.Run("mount", "--bind", WriteFile(h.T, filepath.Join(h.Dir, "boot_id"), string(id)), "/proc/sys/kernel/random/boot_id")
}

// MakeSiteDir gives the host an /etc/safe-ipam of its own, with ranges.d in it. The machine need have
// none to mount on, so all of /etc becomes an overlay, with the mounts that were in it. It is for a new host.
func (h *Host) MakeSiteDir() {
	h.T.Helper()
	h.Run("sh", "-ec", `mkdir -p /run/etc/real /run/etc/upper /run/etc/work
		mounts=$(findmnt -rno TARGET | grep ^/etc/ | sort -u)
		mount --rbind /etc /run/etc/real && mount --make-rprivate /run/etc/real
		mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
		for path in $mounts; do mount --bind "/run/etc/real${path#/etc}" "$path"; done
		mkdir -p /etc/safe-ipam/ranges.d`)
}

// SetResolvers writes the host's /etc/resolv.conf.
func (h *Host) SetResolvers(servers ...string) {
	h.T.Helper()
	var conf strings.Builder
	for _, server := range servers {
		fmt.Fprintln(&conf, "nameserver", server)
	}
	WriteFile(h.T, filepath.Join(h.Dir, "resolv.conf"), conf.String())
}

// Path returns the name by which this process reaches one of the host's files.
func (h *Host) Path(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", h.initPID.Load(), path)
}

func (h *Host) namespace(kind string) string {
	return fmt.Sprintf("/proc/%d/ns/%s", h.initPID.Load(), kind)
}

// within runs f on a thread that has joined the namespaces, and then dies.
func within(namespaces []string, f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot die, and /proc/self shows its namespaces.
			defer runtime.UnlockOSThread()
			result <- within(namespaces, f)
			return
		}
		err := unix.Unshare(unix.CLONE_FS)
		for _, path := range namespaces {
			err = errors.Join(err, join(path))
		}
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

func join(path string) error {
	ns, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(unix.Setns(int(ns.Fd()), 0), ns.Close())
}

// Do runs f in the host's network namespace. Goroutines that f starts are not
// in it, but sockets that it opens stay in it.
func (h *Host) Do(f func() error) error {
	return within([]string{h.namespace("net")}, f)
}

// Command prepares a command for Start or Exec.
func (h *Host) Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir = h.Dir
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return strings.HasPrefix(name, "DOCKER_") || strings.HasPrefix(name, "COMPOSE_") || strings.HasPrefix(name, "MAKE") ||
			strings.HasPrefix(name, "SAFE_IPAM_") ||
			slices.Contains([]string{
				"POOLS", "EXCLUDE", "IGNORE_ROUTES", "ALLOW_OVERLAP", "LOG_LEVEL", "METRICS", "AUTO_MOVE", "PROTECT_HOST",
			}, name)
	})
	cmd.Env = append(cmd.Env, "DOCKER_CONFIG="+filepath.Join(h.Dir, "docker-config"))
	cmd.Env = append(cmd.Env, h.Env...)
	return cmd
}

func (h *Host) start(cmd *exec.Cmd) error {
	// The mount namespace comes last, because it changes what /proc shows.
	return within([]string{h.namespace("net"), h.namespace("pid"), h.namespace("mnt")}, cmd.Start)
}

// A Result is what a command printed, and its exit status.
type Result struct {
	Stdout, Stderr string
	Status         int
}

// String returns all of the output.
func (r Result) String() string {
	return strings.TrimSpace(r.Stdout + r.Stderr)
}

// Exec runs cmd to its end. It may be called from any goroutine.
func (h *Host) Exec(cmd *exec.Cmd) Result {
	var stdout, stderr strings.Builder
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	if err := h.start(cmd); err != nil {
		return Result{Stderr: err.Error(), Status: -1}
	}
	_ = cmd.Wait()
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Try runs a command that may fail.
func (h *Host) Try(name string, args ...string) Result {
	return h.Exec(h.Command(name, args...))
}

// Run runs a command that must succeed, and returns its trimmed output.
func (h *Host) Run(name string, args ...string) string {
	h.T.Helper()
	r := h.Try(name, args...)
	if r.Status != 0 {
		h.T.Fatalf("%s %s: exit status %d\n%s", name, strings.Join(args, " "), r.Status, r)
	}
	return strings.TrimSpace(r.Stdout)
}
