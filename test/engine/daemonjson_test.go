package engine_test

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/protect"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// These tests are about the mistakes that people make in daemon.json, and about hosts where it is another's.

// firstFinding returns doctor's first finding of a code, or an empty one.
func firstFinding(d *lab.Docker, code codes.Code) api.Finding {
	findings := lab.JSON[audit.Report](d.T, d.CLI("doctor", "--json")).Findings
	if i := slices.IndexFunc(findings, func(f api.Finding) bool { return f.Code == code }); i >= 0 {
		return findings[i]
	}
	return api.Finding{}
}

// dockerOn returns a dockerd that has started with this daemon.json.
func dockerOn(t *testing.T, daemonJSON string) *lab.Docker {
	parallel(t)
	h := lab.NewHost(t)
	h.Connect()
	setDaemonJSON(h, daemonJSON)
	return h.StartDocker()
}

// rebootDocker0 starts dockerd as after a boot, when there is no docker0.
func rebootDocker0(d *lab.Docker) {
	d.Stop(syscall.SIGTERM)
	d.IP("link del docker0")
	d.StartDaemon()
}

func TestDoctorKnowsWhichRangesStopDockerd(t *testing.T) {
	d, _ := bareDocker(t)
	for content, says := range map[string]string{
		`{"bip":"10.200.0.0/24"}`:                                       "write 10.200.0.1/24",
		`{"bip":"10.200.0.255/24"}`:                                     "write 10.200.0.1/24",
		`{"bip":"10.200.0.1"}`:                                          "prefix length",
		`{"bip":"10.200.0.1/24","bridge":"none"}`:                       "only one of",
		`{"bip":"10.200.0.1/24","default-gateway":"10.9.0.1"}`:          "default-gateway",
		`{"bip":"10.200.0.1/24","fixed-cidr":"10.200.0.5"}`:             "fixed-cidr",
		`{"default-address-pools":[{"base":"10.50.0.0/24","size":16}]}`: "prefix length",
		`{"bip":"10.200.0.1/24","default-gateway":"10.200.0.2"}`:        "",
		`{"bip":"10.200.1.0/16","fixed-cidr":"10.200.2.0/24"}`:          "",
	} {
		setDaemonJSON(d.Host, content)
		message := firstFinding(d, codes.BadDaemonConfig).Message
		lab.Contains(t, message, says)
		d.Stop(syscall.SIGTERM)
		starts := d.TryDaemon()
		lab.Equal(t, content+": doctor finds nothing, and dockerd starts", message == "", starts)
		if !starts {
			setDaemonJSON(d.Host, "{}")
			d.StartDaemon()
		}
	}
}

func TestProtectMendsABIPThatIsASubnet(t *testing.T) {
	d, _ := bareDocker(t)
	setDaemonJSON(d.Host, `{"bip": "10.200.0.0/24"}`)
	d.CLI("protect", "--yes", "--restart").Expect(t, 0, "bip becomes 10.200.0.1/24")
	lab.Equal(t, "docker0", d.Subnet("bridge").String(), "10.200.0.0/24")
}

func TestADocker0ThatNeedNotMoveHoldsNothingUp(t *testing.T) {
	d := dockerOn(t, `{"bip": "172.80.0.1/16", "fixed-cidr": "172.80.0.0/16"}`)
	r := runProtect(d.Host, 0, "--yes", "--restart")
	lab.Equal(t, "steps", states(r), "install:done daemon-config:done restart:done")
	lab.Contains(t, strings.Join(r.Notes, "\n"), "172.80.0.0/16 is not private", `"fixed-cidr"`)
	lab.Equal(t, "docker0", d.Subnet("bridge").String(), "172.80.0.0/16")
	lab.Equal(t, "a second run", states(runProtect(d.Host, 0, "--check")), "")
}

func TestDocker0StaysWithNoBIP(t *testing.T) {
	t.Parallel()
	for i, content := range []string{`{"fixed-cidr": "172.17.5.0/24"}`, `{"fixed-cidr": "10.9.0.128/25"}`, `{"bip": ""}`} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			d := dockerOn(t, content)
			address := func() string {
				return d.Subnet("bridge").String() + " " + strings.Fields(d.Docker("run --rm " + lab.Image + " ip -o -4 addr show eth0"))[3]
			}
			before := address()
			runProtect(d.Host, 0, "--yes")
			rebootDocker0(d)
			d.AwaitAgent()
			lab.Equal(t, "docker0, and a container's address", address(), before)
			lab.Equal(t, "a second run", states(runProtect(d.Host, 0, "--check")), "")
		})
	}
}

