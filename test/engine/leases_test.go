package engine_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// These are the ways in which an address could be given twice, or kept for ever.

const macvlanOnTheLAN = "--driver macvlan --ipam-opt network-driver=macvlan --subnet 192.168.1.0/24 --gateway 192.168.1.1 "

// A trap holds back the answer to one call of dockerd's.
type trap struct {
	call           atomic.Value
	sprung, opened chan struct{}
}

func newTrap() *trap { return &trap{sprung: make(chan struct{}, 1), opened: make(chan struct{}, 1)} }

func (tr *trap) answered(call string) {
	if tr.call.CompareAndSwap(call, "") {
		tr.sprung <- struct{}{}
		<-tr.opened
	}
}

// during starts a docker command, and runs event when the plugin has answered its call.
func (tr *trap) during(d *lab.Docker, call, command string, event func()) {
	tr.call.Store(call)
	d.Start(d.Command("docker", strings.Fields(command)...))
	lab.Await(d.T, call, func() bool { return len(tr.sprung) > 0 })
	<-tr.sprung
	event()
	tr.opened <- struct{}{}
}

// emptyStateDir does what a reinstall would.
func emptyStateDir(d *lab.Docker) {
	d.Run("find", stateDir(d), "-type", "f", "-delete")
}

func loseState(d *lab.Docker) {
	d.Docker("plugin disable --force", lab.PluginName)
	emptyStateDir(d)
	d.Docker("plugin enable", lab.PluginName)
}

func TestKilledDuringNetworkRemoval(t *testing.T) {
	t.Parallel()
	for _, restored := range []bool{false, true} {
		t.Run(fmt.Sprint("restored=", restored), func(t *testing.T) {
			d, _ := bareDocker(t, "--live-restore")
			tr := newTrap()
			p := d.ServeRelayed(tr.answered)
			d.IP("link set dev eth1 up")
			d.Network("stays", macvlanOnTheLAN+"--opt parent=eth0")
			d.Network("goes", macvlanOnTheLAN+"--opt parent=eth1")
			first := d.Container("first", "--network stays")
			if restored { // Then the plugin does not know the networks' ids.
				p.Shut()
				d.Run("rm", "-r", d.StateDir(), "/run/docker/plugins/safe-ipam.sock")
				p = d.ServeRelayed(tr.answered)
				d.CLI("repair").Expect(t, 0, "restore pool")
			}

			tr.during(d, "ReleasePool", "network rm goes", func() { d.Daemon.Stop(syscall.SIGKILL) })
			d.StartDaemon()
			lab.Equal(t, "releases that Docker made",
				strings.Count(p.Log(), `msg="subnet released`)+strings.Count(p.Log(), "subnet was not held"), 2)
			lab.Equal(t, "held", given(d), "192.168.1.0/24")
			lab.Equal(t, "addresses", first+" "+d.Container("second", "--network stays"), "192.168.1.2 192.168.1.3")
			d.CLI("repair").Expect(t, 0, "nothing to change")

			d.Docker("rm --force first second")
			d.Docker("network rm stays")
			lab.Equal(t, "held at the end", given(d), "")
		})
	}
}

func TestNewNetworkOnALostOnesLAN(t *testing.T) {
	const warning = "may have the same addresses"
	d, _ := docker(t)
	d.IP("link set dev eth1 up", "link set dev eth2 up")
	d.Network("lost", macvlanOnTheLAN+"--opt parent=eth0")
	d.Container("old1", "--network lost") // A first install needs no repair.
	d.Container("old2", "--network lost")

	loseState(d)
	d.Network("new", macvlanOnTheLAN+"--opt parent=eth1")
	lab.Await(t, "the second warning", func() bool { return strings.Count(d.Daemon.Log(), warning) == 2 })
	d.TryDocker("run --rm --network lost "+lab.Image+" true").Expect(t, 125, "safe-ipam repair")
	lab.Equal(t, "address given in spite of it", d.Container("new1", "--network new"), d.Addresses("old1"))

	d.CLI("repair").Expect(t, 0, "192.168.1.2 in 192.168.1.0/24: it is in use twice, on network lost, new", "restore address 192.168.1.3")
	d.Docker("restart new1")
	lab.Equal(t, "address after the restart", d.Addresses("new1"), "192.168.1.4")
	d.CLI("repair").Expect(t, 0, "nothing to change")
	d.Docker("rm --force old1")
	d.Network("third", macvlanOnTheLAN+"--opt parent=eth2")
	lab.Equal(t, "address once it is free", d.Container("third1", "--network third"), "192.168.1.2")
	lab.Equal(t, "warnings", strings.Count(d.Daemon.Log(), warning), 2)
}

func TestPowerCutsAmongStartingContainers(t *testing.T) {
	d, _ := bareDocker(t)
	tr := newTrap()
	d.ServeRelayed(tr.answered)
	d.Network("small", "--subnet 10.9.0.0/29 --aux-address printer=10.9.0.3")
	d.Docker("create --name auto --network small " + lab.Image + " sleep 999")
	d.Docker("create --name fixed --network small --ip 10.9.0.6 " + lab.Image + " sleep 999")
	for _, container := range []string{"fixed", "auto", "auto", "fixed", "auto", "auto"} {
		tr.during(d, "RequestAddress", "start "+container, d.Reboot)
		d.ServeRelayed(tr.answered)
		d.StartDaemon()
	}

	d.Docker("start fixed")
	var got []string
	for i := range 3 {
		got = append(got, d.Container(fmt.Sprint("c", i), "--network small"))
	}
	lab.Equal(t, "addresses", strings.Join(got, " "), "10.9.0.2 10.9.0.4 10.9.0.5")
	run := "run --rm --network small "
	if !isBefore(d, "29") {
		d.TryDocker(run+"--ip 10.9.0.3 "+lab.Image+" true").Expect(t, 125, "auxiliary")
	} else { // This dockerd's words leave no way to refuse it.
		d.Docker(run + "--ip 10.9.0.3 " + lab.Image + " true")
	}
	d.TryDocker(run+lab.Image+" true").Expect(t, 125, "no address is free")

	d.CLI("repair").Expect(t, 0)
	d.TryDocker(run+"--ip 10.9.0.3 "+lab.Image+" true").Expect(t, 125, "auxiliary")
}

func TestRepairOfASwarmScopedMacvlan(t *testing.T) {
	d, _ := docker(t)
	d.Docker("swarm init --advertise-addr", lab.HostAddr)
	d.Docker("network create --config-only --ipam-driver safe-ipam --ipam-opt network-driver=macvlan --opt parent=eth0 --subnet " +
		"192.168.1.0/24 --ip-range 192.168.1.64/28 config")
	d.Docker("network create --driver macvlan --scope swarm --attachable --config-from config lan")
	first := d.Container("first", "--network lan")
	lab.Equal(t, "repair", d.CLI("repair").String(), "nothing to change")

	loseState(d)
	d.CLI("repair").Expect(t, 0, "restore pool 192.168.1.0/24", "restore address "+first)
	lab.Equal(t, "addresses", first+" "+d.Container("second", "--network lan"), "192.168.1.64 192.168.1.65")
}
