package engine_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/test/lab"
)

const overlay = "network create --driver overlay --ipam-driver " + lab.PluginName + " "

// allocated waits for the leader to give an overlay its subnet.
func allocated(d *lab.Docker, network string) string {
	d.T.Helper()
	lab.Await(d.T, "the subnet of "+network, func() bool { return d.Docker("network inspect --format {{.Driver}}", network) != "" })
	return d.Subnet(network).String()
}

func addressOn(d *lab.Docker, container, network string) string {
	d.T.Helper()
	return d.Docker("inspect --format", fmt.Sprintf("{{(index .NetworkSettings.Networks %q).IPAddress}}", network), container)
}

// overlayUse returns what a node's driver says of its overlays.
func overlayUse(d *lab.Docker) string {
	d.T.Helper()
	var uses []string
	for _, n := range lab.JSON[api.Status](d.T, d.CLI("status", "--json")).Networks {
		if n.Overlay {
			uses = append(uses, fmt.Sprintf("%s %s %d", n.Names, n.Subnet, n.Used))
		}
	}
	return strings.Join(uses, ", ")
}

func TestSwarm(t *testing.T) {
	parallel(t)
	s := lab.NewSwarm(t, 3, 1, (*lab.Docker).InstallWithAgent).Init("")
	leader, worker := s.Leader(), s.Nodes[3]
	const database, nameServer = "10.0.1.200", "10.0.0.200" // where Swarm's own driver puts its first overlay, and ingress
	s.Router.IP("addr add "+database+" dev lo", "addr add "+nameServer+" dev lo")
	lab.Equal(t, "the worker's own block", worker.Network("local", "").String(), "10.72.0.0/24")

	leader.Docker("network create --driver overlay control")
	leader.Docker(overlay + "--attachable app")
	lab.Equal(t, "subnet", allocated(leader, "app"), "10.79.255.0/24")
	leader.Service("control", "--mode global --network control --publish 8080:80")
	leader.Service("web", "--mode global --network app")
	s.AwaitTasks("control", 4)
	s.AwaitTasks("web", 4)
	for i, d := range s.Nodes {
		next, task := s.Nodes[(i+1)%4], d.Tasks("web")[0]
		lab.Await(t, "a task to reach another node's", func() bool { return d.Reaches(task, addressOn(next, next.Tasks("web")[0], "app")) })
		lab.Equal(t, "a task reaches the LAN", d.Reaches(task, database) && d.Reaches(task, nameServer), true)
	}
	control := worker.Tasks("control")[0]
	lab.Equal(t, "the control reaches the router", worker.Reaches(control, lab.Beyond), true)
	lab.Equal(t, "the control reaches the LAN", worker.Reaches(control, database) || worker.Reaches(control, nameServer), false)

	// The gateway, the service, and a task and a load balancer on each node.
	lab.Equal(t, "on the leader", overlayUse(leader), "[app] 10.79.255.0/24 10")
	lab.Equal(t, "on the worker", overlayUse(worker), "[app] 10.79.255.0/24 3")
	leader.CLI("status", "--verbose").Expect(t, 0, "10 of 254 used app (overlay, on all nodes)")
	leader.CLI("metrics").Expect(t, 0, `safe_ipam_network_addresses{network="app",state="used"} 10`)

	// A duplicate waits for the address, until Docker gives up.
	worker.Container("fixed", "--network app --ip 10.79.255.100")
	leader.Start(leader.Command("docker", "run", "--name", "twin", "--network", "app", "--ip", "10.79.255.100", lab.Image, "true"))
	leader.Daemon.AwaitLog("address 10.79.255.100 is already in use in overlay subnet")

	replaceIngress(s, nameServer)
	replaceOverlay(s, database)
	deployStack(s)
	lateRoute(s)
}

