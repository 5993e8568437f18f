package engine_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

// shell runs on the real machine, where Go can fetch modules.
func shell(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func mainJob(d *lab.Docker) {
	d.T.Helper()
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 192.168.0.0/16 app").Expect(d.T, 1, "default gateway")
	d.Network("app", "")
	d.Container("web", "--network app")
	lab.Equal(d.T, "reaches beyond the gateway", d.Reaches("web", lab.Beyond), true)
	d.Docker("rm --force web")
	d.Docker("network rm app")
}

func TestRelease(t *testing.T) {
	d, _ := bareDocker(t)
	origin, work := checkout(t), lab.TempDir(t)
	commit := shell(t, origin,
		`git init -q; git add -A; git -c user.name=lab -c user.email=lab@example.invalid commit -qm test; git tag v1.2.3; git rev-parse HEAD`)
	shell(t, work,
		`git clone -q "file://$1" one; make -C one dist; umask 077; git clone -q "file://$1" two; TZ=Asia/Tokyo make -C two dist`, origin)
	clone := filepath.Join(work, "one")
	sums := shell(t, clone, "cd dist; sha256sum --quiet -c SHA256SUMS; cat SHA256SUMS")
	lab.Equal(t, "a second build", shell(t, work, "cat two/dist/SHA256SUMS"), sums)
	for _, arch := range []string{"amd64", "arm64"} {
		lab.Contains(t, sums, "safe-ipam_1.2.3_"+arch+".deb", "safe-ipam_1.2.3_"+arch+".rpm", "safe-ipam_1.2.3_linux_"+arch+".tar.gz",
			"safe-ipam-plugin_1.2.3_linux_"+arch+".tar.gz", "safe-ipam-agent-plugin_1.2.3_linux_"+arch+".tar.gz")
		lab.Contains(t, shell(t, clone, `go version -m "dist/plugin-$1/rootfs/safe-ipam"`, arch), "GOARCH="+arch)
	}
	arch := d.Docker("version --format {{.Server.Arch}}")
	lab.Contains(t, shell(t, work, `tar -xf "one/dist/safe-ipam_1.2.3_linux_$1.tar.gz"; ./safe-ipam version`, arch), "1.2.3", commit)

	// The tarball's binary, with no root.
	cmd := d.Command(filepath.Join(work, "safe-ipam"), "install")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534, Groups: d.DockerGroup()}}
	lab.NeverSays(t, d.Exec(cmd).Expect(t, 0).String(), "does not work")
	mainJob(d)
	d.Run(filepath.Join(work, "safe-ipam"), "uninstall")

	// The plugin from a registry.
	registry := d.StartRegistry()
	d.Run("make", "-C", clone, "push", "REGISTRY="+registry)
	lab.Equal(t, "tags", d.Run("ls", "-m", "registry/docker/registry/v2/repositories/safe-ipam/_manifests/tags"), "v1-amd64, v1-arm64")
	d.Docker("plugin install --grant-all-permissions --alias safe-ipam:v1", registry+"/safe-ipam:v1-"+arch)
	d.Docker("plugin install --grant-all-permissions --alias safe-ipam-agent:v1", registry+"/safe-ipam-agent:v1-"+arch,
		"METRICS=127.0.0.1:9477")
	awaitMetrics(d, "127.0.0.1:9477", "safe_ipam_engine_up 1")
	mainJob(d)
	d.Run("make", "-C", clone, "uninstall")

	// The .deb, on an overlay of the machine's own directories.
	d.Run("sh", "-ec", `for dir in /usr /etc /var; do
		mkdir -p "/run/overlay$dir/upper" "/run/overlay$dir/work"
		mount -t overlay overlay -o "lowerdir=$dir,upperdir=/run/overlay$dir/upper,workdir=/run/overlay$dir/work" "$dir"
	done`)
	d.Run("dpkg", "--install", filepath.Join(clone, "dist", "safe-ipam_1.2.3_"+arch+".deb"))
	lab.Contains(t, d.Run("dpkg", "--listfiles", "safe-ipam"), "bash-completion/completions/safe-ipam", "_safe-ipam", "safe-ipam.fish")
	lab.Contains(t, d.Docker("ipam version"), commit)
	d.Run("systemd-analyze", "verify", "--man=no", "/usr/lib/systemd/system/safe-ipam.service",
		"/usr/lib/systemd/system/safe-ipam-agent.service")
	lab.Equal(t, "enabled units", d.Run("find", "/etc/systemd/system", "-name", "safe-ipam*"), "")
	startUnit(t, d)
	d.Start(unitCommand(d, "safe-ipam-agent", "Before=docker.service")).AwaitLog(lab.AgentReady)
	mainJob(d)
	lab.Await(t, "the group to be let in", func() bool { return d.CLIAs(d.DockerGroup(), "set", "EXCLUDE=10.1.0.0/16").Status == 0 })

	// An upgrade leaves an enabled unit so, and a purge removes its links.
	d.Run("systemctl", "enable", "safe-ipam-agent")
	// From here the scripts take systemd to be running, and a stand-in notes their calls.
	d.Run("sh", "-ec",
		`mkdir -p /run/systemd/system; rm -f /usr/sbin/policy-rc.d; printf '#!/bin/sh\necho "$*" >>/run/calls\n[ $1 != show ] || echo LoadState=not-found\n' >/run/systemctl
		chmod +x /run/systemctl; mount --bind /run/systemctl "$(command -v systemctl)"`)
	d.Run("dpkg", "--install", filepath.Join(clone, "dist", "safe-ipam_1.2.3_"+arch+".deb"))
	lab.Contains(t, d.Run("cat", "/run/calls"), "daemon-reload\ntry-restart safe-ipam.service safe-ipam-agent.service")
	lab.Equal(t, "enabled units", d.Run("find", "/etc/systemd/system", "-name", "safe-ipam*"),
		"/etc/systemd/system/docker.service.wants/safe-ipam-agent.service")
	d.SwitchGuard("on")
	if !takesAReload(d) { // Nothing would answer for the guard until a restart.
		d.Try("dpkg", "--purge", "safe-ipam").Expect(t, 1, "waits for a restart")
		d.Restart(syscall.SIGTERM)
	}
	d.Run("dpkg", "--purge", "safe-ipam")
	lab.Equal(t, "daemon.json without the package", daemonJSON(d), "{}")
	lab.Contains(t, d.Run("cat", "/run/calls"), "stop safe-ipam-agent.service safe-ipam.service")
	lab.Equal(t, "enabled units", d.Run("find", "/etc/systemd/system", "-name", "safe-ipam*"), "")

	installAndEraseRPM(d, filepath.Join(clone, "dist", "safe-ipam_1.2.3_"+arch))
}

