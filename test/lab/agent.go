package lab

import (
	"cmp"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AgentName is the name of the installed agent.
const AgentName = "safe-ipam-agent:v1"

// AgentReady is in the agent's log once it has proven its dockerd.
const AgentReady = "Docker uses this driver"

// Installer prepares safe-ipam install. A plugin cannot have the race detector.
func (h *Host) Installer(args ...string) *exec.Cmd {
	h.T.Helper()
	return h.Command(StaticBinary(h.T), append([]string{"install"}, args...)...)
}

// InstallBoth makes the default installation: the driver and the agent.
func (d *Docker) InstallBoth(args ...string) {
	d.T.Helper()
	NeverSays(d.T, d.Exec(d.Installer(args...)).Expect(d.T, 0).String(), "does not work")
}

// InstallWithAgent is Install with the managed agent, for tests that are not about the install command.
func (d *Docker) InstallWithAgent() {
	d.T.Helper()
	d.Install()
	d.addPlugin(AgentName, "internal/install/agent.json")
	d.AwaitAgent()
}

// AwaitAgent waits until the driver has heard from one.
func (d *Docker) AwaitAgent() {
	d.T.Helper()
	client := d.Client()
	Await(d.T, "the agent", func() bool { status, _ := client.Status(); return status.Agent })
}

// Agent starts the agent as a host process, with these additions to its environment.
func (h *Host) Agent(env ...string) *Process {
	h.T.Helper()
	cmd := h.SafeIPAM("agent")
	cmd.Env = append(cmd.Env, env...)
	return h.Start(cmd)
}

// CLIAs runs a safe-ipam command as a user who is not root, and is in these groups.
func (h *Host) CLIAs(groups []uint32, args ...string) Result {
	h.T.Helper()
	cmd := h.Command(CopyFile(h.T, StaticBinary(h.T), filepath.Join(h.Dir, "bin", "safe-ipam")), args...)
	cmd.Env = append(cmd.Env, "PATH=/usr/local/bin:/usr/bin:/bin") // Debian gives a user no sbin, where its dockerd is.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534, Groups: groups}}
	return h.Exec(cmd)
}

// DockerGroup gives dockerd's socket to a group, and returns that for CLIAs.
func (d *Docker) DockerGroup() []uint32 {
	d.T.Helper()
	d.Run("chgrp", "4242", "/run/docker.sock")
	return []uint32{4242}
}

// StartAsNobody starts a program as a user who is in no group.
func (h *Host) StartAsNobody(name string, args ...string) *Process {
	h.T.Helper()
	cmd := h.Command(name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	return h.Start(cmd)
}

// ListenAs binds a Unix socket as a user who is not root, and is in these groups.
func (h *Host) ListenAs(groups []uint32, name string) (l net.Listener) {
	h.T.Helper()
	Must(h.T, h.Do(func() (err error) {
		// The raw calls change this thread alone, which ends with the function.
		list := append(slices.Clip(groups), 0)
		_, _, groupsErr := syscall.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(&list[0])), 0)
		_, _, gidErr := syscall.RawSyscall(unix.SYS_SETRESGID, 65534, 65534, 65534)
		_, _, uidErr := syscall.RawSyscall(unix.SYS_SETRESUID, 65534, 65534, 65534)
		if errno := cmp.Or(groupsErr, gidErr, uidErr); errno != 0 {
			return errno
		}
		l, err = net.Listen("unix", name)
		return err
	}))
	h.T.Cleanup(func() { _ = l.Close() })
	return l
}
