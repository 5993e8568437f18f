package engine_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// entrypoint starts a line of shell as a container's command, with an image's programs.
func entrypoint(h *lab.Host, line string, env ...string) *lab.Process {
	cmd := h.Command("sh", "-c", "exec "+line)
	cmd.Env = append(append(cmd.Env, "PATH="+filepath.Dir(lab.Binary(h.T))+":"+lab.EnginePath()), env...)
	return h.Start(cmd)
}

func scratchVarLib(h *lab.Host) *lab.Docker {
	h.Run("mount", "-t", "tmpfs", "tmpfs", "/var/lib")
	return &lab.Docker{Host: h}
}

func ended(t *testing.T, p *lab.Process) lab.Result {
	lab.Await(t, "wrap to end", p.Exited)
	return lab.Result{Status: p.Stop(0), Stdout: p.Log()}
}

func TestDockerInDockerRecipe(t *testing.T) {
	h, egress := nested(t)
	d := scratchVarLib(h)
	recipe := snippet(t, "docs/recipes.md", "Docker-in-Docker in CI", "sh")
	lab.Equal(t, "lines in the recipe", strings.Count(recipe, "\n"), 1)
	wrap := entrypoint(h, recipe, "DOCKER_HOST=tcp://docker:2376", "DOCKER_TLS_VERIFY=1")

	// It waits in the socket's queue, and so is the first that dockerd takes.
	var first lab.Result
	lab.Await(t, "an answer", func() bool {
		first = d.Create(`{"Name": "bad", "IPAM": {"Config": [{"Subnet": "172.30.0.0/16"}]}}`)
		return first.Status != -1
	})
	first.Expect(t, http.StatusForbidden, "default gateway 172.30.0.1")
	lab.NeverSays(t, first.String(), "removed again")
	d.Docker("network create plain")
	lab.Equal(t, "subnets", d.Subnet("bridge").String()+" "+d.Subnet("plain").String(), "10.72.0.0/24 10.73.0.0/24")
	lab.Equal(t, "moved aside", d.Network("app", "--ipam-opt prefer=172.30.0.0/16").String(), "10.72.1.0/24")
	lab.Equal(t, "egress", egress(), true)

	for _, child := range children(t, wrap) {
		if line, _ := os.ReadFile("/proc/" + strconv.Itoa(child) + "/cmdline"); strings.HasPrefix(string(line), "safe-ipam\x00") {
			lab.Must(t, syscall.Kill(child, syscall.SIGKILL))
		}
	}
	wrap.AwaitLog("'safe-ipam agent' had ended")
	wrap.AwaitLog("'safe-ipam serve' had ended")
	awaitGuard := func() {
		lab.Await(t, "the guard to be back", func() bool { return d.CLI("guard", "status").Status == 0 })
		d.TryDocker("network create --subnet 172.30.0.0/16 bad").Expect(t, 1, denied)
	}
	awaitGuard()
	d.Network("after", "")

	// A reload takes up the file, and keeps the guard even if that is broken.
	setDaemonJSON(h, `{"labels": ["reloaded=yes"]}`)
	d.Run("sh", "-c", "kill -HUP $(cat /run/docker.pid)")
	lab.Await(t, "the reload", func() bool { return strings.Contains(d.Docker("info"), "reloaded=yes") })
	d.CLI("guard", "status").Expect(t, 0, "fails open")
	setDaemonJSON(h, `{"labels": [}`)
	wrap.Signal(syscall.SIGHUP)
	wrap.AwaitLog("not valid JSON")
	d.CLI("guard", "status").Expect(t, 0)
	setDaemonJSON(h, `{}`)
	d.CLI("guard", "off").Expect(t, 1, "under wrap")

	d.Run("pkill", "-STOP", "-f", "^safe-ipam (agent|serve)")
	d.Docker("ps")
	wrap.AwaitLog("'safe-ipam agent' has hung")
	wrap.AwaitLog("'safe-ipam serve' has hung")
	d.Network("later", "")
	awaitGuard()

	// This agent cannot start again while its socket's place is taken.
	d.Run("sh", "-ec",
		`pkill -STOP -f '^safe-ipam agent'; rm /run/docker-guard/agent.sock; touch /run/docker-guard/agent.sock; pkill -KILL -f '^safe-ipam agent'`)
	d.Docker("network create unjudged")
	wrap.AwaitLog("the guard is away")
	d.CLI("doctor").Expect(t, 1, "[guard-inactive]")
	d.Run("rm", "/run/docker-guard/agent.sock")
	awaitGuard()
	d.CLI("doctor").Expect(t, 0, "note [guard-lapsed]")

	// A lapse is logged even if no file can record it. The agent cannot make its socket either.
	lapses := func() int { return strings.Count(wrap.Log(), "the guard is away") }
	before := lapses()
	d.Run("sh", "-ec", `mount --bind -o ro /run/docker-guard /run/docker-guard; pkill -KILL -f '^safe-ipam agent'`)
	d.Docker("ps")
	lab.Await(t, "a line for the unrecorded lapse", func() bool { return lapses() > before })
	d.Run("umount", "/run/docker-guard")
	awaitGuard()

	lab.Equal(t, "exit status", wrap.Stop(syscall.SIGTERM), 0)
	lab.Contains(t, wrap.Log(), "Daemon shutdown complete")
	lab.Omits(t, h.Run("ls", "/run/docker/plugins"), "safe-ipam")
}

func children(t *testing.T, p *lab.Process) (pids []int) {
	all, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, path := range all {
		if status, _ := os.ReadFile(path); strings.Contains(string(status), "\nPPid:\t"+strconv.Itoa(p.Pid())+"\n") {
			pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			lab.Must(t, err)
			pids = append(pids, pid)
		}
	}
	return pids
}

