package engine_test

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/install"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

func daemonJSON(d *lab.Docker) string {
	return strings.Join(strings.Fields(d.Run("cat", lab.DaemonJSON)), "")
}

func setDaemonJSON(h *lab.Host, content string) {
	lab.WriteFile(h.T, h.Path(lab.DaemonJSON), content)
}

// agentBinary returns the path of the program that the managed agent runs.
func agentBinary(d *lab.Docker) string {
	return filepath.Join(pluginDir(d, lab.AgentName), "rootfs", "safe-ipam")
}

// pasteFix runs what doctor prints for a code.
func pasteFix(d *lab.Docker, code codes.Code, says string) {
	d.T.Helper()
	for _, f := range lab.JSON[audit.Report](d.T, d.CLI("doctor", "--json")).Findings {
		if f.Code == code {
			lab.Contains(d.T, f.Message, says)
			typed(d, append([]string{"PATH=" + filepath.Dir(lab.StaticBinary(d.T)) + ":$PATH"}, f.Fix...)...)
			return
		}
	}
	d.T.Fatalf("doctor does not find %s", code)
}

func TestGuardOnAndOff(t *testing.T) {
	d, _ := bareDocker(t)
	needsReloads(t, d)
	d.CLI("guard", "on").Expect(t, 1, "safe-ipam install")
	d.InstallBoth()
	d.CLI("guard", "on").Expect(t, 1, "nothing here can supervise the guard", "--unsupervised")
	d.IP("route add 10.50.0.0/16 via " + lab.RouterAddr)
	d.Docker("network create --subnet 10.50.1.0/24 legacy")
	d.Docker("network create --subnet 10.50.2.0/24 --opt com.docker.network.bridge.inhibit_ipv4=true bare")
	d.CLI("guard", "status").Expect(t, 1, "The guard is off")
	d.CLIAs(d.DockerGroup(), "guard", "on", "--unsupervised").Expect(t, 2, "sudo")

	const original = "{\r\n\t\"labels\": [\"a=b\"],\r\n\t\"authorization-plugins\": [\"other\"], \"mtu\": 1400\r\n}"
	setDaemonJSON(d.Host, original)
	d.CLI("doctor").Expect(t, 1, "[bad-daemon-config]", `plugin "other", which is missing`)
	d.CLI("guard", "on", "--unsupervised").Expect(t, 1, "a reload would end dockerd")
	d.ServeAuthorizer("other", func(string, string) {})

	agent := d.Managed(lab.AgentName)
	agent.Signal(syscall.SIGSTOP)
	d.CLI("guard", "on", "--unsupervised").Expect(t, 2, "does not answer", "everything is put back")
	lab.Equal(t, "the file", d.Run("cat", lab.DaemonJSON), original)
	d.Docker("ps")
	agent.Signal(syscall.SIGCONT)

	lab.Omits(t, d.CLI("guard", "on", "--unsupervised").
		Expect(t, 0, "would refuse", "network legacy: subnet 10.50.1.0/24 overlaps the route").String(), "network bare")
	lab.Equal(t, "the file", daemonJSON(d), `{"labels":["a=b"],"authorization-plugins":["other","safe-ipam-agent:v1"],"mtu":1400}`)
	lab.Equal(t, "a second on changes", lab.JSON[install.Guard](t, d.CLI("guard", "on", "--unsupervised", "--json")).Changed, false)
	d.CLIAs(d.DockerGroup(), "guard", "status").Expect(t, 0, "The guard is on")
	d.Docker("network rm legacy bare")
	d.CLI("doctor").Expect(t, 0)

	id := d.Docker("plugin inspect --format {{.ID}}", lab.AgentName)
	for _, line := range []string{
		"disable " + lab.AgentName, "disable --force " + id[:12], "rm --force docker.io/library/" + lab.AgentName,
	} {
		d.TryDocker("plugin "+line).Expect(t, 1, denied, "safe-ipam guard off")
	}
	d.CLI("uninstall").Expect(t, 1, "safe-ipam guard off")
	d.Exec(d.Installer("--no-agent")).Expect(t, 1, "safe-ipam guard off")
	d.CLIAs(d.DockerGroup(), "install", "--binary", variant(d, 1)).Expect(t, 1, "run this as root")
	d.CLIAs(d.DockerGroup(), "install", "--exclude", "10.20.0.0/16").Expect(t, 2, `authorization plugin "other"`)
	d.CLI("install", "--exclude", "10.20.0.0/16").Expect(t, 0, "agent:v1 is unchanged")

	agent.Signal(syscall.SIGSTOP)
	d.CLI("guard", "status").Expect(t, 1, "blocked")
	pasteFix(d, codes.GuardInactive, "blocked")
	lab.Equal(t, "the file", daemonJSON(d), `{"labels":["a=b"],"authorization-plugins":["other"],"mtu":1400}`)
	d.Docker("ps")
	agent.Signal(syscall.SIGCONT)
	lab.Equal(t, "files", d.Run("sh", "-c", "ls -A /etc/docker | grep -v key.json"), "daemon.json")

	// As after an on, and then an off, that was killed between its write and its signal.
	setDaemonJSON(d.Host, `{"authorization-plugins": ["safe-ipam-agent:v1"]}`)
	d.CLI("guard", "status").Expect(t, 1, "configured, but calls do not pass")
	d.CLI("uninstall").Expect(t, 1, "safe-ipam guard off")
	pasteFix(d, codes.GuardInactive, "do not pass through it")
	setDaemonJSON(d.Host, `{"mtu": 1400,}`)
	d.CLI("doctor").Expect(t, 1, "[bad-daemon-config]", "not valid JSON")
	d.CLI("guard", "off").Expect(t, 2, "not valid JSON at line 1")
	setDaemonJSON(d.Host, `{"mtuu": 1400}`)
	lab.Equal(t, "doctor knows a key that dockerd does not", strings.Contains(d.CLI("doctor").Stdout, "mtuu"), !isDocker20(d))
	setDaemonJSON(d.Host, "")
	lab.Equal(t, "doctor objects to an empty file", strings.Contains(d.CLI("doctor").Stdout, "is empty"), isDocker20(d))
	setDaemonJSON(d.Host, `{}`)
	d.CLI("guard", "status").Expect(t, 0, "may be off after a restart")
	d.CLI("guard", "off").Expect(t, 0)
	d.CLI("guard", "status").Expect(t, 1, "The guard is off")
	d.CLI("uninstall").Expect(t, 0)
}

