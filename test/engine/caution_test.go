package engine_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/repair"
	"safe-ipam/test/lab"
)

// These are the ways in which the agent could come to free what is in use.

// provoke has the driver refuse something, which makes the agent repair.
func provoke(d *lab.Docker) {
	_, _ = d.Client().Pin(lab.RouterAddr + "/32")
}

func repairs(d *lab.Docker) uint64 {
	d.T.Helper()
	activity, err := d.Client().Activity(context.Background())
	lab.Must(d.T, err)
	return activity.Repairs
}

// cycleProjects takes Compose projects up and down at once, until stop is called.
func cycleProjects(t *testing.T, d *lab.Docker) (rounds *atomic.Int64, stop func()) {
	all := d.Composes()
	command := all[slices.Max(slices.Collect(maps.Keys(all)))]
	var wg sync.WaitGroup
	var done atomic.Bool
	rounds = new(atomic.Int64)
	for i := range 3 {
		file := lab.WriteFile(t, filepath.Join(d.Dir, fmt.Sprint("app", i), "compose.yaml"), fmt.Sprintf(`version: "2.4"
services:
  fixed: &idle {image: "busybox:lab", command: sleep 999, stop_signal: SIGKILL, restart: always, networks: {default: {ipv4_address: 10.9.%d.200}}}
  shared: {<<: *idle, networks: [default, shared]}
networks:
  default: {ipam: {driver: safe-ipam, config: [{subnet: 10.9.%[1]d.0/24}]}}
  shared: {external: true}
`, i))
		wg.Go(func() {
			for ; !done.Load(); rounds.Add(1) {
				for _, verb := range []string{"up -d", "down"} {
					if r := d.Try(command[0], slices.Concat(command[1:], []string{"-f", file}, strings.Fields(verb))...); r.Status != 0 {
						t.Errorf("%s: %s", verb, r)
					}
				}
			}
		})
	}
	stop = sync.OnceFunc(func() { done.Store(true); wg.Wait() })
	t.Cleanup(stop)
	return rounds, stop
}

func TestAgentFreesNothingInUseUnderChurn(t *testing.T) {
	d, _ := docker(t)
	d.Network("shared", "--subnet 10.8.0.0/24")
	d.Container("old", "--network shared")
	var calls, looks atomic.Int64
	unreliable := d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		switch n := rand.New(rand.NewPCG(uint64(calls.Add(1)), 0)).IntN(100); {
		case n < 4:
			http.Error(w, `{"message": "boom"}`, http.StatusInternalServerError)
		case n < 6:
			panic(http.ErrAbortHandler)
		case n < 30:
			engine.ServeHTTP(lateWriter{w, time.Duration(n) * 40 * time.Millisecond}, r)
		default:
			if strings.HasSuffix(r.URL.Path, "/networks") {
				looks.Add(1)
			}
			engine.ServeHTTP(w, r)
		}
	})
	rounds, stop := cycleProjects(t, d)
	random := rand.New(rand.NewPCG(2, 0))
	for killed := 0; killed < 8 || rounds.Load() < 12 || looks.Load() < 40; killed++ {
		agent := d.Agent(unreliable)
		for range 1 + random.IntN(16) {
			provoke(d)
			noAddressTwice(d)
			time.Sleep(500 * time.Millisecond)
		}
		agent.Stop(syscall.SIGKILL)
		lab.NeverSays(t, agent.Log(), "other-engine", "started a container", "shadowed")
	}
	stop()
	lab.Equal(t, "changes by repairs", repairs(d), 0)
	lab.Equal(t, "held", given(d), "10.8.0.0/24")
}

// A lateWriter delivers an answer that is out of date by then.
type lateWriter struct {
	http.ResponseWriter
	delay time.Duration
}

func (w lateWriter) WriteHeader(status int) {
	time.Sleep(w.delay)
	w.ResponseWriter.WriteHeader(status)
}

func (w lateWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// dockerd has been given something, and is slower to record it than any pause allows for.
func TestAgentWaitsForASlowEngine(t *testing.T) {
	t.Parallel()
	for call, command := range map[string]string{
		"RequestAddress": "run --detach --name slow --network app " + lab.Image + " sleep 999",
		"RequestPool":    "network create --ipam-driver safe-ipam slow",
	} {
		t.Run(call, func(t *testing.T) {
			d, _ := bareDocker(t)
			tr := newTrap()
			d.ServeRelayed(tr.answered)
			d.Network("app", "")
			d.Agent().AwaitLog(lab.AgentReady)
			d.CLI("doctor").Expect(t, 0)
			tr.during(d, call, command, func() {
				time.Sleep(repair.Grace)
				d.Agent() // The first may be waiting to inspect the container, and so not be repairing.
				for start := time.Now(); time.Since(start) < repair.Grace; time.Sleep(time.Second) {
					provoke(d)
				}
			})
			lab.Await(t, "Docker to finish", func() bool { return d.TryDocker("inspect slow").Status == 0 })
			d.Container("next", "--network app")
			noAddressTwice(d)
			lab.Equal(t, "changes by repairs", repairs(d), 0)
		})
	}
}

func TestAgentAtTheWrongEngine(t *testing.T) {
	d, _ := docker(t)
	d.Network("lan", macvlanOnTheLAN+"--opt parent=eth0") // Nothing on the host shows that it is in use.
	d.Container("web", "--network lan")
	old := time.After(repair.Grace)

	far := lab.NewHost(t).StartDocker("--host", "unix://"+d.Dir+"/far.sock")
	far.Install()
	// This one shares the host's plugin directory, and so finds the driver by its bare name.
	near := d.Start(d.Command("sh", "-c",
		`PATH=$0 exec dockerd --data-root "$PWD/near" --exec-root /run/near --pidfile /run/near.pid --host unix:///run/near.sock --bridge none --iptables=false`, lab.EnginePath()))
	near.AwaitLog("API listen on")
	<-old
	for _, socket := range []string{d.Dir + "/far.sock", "/run/near.sock"} {
		agent := d.Agent("DOCKER_HOST=unix://" + socket)
		agent.AwaitLog("other-engine")
		d.CLI("--socket", api.AgentSocket(socket), "set", "EXCLUDE=10.1.0.0/16").Expect(t, 2)
		lab.Equal(t, "held", given(d), "192.168.1.0/24")
		lab.Equal(t, "changes by repairs", repairs(d), 0)
	}
}
