// Package engine_test runs the packaged plugin on private Docker daemons.
// $DOCKERD selects dockerd.
package engine_test

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/moby/client/pkg/versions"
	"golang.org/x/sync/semaphore"

	"safe-ipam/test/lab"
)

func TestMain(m *testing.M) {
	flag.Parse()
	_ = flag.Set("test.parallel", "1000") // The function parallel sets the limit.
	os.Exit(lab.Engine.Test(m.Run))
}

// daemons bounds how many run at once. More would only make each test slower.
var daemons = semaphore.NewWeighted(8)

// parallel runs a test beside a few others. Those that take minutes get their places
// before all others, or the whole run would wait for the one that came last.
func parallel(t *testing.T) {
	weight := int64(1)
	if slices.Contains([]string{"TestSwarm", "TestSwarmUnderFaults", "TestGuardOnSwarm", "TestSwarmFaultsAreReported"}, t.Name()) {
		weight = 2
	}
	long := slices.Contains([]string{
		"TestSwarmUnderFaults", "TestInstallKilledAtEachStep",
		"TestAdviceAfterAKilledInstall", "TestRelease", "TestGuardKilledInAnUpgrade", "TestUpgradeFromFormat1",
		"TestAFailedUpgradeLeavesTheOldDriver",
	}, t.Name())
	if !long {
		t.Parallel()
	}
	lab.Must(t, daemons.Acquire(t.Context(), weight))
	t.Cleanup(func() { daemons.Release(weight) })
	if long {
		t.Parallel()
	}
}

// bareDocker returns a dockerd without the plugin, and the router of its LAN.
func bareDocker(t *testing.T, flags ...string) (*lab.Docker, *lab.Host) {
	parallel(t)
	h := lab.NewHost(t)
	router := h.Connect()
	return h.StartDocker(flags...), router
}

// docker is bareDocker with the managed plugin installed.
func docker(t *testing.T, settings ...string) (*lab.Docker, *lab.Host) {
	d, router := bareDocker(t)
	d.Install(settings...)
	return d, router
}

// isBefore reports whether dockerd is older than a release.
func isBefore(d *lab.Docker, release string) bool {
	return versions.LessThan(d.Docker("version --format {{.Server.Version}}"), release)
}

// isDocker20 tells the oldest of the releases of Docker that the tests are run on.
func isDocker20(d *lab.Docker) bool {
	return isBefore(d, "23")
}

// takesAReload reports whether one does no damage to dockerd, if that has no pools or flags of its own.
func takesAReload(d *lab.Docker) bool {
	return isBefore(d, "28") || !isBefore(d, "29.3")
}

// needsReloads leaves a test to the engines that are ever reloaded. TestReloadsDoNoDamage is for the others.
func needsReloads(t *testing.T, d *lab.Docker) {
	if !takesAReload(d) {
		t.Skip("this engine is never reloaded")
	}
}

// reconfigure changes settings with Docker's own commands.
func reconfigure(d *lab.Docker, settings ...string) {
	d.T.Helper()
	d.Docker("plugin disable --force", lab.PluginName)
	d.Docker("plugin set "+lab.PluginName, settings...)
	d.Docker("plugin enable", lab.PluginName)
}

// typed runs lines of shell as a user would, and returns their output.
func typed(d *lab.Docker, lines ...string) string {
	d.T.Helper()
	script := strings.ReplaceAll(strings.Join(lines, "\n"), "sudo ", "")
	return d.Run("sh", "-ec", "PATH="+filepath.Dir(lab.StaticBinary(d.T))+":$PATH\n"+script)
}

// given returns the subnets that the plugin holds, with spaces between.
func given(d *lab.Docker) string {
	d.T.Helper()
	status, err := d.Client().Status()
	lab.Must(d.T, err)
	var subnets []string
	for _, n := range status.Networks {
		subnets = append(subnets, n.Subnet.String())
	}
	return strings.Join(subnets, " ")
}

// pluginDir returns where dockerd keeps a managed plugin.
func pluginDir(d *lab.Docker, name string) string {
	return filepath.Join(d.DataRoot(), "plugins", d.Docker("plugin inspect --format {{.ID}}", name))
}

func stateDir(d *lab.Docker) string {
	return filepath.Join(pluginDir(d, lab.PluginName), "propagated-mount")
}

// checkout copies the working tree, as a user would have it after a clone.
func checkout(t *testing.T) string {
	dir := lab.TempDir(t)
	lab.NewHost(t).
		Run("sh", "-c", `tar -C "$0" -c --exclude=./.git --exclude=./build --exclude=./dist . | tar -C "$1" -x`, lab.Root(t), dir)
	return dir
}
