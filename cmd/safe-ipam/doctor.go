package main

import (
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/text"
)

func (c *cli) doctorCommand() *cobra.Command {
	var probe string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Audit every Docker network on this host, and the installation",
		Long: `Audit every Docker network, whichever driver made it, against the host as it is
now, and check the installation. It works with no plugin installed, and sees
the most as root. Each finding has a code and the commands that mend it.

--probe makes a real connection from a network to the host, and says whether
routing or the firewall stops it. It needs root, but no image.`,
		Example: `  sudo safe-ipam doctor
  sudo safe-ipam doctor --probe myapp_default`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible()
			defer stop()
			s, err := ownSettings(cmd)
			if err != nil {
				return err
			}
			result, err := doctor.Run(ctx, doctor.Options{Socket: c.socket, Engine: c.engine, Settings: s, Probe: probe})
			if err != nil {
				return err
			}
			for _, what := range result.Skipped {
				c.notef("could not examine %s", what)
			}
			healthy := !api.AnyOf(result.Findings, api.Error, api.Warning)
			err = report(c, result, healthy, func() {
				c.printFindings(result.Findings)
				if result.Probe != "" {
					c.printf("ok: %s", result.Probe)
				}
				if healthy && result.Complete {
					c.printf("ok: no problem with %s", text.Count(result.Networks, "network"))
				}
			})
			if err == nil && !result.Complete {
				return exit(exitTrouble)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&probe, "probe", "", "connect from this `NETWORK` to the host")
	c.addJSONFlag(cmd)
	addSettingFlags(cmd)
	return cmd
}
