package audit

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/move"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// Former is what Docker had before protect changed its settings.
type Former struct {
	// Docker0 is that bridge's address, if protect has given it one.
	Docker0 netip.Addr
	// Range is the part of the pools from which most networks came, and Written holds the pools that protect has written.
	Range   netip.Prefix
	Written []cidr.Pool
	// Referenced holds the addresses of networks in the former pools that references named then.
	Referenced []netip.Addr
}

// A pastChange is one that safe-ipam has made.
type pastChange struct {
	references.Change
	network string
	// outcome ends a sentence that begins with the reference.
	outcome string
}

// AddReferences finds the references that a change of safe-ipam's has left behind, and sees to it that each move which
// is advised gets past the others. It is no part of Run, because it inspects every container.
func (r *Report) AddReferences(ctx context.Context, target docker.Target, former Former) {
	engine, err := docker.Connect(ctx, target)
	if err != nil {
		return // The audit has said so.
	}
	defer engine.Close()
	changes := r.pastChanges(former)
	if len(changes) == 0 && !slices.ContainsFunc(r.Findings, advisesPlainMove) {
		return
	}
	list := references.Find(ctx, engine, r.Seen)
	a := &audit{Report: *r}
	a.adviseRenumbering(list)
	a.auditReferences(list, changes)
	if len(changes) > 0 {
		for _, why := range list.Unread {
			a.Skipped = append(a.Skipped, "references to old addresses: "+why)
		}
	}
	*r = a.finished()
}

func (r Report) pastChanges(former Former) (changes []pastChange) {
	written := cidr.SetOf(cidr.Bases(former.Written)...)
	for _, n := range r.Seen.Where(docker.Network.IsBridge) {
		now := cidr.SetOf(n.Prefixes()...)
		for _, subnet := range n.Prefixes() {
			old := move.LeftBehind(n)
			if n.Name == "bridge" {
				old = references.Singles(former.Docker0)
			} else if !n.Ours() && written.Covers(subnet) && host.PrivateRangeOf(subnet) != host.PrivateRangeOf(former.Range) {
				old = append(old, former.Range)
			}
			old = slices.DeleteFunc(old, func(p netip.Prefix) bool { return now.Overlaps(p) || p.Addr().Is4() != subnet.Addr().Is4() })
			if len(old) > 0 {
				changes = append(changes, pastChange{
					references.Change{Old: old, New: []netip.Prefix{subnet}},
					n.Name,
					"and not " + subnet.String() + ", which this network has now",
				})
			}
		}
	}

	// Until the new pools are in force, a network that is down comes back with its old addresses.
	gone := slices.DeleteFunc(references.Singles(former.Referenced...), cidr.SetOf(r.Seen.Prefixes()...).Overlaps)
	next := cidr.Bases(slices.DeleteFunc(slices.Clone(former.Written), pools.IsReserve))
	if len(gone) > 0 && r.Pending == "" {
		changes = append(changes, pastChange{
			references.Change{Old: gone, New: next},
			"",
			"and since protect has run, networks get their subnets from " + text.List(next),
		})
	}
	return changes
}

// auditReferences reports each reference once.
func (a *audit) auditReferences(list references.List, changes []pastChange) {
	reported := map[string]bool{}
	for _, change := range changes {
		for _, m := range list.LeftBehindBy(change.Change) {
			if reported[m.String()] {
				continue
			}
			reported[m.String()] = true
			// A range that is excluded is the site's, so the reference may well be about the site.
			meansSite := !m.Written.IsSingleIP() && a.excluded != nil && a.excluded.Covers(m.Written)
			a.addAt(wholeNetwork(change.network), finding.StaleReference.With(m, change.outcome).NoteIf(meansSite),
				fmt.Sprintf("%s  # shows it; have it name %s instead, or too", m.Command, text.List(change.New)))
		}
	}
}

func advisesPlainMove(f api.Finding) bool {
	return f.Code != codes.MoveUnfinished && slices.Equal(f.Fix, []string{move.Command("", f.Network)})
}

// adviseRenumbering adds the flag that a move needs if a reference names the network's addresses.
func (a *audit) adviseRenumbering(list references.List) {
	for i, f := range a.Findings {
		needsFlag := func(n docker.Network) bool { return move.NeedsRenumber(n, list) }
		if advisesPlainMove(f) && slices.ContainsFunc(a.Seen.Named(f.Network), needsFlag) {
			a.Findings[i].Fix = []string{
				move.Command("--renumber ", f.Network) + "  # its addresses are written down elsewhere; --dry-run lists the places",
			}
		}
	}
}
