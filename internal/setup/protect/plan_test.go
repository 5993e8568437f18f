package protect

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/test/lab"
)

func config(t *testing.T, content string) dockerd.Config {
	return dockerd.ReadConfig(dockerd.Flags{}, lab.WriteFile(t, filepath.Join(t.TempDir(), "daemon.json"), content))
}

func TestWhenDockerIsRestarted(t *testing.T) {
	subnet := []netip.Prefix{netip.MustParsePrefix("10.73.0.0/24")}
	docker0 := func(f *facts) { f.pending.Docker0 = subnet }
	for name, c := range map[string]struct {
		change func(*facts)
		file   string
		mode   RestartMode
		state  State
		method restartMethod
		says   string
	}{
		"no container":               {change: func(f *facts) { f.containers = 0 }, state: Todo, method: plainly, says: "no container is running"},
		"containers":                 {state: Todo, method: liveRestore, says: "the 3 running containers"},
		"--restart spares them too":  {mode: Always, state: Todo, method: liveRestore},
		"--no-restart":               {change: func(f *facts) { f.containers = 0 }, mode: Never, state: Pending, says: "protect --restart"},
		"nothing is pending":         {change: func(f *facts) { f.pending.Pools = nil }, mode: Always, state: OK},
		"Docker is stopped":          {change: func(f *facts) { f.run = "" }, mode: Always, state: OK},
		"docker0 and the pools":      {change: docker0, state: Todo, method: liveRestore, says: "for the new address pools;"},
		"docker0 alone":              {change: func(f *facts) { docker0(f); f.pending.Pools = nil }, state: Pending, says: "docker0 keeps its subnet"},
		"docker0 with --restart":     {change: docker0, mode: Always, state: Todo, method: plainly, says: "stops the 3 running containers"},
		"a Swarm":                    {change: func(f *facts) { f.inSwarm = true }, state: Pending, says: "Swarm"},
		"live-restore is refused":    {file: `{"live-restore": false}`, state: Pending, says: "turn live-restore off"},
		"a reload would do damage":   {change: func(f *facts) { f.damage = "it breaks" }, state: Pending, says: "it breaks"},
		"a volume plugin":            {change: func(f *facts) { f.mounting = []string{"nfs:latest"} }, state: Pending, says: "nfs:latest"},
		"no reload is needed":        {change: func(f *facts) { f.damage, f.liveRestore = "it breaks", true }, state: Todo, method: liveRestore},
		"a unit depends on it":       {change: func(f *facts) { f.containers, f.dependents = 0, []string{"shop.service"} }, state: Pending, says: "shop.service"},
		"no systemd":                 {change: func(f *facts) { f.containers, f.unit = 0, "" }, state: Pending, says: "systemd does not run it"},
		"a container's only process": {change: func(f *facts) { f.unit, f.daemon.PID = "", 1 }, mode: Always, state: Pending, says: "restart that container"},
		"killed after the restart":   {change: func(f *facts) { f.pending.Pools, f.record.Restart = nil, &restart{} }, mode: Never, state: Todo, method: onlyTidy},
	} {
		t.Run(name, func(t *testing.T) {
			f := facts{daemon: dockerd.Daemon{Config: config(t, cmp.Or(c.file, "{}")), PID: 100}, run: "run", unit: "docker.service", dependents: []string{}, containers: 3}
			if f.pending.Pools = subnet; c.change != nil {
				c.change(&f)
			}
			steps := f.plan(c.mode).Steps
			got := steps[slices.IndexFunc(steps, func(s Step) bool { return s.Name == Restart })]
			lab.Equal(t, "state of "+got.Detail, got.State, c.state)
			lab.Equal(t, "method", got.method, c.method)
			lab.Contains(t, got.Detail, c.says)
		})
	}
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
