package vm_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// A fault is done by a script. Mend undoes it, and is empty if it must mend itself.
type fault struct {
	name, do, mend string
	// stopped is done while dockerd is.
	stopped string
}

const (
	agent     = "systemctl kill --kill-who=main safe-ipam-agent --signal "
	driver    = `pkill -f '^/safe-ipam .*serve' --signal `
	pluginDir = "/var/lib/docker/plugins/$(docker plugin inspect --format {{.ID}} safe-ipam:v1)"
	// Each of these is the step that a person would take, and no more.
	reinstall = "dpkg -i " + current + ".deb"
	protect   = `safe-ipam install; [ "$guard" = off ] || safe-ipam guard on`
)

func faults() []fault {
	return []fault{
		{name: "agent killed", do: agent + "KILL"},
		{name: "agent hung", do: agent + "STOP"},
		{name: "agent stopped", do: "systemctl stop safe-ipam-agent"},
		{
			name: "agent hangs at each start",
			do:   `mv /usr/bin/safe-ipam /usr/bin/kept; printf '#!/bin/sh\nexec sleep 600\n' >/usr/bin/safe-ipam; chmod +x /usr/bin/safe-ipam;` + agent + "KILL",
			mend: "mv /usr/bin/kept /usr/bin/safe-ipam",
		},
		{
			name: "agent disabled and masked",
			do:   "systemctl disable --now safe-ipam-agent; systemctl mask safe-ipam-agent",
			mend: "systemctl unmask safe-ipam-agent; systemctl enable --now safe-ipam-agent",
		},
		// systemd listens to no process whose unit is gone, so its watchdog may be the first to end this one.
		{name: "agent's unit removed", do: "mv /usr/lib/systemd/system/safe-ipam-agent.service /root; systemctl daemon-reload; " +
			"pkill -KILL -f '^/usr/bin/safe-ipam agent' || true",
			mend: "mv /root/safe-ipam-agent.service /usr/lib/systemd/system; systemctl daemon-reload; systemctl start safe-ipam-agent"},
		{name: "sockets deleted", do: "rm -f /run/docker/plugins/safe-ipam-agent.sock /run/docker-guard/agent.sock"},
		{name: "binary deleted", do: "mv /usr/bin/safe-ipam /usr/bin/kept;" + agent + "KILL", mend: "mv /usr/bin/kept /usr/bin/safe-ipam"},
		{name: "driver killed", do: driver + "KILL"},
		{name: "driver hung", do: driver + "STOP"},
		{name: "driver disabled", do: "docker plugin disable --force safe-ipam:v1"},
		{name: "driver's binary deleted", do: "rm " + pluginDir + "/rootfs/safe-ipam;" + driver + "KILL"},
		{name: "driver's files deleted", do: "rm " + pluginDir + "/rootfs/*safe-ipam;" + driver + "KILL"},
		{name: "driver removed", do: "docker plugin rm --force safe-ipam:v1"},
		{name: "upgrade failed", do: "safe-ipam install --binary /bin/busybox 2>&1 | grep 'the old one goes on'"},
		{name: "disk full", do: "fallocate -l 8G /full || true; cat /dev/zero >>/full || true;" + agent + "KILL;" + driver + "KILL",
			mend:    "rm /full",
			stopped: "truncate --size -1M /full"}, // With no room at all, a bare dockerd does not start either.
		{name: "package purged", do: "dpkg --purge safe-ipam", mend: reinstall + ";" + protect},
		{name: wiped, do: "docker rm --force ours builtin", stopped: "rm -rf /var/lib/docker || true"},
	}
}

const wiped = "data root wiped"

