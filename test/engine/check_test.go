package engine_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v4"

	"safe-ipam/internal/compose"
	"safe-ipam/test/lab"
)

// modern returns the Composes from version 2 on, which CI must have.
func modern(t *testing.T, d *lab.Docker) map[string][]string {
	all := d.Composes()
	maps.DeleteFunc(all, func(version string, _ []string) bool { return strings.HasPrefix(version, "1.") })
	if len(all) == 0 && os.Getenv("CI") != "" {
		t.Fatal("no Compose 2 or later is on the PATH")
	} else if len(all) == 0 {
		t.Skip("no Compose 2 or later is on the PATH")
	}
	return all
}

func TestCheckAgreesWithComposeConfig(t *testing.T) {
	d, _ := bareDocker(t)
	composes := modern(t, d)
	pins := func(subnet string) string {
		return "services: {web: {image: x}}\nnetworks: {default: {ipam: {config: [{subnet: '" + subnet + "'}]}}}\n"
	}
	const variable = "${NET:-10.9.9.0/24}"
	more := "services: {db: {image: x, networks: [back]}}\nnetworks: {back: {ipam: {config: [{subnet: 10.2.0.0/24}]}}}\n"
	type files = map[string]string
	for name, c := range map[string]struct {
		files           files
		env, args, from string
		want            string
	}{
		"default-name": {files: files{"docker-compose.yml": pins("10.1.0.0/24")}, want: "default=10.1.0.0/24"},
		"preferred-name": {
			files: files{"compose.yaml": pins("10.1.0.0/24"), "docker-compose.yml": pins("10.3.0.0/24")},
			want:  "default=10.1.0.0/24",
		},
		"override": {
			files: files{"compose.yaml": pins("10.1.0.0/24"), "compose.override.yaml": more},
			want:  "back=10.2.0.0/24 default=10.1.0.0/24",
		},
		"f-has-no-override": {
			files: files{"compose.yaml": pins("10.1.0.0/24"), "compose.override.yaml": more},
			args:  "-f compose.yaml",
			want:  "default=10.1.0.0/24",
		},
		"from-below": {
			files: files{"compose.yaml": pins(variable), ".env": "NET=10.1.0.0/24", "src/x": ""},
			from:  "src",
			want:  "default=10.1.0.0/24",
		},
		"compose-file": {
			files: files{"compose.yaml": pins("10.3.0.0/24"), "a.yml": pins("10.1.0.0/24"), "b.yml": more},
			env:   "COMPOSE_FILE=a.yml:b.yml",
			want:  "back=10.2.0.0/24 default=10.1.0.0/24",
		},
		"separator": {
			files: files{"a.yml": pins("10.1.0.0/24"), "b.yml": more},
			env:   "COMPOSE_FILE=a.yml,b.yml COMPOSE_PATH_SEPARATOR=,",
			want:  "back=10.2.0.0/24 default=10.1.0.0/24",
		},
		"file-in-dotenv": {
			files: files{".env": "COMPOSE_FILE=ops/a.yml", "ops/a.yml": pins(variable), "ops/.env": "NET=10.1.0.0/24"},
			want:  "default=10.1.0.0/24",
		},
		"env-files": {
			files: files{"compose.yaml": pins(variable), ".env": "NET=10.3.0.0/24", "a": "NET=10.4.0.0/24", "b": "NET=10.1.0.0/24"},
			env:   "COMPOSE_ENV_FILES=a,b",
			want:  "default=10.1.0.0/24",
		},
		"env-file-flag": {
			files: files{"compose.yaml": pins(variable), "a": "NET=10.4.0.0/24", "b": "NET=10.1.0.0/24"},
			env:   "COMPOSE_ENV_FILES=a",
			args:  "--env-file b",
			want:  "default=10.1.0.0/24",
		},
		"no-env-file": {
			files: files{"compose.yaml": pins(variable), ".env": "NET=10.3.0.0/24"},
			env:   "COMPOSE_DISABLE_ENV_FILE=1",
			want:  "default=10.9.9.0/24",
		},
		"shell-wins": {
			files: files{"compose.yaml": pins(variable), ".env": "NET=10.3.0.0/24"},
			env:   "NET=10.1.0.0/24",
			want:  "default=10.1.0.0/24",
		},
		"unused": {
			files: files{
				"compose.yaml": strings.Replace(more, "networks: {",
					"networks: {spare: {ipam: {config: [{subnet: 192.168.1.0/24}]}}, default: {}, ", 1),
			},
			want: "back=10.2.0.0/24",
		},
		"host-mode": {
			files: files{"compose.yaml": strings.Replace(pins("192.168.1.0/24"), "image: x", "image: x, network_mode: host", 1)},
		},
		"other-profile": {
			files: files{
				"compose.yaml":          pins("10.1.0.0/24"),
				"compose.override.yaml": strings.Replace(more, "image: x", "image: x, profiles: [db]", 1),
			},
			env:  "COMPOSE_PROFILES=web",
			want: "default=10.1.0.0/24",
		},
		"ipv6-off": {files: files{"compose.yaml": pins("10.1.0.0/24'}, {subnet: 'fd00:1::/64")}, want: "default=10.1.0.0/24"},
		"ipv6-on": {
			files: files{"compose.yaml": strings.Replace(pins("fd00:1::/64"), "{ipam", "{enable_ipv6: true, ipam", 1)},
			want:  "default=fd00:1::/64",
		},
	} {
		dir := filepath.Join(d.Dir, name)
		for path, content := range c.files {
			lab.WriteFile(t, filepath.Join(dir, path), content)
		}
		run := func(command []string, args ...string) lab.Result {
			cmd := d.Command(command[0], slices.Concat(command[1:], strings.Fields(c.args), args)...)
			cmd.Dir, cmd.Env = filepath.Join(dir, c.from), append(cmd.Env, strings.Fields(c.env)...)
			return d.Exec(cmd).Expect(t, 0)
		}
		var ours []string
		for _, s := range lab.JSON[compose.Report](t, run([]string{lab.Binary(t), "check", "--json"})).Subnets {
			ours = append(ours, fmt.Sprint(s.Network, "=", s.Subnet))
		}
		lab.Equal(t, name, strings.Join(ours, " "), c.want)
		for version, command := range composes {
			lab.Equal(t, name+" by Compose "+version, pinsIn(t, run(command, "config").Stdout), c.want)
		}
	}
	d.CLI("check").Expect(t, 2, "no compose.yaml")
}