func TestWrap(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	scratchVarLib(h)
	const guard, bip = "--config-file=/run/docker-guard/daemon.json", "--bip=172.17.0.1/16"
	var pools []string
	for _, base := range []string{"172.18.0.0/16", "172.19.0.0/16", "172.20.0.0/16", "172.21.0.0/16", "192.168.224.0/19"} {
		pools = append(pools, "--default-address-pool=base="+base+",size=24")
	}
	pool := strings.Join(pools, " ")
	script := lab.WriteFile(t, filepath.Join(h.Dir, "entrypoint"), `echo "started with: $*."; exit 42`)
	for _, c := range []struct{ file, wrap, args, want string }{
		{want: guard + " " + bip + " " + pool},
		{wrap: "--pools 10.200.0.0/23", want: guard + " " + bip + " --default-address-pool=base=10.200.0.0/23,size=24"},
		{args: "--bip 10.9.0.1/24 --debug", want: "--bip 10.9.0.1/24 --debug " + guard + " " + pool},
		{file: `{"dns": ["172.17.0.1"]}`, want: guard + " --bip=172.17.0.1/16 " + pool},
		{
			args: "-bnone -H tcp://127.0.0.1:2375",
			want: "-bnone -H tcp://127.0.0.1:2375 " + guard + " --host=unix:///var/run/docker.sock " + pool,
		},
		{file: `{"default-address-pools": [], "authorization-plugins": ["safe-ipam-agent"]}`, want: guard + " " + bip},
	} {
		setDaemonJSON(h, c.file)
		ended(t, entrypoint(h, "safe-ipam wrap "+c.wrap+" -- sh "+script+" "+c.args)).Expect(t, 42, "started with: "+c.want+".")
	}
	for _, c := range []struct{ file, env, args, want string }{
		{env: "EXCLUDE=10.20/16", want: "did you mean 10.20.0.0/16"},
		{env: "SAFE_IPAM_METRICS=9477", want: "is not HOST:PORT"},
		{env: "EXCLUDE=0.0.0.0/0", want: "no free IPv4 block"},
		{args: "--bip=192.168.1.1/24", want: "contains this host's default gateway"},
		{file: `{"hosts": ["tcp://127.0.0.1:2375"]}`, want: "needs a Unix socket"},
		{file: `{"debug": true,}`, want: "not valid JSON"},
	} {
		setDaemonJSON(h, c.file)
		lab.Omits(t, ended(t, entrypoint(h, "env "+c.env+" safe-ipam wrap -- sh "+script+" "+c.args)).Expect(t, 2, c.want).String(),
			"started with")
	}
	setDaemonJSON(h, "{}")
	ended(t, entrypoint(h, "safe-ipam wrap --state-dir /proc/none -- sh "+script)).Expect(t, 2, "cannot open its state")
	ended(t, entrypoint(h, `safe-ipam wrap -- sh -c 'exec dockerd'`)).Expect(t, 2, "without the added flags")

	// An entrypoint may write dockerd's file, and name it.
	h.ServeAuthorizer("other", func(string, string) {})
	late := entrypoint(h,
		`safe-ipam wrap -- sh -c 'echo "$0" >own.json; exec dockerd --config-file own.json "$@"' '{"labels": ["late=yes"], "authorization-plugins": ["other"]}'`)
	late.AwaitLog("API listen on")
	lab.Contains(t, h.Run("docker", "info", "--format", "{{.Labels}} {{.Plugins.Authorization}}"), "[late=yes] [other safe-ipam-agent]")
	lab.Equal(t, "exit status", late.Stop(syscall.SIGTERM), 0)

	// Beside such a flag the guard is one too, and a reload would drop both.
	flagged := entrypoint(h, "safe-ipam wrap -- dockerd --authorization-plugin other")
	flagged.AwaitLog("API listen on")
	flagged.Signal(syscall.SIGHUP)
	flagged.AwaitLog("SIGHUP is not passed on")
	h.CLI("guard", "status").Expect(t, 0)
	lab.Equal(t, "exit status", flagged.Stop(syscall.SIGTERM), 0)

	// As a container's first process, it inherits the orphan.
	wrap := entrypoint(h,
		`unshare --pid --fork --mount-proc safe-ipam wrap -- sh -c 'trap "echo got USR1" USR1; (sleep 0.1 & echo $! >orphan);
		while [ -e /proc/$(cat orphan) ]; do sleep 0.1; done; echo reaped; while sleep 0.1; do :; done'`)
	wrap.AwaitLog("reaped")
	inner := children(t, wrap)[0]
	lab.Must(t, syscall.Kill(inner, syscall.SIGUSR1))
	wrap.AwaitLog("got USR1")
	lab.Must(t, syscall.Kill(inner, syscall.SIGTERM))
	ended(t, wrap).Expect(t, 128+int(syscall.SIGTERM))
}

func TestWrapAmongAnotherProgramsVariables(t *testing.T) {
	t.Parallel()
	h := lab.NewHost(t)
	h.Connect()
	h.Env = []string{"METRICS=true", "LOG_LEVEL=notice", "EXCLUDE=10.72.0.0/16", "SAFE_IPAM_POOLS=10.72.0.0/15,10.90.0.0/16"}
	r := h.CLI("wrap", "--state-dir", h.StateDir(), "--", "echo").
		Expect(t, 0, "--bip=172.17.0.1/16 --default-address-pool=base=10.73.0.0/16,size=24 --default-address-pool=base=10.90.0.0/16")
	lab.Omits(t, r.Stderr, "level=error")
}
