package systemd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"safe-ipam/internal/systemd/fallback"
)

const (
	fallbackUnit = "docker-guard-fallback.socket"
	linkUnit     = "docker-guard.service"
)

// guardFiles lists the unit files that supervise the guard, each after all that it names.
func guardFiles() []string {
	return []string{
		"docker-guard-fallback@.service", fallbackUnit, dockerUnit + ".d/guard-fallback.conf", linkUnit, AgentUnit + ".d/guard.conf",
	}
}

// Supervise has the guard of the agent's service fail open, from now on and after each boot.
func Supervise(ctx context.Context) (changed bool, _ error) {
	agent, err := Unit(AgentUnit).status(ctx)
	if err != nil {
		return false, err
	}
	if !agent.hasWatchdog {
		return false, fmt.Errorf("%s has no watchdog, so nothing would end an agent that hangs; "+
			"remove what 'systemctl cat %s' shows to be yours, and run this again",
			agent.fragmentPath, AgentUnit)
	}
	for _, name := range guardFiles() {
		did, err := put(filepath.Join(adminDir, name), unitFile(name), 0o644)
		changed = changed || did
		if err != nil {
			return changed, err
		}
	}
	link, err := awaitLink(ctx)
	if err != nil || !changed && link.active && fallback.Ready() {
		return changed, err
	}
	if err := reloadAndRestart(ctx, fallbackUnit); err != nil {
		return true, err
	}
	// The agent may have dockerd's path itself, and the guard be in force already.
	// So the fallback answers there before the agent stops.
	if err := fallback.Link(fallback.Socket); err != nil {
		return true, err
	}
	if err := do(ctx, "restart", AgentUnit); err != nil {
		return true, err
	}
	return true, do(ctx, "start", linkUnit)
}

// awaitLink returns the status of the link's unit, once any start that the agent's own start has queued is over.
func awaitLink(ctx context.Context) (status, error) {
	link, err := Unit(linkUnit).status(ctx)
	if err != nil || !link.queued {
		return link, err
	}
	_ = do(ctx, "start", linkUnit) // The status shows a failure.
	return Unit(linkUnit).status(ctx)
}

// Unsupervise undoes Supervise, once dockerd does without the guard.
func Unsupervise(ctx context.Context) error {
	if changed, err := removeGuardFiles(adminDir, runtimeDir); !changed || err != nil {
		return err
	}
	if err := stop(ctx, linkUnit, fallbackUnit); err != nil {
		return err
	}
	_, err := remove(fallback.Path())
	err = errors.Join(err, do(ctx, "daemon-reload"))
	_ = do(ctx, "try-restart", AgentUnit) // It goes back to its usual socket, if it is there.
	return errors.Join(err, os.RemoveAll(fallback.Dir))
}

// UnsuperviseAtBoot is Unsupervise while the running dockerd still has the guard.
// It moves the units to where they last until a reboot.
func UnsuperviseAtBoot(ctx context.Context) error {
	if _, err := os.Stat(filepath.Join(adminDir, fallbackUnit)); err != nil {
		return nil
	}
	for _, name := range guardFiles() {
		if _, err := put(filepath.Join(runtimeDir, name), unitFile(name), 0o644); err != nil {
			return err
		}
	}
	_, err := removeGuardFiles(adminDir)
	return errors.Join(err, do(ctx, "daemon-reload"))
}

func removeGuardFiles(dirs ...string) (changed bool, _ error) {
	var paths []string
	for _, dir := range dirs {
		for _, name := range guardFiles() {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return remove(paths...)
}
