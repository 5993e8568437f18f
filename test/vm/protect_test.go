package vm_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

const (
	processes = `docker inspect --format '{{.Name}} {{.State.Pid}} {{.State.StartedAt}}' $(docker ps -q) | sort`
	// nextSubnet makes a network that names no driver.
	nextSubnet = `docker network inspect --format '{{(index .IPAM.Config 0).Subnet}}' $(docker network create "net$$")`
	leftovers  = ourFiles + "; ls /etc/docker | grep -v key.json || true; ip route show proto 213; docker plugin ls -q"
)

// Each command comes through one SSH connection from beyond the router, and fails if that is cut.
func TestProtect(t *testing.T) {
	vm := boot(t, current)
	vm.Router.IP("route add " + lab.HostAddr + " dev tap0 src " + lab.Beyond)
	vm.Disconnect()
	vm.Run("dpkg -i " + current + ".deb; docker network create app; for i in $(seq 10); do docker run " + idle +
		"; docker run --network app " + idle + "; done")
	const session = `echo "$SSH_CONNECTION"`
	before, connection := vm.Run(processes), vm.Run(session)
	output := vm.Run("safe-ipam protect --yes")
	readme, err := os.ReadFile(filepath.Join(lab.Root(t), "README.md"))
	lab.Must(t, err)
	lab.Contains(t, strings.Replace(string(readme), "Go ahead? [y/N] y\n", "", 1), "$ sudo safe-ipam protect\n"+output+"\n```")
	lab.Equal(t, "the containers", vm.Run(processes), before)
	vm.Try("safe-ipam protect").Expect(t, 0, "There is nothing to change")

	const states = "docker ps --all --format '{{.ID}} {{.State}}' | sort"
	before = vm.Run("docker run --name job --rm --volume /data " + idle + " >/dev/null;" + processes)
	vm.Try("safe-ipam protect --yes --restart").Expect(t, 0, "would delete job")
	lab.Equal(t, "the containers beside one with --rm", vm.Run(processes), before)
	vm.Run("docker rm --force job $(docker ps -q | tail -n 17); docker run --name vpn " + idle +
		"; docker run --name sidecar --restart always --network container:vpn " + idle)
	before = vm.Run("docker run --name frozen " + idle + " >/dev/null; docker pause frozen >/dev/null;" + states)
	vm.Try("safe-ipam protect --yes --restart").Expect(t, 0, "frozen", "done restart", "This host is protected.")
	lab.Equal(t, "the containers after --restart", vm.Run(states), before)
	vm.Run("docker exec sidecar ping -c 1 " + lab.Beyond)
	lab.Equal(t, "the connection", vm.Run(session), connection)
	lab.Equal(t, "a new network", vm.Run(nextSubnet), "172.19.0.0/24")

	vm.Run("systemctl kill --signal STOP safe-ipam-agent")
	lab.Equal(t, "one while the agent hangs", vm.Run(nextSubnet), "172.19.1.0/24")
	vm.Run("docker rm --force $(docker ps -q)")
	vm.Await("protection", "safe-ipam protect --check")

	const isolated = `ip link show lab0 | grep withholds; [ -z "$(ip -4 -o addr show lab0)" ]; busybox ping -c 1 ` + lab.Beyond
	vm.Run("safe-ipam set AUTO_MOVE=false")
	vm.Run("docker network create --subnet 192.168.1.0/24 --opt com.docker.network.bridge.name=lab0 lab; " +
		"docker run --name web --restart always --network lab " + idle)
	vm.Await("the rescue", isolated)
	vm.Run("systemctl kill --kill-who main --signal KILL docker;" + restartDocker)
	vm.Await("the rescue after a crash", isolated)
	lab.Contains(t, vm.Run("journalctl -u safe-ipam-agent"), "a driver that Docker has left behind is ended")
	lab.Equal(t, "the connection", vm.Run(session), connection)
	vm.Reboot()
	vm.Await("the rescue after a reboot", isolated)
	vm.Try("safe-ipam doctor").Expect(t, 1, "[network-isolated]", "safe-ipam move lab")
	vm.Run("safe-ipam set AUTO_MOVE=")
	vm.Await("the agent to move the network", "docker exec web ping -c 1 -W 1 "+lab.Beyond)

	vm.Run("safe-ipam protect --yes --guard\n" + isGuarded)
	vm.Run("safe-ipam set EXCLUDE=172.20.0.0/16")
	vm.Await("a steering route", "ip route show proto 213 | grep 172.20.0.0/16")
	t.Log(vm.Run("safe-ipam unprotect --restart"))
	lab.Equal(t, "what is left", vm.Run(leftovers), "")
	lab.Equal(t, "Docker's pools", vm.Run("docker exec web true; docker info --format '{{len .DefaultAddressPools}}'"), "0")
}

