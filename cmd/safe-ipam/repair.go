package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/repair"
)

type repairResult struct {
	DryRun bool       `json:"dry_run"`
	Steps  []api.Step `json:"steps"`
}

func (c *cli) repairCommand() *cobra.Command {
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Bring the plugin's state in line with the engine's records",
		Long: `Free the pools and addresses whose release the plugin missed, and restore those
that it has lost. It is safe while containers are starting. The agent does the
same by itself.

It never frees what is under 10 s old, what is still on a host interface, or
what it cannot match for certain.`,
		Example: `  sudo safe-ipam repair --dry-run
  sudo safe-ipam repair`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			ctx, stop := interruptible()
			defer stop()
			client, err := c.dial()
			if err != nil {
				return fmt.Errorf("repair needs the plugin, and %w; enable the plugin, and run this as root or with the agent running", err)
			}
			docker, err := engine.Connect(ctx, c.engine)
			if err != nil {
				return fmt.Errorf("repair needs Docker: %w", err)
			}
			defer docker.Close()

			steps, err := (&repair.Repairer{Plugin: client, Socket: c.socket, Docker: docker}).Run(ctx, dryRun)
			if errors.Is(err, repair.ErrOtherEngine) {
				c.notef("%v", err)
				return exit(exitFinding)
			}
			if err != nil {
				return err
			}
			return report(c, repairResult{dryRun, steps}, true, func() { c.printSteps(steps, dryRun) })
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the changes and make none")
	c.addJSONFlag(cmd)
	return cmd
}

func (c *cli) printSteps(steps []api.Step, dryRun bool) {
	for _, step := range steps {
		if dryRun && step.Changes() {
			c.printf("would %s", step)
		} else {
			c.printf("%s", step)
		}
	}
	if !slices.ContainsFunc(steps, api.Step.Changes) {
		c.printf("nothing to change")
	}
}
