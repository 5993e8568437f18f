package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/plugin"
)

func (c *cli) doctorCommand() *cobra.Command {
	var probe string
	var watch bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Audit every Docker network on this host, and the installation",
		Long: `Audit every Docker network, whichever driver made it, against the host as it is
now, and check the installation. It works with no plugin installed, and sees
the most as root or with the agent running. Each finding has a code and the commands that mend it.

--probe makes a real connection from a network to the host, and says whether
routing or the firewall stops it. It needs root, but no image.`,
		Example: `  sudo safe-ipam doctor
  safe-ipam doctor --watch
  sudo safe-ipam doctor --probe myapp_default`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible()
			defer stop()
			start, err := ownSettings(cmd)
			if err != nil {
				return err
			}
			opts := doctor.Options{Socket: c.socket, Engine: c.engine, Settings: start.Values, Probe: probe}
			if watch {
				c.watch(ctx, opts)
				return nil
			}
			result, err := c.audit(ctx, opts)
			if err != nil {
				return err
			}
			result.AddDaemon(ctx, c.engine)
			c.noteUnexamined(result)
			healthy := !api.AnyOf(result.Findings, api.Error, api.Warning)
			err = report(c, result, healthy, func() {
				c.printFindings(result.Findings)
				if result.Probe != "" {
					c.printf("ok: %s", result.Probe)
				}
				switch networks := text.Count(result.Networks, "network"); {
				case healthy && result.Complete:
					c.printf("ok: no problem with %s", networks)
				case healthy && !result.Inconclusive:
					c.printf("ok: no problem with %s, in what could be examined", networks)
				}
			})
			if err == nil && result.Inconclusive {
				return exit(exitTrouble)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&probe, "probe", "", "connect from this `NETWORK` to the host")
	cmd.Flags().BoolVar(&watch, "watch", false, "print each finding when it arises and when it clears, until interrupted")
	cmd.MarkFlagsMutuallyExclusive("probe", "watch")
	c.addJSONFlag(cmd)
	addSettingFlags(cmd, settings.Names())
	return cmd
}

// audit has the agent do the work for someone who is not root, and so could not see all.
func (c *cli) audit(ctx context.Context, opts doctor.Options) (doctor.Report, error) {
	if os.Geteuid() != 0 && opts.Probe == "" && c.socket == plugin.DefaultSocket {
		door := control.New(api.DoorBeside(c.engine.Socket()))
		defer door.Close()
		if result, err := control.CallContext[doctor.Report](ctx, door, api.DoctorPath, opts.Settings); err == nil {
			return result, nil
		}
	}
	return doctor.Run(ctx, opts)
}

func (c *cli) noteUnexamined(result doctor.Report) {
	for _, what := range result.Skipped {
		c.notef("could not examine %s", what)
	}
}