// pinsIn returns those of a resolved project that dockerd would be asked for.
func pinsIn(t *testing.T, config string) string {
	var project struct {
		Networks map[string]struct {
			IPv6 bool `yaml:"enable_ipv6"`
			IPAM struct{ Config []struct{ Subnet string } }
		}
	}
	lab.Must(t, yaml.Unmarshal([]byte(config), &project))
	var pins []string
	for _, key := range slices.Sorted(maps.Keys(project.Networks)) {
		for _, entry := range project.Networks[key].IPAM.Config {
			if project.Networks[key].IPv6 || !strings.Contains(entry.Subnet, ":") {
				pins = append(pins, key+"="+entry.Subnet)
			}
		}
	}
	return strings.Join(pins, " ")
}

// service returns a project of one service on one network.
func service(d *lab.Docker, attachment, network string) string {
	return lab.WriteFile(d.T, filepath.Join(d.Dir, "app", "compose.yaml"), fmt.Sprintf(
		"services: {web: {image: %q, stop_signal: SIGKILL, command: [sleep, '999'], networks: {net: {%s}}}}\nnetworks: {net: {%s}}",
		lab.Image, attachment, network))
}

// deploys reports whether Compose brings a project up. It takes it down again.
func deploys(d *lab.Docker, command []string, file string) lab.Result {
	defer d.Try(command[0], slices.Concat(command[1:], []string{"-f", file, "down"})...)
	return d.Try(command[0], slices.Concat(command[1:], []string{"-f", file, "up", "-d"})...)
}

func TestCheckAgreesWithTheEngine(t *testing.T) {
	d, _ := bareDocker(t)
	composes := modern(t, d)
	command := composes[slices.Min(slices.Collect(maps.Keys(composes)))]
	for _, c := range []struct{ attachment, network, says string }{
		{"ipv4_address: 10.1.0.9", "ipam: {config: [{subnet: 10.1.0.0/24, gateway: 10.1.0.254}]}", "ok:"},
		{"", "ipam: {config: [{subnet: 10.1.0.5/24}]}", "has host bits set, which Docker rejects from version 25; write 10.1.0.0/24"},
		{
			"",
			"ipam: {config: [{subnet: 10.1.0.0/24, gateway: 10.2.0.1}]}",
			`the gateway, "10.2.0.1", is not an address of subnet 10.1.0.0/24`,
		},
		{"", "ipam: {config: [{subnet: 10.1.0.0/24, aux_addresses: {nas: 10.2.0.1}}]}", "the auxiliary address nas"},
		{"ipv4_address: 10.2.0.9", "ipam: {config: [{subnet: 10.1.0.0/24}]}", "the fixed address 10.2.0.9"},
		{"ipv4_address: 10.2.0.9", "", "the fixed address 10.2.0.9"},
		{"", "driver_opts: {com.docker.network.bridge.inhibit_ipv4: 'true'}, ipam: {config: [{subnet: 192.168.1.0/24}]}", "ok:"},
	} {
		file := service(d, c.attachment, c.network)
		d.CLI("check", "-f", file).Expect(t, min(deploys(d, command, file).Status, 1), c.says)
	}
}

