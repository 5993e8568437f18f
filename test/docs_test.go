package test_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

// read returns a file of the repository.
func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("..", path))
	lab.Must(t, err)
	return string(content)
}

func TestEachCodeIsInTheManual(t *testing.T) {
	public, _, _ := strings.Cut(read(t, "ipam/codes/codes.go"), "// The codes that only safe-ipam's own parts act on.")
	codes := regexp.MustCompile(`Code = "(.*)"`).FindAllStringSubmatch(public, -1)
	if len(codes) == 0 {
		t.Fatal("no codes found")
	}
	var manual string
	for _, page := range []string{"commands", "settings", "troubleshooting", "monitoring"} {
		manual += read(t, "docs/"+page+".md")
	}
	for _, code := range codes {
		if !strings.Contains(manual, "`"+code[1]+"`") {
			t.Errorf("the manual lacks %s", code[1])
		}
	}
}

func TestEachSettingIsListed(t *testing.T) {
	for _, name := range settings.AllNames() {
		defaults := "packaging/agent-default"
		if slices.Contains(settings.Names(), name) {
			defaults = "packaging/default"
		}
		for _, path := range []string{"docs/settings.md", defaults, "Makefile"} {
			if !strings.Contains(read(t, path), string(name)) {
				t.Errorf("%s lacks %s", path, name)
			}
		}
	}
}

// pages returns the paths of all Markdown files.
func pages(t *testing.T) (paths []string) {
	lab.Must(t, fs.WalkDir(os.DirFS(".."), ".", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

// anchors returns the names by which a link can lead to the headings of a page.
func anchors(page string) (names []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(words, " ", "-"))
	}
	return names
}

func TestEachLinkLeadsSomewhere(t *testing.T) {
	localLink := regexp.MustCompile(`\]\(([^:#)]*)#?([^:)]*)\)`)
	checked := 0
	for _, page := range pages(t) {
		for _, link := range localLink.FindAllStringSubmatch(read(t, page), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			content := read(t, target)
			if anchor != "" && !slices.Contains(anchors(content), anchor) {
				t.Errorf("%s links to %s, which has no heading %s", page, target, anchor)
			}
			checked++
		}
	}
	if checked == 0 {
		t.Error("no links found")
	}
}
