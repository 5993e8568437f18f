package engine_test

import (
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// dockerWith is bareDocker with a daemon.json, and with a containerd that outlives dockerd.
func dockerWith(t *testing.T, daemonJSON string) *lab.Docker {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	setDaemonJSON(h, daemonJSON)
	return h.StartDocker(h.StartContainerd())
}

func dockerdPID(d *lab.Docker) string {
	return d.Run("cat", "/run/docker.pid")
}

// containerStates returns the name and the state of each.
func containerStates(d *lab.Docker) string {
	return strings.Join(strings.Fields(d.Run("sh", "-c", `docker ps --all --format '{{.Names}}:{{.State}}' | sort`)), " ")
}

func TestNoRestartDeletesAContainer(t *testing.T) {
	t.Parallel()
	for name, daemonJSON := range map[string]string{
		"default": `{}`, "live-restore-off": `{"live-restore": false}`, "live-restore-on": `{"live-restore": true}`,
	} {
		t.Run(name, func(t *testing.T) {
			d := dockerWith(t, daemonJSON)
			d.Container("job", "--rm --volume /data")
			d.Container("web", "")
			before, volumes, pid := processes(d), d.Docker("volume ls -q"), dockerdPID(d)
			d.CLI("protect", "--yes").Expect(t, 0, "pending restart", "it has 2 running containers",
				"Docker has room for 22 more networks now. The next restart or reboot brings")
			lab.Equal(t, "dockerd", dockerdPID(d), pid)

			r := d.CLI("protect", "--yes", "--restart")
			if name == "live-restore-on" && !isBefore(d, "25") {
				r.Expect(t, 0, "live-restore keeps 2 containers running", "done restart")
			} else {
				r.Expect(t, 0, "pending restart", "would delete job")
				lab.Equal(t, "dockerd", dockerdPID(d), pid)
			}
			lab.Equal(t, "the containers", processes(d), before)
			lab.Equal(t, "the volumes", d.Docker("volume ls -q"), volumes)
			lab.Equal(t, "live-restore in the file", daemonFile(d.Host).Has("live-restore"), name != "default")
		})
	}
}

// The names sort against the order of the dependencies. The client exits at once unless its database answers.
const dependentServices = `version: "2.4"
services:
  vpn: {image: IMAGE, command: sleep 999, stop_signal: SIGKILL}
  sidecar: {image: IMAGE, command: sleep 999, stop_signal: SIGKILL, network_mode: "service:vpn", restart: always}
  db:
    image: IMAGE
    command: [sh, -c, "sleep 1; exec nc -ll -p 80 -e true"]
    stop_signal: SIGKILL
    healthcheck: {test: [CMD, nc, 127.0.0.1, "80"], interval: 500ms, retries: 100}
  client:
    image: IMAGE
    command: [sh, -c, "nc db 80 && exec sleep 999"]
    stop_signal: SIGKILL
    depends_on: {db: {condition: service_healthy}}
`

func TestEveryContainerRunsAfterARestart(t *testing.T) {
	d := dockerWith(t, `{"live-restore": false}`)
	composes := d.Composes()
	var projects []string
	for i, version := range slices.Sorted(maps.Keys(composes)) {
		projects = append(projects, fmt.Sprint("shop", i))
		composed(d, composes[version], projects[i], strings.ReplaceAll(dependentServices, "IMAGE", lab.Image))("up", "--detach")
	}
	d.Container("frozen", "")
	d.Container("off", "")
	d.Docker("pause frozen")
	d.Docker("stop off")
	before := containerStates(d)

	r := d.CLI("protect", "--yes", "--restart").Expect(t, 0, "for a moment: frozen, shop0", "done restart")
	lab.Contains(t, r.Stderr, "restarting Docker", "safe-ipam: starting")
	lab.Equal(t, "the containers", containerStates(d), before)
	for _, project := range projects {
		sidecar := d.Docker("ps -q --filter label=com.docker.compose.service=sidecar --filter label=com.docker.compose.project=" + project)
		lab.Equal(t, "the egress of a sidecar", d.Reaches(sidecar, lab.Beyond), true)
	}
	d.CLI("protect", "--yes", "--restart").Expect(t, 0, "There is nothing to change")

	d.CLI("unprotect", "--restart").Expect(t, 0, "done restart", "its former address pools")
	lab.Equal(t, "the containers after unprotect", containerStates(d), before)
	d.Docker("network create bare")
	lab.Equal(t, "the size of a new network", d.Subnet("bare").Bits(), 16)
	lab.Equal(t, "what is left", d.Docker("plugin ls -q")+d.Steering()+d.Run("sh", "-c", "ls /etc/docker | grep safe-ipam || true"), "")
}

func TestARepeatedRunStartsWhatIsStillDown(t *testing.T) {
	d := dockerWith(t, `{"live-restore": false}`)
	source := lab.WriteFile(t, filepath.Join(d.Dir, "site.conf"), "")
	d.Container("web", "--mount type=bind,target=/site.conf,source="+source)
	d.Container("db", "")
	lab.Must(t, os.Remove(source))
	for range 2 {
		d.CLI("protect", "--yes", "--restart").Expect(t, 2, "container web ran before the restart, and does not start")
		lab.Equal(t, "the containers", containerStates(d), "db:running web:exited")
	}
	lab.WriteFile(t, source, "")
	d.Docker("stop db")
	d.CLI("protect", "--yes").Expect(t, 0, "finish the restart that was begun: start web")
	lab.Equal(t, "the containers", containerStates(d), "db:exited web:running")
	d.CLI("protect", "--check").Expect(t, 0)
}

// Docker's own live-restore keeps those running that it does not harm.
func TestARestartUnderTheOwnersLiveRestore(t *testing.T) {
	d := dockerWith(t, `{"live-restore": true}`)
	d.Docker("network create app")
	d.Container("plain", "--network app")
	d.Container("gateway", "--network app --add-host host.docker.internal:host-gateway")
	d.Container("proxy", "--volume /run/docker.sock:/docker.sock")
	d.Container("sidecar", "--network container:proxy")
	process := func() string { return d.Docker("inspect --format {{.State.Pid}} plain") }
	before := process()

	d.CLI("protect", "--yes", "--restart").Expect(t, 0, "proxy, sidecar; Docker's own live-restore keeps")
	lab.Equal(t, "the plain container's process", process(), before)
	lab.Equal(t, "the mounted socket", d.Docker("exec proxy busybox stat -c %i /docker.sock"),
		d.Run("stat", "-c", "%i", "/run/docker.sock"))
	lab.Equal(t, "the sidecar's egress", d.Reaches("sidecar", lab.Beyond), true)
	d.CLI("move", "app").Expect(t, 0, "moved")
}

// While the restart is pending, each network takes a whole /16.
func TestThePendingPoolsKeepRoom(t *testing.T) {
	s := siteAt(t, home)
	s.raise("allow-list")
	s.Container("web", "")
	s.CLI("protect", "--yes").Expect(t, 0, "pending restart")
	s.awaitSteering("172.21.0.0/16")
	for i := range 8 {
		liesIn(t, s.create(fmt.Sprint("net", i)), "172.16.0.0/12")
	}
	s.Restart(syscall.SIGTERM)
	s.AwaitAgent()
	lab.Await(t, "that pool to be opened", func() bool { return !s.SteersAround("172.21.0.0/24") })
	lab.Equal(t, "the first network after the restart", s.create("later").String(), "172.21.0.0/24")
}

func TestNoRestartForAFileThatFailsToBeWritten(t *testing.T) {
	d, _ := bareDocker(t)
	d.Run("sh", "-ec",
		`mkdir /run/full; mount -t tmpfs -o size=4k tmpfs /run/full; echo {} >/run/full/daemon.json; ln -s /run/full/daemon.json "$0"`,
		lab.DaemonJSON)
	pid := dockerdPID(d)
	lab.Equal(t, "steps", states(runProtect(d.Host, 2, "--yes", "--restart")), "install:done daemon-config:failed restart:pending")
	lab.Equal(t, "steps again", states(runProtect(d.Host, 2, "--yes", "--restart")), "daemon-config:failed restart:pending")
	lab.Equal(t, "dockerd", dockerdPID(d), pid)
	lab.Omits(t, d.Run("cat", lab.DaemonJSON+".safe-ipam-protect"), `"edits"`)
}

func TestARefusedRunLeavesNothing(t *testing.T) {
	d, _ := bareDocker(t)
	d.IP("route add 169.254.0.0/16 dev docker0 scope link metric 1000") // Docker rejects every subnet under it.
	for _, flags := range [][]string{
		{"--pools", "192.168.1.0/24"}, {"--pools", "169.254.0.0/16"}, {"--guard", "--exclude", "10.20.0.0/16"},
	} {
		d.CLI(append([]string{"protect", "--yes", "--restart"}, flags...)...).Expect(t, 2, "failed", "nothing was changed")
		lab.Equal(t, "what is there", d.Run("sh", "-c", "ls /etc/docker | grep daemon || true")+d.Docker("plugin ls -q"), "")
	}

	runProtect(d.Host, 0, "--yes")
	before := daemonJSON(d)
	d.CLI("protect", "--yes", "--pools", "169.254.0.0/16").Expect(t, 2, "nothing was changed")
	lab.Equal(t, "daemon.json", daemonJSON(d), before)
	lab.Equal(t, "the driver's next block", d.CLI("pick").Expect(t, 0).Stdout[:3], "10.")
}

func TestOnlyTheConfirmedPlanRuns(t *testing.T) {
	d, _ := bareDocker(t)
	d.Docker("network create --subnet 10.50.0.0/24 shown")
	d.Docker("network create --subnet 10.60.0.0/24 unseen")
	d.IP("route add 10.50.0.0/16 via "+lab.RouterAddr, "route add 172.18.0.0/16 via "+lab.RouterAddr)
	cmd := d.Command("script", "--quiet", "--return", "--command", lab.StaticBinary(t)+" protect --restart", "/dev/null")
	keyboard, err := cmd.StdinPipe()
	lab.Must(t, err)
	p := d.Start(cmd)
	p.AwaitLog("Go ahead?")
	lab.Contains(t, p.Log(), "no container is running")

	d.Container("late", "")
	d.IP("route add 10.60.0.0/16 via "+lab.RouterAddr, "route del 172.18.0.0/16")
	before, pid := processes(d), dockerdPID(d)
	_, err = io.WriteString(keyboard, "y\n")
	lab.Must(t, err)
	lab.Await(t, "the run to end", p.Exited)
	lab.Equal(t, "dockerd", dockerdPID(d), pid)
	lab.Equal(t, "the container", processes(d), before)
	lab.Equal(t, "the network that was not shown", d.Subnet("unseen").String(), "10.60.0.0/24")
	plan, outcome, _ := strings.Cut(p.Log(), "Go ahead?")
	pools, _ := daemonFile(d.Host).Pools()
	lab.Contains(t, plan, "becomes "+pools[0].Base.String())
	lab.Contains(t, plan, "from 10.50.0.0/24 to "+d.Subnet("shown").String())
	lab.Equal(t, "steps that are left for a new plan, in "+outcome,
		strings.Count(outcome, "the host has changed since the plan was shown"), 2)
}

func TestProtectNamesAPinThatWouldComeBack(t *testing.T) {
	d, _ := bareDocker(t)
	composes := d.Composes()
	composed(d, composes[slices.Max(slices.Collect(maps.Keys(composes)))], "shop", `version: "2.4"
services: {app: {image: `+lab.Image+`, command: sleep 999, stop_signal: SIGKILL}}
networks: {default: {ipam: {config: [{subnet: 10.50.0.0/24}]}}}`)("up", "--detach")
	d.IP("route add 10.50.0.0/16 via " + lab.RouterAddr)
	const note = "docker-compose.yml pins 10.50.0.0/24, so the next 'down' and 'up' brings it back"
	d.CLI("protect", "--dry-run").Expect(t, 0, note)
	_, outcome, _ := strings.Cut(d.CLI("protect", "--yes").Expect(t, 0).Stdout, "\ndone     move")
	lab.Contains(t, outcome, note)
}

// withSystemctl makes a host look as if systemd ran it, with a script for its systemctl.
func withSystemctl(d *lab.Docker, script string) {
	d.Run("chmod", "+x", lab.WriteFile(d.T, filepath.Join(d.Dir, "systemd", "systemctl"), "#!/bin/sh\n"+script))
	d.Run("mkdir", "-p", "/run/systemd/system")
	d.Env = append(d.Env, "PATH="+filepath.Join(d.Dir, "systemd")+":"+os.Getenv("PATH"))
}

func TestASupervisedDockerdIsNotEnded(t *testing.T) {
	t.Parallel()
	// startAgain has a shell start dockerd with its present command line, which is "$@".
	startAgain := func(d *lab.Docker, script string) {
		command := strings.Split(strings.TrimSuffix(d.Run("cat", "/proc/"+dockerdPID(d)+"/cmdline"), "\x00"), "\x00")
		d.Stop(syscall.SIGTERM)
		cmd := d.Command("sh", append([]string{"-c", script, "sh"}, command[1:]...)...)
		cmd.Env = append(cmd.Env, "PATH="+lab.EnginePath())
		d.Start(cmd).AwaitLog("API listen on")
	}
	for name, c := range map[string]struct {
		supervise func(*lab.Docker)
		status    int
		says      string
	}{
		"systemctl-fails": {
			func(d *lab.Docker) { withSystemctl(d, "echo Failed to connect to bus >&2; exit 1") }, 2, "Failed to connect to bus",
		},
		"openrc": {func(d *lab.Docker) { startAgain(d, `RC_SVCNAME=docker exec dockerd "$@"`) }, 0, "rc-service docker restart"},
		"loop": {
			func(d *lab.Docker) { startAgain(d, `while true; do dockerd "$@"; sleep 5; done`) }, 0, "a script's loop supervises it",
		},
	} {
		t.Run(name, func(t *testing.T) {
			d, _ := bareDocker(t)
			c.supervise(d)
			pid := dockerdPID(d)
			r := d.CLI("protect", "--yes", "--restart")
			lab.Equal(t, "dockerd", dockerdPID(d), pid)
			r.Expect(t, c.status, c.says)
		})
	}
}

// This systemctl answers as that of systemd 219 does, and leaves the restart to the test.
func TestAnOldSystemdRestartsDocker(t *testing.T) {
	d, _ := bareDocker(t)
	withSystemctl(d, `case "$*" in
		*--value*) echo "systemctl: unrecognized option '--value'" >&2; exit 1 ;;
		show*docker.service) printf 'MainPID=%s\nKillMode=process\nLoadState=loaded\nActiveState=active\n' "$(cat /run/docker.pid)" ;;
		show*) printf 'MainPID=0\nLoadState=not-found\nActiveState=inactive\n' ;;
		"restart docker.service") touch /run/asked; while [ -e /run/asked ]; do sleep 0.1; done ;;
		esac`)
	p := d.Start(d.SafeIPAM("protect", "--yes", "--restart"))
	lab.Await(t, "the restart", func() bool { return p.Exited() || d.Try("test", "-e", "/run/asked").Status == 0 })
	if d.Daemon.Exited() {
		t.Fatalf("dockerd was ended behind systemd's back:\n%s", p.Log())
	}
	d.Restart(syscall.SIGTERM)
	d.Run("rm", "/run/asked")
	p.AwaitLog("This host is protected.")
}

func TestARestartThatSystemdRefuses(t *testing.T) {
	d := dockerWith(t, `{"live-restore": true}`)
	d.Container("proxy", "--volume /run/docker.sock:/docker.sock")
	withSystemctl(d, `case "$*" in
		show*docker.service) printf 'MainPID=%s\nKillMode=process\nLoadState=loaded\n' "$(cat /run/docker.pid)" ;;
		show*) echo LoadState=not-found ;;
		*) echo Operation refused >&2; exit 1 ;;
		esac`)
	d.CLI("protect", "--yes", "--restart").Expect(t, 2, "stopping proxy", "Operation refused", "Docker was not restarted")
	lab.Equal(t, "the container", containerStates(d), "proxy:running")
}

// That release turned live-restore on for its restart.
func TestARestartThatAnEarlierReleaseBegan(t *testing.T) {
	t.Parallel()
	src := releaseSource(t, "8ba3abb")
	lab.NewHost(t).Run("make", "-C", src, "build")
	for name, c := range map[string]struct {
		reached func(*lab.Docker) bool
		command []string
	}{
		"undone":   {func(d *lab.Docker) bool { return holds(d.Path(lab.DaemonJSON), `"live-restore": true`) }, []string{"unprotect"}},
		"finished": {func(d *lab.Docker) bool { return d.Daemon.Exited() }, []string{"protect", "--yes"}},
	} {
		t.Run(name, func(t *testing.T) {
			d := dockerWith(t, "{}")
			needsReloads(t, d)
			d.Container("web", "")
			before := processes(d)
			killWhen(t, d.Start(d.Command(src+"/build/safe-ipam", "protect", "--yes", "--restart")), func() bool { return c.reached(d) })
			lab.Equal(t, "live-restore is left in the file", daemonFile(d.Host).Has("live-restore"), true)

			d.CLI(c.command...).Expect(t, 0, "finish the restart that was begun")
			lab.Equal(t, "the container", processes(d), before)
			lab.Equal(t, "live-restore in the file", daemonFile(d.Host).Has("live-restore"), false)
			if isBefore(d, "27") || !isBefore(d, "28") {
				lab.Equal(t, "live-restore", d.Docker("info --format {{.LiveRestoreEnabled}}"), "false")
			}
		})
	}
}

func holds(path, part string) bool {
	content, _ := os.ReadFile(path)
	return strings.Contains(string(content), part)
}

// killWhen kills a process as soon as it has come to a point, and fails if it ends before.
func killWhen(t *testing.T, p *lab.Process, reached func() bool) {
	t.Helper()
	for !reached() {
		if p.Exited() {
			t.Fatalf("it has ended before the point:\n%s", p.Log())
		}
		time.Sleep(time.Millisecond)
	}
	p.Stop(syscall.SIGKILL)
}
