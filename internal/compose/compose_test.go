package compose

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

func load(t *testing.T, content, env string) (*Project, error) {
	dir := filepath.Join(t.TempDir(), "shop")
	lab.WriteFile(t, filepath.Join(dir, ".env"), env)
	return Load(t.Context(), Options{Files: []string{lab.WriteFile(t, filepath.Join(dir, "compose.yaml"), content)}})
}

// Compose 5 takes and rejects the same files.
func TestEncodings(t *testing.T) {
	const file, env = "# é\nnetworks: {a: {ipam: {config: [{subnet: $PINNED}]}}}\n", "PINNED=10.1.0.0/24\nOTHER=x\n"
	utf16 := func(s string, mark unicode.BOMPolicy) string {
		s, _ = unicode.UTF16(unicode.LittleEndian, mark).NewEncoder().String(s)
		return s
	}
	windows := func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") }
	for name, c := range map[string]struct{ file, env, refusal string }{
		"clean":           {file, env, ""},
		"notepad":         {windows(file), windows(env), ""},
		"utf-16":          {utf16(file, unicode.UseBOM), env, ""},
		"utf-16-unmarked": {utf16(file, unicode.IgnoreBOM), env, "compose.yaml is not valid YAML in UTF-8"},
		"latin-1":         {strings.ReplaceAll(file, "é", "\xe9"), env, "compose.yaml is not valid YAML in UTF-8"},
		"utf-16-env":      {file, utf16(env, unicode.UseBOM), ".env is not a valid env file in UTF-8"},
	} {
		project, err := load(t, c.file, c.env)
		if c.refusal != "" {
			lab.Contains(t, fmt.Sprint(err), c.refusal)
			continue
		}
		lab.Must(t, err)
		lab.Equal(t, name, project.Name+" "+project.Networks[0].Written[0].Subnet, "shop 10.1.0.0/24")
	}
}

// A fixedHost decides as the plugin does, on a snapshot that a test makes.
type fixedHost struct {
	api.Advisor
	t         *testing.T
	obstacles []host.Obstacle
}

func (h fixedHost) Check(pins []ipam.Pin) (verdicts []ipam.Verdict, _ error) {
	a := ipam.New(state.Records{}, 0, time.Now)
	for _, pin := range pins {
		req, err := ipam.ParsePin(pin)
		lab.Must(h.t, err)
		verdicts = append(verdicts, a.Check(req, &ipam.Snapshot{
			Snapshot: host.Snapshot{Obstacles: h.obstacles}, Policy: settings.Parse(nil).Policy(),
		}))
	}
	return verdicts, nil
}

func TestCheck(t *testing.T) {
	prefix := netip.MustParsePrefix
	h := fixedHost{t: t, obstacles: []host.Obstacle{
		{Prefix: prefix("192.168.1.1/32"), Kind: host.KindGateway, Link: "eth0"},
		{Prefix: prefix("172.20.0.0/24"), Kind: host.KindInterface, Link: "br-up", Container: true},
		{Prefix: prefix("172.20.0.50/32"), Kind: host.KindGateway, Link: "br-up", Container: true},
		{Prefix: prefix("172.20.0.2/32"), Kind: host.KindResolver, Container: true},
	}}
	existing := docker.Networks{{Name: "shop_up", Driver: "bridge", Options: map[string]string{"com.docker.network.bridge.name": "br-up"},
		Labels:  map[string]string{docker.ComposeLabel + "project": "shop", docker.ComposeLabel + "network": "up"},
		Subnets: []ipam.NetworkSubnet{{Subnet: prefix("172.20.0.0/24")}}}}
	pinned := func(key, subnet, more string) string {
		return fmt.Sprintf("  %s: {%s ipam: {config: [{subnet: %s}]}}\n", key, more, subnet)
	}
	const dns = "services: {dns: {image: x, networks: {up: {ipv4_address: 172.20.0.2}}}}"
	for name, c := range map[string]struct{ networks, want string }{
		"harmless":       {pinned("a", "10.1.0.0/24", ""), ""},
		"gateway":        {pinned("a", "192.168.1.0/24", ""), "pin-refused a"},
		"public":         {pinned("a", "198.51.100.0/24", ""), "pin-risky a"},
		"no-pin":         {"  a: {}\n  b: {external: true}\n  c: {ipam: {driver: safe-ipam}}", "unprotected a"},
		"two-pins":       {pinned("a", "10.1.0.0/24", "") + pinned("b", "10.1.0.0/16", ""), "pins-overlap b"},
		"two-on-a-lan":   {pinned("a", "192.168.1.0/24", "driver: macvlan,") + pinned("b", "192.168.1.0/24", "driver: ipvlan,"), ""},
		"lan-and-bridge": {pinned("a", "10.1.0.0/24", "driver: macvlan,") + pinned("b", "10.1.0.0/24", ""), "pins-overlap b"},
		"split-by-a-macvlan": {
			pinned("a", "10.1.0.0/24", "") + "  b: {driver: macvlan, ipam: {config: [{subnet: 10.1.0.0/24, ip_range: 10.1.0.0/25}]}}",
			"",
		},
		"split-by-a-bridge": {
			pinned("a", "10.1.0.0/24", "") + "  b: {ipam: {config: [{subnet: 10.1.0.0/24, ip_range: 10.1.0.0/25}]}}",
			"pins-overlap b",
		},
		"plugin-is-not-told":  {"  a: {driver: macvlan, ipam: {driver: safe-ipam, config: [{subnet: 192.168.1.0/24}]}}", "pin-refused a"},
		"its-own-containers":  {pinned("up", "172.20.0.0/24", "") + dns, ""},
		"a-foreign-resolver":  {pinned("up", "172.20.0.0/24", ""), "pin-refused up"},
		"anothers-containers": {pinned("a", "172.20.0.0/24", ""), "pin-refused a"},
	} {
		project, err := load(t, "networks:\n"+c.networks, "")
		lab.Must(t, err)
		report, err := Check(project, Site{
			Advisor:     h,
			IsPlugin:    true,
			Existing:    existing,
			Covered:     func() bool { return false },
			IsAutomatic: func(docker.Network) bool { return false },
		})
		lab.Must(t, err)
		var got []string
		for _, f := range report.Findings {
			got = append(got, string(f.Code)+" "+f.Network)
		}
		lab.Equal(t, name, strings.Join(got, ", "), c.want)
	}
}