func replaceIngress(s *lab.Swarm, nameServer string) {
	t, leader, worker := s.T, s.Leader(), s.Nodes[3]
	worker.SetResolvers(nameServer)
	worker.CLI("doctor").Expect(t, 1, "error [overlay-shadowed]: network ingress", "the name server "+nameServer, "Replace ingress")
	typed(leader, strings.NewReplacer(" web", " control").Replace(snippet(t, "docs/swarm.md", "Replace ingress", "sh")))
	lab.Equal(t, "ingress", allocated(leader, "ingress"), "10.79.254.0/24")
	lab.Await(t, "the control to be on the new ingress", func() bool {
		tasks := worker.Tasks("control")
		return len(tasks) == 1 && strings.Contains(worker.TryDocker("exec", tasks[0], "ip", "addr").Stdout, "10.79.254.")
	})
	lab.Equal(t, "reaches the name server", worker.Reaches(worker.Tasks("control")[0], nameServer), true)
	worker.CLI("doctor").Expect(t, 0)
}

func replaceOverlay(s *lab.Swarm, database string) {
	t, leader, worker := s.T, s.Leader(), s.Nodes[3]
	s.Change("service update --detach --update-parallelism 0 --network-add app --network-rm control control")
	lab.Await(t, "the control to reach the LAN", func() bool {
		tasks := worker.Tasks("control")
		return len(tasks) == 1 && worker.Reaches(tasks[0], database)
	})
	s.Change("network rm control")
	leader.Docker("service rm control")
}

func deployStack(s *lab.Swarm) {
	t, leader := s.T, s.Leader()
	file := lab.WriteFile(t, filepath.Join(leader.Dir, "stack.yaml"), snippet(t, "docs/swarm.md", "Use it", "yaml")+`
version: "3.8"
services:
  db: {image: "`+lab.Image+`", command: [sleep, "86400"], stop_signal: KILL, networks: [back], deploy: {mode: global}}`)
	leader.CLI("check", "--strict", "-f", file).Expect(t, 0)
	leader.Docker("stack deploy --resolve-image never -c", file, "shop")
	s.AwaitTasks("shop_db", 4)
	lab.Equal(t, "the stack's subnet", allocated(leader, "shop_back"), "10.79.253.0/24")
	leader.CLI("check", "--strict", "-f", file).Expect(t, 0)
	s.Change("stack rm shop")
	for _, d := range s.Nodes {
		lab.Await(t, "the stack's subnet to be released", func() bool { return !strings.Contains(given(d), "10.79.253.0/24") })
	}
}

// lateRoute has every node learn a route over overlays that exist, of each kind of request.
func lateRoute(s *lab.Swarm) {
	t, leader, worker := s.T, s.Leader(), s.Nodes[3]
	leader.Docker(overlay + "--subnet 10.60.0.0/24 --gateway 10.60.0.9 --ipam-opt unknown=1 pinned")
	allocated(leader, "pinned")
	for _, d := range s.Nodes {
		d.IP("route add 10.79.0.0/16 dev tun0", "route add 10.60.0.0/24 dev tun0")
	}
	leader.Daemon.AwaitLog("code=overlay-shadowed network=pinned")
	leader.PowerOff()
	successor := s.Leader()
	successor.Service("late", "--replicas 3 --replicas-max-per-node 1 --network app --network pinned")
	s.AwaitTasks("late", 3)
	lab.Equal(t, "the worker's tasks", len(worker.Tasks("late")), 1)
	lab.Omits(t, successor.Docker("service ps --no-trunc late"), "Rejected", "Failed")
	for _, network := range []string{"app", "pinned"} {
		lab.Await(t, "a task to reach another node's on "+network, func() bool {
			return worker.Reaches(worker.Tasks("late")[0], addressOn(successor, successor.Tasks("late")[0], network))
		})
	}
	for _, network := range []string{"app", "pinned"} {
		worker.Daemon.AwaitLog("code=overlay-shadowed network=" + network)
	}
	worker.CLI("doctor").
		Expect(t, 1, "warning [overlay-shadowed]: network app: subnet 10.79.255.0/24 overlaps the route 10.79.0.0/16 (tun0)")

	// The node's own networks are judged as ever, by either name.
	for _, flags := range []string{"safe-ipam", "safe-ipam:v1", "safe-ipam:v1 --gateway 10.79.7.1"} {
		worker.TryDocker("network create --subnet 10.79.7.0/24 --ipam-driver "+flags+" harmful").
			Expect(t, 1, "overlaps the route 10.79.0.0/16")
	}
	lab.Contains(t, worker.Create(asCompose("harmful", "safe-ipam:v1", "10.79.7.0/24", "")).Stdout, "overlaps the route 10.79.0.0/16")
	lab.Contains(t, worker.Create(asCompose("harmful", "safe-ipam", "10.79.7.0/24", "10.79.7.1")).Stdout, "overlaps the route 10.79.0.0/16")
	// A worker cannot tell this from an overlay, and has dockerd do so.
	for _, subnet := range []string{"192.168.1", "10.79.7", "172.17.5"} {
		for _, says := range []string{"overlapping", "omit the subnet"} {
			lab.Contains(t, worker.Create(asCompose("harmful", "safe-ipam:v1", subnet+".0/24", subnet+".1")).Stdout, says)
			lab.Omits(t, worker.Run("ip", "-brief", "addr"), subnet+".1/")
		}
	}
	worker.Container("plain", "") // docker0 is still there.
	lab.Equal(t, "a harmless one", worker.Create(asCompose("harmless", "safe-ipam:v1", "10.61.0.0/24", "10.61.0.1")).Status, 201)
	worker.Container("first", "--network harmless --ip 10.61.0.2")
	worker.TryDocker("run --rm --network harmless --ip 10.61.0.2 "+lab.Image+" true").Expect(t, 125, "already in use")
	lab.Equal(t, "an automatic address", worker.Container("second", "--network harmless"), "10.61.0.3")
	lab.Omits(t, overlayUse(worker), "harmless")
}

