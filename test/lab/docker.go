package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The names of the lab's only image, and of the installed plugin.
const (
	Image      = "busybox:lab"
	PluginName = "safe-ipam:v1"
)

// A Docker is a private dockerd on a host. $DOCKERD selects its binary.
type Docker struct {
	*Host
	// Daemon is the running dockerd, whose log holds the plugin's too.
	Daemon *Process
	flags  []string
}

// StartDocker starts a dockerd and gives it the lab's image.
func (h *Host) StartDocker(flags ...string) *Docker {
	h.T.Helper()
	d := h.StartBareDocker(flags...)
	rootfs := filepath.Join(h.Dir, "image")
	busybox, err := exec.LookPath("busybox")
	Must(h.T, err)
	CopyFile(h.T, busybox, filepath.Join(rootfs, "bin", "busybox"))
	for _, applet := range []string{"sh", "sleep", "ip", "nc", "ping", "true"} {
		Must(h.T, os.Symlink("busybox", filepath.Join(rootfs, "bin", applet)))
	}
	h.Run("sh", "-c", `tar -C "$0" -c . | docker import - "$1"`, rootfs, Image)
	return d
}

// StartBareDocker starts a dockerd that has no image.
func (h *Host) StartBareDocker(flags ...string) *Docker {
	h.T.Helper()
	d := &Docker{Host: h, flags: flags}
	h.Env = append(h.Env, "DOCKER_HOST=unix:///run/docker.sock")
	h.T.Cleanup(d.remove)
	d.StartDaemon()
	return d
}

// StartContainerd starts a containerd that outlives dockerd, as a system's does, and
// returns dockerd's flag for it.
func (h *Host) StartContainerd() string {
	h.T.Helper()
	const socket = "/run/containerd/containerd.sock"
	config := WriteFile(h.T, filepath.Join(h.Dir, "containerd.toml"), `version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]`)
	cmd := h.Command("env", "PATH="+EnginePath(), "containerd", "--config", config, "--root", filepath.Join(h.Dir, "containerd"),
		"--address", socket)
	h.Start(cmd).AwaitLog("successfully booted")
	return "--containerd=" + socket
}

// DataRoot returns dockerd's data directory.
func (d *Docker) DataRoot() string {
	return filepath.Join(d.Dir, "docker")
}

func (d *Docker) cgroup() string {
	return "safe-ipam-" + filepath.Base(d.Dir)
}

// EnginePath returns a PATH that starts at dockerd, since a dockerd that was built
// by hand has its helpers beside it.
func EnginePath() string {
	path, _ := exec.LookPath(dockerd())
	return filepath.Dir(path) + ":" + os.Getenv("PATH")
}

// StartDaemon starts dockerd again after it has stopped.
func (d *Docker) StartDaemon() {
	d.T.Helper()
	if !d.TryDaemon() {
		d.T.Fatalf("dockerd has exited")
	}
}

// TryDaemon is StartDaemon for a start that may fail.
func (d *Docker) TryDaemon() bool {
	d.T.Helper()
	d.Run("rm", "-f", "/run/docker.pid")
	// The shutdown timeout keeps its default. A dockerd that gives up while a plugin ends leaves the
	// exit to the next one, which then deletes the directory of the plugin's new run, and panics.
	cmd := d.Command(dockerd(), append([]string{
		"--data-root", d.DataRoot(), "--host", "unix:///run/docker.sock", "--pidfile", "/run/docker.pid",
		"--exec-opt", "native.cgroupdriver=cgroupfs", "--cgroup-parent", "/" + d.cgroup(),
	}, d.flags...)...)
	cmd.Env = append(cmd.Env, "PATH="+EnginePath())
	d.Daemon = d.Start(cmd)
	Await(d.T, "dockerd to start", func() bool { return d.Daemon.Exited() || strings.Contains(d.Daemon.Log(), "API listen on") })
	return !d.Daemon.Exited()
}

// Restart stops dockerd with a signal, and starts it again.
func (d *Docker) Restart(sig syscall.Signal) {
	d.T.Helper()
	d.Stop(sig)
	d.StartDaemon()
}

