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
		"github.com/vishvananda/netlink":       "internal/steer routes routes/guest",
		"go.etcd.io/bbolt":                     "internal/store",
		"github.com/docker/go-plugins-helpers": "internal/guard plugin test/bench/idle test/lab",
		"github.com/moby/moby":                 "internal/engine test/bench",
		"github.com/prometheus":                "internal/metrics",
		"github.com/compose-spec":              "internal/compose",
		"github.com/spf13/cobra":               "cmd/safe-ipam",
		"safe-ipam/routes/guest":               "internal/doctor",
		"safe-ipam/internal/steer":             "internal/guard internal/install",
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
		"safe-ipam/ipam":          {"net/http", "safe-ipam/routes", "safe-ipam/internal/store"},
		"safe-ipam/routes":        {"net/http", "safe-ipam/ipam"},
		"safe-ipam/plugin":        {"github.com/moby/moby", "safe-ipam/routes/guest", "safe-ipam/internal/steer", "os/exec"},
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

// A package imports only from the layers below its own, so a request never turns back.
func TestLayers(t *testing.T) {
	layers := []string{
		"cmd/safe-ipam",
		"internal/agent",
		"plugin internal/guard internal/doctor internal/compose internal/install internal/metrics internal/wrap",
		"internal/service internal/repair internal/move internal/dockerd internal/steer",
		"routes routes/guest ipam internal/store internal/control internal/engine internal/daemonjson",
		"internal/api",
		"internal/state",
		"internal/host",
		"internal/settings",
		"internal/ranges internal/text internal/job internal/socket",
	}
	layerOf := func(path string) int {
		return slices.IndexFunc(layers, func(layer string) bool {
			return slices.Contains(strings.Fields(layer), strings.TrimPrefix(path, "safe-ipam/"))
		})
	}
	for _, p := range packages(t) {
		if under("safe-ipam/test")(p.ImportPath) {
			continue
		}
		if layerOf(p.ImportPath) < 0 {
			t.Errorf("%s is in no layer", p.ImportPath)
		}
		for _, imported := range p.Imports {
			if under("safe-ipam")(imported) && layerOf(imported) <= layerOf(p.ImportPath) {
				t.Errorf("%s imports %s, which is not below it", p.ImportPath, imported)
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
	codes := regexp.MustCompile(`Code = "(.*)"`).FindAllStringSubmatch(read("internal/api/finding.go"), -1)
	if len(codes) == 0 {
		t.Fatal("no codes found")
	}
	for _, code := range codes {
		if !strings.Contains(read("docs/commands.md")+read("docs/choosing.md")+read("docs/agent.md"), "`"+code[1]+"`") {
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
