package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"safe-ipam/internal/settings"
)

func (c *cli) setCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "set NAME=VALUE...",
		Short: "Change settings, with no restart",
		Long: `Change settings of the driver and the agent, with no restart. NAME+=VALUE and
NAME-=VALUE edit a list, and NAME= restores the default. A bad value changes nothing.

A value is stored, and holds until that setting's environment variable or flag is
next changed.`,
		Example: `  safe-ipam set EXCLUDE+=10.20.0.0/16
  safe-ipam set POOLS=10.200.0.0/16 METRICS=127.0.0.1:9477`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			edits := make([]settings.Edit, len(args))
			for i, arg := range args {
				var err error
				if edits[i], err = settings.ParseEdit(arg); err != nil {
					return err
				}
			}
			client, err := c.dial()
			if err != nil {
				return fmt.Errorf("set needs the plugin, and %w; enable the plugin, and run this as root or with the agent running; or use 'safe-ipam install' with the setting's flag", err)
			}
			result, err := client.Set(edits)
			if err != nil {
				return err
			}
			return report(c, result, true, func() {
				for _, v := range result.Settings {
					c.printf("%s is %s", v.Name, cmp.Or(v.Value, "at its default"))
				}
			})
		},
	}
	c.addJSONFlag(cmd)
	return cmd
}
