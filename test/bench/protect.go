package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

// protect compares a protected host with one that has nothing of safe-ipam's.
func (b bench) protect() {
	h, router := b.lanHost()
	other, _ := b.lanHost()
	protected, bare := h.StartDocker(), other.StartDocker()
	protected.CLI("protect", "--yes", "--restart").Expect(b, 0, "This host is protected.")
	bare.Restart(syscall.SIGTERM)
	for i := range 10 {
		protected.Container(fmt.Sprint("web", i), "")
		bare.Container(fmt.Sprint("web", i), "")
	}
	on := " on Docker " + bare.Docker("version --format {{.Server.Version}}")

	list := func(d *lab.Docker) trial {
		return func() time.Duration { return b.timed(func() error { d.Docker("ps"); return nil }) }
	}
	b.ratio("`docker ps`"+on+", protected host over bare", 1.02, 500, list(protected), list(bare))

	agent := protected.Managed(lab.AgentName)
	time.Sleep(time.Minute) // The audits of those starts end.
	b.row("The agent idle on that host: share of a core", "", b.load(4*time.Minute, agent)[0], 0.1, "%")
	b.row("The agent idle on that host: memory", "", b.memory(agent), 15, " MB")

	b.steeringDelay(protected, on)
	b.rescue(protected, router, on)
}

// unedited compares the creates of a protected host with those of two that have nothing of safe-ipam's.
// The difference between the two shows the noise.
func (b bench) unedited() {
	var hosts [3]*lab.Docker
	for i := range hosts {
		h, _ := b.lanHost()
		hosts[i] = h.StartDocker()
	}
	protected := hosts[0]
	bare := hosts[1]
	control := hosts[2]
	protected.CLI("protect", "--yes", "--restart").Expect(b, 0, "This host is protected.")
	bare.Restart(syscall.SIGTERM)
	control.Restart(syscall.SIGTERM)
	var creates []trial
	for _, d := range hosts {
		for i := range 10 {
			d.Container(fmt.Sprint("web", i), "")
		}
		api := b.engineAPI(d)
		creates = append(creates, func() time.Duration { return b.createsOutOfStep(api) })
	}
	on := " on Docker " + bare.Docker("version --format {{.Server.Version}}")
	compare := func(work string, target float64, rounds int) {
		// A series takes seconds, and a shared machine drifts by more than the target allows. So each round has its own ratio.
		times := inTurn(rounds, creates...)
		var ratios, noise []float64
		for round := range rounds {
			ours, first, second := times[0][round].Seconds(), times[1][round].Seconds(), times[2][round].Seconds()
			ratios = append(ratios, 2*ours/(first+second))
			noise = append(noise, first/second)
		}
		measured := fmt.Sprintf("%s over %s; one bare host over the other, %.3f",
			ms(median(times[0])), ms(median(slices.Concat(times[1], times[2]))), median(noise))
		b.row(work, measured, median(ratios), target, "")
	}
	compare("An unedited `network create`"+on+", protected host over bare", 1.02, 30)

	for _, d := range hosts {
		d.IP("route add 10.0.0.0/8 dev tun0", "route add 172.16.0.0/12 dev tun0")
	}
	lab.Await(b, "the reserve to be opened", func() bool { return !protected.SteersAround("192.168.255.0/24") })
	compare("The same under a VPN that closes all but the reserve", 1.5, 6)
}

// createsOutOfStep returns the median of a series, which is long enough for the host's background work to fall on its
// own creates. The pauses are random, because that work starts at a fixed time after a change.
// At a steady pace it would meet every create, or none.
func (b bench) createsOutOfStep(api *client.Client) time.Duration {
	const longestPause = 125 * time.Millisecond
	return medians(21, func() time.Duration {
		time.Sleep(rand.N(longestPause))
		return b.createUnedited(api)
	})[0]
}

func (b bench) steeringDelay(d *lab.Docker, on string) {
	var slowest time.Duration
	for round := range 10 {
		next := fmt.Sprintf("172.21.%d.0/24", round)
		if round%2 == 0 {
			d.IP("route add " + next + " via " + lab.RouterAddr)
		} else {
			d.CLI("set", "EXCLUDE+="+next).Expect(b, 0)
		}
		slowest = max(slowest, b.timed(func() error {
			lab.Await(b, "steering", func() bool { return d.SteersAround(next) })
			return nil
		}))
	}
	b.row("From a new route or `EXCLUDE` until it is steered around"+on+", at worst", "", slowest.Seconds(), 2, " s")
}

func (b bench) rescue(d *lab.Docker, router *lab.Host, on string) {
	router.EchoUDP()
	d.CLI("set", "AUTO_MOVE=false").Expect(b, 0) // The network has to stay for the restart.
	isolated := func() {
		lab.Await(b, "the rescue", func() bool {
			return strings.Contains(d.Run("ip", "link", "show", "lab0"), "withholds") &&
				d.Run("ip", "-4", "-o", "addr", "show", "lab0") == ""
		})
	}
	var afterPin, afterRestart time.Duration
	for range 5 {
		afterPin = max(afterPin, b.silence(d.Host, func() {
			d.Docker("network create --subnet 192.168.1.0/24 --opt com.docker.network.bridge.name=lab0 lab")
			isolated()
		}))
		afterRestart = max(afterRestart, b.silence(d.Host, func() {
			d.Restart(syscall.SIGTERM)
			isolated()
		}))
		d.Docker("network rm lab")
	}
	b.row("The gateway out of reach after a pin over it"+on+", at worst", "", afterPin.Seconds(), 2, " s")
	b.row("The same at a restart of dockerd with that network", "", afterRestart.Seconds(), 2, " s")
}

// silence returns the longest time without an echo from the host's gateway, while some work is done.
func (b bench) silence(h *lab.Host, work func()) (longest time.Duration) {
	var conn net.PacketConn
	lab.Must(b, h.Do(func() (err error) { conn, err = net.ListenPacket("udp4", ":0"); return err }))
	defer func() { _ = conn.Close() }()
	var wg sync.WaitGroup
	working, done := context.WithCancel(context.Background())
	wg.Go(func() {
		for last, heard := time.Now(), false; working.Err() == nil || !heard; time.Sleep(10 * time.Millisecond) {
			_ = conn.SetDeadline(time.Now().Add(20 * time.Millisecond))
			_, _ = conn.WriteTo([]byte{0}, &net.UDPAddr{IP: net.ParseIP(lab.RouterAddr), Port: lab.EchoPort})
			_, _, err := conn.ReadFrom(make([]byte, 1))
			longest = max(longest, time.Since(last))
			heard = err == nil
			if heard {
				last = time.Now()
			}
		}
	})
	work()
	done()
	wg.Wait()
	return longest
}
