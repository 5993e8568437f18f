package engine_test

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"safe-ipam/internal/move"
	"safe-ipam/test/lab"
)

// A saboteur stands between the move command and dockerd.
type saboteur struct {
	*lab.Docker
	router *lab.Host
	relay  string
	before string

	mu    sync.Mutex // guards all below, and puts the calls in a row
	fault func(w http.ResponseWriter, r *http.Request, engine http.Handler)
}

func newSaboteur(t *testing.T, ipam string) *saboteur {
	d, router := docker(t)
	d.Docker("network create --subnet 10.8.0.0/24 --label a=b --ipam-driver " + ipam + " app")
	d.Docker("run --detach --stop-signal KILL --name web --network app --network-alias www --publish 8080:80 "+lab.Image+
		" nc -ll -p 80 -e sh -c", "echo hello")
	d.Container("db", "--network app --ip 10.8.0.9")
	d.Container("off", "--network app --network-alias spare")
	d.Docker("stop off")
	s := &saboteur{Docker: d, router: router, before: inspection(d)}
	s.relay = d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.fault(w, r, engine)
	})
	return s
}

// start begins a move, whose calls go through fault.
func (s *saboteur) start(fault func(move *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler)) *lab.Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	cmd := s.SafeIPAM("move", "--renumber", "app")
	cmd.Env = append(cmd.Env, s.relay)
	p := s.Start(cmd)
	s.fault = func(w http.ResponseWriter, r *http.Request, engine http.Handler) { fault(p, w, r, engine) }
	return p
}

// wait returns what a move has printed.
func (s *saboteur) wait(p *lab.Process) string {
	lab.Await(s.T, "the move to end", p.Exited)
	s.mu.Lock()
	defer s.mu.Unlock()
	return p.Log()
}

// whole fails unless every container has its place, and nothing of the move is left.
func (s *saboteur) whole(when string) {
	s.T.Helper()
	s.T.Logf("%s", when)
	unchanged(s.Docker, s.before, "MacAddress") // One that an undo has asked for shows in the configuration too.
	lab.Equal(s.T, when+": by alias", s.Reaches("db", "www"), true)
	lab.Equal(s.T, when+": published port", echoes(s.router, 8080), true)
	lab.Equal(s.T, when+": the stopped one", s.Docker.Docker("inspect --format {{.NetworkSettings.Networks.app.NetworkID}} off"),
		s.Docker.Docker("network inspect --format {{.Id}} app"))
}

// steps counts the changes of the saboteur's move: the record and the trial network, each made and removed, two
// containers that join and leave the trial, the network itself, and three containers, each disconnected and connected.
const steps = 16

func bodyOf(r *http.Request) string {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	return string(body)
}

func fail(w http.ResponseWriter) {
	http.Error(w, "made to fail", http.StatusInternalServerError)
}

// changes reports whether a call changes anything. A kill between two such finds the same state.
func changes(r *http.Request) bool {
	return r.Method != http.MethodGet && r.Method != http.MethodHead
}

func TestMoveIsKilledAtEachStep(t *testing.T) {
	s := newSaboteur(t, "safe-ipam")
	for step := 1; ; step++ {
		old, calls := s.Subnet("app"), 0
		s.wait(s.start(func(move *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
			if calls >= step {
				fail(w)
				return
			}
			engine.ServeHTTP(w, r)
			if changes(r) {
				if calls++; calls == step {
					move.Stop(syscall.SIGKILL)
				}
			}
		}))
		if calls < step {
			lab.Equal(t, "steps", calls, steps)
			return
		}
		if step < steps {
			s.Docker.Docker("network create bystander")
			s.Docker.Docker("network prune --force --filter label!=a=b")
			typed(s.Docker, diagnose(s.Docker, "move-unfinished")[0].Fix...)
		}
		s.whole(fmt.Sprint("killed after step ", step))
		lab.Equal(t, "it has moved", s.Subnet("app") != old, true)
		lab.Equal(t, "the driver holds", given(s.Docker), s.Subnet("app").String())
	}
}

// Each call fails once: a read outright, and a change after dockerd has made it.
func TestMoveLosesEachAnswer(t *testing.T) {
	s := newSaboteur(t, "default")
	for step := 1; ; step++ {
		calls, begun := 0, false
		said := s.wait(s.start(func(_ *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
			if begun = begun || changes(r); begun {
				if calls++; calls == step {
					engine.ServeHTTP(httptest.NewRecorder(), r)
					fail(w)
					return
				}
			}
			engine.ServeHTTP(w, r)
		}))
		if s.whole(fmt.Sprint("no answer to call ", step, ": ", said)); calls < step {
			return
		}
	}
}

