package engine_test

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/test/lab"
)

// This file has the twins' containers of every kind, and their odd default routes.

// A kind is a way to run a container. In its flags NETWORK stands for a project's network, and for the
// container of that name.
type kind struct {
	flags string
	// attached has a client stay with it, and paused has it paused.
	attached, paused bool
	// works is a line of shell, for the host, that succeeds while the container named $0 has what makes it this kind.
	works string
}

var kinds = map[string]kind{
	"plain":    {flags: "--network NETWORK"},
	"rm":       {flags: "--network NETWORK --rm --volume /data"},
	"paused":   {flags: "--network NETWORK", paused: true},
	"attached": {flags: "--network NETWORK --interactive", attached: true},
	"sidecar":  {flags: "--network container:NETWORK"},
	"host-gateway": {
		flags: "--network NETWORK --add-host host.docker.internal:host-gateway",
		works: `docker network connect bridge "$0" && docker network disconnect bridge "$0"`,
	},
	"socket": {
		flags: "--network NETWORK --volume /run/docker.sock:/docker.sock",
		works: `[ "$(docker exec "$0" busybox stat -c %i /docker.sock)" = "$(stat -c %i /run/docker.sock)" ]`,
	},
	"volume": {flags: "--network NETWORK --volume /data", works: `docker exec "$0" sh -c '[ -e /data/first ]'`},
}

// startKinds runs some kinds in a project of the protected host's, and returns their names.
func (w *twins) startKinds(p app) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(kinds)) {
		if w.random.IntN(2) == 0 {
			continue
		}
		k, d := kinds[name], w.protected.Docker
		names = append(names, name)
		run := strings.Fields(fmt.Sprintf("run --stop-signal KILL --name %s %s", name, strings.ReplaceAll(k.flags, "NETWORK", p.name)))
		if k.attached {
			cmd := d.Command("docker", append(run, lab.Image, "busybox", "cat")...)
			_, err := cmd.StdinPipe() // It stays open.
			lab.Must(w, err)
			d.Start(cmd)
			lab.Await(w, "an attached container", func() bool { return strings.Contains(containerStates(d), name+":running") })
		} else {
			d.Run("docker", append(run, "--detach", lab.Image, "sleep", "86400")...)
		}
		if strings.Contains(k.flags, "/data") {
			d.Docker("exec "+name+" sh -c", ">/data/first")
		}
		if k.paused {
			d.Docker("pause", name)
		}
	}
	w.Logf("%s has the containers %v", p.name, names)
	return names
}

// A census is what must come through protect.
type census struct{ dockerd, processes, states, volumes string }

func takeCensus(d *lab.Docker) census {
	c := census{dockerd: dockerdPID(d), states: containerStates(d), volumes: d.Run("sh", "-c", "docker volume ls -q | sort")}
	if c.states != "" {
		c.processes = processes(d)
	}
	return c
}

// checkKinds fails unless each container has kept its process, or Docker was restarted on request and each runs again.
func (w *twins) checkKinds(p app, names []string, before census, mayRestart bool) {
	d := w.protected.Docker
	after := takeCensus(d)
	if mayRestart && after.dockerd != before.dockerd {
		after.dockerd, after.processes = before.dockerd, before.processes
	}
	lab.Equal(w, "the containers", after, before)
	for _, name := range names {
		if works := kinds[name].works; works != "" {
			d.Try("sh", "-c", works, name).Expect(w, 0)
		}
		connects := func(container string) bool { return d.Running(container).Connects(lab.Beyond, lab.EchoPort, quickly) }
		if !eventually(func(int) bool { return connects(name) == connects(p.name) }) {
			w.Errorf("container %s does not reach the outside as %s does", name, p.name)
		}
	}
	if len(names) > 0 {
		d.Docker("rm --force", names...)
	}
}

// An oddRoute is a default route whose gateway lies in Docker's usual range, and which harms no bare host.
type oddRoute struct {
	gateway string
	lines   []string
}

var oddRoutes = map[string]oddRoute{
	"on-link":        {"172.31.1.254", []string{"route replace default via GATEWAY dev eth0 onlink"}},
	"on-link-nearby": {"172.18.0.254", []string{"route replace default via GATEWAY dev eth0 onlink"}},
	"multipath":      {"172.18.1.254", []string{"route replace default nexthop via GATEWAY dev eth0 onlink nexthop via ROUTER dev eth0"}},
	"worse-metric":   {"172.17.0.254", []string{"route replace default via GATEWAY dev spare0 onlink metric 600"}},
	"unused-table": {
		"172.18.0.1",
		[]string{"route replace GATEWAY dev spare0 table 100", "route replace default via GATEWAY dev spare0 table 100"},
	},
}

func (w *twins) addOddRoute() {
	name := draw(w.random, slices.Sorted(maps.Keys(oddRoutes))...)
	odd := oddRoutes[name]
	w.Logf("it gets the default route %s", name)
	gateway := netip.MustParseAddr(odd.gateway)
	w.used.Add(netip.PrefixFrom(gateway, gateway.BitLen()))
	w.both(func(s site) {
		if strings.Contains(odd.lines[0], "eth0") {
			s.router.IP("addr replace " + odd.gateway + "/32 dev lan")
		}
		for _, line := range odd.lines {
			s.IP(strings.NewReplacer("GATEWAY", odd.gateway, "ROUTER", w.router).Replace(line))
		}
	})
}
