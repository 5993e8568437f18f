package vm_test

import (
	"testing"

	"safe-ipam/test/lab"
)

// whileContainersStart runs a script, and fails if any docker run does meanwhile.
func whileContainersStart(vm *lab.VM, script string) {
	vm.T.Helper()
	vm.Run(`rm -f /run/enough /run/failed
(until [ -e /run/enough ]; do docker run --rm --network app box true 2>>/run/failed || echo failed >>/run/failed; done) &
trap 'touch /run/enough' EXIT
` + script + `
touch /run/enough; wait
! grep . /run/failed`)
}

const versions = `curl -sf 127.0.0.1:9477/metrics | grep build_info | grep 'driver_version="` + next + `",version="` + next + `"'`

func TestPackageUpgradeAndRemoval(t *testing.T) {
	vm := boot(t, current, next)
	install(vm)
	vm.Run("safe-ipam guard on; docker network create --ipam-driver safe-ipam app; docker run --name web --network app " + idle)
	vm.Try("safe-ipam install --json; safe-ipam guard on --json").Expect(t, 0, `{ "changed": false`, `"changed": false }`)

	whileContainersStart(vm, "dpkg -i "+next+".deb")
	vm.Await("the new driver and agent", versions)
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)

	// The driver stays, for the network that names it.
	vm.Run("dpkg --remove safe-ipam; docker exec web true;" + restartDocker +
		"; docker run --rm --network app box true; dpkg --purge safe-ipam")
	lab.Equal(t, "what is left", vm.Run(ourFiles+"; cat /etc/docker/daemon.json"),
		vm.Run("ls /run/docker/plugins/*/safe-ipam.sock /run/docker/plugins/safe-ipam.sock | sort")+"\n{}")
}

func TestUpgradeOfAManagedGuard(t *testing.T) {
	vm := boot(t, released, next)
	vm.Run("dpkg -i " + released +
		`.deb; safe-ipam install --exclude 10.72.0.0/24 --metrics 127.0.0.1:9477; safe-ipam set ALLOW_OVERLAP=10.99.0.0/16
safe-ipam guard on; docker network create --ipam-driver safe-ipam app; grep safe-ipam-agent:v1 /etc/docker/daemon.json`)
	whileContainersStart(vm, "dpkg -i "+next+".deb")
	vm.Await("the new driver and agent", versions)
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	lab.Equal(t, "plugins", vm.Run("docker plugin ls --format {{.Name}}"), "safe-ipam:v1")
}

func TestUpgradeOfHostProcesses(t *testing.T) {
	vm := boot(t, released, next)
	vm.Run("dpkg -i " + released + `.deb; systemctl enable --now safe-ipam safe-ipam-agent`)
	vm.Await("the old guard", "safe-ipam guard on")
	vm.Run("safe-ipam set EXCLUDE=10.72.0.0/24 ALLOW_OVERLAP=10.99.0.0/16 METRICS=127.0.0.1:9477; " +
		"docker network create --ipam-driver safe-ipam app")
	vm.Run("dpkg -i " + next + ".deb")
	vm.Await("the new driver and agent", versions)
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	lab.Equal(t, "plugins", vm.Run("docker plugin ls -q"), "")
	vm.Run("systemctl kill --signal STOP safe-ipam; timeout 120 sh -c '" + restartDocker + "'; docker run --rm --network app box true")
}

// A member of the docker group has installed it, from a binary in their home.
func TestGuardOnMovesAManagedAgentOver(t *testing.T) {
	vm := boot(t, current)
	const asDev = "runuser -u dev -- /home/dev/usr/bin/safe-ipam "
	vm.Run("usermod -aG docker dev; dpkg -x " + current + ".deb /home/dev;" + asDev +
		"install --exclude 10.72.0.0/24 --metrics 127.0.0.1:9477;" + asDev + "set ALLOW_OVERLAP=10.99.0.0/16")
	vm.Run("cp /home/dev/usr/bin/safe-ipam /usr/local/bin")
	lab.Contains(t, vm.Run("safe-ipam install"), "safe-ipam-agent:v1 is unchanged")
	vm.Run("safe-ipam guard on")
	lab.Equal(t, "plugins", vm.Run("docker plugin ls --format {{.Name}}"), "safe-ipam:v1")
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	vm.Await("the group to be let in", asDev+"set LOG_LEVEL=info")
	vm.Try(asDev+"install --json").Expect(t, 0, `"changed": false`)
	vm.Try(asDev+"install --binary /bin/busybox").Expect(t, 1, "run this with sudo")

	// Someone removes all that has our name, in a hurry.
	vm.Run("find /etc /usr /var /run /home -xdev -depth -name '*safe-ipam*' -exec rm -rf {} +; sync")
	vm.Reboot()
	vm.Await("Docker", "systemctl is-active docker; docker run --rm box true")
}

// The plugin can run this program, and the service cannot.
func TestAServiceThatDoesNotStartIsPutBack(t *testing.T) {
	vm := boot(t, current, next)
	install(vm)
	vm.Run("safe-ipam guard on; dpkg -x " + next + `.deb new; mkdir /run/systemd/system/safe-ipam-agent.service.d
printf '[Service]\nExecStartPre=/usr/bin/test ! -e /usr/local/libexec/safe-ipam\n' >/run/systemd/system/safe-ipam-agent.service.d/test.conf`)
	vm.Try("new/usr/bin/safe-ipam install").Expect(t, 0, "the agent that ran before runs again")
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
}
