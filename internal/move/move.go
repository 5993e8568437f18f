// Package move gives a bridge network another subnet while its containers run. dockerd
// cannot change a network, so a move removes it and makes it again. README.md has the steps.
package move

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

// A Request says how to move one network.
type Request struct {
	// Network is a name or the start of an id.
	Network string
	// Leave holds subnets that are known to collide.
	Leave []netip.Prefix
	// Subnets holds at most one of each family, to use in place of a pick.
	Subnets                 []netip.Prefix
	Adopt, Renumber, DryRun bool
	// Cautious declines a move whose side effects a person would have to weigh.
	Cautious bool
	// SwarmBridge lets docker_gwbridge be moved, which the caller has left with no endpoint.
	SwarmBridge bool
	// OnlyFinish begins no move.
	OnlyFinish bool
	// Resolvers holds the host's name servers, which may be containers.
	Resolvers []netip.Addr
}

// An Outcome says what became of a request.
type Outcome string

// The outcomes.
const (
	Moved     Outcome = "moved"
	Planned   Outcome = "planned" // in a dry run
	Unchanged Outcome = "unchanged"
	Refused   Outcome = "refused"
	// Failed leaves the network as it was, and Stuck leaves the move to be finished.
	Failed Outcome = "failed"
	Stuck  Outcome = "unfinished"
)

// A Result describes a move.
type Result struct {
	Network string  `json:"network"`
	Outcome Outcome `json:"outcome"`
	// Problem says why it was refused or did not succeed.
	Problem    string       `json:"problem,omitempty"`
	Subnets    []cidr.Shift `json:"subnets"`
	IPAMDriver string       `json:"ipam_driver,omitempty"`
	Containers int          `json:"containers"`
	// Offline is the time from the first disconnect until the last running container was back.
	Offline float64 `json:"offline_seconds,omitempty"`
	// Notes say what is left for the user to do.
	Notes []string `json:"notes,omitempty"`

	// NeedsRenumber says that it is refused for want of that flag alone.
	NeedsRenumber bool `json:"-"`
	// Members holds the names of the containers.
	Members []string `json:"-"`
	// Labels holds the network's, and then each container's.
	Labels  []map[string]string `json:"-"`
	adopted bool
}

// String says in one line what was done, or would be.
func (r Result) String() string {
	if r.Problem != "" {
		return r.Problem
	}
	if r.Outcome == Unchanged {
		return "there is nothing to change"
	}
	var parts []string
	for _, shift := range r.Subnets {
		parts = append(parts, fmt.Sprintf("from %s to %s", shift.From, shift.To))
	}
	if r.adopted {
		parts = append(parts, "to the IPAM driver "+r.IPAMDriver)
	}
	line := fmt.Sprintf("%s, with %s", strings.Join(parts, " and "), text.Count(r.Containers, "container"))
	switch {
	case r.Outcome == Planned:
		return "would move " + line
	case r.Offline > 0:
		line += fmt.Sprintf(", off the network for at most %.1f s", r.Offline)
	}
	return "moved " + line
}

// A Mover makes moves, one at a time.
type Mover struct {
	Docker  *docker.Client
	Advisor api.Advisor
	// Progress is told what the work has come to, or what it waits for. It must not block.
	Progress func(doing string)

	// Taken holds what no network may be moved to. Each move adds its subnets, old and new.
	Taken []netip.Prefix

	references *references.List // No move changes them, so they are read once.
}

// Move makes a move, or finishes the one that has begun. Ending ctx does not stop it halfway.
func (m *Mover) Move(ctx context.Context, req Request) Result {
	result := Result{Network: req.Network, Outcome: Failed, Subnets: []cidr.Shift{}}
	err := m.move(ctx, req, &result)
	if codes.Of(err) == codes.Declined {
		result.Outcome = Refused
	}
	if err != nil {
		result.Problem = err.Error()
	}
	return result
}

