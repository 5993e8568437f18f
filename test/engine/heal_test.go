package engine_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

var kills = flag.Int("heal.kills", 3, "how often TestAgentHealsAfterKills kills the daemon")

// unattended returns a dockerd with the default installation.
func unattended(t *testing.T, flags ...string) *lab.Docker {
	d, _ := bareDocker(t, flags...)
	d.InstallWithAgent()
	return d
}

func isRunning(d *lab.Docker, container string) bool {
	return d.Docker("inspect --format {{.State.Status}}", container) == "running"
}

// awaitBack waits for containers to run, and logs how long that took.
func awaitBack(d *lab.Docker, containers ...string) {
	d.T.Helper()
	start := time.Now()
	for _, name := range containers {
		lab.Await(d.T, name+" to be back", func() bool { return isRunning(d, name) })
	}
	d.T.Logf("%v back after %.1f s", containers, time.Since(start).Seconds())
	noAddressTwice(d)
}

// noAddressTwice compares the addresses of the running containers, as of one moment.
func noAddressTwice(d *lab.Docker) {
	d.T.Helper()
	owners := map[string]string{}
	for name, addrs := range d.RunningAddresses() {
		for _, addr := range addrs {
			if other := owners[addr]; other != "" {
				d.T.Errorf("%s and %s both have %s", name, other, addr)
			}
			owners[addr] = name
		}
	}
}

// crash kills a container's process behind dockerd's back.
func crash(d *lab.Docker, container string) {
	d.T.Helper()
	d.Run("sh", "-c", "kill -9 "+d.Docker("inspect --format {{.State.Pid}}", container))
}

func TestAgentHealsAfterKills(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	d := h.StartDocker(h.StartContainerd())
	d.InstallWithAgent()
	d.Network("ours", "--subnet 10.9.0.0/24")
	d.Docker("network create --subnet 10.8.0.0/24 control")
	flags := map[string]string{}
	for i := range 5 {
		for network, prefix := range map[string]string{"ours": "10.9.0.10", "control": "10.8.0.10"} {
			name := fmt.Sprint(network, i)
			if flags[name] = "--restart always --network " + network; i > 0 {
				flags[name] += fmt.Sprint(" --ip ", prefix, i)
			}
			d.Container(name, flags[name])
		}
	}
	all := slices.Sorted(maps.Keys(flags))

	random := rand.New(rand.NewPCG(11, 0))
	for round := range *kills {
		for _, name := range all { // Docker 20.10 can deadlock when containers on one network stop at the same moment.
			d.Docker("stop", name)
		}
		starting := all
		if round == 0 {
			// Not every kill loses an answer of the driver's, so the address of ours4 is leaked here for certain.
			// ours4 is not started before the kill: a start that is cut short can leave a task in containerd,
			// and the agent's start of ours4 would then fail.
			_, err := d.Client().RequestAddress("10.9.0.0/24", "10.9.0.104")
			lab.Must(t, err)
			starting = slices.DeleteFunc(slices.Clone(all), func(name string) bool { return name == "ours4" })
		}
		asked := func() int { return strings.Count(d.Daemon.Log(), "address given out") }
		enough := asked() + 1 + random.IntN(4)
		d.Start(d.Command("sh", append([]string{
			"-c", `for name; do docker start "$name" & done >/dev/null 2>&1; wait`, "sh",
		}, starting...)...))
		lab.Await(t, "containers to be starting", func() bool { return asked() >= enough })
		d.Restart(syscall.SIGKILL)

		start := time.Now()
		for _, name := range all {
			var cause string
			lab.Await(t, name+" to be back", func() bool {
				cause = d.Docker("inspect --format {{.State.Error}}", name)
				return !strings.Contains(cause, "IpamDriver")
			})
			// dockerd has faults of its own after a kill, with either driver.
			if !isRunning(d, name) {
				t.Logf("round %d: Docker left %s down: %s", round, name, cause)
				d.Docker("rm --force", name)
				d.TryDocker("run --detach --stop-signal KILL --name " + name + " " + flags[name] + " " + lab.Image + " sleep 86400")
				lab.Await(t, name+" to be made anew", func() bool { return isRunning(d, name) })
			}
		}
		t.Logf("round %d: all run after %.1f s", round, time.Since(start).Seconds())
		noAddressTwice(d)
		if round == 0 {
			d.Daemon.AwaitLog(`down for want of an address\" container=ours4`)
		}
	}
}

func TestAgentHealsAFailedIP6(t *testing.T) {
	d := unattended(t)
	d.Network("app", "--ipv6 --subnet 10.9.0.0/24 --subnet fd09::/64")
	d.Container("holder", "--network app --ip 10.9.0.9 --ip6 fd09::9")
	run := func(name, flags string) lab.Result {
		return d.TryDocker("run --detach --stop-signal KILL --name " + name + " " + flags + " " + lab.Image + " sleep 999")
	}
	run("failed", "--restart always --network app --ip 10.9.0.5 --ip6 fd09::9").Expect(t, 125, "already in use")
	run("rival", "--restart always --network app --ip 10.9.0.9").Expect(t, 125, "already in use")
	run("once", "--network app --ip 10.9.0.5").Expect(t, 125, "already in use")
	run("web", "--restart always --network app --ip 10.9.0.5").Expect(t, 125, "already in use")
	d.Docker("stop holder") // Its address is free now, but is no leak.
	awaitBack(d, "web")
	lab.Equal(t, "running", d.Docker("ps --format {{.Names}}"), "web")
	d.Docker("start holder")
}

