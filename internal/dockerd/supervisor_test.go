package dockerd

import (
	"testing"

	"safe-ipam/test/lab"
)

func TestSupervisorOf(t *testing.T) {
	const dockerd = 100
	machine := func(more processTree) processTree {
		more[1], more[2] = processEntry{"init", 0}, processEntry{"cron", 1}
		return more
	}
	for name, c := range map[string]struct {
		tree    processTree
		scripts map[int]string
		want    Supervisor
	}{
		"a daemon":             {tree: machine(processTree{dockerd: {"dockerd", 1}})},
		"started from outside": {tree: machine(processTree{dockerd: {"dockerd", 0}})},
		"sudo in a terminal": {
			tree:    machine(processTree{dockerd: {"dockerd", 30}, 30: {"sudo", 20}, 20: {"bash", 10}, 10: {"sshd", 1}}),
			scripts: map[int]string{20: "-bash"},
		},
		"in the background of a job": {
			tree:    machine(processTree{dockerd: {"dockerd", 20}, 21: {"safe-ipam", 20}, 20: {"sh", 1}}),
			scripts: map[int]string{20: "for i in 1; do dockerd & done; safe-ipam protect"},
		},
		"adopted by a container's sleep": {tree: processTree{dockerd: {"dockerd", 1}, 1: {"sleep", 0}}},
		"a loop": {
			tree:    machine(processTree{dockerd: {"dockerd", 20}, 20: {"keep-docker", 1}}),
			scripts: map[int]string{20: "sh keep-docker\nwhile true\ndo\n  dockerd\ndone"}, want: Script,
		},
		"runit, with a logger": {tree: machine(processTree{dockerd: {"dockerd", 20}, 21: {"svlogd", 20}, 20: {"runsv", 1}}), want: "runsv"},
		"s6, by way of a script": {
			tree:    machine(processTree{dockerd: {"dockerd", 30}, 30: {"run", 20}, 20: {"s6-supervise", 1}}),
			scripts: map[int]string{30: "sh ./run\ndockerd"}, want: "s6-supervise",
		},
		"a container's only process": {tree: processTree{1: {"dockerd", 0}}, want: Container},
		"Docker in Docker": {
			tree: processTree{dockerd: {"dockerd", 1}, 200: {"containerd-shim", 1}, 1: {"docker-init", 0}}, want: Container,
		},
	} {
		pid := dockerd
		if c.tree[1].name == "dockerd" {
			pid = 1
		}
		lab.Equal(t, name, c.tree.supervisorOf(pid, func(pid int) string { return c.scripts[pid] }), c.want)
	}
}
