// Package systemd makes the agent a service of this machine, and has the guard supervised.
// Each step may be interrupted, and is finished by taking it again.
package systemd

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/file"
)

// The units that keep Docker going are named for it, and not for safe-ipam. They must outlast
// someone's removal of all that has our name, since daemon.json and the plugin do.
//
//go:embed units
var units embed.FS

const (
	adminDir   = "/etc/systemd/system"
	runtimeDir = "/run/systemd/system"

	dockerUnit = "docker.service"
	driverUnit = "safe-ipam.service"
)

// systemctl returns the standard output of a call.
func systemctl(ctx context.Context, args ...string) (string, error) {
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, "systemctl", args...)
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		operands := slices.DeleteFunc(slices.Clone(args), func(arg string) bool { return strings.HasPrefix(arg, "--") })
		return "", fmt.Errorf("'systemctl %s' has failed: %s (%w)", strings.Join(operands, " "),
			strings.Join(strings.Fields(complaint.String()), " "), err)
	}
	return string(output), nil
}

// do is systemctl for a change.
func do(ctx context.Context, args ...string) error {
	_, err := systemctl(ctx, args...)
	return err
}

// reloadAndRestart restarts a unit whose files have changed.
func reloadAndRestart(ctx context.Context, unit string) error {
	if err := do(ctx, "daemon-reload"); err != nil {
		return err
	}
	return do(ctx, "restart", unit)
}

// stop stops units. It is no failure that one does not exist, unless it is still running.
func stop(ctx context.Context, units ...Unit) error {
	for _, unit := range units {
		failure := do(ctx, "stop", string(unit))
		if failure == nil {
			continue
		}
		if s, err := unit.status(ctx); err != nil || s.active {
			return failure
		}
	}
	return nil
}

// Booted reports whether systemd runs this machine. In a chroot, as in the build of an image, systemctl ignores it.
func Booted() bool {
	if _, err := os.Stat(runtimeDir); err != nil {
		return false
	}
	ours, _ := os.Stat("/")
	systemds, err := os.Stat("/proc/1/root") // Only root may look, and only root builds images.
	return err != nil || os.SameFile(ours, systemds)
}

// uncommented returns the lines of a file that count. It need not exist.
func uncommented(path string) (lines string) {
	content, _ := file.Read(path)
	for line := range strings.Lines(string(content)) {
		if !strings.HasPrefix(strings.TrimSpace(line), "#") {
			lines += "\n" + line
		}
	}
	return lines
}

// put gives a file this content, and reports whether the file has changed.
func put(path string, content []byte, perm fs.FileMode) (changed bool, _ error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return false, nil
	}
	return true, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), file.Replace(path, content, perm))
}

// remove deletes files, and each one's directory if it is left empty and is a unit's or ours.
func remove(paths ...string) (changed bool, failure error) {
	for _, path := range paths {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			changed = true
			failure = errors.Join(failure, err)
		}
		if dir := filepath.Dir(path); filepath.Ext(dir) == ".d" || filepath.Base(dir) == "safe-ipam" {
			_ = os.Remove(dir)
		}
	}
	return changed, failure
}

func unitFile(name string) []byte {
	content, _ := units.ReadFile("units/" + name) // The names are constants.
	return content
}

// quote makes one word of a unit file.
func quote(s string) string {
	return strings.ReplaceAll(strconv.Quote(s), "%", "%%")
}
