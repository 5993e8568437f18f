package kernel_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"safe-ipam/internal/compose"
	"safe-ipam/test/lab"
)

// saved returns the ways in which editors write a text to disk.
func saved() map[string]func(string) string {
	utf16 := func(order unicode.Endianness, mark unicode.BOMPolicy) func(string) string {
		return func(s string) string {
			s, _ = unicode.UTF16(order, mark).NewEncoder().String(strings.ReplaceAll(s, "\n", "\r\n"))
			return s
		}
	}
	return map[string]func(string) string{
		"clean":    func(s string) string { return s },
		"crlf":     func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"cr":       func(s string) string { return strings.ReplaceAll(s, "\n", "\r") },
		"mark":     func(s string) string { return "\ufeff" + s },
		"utf-16le": utf16(unicode.LittleEndian, unicode.UseBOM),
		"utf-16be": utf16(unicode.BigEndian, unicode.UseBOM),
	}
}

func TestCheckComposeFiles(t *testing.T) {
	h := lanHost(t)
	for name, save := range saved() {
		dir := filepath.Join(h.Dir, name, "проект")
		for _, file := range []string{"compose.yaml", "override.yaml", ".env", "db/compose.yaml"} {
			content, err := os.ReadFile(filepath.Join("testdata/project", file))
			lab.Must(t, err)
			// Compose itself misreads an env file in UTF-16, or with bare CRs.
			if file != ".env" || name == "crlf" || name == "mark" {
				content = []byte(save(string(content)))
			}
			lab.WriteFile(t, filepath.Join(dir, file), string(content))
		}
		report := lab.JSON[compose.Report](t, h.CLI("check", "--json", "-f", dir+"/compose.yaml", "-f", dir+"/override.yaml").Expect(t, 1))
		var got []string
		for _, f := range report.Findings {
			got = append(got, fmt.Sprint(f.Code, " ", strings.TrimPrefix(f.File, dir+"/"), " ", f.Network))
		}
		lab.Equal(t, name, strings.Join(got, "; "),
			"unprotected compose.yaml default; pin-refused override.yaml back; pins-overlap compose.yaml front; "+
				"pins-overlap compose.yaml lan")
		lab.Equal(t, name+": included", strings.TrimPrefix(report.Subnets[1].File, dir), "/db/compose.yaml")
	}

	h.Env = append(h.Env, "FRONT=10.42.0.0/24")
	r := h.CLI("check", "-f", "clean/проект/compose.yaml").
		Expect(t, 0, "ok: clean/проект/compose.yaml: network front: 10.42.0.0/24", "Docker cannot be reached")
	lab.Contains(t, r.Stdout, "warning [unprotected]: clean/проект/compose.yaml: network default:",
		"    networks:\n      default:\n        ipam:\n          driver: safe-ipam\n")
	h.CLI("check", "--strict", "-f", "clean/проект/compose.yaml").Expect(t, 1)
}

func numbered(format string, count int) (lines string) {
	for i := range count {
		lines += fmt.Sprintf(format, i)
	}
	return lines
}

