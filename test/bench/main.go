// Command bench measures safe-ipam against its targets, on private hosts and
// daemons. Arguments choose sections; README.md has the method.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"safe-ipam/internal/text"
	"safe-ipam/test/lab"
)

// A bench prints the results, as rows of a Markdown table.
type bench struct {
	lab.T
	missed *int
}

func main() {
	sections := []struct {
		name string
		run  func(bench)
	}{
		{"unedited", bench.unedited}, {"answers", bench.answers}, {"protect", bench.protect}, {"ranges", bench.ranges},
		{"engine", bench.engine}, {"guard", bench.guard}, {"agent", bench.agent}, {"heal", bench.heal}, {"move", bench.move},
		{"laptop", bench.laptop}, {"downtime", bench.downtime}, {"tasks", bench.tasks}, {"failover", bench.failover},
		{"replay", bench.replay},
		{"state", bench.state}, {"flows", bench.flows},
		{"bridges", bench.bridges}, {"sockets", bench.sockets}, {"notice", bench.notice}, {"routes", bench.routes},
	}
	lab.Run(lab.Engine, func(t lab.T) {
		fmt.Println("| Work | Measured | Result | Target | |\n|---|---|---|---|---|")
		ran, missed := 0, 0
		var names []string
		for _, section := range sections {
			names = append(names, section.name)
			if len(os.Args) == 1 || slices.Contains(os.Args[1:], section.name) {
				ran++
				lab.Scope(t, func(t lab.T) { section.run(bench{t, &missed}) })
			}
		}
		if ran < len(os.Args)-1 {
			t.Errorf("The sections are %s.", text.And(names))
		}
		if missed > 0 {
			t.Errorf("Targets missed: %d.", missed)
		}
	})
}

func (b bench) row(work, measured string, result, target float64, unit string) {
	verdict := "holds"
	if result > target {
		verdict = "MISSED"
		*b.missed++
	}
	fmt.Printf("| %s | %s | %.3g%s | %g%s | %s |\n", work, measured, result, unit, target, unit, verdict)
}

// A trial does one piece of work, and returns how long the part that counts took.
type trial func() time.Duration

// inTurn runs the trials in changing order, so that noise falls on all alike. It returns each trial's times, by round.
func inTurn(rounds int, trials ...trial) [][]time.Duration {
	times := make([][]time.Duration, len(trials))
	for round := range rounds {
		for i := range trials {
			i = (i + round) % len(trials)
			times[i] = append(times[i], trials[i]())
		}
	}
	return times
}

func median[T cmp.Ordered](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// medians runs the trials in turn, and returns the median of each.
func medians(rounds int, trials ...trial) (result []time.Duration) {
	for _, times := range inTurn(rounds, trials...) {
		result = append(result, median(times))
	}
	return result
}

func (b bench) ratio(work string, target float64, rounds int, subject, baseline trial) {
	m := medians(rounds, subject, baseline)
	b.row(work, ms(m[0])+" over "+ms(m[1]), float64(m[0])/float64(m[1]), target, "")
}

func ms(d time.Duration) string {
	if d >= 100*time.Millisecond {
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
}

func (b bench) timed(f func() error) time.Duration {
	start := time.Now()
	err := f()
	took := time.Since(start)
	lab.Must(b, err)
	return took
}

func (b bench) poolRequest(p *lab.Plugin) trial {
	return func() time.Duration {
		var id string
		took := b.timed(func() (err error) { id, err = p.Pin(""); return err })
		_, err := p.RequestAddress(id, "") // A block that comes back unused would be passed over.
		lab.Must(b, errors.Join(err, p.ReleasePool(id)))
		return took
	}
}

func (b bench) addressRequest(p *lab.Plugin, id string) trial {
	return func() time.Duration {
		var addr string
		took := b.timed(func() (err error) { addr, err = p.RequestAddress(id, ""); return err })
		lab.Must(b, p.ReleaseAddress(id, addr))
		return took
	}
}

// A process is anything whose use of the machine can be read.
type process interface{ Pid() int }

// kibibytes reads a line of /proc/PID/status.
func (b bench) kibibytes(p process, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	lab.Must(b, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	n, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	lab.Must(b, err)
	return n
}

const megabytesInKibibyte = 1024 / 1e6

// memory returns the megabytes that a process has to itself. The pages of its program are left out:
// every safe-ipam process shares them, and the kernel takes them back when it needs room.
func (b bench) memory(p process) float64 {
	return b.kibibytes(p, "RssAnon") * megabytesInKibibyte
}

// peakMemory is memory at its highest so far.
func (b bench) peakMemory(p process) float64 {
	return (b.kibibytes(p, "VmHWM") - b.kibibytes(p, "RssFile")) * megabytesInKibibyte
}

func (b bench) lanHost() (h, router *lab.Host) {
	h = lab.NewHost(b)
	return h, h.Connect()
}
