// Package vm_test runs the .deb on Debian under qemu, with systemd and Debian's own Docker. See 'make test-vm'.
package vm_test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"safe-ipam/test/lab"
)

var image = flag.String("vm.image", "", "the directory that scripts/vm-image.sh has made")

func TestMain(m *testing.M) {
	if flag.Parse(); *image == "" {
		fmt.Println("These tests need -vm.image. 'make test-vm' makes one, and runs them.")
		os.Exit(1)
	}
	os.Exit(lab.Machine.Test(m.Run))
}

// The versions of the packages. The first has an agent that is the guard with no supervision, and the second has its
// unit under /usr/local.
const (
	released = "0.9.0"
	previous = "0.9.1"
	current  = "1.0.0"
	next     = "1.0.1"
)

// commitOf returns that of a version, or nothing for one that is built from the checkout.
func commitOf(version string) string {
	return map[string]string{released: "efdc2ba", previous: "8ba3abb"}[version]
}

var packages sync.Map // a func() error for each version

// deb builds a package once, and returns its path.
func deb(t *testing.T, version string) string {
	dir := filepath.Join(lab.Root(t), "build", "vm", version)
	once, _ := packages.LoadOrStore(version, sync.OnceValue(func() error {
		source := "tar -c --exclude=./.git --exclude=./build --exclude=./dist ."
		if commit := commitOf(version); commit != "" {
			source = "git archive " + commit
		}
		cmd := exec.Command("sh", "-ec",
			`rm -rf "$0"; mkdir -p "$0"; `+source+` | tar -x -C "$0"; make -C "$0" dist ARCHES=amd64 VERSION="$1"`, dir, version)
		cmd.Dir = lab.Root(t)
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("building version %s: %w\n%s", version, err, output)
		}
		return nil
	}))
	lab.Must(t, once.(func() error)())
	return filepath.Join(dir, "dist", "safe-ipam_"+version+"_amd64.deb")
}

// importImage gives dockerd the image "box".
const importImage = `mkdir -p /tmp/box/bin; cp /bin/busybox /tmp/box/bin
for applet in sh sleep true ping; do ln -sf busybox /tmp/box/bin/$applet; done
tar -C /tmp/box -c . | docker import - box`

// idle is the end of a docker run whose container does nothing.
const idle = "--detach --stop-signal KILL box sleep 86400"

// boot returns a machine that has these packages in root's home, as VERSION.deb, and none installed.
func boot(t *testing.T, versions ...string) *lab.VM {
	t.Parallel()
	for _, version := range versions {
		deb(t, version)
	}
	vm := lab.NewVM(t, *image)
	for _, version := range versions {
		vm.Put(deb(t, version), version+".deb")
	}
	t.Log(vm.Run(`. /etc/os-release; echo "$PRETTY_NAME, $(systemctl --version | head -1), $(dockerd --version)"`))
	vm.Run(importImage)
	return vm
}

// install installs the current package, the driver and the agent, with a setting from each source.
func install(vm *lab.VM) {
	vm.T.Helper()
	output := vm.Run("dpkg -i " + current +
		".deb; safe-ipam install --exclude 10.72.0.0/24; safe-ipam set ALLOW_OVERLAP=10.99.0.0/16 METRICS=127.0.0.1:9477")
	lab.Contains(vm.T, output, "safe-ipam-agent.service is installed")
	lab.NeverSays(vm.T, output, "does not work")
}

// hasSettings succeeds if those are in force.
const hasSettings = `safe-ipam status --json | tr -d ' \n' >/run/status
grep -q '"EXCLUDE","value":"10.72.0.0/24"' /run/status; grep -q '"ALLOW_OVERLAP","value":"10.99.0.0/16"' /run/status
curl -sf 127.0.0.1:9477/metrics | grep -q '^safe_ipam_up 1'`

// isGuarded succeeds if the guard refuses a pin over the gateway.
const isGuarded = `safe-ipam guard status | grep -q 'fails open'
docker network create --subnet 192.168.0.0/16 bad 2>&1 | grep -q 'default gateway'`

// restartDocker does not count towards the limit of three starts in a minute.
const restartDocker = "systemctl reset-failed docker.service docker.socket; systemctl restart docker"

// ourFiles lists what is left of safe-ipam outside the package.
const ourFiles = `find /etc/systemd /run/systemd/system /run/docker/plugins /usr/local -name '*safe-ipam*' -o -name '*guard*' -o -name 'ipam-*' | sort; ls -d /run/docker-guard 2>/dev/null || true`
