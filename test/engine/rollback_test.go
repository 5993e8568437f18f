package engine_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// servingDocker has a driver with settings of both kinds, and a network for each of its names.
func servingDocker(t *testing.T) *lab.Docker {
	d, _ := bareDocker(t)
	d.InstallBoth("--exclude", "10.72.0.0/24")
	d.CLI("set", "IGNORE_ROUTES=10.0.0.0/8").Expect(t, 0)
	d.Network("bare", "--subnet 10.72.1.0/24")
	d.Docker("network create --ipam-driver safe-ipam:v1 tagged")
	return d
}

// whileContainersStart fails if any docker run does during the work.
func whileContainersStart(d *lab.Docker, work func()) {
	var wg sync.WaitGroup
	var enough atomic.Bool
	defer wg.Wait()
	defer enough.Store(true)
	for _, network := range []string{"bare", "tagged"} {
		wg.Go(func() {
			for !enough.Load() {
				if r := d.TryDocker("run --rm --network "+network, lab.Image, "true"); r.Status != 0 {
					d.T.Errorf("a run on the network %s: %s", network, r)
					return
				}
			}
		})
	}
	work()
}

// upgradeThrough returns an upgrade whose creation of the driver's plugin is passed to create.
func upgradeThrough(d *lab.Docker, binary string, create func(plugin []byte) (allow bool)) *exec.Cmd {
	cmd := d.Installer("--binary", binary)
	cmd.Env = append(cmd.Env, d.RelayEngine(func(w http.ResponseWriter, r *http.Request, engine http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/plugins/create") && r.URL.Query().Get("name") == lab.PluginName {
			body, _ := io.ReadAll(r.Body)
			if r.Body = io.NopCloser(bytes.NewReader(body)); !create(body) {
				http.Error(w, "no space left on device", http.StatusInternalServerError)
				return
			}
		}
		engine.ServeHTTP(w, r)
	}))
	return cmd
}

func TestNoRunFailsDuringAnUpgrade(t *testing.T) {
	d := servingDocker(t)
	settings, things := sources(d), inventory(d)
	whileContainersStart(d, func() {
		d.InstallBoth("--binary", variant(d, 1))
		// This dockerd is so slow that it would give up its own calls, as it does after 15 s.
		d.Exec(upgradeThrough(d, variant(d, 2), func([]byte) bool {
			time.Sleep(17 * time.Second)
			return true
		})).Expect(t, 0, "safe-ipam:v1 is replaced", "creating safe-ipam:v1 (10 s)")
	})
	lab.Equal(t, "settings", sources(d), settings)
	lab.Equal(t, "on Docker", inventory(d), things)
	lab.Equal(t, "leaks", fmt.Sprint(repairs(d), d.CLI("repair", "--dry-run")), "0 nothing to change")
	lab.Omits(t, d.Run("ls", "/run/docker/plugins"), "held")
}

func TestAFailedUpgradeLeavesTheOldDriver(t *testing.T) {
	d := servingDocker(t)
	d.Container("web", "--network bare --ip 10.72.1.9")
	settings, things, id := sources(d), inventory(d), d.Docker("plugin inspect --format {{.ID}}", lab.PluginName)
	whileContainersStart(d, func() {
		d.Exec(d.Installer("--binary", filepath.Join(d.Dir, "image", "bin", "busybox"))).Expect(t, 2, "the old one goes on unchanged")
		lab.Equal(t, "the plugin", d.Docker("plugin inspect --format {{.ID}}", lab.PluginName), id)

		const mark = 8675309142857
		upgrade := upgradeThrough(d, variant(d, mark), func(plugin []byte) bool { return !bytes.Contains(plugin, fmt.Append(nil, mark)) })
		upgrade.Args = append(upgrade.Args, "--exclude", "10.30.0.0/16")
		d.Exec(upgrade).Expect(t, 2, "no space left", "the old driver runs")
	})
	lab.Equal(t, "settings", sources(d), settings)
	lab.Equal(t, "on Docker", inventory(d), things)
	lab.Equal(t, "changed by the old build", installed(d).Changed, false)
	lab.Equal(t, "changes by repairs", repairs(d), 0)
	d.TryDocker("run --rm --network bare --ip 10.72.1.9", lab.Image, "true").Expect(t, 125, "already in use")
}

// dockerd panics at its start if it cannot make the container of an IPAM plugin.
func TestDockerdStartsWithoutTheDriversProgram(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallBoth("--no-agent", "--exclude", "10.72.0.0/24")
	settings := sources(d)
	lab.Must(t, os.Remove(filepath.Join(pluginDir(d, lab.PluginName), "rootfs", "safe-ipam")))
	d.Restart(syscall.SIGTERM)
	d.Docker("network create plain")
	d.InstallBoth("--no-agent")
	lab.Equal(t, "settings", sources(d), settings)
	mainJob(d)
}
