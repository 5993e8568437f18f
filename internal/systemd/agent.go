package systemd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	safeipam "safe-ipam"
	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
)

// AgentUnit is the name of the agent's service.
const AgentUnit = "safe-ipam-agent.service"

// StateDir is where it keeps its copy of the settings.
const StateDir = "/var/lib/safe-ipam-agent"

const (
	packagedProgram = "/usr/bin/safe-ipam"
	packagedUnit    = "/usr/lib/systemd/system/" + AgentUnit
	// localProgram and localUnit stand in where the package is not installed, or has another build.
	// The unit cannot be under /usr/local: systemd reads the units at boot before it has mounted that.
	localProgram = "/usr/local/libexec/safe-ipam/safe-ipam"
	localUnit    = adminDir + "/" + AgentUnit
	// localUnitHeader tells our localUnit from an administrator's, which is left alone.
	localUnitHeader = "# Written by 'safe-ipam install', and removed by 'uninstall'. To change it, run 'systemctl edit safe-ipam-agent'.\n"
	// misplacedUnit is where release 8ba3abb has put localUnit.
	misplacedUnit = "/usr/local/lib/systemd/system/" + AgentUnit

	environmentFile = "/etc/default/safe-ipam-agent"
	enabledLink     = adminDir + "/" + dockerUnit + ".wants/" + AgentUnit
	engineDropIn    = adminDir + "/" + AgentUnit + ".d/engine.conf"
	pluginDropIn    = dockerUnit + ".d/ipam-plugin.conf"
)

// AgentIsInstalled reports whether the files of the agent's service are there.
func AgentIsInstalled() bool {
	_, enabled := os.Lstat(enabledLink)
	_, installed := os.Lstat(adminDir + "/" + pluginDropIn)
	return enabled == nil || installed == nil
}

// AgentRuns reports whether the service is enabled, and runs this program.
func (s Services) AgentRuns(binary []byte) bool {
	_, enabled := os.Lstat(enabledLink)
	program, _ := os.ReadFile(Program())
	running, err := s.agent.program()
	runsBinary := errors.Is(err, os.ErrPermission) || bytes.Equal(running, binary) // Only root can tell.
	return enabled == nil && s.agent.active && bytes.Equal(program, binary) && runsBinary
}

// program returns the one that a unit's main process runs.
func (s status) program() ([]byte, error) {
	return os.ReadFile(fmt.Sprintf("/proc/%d/exe", s.mainPID))
}

// Writable reports whether root could install the service, as it cannot on an immutable system.
func Writable() bool {
	return unix.Access(adminDir, unix.W_OK) == nil && unix.Access("/usr/local", unix.W_OK) == nil
}

// Program returns the path of the service's program, if the program is there.
func Program() string {
	for _, path := range []string{localProgram, packagedProgram} {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

// An Agent is the service as it should be.
type Agent struct {
	Binary []byte
	// EngineSocket and DataRoot are dockerd's.
	EngineSocket, DataRoot string
	// Inherited holds the environment of the managed agent whose place it takes.
	Inherited settings.Raw
}

// Install makes the service so, and has it run now and before each start of dockerd.
// If a new program does not start, the one that ran before is put back.
func (a Agent) Install(ctx context.Context) (changed bool, _ error) {
	before, err := Unit(AgentUnit).status(ctx)
	if err != nil {
		return false, err
	}
	former, _ := before.program() // It need not be running.
	changed, err = a.write()
	if _, missing := os.Stat(enabledLink); err == nil && missing != nil {
		_ = os.Remove(enabledLink) // systemctl would keep a link to the unit's former place.
		changed = true
		err = do(ctx, "enable", "--no-reload", AgentUnit)
	}
	if err != nil {
		return changed, err
	}
	if !changed && bytes.Equal(former, a.Binary) {
		return false, nil
	}
	err = restartAgent(ctx)
	if err != nil && former != nil && !bytes.Equal(former, a.Binary) {
		a.Binary = former
		if _, undo := a.write(); undo == nil && restartAgent(ctx) == nil {
			return false, fmt.Errorf("%w; the agent that ran before runs again", err)
		}
	}
	return true, err
}

func restartAgent(ctx context.Context) error {
	if err := reloadAndRestart(ctx, AgentUnit); err != nil {
		return fmt.Errorf("the agent's service does not start: %w", err)
	}
	return nil
}

func (a Agent) write() (changed bool, failure error) {
	note := func(did bool, err error) {
		changed = changed || did
		failure = errors.Join(failure, err)
	}
	packaged, _ := os.ReadFile(packagedProgram)
	if _, err := os.Stat(packagedUnit); err == nil && bytes.Equal(packaged, a.Binary) {
		note(removeLocalCopy())
	} else {
		note(putLocalCopy(a.Binary))
	}
	if a.EngineSocket == "/run/docker.sock" {
		note(remove(engineDropIn))
	} else {
		note(put(engineDropIn, []byte("[Service]\nEnvironment="+quote("DOCKER_HOST=unix://"+a.EngineSocket)+"\n"), 0o644))
	}
	root := strings.ReplaceAll(quote(a.DataRoot), "$", "$$")
	note(put(adminDir+"/"+pluginDropIn, bytes.Replace(unitFile(pluginDropIn), []byte(`"/var/lib/docker"`), []byte(root), 1), 0o644))
	note(a.inherit())
	return changed, failure
}

// putLocalCopy installs a program as the agent's, with a unit that runs it.
func putLocalCopy(binary []byte) (changed bool, _ error) {
	changed, err := put(localProgram, binary, 0o755)
	if err != nil || hasAdministratorsUnit() {
		return changed, err
	}
	unit := localUnitHeader + strings.Replace(string(safeipam.AgentUnit), "="+packagedProgram, "="+localProgram, 1)
	written, err := put(localUnit, []byte(unit), 0o644)
	if err != nil {
		return true, err
	}
	removed, err := remove(misplacedUnit)
	return changed || written || removed, err
}

// removeLocalCopy undoes putLocalCopy.
func removeLocalCopy() (changed bool, _ error) {
	if hasAdministratorsUnit() {
		return remove(misplacedUnit, localProgram)
	}
	return remove(localUnit, misplacedUnit, localProgram)
}

// hasAdministratorsUnit reports whether someone else has written localUnit, or has masked it.
func hasAdministratorsUnit() bool {
	content, err := os.ReadFile(localUnit)
	return err == nil && !bytes.HasPrefix(content, []byte(localUnitHeader))
}

// inherit adds to the service's environment what the managed agent had in its own.
func (a Agent) inherit() (changed bool, _ error) {
	content, err := file.Read(environmentFile)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return false, err
	}
	for _, name := range settings.AgentNames() {
		value := a.Inherited[name]
		if line := fmt.Appendf(nil, "\n%s=%q\n", name, value); value != "" && !bytes.Contains(content, line) {
			content = append(content, line...)
			changed = true
		}
	}
	if !changed {
		return false, nil
	}
	return put(environmentFile, content, 0o644)
}

// RemoveAgent undoes Install, and deletes the service's copy of the settings. What the package has stays.
func RemoveAgent(ctx context.Context) error {
	if err := stop(ctx, AgentUnit); err != nil {
		return err
	}
	_, err := remove(enabledLink, engineDropIn, adminDir+"/"+pluginDropIn)
	_, copyErr := removeLocalCopy()
	return errors.Join(err, copyErr, os.RemoveAll(StateDir), do(ctx, "daemon-reload"))
}
