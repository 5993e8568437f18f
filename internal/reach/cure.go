package reach

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/move"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A cure is the parts of one line of shell. Protect keeps Docker off the ranges, and moves most networks by itself.
type cure struct {
	// exclude holds the ranges that are to stay free.
	exclude []netip.Prefix
	restart audit.Restart
	// stray holds the bridges to delete.
	stray []string
	// renumber holds the networks whose addresses are written down, and fixPins the commands for the networks that
	// a Compose file pins.
	renumber, fixPins []string
	// moved holds all networks that are moved, and unread the projects that may pin one.
	moved, unread []string
	effects       []string
}

// findCure words the command that frees all hidden targets, and keeps them free.
func (q *inquiry) findCure(ctx context.Context) {
	var hiders []Holder
	excluded := &cidr.Set{}
	for _, a := range q.Answers {
		if a.Hidden {
			excluded.Add(rangeToKeepFree(a.Target))
			hiders = append(hiders, a.hiders()...)
		}
	}
	c := cure{exclude: excluded.Prefixes()}
	list := q.references().WithoutLANs(q.snap.Addresses, q.networks)
	for i, h := range hiders {
		if !slices.Contains(namesOf(hiders[:i]), h.Name) {
			q.addToCure(ctx, &c, h, list)
		}
	}

	q.Fix = q.command(c)
	keeps := "keeps Docker off " + text.List(c.exclude)
	if len(c.moved) > 0 {
		keeps = fmt.Sprintf("moves %s to another subnet while the containers run, and %s", text.Some(c.moved), keeps)
	}
	q.Effects = append([]string{"It " + keeps + "."}, c.effects...)
	if len(c.renumber) > 0 {
		q.Effects = append(q.Effects,
			fmt.Sprintf("Addresses of %s are written down elsewhere; the move lists the places to change.", text.Some(c.renumber)))
	}
	if len(c.unread) > 0 {
		q.Effects = append(q.Effects,
			fmt.Sprintf("If a Compose file of %s pins the subnet, also run 'safe-ipam check --fix --write' in its directory.",
				text.Some(slices.Compact(c.unread))))
	}
	if !strings.Contains(q.Fix, " && ") {
		q.Effects = append(q.Effects, "Without --yes, it shows its whole plan and asks.")
	}
}

// rangeToKeepFree takes a machine to have neighbours. Docker gives out no less than a /24 in any case.
func rangeToKeepFree(t Target) netip.Prefix {
	if t.Range.IsSingleIP() {
		return host.PeerRange(t.Range.Addr())
	}
	return t.Range
}

func (q *inquiry) addToCure(ctx context.Context, c *cure, h Holder, list references.List) {
	n := h.network
	switch {
	case q.isStray(n) && routes.ContainerPorts(q.snap)[n.Bridge()] > 0:
		c.effects = append(c.effects, fmt.Sprintf("%s is in use, perhaps by another dockerd; move its network there.", n.Bridge()))
		return
	case q.isStray(n):
		c.stray = append(c.stray, n.Bridge())
		c.effects = append(c.effects,
			fmt.Sprintf("It deletes %s, which has no container and belongs to no network of this Docker's.", n.Bridge()))
		return
	case n.Name == "bridge" && h.Subnet.Addr().Is6():
		c.effects = append(c.effects, "Then make what 'safe-ipam pick --ipv6' prints dockerd's fixed-cidr-v6, and restart Docker.")
		return
	case n.Name == "bridge" || n.Name == host.SwarmBridge:
		c.restart = audit.WithRestart
		c.effects = append(c.effects, fmt.Sprintf("It restarts Docker, since only that moves %s.", n.Bridge()))
		return
	case move.Movable(n) != nil:
		c.effects = append(c.effects,
			fmt.Sprintf("Network %s cannot be moved; then create it again, on a subnet that 'safe-ipam pick' prints.", n.Name))
		return
	}

	c.moved = append(c.moved, n.Name)
	endpoints, err := q.endpointsOf(ctx, n)
	if err != nil {
		q.Skipped = append(q.Skipped, err.Error())
	}
	if move.NeedsRenumber(n.With(endpoints), list) {
		c.renumber = append(c.renumber, n.Name)
	}

	switch deployed, err := compose.LoadDeployed(ctx, n.LabelsWith(endpoints)); {
	case h.Project == "":
	case err != nil:
		c.unread = append(c.unread, h.Project)
	case deployed.Pins(h.Subnet):
		if command := "sudo " + deployed.Options.FixCommand(); !slices.Contains(c.fixPins, command) {
			c.fixPins = append(c.fixPins, command)
			c.effects = append(c.effects, fmt.Sprintf("It also moves the pin of project %s, which would bring the subnet back.", h.Project))
		}
	}
}

// command puts the move first. After protect it would move again a network that protect has found no reason to leave.
func (q *inquiry) command(c cure) string {
	var parts []string
	for _, bridge := range c.stray {
		parts = append(parts, "sudo ip link delete "+bridge)
	}
	exclude := strings.Join(audit.ExcludeFlags(nil, c.exclude...), " ")
	if len(c.renumber) > 0 {
		parts = append(parts, "sudo "+move.Command("--renumber "+exclude+" ", c.renumber...))
	}
	flags := audit.ExcludeFlags(q.settings.Exclude, c.exclude...)
	if !q.knowsSettings { // The flag would replace a list that cannot be repeated.
		parts = append(parts, "sudo safe-ipam set EXCLUDE+="+strings.TrimPrefix(exclude, "--exclude "))
		flags = nil
	}
	protect, _ := text.CutComment(audit.ProtectCommand(q.settings, c.restart, flags...))
	return strings.Join(slices.Concat(parts, []string{protect}, c.fixPins), " && ")
}
