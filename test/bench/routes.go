package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// routedHost returns a host with so many routes, all within 16.0.0.0/4.
func (b bench) routedHost(routes int) *lab.Host {
	h, _ := b.lanHost()
	h.StartDocker() // For the agent.
	var table bytes.Buffer
	for i := range routes {
		fmt.Fprintf(&table, "route add %d.%d.%d.0/24 via %s\n", 16+i>>16, i>>8&255, i&255, lab.RouterAddr)
	}
	h.Batch(&table)
	return h
}

func (b bench) notice() {
	h := b.routedHost(10_000)
	p, agent := h.Serve(), h.Agent()
	agent.AwaitLog(lab.AgentReady)
	h.Run("docker", "network", "create", "--ipam-driver", "safe-ipam", "app")
	defer b.churn(h)()
	var slowest time.Duration
	for round := range 20 {
		route := fmt.Sprintf("10.72.0.%d/32 via %s", round, lab.RouterAddr)
		slowest = max(slowest, b.noticing(h, p, route))
		h.IP("route del " + route)
		p.AwaitLog(fmt.Sprintf("no longer collides with the route 10.72.0.%d", round))
	}
	b.row("Noticing a new route among 10,000, under churn, at worst", "", slowest.Seconds(), 5, " s")
}

// noticing adds a route over the plugin's network, and times the warning.
func (b bench) noticing(h *lab.Host, p *lab.Plugin, route string) time.Duration {
	warnings := func() int { return strings.Count(p.Log(), "now collides") }
	before := warnings()
	return b.timed(func() error {
		h.IP("route add " + route)
		lab.Await(b, "the warning", func() bool { return warnings() > before })
		return nil
	})
}

func (b bench) routes() {
	const rounds = 25 // One dump's time varies by more than the margin to the target.
	h := b.routedHost(1_000_000)
	dump := func() time.Duration {
		return b.timed(func() error { h.Run("sh", "-c", "exec ip route save table all >/dev/null"); return nil })
	}

	agent := h.Agent()
	p := h.Serve("POOLS=16.0.0.0/4")
	p.AwaitHint(b, "192.168.1.0/24")
	b.ratio("Pool request, a million routes all inside the pool, over `ip route save`", 1, rounds, b.poolRequest(p), dump)
	b.row("Peak memory for that", "", b.peakMemory(p), 35, " MB")
	p.Shut()

	p = h.Serve()
	b.ratio("Pool request, a million routes, over `ip route save`", 1, rounds, b.poolRequest(p), dump)
	b.ratio("Refusing a /4 pin that holds them all, likewise", 1, rounds, func() time.Duration {
		return b.timed(func() error {
			if _, err := p.Pin("16.0.0.0/4"); !errors.As(err, new(codes.Refusal)) {
				return fmt.Errorf("the pin was not refused: %w", err)
			}
			return nil
		})
	}, dump)
	b.row("Peak memory for those", "", b.peakMemory(p), 35, " MB")
	b.addressesDuringDumps(h, p)

	h.AwaitSample(p.Client) // The last release has asked for one.
	b.awaitRest(agent)
	idle := b.load(2*time.Minute, p, agent)
	b.row("Idle on that host: share of a core", "", idle[0], 0.1, "%")
	b.row("The agent there, likewise", "", idle[1], 0.1, "%")
	b.row("Idle on that host: memory", "", b.memory(p), 15, " MB")
	stop := b.churn(h)
	load := b.load(2*time.Minute, p, agent)
	notice := b.noticing(h, p, "10.72.0.0/16 dev tun0")
	rate := stop()
	b.row("Route churn on that host: share of a core", fmt.Sprintf("%.0f changes a second", rate), load[0], 5, "%")
	b.row("The agent there, likewise", "", load[1], 5, "%")
	b.row("Route churn on that host: memory", "", b.memory(p), 15, " MB")
	b.row("Noticing a new route meanwhile", "", notice.Seconds(), 60, " s")
}

func (b bench) addressesDuringDumps(h *lab.Host, p *lab.Plugin) {
	// The agent leaves alone a subnet that is on an interface, and so in use.
	id, err := p.Pin("")
	lab.Must(b, err)
	h.IP("link add br-0123456789ab up type bridge", "addr add 10.72.0.1/24 dev br-0123456789ab")
	var wg sync.WaitGroup
	var done atomic.Bool
	var pool time.Duration
	wg.Go(func() {
		defer done.Store(true)
		pool = medians(9, b.poolRequest(p))[0]
	})
	var times []time.Duration
	for request := b.addressRequest(p, id); !done.Load(); time.Sleep(time.Millisecond) {
		times = append(times, request())
	}
	wg.Wait()
	slices.Sort(times)
	slow := times[len(times)*99/100]
	b.row("Address request during those dumps, 99th percentile, over one dump", ms(slow)+" over "+ms(pool),
		float64(slow)/float64(pool), 0.1, "")
}

// awaitRest waits out the audit that the last change has asked for.
func (b bench) awaitRest(agent *lab.Process) {
	agent.AwaitLog(lab.AgentReady)
	time.Sleep(time.Minute)
}

// load returns each process's use of a core over a time, in per cent.
func (b bench) load(window time.Duration, processes ...process) (shares []float64) {
	used := func(p process) time.Duration {
		var spent unix.Timespec
		lab.Must(b, unix.ClockGettime(int32(^p.Pid()<<3|2), &spent)) // clock_getcpuclockid(3)
		return time.Duration(spent.Nano())
	}
	var before []time.Duration
	for _, p := range processes {
		before = append(before, used(p))
	}
	time.Sleep(window)
	for i, p := range processes {
		shares = append(shares, 100*float64(used(p)-before[i])/float64(window))
	}
	return shares
}

// churn adds and removes routes, one in ten of them private, until it is stopped.
func (b bench) churn(h *lab.Host) (stop func() (perSecond float64)) {
	r, w := io.Pipe()
	cmd := h.Command("ip", "-batch", "-")
	cmd.Stdin = r
	ip := h.Start(cmd)
	var wg sync.WaitGroup
	var done atomic.Bool
	start, changes := time.Now(), 0
	wg.Go(func() {
		for i := 0; !done.Load(); i++ {
			dst := fmt.Sprintf("40.%d.%d.0/24", i>>8&255, i&255)
			if i%10 == 0 {
				dst = fmt.Sprintf("172.16.%d.0/24", i&255)
			}
			for _, verb := range []string{"add", "del"} {
				_, _ = io.WriteString(w, strings.Join([]string{"route", verb, dst, "via", lab.RouterAddr, "\n"}, " "))
				changes++
				time.Sleep(time.Until(start.Add(time.Duration(changes) * time.Millisecond)))
			}
		}
	})
	return func() float64 {
		done.Store(true)
		wg.Wait()
		if ip.Exited() {
			b.Fatalf("the churn stopped early: %s", ip.Log())
		}
		_ = w.Close()
		ip.Stop(syscall.SIGTERM)
		return float64(changes) / time.Since(start).Seconds()
	}
}