// Each change in turn is refused however often it is tried.
func TestMoveIsUndoneAtEachStep(t *testing.T) {
	s := newSaboteur(t, "safe-ipam")
	for step := 1; step < steps; step++ {
		old, calls, broken := s.Subnet("app"), 0, ""
		said := s.wait(s.start(func(_ *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
			call := r.Method + r.URL.Path + bodyOf(r)
			if changes(r) {
				if calls++; calls == step {
					broken = call
				}
			}
			if call == broken {
				fail(w)
				return
			}
			engine.ServeHTTP(w, r)
		}))
		// A trial network that cannot be removed holds up the move, and has to wait for the next run.
		if strings.Contains(said, "may be left") {
			s.CLI("move", "--colliding").Expect(t, 0)
		} else {
			lab.Equal(t, "it has failed", s.Subnet("app") == old,
				strings.Contains(said, "failed: network app:") || strings.Contains(said, "refused: network app:"))
		}
		s.whole(fmt.Sprint("step ", step, " fails: ", said))
	}
}

// The driver will not take back a subnet that hides a route, so there is no way but forward.
func TestMoveThatCannotBeUndone(t *testing.T) {
	s := newSaboteur(t, "safe-ipam")
	s.IP("route add 10.8.0.0/16 dev tun0")
	said := s.wait(s.start(func(_ *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if reconnects(r) && strings.Contains(bodyOf(r), "IPv4Address") { // Only db has a fixed one.
			fail(w)
			return
		}
		engine.ServeHTTP(w, r)
	}))
	lab.Contains(t, said, "unfinished: network app: connecting container db", "run 'safe-ipam move app'")
	lab.Equal(t, "the others are back", echoes(s.router, 8080), true)
	s.Restart(syscall.SIGTERM)
	lab.Equal(t, "outcome", moved(s.Docker, 0, "--colliding")[0].Outcome, move.Moved)
	s.Docker.Docker("start web db off")
	lab.Equal(t, "by alias", s.Reaches("db", "spare"), true)
	lab.Equal(t, "its address", s.Addresses("db"), "10.72.0.9")
}

func TestMoveFindsTheNetworkMadeAgain(t *testing.T) {
	s := newSaboteur(t, "default")
	s.Docker.Docker("rm --force db")
	s.killBeforeReconnecting()
	s.Docker.Docker("network rm app")
	s.Docker.Docker("network create --subnet 10.50.0.0/24 app")
	s.CLI("move", "app").Expect(t, 0, "someone else has made the network again, on [10.50.0.0/24]")
	lab.Equal(t, "published port", echoes(s.router, 8080), true)
	diagnose(s.Docker, "")
}

// reconnects reports whether a call gives a container its place back. One to the trial network asks for nothing.
func reconnects(r *http.Request) bool {
	return strings.HasSuffix(r.URL.Path, "/connect") && strings.Contains(bodyOf(r), "Aliases")
}

// killBeforeReconnecting kills a move while all containers are off the network.
func (s *saboteur) killBeforeReconnecting() {
	s.wait(s.start(func(move *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if reconnects(r) {
			move.Stop(syscall.SIGKILL)
			return
		}
		engine.ServeHTTP(w, r)
	}))
}

func TestMoveOutlastsItsTerminal(t *testing.T) {
	s := newSaboteur(t, "default")
	lab.Contains(t, s.wait(s.start(func(move *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/disconnect") {
			move.Signal(syscall.SIGHUP)
			move.Signal(syscall.SIGINT)
			diagnose(s.Docker, "") // A move that is under way is no finding.
		}
		engine.ServeHTTP(w, r)
	})), "ok: network app: moved")
	s.whole("after a hang-up")
}

func TestOnlyTheEnginesUsersHoldUpAMove(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create app")
	group := d.DockerGroup()
	d.StartAsNobody("flock", "/run", "sh", "-c", "echo locked; exec sleep 86400").AwaitLog("locked")
	d.InstallWithAgent()
	lab.Await(t, "the agent's socket", func() bool { return d.CLIAs(group, "set", "LOG_LEVEL=info").Status == 0 })

	d.ListenAs(nil, "@safe-ipam-move")
	d.ListenAs(nil, "@safe-ipam-move/stranger")
	lab.NeverSays(t, d.Exec(d.Command("timeout", "60", lab.StaticBinary(t), "move", "app")).Expect(t, 0, "moved").Stderr, "waiting")

	member := d.ListenAs(group, "@safe-ipam-move/member")
	move := d.Start(d.SafeIPAM("move", "app"))
	move.AwaitLog("waiting for another move")
	lab.Must(t, member.Close())
	move.AwaitLog("moved from")
}

