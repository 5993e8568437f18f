// Package references finds the places that have an address or a range written down, and so would be
// left behind by a change of Docker's subnets: the firewall's rules, and the settings of containers.
package references

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Reference is one such place.
type Reference struct {
	// Place names it, for use inside a sentence. It holds nothing of a variable's value, which may be a secret.
	Place  string
	Ranges []netip.Prefix
	// Command shows it.
	Command string
	// Group is the same for references that do one job together, as three rules do for the three private ranges.
	Group string
	// Project is the Compose project of the container that has it, if there is one.
	Project string
}

// A List is the references of a host.
type List struct {
	References []Reference
	// Unread says which sources could not be read, and why.
	Unread []string
}

// Find is Read, without what lies in the host's LANs.
func Find(ctx context.Context, engine *docker.Client, networks docker.Networks) List {
	list := Read(ctx, engine)
	snap, err := routes.NewTracker().Interfaces()
	list.noteUnread(err)
	if err != nil {
		return list
	}
	return list.WithoutLANs(snap.Addresses, networks)
}

// Read reads the firewall, and the containers of a dockerd unless the client is nil.
func Read(ctx context.Context, engine *docker.Client) (list List) {
	containers := job.Go(func() ([]docker.ContainerSettings, error) {
		if engine == nil {
			return nil, nil
		}
		return engine.ContainerSettings(ctx)
	})
	rules, err := routes.FirewallRules()
	list.References = InFirewall(rules)
	list.noteUnread(err)

	settings := <-containers
	list.References = append(list.References, InContainers(settings.Value)...)
	list.noteUnread(settings.Err)
	return list
}

func (l *List) noteUnread(err error) {
	if err != nil {
		l.Unread = append(l.Unread, err.Error())
	}
}

// WithoutLANs drops what lies in a LAN. It means the LAN, even where a network has taken the same addresses.
func (l List) WithoutLANs(addresses []host.Address, networks docker.Networks) List {
	l.References = slices.Clone(l.References)
	l.leaveOut(lans(addresses, networks))
	return l
}

// lans returns the subnets of the host's own interfaces.
func lans(addresses []host.Address, networks docker.Networks) *cidr.Set {
	bridges := networks.Occupied().Bridges
	subnets := &cidr.Set{}
	for _, a := range addresses {
		if !a.Container && !slices.Contains(bridges, a.Link) {
			subnets.Add(a.Subnet)
		}
	}
	return subnets
}

func (l *List) leaveOut(lans *cidr.Set) {
	for i, r := range l.References {
		l.References[i].Ranges = slices.DeleteFunc(slices.Clone(r.Ranges), lans.Covers)
	}
}

// InFirewall returns one reference for the sources of each rule, and one for its destinations.
func InFirewall(rules []host.FirewallRule) (found []Reference) {
	for _, rule := range rules {
		add := func(written []netip.Prefix, rest string) {
			if len(written) > 0 {
				found = append(found, Reference{
					Place:   rule.String(),
					Ranges:  written,
					Command: "sudo " + rule.Command(),
					Group:   rule.Job() + rest,
				})
			}
		}
		add(rule.Sources, "to "+text.List(rule.Destinations))
		add(rule.Destinations, "from "+text.List(rule.Sources))
	}
	return found
}

// A Change replaces addresses.
type Change struct {
	// Old holds what goes: single addresses, or ranges that a reference must name as a whole.
	Old []netip.Prefix
	New []netip.Prefix
}

// Singles returns addresses as a Change takes them.
func Singles(addresses ...netip.Addr) (old []netip.Prefix) {
	for _, addr := range addresses {
		if addr.IsValid() {
			old = append(old, cidr.Single(addr))
		}
	}
	return old
}

// A Match is a reference that matters to a change.
type Match struct {
	Reference
	// Written is the range in the reference that holds Old.
	Written, Old netip.Prefix
}

// String says where what is written, for use inside a sentence.
func (m Match) String() string {
	if m.Written.IsSingleIP() {
		return fmt.Sprintf("%s names %s", m.Place, m.Written.Addr())
	}
	return fmt.Sprintf("%s names %s", m.Place, m.Written)
}

// Naming returns the references that hold any of these.
func (l List) Naming(old ...netip.Prefix) (matches []Match) {
	for _, r := range l.References {
		if m, found := r.match(old); found {
			matches = append(matches, m)
		}
	}
	return matches
}

func (r Reference) match(old []netip.Prefix) (Match, bool) {
	for _, written := range r.Ranges {
		for _, p := range old {
			if cidr.Covers(written, p) {
				return Match{Reference: r, Written: written, Old: p}, true
			}
		}
	}
	return Match{}, false
}

// LeftBehindBy returns the references that hold old addresses, and not all of the new.
func (l List) LeftBehindBy(c Change) []Match {
	matches := l.Naming(c.Old...)
	groups := map[string]*cidr.Set{}
	for _, m := range matches {
		groups[m.Group] = &cidr.Set{}
	}
	for _, r := range l.References {
		if held := groups[r.Group]; held != nil {
			held.Merge(cidr.SetOf(r.Ranges...))
		}
	}
	return slices.DeleteFunc(matches, func(m Match) bool {
		return !slices.ContainsFunc(c.New, func(p netip.Prefix) bool { return !groups[m.Group].Covers(p) })
	})
}

// MayNameDockerRange reports whether anything relies on Docker's networks being in their usual range, or may, since
// not all could be read.
func (l List) MayNameDockerRange() bool {
	inRange := func(p netip.Prefix) bool { return p.Bits() >= 8 && p.Overlaps(host.DockerRange()) }
	return len(l.Unread) > 0 || slices.ContainsFunc(l.References, func(r Reference) bool { return slices.ContainsFunc(r.Ranges, inRange) })
}