// installAndEraseRPM needs the overlay and the stand-in for systemctl.
// Stem is the path of both packages, less the extension.
func installAndEraseRPM(d *lab.Docker, stem string) {
	t := d.T
	debFiles := d.Run("sh", "-ec", `dpkg-deb --fsys-tarfile "$0" | tar -t | grep -v '/$' | cut -c 2- | sort`, stem+".deb")
	rpm := func(args ...string) {
		d.Run("rpm", append([]string{"--dbpath", "/run/rpmdb"}, args...)...)
	}
	d.Run("sh", "-ec", `: >/run/calls; rm "$(command -v deb-systemd-helper)" "$(command -v deb-systemd-invoke)"`)

	rpm("--install", "--nodeps", "--force-debian", stem+".rpm")
	lab.Equal(t, "the files",
		d.Run("sh", "-ec", `rpm -qlp "$0" | while read -r path; do [ -d "$path" ] || echo "$path"; done | sort`, stem+".rpm"), debFiles)
	lab.Equal(t, "the calls of a first install", d.Run("cat", "/run/calls"), "--system daemon-reload")
	lab.Contains(t, d.Docker("ipam version"), "1.2.3")

	d.Run("sh", "-ec", `mkdir -p "$0"; ln -s /usr/lib/systemd/system/safe-ipam-agent.service "$0"`,
		"/etc/systemd/system/docker.service.wants")
	rpm("--erase", "safe-ipam")
	lab.Contains(t, d.Run("cat", "/run/calls"), "stop safe-ipam-agent.service safe-ipam.service")
	lab.Equal(t, "what is left", d.Run("find", "/etc/systemd/system", "/usr/bin", "/usr/share", "-maxdepth", "2", "-name", "safe-ipam*"),
		"")
}

// unitCommand returns what systemd would run for an installed unit, with the unit's
// capabilities. The unit must have the given lines.
func unitCommand(d *lab.Docker, name string, lines ...string) *exec.Cmd {
	unit, err := os.ReadFile(d.Path("/usr/lib/systemd/system/" + name + ".service"))
	lab.Must(d.T, err)
	for _, line := range lines {
		lab.Contains(d.T, string(unit), "\n"+line+"\n")
	}
	value := func(key string) string {
		_, rest, _ := strings.Cut(string(unit), "\n"+key+"=")
		rest, _, _ = strings.Cut(rest, "\n")
		return rest
	}
	capabilities := strings.NewReplacer("cap_", ",+", " ", "").Replace(strings.ToLower(value("CapabilityBoundingSet")))
	return d.Command("sh", "-ac",
		". "+value("EnvironmentFile")[1:]+"; exec setpriv --bounding-set=-all"+capabilities+" --no-new-privs "+value("ExecStart"))
}

// startUnit starts the driver's unit, and waits to be notified.
func startUnit(t *testing.T, d *lab.Docker) {
	notify, err := net.ListenPacket("unixgram", filepath.Join(d.Dir, "notify"))
	lab.Must(t, err)
	defer func() { _ = notify.Close() }()
	cmd := unitCommand(d, "safe-ipam", "Before=docker.service", "Type=notify", "CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_LEASE")
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+notify.LocalAddr().String())
	d.Start(cmd)
	lab.Must(t, notify.SetDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 64)
	n, _, err := notify.ReadFrom(message)
	lab.Must(t, err)
	lab.Equal(t, "notification", string(message[:n]), "READY=1")
}
