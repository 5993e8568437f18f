package test_test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/settings"
)

func TestPublicNamesAreDocumented(t *testing.T) {
	read := func(path string) string {
		b, err := os.ReadFile("../" + path)
		if err != nil {
			t.Fatal(err)
		}
		return string(b)
	}
	public, _, _ := strings.Cut(read("ipam/codes/codes.go"), "// The codes that only safe-ipam's own parts act on.")
	codes := regexp.MustCompile(`Code = "(.*)"`).FindAllStringSubmatch(public, -1)
	if len(codes) == 0 {
		t.Fatal("no codes found")
	}
	for _, code := range codes {
		if !strings.Contains(read("docs/commands.md")+read("docs/choosing.md")+read("docs/troubleshooting.md")+read("docs/monitoring.md"),
			"`"+code[1]+"`") {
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
