package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/client"
	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/overlay"
)

// SwarmRecords returns what a Swarm holds of the driver that has these names, in these networks.
func (c *Client) SwarmRecords(ctx context.Context, networks Networks, drivers []string) (*overlay.Swarm, error) {
	info, err := c.Info(ctx)
	if problem := info.SwarmProblem(); err != nil || problem != "" {
		return nil, cmp.Or(err, errors.New(problem))
	}
	records := &overlay.Swarm{}
	if info.Swarm.ControlAvailable {
		result, err := c.api.NodeInspect(ctx, info.Swarm.NodeID, client.NodeInspectOptions{})
		if err != nil {
			return nil, err
		}
		records.Leader = result.Node.ManagerStatus != nil && result.Node.ManagerStatus.Leader
	}
	networks = networks.Where(func(n Network) bool { return n.Global() && n.IPAMDriver() != BuiltInDriver })
	if !records.Leader || len(networks) == 0 {
		return records, nil
	}
	uses, err := c.overlayUses(ctx)
	if err != nil {
		return nil, err
	}
	budget := 20_000 // ranges, so that the request stays within the driver's limit
	for _, n := range networks {
		use := uses[n.ID]
		for _, s := range n.granted {
			o := overlay.Network{
				Network: n.Name,
				Subnet:  s.Subnet.Masked(),
				Range:   s.IPRange,
				Nodes:   info.Swarm.Nodes,
				Unsure:  !slices.Contains(drivers, n.IPAMDriver()),
			}
			if !n.Ingress { // That one is on every node.
				o.Nodes = len(use.nodes)
				o.Joined = use.joined()
			}
			o.Doubled = use.doubled(o.Subnet)
			if inUse := cidr.SetOf(use.addresses...).Take(o.Subnet).Prefixes(); len(inUse) > budget {
				o.Partial = true
			} else {
				o.InUse = inUse
				budget -= len(inUse)
			}
			records.Overlays = append(records.Overlays, o)
		}
	}
	return records, nil
}

// An overlayUse is what services and tasks have of one network.
type overlayUse struct {
	addresses []netip.Prefix
	// nodes has the nodes with a task, and since when one has been running there, if any is.
	nodes map[string]time.Time
}

// joined returns a time by which all those nodes had an address of their own, as a
// task needs in order to run.
func (u overlayUse) joined() (latest time.Time) {
	for _, since := range u.nodes {
		if since.IsZero() {
			return since
		}
		if since.After(latest) {
			latest = since
		}
	}
	return latest
}

func (u overlayUse) doubled(subnet netip.Prefix) (doubled []netip.Addr) {
	users := map[netip.Prefix]int{}
	for _, p := range u.addresses {
		users[p]++
		if users[p] == 2 && subnet.Contains(p.Addr()) {
			doubled = append(doubled, p.Addr())
		}
	}
	return doubled
}

func (u overlayUse) with(addresses ...netip.Prefix) overlayUse {
	for _, p := range addresses {
		u.addresses = append(u.addresses, cidr.Single(p.Addr()))
	}
	return u
}

func (u overlayUse) withTask(t swarm.Task) overlayUse {
	if t.NodeID == "" {
		return u
	}
	if u.nodes == nil {
		u.nodes = map[string]time.Time{}
	}
	since := u.nodes[t.NodeID]
	if began := lastChange(t); t.Status.State == swarm.TaskStateRunning && (since.IsZero() || began.Before(since)) {
		since = began
	}
	u.nodes[t.NodeID] = since
	return u
}

// lastChange returns when a task reached its state. The time is by its node's clock, unless the clock is
// plainly wrong. The leader's own stamp moves on whenever the node reconnects, as after an upgrade.
func lastChange(t swarm.Task) time.Time {
	if at := t.Status.Timestamp; at.After(t.CreatedAt) && at.Before(t.UpdatedAt) {
		return at
	}
	return t.UpdatedAt
}

// overlayUses returns the uses by the network's id.
func (c *Client) overlayUses(ctx context.Context) (map[string]overlayUse, error) {
	services, err := c.api.ServiceList(ctx, client.ServiceListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing the Swarm's services: %w", err)
	}
	// A plain container on an overlay has a task too, which is listed only if it is asked for.
	tasks, err := c.api.TaskList(ctx, client.TaskListOptions{Filters: client.Filters{}.Add("runtime", "", "container", "attachment")})
	if err != nil {
		return nil, fmt.Errorf("listing the Swarm's tasks: %w", err)
	}
	uses := map[string]overlayUse{}
	for _, s := range services.Items {
		for _, vip := range s.Endpoint.VirtualIPs {
			uses[vip.NetworkID] = uses[vip.NetworkID].with(vip.Addr)
		}
	}
	ended := []swarm.TaskState{
		swarm.TaskStateComplete, swarm.TaskStateShutdown, swarm.TaskStateFailed, swarm.TaskStateRejected, swarm.TaskStateRemove,
		swarm.TaskStateOrphaned,
	}
	for _, t := range tasks.Items {
		for _, a := range t.NetworksAttachments {
			if !slices.Contains(ended, t.Status.State) {
				uses[a.Network.ID] = uses[a.Network.ID].with(a.Addresses...).withTask(t)
			}
		}
	}
	return uses, nil
}

// RetryAllocations has a Swarm's leader try again whatever it could not allocate. It does so by itself only
// after five minutes, or when something is freed. So this makes and removes a network that has no subnet.
// The leader takes changes in order, so all earlier ones are done once it has come to that network.
func (c *Client) RetryAllocations(ctx context.Context) error {
	const (
		patience = time.Minute
		pause    = 100 * time.Millisecond
	)
	const name = "safe-ipam-nudge" // Users see this name, and the manual gives it.
	nudge := Network{ID: name, Name: name}
	_ = c.RemoveNetwork(ctx, nudge) // One may be left from a kill. If it stays, the create says so.
	_, err := c.api.NetworkCreate(ctx, name, client.NetworkCreateOptions{Driver: "bridge", Scope: "swarm"})
	if err == nil {
		err = retry.Do(ctx, retry.WithMaxDuration(patience, retry.NewConstant(pause)), func(ctx context.Context) error {
			n, err := c.InspectNetwork(ctx, name)
			if err == nil && n.Unallocated() {
				err = retry.RetryableError(errors.New("the leader is busy"))
			}
			return err
		})
		err = errors.Join(err, c.RemoveNetwork(context.WithoutCancel(ctx), nudge))
	}
	return doing(err, "having the Swarm try its allocations again")
}

// ReplayNodes has the leader ask its driver for each node's own addresses, where it has not yet. It
// does so whenever a node's record is written, so this writes each again as it is.
func (c *Client) ReplayNodes(ctx context.Context) error {
	nodes, err := c.api.NodeList(ctx, client.NodeListOptions{})
	for _, n := range nodes.Items {
		if _, failure := c.api.NodeUpdate(ctx, n.ID,
			client.NodeUpdateOptions{Version: n.Version, Spec: n.Spec}); !errdefs.IsNotFound(failure) {
			err = errors.Join(err, failure)
		}
	}
	if err != nil {
		return doing(err, "having the Swarm replay its nodes' addresses")
	}
	return c.RetryAllocations(ctx)
}