// Stop stops dockerd with a signal, also if protect has started it.
func (d *Docker) Stop(sig syscall.Signal) {
	d.T.Helper()
	if !d.Daemon.Exited() {
		d.Daemon.Stop(sig)
		return
	}
	d.Run("sh", "-c", `pid=$(cat /run/docker.pid) && grep -q ^dockerd "/proc/$pid/comm" && kill -"$0" "$pid" || exit 0
		while [ -e "/proc/$pid/exe" ]; do sleep 0.05; done`, strconv.Itoa(int(sig)))
}

// remove ends the host, and then removes the one thing that no namespace holds:
// the control groups of its containers and plugins.
func (d *Docker) remove() {
	// Under version 1 of control groups, not even SIGKILL ends a paused container.
	frozen, _ := filepath.Glob("/sys/fs/cgroup/freezer/" + d.cgroup() + "/*/freezer.state")
	for _, state := range frozen {
		_ = os.WriteFile(state, []byte("THAWED"), 0)
	}
	d.PowerOff()
	names := []string{d.cgroup()}
	plugins, _ := filepath.Glob(filepath.Join(d.DataRoot(), "plugins", strings.Repeat("?", 64)))
	for _, dir := range plugins {
		names = append(names, filepath.Base(dir), "plugins.moby/"+filepath.Base(dir))
	}
	var groups []string
	for _, name := range names {
		v1, _ := filepath.Glob("/sys/fs/cgroup/*/" + name)
		for _, top := range append(v1, "/sys/fs/cgroup/"+name) {
			_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					groups = append(groups, path)
				}
				return nil
			})
		}
	}
	for _, group := range slices.Backward(groups) {
		_ = os.Remove(group)
	}
}

// Docker runs a docker command that must succeed. The line is split at spaces,
// and further arguments are taken as they are.
func (d *Docker) Docker(line string, args ...string) string {
	d.T.Helper()
	return d.Run("docker", append(strings.Fields(line), args...)...)
}

// TryDocker runs a docker command that may fail.
func (d *Docker) TryDocker(line string, args ...string) Result {
	return d.Try("docker", append(strings.Fields(line), args...)...)
}

// Install creates and enables the managed plugin. Settings are NAME=VALUE.
func (d *Docker) Install(settings ...string) {
	d.T.Helper()
	d.addPlugin(PluginName, "config.json", settings...)
}

// addPlugin puts the program in only once the plugin exists. dockerd would spend
// a second on compressing it, and the tests of installing see to that.
func (d *Docker) addPlugin(name, config string, settings ...string) {
	d.T.Helper()
	dir := TempDir(d.T)
	CopyFile(d.T, filepath.Join(Root(d.T), config), filepath.Join(dir, "config.json"))
	WriteFile(d.T, filepath.Join(dir, "rootfs", "unique"), dir)
	d.Docker("plugin create", name, dir)
	CopyFile(d.T, StaticBinary(d.T),
		filepath.Join(d.DataRoot(), "plugins", d.Docker("plugin inspect --format {{.ID}}", name), "rootfs", "safe-ipam"))
	if len(settings) > 0 {
		d.Docker("plugin set "+name, settings...)
	}
	d.Docker("plugin enable", name)
}

// Network creates a network with safe-ipam, and returns its first subnet.
func (d *Docker) Network(name, flags string) netip.Prefix {
	d.T.Helper()
	d.Docker("network create --ipam-driver safe-ipam "+flags, name)
	return d.Subnet(name)
}

// Subnet returns a network's first subnet.
func (d *Docker) Subnet(network string) netip.Prefix {
	d.T.Helper()
	subnet, err := netip.ParsePrefix(d.Docker("network inspect --format", "{{(index .IPAM.Config 0).Subnet}}", network))
	Must(d.T, err)
	return subnet
}

// Container starts a container that idles, and returns its addresses.
func (d *Docker) Container(name, flags string) string {
	d.T.Helper()
	d.Docker(fmt.Sprintf("run --detach --stop-signal KILL --name %s %s %s sleep 86400", name, flags, Image))
	return d.Addresses(name)
}

