package vm_test

import (
	"flag"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

var boots = flag.Int("vm.boots", 10, "how many reboots, and how many power cuts")

func TestReboots(t *testing.T)   { tryBoots(t, (*lab.VM).Reboot) }
func TestPowerCuts(t *testing.T) { tryBoots(t, (*lab.VM).PowerCut) }

// Docker gives a container that has asked for no address whichever is next, so only
// those with a fixed one, or alone on their network, can be held to theirs.
func tryBoots(t *testing.T, boot func(*lab.VM)) {
	vm := machineWithContainers(t)
	const addresses = `[ "$(pgrep -c -x sleep)" = 20 ]
docker inspect --format '{{.Name}} {{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}' $(docker ps -q) | sort`
	before := vm.Run(addresses)
	for round := range *boots {
		began := time.Now()
		boot(vm)
		vm.Await("all containers to run", addresses)
		t.Logf("boot %d: all run after %.0f s", round+1, time.Since(began).Seconds())
		lab.Equal(t, "the addresses", vm.Run(addresses), before)
		vm.Run("docker exec fixed1 ping -c 1 fixed3; docker exec alone1 ping -c 1 " + lab.Beyond)
		vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	}
	vm.Await("a clean bill of health", "safe-ipam doctor")
}

func machineWithContainers(t *testing.T) *lab.VM {
	vm := boot(t, current)
	install(vm)
	vm.Run(`safe-ipam guard on
docker network create --ipam-driver safe-ipam --subnet 10.80.0.0/24 net0
docker network create --ipam-driver safe-ipam:v1 --subnet 10.80.1.0/24 net1
for i in $(seq 16); do docker run --name fixed$i --restart always --network net$((i % 2)) --ip 10.80.$((i % 2)).$((i + 10)) ` + idle +
		`; done
for i in $(seq 4); do
	docker network create --ipam-driver safe-ipam own$i
	docker run --name alone$i --restart unless-stopped --network own$i ` + idle + `
done
sync`)
	return vm
}

// dockerd syncs none of a new plugin's files.
func TestPowerCutAfterAnUpgrade(t *testing.T) {
	vm := boot(t, current, next)
	install(vm)
	vm.Run("safe-ipam guard on; docker network create --ipam-driver safe-ipam app; docker run --name web --restart always --network app " +
		idle + "; sync")
	vm.Run("dpkg -i " + next + ".deb")
	vm.PowerCut()
	vm.Await("the container", "docker exec web true")
	vm.Await("the guard and the settings", isGuarded+"\n"+hasSettings)
	lab.NeverSays(t, vm.Run("journalctl -b -u safe-ipam-agent"), "the driver was gone")
}