// longestSilence runs a script, and prints the longest time in ms for which the API then gave no answer, up
// to 12 s after its end.
const longestSilence = `rm -f /run/enough; trap 'echo 0 >/run/enough' EXIT
(
	last=$(date +%%s%%3N) longest=0
	until [ -e /run/enough ] && [ $last -gt "$(cat /run/enough)" ]; do
		curl -sf -m 60 --unix-socket /run/docker.sock -o /dev/null http://docker/containers/json && answered=yes || answered=
		now=$(date +%%s%%3N)
		[ $((now - last)) -le $longest ] || longest=$((now - last))
		[ $longest -lt 60000 ] || break
		[ -z "$answered" ] || { sleep 0.5; last=$(date +%%s%%3N); }
	done
	echo $longest
) &
{
%s
} >&2
echo $(($(date +%%s%%3N) + 12000)) >/run/enough.new; mv /run/enough.new /run/enough
wait`

func TestFaultsWithTheGuardOn(t *testing.T)  { tryFaults(t, "on") }
func TestFaultsWithTheGuardOff(t *testing.T) { tryFaults(t, "off") }

// Each fault is done under a running dockerd, which is then restarted with the fault still there. Under live-restore
// the containers must come through both. The log has the times for each.
func tryFaults(t *testing.T, guard string) {
	vm := boot(t, current)
	vm.Run(`echo '{"live-restore": true}' >/etc/docker/daemon.json; systemctl reload docker`)
	install(vm)
	vm.Run("safe-ipam guard " + guard + "; docker network create --ipam-driver safe-ipam app; docker run --name ours --network app " +
		idle + "; docker run --name builtin " + idle)
	const containers = "docker inspect --format '{{.State.Pid}} {{.State.StartedAt}} {{range " +
		".NetworkSettings.Networks}}{{.IPAddress}}{{end}}' ours builtin"
	before := vm.Run(containers)

	for _, f := range faults() {
		mended := true
		t.Run(f.name, func(t *testing.T) {
			vm := vm.For(t)
			mended = false
			silence := measure(vm, f.do)
			if f.stopped != "" {
				vm.Run("systemctl stop docker.service docker.socket;" + f.stopped)
			}
			began := time.Now()
			// After a crash of dockerd, systemd starts it again.
			vm.Try("timeout 300 sh -c '" + restartDocker + "'")
			vm.Await("dockerd to start", "systemctl is-active docker")
			start := time.Since(began)
			if f.name == wiped {
				silence = max(silence, measure(vm, ":"))
				vm.Run(importImage)
			} else {
				lab.Equal(t, "the containers", vm.Run(containers), before)
				vm.Run("docker exec ours ping -c 1 " + lab.Beyond + "; docker exec builtin ping -c 1 " + lab.Beyond)
			}
			t.Logf("| %s | guard %s | API silent for %.1f s | dockerd restarts in %.0f s |", f.name, guard, silence.Seconds(),
				start.Seconds())
			lab.Equal(t, "the API answers within 10 s", silence < 10*time.Second, true)

			vm.Run("guard=" + guard + "\n" + f.mend)
			vm.Await("the driver, with its settings", hasSettings)
			if guard == "on" {
				vm.Await("the guard to be back", isGuarded)
			}
			if f.name == wiped {
				vm.Run("docker network create --ipam-driver safe-ipam app")
			}
			vm.Await("a container to start", "docker run --rm --network app box true")
			mended = true
		})
		if !mended {
			return
		}
	}
}

func measure(vm *lab.VM, script string) time.Duration {
	vm.T.Helper()
	silence, err := time.ParseDuration(vm.Run(fmt.Sprintf(longestSilence, script)) + "ms")
	lab.Must(vm.T, err)
	return silence
}

