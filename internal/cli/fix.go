package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/compose"
	"safe-ipam/internal/compose/repin"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
	"safe-ipam/internal/terminal"
)

// fixProject is check --fix. It reports on the project as it is, or once the change is written, as it then is.
func (c *cli) fixProject(cmd *cobra.Command, opts compose.Options, strict, write bool) error {
	ctx := cmd.Context()
	project, notes, err := repin.Load(ctx, opts)
	if err != nil {
		return err
	}
	site, err := c.surveySite(cmd, true)
	if err != nil {
		return err
	}
	if site.Elsewhere != nil {
		return fmt.Errorf("a subnet must be chosen on Docker's host: %w", site.Elsewhere)
	}
	result, err := compose.Check(project, *site)
	if err != nil {
		return err
	}
	plan, err := repin.Prepare(ctx, project, result, repin.Host{
		Site:       *site,
		References: func() references.List { return c.references(ctx, site.Existing) },
	})
	if err != nil {
		return err
	}
	plan.Notes = append(notes, plan.Notes...)
	if write {
		if err := plan.Write(); err != nil {
			return err
		}
		if result, err = compose.Check(plan.Fixed, *site); err != nil {
			return err
		}
	}
	return c.reportCheck(site, checkResult{result, &plan}, strict, func() { c.printFix(plan, result, opts) })
}

// references finds the references of the containers too, if dockerd has answered.
func (c *cli) references(ctx context.Context, networks docker.Networks) references.List {
	if len(networks) == 0 {
		return references.Find(ctx, nil, nil)
	}
	engine := docker.NewClient(c.target)
	defer engine.Close()
	return references.Find(ctx, engine, networks)
}

func (c *cli) printFix(plan repin.Plan, result compose.Report, opts compose.Options) {
	if len(plan.Files) == 0 {
		c.printCheck(result)
		c.printNotes(plan.Notes)
		c.printf("No file of this project has to change.")
		return
	}
	for _, m := range plan.Moves {
		c.stdout.Heading(terminal.Strong.Span(fmt.Sprintf("Network %s goes from %s to %s.", m.Network, m.From, m.To)))
	}
	for _, f := range plan.Files {
		c.printFileChange(f, plan.Written)
	}
	c.printLeft(plan.Left, repin.OutOfReach, "Change these yourself:")
	c.printLeft(plan.Left, repin.Doubtful,
		"These are left, since no service has them fixed and they may be real machines. Change those that mean the network:")
	c.printLeft(plan.Left, repin.Wider, "These ranges hold the old subnet and not the new. Add that where they mean the network:")
	c.printf("")
	c.printNotes(plan.Notes)
	if !plan.Written {
		c.printf("Nothing is changed yet. This makes the change:")
		c.stdout.Command(opts.FixCommand())
		return
	}
	c.printCheck(result)
	c.stdout.Text("", "If the project is up, 'docker compose down' and 'up' put the change in force.")
}

func (c *cli) printFileChange(f repin.File, written bool) {
	verb := "Would change"
	switch {
	case f.New && written:
		verb = "Made"
	case f.New:
		verb = "Would make"
	case written:
		verb = "Changed"
	}
	c.printf("")
	c.printf("%s %s:", verb, f.Path)
	var rows [][]terminal.Span
	for _, change := range slices.Compact(f.Changes) {
		rows = append(rows, []terminal.Span{{Text: change.Place}, {Text: change.From}, {Text: change.To}})
	}
	c.stdout.Table("  ", []terminal.Column{{Title: "SETTING", YieldsTo: 20}, {Title: "OLD"}, {Title: "NEW"}}, rows)
}

func (c *cli) printLeft(mentions []repin.Mention, kind repin.Kind, heading string) {
	var rows [][]terminal.Span
	for _, m := range mentions {
		if m.Kind == kind {
			rows = append(rows, []terminal.Span{{Text: strings.Join(m.Places, ", ")}, {Text: m.Written}, {Text: m.Becomes}})
		}
	}
	if len(rows) > 0 {
		c.printf("")
		c.stdout.Heading(terminal.Caution.Span(heading))
		c.stdout.Table("  ", []terminal.Column{{Title: "PLACE", YieldsTo: 20}, {Title: "OLD"}, {Title: "NEW"}}, rows)
	}
}
