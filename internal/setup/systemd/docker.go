package systemd

import (
	"context"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A Unit is the service that runs a dockerd.
type Unit string

// UnitOf returns the service whose main process this is, if there is one. That of the snap has a name of its own.
func UnitOf(ctx context.Context, pid int) Unit {
	groups, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	for _, name := range []string{dockerUnit, path.Base(strings.TrimSpace(string(groups)))} {
		if pid != 0 && path.Ext(name) == ".service" && show(ctx, name, "MainPID") == strconv.Itoa(pid) {
			return Unit(name)
		}
	}
	return ""
}

// Dependents returns the other running services that systemd would restart with it.
func (u Unit) Dependents(ctx context.Context) []string {
	names := strings.Fields(show(ctx, string(u), "RequiredBy", "BoundBy", "ConsistsOf"))
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool {
		return path.Ext(name) != ".service" || name == AgentUnit || !isActive(ctx, name)
	})
}

// Restart restarts it, and returns once it is ready or has failed. systemd goes on with that if this process ends.
func (u Unit) Restart(ctx context.Context) error {
	// Docker's unit allows three starts in a minute, and its socket fails with it.
	_ = do(ctx, "reset-failed", string(u), strings.TrimSuffix(string(u), "service")+"socket")
	return do(ctx, "restart", string(u))
}
