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
)

func systemctl(ctx context.Context, args ...string) (string, error) {
	output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("'systemctl %s' has failed: %s (%w)", strings.Join(args, " "), strings.Join(strings.Fields(string(output)), " "), err)
	}
	return strings.TrimSpace(string(output)), err
}

// do is systemctl for a change.
func do(ctx context.Context, args ...string) error {
	_, err := systemctl(ctx, args...)
	return err
}

// Booted reports whether systemd runs this machine.
func Booted() bool {
	_, err := os.Stat(runtimeDir)
	return err == nil
}

// show returns properties of a unit, or nothing where systemd does not run.
func show(ctx context.Context, unit string, properties ...string) string {
	if !Booted() {
		return ""
	}
	values, err := systemctl(ctx, "show", "--value", "--property="+strings.Join(properties, ","), unit)
	if err != nil {
		return ""
	}
	return values
}

func isActive(ctx context.Context, unit string) bool {
	return show(ctx, unit, "ActiveState") == "active"
}

// RunsDocker reports whether a process is the dockerd of docker.service.
func RunsDocker(ctx context.Context, pid int) bool {
	return pid != 0 && show(ctx, dockerUnit, "MainPID") == strconv.Itoa(pid)
}

// DockerRuns reports whether docker.service has a process.
func DockerRuns(ctx context.Context) bool {
	return show(ctx, dockerUnit, "MainPID") != "0"
}

// DockerCommand returns text that holds the arguments that docker.service would start dockerd with, among
// them those in its variables. It is empty if there is no such unit.
func DockerCommand(ctx context.Context) string {
	if show(ctx, dockerUnit, "LoadState") != "loaded" {
		return ""
	}
	command := show(ctx, dockerUnit, "ExecStart", "Environment")
	for entry := range strings.Lines(show(ctx, dockerUnit, "EnvironmentFiles")) {
		path, _, _ := strings.Cut(entry, " (")
		command += uncommented(path)
	}
	return command
}

// DockerSettings is DockerCommand also where systemd does not run, as in an image. There it goes by the usual files.
func DockerSettings(ctx context.Context) (command string) {
	if Booted() {
		return DockerCommand(ctx)
	}
	dropIns, _ := filepath.Glob(filepath.Join(adminDir, dockerUnit+".d", "*.conf"))
	for _, path := range append(dropIns, filepath.Join(adminDir, dockerUnit), "/etc/default/docker", "/etc/sysconfig/docker") {
		command += uncommented(path)
	}
	return command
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

// put gives a file this content, and reports whether that is a change.
func put(path string, content []byte, perm fs.FileMode) (changed bool, _ error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return false, nil
	}
	return true, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), file.Replace(path, content, perm))
}

// remove deletes files, and each one's directory if that is left empty and is a unit's or ours.
func remove(paths ...string) (changed bool, failure error) {
	for _, path := range paths {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			changed, failure = true, errors.Join(failure, err)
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
