package engine_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	bolt "go.etcd.io/bbolt"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/install"
	"safe-ipam/ipam/codes"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// variant returns a binary that install takes for another version.
func variant(d *lab.Docker, n int) string {
	path := lab.CopyFile(d.T, lab.StaticBinary(d.T), filepath.Join(d.Dir, "variant"))
	d.Run("sh", "-c", `echo "$1" >>"$0"`, path, fmt.Sprint(n))
	return path
}

// sources returns each setting that is not at its default, with where it came from.
func sources(d *lab.Docker) string {
	d.T.Helper()
	status, err := d.Client().Status()
	lab.Must(d.T, err)
	var all []string
	for _, v := range status.Values {
		if v.Source != "default" {
			all = append(all, fmt.Sprintf("%s=%s (%s)", v.Name, v.Value, v.Source))
		}
	}
	return strings.Join(all, ", ")
}

// inventory lists all that an install could leave on dockerd.
func inventory(d *lab.Docker) string {
	return typed(d, "{ docker plugin ls --format '{{.Name}} {{.Enabled}}'; docker ps -a --format '{{.Names}}'; "+
		"docker images --format '{{.Repository}}'; docker volume ls -q; } | sort")
}

func installed(d *lab.Docker, args ...string) install.Result {
	d.T.Helper()
	return lab.JSON[install.Result](d.T, d.Exec(d.Installer(append(args, "--json")...)).Expect(d.T, 0))
}

// Each round kills an upgrade at its next call that changes something. dockerd
// finishes that call, and meanwhile the advice is followed or install is run again.
func TestInstallKilledAtEachStep(t *testing.T)   { killInstalls(t, false) }
func TestAdviceAfterAKilledInstall(t *testing.T) { killInstalls(t, true) }

// dockerd finishes the import of an install that was killed, and may do so just before that of the next.
func TestInstallLeavesNoImageOfALateImport(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallBoth()
	things := inventory(d)
	cmd := d.Installer("--binary", variant(d, 1))
	cmd.Env = append(cmd.Env, d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/images/create") {
			body, _ := io.ReadAll(r.Body)
			late := r.Clone(r.Context())
			late.Body, r.Body = io.NopCloser(strings.NewReader(string(body))), io.NopCloser(strings.NewReader(string(body)))
			engine.ServeHTTP(httptest.NewRecorder(), late)
		}
		engine.ServeHTTP(w, r)
	}))
	d.Exec(cmd).Expect(t, 0)
	lab.Equal(t, "on Docker", inventory(d), things)
}

func killInstalls(t *testing.T, advice bool) {
	d, _ := bareDocker(t)
	d.InstallBoth("--exclude", "10.72.0.0/24", "--metrics", "127.0.0.1:9477")
	d.CLI("set", "IGNORE_ROUTES=10.0.0.0/8").Expect(t, 0)
	d.Network("first", "")
	keyed := d.Network("keyed", "--ipam-opt key=db") // No repair could bring a key back.
	d.Docker("network rm keyed first")
	d.Network("app", "--subnet 10.9.0.0/24")
	d.Container("web", "--network app")
	settings, things := sources(d), inventory(d)

	var left atomic.Int64
	var victim atomic.Pointer[lab.Process]
	var finished sync.WaitGroup
	relayed := d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if r.Method == http.MethodGet || r.Method == http.MethodHead || strings.HasSuffix(r.URL.Path, "/networks/create") ||
			left.Add(-1) != 0 {
			engine.ServeHTTP(w, r)
			return
		}
		finished.Add(1)
		defer finished.Done()
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		victim.Load().Signal(syscall.SIGKILL)
		engine.ServeHTTP(httptest.NewRecorder(), r.WithContext(context.Background()))
	})

	for step, killed := 1, true; killed; step++ {
		binary := variant(d, step)
		cmd := d.Installer("--binary", binary)
		cmd.Env = append(cmd.Env, relayed)
		left.Store(int64(step))
		victim.Store(d.Start(cmd))
		lab.Await(t, "the install to end", victim.Load().Exited)
		if killed = left.Swap(-1) <= 0; advice {
			finished.Wait()
			for _, f := range lab.JSON[audit.Report](t, d.CLI("doctor", "--json")).Findings {
				if f.Code != codes.Unprotected { // That is no effect of the kill.
					typed(d, f.Fix...)
				}
			}
			d.Container("meanwhile", "--network app")
			d.Docker("system prune --all --force --volumes")
		}
		d.InstallBoth("--binary", binary)
		if advice {
			lab.Equal(t, "next address", d.Container("after", "--network app"), "10.9.0.4")
			d.Docker("rm --force meanwhile after")
		}
		what := fmt.Sprintf("after a kill at step %d: ", step)
		lab.Equal(t, what+"settings", sources(d), settings)
		lab.Equal(t, what+"on Docker", inventory(d), things)
		lab.Equal(t, what+"changes by repairs", repairs(d), 0)
		lab.Equal(t, what+"the key's block", d.Network("keyed", "--ipam-opt key=db"), keyed)
		d.Docker("network rm keyed")
		if !killed && step < 15 || t.Failed() {
			t.Fatalf("stopped at step %d", step)
		}
	}
}