func TestAnIPv6PoolThatGivesOneSubnet(t *testing.T) {
	d := dockerOn(t, `{"default-address-pools": [{"base": "10.50.0.0/16", "size": 24}, {"base": "fd00:aaaa:bbbb::/48", "size": 64}]}`)
	d.Install()
	lab.Equal(t, "doctor's status while the subnet is free", d.CLI("doctor").Status, 0)
	d.Docker("network create --ipv6 first")
	f := firstFinding(d, codes.EnginePoolsExhausted)
	fails := d.TryDocker("network create --ipv6 second").Status != 0
	lab.Equal(t, "doctor warns, and the second network fails", f.Severity == api.Warning, fails)
	lab.Equal(t, "this is a Docker before 27", isBefore(d, "27"), fails)
	if fails {
		lab.Contains(t, f.Fix[0], "--ipam-driver safe-ipam")
		d.Run("sh", "-c", f.Fix[0])
	}
}

func TestUnprotectGivesTheSameBytes(t *testing.T) {
	d, _ := bareDocker(t)
	d.InstallWithAgent()
	for _, content := range []string{
		"{\r\n\t\"debug\" : false,\r\n\r\n\t\"default-address-pools\": [ {\"base\":\"192.168.0.0/16\",  \"size\":24} ],\r\n" +
			"\t\"labels\": [\"a=\\u00e9\"] }",
		"{ }",
	} {
		setDaemonJSON(d.Host, content)
		lab.Contains(t, states(runProtect(d.Host, 0, "--yes")), "daemon-config:done")
		d.CLI("unprotect").Expect(t, 0)
		after, err := os.ReadFile(d.Path(lab.DaemonJSON))
		lab.Must(t, err)
		lab.Equal(t, "daemon.json", string(after), content)
	}
}

// keysOf returns those that protect has for daemon.json's owner.
func keysOf(r protect.Result) (keys json.RawMessage) {
	for _, s := range r.Steps {
		if s.Name == protect.DaemonConfig {
			keys = s.DaemonJSON
		}
	}
	return keys
}

// isSteeredOff checks that Docker's next network stays off the range that it would take first.
func isSteeredOff(d *lab.Docker) {
	d.T.Helper()
	lab.Await(d.T, "the steering", func() bool { return d.SteersAround("172.18.0.0/16") })
	d.Docker("network create next")
	keepsOut(d, "172.18.0.0/16")
	d.Docker("network rm next")
}

func TestAFileThatCannotBeWritten(t *testing.T) {
	t.Parallel()
	// Each script makes /etc/docker/daemon.json show /run/store/daemon.json.
	for says, script := range map[string]string{
		"mounted from elsewhere":  `touch /etc/docker/daemon.json; mount --bind /run/store/daemon.json /etc/docker/daemon.json`,
		"a read-only file system": `mkdir /run/ro; mount --bind -o ro /run/store /run/ro; ln -s /run/ro/daemon.json /etc/docker`,
		"is on a read-only":       `cp -a /etc/docker/. /run/store; mount --bind -o ro /run/store /etc/docker`,
	} {
		t.Run(says, func(t *testing.T) {
			d, _ := bareDocker(t)
			d.Run("sh", "-ec", "mount -t tmpfs tmpfs /var/lib; mkdir /run/store; echo '{}' >/run/store/daemon.json;"+script)
			pid := dockerdPID(d)
			args := []string{"--yes", "--restart", "--exclude", "172.18.0.0/16"}
			r := runProtect(d.Host, 0, args...)
			lab.Equal(t, "steps", states(r), "install:done daemon-config:pending")
			lab.Equal(t, "dockerd", dockerdPID(d), pid)
			isSteeredOff(d)
			d.CLI("protect", "--guard", "--check").
				Expect(t, 1, says, `{"bip":"172.17.0.1/16","default-address-pools":[{"base":"172.19.0.0/16"`, "guard on")
			d.CLI("doctor").Expect(t, 0, "This host is protected.", "note [engine-pools-missing]")

			lab.WriteFile(t, d.Path("/run/store/daemon.json"), string(keysOf(r)))
			lab.Equal(t, "steps with the keys", states(runProtect(d.Host, 0, args...)), "restart:done")
			lab.Equal(t, "a second run", states(runProtect(d.Host, 0, "--check")), "")

			d.CLI("unprotect").Expect(t, 0)
			lab.Equal(t, "what is left", d.Run("sh", "-c", "ls /etc/docker /var/lib | grep safe-ipam || true")+d.Docker("plugin ls -q"), "")
		})
	}
}