func TestGuardOffWithTheAgentGone(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	config := lab.WriteFile(t, filepath.Join(h.Dir, "other.json"), "{}")
	d := h.StartDocker("--config-file", config)
	needsReloads(t, d)
	d.InstallBoth()
	d.CLI("guard", "on", "--unsupervised", "--config-file", lab.DaemonJSON).Expect(t, 2, "the running dockerd reads "+config)
	lab.Equal(t, "the other file is left", d.Try("test", "-e", lab.DaemonJSON).Status == 0, false)
	lab.WriteFile(t, config, `{"authorization-plugins": ["safe-ipam-agent:v1"]}`)
	d.Docker("plugin disable", lab.AgentName)
	pasteFix(d, codes.BadDaemonConfig, "missing or disabled")
	d.CLI("guard", "on", "--unsupervised").Expect(t, 0)

	// Deleted under a running dockerd, it cannot be started again.
	agent := d.Managed(lab.AgentName)
	lab.Must(t, os.Remove(agentBinary(d)))
	agent.Signal(syscall.SIGKILL)
	d.IP("route add 10.9.0.0/16 tos 0xe0 dev lo scope link proto 213")
	d.CLI("guard", "off", "--pidfile", "/run/docker.pid").Expect(t, 0, "The guard is off")
	d.Docker("run --rm", lab.Image, "true")
	lab.Equal(t, "routes left", d.Steering(), "")

	d.Docker("plugin rm --force", lab.AgentName)
	lab.WriteFile(t, config, `{"authorization-plugins": ["safe-ipam-agent:v1"]}`)
	d.Daemon.Stop(syscall.SIGTERM)
	lab.Equal(t, "dockerd starts without its guard", d.TryDaemon(), false)
	d.CLI("guard", "off", "--config-file", config).Expect(t, 0, "dockerd is not running")
	d.StartDaemon()
}

func TestGuardAfterAPowerCut(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	d := h.StartBareDocker("--config-file", lab.WriteFile(t, filepath.Join(h.Dir, "daemon.json"), "{}"))
	d.Guard()
	h.Reboot()
	h.Connect()
	d.StartDaemon()
	d.TryDocker("network create --subnet 192.168.0.0/16 bad").Expect(t, 1, denied)
}

func TestAUsersProcessIsNotTakenForDockerd(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	const content = `{"authorization-plugins": ["safe-ipam-agent:v1"]}`
	file, pidfile := lab.WriteFile(t, filepath.Join(h.Dir, "file.json"), content), lab.WriteFile(t, filepath.Join(h.Dir, "pid"), "")
	lab.Must(t, os.Chmod(pidfile, 0o666))
	cmd := h.Command(lab.CopyFile(t, "/bin/sh", filepath.Join(h.Dir, "dockerd")), "-c", `echo $$ >pid; echo ready; sleep 600; :`,
		"--pidfile="+pidfile, "--config-file="+file)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	h.Start(cmd).AwaitLog("ready")
	h.CLI("guard", "off").Expect(t, 2, "no running dockerd")
	lab.Equal(t, "the file that it names", h.Run("cat", file), content)
}