// asCompose returns a create request that has no IPAM options at all, as Swarm's have none.
func asCompose(name, driver, subnet, gateway string) string {
	return fmt.Sprintf(`{"Name": %q, "IPAM": {"Driver": %q, "Config": [{"Subnet": %q, "Gateway": %q}]}}`, name, driver, subnet, gateway)
}

func TestGuardOnSwarm(t *testing.T) {
	d, _ := bareDocker(t)
	d.Guard()
	d.Network("own", "") // It lies in Swarm's default pool, and far from its start.
	init := "swarm init --advertise-addr " + lab.HostAddr
	d.Docker(init)
	d.IP("addr add 10.0.0.5/24 dev eth1")
	d.TryDocker(init).Expect(t, 1, "already part of a swarm")
	d.Docker(init + " --force-new-cluster")
	d.Docker("swarm leave --force")
	d.Restart(syscall.SIGTERM) // It may have kept the old ingress.

	d.TryDocker(init).
		Expect(t, 1, "10.0.0.0/8, in the Swarm's address pool, overlaps the interface subnet 10.0.0.0/24 (eth1)", "daemon-config --swarm")
	d.TryDocker(init+" --default-addr-pool 192.168.0.0/16").Expect(t, 1, "default gateway 192.168.1.1")
	d.TryDocker(init+" --default-addr-pool 10.72.0.0/14").Expect(t, 1, "10.72.0.0/24")
	typed(d, strings.Replace(snippet(t, "docs/swarm.md", "A new Swarm", "sh"), "swarm init", init, 1))
	lab.Equal(t, "ingress", allocated(d, "ingress"), "10.78.0.0/24")
	d.CLI("doctor").Expect(t, 0)

	for _, create := range []string{overlay, "network create --driver overlay "} {
		d.TryDocker(create+"--subnet 10.0.0.0/16 bad").Expect(t, 1, "network bad: subnet 10.0.0.0/16 overlaps the interface subnet "+
			"10.0.0.0/24 (eth1) and would hide it from the overlay's containers")
		d.TryDocker(create+"--subnet 10.78.0.0/24 bad").Expect(t, 1, "a subnet given out to another network")
	}
	d.TryDocker(overlay+"--ipam-opt siez=20 bad").Expect(t, 1, `option "siez" is unknown`)
	d.TryDocker(overlay+"--ipam-opt size=8 bad").Expect(t, 1, "no IPv4 pool is large enough")
	d.Docker(overlay + "--subnet 10.0.0.0/16 --label safe-ipam.allow-overlap=true meant")
	d.Docker(overlay + "--ipam-opt size=22 wide")
	lab.Equal(t, "subnets", allocated(d, "meant")+" "+allocated(d, "wide"), "10.0.0.0/16 10.79.252.0/22")
	d.CLI("doctor").Expect(t, 0, "note [overlay-shadowed]: network meant")
	// The driver could not tell this one from an overlay.
	lab.Contains(t, d.Create(asCompose("bad", "safe-ipam:v1", "192.168.1.0/24", "192.168.1.1")).
		Stdout, "authorization denied", "default gateway")
	lab.Equal(t, "refused networks", slices.Contains(strings.Fields(d.Docker("network ls --format {{.Name}}")), "bad"), false)
}

