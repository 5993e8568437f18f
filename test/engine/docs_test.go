package engine_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

// snippet returns the code block of a language under a heading of the docs.
func snippet(t lab.T, page, heading, language string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(lab.Root(t), page))
	lab.Must(t, err)
	_, section, _ := strings.Cut(string(text), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	block := regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(section)
	if block == nil {
		t.Fatalf("%s has no %s under %q", page, language, heading)
		return ""
	}
	return block[1]
}

// answers types each command of a console block, and expects the line that follows it.
func answers(d *lab.Docker, block string) {
	d.T.Helper()
	for _, exchange := range strings.Split("\n"+block, "\n$ ")[1:] {
		command, want, _ := strings.Cut(exchange, "\n")
		got := typed(d, "{ "+command+"; } 2>&1 || true")
		lab.Equal(d.T, command, got, strings.TrimSpace(want))
	}
}

func TestReadme(t *testing.T) {
	d, _ := bareDocker(t)
	there := "cd " + checkout(t)
	readme := func(heading, language string) string { return snippet(t, "README.md", heading, language) }
	// The lab has no terminal and no systemd. test/vm compares the output.
	lab.Contains(t, typed(d, there, strings.Replace(readme("Protect a host", "sh"), "protect", "protect --yes --restart", 1)),
		"This host is protected.")
	answers(d, readme("Check that it worked", "console"))
	answers(d, readme("Use the driver by name", "console"))
	lab.Contains(t, typed(d, snippet(t, "docs/protect.md", "Use it from a script", "sh")), `set EXCLUDE to`)
	typed(d, readme("Undo it", "sh"))
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")

	typed(d, there, "make install EXCLUDE=10.20.0.0/16")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.20.1.0/24 lab").Expect(t, 1, "EXCLUDE")
	typed(d, there, "make uninstall")
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")
}

func TestOperationsPage(t *testing.T) {
	d, _ := bareDocker(t)
	registry, agentDir := d.StartRegistry(), lab.PluginDir(t)
	plugin, agent := registry+"/safe-ipam:v1-amd64", registry+"/safe-ipam-agent:v1-amd64"
	publish(d, plugin, lab.PluginDir(t))
	lab.CopyFile(t, filepath.Join(lab.Root(t), "internal", "install", "agent.json"), filepath.Join(agentDir, "config.json"))
	lab.WriteFile(t, filepath.Join(agentDir, "rootfs", "agent"), "")
	publish(d, agent, agentDir)
	follow := func(heading string) string {
		return typed(d, "PLUGIN="+plugin, "AGENT="+agent, "PATH="+filepath.Dir(lab.StaticBinary(t))+":$PATH",
			snippet(t, "docs/operations.md", heading, "sh"))
	}

	follow("Install from a registry")
	d.Network("app", "")
	d.Container("web", "--network app")
	lab.Contains(t, follow("Change a setting"), "10.20.0.0/16 192.168.0.0/16")
	lab.Contains(t, follow("Change the pools"), "left to drain")
	follow("Upgrade")
	d.Daemon.AwaitLog(lab.AgentReady)
	lab.Contains(t, follow("Install from configuration management"), `"changed": true`)
	lab.Contains(t, follow("Install from configuration management"), `"changed": false`)
	lab.Contains(t, typed(d, snippet(t, "docs/troubleshooting.md", "Repair the state", "sh")), "nothing to change")
	lab.Contains(t, follow("Uninstall"), "safe-ipam app")
	lab.Equal(t, "address after all that", d.Container("db", "--network app"), "10.72.0.3")

	d.Docker("plugin disable --force", lab.PluginName)
	d.TryDocker("network create --ipam-driver safe-ipam off").Expect(t, 1, "safe-ipam.sock: connect: no such file or directory")
	d.Docker("plugin enable", lab.PluginName)
	d.Docker("rm --force web db")
	d.Docker("network rm app")
	follow("Uninstall")
	lab.Equal(t, "plugins", d.Docker("plugin ls -q"), "")

	typed(d, "PLUGIN="+plugin, snippet(t, "README.md", "Use the driver by name", "sh"))
	answers(d, snippet(t, "README.md", "Use the driver by name", "console"))
}

func TestRecipes(t *testing.T) {
	d, _ := docker(t)
	d.Docker("tag", lab.Image, "busybox")
	recipe := func(heading string) string { return snippet(t, "docs/recipes.md", heading, "sh") }

	lab.WriteFile(t, filepath.Join(d.Dir, "compose.yaml"), snippet(t, "docs/recipes.md", "Compose", "yaml"))
	lab.Equal(t, "the key's subnet", d.Network("shop", "--ipam-opt key=shop").String(), "10.72.0.0/24")
	d.Docker("network rm shop")
	for version, command := range d.Composes() {
		compose := strings.Join(command, " ")
		typed(d, strings.ReplaceAll(recipe("Compose"), "docker compose", compose))
		want := "10.72.0.0/24"
		if strings.HasPrefix(version, "2.") { // That drops the key.
			want = "10.72.1.0/24"
		}
		lab.Equal(t, "subnet under "+compose, given(d), want)
		typed(d, compose+" -f compose.yaml down -t 0")
	}

	lab.Contains(t, typed(d, recipe("macvlan")), "1 packets received")

	typed(d, recipe("A network that needs more than a /24"))
	lab.Equal(t, "a node's address", d.Container("node", "--network kind"), "172.30.0.2")
	d.Inside("node").IP("addr add 172.30.255.200/32 dev eth0")
	lab.Equal(t, "the load balancer's address, from the host", d.Pings("172.30.255.200"), true)
	d.Docker("rm --force node")
	d.Docker("network rm kind")

	d.IP("route add 10.0.0.0/8 dev tun0")
	lab.Contains(t, typed(d, recipe("A laptop with a VPN")), "ok: no problem")
	lab.Equal(t, "address under the VPN", d.Container("web", "--network dev"), "10.250.0.2")
	d.IP("link del tun0")

	typed(d, recipe("A server with ranges issued by its network team"))
	d.Docker("network create plain")
	lab.Equal(t, "an address on docker0", d.Container("one", ""), "10.180.0.2")
	for _, subnet := range []netip.Prefix{d.Subnet("plain"), d.Network("named", "")} { // Engines take their pools in different orders.
		lab.Equal(t, subnet.String()+" is an issued /26",
			subnet.Bits() == 26 && netip.MustParsePrefix("10.180.0.0/20").Contains(subnet.Addr()), true)
	}
}