func TestGuardOffClearsOnlyWhatDockerReads(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	const guarded = `{"authorization-plugins": ["safe-ipam-agent:v1"]}`
	config := lab.WriteFile(t, filepath.Join(h.Dir, "other.json"), "{}")
	d := h.StartBareDocker("--config-file", config, "--bridge=none")
	lab.WriteFile(t, config, guarded)
	d.CLI("guard", "off", "--config-file", lab.DaemonJSON).Expect(t, 2, "the running dockerd reads "+config)
	hidden := lab.WriteFile(t, filepath.Join(h.Dir, "hidden.json"), "{}")
	d.Try("unshare", "--mount", "sh", "-ec", `mount --bind "$0" "$1"; "$2" guard off`, hidden, config, lab.StaticBinary(t)).
		Expect(t, 2, "a file system of its own", "nsenter")

	d.Daemon.Stop(syscall.SIGTERM)
	d.CLI("guard", "off").Expect(t, 2, "--config-file")
	lab.Equal(t, "the file", d.Run("cat", config), guarded)

	const snap = "/var/snap/docker/current/config/daemon.json"
	d.Run("mount", "-t", "tmpfs", "tmpfs", "/var")
	lab.WriteFile(t, d.Path(snap), guarded)
	d.CLI("guard", "off", "--config-file", lab.DaemonJSON).Expect(t, 1, "Docker reads "+snap)
	d.CLI("guard", "off").Expect(t, 0, snap+" no longer keeps it from starting")
	lab.Equal(t, "the snap's file", d.Run("cat", snap), "{}")
}

func TestNoBackupNamesTheGuard(t *testing.T) {
	d, _ := bareDocker(t)
	setDaemonJSON(d.Host, `{"mtu": 1400}`)
	d.Guard()
	d.CLI("daemon-config", "--merge", lab.DaemonJSON, "--write").Expect(t, 0, "daemon.json.bak")
	lab.Contains(t, daemonJSON(d), lab.AgentName)
	d.Daemon.Stop(syscall.SIGTERM)
	d.Run("sh", "-ec", `mv "$0.bak" "$0"; rm -r "$1"/plugins`, lab.DaemonJSON, d.DataRoot())
	lab.Equal(t, "the backup", daemonJSON(d), `{"mtu":1400}`)
	d.StartDaemon()
}

func TestGuardAsAFlag(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.ServeAuthorizer("other", func(string, string) {})
	d := h.StartDocker("--authorization-plugin", "other")
	d.InstallBoth()
	d.CLI("guard", "on", "--unsupervised").Expect(t, 1, "move the setting into that file")
	d.CLI("guard", "off").Expect(t, 0)
	lab.Equal(t, "a file is written", d.Try("test", "-e", lab.DaemonJSON).Status == 0, false)
	setDaemonJSON(h, `{"authorization-plugins": []}`)
	d.CLI("doctor").Expect(t, 1, "[bad-daemon-config]", "as a flag too")
	setDaemonJSON(h, `{}`)

	d.Daemon.Stop(syscall.SIGTERM)
	d = h.StartBareDocker("--authorization-plugin=" + lab.AgentName)
	d.CLI("guard", "on", "--unsupervised").Expect(t, 0, "The guard is on")
	d.CLI("guard", "off").Expect(t, 1, "take that out of its command line")
	d.Exec(d.Installer("--binary", variant(d, 1))).Expect(t, 1, "cannot be replaced")
	d.Daemon.Signal(syscall.SIGHUP)
	lab.Await(t, "the reload to drop it", func() bool { return d.CLI("guard", "status").Status == 1 })
	d.CLI("doctor").Expect(t, 1, "[guard-inactive]", "a reload has dropped it")
}

// Each round kills a command at its next call that changes the agent or asks after the
// guard. Another authorization plugin sees those, whether the guard is on or off.
func TestGuardKilledWhileTurningOn(t *testing.T) {
	killAtEachStep(t, "on", func(d *lab.Docker, _ int) (*exec.Cmd, string) {
		return d.SafeIPAM("guard", "on", "--unsupervised"), "off"
	})
}

func TestGuardKilledWhileTurningOff(t *testing.T) {
	killAtEachStep(t, "off", func(d *lab.Docker, _ int) (*exec.Cmd, string) { return d.SafeIPAM("guard", "off"), "on" })
}

func TestGuardKilledInAnUpgrade(t *testing.T) {
	killAtEachStep(t, "upgrade", func(d *lab.Docker, n int) (*exec.Cmd, string) { return d.Installer("--binary", variant(d, n)), "on" })
}

