package move

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"safe-ipam/internal/engine"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/socket"
)

// recordLabel holds a record. A later format gets another label.
const recordLabel = "safe-ipam.move.v1"

// lockName makes moves take turns.
const lockName = "safe-ipam-move"

// A record is all that it takes to finish a move or to undo it. It is kept in the engine, and
// not in a file, so that it outlasts a reboot and is found by every user and by the agent.
type record struct {
	Network    engine.Blueprint `json:"network"`
	Members    []engine.Member  `json:"members"`
	Shifts     []ranges.Shift   `json:"shifts"`
	IPAMDriver string           `json:"ipam_driver"`
}

func (r record) changesNothing() bool {
	return len(r.Shifts) == 0 && r.IPAMDriver == r.Network.IPAM.Driver
}

// A layout is a network with its containers.
type layout struct {
	engine.Blueprint
	members []engine.Member
}

func (r record) before() layout {
	return layout{r.Network, r.Members}
}

func (r record) after() layout {
	l := layout{r.Network, slices.Clone(r.Members)}
	l.ID, l.IPAM.Driver = "", r.IPAMDriver
	for _, shift := range r.Shifts {
		l.Blueprint = l.Shifted(shift)
		for i, m := range l.members {
			l.members[i] = m.Shifted(shift)
		}
	}
	return l
}

// is reports whether a network is this layout's, or was made from it.
func (l layout) is(n engine.Blueprint) bool {
	return n.ID == l.ID || n.IPAM.Driver == l.IPAM.Driver && slices.Equal(n.Subnets(), l.Subnets())
}

// name is that of the network that holds the record.
func (r record) name() string {
	return fmt.Sprintf("safe-ipam-move-%.12s", r.Network.ID)
}

func (r record) trialName() string {
	return r.name() + "-trial"
}

func (r record) write(ctx context.Context, docker *engine.Engine) error {
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return docker.Keep(ctx, r.name(), map[string]string{recordLabel: string(content)})
}

// records returns those of the moves that have begun, by the name of the network.
func records(all []engine.Blueprint) (map[string]record, error) {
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
func Unfinished(ctx context.Context, docker *engine.Engine) ([]string, error) {
	if names, err := begun(ctx, docker); len(names) == 0 {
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
	return begun(ctx, docker) // One may have ended in between.
}

func begun(ctx context.Context, docker *engine.Engine) (names []string, _ error) {
	all, err := docker.Blueprints(ctx)
	if err != nil {
		return nil, err
	}
	found, err := records(all)
	for name := range found {
		names = append(names, name)
	}
	slices.Sort(names)
	return names, err
}
