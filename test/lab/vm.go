package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// A VM is a Debian machine under qemu's software emulation, with systemd and Debian's own Docker. It is
// at HostAddr, and its only link is to a lab host that is its router.
type VM struct {
	T      T
	Router *Host
	image  string
	qemu   *Process
}

// For returns the machine for a subtest, which must not stop it.
func (vm VM) For(t T) *VM {
	vm.T = t
	return &vm
}

// NewVM boots a fresh copy of the image that scripts/vm-image.sh has made in a directory.
func NewVM(t T, image string) *VM {
	t.Helper()
	vm := &VM{T: t, Router: NewHost(t), image: image}
	vm.Router.IP("tuntap add name tap0 mode tap", "addr add "+RouterAddr+"/24 dev tap0", "link set tap0 up", "addr add "+Beyond+" dev lo")
	vm.Router.Run("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", filepath.Join(image, "disk"), "disk")
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of the journal:\n%s", vm.Try("journalctl --no-pager --no-hostname -o short-precise _TRANSPORT=stdout + "+
				"_PID=1 | grep -v -e grpc -e 'containerd\\[' -e '\\.mount' | tail -n 60 | cut -c 1-300"))
		}
	})
	vm.powerOn()
	return vm
}

// noHardening turns off the kernel's defences, which are dear under emulation.
const noHardening = "mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off norandmaps nokaslr audit=0"

func (vm *VM) powerOn() {
	vm.T.Helper()
	vm.qemu = vm.Router.Start(vm.Router.Command("qemu-system-x86_64", "-accel", "tcg", "-m", "2G",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(vm.image, "kernel"), "-initrd", filepath.Join(vm.image, "initrd"),
		"-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 "+noHardening,
		"-drive", "file=disk,if=virtio,cache=unsafe", // What the machine has not written is lost with qemu, and nothing else is.
		"-netdev", "tap,id=uplink,ifname=tap0,script=no,downscript=no", "-device", "virtio-net-pci,netdev=uplink,romfile=", "-device",
		"virtio-rng-pci"))
	vm.Await("the machine to boot", "true")
	vm.Try("systemctl is-system-running --wait")
}

// Reboot shuts the machine down in order, and boots it.
func (vm *VM) Reboot() {
	vm.T.Helper()
	vm.Try("systemctl reboot")
	Await(vm.T, "the machine to shut down", vm.qemu.Exited)
	vm.PowerCut()
}

// PowerCut stops the machine at once, and boots it.
func (vm *VM) PowerCut() {
	vm.T.Helper()
	vm.qemu.Stop(syscall.SIGKILL)
	vm.Disconnect()
	vm.powerOn()
}

// Disconnect ends the SSH connection that all commands share. The next makes another.
func (vm *VM) Disconnect() {
	vm.Router.Exec(vm.ssh("-O", "exit", HostAddr))
}

func (vm *VM) ssh(args ...string) *exec.Cmd {
	return vm.Router.Command("ssh", append([]string{
		"-F", "none", "-i", filepath.Join(vm.image, "key"), "-l", "root", "-o", "BatchMode=yes", "-o", "LogLevel=error", "-o",
		"ConnectTimeout=10",
		"-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "ControlMaster=auto", "-o", "ControlPath=/run/ssh",
		"-o", "ControlPersist=yes",
	}, args...)...)
}

// Try runs a shell script as root. It ends at the first command that fails.
func (vm *VM) Try(script string) Result {
	return vm.Router.Exec(vm.ssh(HostAddr, "set -e\n"+script))
}

// Run is Try for a script that must succeed, and returns its trimmed output.
func (vm *VM) Run(script string) string {
	vm.T.Helper()
	r := vm.Try(script)
	if r.Status != 0 {
		vm.T.Fatalf("%s: exit status %d\n%s", script, r.Status, r)
	}
	return strings.TrimSpace(r.Stdout)
}

// Await runs a script until it succeeds, for as long as an emulated machine may need.
func (vm *VM) Await(what, script string) {
	vm.T.Helper()
	for deadline := time.Now().Add(5 * time.Minute); ; time.Sleep(2 * time.Second) {
		if r := vm.Try(script); r.Status == 0 {
			return
		} else if time.Now().After(deadline) {
			vm.T.Fatalf("gave up waiting for %s: %s", what, r)
		}
	}
}

// Put copies a file to the machine, as an executable.
func (vm *VM) Put(from, to string) {
	vm.T.Helper()
	f, err := os.Open(from)
	Must(vm.T, err)
	defer func() { _ = f.Close() }()
	cmd := vm.ssh(HostAddr, fmt.Sprintf("cat >%s && chmod 755 %[1]s", to))
	cmd.Stdin = f
	vm.Router.Exec(cmd).Expect(vm.T, 0)
}