// A daemon that stops while it enables a plugin leaves a container of that id in containerd.
func TestInstallAfterAnInterruptedEnable(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	containerd := h.StartContainerd()
	d := h.StartDocker(containerd)
	d.InstallBoth("--exclude", "10.72.0.0/24", "--metrics", "127.0.0.1:9477")
	d.Network("first", "")
	keyed := d.Network("keyed", "--ipam-opt key=db")
	d.Docker("network rm keyed first")
	settings, things := sources(d), inventory(d)
	for _, name := range []string{lab.AgentName, lab.PluginName} {
		d.Docker("plugin disable --force", name)
		dir := pluginDir(d, name)
		lab.Await(t, "the id to be free", func() bool {
			return d.Try("ctr", "--address", strings.TrimPrefix(containerd, "--containerd="), "--namespace", "plugins.moby",
				"containers", "create", "--rootfs", filepath.Join(dir, "rootfs"), filepath.Base(dir)).Status == 0
		})
	}

	lab.Equal(t, "the agent's problem", installed(d).Agent.Problem, "")
	lab.Equal(t, "settings", sources(d), settings)
	lab.Equal(t, "on Docker", inventory(d), things)
	lab.Equal(t, "the key's block", d.Network("keyed", "--ipam-opt key=db"), keyed)
}

func TestInstallChangesOnlyWhatDiffers(t *testing.T) {
	d, _ := bareDocker(t)
	d.Exec(d.Installer("--exclude", "10.20.0.0/33")).Expect(t, 2, "bad setting EXCLUDE")
	d.Exec(d.Installer("--binary", "/bin/sh")).Expect(t, 2, "shared libraries")
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")

	var wg sync.WaitGroup
	var results [2]lab.Result
	for i := range results {
		wg.Go(func() { results[i] = d.Exec(d.Installer("--exclude", "10.20.0.0/16")) })
	}
	wg.Wait()
	both := results[0].Expect(t, 0).String() + results[1].Expect(t, 0).String()
	lab.Omits(t, both, "EXCLUDE is")
	lab.Contains(t, both, "safe-ipam:v1 is installed", "safe-ipam:v1 is unchanged", "The agent is granted the Engine API")

	starts := func() int { return strings.Count(d.Daemon.Log(), "msg=listening") }
	plugins := d.Docker("plugin ls")
	lab.Equal(t, "changed by the same value", installed(d, "--exclude", " 10.20.0.0/16,").Changed, false)
	lab.Equal(t, "changed by another", installed(d, "--exclude", "10.30.0.0/16", "--metrics", ":9477").Changed, true)
	lab.Equal(t, "changed by that again", installed(d, "--exclude", "10.30.0.0/16", "--metrics", ":9477").Changed, false)
	lab.Equal(t, "settings", sources(d), "EXCLUDE=10.30.0.0/16 (set), METRICS=:9477 (set)")
	lab.Equal(t, "plugins", d.Docker("plugin ls"), plugins)
	lab.Equal(t, "starts of the driver", starts(), 1)

	// Without root or the agent, only the Engine API leads to the driver.
	group := d.DockerGroup()
	asMember := func(args ...string) install.Result {
		return lab.JSON[install.Result](t, d.CLIAs(group, append([]string{"install", "--json", "--no-agent"}, args...)...).Expect(t, 0))
	}
	lab.Equal(t, "the agent", asMember().Agent.Action, install.Removed)
	lab.Equal(t, "changed by the value in force", asMember("--exclude", "10.30.0.0/16").Changed, false)
	lab.Equal(t, "changed by the first value", asMember("--exclude", "10.20.0.0/16").Changed, true)
	lab.Equal(t, "settings", sources(d), "EXCLUDE=10.20.0.0/16 (environment), METRICS=:9477 (set)")
	d.CLIAs(group, "uninstall").Expect(t, 0, "safe-ipam:v1 is removed")
	d.CLIAs(group, "uninstall", "--json").Expect(t, 0, `"changed": false`)
	lab.Equal(t, "left", inventory(d), "busybox")
}

