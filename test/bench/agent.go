package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

const metricsAddr = "127.0.0.1:9477"

// fleetHost returns the default installation with so many networks, and a container on every tenth.
func (b bench) fleetHost(networks int) *lab.Docker {
	h, _ := b.lanHost()
	d := h.StartDocker("--iptables=false") // Its rules make each create slower than the last.
	d.InstallBoth("--metrics", metricsAddr)
	api := b.engineAPI(d)
	for i := range networks {
		name := fmt.Sprint("net", i)
		_, err := api.NetworkCreate(context.Background(), name, client.NetworkCreateOptions{IPAM: &network.IPAM{Driver: "safe-ipam"}})
		lab.Must(b, err)
		if i%10 == 0 {
			d.Container(name, "--network "+name)
		}
	}
	return d
}

func (b bench) agent() {
	small, large := b.fleetHost(50), b.fleetHost(500)
	for _, command := range []string{"status", "doctor", "repair"} {
		b.ratio("`"+command+"`, 500 networks over 50", 10, 15, b.command(large, 0, command), b.command(small, 0, command))
	}
	b.row("A scrape, with 500 networks", "", medians(50, b.scrape(large))[0].Seconds()*1000, 50, " ms")

	var slowest time.Duration
	for round := range 5 {
		for _, change := range []string{"add", "del"} {
			lines := func() int { return strings.Count(large.Daemon.Log(), "network=net1 ") }
			before := lines()
			slowest = max(slowest, b.timed(func() error {
				large.IP(fmt.Sprintf("route %s 10.72.1.%d/32 via %s", change, 100+round, lab.RouterAddr))
				lab.Await(b, "the agent's line", func() bool { return lines() > before })
				return nil
			}))
		}
	}
	b.row("From a change of a route to the agent's line, with 500 networks, at worst", "", slowest.Seconds(), 10, " s")

	agents := []process{small.Managed(lab.AgentName), large.Managed(lab.AgentName)}
	for i, share := range b.load(8*time.Minute, agents...) {
		with := []string{"50", "500"}[i] + " networks"
		b.row("The agent idle, with "+with+": share of a core", "", share, 0.1, "%")
		b.row("The agent idle, with "+with+": memory", "", b.memory(agents[i]), 15, " MB")
	}
	lab.Omits(b, small.Daemon.Log(), "waiting for Docker") // No test runs for long enough to meet a timeout.
}

func (b bench) scrape(d *lab.Docker) trial {
	prometheus := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (conn net.Conn, err error) {
		err = d.Do(func() error { conn, err = net.Dial("tcp", metricsAddr); return err })
		return conn, err
	}}}
	b.Cleanup(prometheus.CloseIdleConnections)
	return func() time.Duration {
		var body []byte
		took := b.timed(func() error {
			resp, err := prometheus.Get("http://" + metricsAddr + "/metrics")
			if err != nil {
				return err
			}
			defer func() { _ = resp.Body.Close() }()
			body, err = io.ReadAll(resp.Body)
			return err
		})
		lab.Contains(b, string(body), `safe_ipam_network_addresses{network="net499",state="free"}`)
		return took
	}
}

// restart returns a trial that stops a dockerd and starts it again.
func (b bench) restart(d *lab.Docker) trial {
	return func() time.Duration {
		time.Sleep(2 * time.Second) // An agent connects meanwhile.
		took := b.timed(func() error {
			for d.Daemon.Signal(syscall.SIGTERM); !d.Daemon.Exited(); {
				time.Sleep(time.Millisecond)
			}
			return nil
		})
		// The lab looks at the log too rarely for this, so dockerd's own time counts.
		start := time.Now()
		d.StartDaemon()
		ready, err := time.Parse(time.RFC3339, regexp.MustCompile(`time="(.*?)".*API listen on`).FindStringSubmatch(d.Daemon.Log())[1])
		lab.Must(b, err)
		return took + ready.Sub(start)
	}
}

func (b bench) heal() {
	var d *lab.Docker
	for _, flag := range []string{"--live-restore=true", "--live-restore=false"} {
		with, _ := b.lanHost()
		without, _ := b.lanHost()
		d = with.StartDocker(flag)
		d.InstallBoth()
		control := without.StartDocker(flag)
		control.InstallBoth("--no-agent")
		b.ratio("A restart of the daemon with `"+flag+"`, with the agent over without", 1.15, 9, b.restart(d), b.restart(control))
	}

	d.Network("app", "--ipv6 --subnet 10.9.0.0/24 --subnet fd09::/64")
	d.Container("holder", "--network app --ip6 fd09::9")
	var slowest time.Duration
	for round := range 5 {
		name := fmt.Sprint("web", round)
		flags := fmt.Sprint("--network app --ip 10.9.0.10", round)
		d.TryDocker("run "+flags+" --ip6 fd09::9 "+lab.Image+" true").Expect(b, 125)
		slowest = max(slowest, b.timed(func() error {
			d.TryDocker("run --detach --restart always --name "+name+" "+flags+" "+lab.Image+" sleep 999").Expect(b, 125, "already in use")
			lab.Await(b, "the container", func() bool { return d.Docker("inspect --format {{.State.Running}}", name) == "true" })
			return nil
		}))
	}
	b.row("From a fresh leak until the container that it kept down runs, at worst", "", slowest.Seconds(), 30, " s")
}
