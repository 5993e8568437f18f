package repin

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

// A lanHost decides as the plugin does, on a host whose LAN is 172.22.1.0/24 and fd00:1::/64.
type lanHost struct{ api.Advisor }

func (lanHost) view() (*ipam.Allocator, *ipam.Snapshot) {
	snap := &ipam.Snapshot{Policy: settings.Parse(settings.Raw{settings.Pools: "10.72.0.0/13 fd99::/48"}).Policy()}
	for _, lan := range []string{"172.22.1.0/24", "fd00:1::/64"} {
		snap.Obstacles = append(snap.Obstacles, host.Obstacle{Prefix: netip.MustParsePrefix(lan), Kind: host.KindInterface, Link: "eth0"})
	}
	return ipam.New(state.Records{}, 0, time.Now), snap
}

func (h lanHost) Check(pins []ipam.Pin) (verdicts []ipam.Verdict, _ error) {
	allocator, snap := h.view()
	for _, pin := range pins {
		req, err := ipam.ParsePin(pin)
		if err != nil {
			return nil, err
		}
		verdicts = append(verdicts, allocator.Check(req, snap))
	}
	return verdicts, nil
}

func (h lanHost) Pick(req ipam.PickRequest) (ipam.Verdict, error) {
	allocator, snap := h.view()
	return allocator.Pick(req, snap), nil
}

func (h lanHost) Space() (ipam.Space, error) {
	allocator, snap := h.view()
	return allocator.Space(snap)
}

// A project is the contents of its files, by name.
type project map[string]string

const override = "compose.override.yaml"

func (p project) create(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, content := range p {
		lab.WriteFile(t, name, content)
	}
}

func onDisk(t *testing.T) project {
	files := project{}
	lab.Must(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			files[path] = string(content)
		}
		return err
	}))
	return files
}

// fix is check --fix --write in the current directory.
func fix(t *testing.T, version compose.Version, opts compose.Options) (Plan, error) {
	project, _, err := Load(t.Context(), opts)
	if err != nil {
		return Plan{}, err
	}
	site := compose.Site{
		Advisor:      lanHost{},
		Covered:      func() bool { return true },
		Compose:      func() compose.Version { return version },
		BuiltInPools: docker.DefaultPools(),
	}
	report, err := compose.Check(project, site)
	lab.Must(t, err)
	firewall := references.InFirewall([]host.FirewallRule{
		{Table: "filter", Chain: "INPUT", Number: 1, Sources: []netip.Prefix{netip.MustParsePrefix("172.16.0.0/12")}},
	})
	plan, err := Prepare(t.Context(), project, report, Host{site, func() references.List { return references.List{References: firewall} }})
	if err == nil {
		err = plan.Write()
	}
	return plan, err
}

func pinned(subnet, service string) string {
	return fmt.Sprintf("services:\n  web: {image: x, %s}\nnetworks:\n  default: {enable_ipv6: true, ipam: {config: [{subnet: %q}]}}\n",
		service, subnet)
}

const fixedAt9 = `networks: {default: {ipv4_address: 172.22.1.9}}, `