// From Docker 28, such a container can leave its network and join none.
func TestMoveAfterALiveRestart(t *testing.T) {
	d := dockerWith(t, `{"live-restore": true}`)
	d.Docker("network create --subnet 10.8.0.0/24 app")
	servePort(d, "app")
	d.Container("gateway", "--network app --add-host host.docker.internal:host-gateway")
	d.Restart(syscall.SIGTERM)
	before, addresses := inspection(d), d.Addresses("web")+d.Addresses("gateway")

	if r := d.CLI("move", "app"); r.Status != 0 {
		r.Expect(t, 1, "refused: network app: container gateway", "host-gateway", "run 'docker restart gateway'")
		unchanged(d, before)
		lab.Equal(t, "the addresses", d.Addresses("web")+d.Addresses("gateway"), addresses)
		lab.Equal(t, "its egress", d.Reaches("gateway", lab.Beyond), true)
		d.Docker("restart gateway")
		d.CLI("move", "app").Expect(t, 0)
	}
	lab.Equal(t, "it has moved", d.Subnet("app").String() != "10.8.0.0/24", true)
	lab.Equal(t, "its egress", d.Reaches("gateway", lab.Beyond), true)
}

func TestMoveDisconnectsNoContainerIfOneCannotBeConnected(t *testing.T) {
	s := newSaboteur(t, "default")
	db, app := s.Docker.Docker("inspect --format {{.Id}} db"), s.Docker.Docker("network inspect --format {{.Id}} app")
	disconnects := 0
	said := s.wait(s.start(func(_ *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if strings.HasSuffix(r.URL.Path, app+"/disconnect") {
			disconnects++
		}
		if strings.HasSuffix(r.URL.Path, "/connect") && strings.Contains(bodyOf(r), db) {
			fail(w)
			return
		}
		engine.ServeHTTP(w, r)
	}))
	lab.Contains(t, said, "refused: network app: container db could not be connected", "made to fail")
	lab.Equal(t, "disconnects", disconnects, 0)
	s.whole("after the refusal")
}

// Between restarts a container cannot leave the trial network, and its restart fails once that network is gone.
// The test stops and starts the container itself, since dockerd's own restart would come at no certain step.
func TestMoveStartsAContainerThatExitedOnTheTrial(t *testing.T) {
	t.Parallel()
	for _, outcome := range []string{"ok", "refused"} {
		t.Run(outcome, func(t *testing.T) {
			s := newSaboteur(t, "default")
			s.Docker.Docker("update --restart always web")
			web, db := s.Docker.Docker("inspect --format {{.Id}} web"), s.Docker.Docker("inspect --format {{.Id}} db")
			exited := false
			var restart lab.Result
			said := s.wait(s.start(func(_ *lab.Process, w http.ResponseWriter, r *http.Request, engine http.Handler) {
				switch {
				case !exited && strings.HasSuffix(r.URL.Path, "/disconnect") && strings.Contains(bodyOf(r), web):
					exited = true
					s.Docker.Docker("stop web")
					fail(w)
				case outcome == "refused" && strings.HasSuffix(r.URL.Path, "/connect") && strings.Contains(bodyOf(r), db):
					fail(w)
				case restart.Status == 0 && r.Method == http.MethodDelete:
					engine.ServeHTTP(w, r)
					restart = s.TryDocker("start web")
				default:
					engine.ServeHTTP(w, r)
				}
			}))
			restart.Expect(t, 1, "not found")
			lab.Contains(t, said, outcome+": network app:")
			lab.Equal(t, "the first trial has passed", strings.Count(said, "checking that") == 1, outcome == "ok")
			lab.Equal(t, "its state after "+said, s.Docker.Docker("inspect --format {{.State.Status}} web"), "running")
			lab.Equal(t, "by alias", s.Reaches("db", "www"), true)
		})
	}
}

// Before Docker 23, two calls at once can deadlock dockerd.
func TestMoveTakesOneContainerAtATimeOnAnOldEngine(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create app")
	for i := range 4 {
		d.Container(fmt.Sprint("c", i), "--network app")
	}
	var underWay atomic.Int32
	var overlapped atomic.Bool
	cmd := d.SafeIPAM("move", "app")
	cmd.Env = append(cmd.Env, d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if r.Method == http.MethodGet { // Only changes can deadlock.
			engine.ServeHTTP(w, r)
			return
		}
		answer := httptest.NewRecorder()
		if underWay.Add(1) > 1 {
			overlapped.Store(true)
		}
		engine.ServeHTTP(answer, r)
		underWay.Add(-1)
		maps.Copy(w.Header(), answer.Header())
		w.WriteHeader(answer.Code)
		_, _ = w.Write(answer.Body.Bytes())
	}))
	lab.Contains(t, d.Exec(cmd).Expect(t, 0).Stderr, "network app: disconnecting 4 containers", "network app: connecting 4 containers")
	lab.Equal(t, "calls have overlapped", overlapped.Load(), !isDocker20(d))
}
