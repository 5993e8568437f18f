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
	// These stand in where the .deb is not installed, or has another build. An administrator's unit still overrules both.
	localProgram = "/usr/local/libexec/safe-ipam/safe-ipam"
	localUnit    = "/usr/local/lib/systemd/system/" + AgentUnit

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
	return enabled == nil && s.agent.active && bytes.Equal(program, binary) && (errors.Is(err, os.ErrPermission) || bytes.Equal(running, binary))
}

// program returns the one that a unit's main process runs.
func (s status) program() ([]byte, error) {
	return os.ReadFile(fmt.Sprintf("/proc/%d/exe", s.mainPID))
}

// Writable reports whether root could install the service, as it cannot on an immutable system.
func Writable() bool {
	return unix.Access(adminDir, unix.W_OK) == nil && unix.Access("/usr/local", unix.W_OK) == nil
}

// Program returns the path of the service's program, if that is there.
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
	if _, missing := os.Lstat(enabledLink); err == nil && (changed || missing != nil) {
		changed, err = true, do(ctx, "enable", "--no-reload", AgentUnit)
	}
	if err != nil {
		return changed, err
	}
	if !changed && bytes.Equal(former, a.Binary) {
		return false, nil
	}
	if err = restartAgent(ctx); err != nil && former != nil && !bytes.Equal(former, a.Binary) {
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
	note := func(did bool, err error) { changed, failure = changed || did, errors.Join(failure, err) }
	packaged, _ := os.ReadFile(packagedProgram)
	if _, err := os.Stat(packagedUnit); err == nil && bytes.Equal(packaged, a.Binary) {
		note(remove(localUnit, localProgram))
	} else if note(put(localProgram, a.Binary, 0o755)); failure == nil {
		note(put(localUnit, bytes.Replace(safeipam.AgentUnit, []byte("="+packagedProgram), []byte("="+localProgram), 1), 0o644))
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

// inherit adds to the service's environment what the managed agent had in its own.
func (a Agent) inherit() (changed bool, _ error) {
	content, err := file.Read(environmentFile)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return false, err
	}
	for _, name := range settings.AgentNames() {
		value := a.Inherited[name]
		if line := fmt.Appendf(nil, "\n%s=%q\n", name, value); value != "" && !bytes.Contains(content, line) {
			content, changed = append(content, line...), true
		}
	}
	if !changed {
		return false, nil
	}
	return put(environmentFile, content, 0o644)
}

// RemoveAgent undoes Install, and deletes the service's copy of the settings. What the .deb has stays.
func RemoveAgent(ctx context.Context) error {
	if err := stop(ctx, AgentUnit); err != nil {
		return err
	}
	_, err := remove(enabledLink, localUnit, localProgram, engineDropIn, adminDir+"/"+pluginDropIn)
	return errors.Join(err, os.RemoveAll(StateDir), do(ctx, "daemon-reload"))
}
