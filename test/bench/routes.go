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

	"safe-ipam/internal/control"
	"safe-ipam/test/lab"
)

func (b bench) routes() {
	h, _ := b.lanHost()
	var table bytes.Buffer
	for i := range 1_000_000 { // All within 16.0.0.0/4.
		fmt.Fprintf(&table, "route add %d.%d.%d.0/24 via %s\n", 16+i>>16, i>>8&255, i&255, lab.RouterAddr)
	}
	h.Batch(&table)
	dump := func() time.Duration {
		return b.timed(func() error { h.Run("sh", "-c", "exec ip route save table all >/dev/null"); return nil })
	}

	p := h.Serve("POOLS=16.0.0.0/4")
	p.AwaitHint(b, "192.168.1.0/24")
	b.ratio("Pool request, a million routes all inside the pool, over `ip route save`", 1, 9, b.poolRequest(p), dump)
	b.row("Peak memory for that", "", b.megabytes(p, "VmHWM"), 50, " MB")
	p.Shut()

	p = h.Serve()
	b.ratio("Pool request, a million routes, over `ip route save`", 1, 9, b.poolRequest(p), dump)
	b.ratio("Refusing a /4 pin that holds them all, likewise", 1, 9, func() time.Duration {
		return b.timed(func() error {
			if _, err := p.Pin("16.0.0.0/4"); !errors.As(err, new(control.RemoteError)) {
				return fmt.Errorf("the pin was not refused: %w", err)
			}
			return nil
		})
	}, dump)
	b.row("Peak memory for those", "", b.megabytes(p, "VmHWM"), 50, " MB")
	b.addressesDuringDumps(p)

	b.row("Idle on that host: share of a core", "", b.load(p), 0.1, "%")
	b.row("Idle on that host: memory", "", b.megabytes(p, "VmRSS"), 25, " MB")
	stop := b.churn(h)
	load := b.load(p)
	notice := b.timed(func() error {
		h.IP("route add 10.72.0.0/16 dev tun0")
		p.AwaitLog("now collides")
		return nil
	})
	rate := stop()
	b.row("Route churn on that host: share of a core", fmt.Sprintf("%.0f changes a second", rate), load, 5, "%")
	b.row("Route churn on that host: memory", "", b.megabytes(p, "VmRSS"), 25, " MB")
	b.row("Noticing a new route meanwhile", "", notice.Seconds(), 5, " s")
}

func (b bench) addressesDuringDumps(p *lab.Plugin) {
	id, err := p.Pin("")
	lab.Must(b, err)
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
	b.row("Address request during those dumps, 99th percentile, over one dump", ms(slow)+" over "+ms(pool), float64(slow)/float64(pool), 0.1, "")
}

// load returns the plugin's use of a core over two minutes, in per cent. That
// spans two of its periodic samples.
func (b bench) load(p *lab.Plugin) float64 {
	used := func() time.Duration {
		var spent unix.Timespec
		lab.Must(b, unix.ClockGettime(int32(^p.Pid()<<3|2), &spent)) // clock_getcpuclockid(3)
		return time.Duration(spent.Nano())
	}
	const window = 2 * time.Minute
	before := used()
	time.Sleep(window)
	return 100 * float64(used()-before) / float64(window)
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
