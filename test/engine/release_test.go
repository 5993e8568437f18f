package engine_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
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
	commit := shell(t, origin, `git init -q; git add -A; git -c user.name=lab -c user.email=lab@example.invalid commit -qm test; git tag v1.2.3; git rev-parse HEAD`)
	shell(t, work, `git clone -q "file://$1" one; make -C one dist; umask 077; git clone -q "file://$1" two; TZ=Asia/Tokyo make -C two dist`, origin)
	clone := filepath.Join(work, "one")
	sums := shell(t, clone, "cd dist; sha256sum --quiet -c SHA256SUMS; cat SHA256SUMS")
	lab.Equal(t, "a second build", shell(t, work, "cat two/dist/SHA256SUMS"), sums)
	for _, arch := range []string{"amd64", "arm64"} {
		lab.Contains(t, sums, "safe-ipam_1.2.3_"+arch+".deb", "safe-ipam_1.2.3_linux_"+arch+".tar.gz", "safe-ipam-plugin_1.2.3_linux_"+arch+".tar.gz")
		lab.Contains(t, shell(t, clone, `go version -m "dist/plugin-$1/rootfs/safe-ipam"`, arch), "GOARCH="+arch)
	}
	arch := d.Docker("version --format {{.Server.Arch}}")
	lab.Contains(t, shell(t, work, `tar -xf "one/dist/safe-ipam_1.2.3_linux_$1.tar.gz"; ./safe-ipam version`, arch), "1.2.3", commit)

	// make install in a fresh clone.
	d.Run("make", "-C", clone, "install")
	mainJob(d)
	d.Run("make", "-C", clone, "uninstall")

	// The plugin from a registry.
	registry := d.StartRegistry()
	d.Run("make", "-C", clone, "push", "REGISTRY="+registry)
	lab.Equal(t, "tags", d.Run("ls", "-m", "registry/docker/registry/v2/repositories/safe-ipam/_manifests/tags"), "v1-amd64, v1-arm64")
	d.Docker("plugin install --grant-all-permissions --alias safe-ipam:v1", registry+"/safe-ipam:v1-"+arch)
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
	startUnit(t, d)
	mainJob(d)
}

// startUnit does what systemd would with the installed unit: it runs the command
// with the unit's capabilities, and waits to be notified.
func startUnit(t *testing.T, d *lab.Docker) {
	unit, err := os.ReadFile(d.Path("/usr/lib/systemd/system/safe-ipam.service"))
	lab.Must(t, err)
	lab.Contains(t, string(unit), "\nBefore=docker.service\n", "\nType=notify\n", "\nCapabilityBoundingSet=CAP_NET_ADMIN\n")
	_, command, _ := strings.Cut(string(unit), "\nExecStart=")
	command, _, _ = strings.Cut(command, "\n")

	notify, err := net.ListenPacket("unixgram", filepath.Join(d.Dir, "notify"))
	lab.Must(t, err)
	defer func() { _ = notify.Close() }()
	cmd := d.Command("sh", "-ac", ". /etc/default/safe-ipam; exec setpriv --bounding-set=-all,+net_admin --no-new-privs "+command)
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+notify.LocalAddr().String())
	d.Start(cmd)
	lab.Must(t, notify.SetDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 64)
	n, _, err := notify.ReadFrom(message)
	lab.Must(t, err)
	lab.Equal(t, "notification", string(message[:n]), "READY=1")
}
