package install

import (
	"bytes"
	"context"
	"fmt"
	"os"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/systemd"
	"safe-ipam/ipam/codes"
)

// CanSupervise reports whether the agent can be a service beside this dockerd.
func CanSupervise(services systemd.Services, d dockerd.Daemon) bool {
	return services.RunsDocker(d.PID) && (systemd.Writable() || services.HasAgent())
}

// readServices asks systemd, unless its answer cannot matter: dockerd is elsewhere, or there is no service and this
// user could add none.
func (in *installer) readServices(ctx context.Context) (err error) {
	if _, local := in.localDaemon(); local && (os.Geteuid() == 0 || systemd.AgentIsInstalled()) {
		in.services, err = systemd.ReadServices(ctx)
	}
	if err != nil {
		return fmt.Errorf("%w; it cannot be told how Docker is run, so nothing was changed", err)
	}
	return nil
}

// agentDeployment returns how dockerd's agent is run, if there is an agent.
func (in *installer) agentDeployment() api.Deployment {
	if d, found := in.localDaemon(); found && in.services.RunsDocker(d.PID) && in.services.HasAgent() {
		return api.Service
	}
	return api.ManagedPlugin
}

// wantedDeployment returns how the agent is to be run. A managed agent stays so unless it is the guard.
func (in *installer) wantedDeployment(ctx context.Context) api.Deployment {
	if d, found := in.localDaemon(); !found || !CanSupervise(in.services, d) {
		return api.ManagedPlugin
	}
	managed, err := in.find(ctx, docker.AgentName)
	isNew := err == nil && managed == installation{}
	if in.services.HasAgent() || os.Geteuid() == 0 && (isNew || in.guardIsOn(ctx)) {
		return api.Service
	}
	return api.ManagedPlugin
}

// mayRunService refuses an upgrade that could replace only the driver.
func mayRunService(binary []byte) error {
	if program, _ := os.ReadFile(systemd.Program()); os.Geteuid() != 0 && !bytes.Equal(program, binary) {
		return codes.Refuse(codes.Declined, "the agent is the service %s, and replacing that takes root; run this with sudo",
			systemd.AgentUnit)
	}
	return nil
}

// runService makes the agent a service that runs this build, and moves the guard over if it is on.
func (in *installer) runService(ctx context.Context, agent spec, r *Result) error {
	r.Agent.Name = systemd.AgentUnit
	r.Agent.Grants = []string{"root's user id with five capabilities, and so the Engine API, which is as good as root"}
	if os.Geteuid() != 0 {
		return nil
	}
	action := Installed
	if in.services.HasAgent() {
		action = Replaced
	}
	if !in.services.AgentRuns(agent.binary) {
		in.Progress("starting " + systemd.AgentUnit)
	}
	changed, err := in.installService(ctx, agent.binary)
	if changed {
		r.Agent.Action = action
	}
	if err != nil {
		return err
	}
	if d, _ := in.localDaemon(); in.guardIsOn(ctx) {
		r.Guard = in.resume(ctx, d)
		return nil
	}
	return in.removeManagedAgent(ctx)
}

func (in *installer) installService(ctx context.Context, binary []byte) (changed bool, _ error) {
	managed, err := in.find(ctx, docker.AgentName)
	if err != nil {
		return false, err
	}
	service := systemd.Agent{Binary: binary, EngineSocket: in.engineSocket(), DataRoot: in.info.DockerRootDir}
	for _, p := range []*docker.Plugin{managed.backup, managed.current} {
		if p != nil {
			service.Inherited = p.Settings
		}
	}
	return service.Install(ctx)
}

// supervise readies the service to be the guard. One that is there keeps its build, which is the driver's.
func (in *installer) supervise(ctx context.Context) (changed bool, err error) {
	binary, err := os.ReadFile(systemd.Program())
	if err != nil || !in.services.HasAgent() {
		binary, err = os.ReadFile("/proc/self/exe")
	}
	if err == nil {
		changed, err = in.installService(ctx, binary)
	}
	if err != nil {
		return changed, err
	}
	more, err := systemd.Supervise(ctx)
	return changed || more, err
}

// upgradeService keeps the service and a managed driver at one build.
// It leaves alone a host that has no need of the service.
func (in *installer) upgradeService(ctx context.Context, driver, agent spec, r *Result) error {
	if in.wantedDeployment(ctx) != api.Service || !in.services.HasAgent() && !in.guardIsOn(ctx) {
		return nil
	}
	found, err := in.find(ctx, driver.name)
	if err == nil && found != (installation{}) {
		err = in.converge(ctx, driver, false, &r.Driver)
	}
	if err != nil {
		return err
	}
	return in.runService(ctx, agent, r)
}

// removeManagedAgent removes the one whose place the service has taken, unless dockerd still needs it.
func (in *installer) removeManagedAgent(ctx context.Context) error {
	if found, err := in.find(ctx, docker.AgentName); err != nil || found == (installation{}) || in.agentIsGuard(ctx) {
		return err
	}
	_, err := in.uninstall(ctx, docker.AgentName)
	return err
}

// removeAgent removes it in either form. A service stays if it looks after a driver that is one too.
func (in *installer) removeAgent(ctx context.Context) (Outcome, error) {
	outcome, err := in.uninstallAgent(ctx)
	if _, local := in.localDaemon(); err == nil && local && outcome.changed() {
		if err = steering.Sweep(); err != nil { // The agent of a protected host leaves its routes.
			err = fmt.Errorf("%w; run 'sudo safe-ipam unprotect'", err)
		}
	}
	return outcome, err
}

func (in *installer) uninstallAgent(ctx context.Context) (Outcome, error) {
	if in.agentDeployment() != api.Service || in.services.HasDriver() {
		return in.uninstall(ctx, docker.AgentName)
	}
	if os.Geteuid() != 0 {
		return Outcome{}, codes.Refuse(codes.Declined, "the agent is the service %s, and removing that takes root; run this with sudo",
			systemd.AgentUnit)
	}
	if _, err := in.uninstall(ctx, docker.AgentName); err != nil {
		return Outcome{}, err
	}
	return Outcome{Name: systemd.AgentUnit, Action: Removed}, systemd.RemoveAgent(ctx)
}
