package move

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/socket"
	"safe-ipam/ipam/ranges"
)

// recordLabel holds a record. A later format gets another label.
const recordLabel = "safe-ipam.move.v1"

// lockName makes moves take turns.
const lockName = "safe-ipam-move"

// A record is all that it takes to finish a move or to undo it. It is kept in the engine, and
// not in a file, so that it outlasts a reboot and is found by every user and by the agent.
type record struct {
	Network    docker.Network  `json:"network"`
	Members    []docker.Member `json:"members"`
	Shifts     []ranges.Shift  `json:"shifts"`
	IPAMDriver string          `json:"ipam_driver"`
}

func (r record) changesNothing() bool {
	return len(r.Shifts) == 0 && r.IPAMDriver == r.Network.IPAM.Driver
}

// A layout is a network with its containers.
type layout struct {
	docker.Network
	members []docker.Member
}

func (r record) before() layout {
	return layout{r.Network, r.Members}
}

func (r record) after() layout {
	l := layout{r.Network, slices.Clone(r.Members)}
	l.ID, l.IPAM.Driver = "", r.IPAMDriver
	for _, shift := range r.Shifts {
		l.Network = l.Shifted(shift)
		for i, m := range l.members {
			l.members[i] = m.Shifted(shift)
		}
	}
	return l
}

// is reports whether a network is this layout's, or was made from it.
func (l layout) is(n docker.Network) bool {
	return n.ID == l.ID || n.IPAM.Driver == l.IPAM.Driver && slices.Equal(n.Prefixes(), l.Prefixes())
}

// name is that of the network that holds the record.
func (r record) name() string {
	return fmt.Sprintf("safe-ipam-move-%.12s", r.Network.ID)
}

func (r record) trialName() string {
	return r.name() + "-trial"
}

func (r record) write(ctx context.Context, engine *docker.Client) error {
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return engine.StoreLabels(ctx, r.name(), map[string]string{recordLabel: string(content)})
}

// records returns those of the moves that have begun, by the name of the network.
func records(all docker.Networks) (map[string]record, error) {
	found := map[string]record{}
	for _, n := range all {
		var r record
		if content, ok := n.Labels[recordLabel]; ok && n.ConfigOnly {
			if err := json.Unmarshal([]byte(content), &r); err != nil || r.name() != n.Name {
				return nil, fmt.Errorf("network %s is not the record of a move that its label claims; remove it with 'docker network rm %.12s'", n.Name, n.ID)
			}
			found[r.Network.Name] = r
		}
	}
	return found, nil
}

// Unfinished returns the networks whose move has begun, and is not under way.
func Unfinished(ctx context.Context, engine *docker.Client) ([]string, error) {
	if names, err := begun(ctx, engine); len(names) == 0 {
		return nil, err
	}
	unlock, err := socket.TryLock(lockName)
	if errors.Is(err, socket.ErrLocked) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer unlock()
	return begun(ctx, engine) // One may have ended in between.
}

func begun(ctx context.Context, engine *docker.Client) ([]string, error) {
	all, err := engine.ListNetworks(ctx)
	if err != nil {
		return nil, err
	}
	found, err := records(all)
	return slices.Sorted(maps.Keys(found)), err
}