func TestCheckOddComposeFiles(t *testing.T) {
	h := lanHost(t)
	bomb := "x-0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("x-%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9))
	}
	lab.WriteFile(t, h.Dir+"/bomb.yaml", bomb)
	lab.WriteFile(t, h.Dir+"/huge.yaml", strings.Repeat("# padding\n", 110_000))
	lab.WriteFile(t, h.Dir+"/base.yaml", "services: {base: {image: x, network_mode: host}}")
	repeats, aliases := "V0=0123456789\n", "x-long: &long "+strings.Repeat("x", 100_000)+"\nx-all: ["+strings.Repeat("*long, ", 500)+"]"
	for i := range 7 {
		repeats += fmt.Sprintf("V%d=%s\n", i+1, strings.Repeat(fmt.Sprintf("${V%d}", i), 10))
	}
	lab.WriteFile(t, h.Dir+"/repeats/.env", repeats)
	lab.WriteFile(t, h.Dir+"/repeats/compose.yaml", "services: {base: {image: x}}")
	lab.WriteFile(t, h.Dir+"/uses.yaml", "x-all: ["+strings.Repeat("$LONG, ", 500)+"]")
	lab.WriteFile(t, h.Dir+"/many.yaml", "services:\n"+numbered("  s%d: {image: x}\n", 1500))
	lab.WriteFile(t, h.Dir+"/long.env", "LONG="+strings.Repeat("x", 100_000))
	h.CLI("check", "-f", "repeats/compose.yaml").Expect(t, 2, "repeats/.env: its variables expand to more than the limit")
	const pinned = "networks: {a: {ipam: {config: [{subnet: %s}]}}}"
	for _, c := range []struct {
		content string
		status  int
		want    string
	}{
		{"# caf\xe9\n" + fmt.Sprintf(pinned, "10.1.0.0/24"), 2, "odd.yaml is not valid YAML in UTF-8"},
		{"services: {web: {extends: {file: base.yaml, service: base}}}", 0, "ok: no subnet is pinned"},
		{fmt.Sprintf(pinned, "0.0.0.0/24"), 0, "[unprotected]"},
		{fmt.Sprintf(pinned, `"${UNSET}"`), 0, `"UNSET" variable is not set`},
		{fmt.Sprintf(pinned, `"\e[2J"`), 1, `odd.yaml: network a: subnet "\x1b[2J" is not an address`},
		{"networks: {a: {ipam: {driver: safe-ipam, options: {sise: x}}}}", 1, "sise"},
		{"networks: {a: {driver: macvlan, ipam: {driver: safe-ipam, config: [{subnet: 192.168.1.0/24}]}}}", 1, "network-driver=macvlan"},
		{"networks:\n\ta: b\n", 2, "odd.yaml is not valid YAML"},
		{"networks: {a: {ipam: {confg: []}}}", 2, "odd.yaml"},
		{fmt.Sprintf(pinned, `"${NEEDED:?set it}"`), 2, "odd.yaml: error while interpolating"},
		{"", 2, "odd.yaml: empty"},
		{"\x7fELF\x02\x00\x00", 2, "odd.yaml is not valid YAML in UTF-8"},
		{"include: [absent.yaml]", 2, "absent.yaml"},
		{"include: [odd.yaml]", 2, "cycle"},
		{"include: [/dev/zero]", 2, "not a regular file"},
		{"include: ['oci://example.invalid/app']", 2, "fetches nothing"},
		{"x-line: '" + strings.Repeat("${A:-x}", 3000) + "'", 2, "its variables expand"},
		{
			"services:\n  base: {image: x, dns: [" + strings.Repeat("a, ", 1000) + "]}\n" + numbered("  s%d: {extends: base}\n", 600),
			2,
			"extend others to more than the limit",
		},
		{"networks:\n" + numbered("  n%d: {}\n", 2001), 2, "limit of 2000 networks"},
		{"services:\n" + numbered("  s%d: {extends: {file: many.yaml, service: s0}}\n", 1500), 2, "extend others to more than the limit"},
		{aliases, 2, "odd.yaml holds more than the limit"},
		{"include: [repeats/compose.yaml]", 2, ".env: its variables expand"},
		{"include: [{path: base.yaml, project_directory: repeats}]", 2, ".env: its variables expand"},
		{"include: [{path: base.yaml, env_file: huge.yaml}]", 2, "huge.yaml is larger than the limit"},
		{"include: [{path: base.yaml, env_file: [long.env, '${UNSET:-huge.yaml}']}]", 2, "huge.yaml is larger than the limit"},
		{"include: [{path: uses.yaml, env_file: long.env}]", 2, "its variables expand"},
		{"include: [{path: base.yaml, env_file: [long.env, /dev/null]}]", 0, "ok: no subnet is pinned"},
		{bomb, 2, "odd.yaml holds more than the limit of 100000 values"},
		{"include: [bomb.yaml]", 2, "bomb.yaml holds more than the limit"},
		{"services: {web: {extends: {file: huge.yaml, service: x}}}", 2, "huge.yaml is larger than the limit of 1 MiB"},
	} {
		lab.WriteFile(t, h.Dir+"/odd.yaml", c.content)
		h.CLI("check", "-f", "odd.yaml").Expect(t, c.status, c.want)
	}
	h.CLI("check", "-f", "absent.yaml").Expect(t, 2, "absent.yaml: no such file")
}

