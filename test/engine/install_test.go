package engine_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

// publish pushes the plugin, and leaves none installed.
func publish(d *lab.Docker, ref, dir string) {
	d.T.Helper()
	d.Docker("plugin create", ref, dir)
	d.Docker("plugin push", ref)
	d.Docker("plugin rm", ref)
}

const composeFile = `version: "2.4"
services:
  one: &idle
    image: busybox:lab
    command: sleep 86400
    stop_signal: SIGKILL
    container_name: one
  two:
    <<: *idle
    container_name: two
networks:
  default:
    ipam:
      driver: safe-ipam
`

func TestInstallFromARegistry(t *testing.T) {
	d, _ := bareDocker(t)
	ref := d.StartRegistry() + "/safe-ipam:v1-amd64"
	publish(d, ref, lab.PluginDir(t))
	d.Docker("plugin install --grant-all-permissions --alias safe-ipam:v1", ref, "POOLS=base=10.200.0.0/16,size=25",
		"EXCLUDE=10.200.0.0/24")

	lab.Equal(t, "bare name", d.Network("bare", "").String(), "10.200.1.0/25")
	d.Docker("network create --ipam-driver safe-ipam:v1 tagged")
	lab.Equal(t, "tagged name", d.Subnet("tagged").String(), "10.200.1.128/25")
	for _, network := range []string{"bare", "tagged"} {
		first := d.Container(network+"1", "--network "+network)
		d.Container(network+"2", "--network "+network)
		lab.Equal(t, network+" reaches its sibling", d.Reaches(network+"2", first), true)
		lab.Equal(t, network+" reaches beyond the gateway", d.Reaches(network+"2", lab.Beyond), true)
	}
	lab.Contains(t, d.Daemon.Log(), "subnet given out")

	composes := d.Composes()
	if len(composes) == 0 {
		t.Error("no Compose is installed")
	}
	file := lab.WriteFile(t, filepath.Join(d.Dir, "app", "compose.yaml"), composeFile)
	for version, command := range composes {
		t.Logf("Docker %s, Compose %s", d.Docker("version --format {{.Server.Version}}"), version)
		d.Run(command[0], slices.Concat(command[1:], []string{"-f", file, "up", "-d"})...)
		lab.Equal(t, "subnet under Compose "+version, d.Subnet("app_default").String(), "10.200.2.0/25")
		lab.Equal(t, "reaches its sibling", d.Reaches("one", d.Addresses("two")), true)
		lab.Equal(t, "reaches beyond the gateway", d.Reaches("one", lab.Beyond), true)
		d.Run(command[0], slices.Concat(command[1:], []string{"-f", file, "down"})...)
	}
	lab.Equal(t, "held at the end", given(d), "10.200.1.0/25 10.200.1.128/25")
}

