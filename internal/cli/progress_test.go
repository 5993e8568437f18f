package cli

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"time"

	"safe-ipam/internal/terminal"
)

// The terminal takes nothing until all is said.
func TestProgressNeverHoldsUpTheWork(t *testing.T) {
	screen, stderr := io.Pipe()
	p := &progress{cli: &cli{stderr: terminal.Printer{Writer: stderr}}, updates: make(chan update, 2), ended: make(chan struct{})}
	go p.run(time.Millisecond)
	for range 100 {
		p.say("restarting Docker")
	}
	lines := bufio.NewScanner(screen)
	for lines.Scan() && !strings.HasSuffix(lines.Text(), " s)") {
		if lines.Text() != "safe-ipam: restarting Docker" {
			t.Fatalf("got %q", lines.Text())
		}
	}
	if reminder := lines.Text(); !strings.HasPrefix(reminder, "safe-ipam: restarting Docker (") {
		t.Errorf("the reminder is %q", reminder)
	}
	_ = screen.Close()
	p.end()
}