func TestProtectAmongOtherUnits(t *testing.T) {
	vm := boot(t, current)
	vm.Run("dpkg -i " + current + `.deb; mkdir /run/systemd/system/docker.service.d
printf '[Service]\nExecStartPre=/bin/sh -c "! grep -qs pools /etc/docker/daemon.json"\n' >/run/systemd/system/docker.service.d/test.conf; systemctl daemon-reload`)
	vm.Try("safe-ipam protect --yes").Expect(t, 2, "its settings are put back, and it runs again")
	lab.Equal(t, "what is left of a run that has failed", vm.Run("docker run --rm box true;"+leftovers), "")

	const dockerd = "cat /run/docker.pid"
	pid := vm.Run(dockerd)
	vm.Try("mkdir /run/broken; ln -s /bin/false /run/broken/systemctl; PATH=/run/broken:$PATH safe-ipam protect --yes --restart").
		Expect(t, 2, "'systemctl show docker.service' has failed")
	lab.Equal(t, "dockerd, and what is left, after systemctl has failed", vm.Run(dockerd+";"+leftovers), pid)

	pid = vm.Run(`printf '[Service]\nNotifyAccess=all\nKillMode=mixed\nExecStart=\nExecStart=/bin/sh -c "/usr/sbin/dockerd -H unix:///run/docker.sock; true"\n' >/run/systemd/system/docker.service.d/test.conf
systemctl daemon-reload;` + restartDocker + ";" + dockerd)
	vm.Try("safe-ipam protect --dry-run --restart").Expect(t, 0, "docker.service runs it by way of another program")
	vm.Run("kill " + pid +
		"; systemctl stop docker.socket docker; rm /run/systemd/system/docker.service.d/test.conf; systemctl daemon-reload;" +
		restartDocker)

	const shop = "systemctl show --property MainPID shop"
	before := vm.Run("rm -r /run/systemd/system/docker.service.d; systemctl daemon-reload; " +
		"systemd-run --quiet --unit shop --property Requires=docker.service sleep 86400;" + shop)
	vm.Try("safe-ipam protect --yes").Expect(t, 0, "systemd would restart shop.service with it", "a restart of Docker is pending")
	lab.Equal(t, "that service", vm.Run(shop), before)
	lab.Contains(t, vm.Run("ip route show proto 213"), "192.168.16.0/20")

	// The package goes, and Docker's pools stay safe.
	vm.Run("dpkg --purge safe-ipam;" + restartDocker)
	lab.Equal(t, "steering routes", vm.Run("ip route show proto 213"), "")
	lab.Equal(t, "a new network", vm.Run(nextSubnet), "172.18.0.0/24")
}

// cloud-init's bootcmd runs while Docker's start is queued. Its runcmd may run before Docker is even installed.
func TestProtectBeforeDockerStarts(t *testing.T) {
	vm := boot(t, current)
	const (
		wipe    = "systemctl stop docker.socket docker; rm -rf /var/lib/docker /etc/docker; ip link del docker0\n"
		protect = "safe-ipam protect --yes --exclude 172.18.0.0/16"
	)
	protected := func() {
		t.Helper()
		vm.Await("the unit to have done its work",
			"[ ! -e /etc/systemd/system/safe-ipam-protect.service ]; safe-ipam protect --check --exclude 172.18.0.0/16")
		lab.Equal(t, "starts of dockerd", vm.Run(`journalctl -b -u docker --since "@$(cat /var/began)" | grep -c 'API listen on'`), "1")
		lab.Equal(t, "a new network", vm.Run(nextSubnet), "172.19.0.0/24")
		vm.Try("docker network create --ipam-driver safe-ipam --subnet 172.18.1.0/24 bad").Expect(t, 1, "EXCLUDE")
	}
	vm.Run("dpkg -i " + current + ".deb\n" + wipe + `date +%s >/var/began; rm /etc/cloud/cloud-init.disabled /etc/cloud/cloud.cfg.d/*
mkdir -p /var/lib/cloud/seed/nocloud; cd /var/lib/cloud/seed/nocloud; echo 'instance-id: test' >meta-data
printf '#cloud-config\nbootcmd: [` + protect + `]\n' >user-data
printf 'datasource_list: [NoCloud]\nnetwork: {config: disabled}\ncloud_init_modules: [bootcmd]\n' >/etc/cloud/cloud.cfg`)
	vm.Reboot()
	protected()
	// as at each later boot
	vm.Try("systemctl stop docker.socket docker;"+protect+"; systemctl start docker").Expect(t, 0, "There is nothing to change")

	vm.Run("docker network prune --force; safe-ipam unprotect\n" + wipe +
		"mv /lib/systemd/system/docker.s* /usr/sbin/dockerd /var/tmp; systemctl daemon-reload; date +%s >/var/began")
	vm.Try(protect+" --guard").Expect(t, 0, "pending install", "This host is protected, but Docker is not running.")
	vm.Run("mv /var/tmp/docker.s* /lib/systemd/system; mv /var/tmp/dockerd /usr/sbin; systemctl daemon-reload; systemctl start docker")
	protected()
	vm.Run(isGuarded)

	// In the build of an image, nothing shows that systemd runs.
	vm.Run("docker network prune --force; safe-ipam unprotect\n" + wipe + "touch /etc/cloud/cloud-init.disabled; date +%s >/var/began")
	vm.Run("unshare --mount sh -ec 'mount -t tmpfs none /run; " + protect + "'")
	// Or the build has a chroot, with the builder's own /run.
	vm.Try(`mkdir -p /var/tmp/image/upper /var/tmp/image/root; cd /var/tmp/image; unshare --mount sh -ec '
mount -t tmpfs none upper; mkdir upper/files upper/work; mount -t overlay -o lowerdir=/,upperdir=upper/files,workdir=upper/work overlay root
for dir in run proc sys dev; do mount --rbind /$dir root/$dir; done; chroot root `+protect+" --exclude 172.30.0.0/16'").
		Expect(t, 0, "done install")
	vm.Reboot()
	protected()
}