func killAtEachStep(t *testing.T, name string, command func(*lab.Docker, int) (_ *exec.Cmd, before string)) {
	parallel(t)
	h := lab.NewHost(t)
	var left atomic.Int64
	var victim atomic.Pointer[lab.Process]
	var atAgent atomic.Bool // The driver's steps have a test of their own.
	h.ServeAuthorizer("other", func(method, uri string) {
		if _, err := os.Stat(h.Path(lab.DaemonJSON + ".safe-ipam-paused")); err == nil || name != "upgrade" {
			atAgent.Store(true)
		}
		if (uri == api.GuardProbe || method != http.MethodGet && strings.Contains(uri, "/plugins/")) && atAgent.Load() &&
			left.Add(-1) == 0 {
			victim.Load().Signal(syscall.SIGKILL)
		}
	})
	setDaemonJSON(h, `{"authorization-plugins": ["other"], "bridge": "none", "iptables": false}`)
	d := h.StartBareDocker()
	needsReloads(t, d)
	d.InstallBoth()
	step := 1
	for killed := true; killed; step++ {
		cmd, before := command(d, step)
		d.SwitchGuard(before)
		atAgent.Store(false)
		left.Store(int64(step))
		victim.Store(d.Start(cmd))
		lab.Await(t, "the command to end", victim.Load().Exited)
		killed = left.Swap(-1) <= 0
		d.Restart(syscall.SIGTERM)

		cmd, _ = command(d, step)
		d.Exec(cmd).Expect(t, 0)
		lab.Equal(t, "the guard is on", d.CLI("guard", "status").Status == 0, name != "off")
		lab.Contains(t, daemonJSON(d), `{"authorization-plugins":["other"`, `"bridge":"none"`)
		if name == "upgrade" {
			d.Run("cmp", agentBinary(d), variant(d, step))
		}
	}
	lab.Equal(t, "it was killed twice or more", step > 3, true)
}

func TestTheRestOfDockerIsUnaffected(t *testing.T) {
	t.Parallel()
	for _, liveRestore := range []string{"--live-restore=false", "--live-restore=true"} {
		t.Run(liveRestore, func(t *testing.T) {
			parallel(t)
			h := lab.NewHost(t)
			h.Connect()
			d := h.StartDocker(liveRestore, h.StartContainerd())
			d.Guard()
			d.Container("web", "--restart always")
			for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
				d.Restart(sig)
				d.TryDocker("network create --subnet 192.168.0.0/16 bad").Expect(t, 1, denied)
				d.CLI("guard", "status").Expect(t, 0)
				lab.Await(t, "the container to run", func() bool { return d.TryDocker("exec web true").Status == 0 })
			}

			events := d.Start(d.Command("docker", "events", "--since", "0"))
			d.Docker("run --detach --interactive --name talk", lab.Image, "sh", "-c", `echo first; read word; echo "got $word"; read word`)
			logs := d.Start(d.Command("docker", "logs", "--follow", "talk"))
			logs.AwaitLog("first")
			d.Start(d.Command("sh", "-c", "{ echo hello; sleep 600; } | docker attach talk")).AwaitLog("got hello")
			logs.AwaitLog("got hello")
			events.AwaitLog("container attach")
			lab.Contains(t, d.Run("script", "-qec", "docker exec -it web busybox tty", "/dev/null"), "/dev/pts/")
			lab.Equal(t, "exec -i", typed(d, "echo piped | docker exec -i web busybox cat"), "piped")
			d.TryDocker("run --rm", lab.Image, "sh", "-c", "exit 7").Expect(t, 7)

			typed(d, "mkdir context", "head -c 150M /dev/urandom >context/big", "docker cp context/big web:/big", "docker cp web:/big copy",
				"cmp context/big copy",
				`printf 'FROM `+lab.Image+`\nCOPY big /big\n' >context/Dockerfile`)
			buildWithBuildKit(d, "big", "context")
			typed(d, "docker save big >big.tar", "docker rmi big", "docker load <big.tar",
				"docker run --rm big busybox cat /big | cmp - copy")
		})
	}
}

// buildWithBuildKit uses the first docker command that can: a newer one needs buildx for it.
func buildWithBuildKit(d *lab.Docker, tag, dir string) {
	d.T.Helper()
	var r lab.Result
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		cmd := d.Command(filepath.Join(bin, "docker"), "build", "--progress", "plain", "--tag", tag, dir)
		cmd.Env = append(cmd.Env, "DOCKER_BUILDKIT=1", "DOCKER_API_VERSION="+d.Docker("version --format {{.Server.APIVersion}}"))
		if tried := d.Exec(cmd); tried.Status == 0 {
			lab.Contains(d.T, tried.String(), "[internal] load build definition")
			return
		} else if tried.Status > 0 {
			r = tried
		}
	}
	d.T.Fatalf("no docker command could build: %s", r)
}
