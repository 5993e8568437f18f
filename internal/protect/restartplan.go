package protect

import (
	"fmt"
	"slices"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/text"
)

// restartReasons are the changes that dockerd takes only when it starts.
type restartReasons struct {
	// live apply under live-restore too. Cold ones take a start with no container running.
	live, cold []string
}

func (r restartReasons) all() []string {
	return slices.Concat(r.live, r.cold)
}

func (r restartReasons) String() string {
	return strings.Join(r.all(), " and ")
}

// restartFacts say who may restart dockerd, and what a restart would cost.
// All but unstarted is known only if a restart is called for.
type restartFacts struct {
	// unstarted holds the containers that an unfinished restart has left down.
	unstarted docker.Containers

	service    systemd.Service
	supervisor dockerd.Supervisor
	version    dockerd.Version
	// replaced says that the program on the disk is another than the one that runs.
	replaced bool

	containers docker.Containers
	// leavesRunning says that this run of dockerd has live-restore, and restores that the next has it too.
	leavesRunning, restores bool
	// staleSockets holds the Engine API's, unless systemd keeps them open through a restart.
	staleSockets   []string
	mountedVolumes []string
}

// plan returns the step that restarts Docker, or that says why it waits.
// Command is the one that is running, such as "protect".
func (f restartFacts) plan(reasons restartReasons, mode RestartMode, command string) Step {
	if why := f.hindrance(reasons, mode, "'sudo safe-ipam "+command+" --restart'"); why != "" {
		when := "its next restart or a reboot"
		if reasons.cold != nil && f.leavesRunning {
			when = "a reboot, or its next start with no container running"
		}
		return step(restartDocker, Pending, "Docker takes %s at %s; %s", reasons, when, why)
	}
	stopping := f.stopping(reasons)
	s := step(restartDocker, Todo, "restart Docker for %s; %s", reasons, f.describe(stopping))
	s.reasons = reasons
	return s.with(f.effects(stopping)...).within(f.scope(reasons, stopping)...)
}

// hindrance says why Docker is not restarted now and what to do, unless it is restarted.
// Force is the command with --restart.
func (f restartFacts) hindrance(reasons restartReasons, mode RestartMode, force string) string {
	deleted := f.stopping(reasons).Where(func(c docker.Container) bool { return c.AutoRemove })
	switch {
	case f.service.Indirect:
		return fmt.Sprintf("%s runs it by way of another program, so restart it there when it suits you", f.service.Unit)
	case f.supervisor == dockerd.OpenRC:
		return "OpenRC runs it, so run 'sudo rc-service docker restart' when it suits you"
	case f.supervisor == dockerd.Container:
		return "its container would end with it, so restart that container when it suits you"
	case f.supervisor != dockerd.Unsupervised:
		return fmt.Sprintf("%s supervises it, so restart it there when it suits you", f.supervisor)
	case mode == Always && len(deleted) > 0:
		return fmt.Sprintf("a restart now would delete %s, started with --rm; run this again when no such container is running",
			strings.Join(deleted.Names(), ", "))
	case mode == Always:
		return ""
	case mode == Never:
		return fmt.Sprintf("--no-restart was given, and %s restarts it now", force)
	case len(f.containers) > 0:
		return fmt.Sprintf("it has %s, so only %s restarts it now", text.Count(len(f.containers), "running container"), force)
	case len(f.service.Dependents) > 0:
		return fmt.Sprintf("systemd would restart %s with it, so only %s restarts it now", strings.Join(f.service.Dependents, ", "), force)
	case f.service.Unit == "":
		return fmt.Sprintf("systemd does not run it, so only %s restarts it now, with the command line that it has", force)
	case f.replaced:
		return fmt.Sprintf("a restart would also bring in the newer dockerd on the disk, so only %s restarts it now", force)
	}
	return ""
}

// stopping returns the containers that do not keep their processes through a restart.
func (f restartFacts) stopping(reasons restartReasons) docker.Containers {
	carries := f.leavesRunning && f.restores && reasons.cold == nil && !f.service.KillsShims && !f.replaced
	if !carries {
		return f.containers
	}
	return withSharers(f.containers.Where(f.harmedByLiveRestore), f.containers)
}

// harmedByLiveRestore reports whether a container would come out of a live restart worse than out of a stop and a start.
func (f restartFacts) harmedByLiveRestore(c docker.Container) bool {
	holdsAny := func(own, others []string) bool {
		return slices.ContainsFunc(own, func(item string) bool { return slices.Contains(others, item) })
	}
	switch {
	case c.EndsWithClient, holdsAny(c.Binds, f.staleSockets):
		return true
	case c.Needs.HostGateway && !f.version.Before("28.0"): // It could join no network afterwards: https://github.com/moby/moby/issues/53089
		return true
	}
	// Until 24.0.8 the next dockerd deletes a running --rm container, and until 24.0.6 it unmounts a volume that is in use.
	// For the second, see https://github.com/moby/moby/pull/45754.
	isOld := f.version == "" || f.version.Before("25.0")
	return isOld && (c.AutoRemove || holdsAny(c.Volumes, f.mountedVolumes))
}

func (f restartFacts) describe(stopping docker.Containers) string {
	carried := len(f.containers) - len(stopping)
	var parts []string
	if len(stopping) > 0 {
		parts = append(parts,
			fmt.Sprintf("that stops %s for a moment: %s", text.Count(len(stopping), "container"), strings.Join(stopping.Names(), ", ")))
	}
	if carried > 0 {
		parts = append(parts, fmt.Sprintf("Docker's own live-restore keeps %s running", text.Count(carried, "container")))
	}
	if parts == nil {
		return "no container is running"
	}
	return strings.Join(parts, "; ")
}

func (f restartFacts) effects(stopping docker.Containers) (effects []string) {
	if len(f.service.Dependents) > 0 {
		effects = append(effects, fmt.Sprintf("systemd restarts %s with it", strings.Join(f.service.Dependents, ", ")))
	}
	if f.replaced {
		effects = append(effects, "dockerd has been replaced on the disk since it started, so this restart also upgrades Docker")
	}
	if len(f.containers) > 0 {
		effects = append(effects, "a 'docker run', 'exec' or 'compose up' that is attached to a container loses it")
	}
	if len(stopping) < len(f.containers) {
		effects = append(effects, "containers that keep running cannot resolve each other's names while dockerd is away")
	}
	for _, c := range stopping {
		if c.Paused {
			effects = append(effects, fmt.Sprintf("container %s is paused, and loses what it has in memory; it is paused again", c.Name))
		}
		if c.Needs.RandomPorts {
			effects = append(effects, fmt.Sprintf("container %s leaves the choice of a port to Docker, which chooses anew", c.Name))
		}
	}
	return effects
}

func (f restartFacts) scope(reasons restartReasons, stopping docker.Containers) []string {
	scope := slices.Concat(reasons.all(), f.service.Dependents, stopping.IDs())
	if len(f.containers) > 0 {
		scope = append(scope, "while containers run")
	}
	if f.replaced {
		scope = append(scope, "with an upgrade")
	}
	return scope
}