func TestAgentHealsAfterTheDriverWasOff(t *testing.T) {
	d := unattended(t)
	d.Network("bare", "--subnet 10.9.0.0/24")
	d.Docker("network create --ipam-driver safe-ipam:v1 --subnet 10.7.0.0/24 tagged")
	d.Network("doomed", "--subnet 10.8.0.0/24")
	d.Container("one", "--restart always --network bare --ip 10.9.0.2")
	d.Container("two", "--restart on-failure --network tagged --ip 10.7.0.2")
	d.Container("guest", "--restart always --network container:one")
	d.Container("stopped", "--restart unless-stopped --network bare --ip 10.9.0.3")

	d.Docker("plugin disable --force", lab.PluginName)
	crash(d, "one")
	crash(d, "two")
	commands := []*lab.Process{d.Start(d.Command("docker", "stop", "stopped")), d.Start(d.Command("docker", "network", "rm", "doomed"))}
	for _, name := range []string{"one", "two", "guest"} {
		if name == "guest" {
			crash(d, name)
		}
		lab.Await(t, name+" to stay down", func() bool {
			return d.TryDocker("inspect --format {{.State.Status}}", name).String() == "exited"
		})
	}
	lab.Await(t, "the commands", func() bool { return commands[0].Exited() && commands[1].Exited() })
	d.Docker("plugin enable", lab.PluginName)

	awaitBack(d, "one", "two", "guest")
	lab.Equal(t, "held", given(d), "10.7.0.0/24 10.9.0.0/24")
	lab.Equal(t, "the container that was stopped runs", isRunning(d, "stopped"), false)
	d.Docker("start stopped")
}

func TestAgentHealsALostState(t *testing.T) {
	d := unattended(t)
	populate(d, lab.PluginName)
	d.Docker("update --restart always fixed2 auto2")
	d.Docker("plugin disable", lab.AgentName)
	d.Docker("plugin rm --force", lab.PluginName)
	d.Install()
	for _, name := range []string{"fixed2", "auto2"} {
		crash(d, name)
		lab.Await(t, name+" to stay down", func() bool { return d.Docker("inspect --format {{.State.Status}}", name) == "exited" })
	}
	d.Docker("plugin enable", lab.AgentName)
	awaitBack(d, "fixed2", "auto2")

	d.Docker("plugin rm --force", lab.PluginName)
	d.InstallBoth()
	lab.Await(t, "the second repair", func() bool { return given(d) == "10.9.0.0/24 10.72.0.0/24" })
	allStart(d)
}

func TestAgentFollowsTheDaemon(t *testing.T) {
	d := unattended(t, "--live-restore")
	d.Network("app", "")
	challenges := func() int { return strings.Count(d.Daemon.Log(), "answered its own check") }
	heal := func() {
		id, err := d.Client().Pin("10.5.0.0/24")
		lab.Must(t, err)
		_, err = d.Client().RequestAddress(id, "")
		lab.Must(t, err)
		d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.5.0.0/24 again").Expect(t, 1)
		lab.Await(t, "the leak to be freed", func() bool { return !strings.Contains(given(d), "10.5.0.0/24") })
	}
	heal()
	before := challenges()
	heal()
	lab.Equal(t, "further challenges", challenges()-before, 0)

	d.Restart(syscall.SIGTERM)
	heal()
}

func TestAgentTellsOfNetworksWithNoAddress(t *testing.T) {
	d := unattended(t)
	d.IP("link set dev eth1 up")
	d.Docker("network create --subnet 10.72.0.0/23 " + addressless(d) + " hidden")
	d.Docker("network create --driver macvlan --opt parent=eth1 --subnet 10.73.0.0/16 vlan")
	lab.Await(t, "the driver to hear", func() bool {
		return d.CLI("check", "10.72.1.0/24").Status == 1 && d.CLI("pick").String() == "10.72.2.0/24" &&
			d.CLI("pick", "--size", "16").String() == "10.74.0.0/16"

	})
	lab.Equal(t, "a large block", d.Network("large", "--ipam-opt size=16").String(), "10.74.0.0/16")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.72.0.0/24 pinned").Expect(t, 1, "another Docker network's")

	// The driver's list is out of date for a moment, and must refuse nothing by it.
	d.Docker("plugin disable", lab.AgentName)
	d.Docker("network rm hidden vlan")
	d.Network("pinned", "--subnet 10.72.0.0/23")
	d.Network("other", "--subnet 10.73.0.0/16")
}

// dockerd keeps no trace of a stop for a container that is down.
func TestAgentStartsNothingThatWasStopped(t *testing.T) {
	d := unattended(t)
	d.Network("app", "")
	for _, policy := range []string{"unless-stopped", "always"} {
		names := []string{policy, "witness-" + policy}
		d.Container(names[1], "--network app --restart always")
		d.Container(names[0], "--network app --restart "+policy)
		d.Docker("stop", names...)
		// A state that cannot be opened fails a start at once, where a driver that is off takes 15 s.
		d.Docker("plugin disable --force", lab.PluginName)
		file := filepath.Join(stateDir(d), store.FileName)
		d.Run("sh", "-ec", `mv "$0" kept; mkdir "$0"`, file)
		d.Docker("plugin enable", lab.PluginName)
		d.TryDocker("start", names...).Expect(t, 1, "cannot open its state")
		d.Docker("stop", names[0])
		d.Docker("plugin disable --force", lab.PluginName)
		d.Run("sh", "-ec", `rmdir "$0"; mv kept "$0"`, file)
		d.Docker("plugin enable", lab.PluginName)

		awaitBack(d, names[1]) // The agent takes the newest first.
		lab.Equal(t, "the stopped one runs, with the policy "+policy, isRunning(d, names[0]), false)
		d.Docker("rm --force", names...)
		d.SwitchGuard("on") // For the other policies it takes the guard to know.
	}
}
