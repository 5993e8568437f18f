package main

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"safe-ipam/test/lab"
)

// downtime compares how long containers are down under protect --restart, and in a bare host's restart
// with a restart policy.
func (b bench) downtime() {
	const containers = 20
	host := func(flags string) *lab.Docker {
		h, _ := b.lanHost()
		d := h.StartDocker()
		d.Docker("network create app")
		for i := range containers {
			d.Container(fmt.Sprint("c", i), "--network app "+flags)
		}
		return d
	}
	protected, bare := host(""), host("--restart always")
	on := " on Docker " + bare.Docker("version --format {{.Server.Version}}")
	command := []string{"unprotect", "protect"}
	b.ratio(fmt.Sprintf("The longest that one of %d containers is down%s, `--restart` over a bare host's restart", containers, on), 2, 7,
		func() time.Duration {
			command[0], command[1] = command[1], command[0]
			protected.CLI(command[0], "--yes", "--restart").Expect(b, 0, "done restart")
			return b.longestDown(protected)
		},
		func() time.Duration {
			bare.Restart(syscall.SIGTERM)
			return b.longestDown(bare)
		})
}

// longestDown returns the longest time from a container's last exit to its last start.
func (b bench) longestDown(d *lab.Docker) (longest time.Duration) {
	for line := range strings.Lines(d.Run("sh", "-c",
		"docker inspect --format '{{.State.FinishedAt}} {{.State.StartedAt}}' $(docker ps -aq)")) {
		times := strings.Fields(line)
		finished, err := time.Parse(time.RFC3339, times[0])
		lab.Must(b, err)
		started, err := time.Parse(time.RFC3339, times[1])
		lab.Must(b, err)
		longest = max(longest, started.Sub(finished))
	}
	return longest
}