// Swarm shows neither a refusal nor a lost record, and tries nothing again for five minutes.
func TestSwarmFaultsAreReported(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallBoth("--pools", "10.50.0.0/24")
	d.Docker("swarm init --advertise-addr", lab.HostAddr)
	d.TryDocker("network create --driver overlay --ipam-driver safe-ipam bare").
		Expect(t, 1, "legacy plugin safe-ipam of type IpamDriver is not supported in swarm mode")
	d.Docker(overlay + "--attachable first")
	allocated(d, "first")
	d.Docker(overlay + "second")
	d.Daemon.AwaitLog("code=overlay-empty network=second")
	d.Service("waiting", "--network second")
	lab.Await(t, "a task that waits", func() bool {
		return strings.HasPrefix(d.Docker("service ps --format {{.CurrentState}} waiting"), "New")
	})
	d.CLI("set", "POOLS+=10.51.0.0/24").Expect(t, 0)
	lab.Equal(t, "once there is room", allocated(d, "second"), "10.51.0.0/24")
	lab.Await(t, "that task to run", func() bool { return len(d.Tasks("waiting")) == 1 })

	d.Container("plain", "--network first --ip 10.50.0.77")
	d.Service("web", "--network first")
	lab.Await(t, "the task", func() bool { return len(d.Tasks("web")) == 1 })
	d.Docker("plugin rm --force", lab.PluginName)
	d.InstallBoth()
	lab.Await(t, "the loss to be found", func() bool { return strings.Contains(d.CLI("doctor").Stdout, "[state-lost]") })
	d.Restart(syscall.SIGTERM)
	lab.Await(t, "the replay", func() bool { return d.CLI("doctor").Status == 0 && len(d.Tasks("web")) == 1 })
}

func TestAHarmfulPinWhereASwarmSeemsToBe(t *testing.T) {
	d, _ := docker(t)
	refused := func(when string) {
		t.Log(when)
		lab.Contains(t, d.Create(asCompose("lan", "safe-ipam:v1", "192.168.1.0/24", "192.168.1.1")).Stdout, "default gateway 192.168.1.1")
	}
	d.Docker("swarm init --advertise-addr", lab.HostAddr)
	lab.Await(t, "docker_gwbridge", func() bool { return d.TryDocker("network inspect docker_gwbridge").Status == 0 })
	refused("on the only manager")
	d.Docker("swarm leave --force")
	refused("after leaving")
	d.Start(d.Command("busybox", "nc", "-u", "-l", "-p", "7946"))
	refused("beside another program that gossips")
}

// Swarm drops their pins and IPAM drivers, and makes their bridges with no call of the API.
func TestGuardSteersSwarmScopedBridges(t *testing.T) {
	d, _ := bareDocker(t)
	d.Guard("--exclude", "172.19.0.0/16,172.20.128.0/17", "--pools", "172.20.0.0/16")
	d.Docker("swarm init --default-addr-pool 10.100.0.0/16 --advertise-addr", lab.HostAddr)
	lab.Await(t, "the standing routes", func() bool { return strings.Contains(d.Steering(), "172.19.0.0/16") })
	for _, name := range []string{"one", "two"} {
		d.Docker("network create --driver bridge --scope swarm", name)
		d.Service(name, "--network "+name)
		lab.Await(t, "the task", func() bool { return len(d.Tasks(name)) == 1 })
	}
	lab.Omits(t, d.Run("ip", "addr"), "inet 172.19.", "inet 172.20.")
	lab.Equal(t, "the driver's own block beside them", d.Network("own", "").String(), "172.20.0.0/24")
	d.SwitchGuard("off")
	lab.Await(t, "the routes to go", func() bool { return d.Steering() == "" })
}
