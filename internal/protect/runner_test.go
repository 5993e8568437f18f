package protect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/install"
	"safe-ipam/internal/move"
	"safe-ipam/test/lab"
)

// A fakeHost is facts that the steps of a run change.
type fakeHost struct {
	facts
	// failures holds the error of each task that fails.
	failures map[task]error
	done     []task
}

// newFakeHost has all of protect's work ahead of it.
func newFakeHost(t *testing.T) *fakeHost {
	h := &fakeHost{facts: busyHost(t)}
	h.parts.installation.Driver.Action, h.config.ranges.Changes = install.Installed, []string{"the pools become 172.18.0.0/16"}
	h.moves.planned = []plannedMove{collision("shop", "web")}
	return h
}

func collision(network string, members ...string) plannedMove {
	shift := cidr.Shift{From: netip.MustParsePrefix("10.50.0.0/24"), To: netip.MustParsePrefix("10.72.0.0/24")}
	return plannedMove{
		Result:  move.Result{Network: network, Outcome: move.Planned, Members: members, Subnets: []cidr.Shift{shift}},
		finding: api.Finding{Message: "it collides"},
	}
}

func (h *fakeHost) do(s *Step) error {
	if err := h.failures[s.task]; err != nil {
		return err
	}
	h.done = append(h.done, s.task)
	switch s.task {
	case finishRestart:
		h.record.Restart = nil
	case installParts:
		h.parts.installation.Driver.Action = install.Unchanged
	case writeRanges:
		h.config.ranges.Changes = nil
	case restartDocker:
		h.config.pending.Pools = nil
	case moveNetwork:
		h.moves.planned = slices.DeleteFunc(h.moves.planned, func(m plannedMove) bool { return m.Network == s.Network })
	}
	return nil
}

func summary(steps []Step) string {
	var all []string
	for _, s := range steps {
		if s.State != OK {
			all = append(all, strings.TrimSuffix(fmt.Sprint(s.Name, ":", s.State, ":", s.Network), ":"))
		}
	}
	return strings.Join(all, " ")
}

func TestApply(t *testing.T) {
	broken := errors.New("it is broken")
	for name, c := range map[string]struct {
		mode RestartMode
		// before changes the host before the plan is made, and meanwhile after it is confirmed.
		before, meanwhile func(*fakeHost)
		failures          map[task]error
		want              string
	}{
		"all goes well": {mode: Always, want: "install:done daemon-config:done restart:done move:done:shop"},
		"a busy host":   {want: "install:done daemon-config:done restart:pending move:done:shop"},
		"the install fails": {
			mode:     Always,
			failures: map[task]error{installParts: broken},
			want:     "install:failed daemon-config:pending restart:pending move:pending:shop",
		},
		"daemon.json cannot be written": {
			mode:     Always,
			failures: map[task]error{writeRanges: broken},
			want:     "install:done daemon-config:failed restart:pending move:done:shop",
		},
		"dockerd does not come back": {
			mode: Always, failures: map[task]error{restartDocker: errPutBack}, want: "install:done daemon-config:done restart:failed",
		},
		"a container cannot be connected": {
			mode:     Always,
			failures: map[task]error{moveNetwork: postponed("it cannot")},
			want:     "install:done daemon-config:done restart:done move:pending:shop",
		},
		"the last container stops": {
			meanwhile: func(h *fakeHost) { h.restart.containers = nil },
			want:      "install:done daemon-config:done restart:pending move:done:shop",
		},
		"another container starts": {
			mode: Always, meanwhile: func(h *fakeHost) { h.restart.containers = running("db", "new", "vpn", "web") },
			want: "install:done daemon-config:done restart:pending move:done:shop",
		},
		"one that was shown stops": {
			mode:      Always,
			meanwhile: func(h *fakeHost) { h.restart.containers = running("db") },
			want:      "install:done daemon-config:done restart:done move:done:shop",
		},
		"another network collides": {
			mode: Always, meanwhile: func(h *fakeHost) { h.moves.planned = append(h.moves.planned, collision("wiki")) },
			want: "install:done daemon-config:done restart:done move:done:shop move:pending:wiki",
		},
		"a container joins the network": {
			mode:      Always,
			meanwhile: func(h *fakeHost) { h.moves.planned[0] = collision("shop", "web", "db") },
			want:      "install:done daemon-config:done restart:done move:pending:shop",
		},
		"daemon.json needs other changes": {
			mode:      Always,
			meanwhile: func(h *fakeHost) { h.config.ranges.Changes = []string{"docker0 moves"} },
			want:      "install:done daemon-config:pending restart:pending move:done:shop",
		},
		"a refused run only starts what is down": {
			mode: Always, before: func(h *fakeHost) { h.config.rangesErr, h.record.Restart = broken, &restartRecord{} },
			want: "restart:done install:pending daemon-config:failed restart:pending move:pending:shop",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newFakeHost(t)
			if h.failures = c.failures; c.before != nil {
				c.before(h)
			}
			confirmed := h.plan(c.mode)
			if confirmed.refuseIfFailed(); c.meanwhile != nil {
				c.meanwhile(h)
			}
			var told []Step
			steps, err := (&runner{
				plan: func() ([]Step, error) { return h.plan(c.mode).Steps, nil },
				do:   h.do, objection: confirmed.objectionTo, ended: func(s Step) { told = append(told, s) },
			}).run()
			lab.Equal(t, "steps", summary(steps), c.want)
			lab.Equal(t, "steps that were told of", summary(told), c.want)
			lab.Equal(t, "work that was done", len(h.done), strings.Count(c.want, ":done"))
			lab.Equal(t, "the run was ended", errors.Is(err, errPutBack), errors.Is(c.failures[restartDocker], errPutBack))
		})
	}
}