func TestInstallWhereTheAgentCannotRun(t *testing.T) {
	d, _ := bareDocker(t)
	// Only the installer has this directory, as in a container with the socket mounted.
	elsewhere := d.Command("unshare", "--mount", "sh", "-ec", `mount -t tmpfs tmpfs /mnt; mkdir /mnt/only; touch /mnt/only/d.sock
		mount --bind /run/docker.sock /mnt/only/d.sock; export DOCKER_HOST=unix:///mnt/only/d.sock; "$0" install; "$0" install --json`,
		lab.StaticBinary(t))
	d.Exec(elsewhere).Expect(t, 0, "safe-ipam:v1 is installed", "The agent does not work", "/mnt/only", `"changed": false`)
	mainJob(d)
}

func TestRollBackPastAFormatIsRefused(t *testing.T) {
	d := unattended(t)
	d.Docker("plugin disable", lab.PluginName)
	db, err := bolt.Open(filepath.Join(stateDir(d), store.FileName), 0o600, nil)
	lab.Must(t, err)
	err = db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("version"), []byte("99")) })
	lab.Must(t, errors.Join(err, db.Close()))
	d.Docker("plugin enable", lab.PluginName)

	before := d.Docker("plugin inspect --format {{.ID}}{{.Enabled}}", lab.PluginName) + inventory(d)
	d.Exec(d.Installer("--binary", variant(d, 1))).Expect(t, 2, "too new for this version")
	lab.Equal(t, "on Docker", d.Docker("plugin inspect --format {{.ID}}{{.Enabled}}", lab.PluginName)+inventory(d), before)
}

// Each of these releases has a state format of its own.
func TestUpgradeFromFormat1(t *testing.T) { upgradeFrom(t, "bafb6d2", "installed") }
func TestUpgradeFromFormat2(t *testing.T) { upgradeFrom(t, "efdc2ba", "replaced") }

func TestAnUpgradeWaitsForASettingThatItWouldRefuse(t *testing.T) {
	src := releaseSource(t, "8ba3abb")
	d, _ := bareDocker(t)
	d.Run("make", "-C", src, "install", "EXCLUDE=10.20.0.0")
	d.CLI("install").Expect(t, 2, "goes on unchanged", "10.20.0.0 has no prefix length", "safe-ipam set")
	d.Network("before", "")
	d.CLI("set", "EXCLUDE=10.20.0.0/16").Expect(t, 0)
	d.CLI("install").Expect(t, 0, "replaced")
	d.Network("after", "")
}

// releaseSource returns a directory with the source of a release.
func releaseSource(t *testing.T, release string) string {
	if exec.Command("git", "cat-file", "-e", release).Run() != nil {
		t.Skip("this checkout has no history")
	}
	src := lab.TempDir(t)
	shell(t, lab.Root(t), `git archive "$1" | tar -x -C "$2"; cd "$2"; go mod download`, release, src)
	return src
}

func upgradeFrom(t *testing.T, release, agent string) {
	src := releaseSource(t, release)
	d, _ := bareDocker(t)
	d.Run("make", "-C", src, "install", "EXCLUDE=10.5.0.0/16")
	populate(d, lab.PluginName)

	want := "EXCLUDE=10.5.0.0/16 (environment)"
	if release != "bafb6d2" {
		d.Run(src+"/build/safe-ipam", "set", "IGNORE_ROUTES=10.0.0.0/8")
		want += ", IGNORE_ROUTES=10.0.0.0/8 (set)"
	}
	lab.Must(t, os.RemoveAll(src))
	started := d.Docker("inspect --format {{.State.StartedAt}} fixed1 auto2")

	result := lab.JSON[install.Result](t, d.CLIAs(d.DockerGroup(), "install", "--json").Expect(t, 0))
	lab.Equal(t, "outcome", fmt.Sprint(result.Driver.Action, " ", result.Agent.Action, result.Agent.Problem), "replaced "+agent)
	lab.Equal(t, "undisturbed", d.Docker("inspect --format {{.State.StartedAt}} fixed1 auto2"), started)
	lab.Equal(t, "settings", sources(d), want)
	allStart(d)
	lab.Equal(t, "changes by repairs", repairs(d), 0)
	lab.Equal(t, "changed by a second run", installed(d).Changed, false)
}
