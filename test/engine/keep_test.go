package engine_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// startService runs the agent as its unit does. The program that it installs cannot have the race detector.
func startService(d *lab.Docker) *lab.Process {
	service := d.Start(d.Command(lab.StaticBinary(d.T), "agent", "--keep-driver", "--state-dir", filepath.Join(d.Dir, "agent")))
	service.AwaitLog(lab.AgentReady)
	lab.Await(d.T, "its copy of the settings", func() bool { return d.Try("grep", "proven", "agent/driver-settings.json").Status == 0 })
	return service
}

// awaitSettings waits for a driver that has these values, from whichever source.
func awaitSettings(d *lab.Docker, want string) {
	d.T.Helper()
	lab.Await(d.T, "the settings "+want, func() bool {
		status, _ := d.Client().Status()
		var got []string
		for _, v := range status.Values {
			if v.Value != "" {
				got = append(got, string(v.Name)+"="+v.Value)
			}
		}
		return strings.Join(got, " ") == want
	})
}

func TestSettingsOutliveDockersData(t *testing.T) {
	d, _ := docker(t, "EXCLUDE=10.72.0.0/24")
	service := startService(d)
	d.CLI("set", "POOLS=10.72.0.0/16", "METRICS=127.0.0.1:9477").Expect(t, 0)
	service.AwaitLog("serving metrics") // So it has heard.
	const settings = "POOLS=base=10.72.0.0/16,size=24 EXCLUDE=10.72.0.0/24 METRICS=127.0.0.1:9477"
	d.Network("app", "")
	first := d.Container("web", "--network app")

	d.Docker("plugin rm --force", lab.PluginName)
	service.AwaitLog("is installed with the same settings")
	awaitSettings(d, settings)
	lab.Await(t, "the repair", func() bool { return d.TryDocker("run --rm --network app", lab.Image, "true").Status == 0 })
	d.TryDocker("run --rm --network app --ip "+first, lab.Image, "true").Expect(t, 125)
	d.Docker("rm --force web")
	d.Docker("network rm app")

	// A disabled driver is left so, until a start.
	d.Docker("plugin disable --force", lab.PluginName)
	d.Restart(syscall.SIGTERM)
	service.AwaitLog("is enabled with the same settings")

	service.Stop(syscall.SIGTERM)
	d.Daemon.Stop(syscall.SIGTERM)
	d.Run("rm", "-r", d.DataRoot())
	d.StartDaemon()
	startService(d)
	awaitSettings(d, settings)
	lab.Equal(t, "the first block", d.Network("again", "").String(), "10.72.1.0/24")
}

// Under live-restore the old driver's process is still there.
func TestTheDriverIsReplacedWithDockersData(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	d := h.StartBareDocker("--live-restore", h.StartContainerd())
	d.Install("EXCLUDE=10.72.0.0/24")
	service, old := startService(d), pluginDir(d, lab.PluginName)
	d.Daemon.Stop(syscall.SIGTERM)
	d.Run("mv", d.DataRoot(), "old")
	t.Cleanup(func() { _ = os.Mkdir(old, 0o700) }) // The lab finds a plugin's control group by its directory.
	d.StartDaemon()
	service.AwaitLog("is installed with the same settings")
	lab.Await(t, "the new driver to have the bare name", func() bool {
		activity, _ := d.Client().Activity(t.Context())
		return activity.Installation != ""
	})
	lab.Equal(t, "the first block", d.Network("app", "").String(), "10.72.1.0/24")
}

func TestSettingsOutliveBothStateFiles(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallWithAgent()
	for _, step := range []struct{ exclude, port, want string }{
		{"10.20.0.0/16", "9477", "EXCLUDE=10.20.0.0/16 METRICS=127.0.0.1:9477"},
		{"", "9478", "METRICS=127.0.0.1:9478"}, // What was taken back stays so.
	} {
		d.CLI("set", "EXCLUDE="+step.exclude, "METRICS=127.0.0.1:"+step.port).Expect(t, 0)
		awaitMetrics(d, "127.0.0.1:"+step.port, "safe_ipam_up 1")
		d.Docker("plugin disable --force", lab.PluginName)
		lab.Must(t, os.RemoveAll(stateDir(d)))
		d.Docker("plugin enable", lab.PluginName)
		awaitSettings(d, step.want)
	}
}

// Under live-restore dockerd leaves its plugins running, and its start waits for the driver with no limit.
func TestDockerdStartsBesideAHungDriver(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	d := h.StartDocker("--live-restore", h.StartContainerd())
	d.Install()
	service := startService(d)
	d.Managed(lab.PluginName).Signal(syscall.SIGSTOP)
	d.Restart(syscall.SIGTERM)
	service.AwaitLog("the driver has hung")
	awaitSettings(d, "")
	lab.Await(t, "the driver", func() bool { return d.CLI("doctor").Status == 0 })
	mainJob(d)
}

// dockerd would look for the driver for 15 s at each container, before it answers any call.
func TestDockerdDoesNotWaitForADriverThatIsAway(t *testing.T) {
	d, _ := docker(t)
	startService(d)
	d.Network("app", "--subnet 10.9.0.0/24")
	d.Container("fixed", "--network app --restart always --ip 10.9.0.9")
	d.Container("any", "--network app --restart unless-stopped")
	for _, away := range []string{"disable", "rm"} {
		d.Daemon.Stop(syscall.SIGTERM)
		configs, _ := filepath.Glob(filepath.Join(d.DataRoot(), "plugins", "*", "config.json"))
		if away == "rm" {
			d.Run("rm", "-r", filepath.Dir(configs[0]))
		} else {
			d.Run("sed", "-i", `s/"Enabled":true/"Enabled":false/`, configs[0])
		}
		d.StartDaemon()
		d.NeverLogs("Unable to locate plugin", "Unable to connect to plugin")
		lab.Await(t, "the containers after "+away, func() bool { return len(d.RunningAddresses()) == 2 })
		lab.Equal(t, "the fixed address", d.Addresses("fixed"), "10.9.0.9")
	}
}
