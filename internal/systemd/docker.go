package systemd

import (
	"context"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

// DockerSettings is DockerCommand also where systemd does not run, as in an image. There it goes by the usual files.
func DockerSettings(ctx context.Context) (command string, _ error) {
	if Booted() {
		docker, err := Unit(dockerUnit).status(ctx)
		return Services{docker: docker}.DockerCommand(), err
	}
	dropIns, _ := filepath.Glob(filepath.Join(adminDir, dockerUnit+".d", "*.conf"))
	for _, path := range append(dropIns, filepath.Join(adminDir, dockerUnit), "/etc/default/docker", "/etc/sysconfig/docker") {
		command += uncommented(path)
	}
	return command, nil
}

// A Service is the one in which a dockerd runs. The zero value stands for none.
type Service struct {
	Unit Unit
	// Indirect says that the main process is another program, which has started dockerd.
	Indirect bool
	// KillsShims says that a stop can end containerd's shims too, so that live-restore is not sure to keep any container.
	KillsShims bool
	// Dependents are the other running services that systemd would restart with it.
	Dependents []string
}

// ServiceOf returns the service of a running dockerd. The snap's has a name of its own.
func ServiceOf(ctx context.Context, pid int) (Service, error) {
	if !Booted() {
		return Service{}, nil
	}
	enclosing, err := enclosingService(pid)
	if err != nil {
		return Service{}, err
	}
	for _, unit := range slices.Compact([]Unit{dockerUnit, enclosing}) {
		if unit == "" {
			continue
		}
		s, err := unit.status(ctx)
		if err != nil {
			return Service{}, err
		}
		if s.mainPID == pid {
			dependents, err := activeServices(ctx, s.restartedWithIt)
			return Service{Unit: unit, KillsShims: !s.killsOnlyMain, Dependents: dependents}, err
		}
	}
	return Service{Unit: enclosing, Indirect: enclosing != ""}, nil
}

// enclosingService returns the one whose control group a process is in, if any.
func enclosingService(pid int) (Unit, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return "", err
	}
	groups, err := process.Cgroups()
	for _, group := range groups {
		isSystemds := group.HierarchyID == 0 || slices.Contains(group.Controllers, "name=systemd")
		if isSystemds && path.Ext(group.Path) == ".service" {
			return Unit(path.Base(group.Path)), nil
		}
	}
	return "", err
}

// activeServices returns the active services among some units, sorted, and without the agent's.
func activeServices(ctx context.Context, units []Unit) (names []string, _ error) {
	for _, unit := range slices.Compact(slices.Sorted(slices.Values(units))) {
		if path.Ext(string(unit)) != ".service" || unit == AgentUnit {
			continue
		}
		s, err := unit.status(ctx)
		if err != nil {
			return nil, err
		}
		if s.active {
			names = append(names, string(unit))
		}
	}
	return names, nil
}

// Restart restarts a service, and returns once it is ready or has failed.
// systemd goes on with the restart if this process ends.
func (u Unit) Restart(ctx context.Context) error {
	// Docker's unit allows three starts in a minute, and its socket fails with it. The socket need not exist.
	_ = do(ctx, "reset-failed", string(u), strings.TrimSuffix(string(u), "service")+"socket")
	return do(ctx, "restart", string(u))
}