func TestCheckKnowsWhatProtectsANetwork(t *testing.T) {
	d, _ := bareDocker(t)
	file := service(d, "", "enable_ipv6: true, ipam: {config: [{subnet: 'fd00:1::/64'}]}")
	strict := func(status int, says ...string) {
		t.Helper()
		d.CLI("check", "--strict", "-f", file).Expect(t, status, says...)
	}
	strict(1, "[unprotected]", "no pinned IPv4 subnet")

	lab.WriteFile(t, d.Path(lab.DaemonJSON), `{"default-address-pools": [{"base": "10.200.0.0/16", "size": 24}]}`)
	d.Restart(syscall.SIGTERM)
	d.Docker("network create inside")
	strict(0)
	d.IP("route add 10.200.9.0/24 dev tun0")
	strict(1, "[unprotected]")
	d.Guard()
	strict(0)
}

func TestStrictCheckDoesNotPassBlindly(t *testing.T) {
	d, _ := bareDocker(t)
	group, check := d.DockerGroup(), []string{"check", "--strict", "10.1.0.0/24"}
	d.Run("mkdir", "-p", "-m", "700", "/run/docker/plugins")
	d.CLIAs(group, check...).Expect(t, 0)

	d.Install("EXCLUDE=10.2.0.0/16")
	d.CLI("set", "EXCLUDE+=10.1.0.0/16").Expect(t, 0)
	d.CLI(check...).Expect(t, 1, "EXCLUDE")
	d.CLIAs(group, "check", "10.2.0.0/24").Expect(t, 1, "EXCLUDE") // Docker shows them the environment.
	d.CLIAs(group, check...).Expect(t, 2, "could not read the installed plugin's settings")
	d.CLIAsNobody(check...).Expect(t, 2, "could not read the installed plugin's settings")
	d.CLIAs(group, "check", "10.1.0.0/24").Expect(t, 0)

	// The managed plugin cannot see this file.
	d.SetResolvers("127.0.0.53")
	lab.WriteFile(t, d.Path("/run/systemd/resolve/resolv.conf"), "nameserver 10.72.0.53\n")
	d.CLI("check", "10.72.0.0/24").Expect(t, 1, "the name server 10.72.0.53")
	lab.Omits(t, d.CLI("pick").Stdout, "10.72.0.0/24")
	d.CLI("check", "-f", service(d, "ipv4_address: 10.72.0.53", "ipam: {driver: safe-ipam, config: [{subnet: 10.72.0.0/24}]}")).Expect(t, 0)

	d.Docker("plugin disable", lab.PluginName)
	d.CLI(check...).Expect(t, 2, "could not read the installed plugin's settings")
	d.Docker("plugin rm", lab.PluginName)

	socket := "unix://" + d.Dir + "/other.sock"
	other := lab.NewHost(t).StartDocker("--host", socket)
	other.Docker("network create one")
	other.Docker("network create two")
	for host, says := range map[string]string{
		"ssh://" + lab.Beyond:           "another machine",
		"tcp://" + lab.Beyond + ":2375": "another machine",
		socket:                          "not on this host",
	} {
		d.Env = append(d.Env, "DOCKER_HOST="+host)
		d.CLI(check...).Expect(t, 2, says)
	}
	d.Env = append(d.Env, "DOCKER_HOST=tcp://"+lab.Beyond+":2375")
	d.CLI("move", "one").Expect(t, 2, "another machine")
}

func TestCheckKnowsThatComposeDropsOptions(t *testing.T) {
	d, _ := docker(t)
	const lan = "driver: macvlan, driver_opts: {parent: eth0}, ipam: {%s config: [{subnet: 192.168.1.0/24, ip_range: 192.168.1.192/27}]}"
	for version, command := range d.Composes() {
		// Only this Compose is to be found.
		bin := filepath.Join(d.Dir, "bin-"+version)
		script := lab.WriteFile(t, bin+"/docker-compose",
			fmt.Sprintf("#!/bin/sh\nPATH=%s exec %s \"$@\"\n", os.Getenv("PATH"), strings.Join(command, " ")))
		lab.Must(t, os.Chmod(script, 0o755))
		check := func(file string) lab.Result {
			cmd := d.SafeIPAM("check", "--strict", "-f", file)
			cmd.Env = append(cmd.Env, "PATH="+bin)
			return d.Exec(cmd)
		}
		file := service(d, "", fmt.Sprintf(lan, "driver: safe-ipam, options: {network-driver: macvlan},"))
		up := deploys(d, command, file)
		if t.Log("Compose", version, "exits with", up.Status); up.Status == 0 {
			check(file).Expect(t, 0)
			continue
		}
		lab.Contains(t, up.String(), "or else no IPAM driver")
		check(file).Expect(t, 1, "[options-dropped]", "Compose "+version+" drops ipam.options", "leave out ipam.driver", "[pin-refused]")
		file = service(d, "", fmt.Sprintf(lan, ""))
		check(file).Expect(t, 0)
		deploys(d, command, file).Expect(t, 0)
	}
}