func TestFixes(t *testing.T) {
	for name, c := range map[string]struct {
		before project
		opts   compose.Options
		export string
		// changed holds a part of each file that changes. All others must stay as they are.
		changed project
		omits   string
		left    string
	}{
		"a default": {
			before:  project{"compose.yaml": pinned("${NET:-172.22.1}.0/24", `dns: ["${NET:-172.22.1}.254"]`)},
			changed: project{".env": "NET=10.72.0\n"},
		},
		"an env file from Notepad": {
			before: project{
				"compose.yaml": pinned("${NET}.0/24", ""), ".env": "\ufeffexport NET=\"172.22.1\" # ours\r\n# 172.22.1.0/24\r\nKEY=x",
			},
			changed: project{".env": "\ufeffexport NET=\"10.72.0\" # ours\r\n# 172.22.1.0/24\r\nKEY=x"},
		},
		"an env file without the variable": {
			before:  project{"compose.yaml": pinned("${SUBNET:-172.22.1.0/24}", ""), ".env": "A=1\r\nKEY=x"},
			changed: project{".env": "A=1\r\nKEY=x\r\nSUBNET=10.72.0.0/24\r\n"},
		},
		"a variable that two pins share": {
			before: project{
				"compose.yaml": `networks: {a: {ipam: {config: [{subnet: "${NET}.1.0/24"}]}}, b: {ipam: {config: [{subnet: "${NET}.2.0/24"}]}}}`,
				".env":         "NET=172.22\n",
			},
			changed: project{".env": "NET=10.72\n"},
		},
		"the first parts in IPv6": {
			before:  project{"compose.yaml": pinned("${NET6:-fd00:1}::/64", `networks: {default: {ipv6_address: "${NET6:-fd00:1}::9"}}`)},
			changed: project{".env": "NET6=fd99:0:0:0\n"},
		},
		"a variable that the shell overrules": {
			before: project{"compose.yaml": pinned("${NET}.0/24", ""), ".env": "NET=10.1.1\n"}, export: "NET=172.22.1",
			changed: project{override: "config: !override\n        - subnet: 10.72.0.0/24"},
		},
		"a password stays a variable": {
			before: project{
				"compose.yaml": pinned("172.22.1.0/24", fixedAt9+`environment: ["DB=app:${PASSWORD}@172.22.1.9/$$x"]`),
				".env":         "PASSWORD=secret\n",
			},
			changed: project{override: "DB: app:${PASSWORD}@10.72.0.9/$$x"}, omits: "secret",
		},
		"a service's env_file": {
			before: project{
				"compose.yaml": pinned("172.22.1.0/24", "env_file: app.env"), "app.env": "TRUSTED='172.22.1.0/24 $x'\nOTHER=1\n",
			},
			changed: project{override: "TRUSTED: 10.72.0.0/24 $$x"}, omits: "OTHER",
		},
		"the LAN's own machines stay": {
			before: project{
				"compose.yaml": pinned("172.22.1.0/24", fixedAt9+
					`ports: ["172.22.1.9:80:80"], environment: {NAS: "172.22.1.50", PEER: "tcp:80:172.22.1.9", NEXT: "172.22.1.90"}`),
			},
			changed: project{override: "PEER: tcp:80:10.72.0.9"}, omits: "ports",
			left: "doubtful 172.22.1.50 [the variable NAS], doubtful 172.22.1.90 [the variable NEXT], " +
				"out-of-reach 172.22.1.9 [services.web.ports.host_ip]",
		},
		"a macvlan network on that LAN stays": {
			before: project{"compose.yaml": `services: {web: {image: x, networks: {a: {}, lan: {ipv4_address: 172.22.1.77}}}}
networks: {a: {ipam: {config: [{subnet: 172.22.1.0/24}]}}, lan: {driver: macvlan, ipam: {config: [{subnet: 172.22.1.0/24}]}}}`},
			changed: project{override: "subnet: 10.72.0.0/24"}, omits: "lan:",
			left: "out-of-reach 172.22.1.0/24 [networks.lan.ipam.config.subnet], " +
				"doubtful 172.22.1.77 [services.web.networks.lan.ipv4_address]",
		},
		"paths and mounted files are listed": {
			before: project{"compose.yaml": pinned("172.22.1.0/24", fixedAt9+`volumes: ["./172.22.1.9:/data", "./conf:/conf"]`),
				"conf/a/hba.conf": "#\nhost 172.22.1.0/24\nallow 172.22.1.*\n", "conf/blob": "\x00172.22.1.9"},
			changed: project{override: "ipv4_address: 10.72.0.9"}, omits: "volumes",
			left: "out-of-reach 172.22.1.9 [services.web.volumes.source], out-of-reach 172.22.1.0/24 [conf/a/hba.conf:2], " +
				"doubtful 172.22.1 [conf/a/hba.conf:3]",
		},
		"a profile that is off": {
			before: project{
				"compose.yaml": strings.Replace(pinned("172.22.1.0/24", ""), "  web:",
					"  debug: {image: x, profiles: [debug], "+fixedAt9+"}\n  web:", 1),
				".env": "COMPOSE_PROFILES=other\n",
			},
			changed: project{override: "ipv4_address: 10.72.0.9"},
		},
		"the user's override": {
			before: project{
				"compose.yaml": pinned("172.22.1.0/24", ""), override: "# Mine.\nservices:\n    web: {dns: [172.22.1.1, 9.9.9.9]}",
			},
			changed: project{override: "# Mine.\nservices:\n    web: {dns: [172.22.1.1, 9.9.9.9]}\n---\n# Added by"},
		},
		"an override that is not in use": {
			before:  project{"compose.yaml": pinned("172.22.1.0/24", ""), override: "services: {web: {image: dev}}"},
			opts:    compose.Options{Files: []string{"compose.yaml"}},
			changed: project{"compose.safe-ipam.yaml": "subnet: 10.72.0.0/24"},
		},
		"COMPOSE_FILE": {
			before: project{
				"base.yaml":      pinned("172.22.1.0/24", ""),
				"site/prod.yaml": "services: {web: {image: y}}",
				".env":           "COMPOSE_FILE=base.yaml:site/prod.yaml\n",
			},
			changed: project{
				".env":                    "COMPOSE_FILE=base.yaml:site/prod.yaml:site/prod.override.yaml\n",
				"site/prod.override.yaml": "subnet: 10.72.0.0/24",
			},
		},
		"no room for its size": {
			before:  project{"compose.yaml": pinned("172.16.0.0/12", `networks: {default: {ipv4_address: 172.16.3.9}}`)},
			changed: project{override: "subnet: 10.72.0.0/13"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			c.before.create(t)
			if name, value, found := strings.Cut(c.export, "="); found {
				t.Setenv(name, value)
			}
			plan, err := fix(t, compose.Version{}, c.opts)
			lab.Must(t, err)
			after := onDisk(t)
			for name, content := range after {
				if want, changes := c.changed[name]; changes {
					lab.Contains(t, content, want)
					lab.Omits(t, content, cmp.Or(c.omits, "\x00"))
				} else {
					lab.Equal(t, name, content, c.before[name])
				}
			}
			lab.Equal(t, "files changed", len(plan.Files), len(c.changed))

			var left []string
			for _, m := range plan.Left {
				if !strings.Contains(m.Places[0], "firewall") {
					left = append(left, fmt.Sprint(m.Kind, " ", m.Written, " ", m.Places))
				}
			}
			lab.Equal(t, "left", strings.Join(left, ", "), c.left)
			lab.Equal(t, "the firewall's rule is listed", len(plan.Left) > len(left), plan.Moves[0].From.Addr().Is4())

			again, err := fix(t, compose.Version{}, c.opts)
			lab.Must(t, err)
			lab.Equal(t, "a second run", fmt.Sprint(len(again.Moves), onDisk(t)), fmt.Sprint(0, after))
		})
	}
}

