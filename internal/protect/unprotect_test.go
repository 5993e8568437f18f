package protect

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	lab.Must(t, json.Unmarshal([]byte(text), &value))
	return value
}

// protectedHost is a busy one on which protect has added everything, and which runs with its pools.
func protectedHost(t *testing.T) facts {
	const pools = `[{"base": "172.18.0.0/16", "size": 24}]`
	f := busyHost(t)
	f.daemon.Config = config(t, `{"default-address-pools": `+pools+`}`)
	f.info = decode[docker.Info](t, `{"DefaultAddressPools": `+pools+`}`)
	f.values.inForce = settings.Raw{settings.ProtectHost: "true"}
	f.record = record{
		Format: recordFormat, Driver: part{Added: true, InUse: true}, Agent: part{Added: true, InUse: true},
		Edits: []edit{{Edit: dockerd.Edit{Key: string(dockerd.Pools), After: json.RawMessage(pools)}}},
	}
	return f
}

func TestUnprotect(t *testing.T) {
	network := func(text string) docker.Networks { return docker.Networks{decode[docker.Network](t, text)} }
	for name, c := range map[string]struct {
		change func(*facts)
		mode   RestartMode
		fails  task
		want   string
		says   string
	}{
		"all of it": {want: "daemon-config:done install:done", says: "remove the driver and the agent"},
		"--restart": {
			mode: Always,
			want: "daemon-config:done restart:done install:done",
			says: "for its former address pools; that stops 3 containers",
		},
		"--rm": {
			change: func(f *facts) { f.restart.containers[0].AutoRemove = true },
			mode:   Always,
			want:   "daemon-config:done restart:pending install:done",
			says:   "would delete db",
		},
		"never read": {
			change: func(f *facts) { f.info = docker.Info{} },
			mode:   Always,
			want:   "daemon-config:done install:done",
			says:   "Docker runs with its settings",
		},
		"--restart after an earlier unprotect": {
			change: func(f *facts) { f.record, f.values.inForce, f.daemon.Config = record{}, nil, config(t, "{}") },
			mode:   Always,
			want:   "restart:done",
		},
		"daemon.json cannot be written": {mode: Always, fails: undoRanges, want: "daemon-config:failed restart:pending install:done"},
		"the guard stays on": {
			change: func(f *facts) { f.record.Guard = true },
			fails:  turnGuardOff,
			want:   "guard:failed daemon-config:done install:pending",
		},
		"Docker is stopped": {
			change: func(f *facts) { f.run = "" }, want: "daemon-config:done install:pending", says: "start it",
		},
		"a network names the driver": {
			change: func(f *facts) { f.left.networks = network(`{"Name": "app", "IPAM": {"Driver": "safe-ipam"}}`) },
			want:   "daemon-config:done install:done install:done", says: "the driver stays, since app uses it",
		},
		"the parts were there before": {
			change: func(f *facts) { f.record.Driver.Added, f.record.Agent.Added, f.left.steeringLeft = false, false, true },
			want:   "daemon-config:done install:done install:done", says: "put back the settings [PROTECT_HOST]",
		},
		"a network has docker0's former subnet": {
			change: func(f *facts) {
				f.record.Edits = append(f.record.Edits, edit{
					Edit: dockerd.Edit{Key: string(dockerd.BIP), Before: json.RawMessage(`"10.9.0.1/24"`)},
				})
				f.left.networks = network(`{"Name": "app", "IPAM": {"Config": [{"Subnet": "10.9.0.0/16"}]}}`)
			},
			mode: Always, want: "daemon-config:pending install:done", says: "safe-ipam move app",
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := protectedHost(t)
			if c.change != nil {
				c.change(&f)
			}
			var said strings.Builder
			steps, err := (&runner{
				plan: func() ([]Step, error) { return f.planUndoing(c.mode), nil },
				do: func(s *Step) error {
					if s.task == c.fails {
						return errors.New("it is broken")
					}
					return nil
				},
				objection: func(Step) string { return "" },
				ended:     func(s Step) { said.WriteString(s.Detail + "\n") },
			}).run()
			lab.Must(t, err)
			lab.Equal(t, "steps", summary(steps), c.want)
			lab.Contains(t, said.String(), c.says)
		})
	}
}
