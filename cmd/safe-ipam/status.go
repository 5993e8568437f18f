package main

import (
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
)

type statusResult struct {
	// Plugin is false if this command read the host by itself.
	Plugin bool `json:"plugin"`
	api.Status
}

func (c *cli) statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the pools, the networks and what is in their way",
		Long: `Show the settings in force and their sources, a map of each pool, the networks with their address
use, those outside the current pools that are left to drain, and the obstacles
and hints with their sources. The plugin answers root, and by way of the agent
whoever may use Docker.`,
		Example: "  safe-ipam status",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			advisor, reached, err := c.advisor(cmd)
			if err != nil {
				return err
			}
			status, err := advisor.Status()
			if err != nil {
				return err
			}
			if len(status.Networks) > 0 {
				nameNetworks(status, c.existingNetworks(cmd.Context(), "networks have no names here"))
			}
			result := statusResult{reached, status}
			return report(c, result, status.BadSetting+status.BadState == "", func() { c.printStatus(result) })
		},
	}
	c.addJSONFlag(cmd)
	addSettingFlags(cmd, settings.Names())
	return cmd
}

func nameNetworks(status api.Status, networks []engine.Network) {
	var bridges []host.Address
	for _, o := range status.Obstacles {
		if o.Kind == host.KindInterface {
			bridges = append(bridges, host.Address{Subnet: o.Prefix, Link: o.Link})
		}
	}
	subnets := engine.PluginSubnets(networks)
	for i, s := range subnets {
		subnets[i] = s.Completed(bridges)
	}
	status.NameNetworks(subnets)
}
