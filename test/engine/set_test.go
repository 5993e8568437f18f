package engine_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

func TestSetUnderLoad(t *testing.T) {
	d := unattended(t)
	d.Network("app", "")
	var wg sync.WaitGroup
	var done atomic.Bool
	var rounds atomic.Int64
	for _, line := range []string{
		"docker run --rm --network app busybox:lab true",
		"docker network create --ipam-driver safe-ipam one && docker network rm one",
		"docker network create --ipam-driver safe-ipam --subnet 10.8.0.0/24 two && docker network rm two",
	} {
		wg.Go(func() {
			for ; !done.Load(); rounds.Add(1) {
				if r := d.Try("sh", "-c", line); r.Status != 0 {
					t.Error(r)
				}
			}
		})
	}
	for i := 0; i < 60 || rounds.Load() < 60; i++ {
		if r := d.CLI("set", fmt.Sprintf("POOLS=10.%d.0.0/16", 100+i%50), fmt.Sprintf("EXCLUDE+=172.16.%d.0/24", i%256),
			"LOG_LEVEL="+[]string{"debug", "info"}[i%2]); r.Status != 0 {
			t.Error(r)
		}
	}
	done.Store(true)
	wg.Wait()
	lab.Equal(t, "starts of the driver", strings.Count(d.Daemon.Log(), "msg=listening"), 1)
}

func TestTheLastChangeOfASettingWins(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallBoth("--exclude", "10.20.0.0/16", "--metrics", "127.0.0.1:9001")
	awaitMetrics(d, "127.0.0.1:9001")
	d.CLI("set", "EXCLUDE+=10.30.0.0/16", "POOLS=10.200.0.0/16", "METRICS=127.0.0.1:9002").
		Expect(t, 0, "EXCLUDE is 10.20.0.0/16,10.30.0.0/16")
	d.CLI("set", "POOLS=10.201.0.0/16", "EXCLUDE=10/8").Expect(t, 2, "did you mean 10.0.0.0/8?")
	const set = "POOLS=base=10.200.0.0/16,size=24 (set), EXCLUDE=10.20.0.0/16,10.30.0.0/16 (set), METRICS=127.0.0.1:9002 (set)"
	loseRecords := func() {
		typed(d, "docker plugin disable --force "+lab.PluginName, "rm "+filepath.Join(stateDir(d), store.FileName),
			"docker plugin enable "+lab.PluginName)
	}
	for _, event := range []func(){
		func() {}, func() { d.Restart(syscall.SIGKILL) }, func() { d.InstallBoth("--binary", variant(d, 1)) }, loseRecords,
	} {
		event()
		awaitMetrics(d, "127.0.0.1:9002")
		lab.Equal(t, "settings", sources(d), set)
	}
	lab.Equal(t, "the old address answers", fetch(d, "127.0.0.1:9001/metrics") != "", false)
	lab.Equal(t, "block", d.Network("app", "").String(), "10.200.0.0/24")
	lab.Await(t, "the agent and its repair", func() bool {
		status := d.CLI("status", "--verbose")
		return status.Status == 0 && strings.Contains(status.Stdout, "connected")
	})
	d.CLI("status", "--verbose").Expect(t, 0, "POOLS set base=10.200.0.0/16", "LOG_LEVEL default info", "driver devel")

	reconfigure(d, "EXCLUDE=10.40.0.0/16")
	reconfigure(d, "EXCLUDE=10.20.0.0/16")
	typed(d, "docker plugin disable "+lab.AgentName, "docker plugin set "+lab.AgentName+" METRICS=127.0.0.1:9003",
		"docker plugin enable "+lab.AgentName)
	lab.Await(t, "the agent's new value", func() bool { return strings.Contains(sources(d), "9003") })
	awaitMetrics(d, "127.0.0.1:9003")
	lab.Equal(t, "settings", sources(d),
		"POOLS=base=10.200.0.0/16,size=24 (set), EXCLUDE=10.20.0.0/16 (environment), METRICS=127.0.0.1:9003 (environment)")

	d.CLI("set", "EXCLUDE+=10.200.0.0/25").Expect(t, 0)
	d.Daemon.AwaitLog("code=exclude-shadowed network=app")
	d.Daemon.AwaitLog("now collides with 10.200.0.0/25 in EXCLUDE")
}

