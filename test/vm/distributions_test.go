package vm_test

import (
	"strings"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// These tests give Debian the traits of other distributions.

// As on openSUSE and Fedora CoreOS. The previous release has installed the service, with no package.
func TestUsrLocalIsAMountOfItsOwn(t *testing.T) {
	vm := boot(t, previous, current)
	vm.Run(`mkdir /var/usrlocal; cp -a /usr/local/. /var/usrlocal; echo '/var/usrlocal /usr/local none bind 0 0' >>/etc/fstab; mount /usr/local
dpkg -x ` + previous + `.deb old; dpkg -x ` + current + `.deb new
old/usr/bin/safe-ipam install; new/usr/bin/safe-ipam install`)
	vm.Try("new/usr/bin/safe-ipam install --json").Expect(t, 0, `"changed": false`)
	vm.Reboot()
	vm.Await("Docker", "systemctl is-active docker")
	lab.Equal(t, "the agent after a reboot", vm.Try("systemctl is-active safe-ipam-agent").String(), "active")

	vm.Run("new/usr/bin/safe-ipam uninstall")
	lab.Equal(t, "what is left", vm.Run(ourFiles), "")

	// A unit that the administrator has written is theirs.
	const unit = "/etc/systemd/system/safe-ipam-agent.service"
	vm.Run("sed s,/usr/bin/,/root/new/usr/bin/, new/usr/lib/systemd/system/safe-ipam-agent.service | tee own >" + unit + `
new/usr/bin/safe-ipam install; cmp own ` + unit + `; new/usr/bin/safe-ipam uninstall; cmp own ` + unit)
}

// As on RHEL 8. With TimeoutAbortSec empty, a newer systemd waits for a hung process as an older one does.
func TestSystemdWithoutTimeoutAbortSec(t *testing.T) {
	vm := boot(t, current)
	vm.Run(`cd /etc/systemd/system; mkdir safe-ipam-agent.service.d; printf '[Service]\nTimeoutAbortSec=\n' >safe-ipam-agent.service.d/old.conf`)
	install(vm)
	vm.Run("safe-ipam guard on")
	// systemd sends SIGCONT with its SIGABRT, so that ends a process that is merely stopped.
	silence := measure(vm, "echo 1 >/sys/fs/cgroup/system.slice/safe-ipam-agent.service/cgroup.freeze")
	t.Logf("with the agent hung, the API is silent for %.1f s", silence.Seconds())
	lab.Equal(t, "the API answers within 10 s", silence < 10*time.Second, true)
	vm.Await("the guard to be back", isGuarded)

	vm.Run("systemctl stop safe-ipam-agent")
	lab.Equal(t, "the end of an orderly stop", vm.Run("systemctl show --value --property Result safe-ipam-agent"), "success")
}

func TestRPMUpgradeAndRemoval(t *testing.T) {
	vm := boot(t)
	for _, version := range []string{current, next} {
		vm.Put(strings.TrimSuffix(deb(t, version), ".deb")+".rpm", version+".rpm")
	}
	const rpm = "rpm --nodeps --force-debian " // Its database does not know Debian's /bin/sh.
	vm.Run(`rm /usr/bin/deb-systemd-helper /usr/bin/deb-systemd-invoke;` + rpm + "--install " + current + `.rpm
echo '# mine' >>/etc/default/safe-ipam-agent
safe-ipam protect --yes --guard --exclude 10.72.0.0/24 --allow-overlap 10.99.0.0/16 --metrics 127.0.0.1:9477
docker network create --ipam-driver safe-ipam app`)

	whileContainersStart(vm, rpm+"--upgrade "+next+".rpm")
	vm.Await("the new driver and agent", versions)
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	vm.Run("grep mine /etc/default/safe-ipam-agent")

	// The driver stays, for the network that names it.
	vm.Run("rpm --erase safe-ipam;" + restartDocker + "; docker run --rm --network app box true")
	lab.Equal(t, "what is left", vm.Run(ourFiles),
		vm.Run("ls /run/docker/plugins/*/safe-ipam.sock /run/docker/plugins/safe-ipam.sock | sort"))
}
