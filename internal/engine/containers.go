package engine

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
)

func (e *Engine) containers(ctx context.Context) ([]container.Summary, error) {
	list, err := e.api.ContainerList(ctx, client.ContainerListOptions{All: true})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's containers: %w", err)
	}
	return list.Items, nil
}

// inspectEach inspects the wanted containers that still exist.
func (e *Engine) inspectEach(ctx context.Context, wanted func(container.Summary) bool, yield func(container.InspectResponse)) error {
	all, err := e.containers(ctx)
	for _, c := range slices.DeleteFunc(all, func(c container.Summary) bool { return !wanted(c) }) {
		result, err := e.api.ContainerInspect(ctx, c.ID, client.ContainerInspectOptions{})
		if err == nil {
			yield(result.Container)
		} else if !errdefs.IsNotFound(err) {
			return fmt.Errorf("inspecting container %.12s: %w", c.ID, err)
		}
	}
	return err
}

// Settle returns once the engine has finished every start, stop, connect and
// disconnect that is under way, however slow it is. It holds a container's lock from
// before it asks the plugin until it has recorded the answer, and inspecting the
// container waits for that lock.
func (e *Engine) Settle(ctx context.Context) error {
	return e.inspectEach(ctx, func(container.Summary) bool { return true }, func(container.InspectResponse) {})
}

// A Stranded container has a restart policy, and is down because its start failed.
// The engine does not try such a start again.
type Stranded struct {
	ID, Name string
	Created  time.Time
	HasRun   bool
	// Error is the engine's record of the failure.
	Error string
}

// Modes returns the network modes by which other containers share this one's network.
func (s Stranded) Modes() []string {
	return []string{"container:" + s.ID, "container:" + s.Name}
}

// Stranded returns such containers on the networks with these names, or with these modes.
func (e *Engine) Stranded(ctx context.Context, networks []string) (found []Stranded, _ error) {
	wanted := func(c container.Summary) bool {
		return !isUp(c.State) && slices.ContainsFunc(networks, func(name string) bool {
			return c.HostConfig.NetworkMode == name || c.NetworkSettings != nil && c.NetworkSettings.Networks[name] != nil
		})
	}
	err := e.inspectEach(ctx, wanted, func(c container.InspectResponse) {
		if c.State == nil || c.HostConfig == nil || c.State.Running || c.State.Error == "" || c.HostConfig.RestartPolicy.IsNone() {
			return
		}
		created, _ := time.Parse(time.RFC3339, c.Created)
		started, _ := time.Parse(time.RFC3339, c.State.StartedAt)
		found = append(found, Stranded{c.ID, strings.TrimPrefix(c.Name, "/"), created, !started.IsZero(), c.State.Error})
	})
	return found, err
}

func isUp(state container.ContainerState) bool {
	return state == container.StateRunning || state == container.StatePaused
}

// Start starts a container.
func (e *Engine) Start(ctx context.Context, id string) error {
	_, err := e.api.ContainerStart(ctx, id, client.ContainerStartOptions{})
	return err
}
