package main

import (
	"errors"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
)

func (c *cli) pickCommand() *cobra.Command {
	var req api.PickRequest
	cmd := &cobra.Command{
		Use:   "pick",
		Short: "Print a subnet that this host does not use",
		Long: `Print a subnet that this host does not use. It reserves nothing, and needs
neither Docker, the plugin nor root.`,
		Example: `  docker network create --subnet "$(safe-ipam pick --size 22)" backend`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("size") && (req.Size < 1 || req.Size > 128 || req.Size > 32 && !req.IPv6) {
				return errors.New("--size is a prefix length: from 1 to 32, or to 128 with --ipv6")
			}
			advisor, _, err := c.advisor(cmd)
			if err != nil {
				return err
			}
			verdict, err := advisor.Pick(req)
			if err != nil {
				return err
			}
			c.noteVerdict(verdict)
			return report(c, verdict, verdict.Accepted, func() {
				if verdict.Accepted {
					c.printf("%s", verdict.Subnet)
				}
			})
		},
	}
	cmd.Flags().IntVar(&req.Size, "size", 0, "prefix length (default: the pool's block size)")
	cmd.Flags().BoolVar(&req.IPv6, "ipv6", false, "pick an IPv6 subnet")
	c.addJSONFlag(cmd)
	addSettingFlags(cmd, settings.Names())
	return cmd
}