func TestNothingIsWrittenUnlessAllCanBe(t *testing.T) {
	both := pinned("${NET:-172.22.1}.0/24", fixedAt9)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("services: {web: {image: y}}\n")
	for name, c := range map[string]struct {
		files   project
		version compose.Version
		want    string
	}{
		"Compose 1":             {project{"compose.yaml": both}, compose.Version{1, 29, 2}, "Compose 1.29.2 cannot merge"},
		"an override in UTF-16": {project{"compose.yaml": both, override: utf16}, compose.Version{}, "see that it is YAML in UTF-8"},
	} {
		t.Run(name, func(t *testing.T) {
			c.files.create(t)
			_, err := fix(t, c.version, compose.Options{})
			lab.Contains(t, fmt.Sprint(err), c.want, "nothing was changed")
			lab.Equal(t, "the files", fmt.Sprint(onDisk(t)), fmt.Sprint(c.files))
		})
	}

	t.Run("the second file fails", func(t *testing.T) {
		files := project{"compose.yaml": both, ".env": "NET=172.22.1\n"}
		files.create(t)
		lab.Must(t, os.Symlink("missing/folder", "compose.safe-ipam.yaml"))
		lab.Must(t, os.Mkdir(override, 0o700))
		_, err := fix(t, compose.Version{}, compose.Options{Files: []string{"compose.yaml"}})
		lab.Contains(t, fmt.Sprint(err), "nothing was changed")
		lab.Equal(t, "the files", fmt.Sprint(onDisk(t)), fmt.Sprint(files))
	})
}

func TestLinksAndModesAreKept(t *testing.T) {
	project{
		"compose.yaml": pinned("${NET}.0/24", fixedAt9+"env_file: secrets.env"),
		"site.conf":    "NET=172.22.1\n",
		"secrets.env":  "DB=app:secret@172.22.1.9\n",
	}.create(t)
	lab.Must(t, os.Symlink("site.conf", ".env"))
	lab.Must(t, os.Chmod("secrets.env", 0o600))
	plan, err := fix(t, compose.Version{}, compose.Options{})
	lab.Must(t, err)
	lab.Equal(t, "the linked file", onDisk(t)["site.conf"], "NET=10.72.0\n")
	link, _ := os.Readlink(".env")
	lab.Equal(t, "the link", link, "site.conf")
	info, err := os.Stat(override)
	lab.Must(t, err)
	lab.Equal(t, "the mode of an override with a secret", info.Mode(), 0o600)
	lab.Omits(t, fmt.Sprint(plan.Files[1].Changes, plan.Left, plan.Notes), "app:secret")
}