// CreateWithMAC creates an idle container whose endpoint has a MAC address and the given
// JSON members. It uses the API, since a new client refuses that to Docker 20.10.
func (d *Docker) CreateWithMAC(name, network, mac, members string) {
	d.T.Helper()
	body := fmt.Sprintf(`{"Image": %q, "Cmd": ["sleep", "999"], "StopSignal": "KILL", "MacAddress": %q, "HostConfig": {"NetworkMode": %q},
		"NetworkingConfig": {"EndpointsConfig": {%[3]q: {"MacAddress": %[2]q, %[4]s}}}}`, Image, mac, network, members)
	d.Post(context.Background(), "/containers/create?name="+name, strings.NewReader(body)).Expect(d.T, 201)
}

// Addresses returns a container's IPv4 and IPv6 addresses, with spaces between.
func (d *Docker) Addresses(container string) string {
	d.T.Helper()
	addrs := strings.Fields(d.Docker("inspect --format",
		"{{range .NetworkSettings.Networks}}{{.IPAddress}} {{.GlobalIPv6Address}} {{end}}", container))
	return strings.Join(slices.DeleteFunc(addrs, func(s string) bool { return net.ParseIP(s) == nil }), " ")
}

// RunningAddresses returns the IPv4 addresses of all running containers, by id. It takes
// them from one listing, since an address may pass to another between two inspections.
func (d *Docker) RunningAddresses() map[string][]string {
	d.T.Helper()
	engine := http.Client{Transport: d.relayTo("/run/docker.sock").Transport}
	resp, err := engine.Get("http://docker/containers/json")
	Must(d.T, err)
	defer func() { _ = resp.Body.Close() }()
	var containers []struct {
		ID              string
		NetworkSettings struct {
			Networks map[string]struct{ IPAddress string }
		}
	}
	Must(d.T, json.NewDecoder(resp.Body).Decode(&containers))
	all := map[string][]string{}
	for _, c := range containers {
		for _, endpoint := range c.NetworkSettings.Networks {
			if endpoint.IPAddress != "" {
				all[c.ID] = append(all[c.ID], endpoint.IPAddress)
			}
		}
	}
	return all
}

// Reaches reports whether a container reaches an address in the lab.
func (d *Docker) Reaches(container, addr string) bool {
	return d.TryDocker("exec "+container, ping(addr)...).Status == 0
}

// A Running is the process of a container.
type Running struct {
	netns string
}

// Running returns that of a container, which must have one.
func (d *Docker) Running(container string) Running {
	d.T.Helper()
	return Running{d.Path("/proc/" + d.Docker("inspect --format {{.State.Pid}}", container) + "/ns/net")}
}

// Connects is Host.Connects from inside the container.
func (r Running) Connects(to string, port int, patience time.Duration) bool {
	return connects(r.netns, "", to, port, patience)
}

// Inside returns a host that shares a container's network. A daemon started on
// it is in the same position as one inside a privileged container.
func (d *Docker) Inside(container string) *Host {
	d.T.Helper()
	return newHost(d.T, d.Running(container).netns)
}

// StartRegistry starts a registry on the host's loopback, and returns its address.
func (h *Host) StartRegistry() string {
	h.T.Helper()
	const addr = "127.0.0.1:5000"
	config := fmt.Sprintf("version: 0.1\nstorage: {filesystem: {rootdirectory: %s/registry}}\nhttp: {addr: %q}\n", h.Dir, addr)
	h.Start(h.Command("docker-registry", "serve", WriteFile(h.T, filepath.Join(h.Dir, "registry.yml"), config))).AwaitLog("listening on")
	return addr
}

// Composes returns the command line of each Compose on this machine, by version.
func (d *Docker) Composes() map[string][]string {
	commands := [][]string{{"docker", "compose"}}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		commands = append(commands, []string{filepath.Join(dir, "docker-compose")})
	}
	found := map[string][]string{}
	for _, command := range commands {
		if r := d.Try(command[0], append(slices.Clone(command[1:]), "version", "--short")...); r.Status == 0 {
			found[strings.TrimSpace(r.Stdout)] = command
		}
	}
	return found
}
