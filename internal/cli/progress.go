package cli

import (
	"os"
	"os/signal"
	"syscall"
	"time"
)

const (
	// reminderInterval is how long a step may be silent.
	reminderInterval = 10 * time.Second
	// maxQueued is how many lines may wait for a terminal that takes none. Later ones are dropped.
	maxQueued = 4096
)

// A progress prints beside work that must not wait for the terminal, nor end with it. A move can
// take the terminal's own connection, and the containers must get their network back all the same.
type progress struct {
	cli     *cli
	updates chan update
	ended   chan struct{}
}

// An update is either what the work has come to, or a function that prints a result.
type update struct {
	doing  string
	output func()
}

func (c *cli) startProgress() *progress {
	// Unlike ignoring the signal, this is not inherited by a dockerd that is started.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	p := &progress{cli: c, updates: make(chan update, maxQueued), ended: make(chan struct{})}
	go p.run(reminderInterval)
	return p
}

// say notes what the work has come to.
func (p *progress) say(doing string) {
	p.queue(update{doing: doing})
}

// show calls a function that prints, in its turn.
func (p *progress) show(output func()) {
	p.queue(update{output: output})
}

func (p *progress) queue(u update) {
	select {
	case p.updates <- u:
	default:
	}
}

// end returns when all is printed. Nothing may be said afterwards.
func (p *progress) end() {
	close(p.updates)
	<-p.ended
}

func (p *progress) run(interval time.Duration) {
	defer close(p.ended)
	var last update
	for since := time.Now(); ; {
		select {
		case u, more := <-p.updates:
			if !more {
				return
			}
			last, since = u, time.Now()
			if u.output != nil {
				u.output()
			} else {
				p.cli.notef("%s", u.doing)
			}
		case <-time.After(interval):
			if last.doing != "" {
				p.cli.notef("%s (%.0f s)", last.doing, time.Since(since).Seconds())
			}
		}
	}
}