func TestDaemonConfig(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 10.72.0.0/16 via 192.168.1.1")
	// For a Docker before 24, an IPv6 pool follows these.
	flags := "--bip=172.17.0.1/16"
	for _, base := range []string{"172.18.0.0/16", "172.19.0.0/16", "172.20.0.0/16", "172.21.0.0/16", "192.168.224.0/19"} {
		flags += " --default-address-pool=base=" + base + ",size=24"
	}
	h.CLIAsNobody("daemon-config", "--flags").Expect(t, 0, flags)
	lab.Equal(t, "in a small pool",
		fmt.Sprint(lab.JSON[[]string](t, h.CLI("daemon-config", "--flags", "--json", "--pools", "10.9.0.0/20"))[:2]),
		"[--bip=172.17.0.1/16 --default-address-pool=base=10.9.0.0/20,size=24]")
	h.CLI("daemon-config").Expect(t, 0, `{ "default-address-pools": [ { "base": "172.18.0.0/16", "size": 24 },`, `"bip": "172.17.0.1/16" }`)
	h.CLI("daemon-config", "--pools", "10.72.0.0/16").Expect(t, 1, "no free IPv4 block")

	h.IP("route add 172.17.0.0/24 via 192.168.1.1")
	const before = `{
  "labels": ["стойка=<1>"], "bip": "172.17.0.1/16", "big": 12345678901234567890,
  "default-address-pools": [{"base": "172.16.0.0/12", "size": 20}, {"base": "fd00::/48", "size": 64}]
}`
	const after = `{
  "labels": ["стойка=<1>"], "bip": "172.16.128.1/24", "big": 12345678901234567890,
  "default-address-pools": [{"base": "172.24.0.0/13", "size": 20}, {"base": "172.20.0.0/14", "size": 20}, {"base": "172.18.0.0/15", "size": 20}, ` +
		`{"base": "192.168.224.0/19", "size": 24}, {"base": "fd00::/48", "size": 64}]
}`
	read := func(path string) string {
		b, _ := os.ReadFile(path)
		return string(b)
	}
	for name, save := range saved() {
		path := lab.WriteFile(t, filepath.Join(h.Dir, name, "daemon.json"), save(before))
		merged := h.CLI("daemon-config", "--merge", path).Expect(t, 0).Stdout
		lab.Equal(t, name+" printed", strings.Join(strings.Fields(merged), " "), strings.Join(strings.Fields(after), " "))
		lab.Equal(t, name+" unasked", read(path), save(before))
		h.CLI("daemon-config", "--merge", path, "--write").Expect(t, 0, "restart Docker")
		h.CLI("daemon-config", "--merge", path, "--write").Expect(t, 0, "need no change")
		// A byte-order mark stays, unless this machine's dockerd is too old for one.
		lab.Equal(t, name+" written", read(path) == save(after) || read(path) == merged, true)
		lab.Equal(t, name+" kept", read(path+".bak"), save(before))
		lab.WriteFile(t, path, save(before))
		h.CLI("daemon-config", "--merge", path, "--write").Expect(t, 0, "daemon.json.bak.1")
	}

	for content, want := range map[string]string{
		"{\n  \"debug\": true,\n}":        "daemon.json is not valid JSON at line 3",
		"{} {}":                           "not valid JSON",
		"[]":                              "not a JSON object",
		`{"fixed-cidr": "172.17.0.0/24"}`: `daemon.json sets "fixed-cidr"`,
		strings.Repeat("[", 50_000):       "max depth",
		strings.Repeat(" ", 1<<20+1):      "limit of 1 MiB",
	} {
		path := lab.WriteFile(t, filepath.Join(h.Dir, "daemon.json"), content)
		h.CLI("daemon-config", "--merge", path, "--write").Expect(t, 2, want)
		lab.Equal(t, "a broken file is untouched", read(path) == content, true)
	}
}
