package protect

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/systemd"
	"safe-ipam/ipam/state"
	"safe-ipam/test/lab"
)

func config(t *testing.T, content string) dockerd.Config {
	return dockerd.ReadConfig(dockerd.Flags{}, lab.WriteFile(t, filepath.Join(t.TempDir(), "daemon.json"), content))
}

// busyHost has systemd, three running containers, and new pools in its daemon.json.
func busyHost(t *testing.T) facts {
	return facts{
		daemon:  dockerd.Daemon{Config: config(t, "{}"), PID: 100},
		run:     "run",
		parts:   partFacts{driver: api.ManagedPlugin, agentHeard: true},
		config:  configFacts{pending: state.DockerdRanges{Pools: []netip.Prefix{netip.MustParsePrefix("172.18.0.0/16")}}},
		restart: restartFacts{service: systemd.Service{Unit: "docker.service"}, version: "29.7", containers: running("db", "vpn", "web")},
	}
}

func running(names ...string) (all docker.Containers) {
	for _, name := range names {
		all = append(all, docker.Container{ID: name + "-0123456789ab", Name: name, Running: true})
	}
	return all
}

func stepOf(t *testing.T, steps []Step, wanted task) Step {
	t.Helper()
	found := stepsOf(wanted, steps)
	if len(found) != 1 {
		t.Fatalf("%d steps have the task %d in %v", len(found), wanted, steps)
	}
	return found[0]
}

func TestWhenDockerIsRestarted(t *testing.T) {
	type change func(*facts)
	var (
		idle        change = func(f *facts) { f.restart.containers = nil }
		liveRestore change = func(f *facts) { f.restart.leavesRunning, f.restart.restores = true, true }
		docker0     change = func(f *facts) { f.config.pending.Docker0 = []netip.Prefix{netip.MustParsePrefix("172.16.128.0/24")} }
		autoRemove  change = func(f *facts) { f.restart.containers[0].AutoRemove = true }
		docker20    change = func(f *facts) { f.restart.version = "20.10" }
		noSystemd   change = func(f *facts) { f.restart.service = systemd.Service{} }
		hostGateway change = func(f *facts) { f.restart.containers[1].Needs.HostGateway = true }
		sidecar     change = func(f *facts) { f.restart.containers[2].Shares = []string{"vpn"} }
		dependent   change = func(f *facts) { f.restart.service.Dependents = []string{"shop.service"} }
	)
	const stopsAll = "stops 3 containers for a moment: db, vpn, web"
	for name, c := range map[string]struct {
		changes []change
		mode    RestartMode
		state   State
		says    string
	}{
		"no container":            {changes: []change{idle}, state: Todo, says: "no container is running"},
		"containers":              {state: Pending, says: "at its next restart or a reboot; it has 3 running containers"},
		"even under live-restore": {changes: []change{liveRestore}, state: Pending, says: "3 running containers"},
		"--no-restart":            {changes: []change{idle}, mode: Never, state: Pending, says: "protect --restart"},
		"nothing is pending":      {changes: []change{func(f *facts) { f.config.pending.Pools = nil }}, mode: Always, state: OK},
		"Docker is stopped":       {changes: []change{func(f *facts) { f.run = "" }}, mode: Always, state: OK},
		"a unit depends on it":    {changes: []change{idle, dependent}, state: Pending, says: "shop.service"},
		"that with --restart":     {changes: []change{idle, dependent}, mode: Always, state: Todo, says: "systemd restarts shop.service"},
		"a newer dockerd": {
			changes: []change{idle, func(f *facts) { f.restart.replaced = true }}, state: Pending, says: "newer dockerd",
		},
		"no systemd":      {changes: []change{idle, noSystemd}, state: Pending, says: "systemd does not run it"},
		"started by hand": {changes: []change{noSystemd}, mode: Always, state: Todo, says: stopsAll},
		"OpenRC": {
			changes: []change{noSystemd, func(f *facts) { f.restart.supervisor = dockerd.OpenRC }},
			mode:    Always,
			state:   Pending,
			says:    "rc-service docker restart",
		},
		"runit": {
			changes: []change{noSystemd, func(f *facts) { f.restart.supervisor = "runsv" }},
			mode:    Always,
			state:   Pending,
			says:    "runsv supervises it",
		},
		"a unit's wrapper": {
			changes: []change{func(f *facts) { f.restart.service.Indirect = true }},
			mode:    Always,
			state:   Pending,
			says:    "by way of another program",
		},
		"--restart": {mode: Always, state: Todo, says: stopsAll},
		"--rm":      {changes: []change{autoRemove}, mode: Always, state: Pending, says: "would delete db"},
		"the owner's live-restore": {
			changes: []change{liveRestore, autoRemove}, mode: Always, state: Todo, says: "keeps 3 containers running",
		},
		"that with --rm on 20.10": {
			changes: []change{liveRestore, autoRemove, docker20}, mode: Always, state: Pending, says: "would delete db",
		},
		"that with docker0":      {changes: []change{liveRestore, docker0}, mode: Always, state: Todo, says: stopsAll},
		"docker0 waits for more": {changes: []change{liveRestore, docker0}, state: Pending, says: "with no container running"},
		"that with host-gateway": {
			changes: []change{liveRestore, hostGateway, sidecar},
			mode:    Always,
			state:   Todo,
			says:    "stops 2 containers for a moment: vpn, web; Docker's own",
		},
		"host-gateway on 20.10": {
			changes: []change{liveRestore, hostGateway, docker20}, mode: Always, state: Todo, says: "keeps 3 containers running",
		},
		"the snap's unit": {
			changes: []change{liveRestore, func(f *facts) { f.restart.service.KillsShims = true }},
			mode:    Always,
			state:   Todo,
			says:    stopsAll,
		},
		"live-restore is going": {
			changes: []change{liveRestore, func(f *facts) { f.restart.restores = false }},
			mode:    Always,
			state:   Todo,
			says:    stopsAll,
		},
		"a socket that goes stale": {changes: []change{liveRestore, func(f *facts) {
			f.restart.staleSockets, f.restart.containers[0].Binds = []string{"/run/docker.sock"}, []string{"/srv", "/run/docker.sock"}
		}}, mode: Always, state: Todo, says: "stops 1 container for a moment: db;"},
		"an NFS volume on 20.10": {changes: []change{liveRestore, docker20, func(f *facts) {
			f.restart.mountedVolumes, f.restart.containers[0].Volumes = []string{"nfs"}, []string{"nfs"}
		}}, mode: Always, state: Todo, says: "stops 1 container for a moment: db;"},
	} {
		t.Run(name, func(t *testing.T) {
			f := busyHost(t)
			for _, change := range c.changes {
				change(&f)
			}
			got := stepOf(t, f.plan(c.mode).Steps, restartDocker)
			lab.Equal(t, "state of "+got.Detail, got.State, c.state)
			lab.Contains(t, got.Detail+strings.Join(got.Effects, "\n"), c.says)
		})
	}
}

