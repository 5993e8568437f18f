package docker

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"
)

// A Container is one as a restart of dockerd affects it.
type Container struct {
	ID, Name         string
	Created, Started time.Time
	// Running is true also while it is paused, or between two runs by its restart policy.
	Running, Paused bool
	ExitCode        int
	// AwaitsHealth says that its health check has yet to give a result.
	AwaitsHealth bool

	// AutoRemove says that dockerd deletes it when it stops, and Task that a Swarm replaces it.
	AutoRemove, Task bool
	// EndsWithClient says that its standard input is closed when its client loses it, as under 'docker run -i'.
	EndsWithClient bool
	// StopTimeout is how long it may take to stop.
	StopTimeout time.Duration
	// Shares holds the names or ids of the containers whose namespaces it has joined.
	// Links holds the names of its legacy links.
	Shares, Links []string
	// Binds holds the host's paths that it mounts, and Volumes the names of its volumes.
	Binds, Volumes []string
	Needs          Needs
}

// Is reports whether a name, or the start of an id, is the container's.
func (c Container) Is(reference string) bool {
	return reference == c.Name || len(reference) >= 12 && strings.HasPrefix(c.ID, reference)
}

// Containers are some of one dockerd's.
type Containers []Container

// Where returns the containers that are wanted.
func (all Containers) Where(wanted func(Container) bool) Containers {
	return slices.DeleteFunc(slices.Clone(all), func(c Container) bool { return !wanted(c) })
}

// Names returns their names.
func (all Containers) Names() (names []string) {
	for _, c := range all {
		names = append(names, c.Name)
	}
	return names
}

// IDs returns their ids.
func (all Containers) IDs() (ids []string) {
	for _, c := range all {
		ids = append(ids, c.ID)
	}
	return ids
}

// Running returns the containers that are, by name.
func (c *Client) Running(ctx context.Context) (Containers, error) {
	found, err := c.inspectContainers(ctx, func(ctr container.Summary) bool {
		return isUp(ctr.State) || ctr.State == container.StateRestarting
	})
	return found.Where(func(ctr Container) bool { return ctr.Running }), err
}

// Containers returns the containers with these ids that still exist, by name.
func (c *Client) Containers(ctx context.Context, ids []string) (Containers, error) {
	return c.inspectContainers(ctx, func(ctr container.Summary) bool { return slices.Contains(ids, ctr.ID) })
}

func (c *Client) inspectContainers(ctx context.Context, wanted func(container.Summary) bool) (found Containers, _ error) {
	err := c.inspectEach(ctx, wanted, func(ctr container.InspectResponse) {
		if !isGoing(ctr) {
			found = append(found, containerOf(ctr))
		}
	})
	slices.SortFunc(found, func(a, b Container) int { return cmp.Compare(a.Name, b.Name) })
	return found, err
}

// defaultStopTimeout is dockerd's, in seconds.
const defaultStopTimeout = 10

func containerOf(ctr container.InspectResponse) Container {
	state, config := ctr.State, ctr.HostConfig
	c := Container{
		ID:       ctr.ID,
		Name:     strings.TrimPrefix(ctr.Name, "/"),
		Running:  state.Running,
		Paused:   state.Paused,
		ExitCode: state.ExitCode,
		AwaitsHealth: state.Running && !state.Paused && !state.Restarting && state.Health != nil &&
			state.Health.Status == container.Starting,
		AutoRemove: config.AutoRemove,
		Task:       ctr.Config.Labels["com.docker.swarm.task.id"] != "",
		Needs:      needsOf(ctr),
	}
	c.EndsWithClient = ctr.Config.StdinOnce && !ctr.Config.Tty
	c.StopTimeout = time.Duration(*cmp.Or(ctr.Config.StopTimeout, new(defaultStopTimeout))) * time.Second
	c.Created, _ = time.Parse(time.RFC3339, ctr.Created)
	c.Started, _ = time.Parse(time.RFC3339, state.StartedAt)
	for _, mode := range []string{string(config.NetworkMode), string(config.PidMode), string(config.IpcMode)} {
		if other, shared := strings.CutPrefix(mode, "container:"); shared {
			c.Shares = append(c.Shares, other)
		}
	}
	for _, link := range config.Links {
		other, _, _ := strings.Cut(link, ":")
		c.Links = append(c.Links, path.Base(other))
	}
	for _, m := range ctr.Mounts {
		switch m.Type {
		case mount.TypeBind:
			c.Binds = append(c.Binds, m.Source)
		case mount.TypeVolume:
			c.Volumes = append(c.Volumes, m.Name)
		}
	}
	return c
}

// MountedVolumes returns the names of the local volumes that are mounts of their own, as of NFS.
func (c *Client) MountedVolumes(ctx context.Context) (names []string, _ error) {
	list, err := c.api.VolumeList(ctx, client.VolumeListOptions{})
	for _, v := range list.Items {
		if v.Driver == "local" && v.Options["device"] != "" {
			names = append(names, v.Name)
		}
	}
	return names, doing(err, "listing Docker's volumes")
}

// Start starts a container, unless it is running.
func (c *Client) Start(ctx context.Context, id string) error {
	_, err := c.api.ContainerStart(ctx, id, client.ContainerStartOptions{})
	return err
}

// Stop stops a container, unless it is gone.
func (c *Client) Stop(ctx context.Context, id string) error {
	if _, err := c.api.ContainerStop(ctx, id, client.ContainerStopOptions{}); !errdefs.IsNotFound(err) {
		return err
	}
	return nil
}

// Pause pauses a container.
func (c *Client) Pause(ctx context.Context, id string) error {
	_, err := c.api.ContainerPause(ctx, id, client.ContainerPauseOptions{})
	return err
}