func TestALapseIsLoggedAndFound(t *testing.T) {
	vm := boot(t, current)
	install(vm)
	// A systemd that is busy with a reload does not take a healthy agent for a hung one.
	vm.Run("safe-ipam guard on; for i in 1 2 3; do systemctl daemon-reload; done; safe-ipam doctor")
	lab.Omits(t, vm.Run("journalctl -u safe-ipam-agent"), "Watchdog timeout")
	vm.Run("systemctl stop safe-ipam-agent; docker network create --subnet 10.72.0.0/25 unjudged")
	lapses := func() int { return strings.Count(vm.Run("journalctl -t safe-ipam"), "the guard is away") }
	lab.Equal(t, "lines in the log", lapses(), 1)
	vm.Try("safe-ipam doctor").Expect(t, 1, "[guard-inactive]", "pass unjudged", "sudo safe-ipam guard on")
	vm.Run("safe-ipam guard on\n" + isGuarded)
	vm.Try("safe-ipam doctor").Expect(t, 1, "note [guard-lapsed]", "[exclude-shadowed]: network unjudged")

	// The fallback takes what the guard does: many calls at once, and a large body.
	vm.Run(`systemctl stop safe-ipam-agent
for i in $(seq 40); do curl -sf --unix-socket /run/docker.sock http://docker/_ping >/run/ping$i & done; wait
[ "$(cat /run/ping*)" = "$(printf 'OK%.0s' $(seq 40))" ]
printf '{"Name": "large", "Labels": {"x": "%s"}}' "$(head -c 500000 /dev/zero | tr '\0' x)" |
	curl -sf --unix-socket /run/docker.sock -H 'Content-Type: application/json' --data-binary @- http://docker/volumes/create >/dev/null`)
	lab.Equal(t, "lines in the log, once many calls have begun a second lapse together", lapses(), 2)

	// A lapse is logged even if no file can record it.
	vm.Run("rm /run/docker-guard/lapse; mount --bind -o ro /run/docker-guard /run/docker-guard; docker ps")
	lab.Await(t, "a line for the unrecorded lapse", func() bool { return lapses() > 2 })
	vm.Run("umount /run/docker-guard")

	// With the fallback in the guard's place, the probe cannot tell on from off.
	vm.Run("safe-ipam guard off; docker ps; " + restartDocker)
	vm.Run("docker network rm unjudged; safe-ipam uninstall")
	lab.Equal(t, "what is left", vm.Run(ourFiles+"; docker plugin ls -q; cat /etc/docker/daemon.json"), "{}")
}

func TestGuardOffFindsTheFileOfAStoppedDocker(t *testing.T) {
	vm := boot(t, current)
	vm.Run(`echo {} >/etc/other.json; echo 'DOCKER_OPTS="--config-file=/etc/other.json"' >>/etc/default/docker;` + restartDocker)
	install(vm)
	vm.Run("safe-ipam guard on; grep safe-ipam-agent /etc/other.json; systemctl stop docker.service docker.socket")
	vm.Try("safe-ipam guard off --config-file /etc/docker/daemon.json").Expect(t, 1, "Docker reads /etc/other.json")
	vm.Run(restartDocker + "\n" + isGuarded + "\nsystemctl stop docker.service docker.socket")
	vm.Try("safe-ipam guard off").Expect(t, 0, "/etc/other.json no longer keeps it from starting")
	lab.Equal(t, "the file", vm.Run(restartDocker+"; cat /etc/other.json"), "{}")
}

// A flag that a reload would reset stands for the engines that one would damage.
func TestChangesThatWaitForARestart(t *testing.T) {
	vm := boot(t, current)
	vm.Run(`echo 'DOCKER_OPTS="--max-concurrent-downloads=1"' >>/etc/default/docker;` + restartDocker)
	install(vm)
	vm.Try("safe-ipam guard on").Expect(t, 1, "waits for a restart")
	vm.Run(restartDocker + "\n" + isGuarded)

	// The running dockerd still has the guard, and the package takes the agent with it.
	vm.Run("dpkg --purge safe-ipam; docker run --rm box true")
	lab.Omits(t, vm.Run("journalctl -u docker"), "reload configuration")
	vm.Reboot()
	vm.Await("Docker", "docker run --rm box true")
	lab.Omits(t, vm.Run(ourFiles+"; cat /etc/docker/daemon.json"), "guard", "agent")
}
