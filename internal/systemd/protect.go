package systemd

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

const (
	protectUnit = "safe-ipam-protect.service"
	protectLink = adminDir + "/" + dockerUnit + ".wants/" + protectUnit
)

// CanDefer reports whether systemd runs this machine, or will once it is booted, and a unit can be added.
func CanDefer() bool {
	first, _ := filepath.EvalSymlinks("/sbin/init")
	return (Booted() || filepath.Base(first) == "systemd") && Writable()
}

// IsDeferred reports whether Defer has done its work.
func IsDeferred() bool {
	_, err := os.Stat(protectLink)
	return err == nil
}

// Defer has this program run its protect command again once Docker has started. It works in an image that is not booted.
func Defer(ctx context.Context, flags []string) error {
	binary, err := os.ReadFile("/proc/self/exe")
	program := packagedProgram
	if packaged, _ := os.ReadFile(program); err == nil && !bytes.Equal(packaged, binary) {
		program = localProgram
		_, err = put(program, binary, 0o755)
	}
	command := program + " protect --yes"
	for _, flag := range flags {
		command += " " + strings.ReplaceAll(quote(flag), "$", "$$")
	}
	if err == nil {
		_, err = put(adminDir+"/"+protectUnit, bytes.Replace(unitFile(protectUnit), []byte("COMMAND"), []byte(command), 1), 0o644)
	}
	if err == nil && !IsDeferred() {
		err = errors.Join(os.MkdirAll(filepath.Dir(protectLink), 0o755), os.Symlink(adminDir+"/"+protectUnit, protectLink))
	}
	if err != nil || !Booted() {
		return err
	}
	if err := do(ctx, "daemon-reload"); err != nil {
		return err
	}
	docker, err := Unit(dockerUnit).status(ctx)
	if docker.queued { // A start that is queued, as early in a boot, takes no new unit along.
		return do(ctx, "start", "--no-block", protectUnit)
	}
	return err
}

// Undefer undoes Defer. It may be called by the unit's own process.
func Undefer(ctx context.Context) error {
	if _, err := os.Lstat(adminDir + "/" + protectUnit); err != nil {
		return nil
	}
	services, err := ReadServices(ctx)
	if err != nil {
		return err
	}
	if _, err := remove(protectLink, adminDir+"/"+protectUnit); err != nil {
		return err
	}
	_ = os.Remove(filepath.Dir(protectLink)) // It stays if it holds other links.
	if !services.HasAgent() {
		_, err = remove(localProgram)
	}
	if Booted() {
		err = errors.Join(err, do(ctx, "daemon-reload"))
	}
	return err
}
