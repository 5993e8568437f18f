package cli

import (
	"context"
	"errors"
	"io/fs"

	"safe-ipam/internal/reach"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
)

// explainAddresses is doctor ADDRESS.
func (c *cli) explainAddresses(ctx context.Context, addresses []string) error {
	collectRarely()
	targets, err := reach.ParseTargets(ctx, addresses)
	if err != nil {
		return err
	}
	result, err := reach.Explain(ctx, reach.Options{
		Engine:   c.target,
		Stopped:  c.isStopped(),
		Settings: func() (settings.Settings, bool) { return c.driverSettings(ctx) },
	}, targets)
	if err != nil {
		return err
	}
	c.noteEach("could not examine ", result.Skipped...)
	err = report(c, result, !result.Hidden, func() { c.printAnswers(result) })
	if err == nil && result.Inconclusive {
		return exit(exitTrouble)
	}
	return err
}

// driverSettings returns the settings in force, or the last that are known.
// They are incomplete if the driver is closed to this user.
func (c *cli) driverSettings(ctx context.Context) (_ settings.Settings, complete bool) {
	driver, err := c.dial()
	if err == nil {
		defer driver.Close()
		if activity, err := driver.Activity(ctx); err == nil && activity.Stored != nil {
			return settings.Parse(activity.Stored.InForce()), true
		}
	}
	last, _ := c.lastSettings(ctx)
	return settings.Parse(last.InForce()), !errors.Is(err, fs.ErrPermission)
}

func (c *cli) printAnswers(result reach.Report) {
	for i, a := range result.Answers {
		if i > 0 {
			c.printf("")
		}
		style := terminal.Strong
		if a.Hidden {
			style = terminal.Bad
		}
		c.stdout.Heading(style.Span(a.Summary))
		c.printWays("Packets from this host go", a.FromHost)
		c.printWays("Packets from containers go", a.FromContainers)
		for _, note := range a.Notes {
			c.stdout.Text("  ", note)
		}
	}
	if !result.Hidden {
		return
	}
	c.printf("")
	c.printf("This cures it for good:")
	c.stdout.Command(result.Fix)
	for _, effect := range result.Effects {
		c.stdout.Text("", effect)
	}
}

func (c *cli) printWays(lead string, ways []string) {
	if len(ways) == 1 {
		c.stdout.Text("  ", lead+" "+ways[0]+".")
		return
	}
	if len(ways) > 0 {
		c.printf("  %s", lead)
	}
	for _, way := range ways {
		c.stdout.Text("    - ", way)
	}
}
