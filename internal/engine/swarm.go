package engine

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/client"
)

// StackLabel names the stack that a network belongs to.
const StackLabel = "com.docker.stack.namespace"

// A Membership is an engine's place in a Swarm. The zero value is that of one that is in none.
type Membership struct {
	// Manager is its node's id, if it is one.
	Manager string
	// Pools are those of Swarm's own IPAM driver. Only a manager knows them.
	Pools []netip.Prefix
	// Nodes is how many the Swarm has, likewise.
	Nodes int
	// Problem says why the Swarm's records cannot be read just now, if they cannot.
	Problem string
}

func membershipOf(info swarm.Info) (m Membership) {
	switch state := info.LocalNodeState; {
	case info.Error != "":
		m.Problem = info.Error
	case state != "" && state != swarm.LocalNodeStateInactive && state != swarm.LocalNodeStateActive:
		m.Problem = "this node is " + string(state)
	case info.ControlAvailable && info.Cluster != nil:
		m.Manager, m.Pools, m.Nodes = info.NodeID, SwarmPools(info.Cluster.DefaultAddrPool), info.Nodes
	case info.ControlAvailable:
		m.Problem = "the leader does not answer"
	}
	return m
}

// SwarmPools returns the pools of a Swarm that was given these.
func SwarmPools(given []netip.Prefix) []netip.Prefix {
	if len(given) == 0 {
		return []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
	}
	return given
}

// leads reports whether the engine is a Swarm's leader. It fails if that cannot be known.
func (e *Engine) leads(ctx context.Context, m Membership) (bool, error) {
	if m.Problem != "" {
		return false, fmt.Errorf("asking the Swarm: %s", m.Problem)
	}
	if m.Manager == "" {
		return false, nil
	}
	result, err := e.api.NodeInspect(ctx, m.Manager, client.NodeInspectOptions{})
	return err == nil && result.Node.ManagerStatus != nil && result.Node.ManagerStatus.Leader, err
}

// Nudge has a Swarm's leader try again whatever it could not allocate. It does so by itself only
// after five minutes, or when something is freed. So this makes and removes a network that has no subnet.
func (e *Engine) Nudge(ctx context.Context) error {
	const name = "safe-ipam-nudge"
	_, err := e.api.NetworkCreate(ctx, name, client.NetworkCreateOptions{Driver: "bridge", Scope: "swarm"})
	if err == nil || errdefs.IsConflict(err) {
		_, err = e.api.NetworkRemove(context.WithoutCancel(ctx), name, client.NetworkRemoveOptions{})
	}
	if err != nil {
		return fmt.Errorf("having the Swarm try its allocations again: %w", err)
	}
	return nil
}

// Overlays returns the subnets of a Swarm's networks.
func Overlays(networks []Network) (subnets []netip.Prefix) {
	for _, n := range networks {
		for _, s := range n.granted {
			subnets = append(subnets, s.Subnet)
		}
	}
	return subnets
}
