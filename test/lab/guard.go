package lab

import (
	"context"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"safe-ipam/internal/cidr"
)

// DaemonJSON is the lab host's own, on a file system that no other host shares.
const DaemonJSON = "/etc/docker/daemon.json"

// Guard makes the default installation, and turns the guard on. No lab host has systemd.
func (d *Docker) Guard(args ...string) {
	d.T.Helper()
	if len(args) > 0 {
		d.InstallBoth(args...)
	} else {
		d.InstallWithAgent()
	}
	d.SwitchGuard("on")
}

// SwitchGuard turns it on or off, and restarts a dockerd that a reload would damage.
func (d *Docker) SwitchGuard(to string) {
	d.T.Helper()
	args := map[string][]string{"on": {"guard", "on", "--unsupervised"}, "off": {"guard", "off"}}[to]
	r := d.CLI(args...)
	if strings.Contains(r.Stdout, "waits for a restart") {
		d.Restart(syscall.SIGTERM)
		d.AwaitAgent()
		r = d.CLI(args...)
	}
	r.Expect(d.T, 0, "The guard is "+to)
}

// Steering returns the destinations of the steering routes, with spaces between.
func (h *Host) Steering() string {
	h.T.Helper()
	var found []string
	for line := range strings.Lines(h.Run("ip", "route", "show", "proto", "213")) {
		found = append(found, strings.Fields(line)[0])
	}
	return strings.Join(found, " ")
}

// SteersAround reports whether those cover a range.
func (h *Host) SteersAround(span string) bool {
	h.T.Helper()
	listed, _ := cidr.ParseList(h.Steering())
	return cidr.SetOf(listed...).Covers(netip.MustParsePrefix(span))
}

// Post calls the Engine API with no client library. The result has the HTTP status, or -1.
func (d *Docker) Post(ctx context.Context, path string, body io.Reader) Result {
	return d.call(ctx, http.MethodPost, path, body)
}

// Get is Post for a question, which it gives up after a while.
func (d *Docker) Get(path string, patience time.Duration) Result {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return d.call(ctx, http.MethodGet, path, nil)
}

func (d *Docker) call(ctx context.Context, method, path string, body io.Reader) Result {
	req, err := http.NewRequestWithContext(ctx, method, "http://docker"+path, body)
	if err != nil {
		return Result{Stderr: err.Error(), Status: -1}
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := d.relayTo("/run/docker.sock").Transport.RoundTrip(req)
	if err != nil {
		return Result{Stderr: err.Error(), Status: -1}
	}
	defer func() { _ = resp.Body.Close() }()
	answer, _ := io.ReadAll(resp.Body)
	return Result{Stdout: string(answer), Status: resp.StatusCode}
}

// Create posts the JSON of a network.
func (d *Docker) Create(body string) Result {
	return d.Post(context.Background(), "/networks/create", strings.NewReader(body))
}

// A Managed is the process of a managed plugin.
type Managed struct {
	process *os.Process
}

// Managed finds it by its control group, which dockerd names after the plugin's id.
func (d *Docker) Managed(plugin string) Managed {
	d.T.Helper()
	id := d.Docker("plugin inspect --format {{.ID}}", plugin)
	all, _ := filepath.Glob("/proc/[0-9]*/cgroup")
	for _, path := range all {
		if groups, _ := os.ReadFile(path); strings.Contains(string(groups), id) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			process, err := os.FindProcess(pid)
			Must(d.T, err)
			return Managed{process}
		}
	}
	d.T.Fatalf("%s does not run", plugin)
	return Managed{}
}

// Pid returns the process's id as this process sees it.
func (m Managed) Pid() int { return m.process.Pid }

// Signal sends a signal.
func (m Managed) Signal(sig syscall.Signal) { _ = m.process.Signal(sig) }