func TestMakeInstallUpgradesAndUninstalls(t *testing.T) {
	d, _ := bareDocker(t)
	src := checkout(t)
	d.Run("make", "-C", src, "install", `POOLS=[{"base": "10.200.0.0/14", "size": 24}]`, "EXCLUDE=10.200.0.0/24 10.9.0.0/16")
	d.IP("route add 10.201.0.0/16 dev tun0")
	d.Client().AwaitHint(t, "10.201.0.0/16")
	d.IP("link del tun0")
	lab.Equal(t, "first block", d.Network("bare", "").String(), "10.200.1.0/24")
	d.Docker("network create --ipam-driver safe-ipam:v1 tagged")
	keyed := d.Network("keyed", "--ipam-opt key=db")
	d.Docker("network rm keyed")
	d.Container("old", "--network bare")
	started := d.Docker("inspect --format {{.State.StartedAt}} old")

	plugins := d.Docker("plugin ls")
	d.Try("make", "-C", src, "install", "EXCLUDE=10.20.0.0/33").Expect(t, 2, "bad setting EXCLUDE", "nothing was changed")
	d.Try("make", "-C", src, "install", "EXLCUDE=10.20.0.0/16").Expect(t, 2, "did you mean EXCLUDE?") //nolint:misspell // That is the test.
	d.Try("make", "-C", src, "install", "DESTDIR=/opt", "GOFLAGS=-mod=mod").
		Expect(t, 0, "safe-ipam:v1 is unchanged", "DESTDIR is not a setting")
	lab.Equal(t, "plugins", d.Docker("plugin ls"), plugins)
	d.Run("make", "-C", src, "install", "VERSION=9.9.9", "LOG_LEVEL=debug")
	rootfs := filepath.Join(stateDir(d), "..", "rootfs")
	lab.Contains(t, d.Run(filepath.Join(rootfs, "safe-ipam"), "version"), "9.9.9")
	lab.Contains(t, d.Docker("plugin inspect --format {{.Settings.Env}}", lab.PluginName), `"size": 24}]`,
		"EXCLUDE=10.200.0.0/24 10.9.0.0/16", "LOG_LEVEL=debug")
	lab.Equal(t, "undisturbed", d.Docker("inspect --format {{.State.StartedAt}} old"), started)
	lab.Equal(t, "still connected", d.Reaches("old", lab.Beyond), true)
	lab.Equal(t, "next address", d.Container("new", "--network bare"), "10.200.1.3")
	lab.Equal(t, "address by the tagged name", d.Container("other", "--network tagged"), "10.200.2.2")
	lab.Equal(t, "block that is not the key's", d.Network("fresh", "").String(), "10.200.4.0/24")
	lab.Equal(t, "the key's block", d.Network("keyed", "--ipam-opt key=db"), keyed)
	d.Client().AwaitHint(t, "10.201.0.0/16")

	d.Run("make", "-C", src, "install", "AGENT=no")
	lab.Equal(t, "plugins without the agent", d.Docker("plugin ls --format {{.Name}}"), lab.PluginName)
	d.Run("make", "-C", src, "install")

	d.Try("make", "-C", src, "uninstall").Expect(t, 2, "bare", "tagged", "Remove them first")
	d.Docker("rm --force old new other")
	d.Docker("network rm bare tagged fresh keyed")
	state := stateDir(d)
	d.Run("make", "-C", src, "uninstall")
	lab.Equal(t, "plugins, containers and volumes", d.Docker("plugin ls -q")+d.Docker("ps -aq")+d.Docker("volume ls -q"), "")
	lab.Equal(t, "images", d.Docker("images --format {{.Repository}}"), "busybox")
	for _, path := range []string{state, d.Socket(), d.Path("/run/docker-ipam.sock")} {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s is left behind", path)
		}
	}
}

// Without Go, make install builds with the Dockerfile. No image can be pulled,
// so the builder is made from this machine's toolchain.
func TestDockerfile(t *testing.T) {
	d, _ := bareDocker(t)
	src := checkout(t)
	vendor := exec.Command("go", "mod", "vendor")
	vendor.Dir = src
	if output, err := vendor.CombinedOutput(); err != nil {
		t.Fatalf("%s", output)
	}
	goroot := d.Run("go", "env", "GOROOT")
	// It gets this machine's compiled packages too: each is an entry of the cache, and the output which that names.
	lab.StaticBinary(t)
	shell(t, lab.Root(t),
		`CGO_ENABLED=0 go list -trimpath -buildvcs=false -export -deps -f '{{.Export}}' ./cmd/safe-ipam | sed 's/.*\///; s/-d$//; /^$/d' >"$1/outputs"
mkdir -p "$1/builder/tmp/cache"; cd "$(go env GOCACHE)"
{ sed 's/\(..\).*/\1\/&-d/' "$1/outputs"; grep -rlFf "$1/outputs" --include='*-a' .; } | xargs cp --parents -t "$1/builder/tmp/cache"`,
		d.Dir)
	d.Run("sh", "-c", `cp -a image/bin builder/ && cp -rL "$0" builder/go &&
		tar -C builder -c . | docker import --change "ENV PATH=/go/bin:/bin GOCACHE=/tmp/cache" - go:local && rm -r builder`, goroot)

	d.Env = append(d.Env, "DOCKER_BUILDKIT=0")
	output := d.Run("make", "-C", src, "install", "GO=no-such-go", "GO_IMAGE=go:local")
	lab.Contains(t, strings.ToLower(output), "from scratch")
	d.Network("app", "")
	lab.Equal(t, "address", d.Container("web", "--network app"), "10.72.0.2")
	d.Docker("rm --force web")
	d.Docker("network rm app")
	d.Run("make", "-C", src, "uninstall", "GO=no-such-go")
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")
}
