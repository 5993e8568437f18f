package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// Root returns the top of the checkout.
func Root(t T) string {
	t.Helper()
	dir, err := os.Getwd()
	Must(t, err)
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	t.Fatalf("the lab must run inside the checkout")
	return ""
}

// builds holds a func() (string, error) for each kind of build, so that all
// tests of a process share one.
var builds sync.Map

func build(t T, kind string, env []string, flags ...string) string {
	t.Helper()
	root := Root(t)
	once, _ := builds.LoadOrStore(kind, sync.OnceValues(func() (string, error) {
		path := filepath.Join(root, "build", "lab", kind, "safe-ipam")
		cmd := exec.Command("go", slices.Concat([]string{"build", "-buildvcs=false", "-o", path}, flags, []string{"./cmd/safe-ipam"})...)
		cmd.Dir = root
		cmd.Env = append(os.Environ(), env...)
		if output, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("building safe-ipam: %w\n%s", err, strings.TrimSpace(string(output)))
		}
		return path, nil
	}))
	path, err := once.(func() (string, error))()
	Must(t, err)
	return path
}

// StaticBinary returns safe-ipam, built as for a release.
func StaticBinary(t T) string {
	t.Helper()
	return build(t, "static", []string{"CGO_ENABLED=0"}, "-trimpath", "-ldflags=-s -w")
}

// Binary returns safe-ipam, with the race detector if this process has it.
func Binary(t T) string {
	t.Helper()
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return build(t, "race", nil, "-race")
	}
	return StaticBinary(t)
}

// CopyFile copies a file, as an executable, and returns the copy's path.
func CopyFile(t T, from, to string) string {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(to), 0o755))
	// A file that this process has open for writing cannot be run while any of
	// its children is between fork and exec.
	if output, err := exec.Command("install", from, to).CombinedOutput(); err != nil {
		t.Fatalf("%s", output)
	}
	return to
}

// PluginDir returns a directory for docker plugin create.
func PluginDir(t T) string {
	t.Helper()
	dir := TempDir(t)
	CopyFile(t, StaticBinary(t), filepath.Join(dir, "rootfs", "safe-ipam"))
	CopyFile(t, filepath.Join(Root(t), "config.json"), filepath.Join(dir, "config.json"))
	return dir
}
