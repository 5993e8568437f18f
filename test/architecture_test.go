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

	"safe-ipam/test/lab"
)

// A goPackage is one of the program's. The paths of the program's own packages are short, as in the layout.
type goPackage struct {
	ImportPath    string
	Imports, Deps []string
}

// root is the short path of the package that embeds the shipped files.
const root = "safe-ipam"

func packages(t *testing.T) (all []goPackage) {
	output, err := exec.Command("go", "list", "-buildvcs=false", "-deps", "-json=ImportPath,Imports,Deps", "safe-ipam/cmd/...").Output()
	lab.Must(t, err)
	shortened := strings.NewReplacer(`"safe-ipam/internal/`, `"./`, `"safe-ipam/`, `"./`, `"safe-ipam"`, `"./`+root+`"`).
		Replace(string(output))
	for decoder := json.NewDecoder(strings.NewReader(shortened)); decoder.More(); {
		var p goPackage
		lab.Must(t, decoder.Decode(&p))
		if isOwn(p.ImportPath) {
			all = append(all, p)
		}
	}
	return all
}

func isOwn(path string) bool { return strings.HasPrefix(path, "./") }

// family returns the first element of a short path. A package's children stand in its row.
func family(path string) string {
	return strings.Split(path, "/")[1]
}

func under(prefix string) func(string) bool {
	return func(path string) bool { return path == prefix || strings.HasPrefix(path, prefix+"/") }
}

// layout returns the row of each family, from the table in CONTRIBUTING.md. The top row is 0.
func layout(t *testing.T) map[string]int {
	page, err := os.ReadFile("../CONTRIBUTING.md")
	lab.Must(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Layout\n")
	section, _, _ = strings.Cut(section, "\n#")
	rows := map[string]int{}
	for row, line := range regexp.MustCompile("(?m)^\\| (\\[?`.*?) \\|").FindAllStringSubmatch(section, -1) {
		for _, name := range regexp.MustCompile("`([a-z-]+)").FindAllStringSubmatch(line[1], -1) {
			rows[name[1]] = row
		}
	}
	return rows
}

func TestEachRowImportsOnlyRowsBelow(t *testing.T) {
	rows := layout(t)
	for _, p := range packages(t) {
		own := family(p.ImportPath)
		if _, placed := rows[own]; !placed {
			t.Errorf("%s has no row in the layout", p.ImportPath)
		}
		for _, path := range p.Imports {
			if isOwn(path) && family(path) != own && rows[family(path)] <= rows[own] {
				t.Errorf("%s imports %s, which is not in a row below it", p.ImportPath, path)
			}
		}
	}
}

// CONTRIBUTING.md gives the reasons.
func TestWhatNoPathLeadsTo(t *testing.T) {
	const logger, netlink = "github.com/sirupsen/logrus", "github.com/vishvananda/netlink"
	all := packages(t)
	for from, banned := range map[string][]string{
		"./ipam":   {"net/http", netlink, "go.etcd.io/bbolt", logger},
		"./routes": {"net/http", logger},
		"./plugin": {"github.com/moby/moby", "os/exec"},
		"./agent":  {"./install"},
	} {
		i := slices.IndexFunc(all, func(p goPackage) bool { return p.ImportPath == from })
		if i < 0 {
			t.Fatalf("there is no package %s", from)
		}
		for _, ban := range banned {
			if slices.ContainsFunc(all[i].Deps, under(ban)) {
				t.Errorf("%s depends on %s", from, ban)
			}
		}
	}
}