func TestAnUnfinishedRestartComesFirst(t *testing.T) {
	f := busyHost(t)
	f.config.pending.Pools, f.record.Restart, f.restart.unstarted = nil, &restartRecord{}, running("web")
	first := f.plan(Never).Steps[0]
	lab.Equal(t, "the first step", fmt.Sprint(first.State, ": ", first.Detail), "todo: finish the restart that was begun: start web")
}

// Every later release must open this file whole.
func TestRecordOfFormat1(t *testing.T) {
	stored, err := os.ReadFile("testdata/record-1.json")
	lab.Must(t, err)
	c := config(t, `{"mtu": 1400, "bip": "10.72.1.1/24"}`)
	lab.WriteFile(t, c.ProtectFile(), string(stored))
	r, err := readRecord(c)
	lab.Must(t, err)
	lab.Must(t, r.write(c))
	written, _ := os.ReadFile(c.ProtectFile())
	lab.Equal(t, "the record", string(written), string(stored))
	lab.Must(t, r.undo(c, r.Edits))
	lab.Equal(t, "bip", dockerd.ReadConfig(c.Flags, c.Path).File.Text("bip"), "192.168.5.1/24")

	for content, says := range map[string]string{"": "cannot be read", "{}": "it has no format", `{"format": 2}`: "newer safe-ipam"} {
		lab.WriteFile(t, c.ProtectFile(), content)
		if _, err := readRecord(c); err == nil {
			t.Errorf("%q is taken for a record", content)
		} else {
			lab.Contains(t, err.Error(), says)
		}
	}
}
