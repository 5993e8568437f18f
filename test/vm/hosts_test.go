package vm_test

import (
	"testing"

	"safe-ipam/test/lab"
)

func TestWireGuardAndResolved(t *testing.T) {
	vm := boot(t, current)
	install(vm)
	vm.Run(`safe-ipam guard on; docker network create --subnet 10.73.5.0/24 older
umask 077; wg genkey >here; wg genkey >there
ip netns add office; ip link add far type wireguard; wg set far private-key there listen-port 51821 peer "$(wg pubkey <here)" allowed-ips 10.250.0.1/32
ip link set far netns office; ip -n office link set far up; ip -n office route add default dev far
for addr in 10.73.5.5 10.72.1.5 172.18.0.5; do ip -n office addr add $addr dev far; done
cat >/etc/wireguard/wg0.conf <<END
[Interface]
PrivateKey = $(cat here)
Address = 10.250.0.1/32
[Peer]
PublicKey = $(wg pubkey <there)
Endpoint = 127.0.0.1:51821
AllowedIPs = 10.72.0.0/15, 172.18.0.0/15
END
wg-quick up wg0`)
	const reachesOffice = "busybox ping -c 1 10.72.1.5; busybox ping -c 1 172.18.0.5"
	vm.Await("the collision to be logged", "journalctl -u safe-ipam-agent | grep 'route-shadowed network=older'")
	vm.Try("docker network create --subnet 10.72.1.0/24 bad").Expect(t, 1, "overlaps the route 10.72.0.0/15 (wg0)")
	vm.Run("safe-ipam move older; busybox ping -c 1 10.73.5.5; docker network create up1; " +
		"docker network create --ipam-driver safe-ipam up2;" + reachesOffice)

	// Its ranges are remembered while it is down.
	vm.Run("wg-quick down wg0; docker network create down1; docker network create --ipam-driver safe-ipam down2; wg-quick up wg0;" +
		reachesOffice)
	vm.Await("a clean bill of health", "safe-ipam doctor")

	// The name server lies behind the router, and resolv.conf has only systemd-resolved's own address.
	lab.Omits(t, vm.Run("cat /etc/resolv.conf"), "10.53.0.53")
	for _, driver := range []string{"default", "safe-ipam"} {
		vm.Try("docker network create --subnet 10.53.0.0/24 bad --ipam-driver "+driver).Expect(t, 1, "10.53.0.53")
	}
	vm.Run("resolvectl dns wg0 10.54.0.53")
	vm.Await("a VPN's name server to be protected",
		"docker network rm bad || true; docker network create --ipam-driver safe-ipam --subnet 10.54.0.0/24 bad 2>&1 | grep 10.54.0.53")
}

func TestDockerInDocker(t *testing.T) {
	vm := boot(t, current)
	// The image is the machine's own programs.
	vm.Run("dpkg -i " + current + `.deb; mkdir /tmp/dind; cd /tmp/dind; mkdir -p etc var/lib run tmp usr; ln -s ../run var/run
ln -s usr/bin usr/sbin usr/lib usr/lib64 .; cp -a /etc/alternatives /etc/passwd /etc/group /etc/protocols etc
tar -c . | docker import - dind; docker network create --subnet 172.30.0.0/16 jobs
docker run --detach --name dind --privileged --network jobs --volume /usr:/usr:ro --volume /var/lib/docker dind safe-ipam wrap -- dockerd`)
	const inner = "docker exec dind "
	const refuses = inner + "docker network create --subnet 172.30.0.0/16 bad 2>&1 | grep 'default gateway 172.30.0.1'"
	vm.Await("the inner engine", inner+"docker info")
	vm.Run(refuses)
	vm.Run("tar -C /tmp/box -c . | docker exec -i dind docker import - box;" + inner + "docker network create job;" + inner +
		"docker run --rm --network job box ping -c 1 " + lab.Beyond)

	vm.Run(`echo '{"labels": ["reloaded=yes"]}' | docker exec -i dind sh -c 'mkdir -p /etc/docker; cat >/etc/docker/daemon.json'; docker kill --signal HUP dind`)
	vm.Await("the reload", inner+"docker info | grep reloaded=yes")
	vm.Run(refuses)

	for _, signal := range []string{"STOP", "KILL"} {
		took := vm.Run(inner + `sh -ec 'began=$(date +%s%3N); pkill --signal ` + signal + ` -f "^safe-ipam agent"
			curl -sf --unix-socket /run/docker.sock http://docker/info >/dev/null; took=$(($(date +%s%3N) - began)); echo $took; [ $took -lt 10000 ]'`)
		t.Logf("after SIG%s of the agent, the API answers in %s ms", signal, took)
		vm.Await("the guard to be back", inner+"safe-ipam guard status")
		vm.Run(refuses)
	}
	lab.Equal(t, "exit status", vm.Run("docker stop --time 60 dind >/dev/null; docker inspect --format {{.State.ExitCode}} dind"), "0")
}

func TestRootless(t *testing.T) {
	vm := boot(t, current)
	const asDev = `runuser -u dev -- env XDG_RUNTIME_DIR=/run/user/1000 DOCKER_HOST=unix:///run/user/1000/docker.sock PATH=/usr/share/docker.io/contrib:/usr/bin:/usr/sbin sh -ec `
	vm.Run("dpkg -i " + current +
		".deb; loginctl enable-linger dev; systemctl start user@1000; modprobe -a ip_tables nf_tables br_netfilter")
	vm.Run("ln -sf /usr/bin/docker /usr/share/docker.io/contrib")                         // Debian's script looks for it there.
	vm.Try(asDev + "'cd; dockerd-rootless-setuptool.sh install --force --skip-iptables'") // It gives Docker only 3 s.
	vm.Await("the rootless engine", asDev+"'docker info'")
	vm.Run("tar -C /tmp/box -c . |" + asDev + "'docker import - box'")
	t.Log(vm.Run(asDev + "'safe-ipam install --exclude 10.72.0.0/24'"))
	const works = `'docker network create --ipam-driver safe-ipam app >/dev/null; docker run --rm --network app box true
docker network inspect --format "{{(index .IPAM.Config 0).Subnet}}" app; docker network rm app >/dev/null'`
	lab.Equal(t, "the subnet", vm.Run(asDev+works), "10.72.1.0/24")
	vm.Try(asDev+"'safe-ipam doctor'").Expect(t, 0, "[host-hidden]", "rootless")
	vm.Run(asDev + "'systemctl --user restart docker'")
	vm.Await("the driver after a restart", asDev+works)
	vm.Run(asDev + "'safe-ipam uninstall'")
	lab.Equal(t, "files of the system's", vm.Run(ourFiles), "")
}