func TestAnImmutableFile(t *testing.T) {
	d, _ := bareDocker(t)
	setDaemonJSON(d.Host, "{}")
	f, err := os.Open(d.Path(lab.DaemonJSON))
	lab.Must(t, err)
	defer func() { _ = f.Close() }()
	const immutable = 0x10 // FS_IMMUTABLE_FL, as from chattr +i
	if err := unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, immutable); err != nil {
		t.Skipf("the lab's /etc/docker takes no such flag before Linux 6.0: %v", err)
	}
	d.CLI("protect", "--yes").Expect(t, 0, "daemon.json is immutable", `"default-address-pools"`, "This host is protected.")
}

func TestUnprotectWaitsForAFileThatCannotBeWritten(t *testing.T) {
	d, _ := bareDocker(t)
	runProtect(d.Host, 0, "--yes")
	d.Run("sh", "-ec", "mount -t tmpfs tmpfs /var/lib; mount -o remount,ro /etc/docker")
	d.CLI("unprotect").Expect(t, 1, "put back bip and default-address-pools where that file comes from")
	d.Run("mount", "-o", "remount,rw", "/etc/docker")
	d.CLI("unprotect").Expect(t, 0)
	lab.Equal(t, "daemon.json is gone", daemonFile(d.Host).IsAbsent(), true)
}

func TestPoolsThatVanish(t *testing.T) {
	d, _ := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--restart", "--exclude", "172.18.0.0/16")
	const owners = `{"debug":false}`
	setDaemonJSON(d.Host, owners)
	isReported := func() {
		t.Helper()
		d.CLI("doctor").Expect(t, 1, "This host is protected", "warning [engine-pools-missing]", "--no-daemon-config")
	}
	isReported()
	d.Restart(syscall.SIGTERM)
	d.AwaitAgent()
	isSteeredOff(d)
	isReported()

	r := runProtect(d.Host, 0, "--yes", "--no-daemon-config")
	lab.Equal(t, "steps", states(r), "daemon-config:done daemon-config:pending")
	lab.Contains(t, string(keysOf(r)), "default-address-pools")
	lab.Equal(t, "steps of a run without the flag", states(runProtect(d.Host, 0, "--yes")), "daemon-config:pending")
	lab.Equal(t, "daemon.json", daemonJSON(d), owners)
	d.CLI("doctor").Expect(t, 0, "This host is protected.")

	lab.Equal(t, "steps once it is ours again", states(runProtect(d.Host, 0, "--yes", "--no-daemon-config=false")),
		"daemon-config:done restart:pending")
}

func TestAnAgentOnTheHostSeesThePoolsVanish(t *testing.T) {
	d, _ := bareDocker(t)
	d.Serve()
	agent := d.Agent()
	d.AwaitAgent()
	runProtect(d.Host, 0, "--yes", "--restart")
	d.AwaitAgent()
	lab.NeverSays(t, agent.Log(), "are gone")
	setDaemonJSON(d.Host, "{}")
	lab.Await(t, "the finding", func() bool {
		d.Run("sh", "-c", "docker network create prompt && docker network rm prompt") // That spares the wait for the next audit.
		return strings.Contains(agent.Log(), "code=engine-pools-missing severity=warning")
	})
}

func TestTheFileStaysItsOwnersAfterATrial(t *testing.T) {
	d, _ := bareDocker(t)
	runProtect(d.Host, 0, "--yes", "--mode", "warn", "--no-daemon-config")
	lab.Equal(t, "steps", states(runProtect(d.Host, 0, "--yes", "--mode", "enforce")), "install:done daemon-config:pending")
	lab.Equal(t, "there is no daemon.json", daemonFile(d.Host).IsAbsent(), true)
}
