package systemd

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// A Unit is the name of one.
type Unit string

// A status is what systemd says of a unit. One that does not exist is not loaded, and has no process.
type status struct {
	loaded, active bool
	mainPID        int
	// queued says that a start or a stop is waiting or under way.
	queued       bool
	fragmentPath string
	hasWatchdog  bool
	// killsOnlyMain says that a stop spares all of the unit's processes but the main one.
	killsOnlyMain bool
	// restartedWithIt holds the units that a restart takes along, if they are active.
	restartedWithIt []Unit
	// command holds ExecStart and Environment, as systemctl prints them.
	command          string
	environmentFiles []string
}

const statusProperties = "LoadState,ActiveState,MainPID,Job,FragmentPath,WatchdogUSec,KillMode," +
	"RequiredBy,BoundBy,ConsistsOf,ExecStart,Environment,EnvironmentFiles"

// status asks systemd. Where that does not run, no unit exists.
func (u Unit) status(ctx context.Context) (status, error) {
	if !Booted() {
		return status{}, nil
	}
	// The flag --value would be simpler, but systemd has it only from version 230.
	output, err := systemctl(ctx, "show", "--property="+statusProperties, string(u))
	if err != nil {
		return status{}, err
	}
	s, answered := parseStatus(output)
	if !answered {
		return status{}, fmt.Errorf("'systemctl show %s' does not say whether that unit exists", u)
	}
	return s, nil
}

func parseStatus(output string) (s status, answered bool) {
	for line := range strings.Lines(output) {
		switch property, value, _ := strings.Cut(strings.TrimSpace(line), "="); property {
		case "LoadState":
			s.loaded = value == "loaded"
			answered = true
		case "ActiveState":
			s.active = value == "active"
		case "MainPID":
			s.mainPID, _ = strconv.Atoi(value)
		case "Job":
			s.queued = value != "" && value != "0"
		case "FragmentPath":
			s.fragmentPath = value
		case "WatchdogUSec":
			s.hasWatchdog = value != "0"
		case "KillMode":
			s.killsOnlyMain = value == "process" || value == "none"
		case "RequiredBy", "BoundBy", "ConsistsOf":
			for name := range strings.FieldsSeq(value) {
				s.restartedWithIt = append(s.restartedWithIt, Unit(name))
			}
		case "ExecStart", "Environment":
			s.command += value + "\n"
		case "EnvironmentFiles", "EnvironmentFile": // The second is how older releases print it.
			path, _, _ := strings.Cut(value, " (")
			s.environmentFiles = append(s.environmentFiles, path)
		}
	}
	return s, answered
}

// Services holds the state of Docker's services and safe-ipam's, as of one moment.
// The zero value is that of a machine without systemd.
type Services struct {
	docker, agent, driver status
}

// ReadServices asks systemd.
func ReadServices(ctx context.Context) (s Services, err error) {
	if s.docker, err = Unit(dockerUnit).status(ctx); err != nil {
		return Services{}, err
	}
	if s.agent, err = Unit(AgentUnit).status(ctx); err != nil {
		return Services{}, err
	}
	s.driver, err = Unit(driverUnit).status(ctx)
	return s, err
}

// RunsDocker reports whether a process is the dockerd of docker.service.
func (s Services) RunsDocker(pid int) bool {
	return pid != 0 && s.docker.mainPID == pid
}

// DockerRuns reports whether docker.service has a process.
func (s Services) DockerRuns() bool {
	return s.docker.mainPID != 0
}

// DockerCommand returns text that holds the arguments that docker.service would start dockerd with, among
// them the arguments in its variables. It is empty if there is no such unit.
func (s Services) DockerCommand() string {
	if !s.docker.loaded {
		return ""
	}
	command := s.docker.command
	for _, path := range s.docker.environmentFiles {
		command += uncommented(path)
	}
	return command
}

// HasAgent reports whether the agent is a service here, in whatever state.
func (s Services) HasAgent() bool {
	return AgentIsInstalled() || s.agent.active
}

// HasDriver reports whether the driver runs as a service.
func (s Services) HasDriver() bool {
	return s.driver.active
}
