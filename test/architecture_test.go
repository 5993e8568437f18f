// Package test_test holds the rules that span the whole tree.
package test_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/settings"
)

type goPackage struct {
	ImportPath    string
	Imports, Deps []string
}

func packages(t *testing.T) (all []goPackage) {
	output, err := exec.Command("go", "list", "-buildvcs=false", "-json=ImportPath,Imports,Deps", "safe-ipam/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for decoder := json.NewDecoder(strings.NewReader(string(output))); decoder.More(); {
		var p goPackage
		if err := decoder.Decode(&p); err != nil {
			t.Fatal(err)
		}
		all = append(all, p)
	}
	return all
}

func under(prefix string) func(string) bool {
	return func(path string) bool { return path == prefix || strings.HasPrefix(path, prefix+"/") }
}

// docs/architecture.md gives the reasons.
func TestImportBoundaries(t *testing.T) {
	all := packages(t)
	for library, want := range map[string]string{
		"github.com/vishvananda/netlink":       "internal/agent/rescue internal/audit internal/steering plugin/arp routes",
		"go.etcd.io/bbolt":                     "plugin/store",
		"github.com/docker/go-plugins-helpers": "internal/guard plugin test/bench/idle test/lab",
		"github.com/moby/moby/client":          "internal/docker internal/dockerd test/bench",
		"github.com/prometheus/client_golang":  "internal/agent/metrics",
		"github.com/compose-spec":              "internal/compose",
		"github.com/jedib0t/go-pretty/v6":      "internal/terminal",
		"github.com/spf13/cobra":               "internal/cli",
		"safe-ipam/internal/steering":          "internal/guard internal/install internal/protect",
	} {
		var importers []string
		for _, p := range all {
			if slices.ContainsFunc(p.Imports, under(library)) {
				importers = append(importers, strings.TrimPrefix(p.ImportPath, "safe-ipam/"))
			}
		}
		if got := strings.Join(importers, " "); got != want {
			t.Errorf("%s is imported by %s, want %s", library, got, want)
		}
	}

	for from, banned := range map[string][]string{
		"safe-ipam/ipam":          {"net/http", "github.com/vishvananda/netlink", "go.etcd.io/bbolt"},
		"safe-ipam/routes":        {"net/http", "safe-ipam/internal/api"},
		"safe-ipam/plugin":        {"github.com/moby/moby", "safe-ipam/internal/agent", "safe-ipam/internal/audit", "os/exec"},
		"safe-ipam/cmd/safe-ipam": {"safe-ipam/test"},
	} {
		p := all[slices.IndexFunc(all, func(p goPackage) bool { return p.ImportPath == from })]
		for _, ban := range banned {
			if slices.ContainsFunc(p.Deps, under(ban)) {
				t.Errorf("%s depends on %s", from, ban)
			}
		}
	}
}

func TestPublicNamesAreDocumented(t *testing.T) {
	read := func(path string) string {
		b, err := os.ReadFile("../" + path)
		if err != nil {
			t.Fatal(err)
		}
		return string(b)
	}
	public, _, _ := strings.Cut(read("internal/api/finding.go"), "// The codes that only safe-ipam's own parts act on.")
	codes := regexp.MustCompile(`Code = "(.*)"`).FindAllStringSubmatch(public, -1)
	if len(codes) == 0 {
		t.Fatal("no codes found")
	}
	for _, code := range codes {
		if !strings.Contains(read("docs/commands.md")+read("docs/choosing.md")+read("docs/troubleshooting.md")+read("docs/monitoring.md"), "`"+code[1]+"`") {
			t.Errorf("the docs lack %s", code[1])
		}
	}
	for _, name := range settings.AllNames() {
		defaults := map[bool]string{true: "packaging/default", false: "packaging/agent-default"}[slices.Contains(settings.Names(), name)]
		for _, path := range []string{"docs/settings.md", defaults, "Makefile"} {
			if !strings.Contains(read(path), string(name)) {
				t.Errorf("%s lacks %s", path, name)
			}
		}
	}
}
