package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/wrap"
)

func (c *cli) wrapCommand() *cobra.Command {
	opts := wrap.Options{Engine: c.engine, Notef: c.notef}
	cmd := &cobra.Command{
		Use:   "wrap [flags] -- COMMAND [ARG...]",
		Short: "Run dockerd with the driver, the agent and the guard, for Docker-in-Docker",
		Long: `Start the driver and the agent, and then run the command with the guard's flag and
safe pools added. It is dockerd, or an entrypoint that passes its arguments on to
dockerd. What the arguments or daemon.json set already is left out.

Signals and the exit status are passed on. If it cannot protect, it exits with 2
before dockerd starts.`,
		Example: `  safe-ipam wrap -- dockerd
  safe-ipam wrap --exclude 10.20.0.0/16 -- dockerd-entrypoint.sh`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 || opts.StateDir == "" || c.socket == "" {
				return errors.New("it needs a command, and --socket and --state-dir must not be empty")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			opts.Command, opts.Socket, opts.Settings = args, c.socket, startSettings(cmd, settings.AllNames()).Values
			status, err := wrap.Run(opts)
			if err != nil {
				return fmt.Errorf("cannot protect dockerd: %w", err)
			}
			return exit(status)
		},
	}
	cmd.Flags().SetInterspersed(false)
	addStateDirFlag(cmd, &opts.StateDir)
	addSettingFlags(cmd, settings.AllNames())
	return cmd
}
