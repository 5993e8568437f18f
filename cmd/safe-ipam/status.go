package main

import (
	"slices"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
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
		Long: `Show the settings in force, a map of each pool, the networks with their address
use, those outside the current pools that are left to drain, and the obstacles
and hints with their sources. The plugin answers only root.`,
		Example: "  sudo safe-ipam status",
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
	addSettingFlags(cmd)
	return cmd
}

func nameNetworks(status api.Status, networks []engine.Network) {
	var bridges []host.Address
	for _, o := range status.Obstacles {
		if o.Kind == host.KindInterface {
			bridges = append(bridges, host.Address{Subnet: o.Prefix, Link: o.Link})
		}
	}
	for _, n := range networks {
		for _, s := range n.Subnets {
			id, _ := state.NewGrantID(s.Completed(bridges).Subnet, s.Range)
			i := slices.IndexFunc(status.Networks, func(use api.NetworkUse) bool { return use.Subnet == id.Subnet && use.Range == id.Range })
			if i >= 0 && n.IPAMDriver != engine.BuiltInDriver {
				status.Networks[i].Names = append(status.Networks[i].Names, n.Name)
			}
		}
	}
}
