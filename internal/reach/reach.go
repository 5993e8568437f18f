// Package reach says where the packets for an address go, from the host and from containers, and whether a
// Docker network hides the machine that has it. It asks the kernel and Docker, and sends nothing to the address.
package reach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// Options say which host is asked.
type Options struct {
	Engine docker.Target
	// Stopped says that dockerd is not running.
	Stopped bool
	// Settings returns the driver's. They are incomplete if it is installed and does not let this user in.
	Settings func() (_ settings.Settings, complete bool)
}

// A Report has the answers.
type Report struct {
	Answers []Answer `json:"answers"`
	// Hidden says that a network hides one of them. Fix is then the command that frees them all, and keeps them free.
	Hidden bool   `json:"hidden"`
	Fix    string `json:"fix,omitempty"`
	// Effects say what the fix does, and what it leaves to do.
	Effects []string `json:"effects,omitempty"`
	// Skipped says what could not be examined, and Inconclusive that an answer depends on a skipped source.
	Skipped      []string `json:"skipped"`
	Inconclusive bool     `json:"inconclusive,omitempty"`
}

// An Answer is about one address or range.
type Answer struct {
	Target
	// Summary is the answer in one sentence.
	Summary string `json:"summary"`
	Hidden  bool   `json:"hidden"`
	// Networks holds the networks whose subnets overlap the target.
	Networks []Holder `json:"networks"`
	// FromHost and FromContainers say where its packets go, and Notes what else is known of it.
	FromHost       []string `json:"from_host"`
	FromContainers []string `json:"from_containers"`
	Notes          []string `json:"notes,omitempty"`

	// entersNetwork says that some of the host's own packets end in a network.
	entersNetwork bool
}

// A Holder is a network with a subnet that overlaps a target.
type Holder struct {
	Name    string       `json:"name"`
	Project string       `json:"project,omitempty"`
	Subnet  netip.Prefix `json:"subnet"`
	// Container is the one that has the address, or asks for it.
	Container string `json:"container,omitempty"`
	// Hides says that the host or the network's containers cannot reach a machine that has the address.
	Hides bool `json:"hides"`

	network docker.Network
}

// An inquiry holds all that is known of the host.
type inquiry struct {
	Report
	engine   *docker.Client // nil if it cannot be reached
	networks docker.Networks
	snap     *host.Snapshot
	settings settings.Settings
	// knowsSettings is as complete in Options.Settings.
	knowsSettings bool
	references    func() references.List
	// endpoints holds the endpoints of the networks that overlap a target, by the network's id.
	endpoints map[string][]docker.Endpoint
}

// Explain answers for each target. It does what it can without root, Docker or the plugin.
func Explain(ctx context.Context, opts Options, targets []Target) (Report, error) {
	if err := opts.Engine.Elsewhere(); err != nil {
		return Report{}, err
	}
	q := &inquiry{Report: Report{Skipped: []string{}}, endpoints: map[string][]docker.Endpoint{}}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	q.references = sync.OnceValue(func() references.List { return references.Read(ctx, q.engine) })
	listed := job.Go(func() (docker.Networks, error) { return q.listNetworks(ctx, opts, targets) })
	q.settings, q.knowsSettings = opts.Settings()
	query := q.settings.Policy().Query().Query
	for _, t := range targets {
		query.Subnets = append(query.Subnets, t.Range)
	}
	snap, err := routes.NewTracker().Snapshot(query)
	listing := <-listed
	if q.engine != nil {
		defer q.engine.Close()
	}
	if err != nil {
		return Report{}, err
	}

	q.snap = snap
	q.networks = listing.Value
	if listing.Err != nil {
		q.networks = docker.Bridges(snap.Addresses)
		q.Inconclusive = !opts.Stopped
		q.Skipped = append(q.Skipped, fmt.Sprintf("Docker's networks, apart from their bridges: %v", listing.Err))
	}
	if !q.networks.AreHere(snap.Links) {
		return Report{}, fmt.Errorf("the bridges of Docker at %s are not on this host, as under rootless Docker or Docker Desktop, "+
			"so they hide nothing from it; run this where they are", opts.Engine.Host())
	}
	q.networks.Complete(snap.Addresses)
	q.networks = append(q.networks, q.strayBridges()...)

	for _, t := range targets {
		answer, err := q.answer(ctx, t)
		if err != nil {
			return Report{}, err
		}
		q.Answers = append(q.Answers, answer)
		q.Hidden = q.Hidden || answer.Hidden
	}
	if q.Hidden {
		q.findCure(ctx)
	}
	return q.Report, nil
}

func (q *inquiry) listNetworks(ctx context.Context, opts Options, targets []Target) (docker.Networks, error) {
	if opts.Stopped {
		return nil, errors.New("dockerd is not running")
	}
	engine, err := docker.Connect(ctx, opts.Engine)
	if err != nil {
		return nil, err
	}
	all, err := engine.ListNetworks(ctx)
	if err != nil {
		engine.Close()
		return nil, err
	}
	q.engine = engine
	subnets := cidr.SetOf(all.Prefixes()...)
	if slices.ContainsFunc(targets, func(t Target) bool { return subnets.Overlaps(t.Range) }) {
		go q.references() // A cure is likely to need them, and they take longest.
	}
	return all.Addressed(), nil
}

// strayBridges returns stand-ins for the bridges that a Docker has made, and that this one has no network for.
// One stays when Docker's data is wiped.
func (q *inquiry) strayBridges() docker.Networks {
	known := q.networks.Occupied().Bridges
	return docker.Bridges(q.snap.Addresses).Where(func(n docker.Network) bool {
		return !slices.Contains(known, n.Bridge()) && routes.HasDockerName(n.Bridge())
	})
}

// isStray reports whether a network is only a bridge that dockerd does not list.
func (q *inquiry) isStray(n docker.Network) bool {
	return n.ID == "" && q.engine != nil
}

// title names a network, for use inside a sentence.
func (q *inquiry) title(n docker.Network) string {
	if q.isStray(n) {
		return "the stray bridge " + n.Bridge()
	}
	return n.Title()
}

// shortTitle leaves out the project, which the summary has named.
func (q *inquiry) shortTitle(n docker.Network) string {
	n.Labels = nil
	return q.title(n)
}

// holders returns the networks that overlap a target, and reads their containers.
func (q *inquiry) holders(ctx context.Context, t Target) ([]Holder, error) {
	holders := []Holder{}
	for _, n := range q.networks {
		for _, s := range n.Subnets {
			if s.Subnet.Addr().IsUnspecified() || !s.Subnet.Overlaps(t.Range) {
				continue
			}
			h := Holder{Name: n.Name, Subnet: s.Subnet, network: n}
			h.Project, _ = n.ComposeKey()
			holders = append(holders, h)
		}
	}
	if !t.Range.IsSingleIP() {
		return holders, nil
	}
	for i, h := range holders {
		endpoints, err := q.endpointsOf(ctx, h.network)
		if err != nil {
			return nil, err
		}
		for _, e := range endpoints {
			if slices.Contains(e.Addresses, t.Range.Addr()) || holders[i].Container == "" && slices.Contains(e.Fixed, t.Range.Addr()) {
				holders[i].Container = e.Container
			}
		}
	}
	return holders, nil
}

func (q *inquiry) endpointsOf(ctx context.Context, n docker.Network) (_ []docker.Endpoint, err error) {
	if _, known := q.endpoints[n.ID]; !known && n.ID != "" {
		q.endpoints[n.ID], err = q.engine.Endpoints(ctx, n)
	}
	return q.endpoints[n.ID], err
}