func TestDockerGroupGetsRootsAnswers(t *testing.T) {
	d := unattended(t)
	d.IP("route add 10.72.0.0/16 dev tun0")
	d.Client().AwaitHint(t, "10.72.0.0/16")
	d.IP("link del tun0")
	d.Network("app", "")
	d.Docker("network create --subnet 10.50.0.0/24 plain")
	d.IP("xfrm policy add dir out dst 10.50.0.0/16 tmpl src " + lab.HostAddr + " dst " + lab.Beyond + " proto esp mode tunnel")
	group := d.DockerGroup()
	admitted := func(groups []uint32) bool { return d.CLIAs(groups, "set", "EXCLUDE+=10.1.0.0/16").Status == 0 }
	lab.Await(t, "the group to be let in", func() bool { return admitted(group) })
	for _, command := range []string{"pick", "check 10.72.9.0/24", "status --json", "doctor", "daemon-config", "repair --dry-run"} {
		lab.Equal(t, command, d.CLIAs(group, strings.Fields(command)...), d.CLI(strings.Fields(command)...))
	}
	d.CLIAs(group, "doctor").Expect(t, 1, "IPsec")
	d.CLIAs(group, "metrics").Expect(t, 0, "safe_ipam_up 1")

	lab.Equal(t, "a stranger is let in", admitted(nil), false)
	d.CLIAs(nil, "pick").Expect(t, 0, "10.72.0.0/24", "needs root")
	d.Run("chmod", "600", "/run/docker.sock")
	lab.Equal(t, "the group is let in after it has lost Docker", admitted(group), false)
	d.Run("setfacl", "-m", "user:65534:rw", "/run/docker.sock")
	lab.Await(t, "a user with an ACL to be let in", func() bool { return admitted(nil) })
}

func TestInstallTakesListsAsTheyAreMeant(t *testing.T) {
	d, _ := bareDocker(t)
	installed(d, "--exclude", "10.1.0.0/16", "--exclude", "10.2.0.0/16")
	for _, same := range []string{"--exclude=10.2.0.0/16,10.1.0.0/16", "--exclude=", "--log-level=info", "--protect-host=false"} {
		lab.Equal(t, "changed by "+same, installed(d, same).Changed, false)
	}
	lab.Equal(t, "settings", sources(d), "EXCLUDE=10.1.0.0/16,10.2.0.0/16 (environment)")
	lab.Equal(t, "changed by none", installed(d, "--exclude", "none").Changed, true)
	d.Network("app", "--subnet 10.1.0.0/24")
}

func TestOnlyRootGetsPastASitesAuthorizer(t *testing.T) {
	d := unattended(t)
	group := d.DockerGroup()
	lab.Await(t, "the group's way in", func() bool { return d.CLIAs(group, "set", "EXCLUDE=10.1.0.0/16").Status == 0 })

	d.ServeAuthorizer("site", func(string, string) {})
	lab.WriteFile(t, d.Path(lab.DaemonJSON), `{"authorization-plugins": ["site"]}`)
	d.Daemon.Signal(syscall.SIGHUP)
	d.CLIAs(group, "set", "EXCLUDE=").Expect(t, 2, `authorization plugin "site"`, "as root")
	d.CLIAs(group, "repair").Expect(t, 2, "as root")
	d.CLIAs(group, "status", "--verbose").Expect(t, 0, "10.1.0.0/16")
	d.CLIAs(group, "doctor").Expect(t, 0)
	d.CLI("set", "--socket", "/run/docker-ipam.sock", "EXCLUDE+=10.2.0.0/16").Expect(t, 0)
}