func (m *Mover) move(ctx context.Context, req Request, result *Result) error {
	unlock, err := lock(m.Docker).Take(ctx, func() { m.Progress("waiting for another move to end") })
	if err != nil {
		return err
	}
	defer unlock()
	all, unfinished, err := records(ctx, m.Docker)
	if err != nil {
		return err
	}
	if n, err := find(req.Network, all); err == nil {
		req.Network = n.Name
		result.Network = n.Name
	}
	p, begun, err := m.planOrResume(ctx, req, all, unfinished)
	if p != nil && len(p.needRenumber) > 0 { // The first reason is the error.
		result.Notes = p.needRenumber[1:]
		result.NeedsRenumber = true
	}
	if err != nil {
		return err
	}
	result.Network = p.Network.Name
	result.IPAMDriver = p.IPAMDriver
	result.Containers = len(p.Members)
	result.Notes = slices.Concat(p.risks, p.notes)
	result.Subnets = append(result.Subnets, p.Shifts...)
	result.adopted = p.IPAMDriver != p.Network.IPAM.Driver
	result.Labels = []map[string]string{p.Network.Labels}
	for _, member := range p.Members {
		result.Members = append(result.Members, member.Name)
		result.Labels = append(result.Labels, member.Needs.Labels)
	}
	for _, shift := range p.Shifts {
		m.Taken = append(m.Taken, shift.From, shift.To)
	}
	switch {
	case p.changesNothing():
		result.Outcome = Unchanged
		return nil
	case req.DryRun:
		result.Outcome = Planned
		return nil
	case ctx.Err() != nil:
		return errors.New("interrupted before anything was changed")
	}
	return (&run{docker: m.Docker, progress: m.Progress, record: p.record, result: result}).complete(context.WithoutCancel(ctx), begun)
}

func (m *Mover) planOrResume(
	ctx context.Context, req Request, all docker.Networks, unfinished map[string]record,
) (_ *plan, begun bool, _ error) {
	network, err := find(req.Network, all)
	for name, r := range unfinished {
		if name == req.Network || err != nil && isID(req.Network, r.Network) {
			return &plan{record: r, notes: []string{"this is the move that was begun earlier, with the choices made then"}}, true, nil
		}
	}
	if err != nil || req.OnlyFinish {
		return &plan{record: record{Network: network, IPAMDriver: network.IPAM.Driver}}, false, err
	}
	p, err := m.plan(ctx, req, network, all)
	return p, false, err
}

// find looks a network up as the docker command would.
func find(reference string, all docker.Networks) (docker.Network, error) {
	found := all.Named(reference)
	if len(found) == 0 {
		found = all.Where(func(n docker.Network) bool { return isID(reference, n) })
	}
	switch {
	case len(found) == 0:
		return docker.Network{}, fmt.Errorf("no network is called %s; see 'docker network ls'", text.Quote(reference))
	case len(found) > 1 || len(all.Named(found[0].Name)) > 1:
		return docker.Network{}, codes.Refuse(codes.Declined,
			"%s stands for several networks; give a name that only one has, and remove any namesake by its id", text.Quote(reference))
	}
	return found[0], nil
}

func isID(reference string, n docker.Network) bool {
	return reference != "" && strings.HasPrefix(n.ID, reference)
}

// Command returns the one that moves some networks. Flags is empty, or ends in a space.
func Command(flags string, networks ...string) string {
	var words []string
	for _, name := range networks {
		words = append(words, text.ShellWord(name))
	}
	if slices.ContainsFunc(networks, func(name string) bool { return strings.HasPrefix(name, "-") }) {
		flags += "-- "
	}
	return "safe-ipam move " + flags + strings.Join(words, " ")
}

// NeedsRenumber reports whether a move may take that flag, because the network has fixed addresses or a
// reference names its own.
func NeedsRenumber(n docker.Network, list references.List) bool {
	hasFixed := slices.ContainsFunc(n.Subnets, func(s ipam.NetworkSubnet) bool { return len(s.Fixed) > 0 })
	return hasFixed || len(list.Naming(references.Singles(n.Addresses()...)...)) > 0
}

// Collides reports whether a finding calls for a move. What could be forged does not, nor an overlap that was asked for.
func Collides(f api.Finding) bool {
	return (f.Code == codes.MoveUnfinished || f.Code.IsCollision()) && f.Severity != api.Note && !f.Unproven
}

// Colliding returns the subnets that the findings show to collide, by network, and the networks whose move is unfinished.
func Colliding(findings []api.Finding) map[string][]netip.Prefix {
	return Suspected(slices.DeleteFunc(slices.Clone(findings), func(f api.Finding) bool { return !Collides(f) }))
}

// Suspected is Colliding on any evidence, for networks that a person has chosen to move.
func Suspected(findings []api.Finding) map[string][]netip.Prefix {
	subnets := map[string][]netip.Prefix{}
	for _, f := range findings {
		if f.Code == codes.MoveUnfinished || f.Code.IsCollision() {
			subnets[f.Network] = append(subnets[f.Network], f.Subnet)
		}
	}
	return subnets
}
