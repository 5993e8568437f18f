package main

import (
	"encoding/json"

	"github.com/docker/cli/cli-plugins/metadata"
	"github.com/spf13/cobra"
)

// dockerPluginName is the file name under which the docker command finds us.
const dockerPluginName = metadata.NamePrefix + "ipam"

// underDocker turns root into "docker ipam". The docker command runs a plugin
// with its own arguments, global flags included.
func (c *cli) underDocker(root *cobra.Command) *cobra.Command {
	docker := &cobra.Command{
		Use: "docker", TraverseChildren: true, SilenceErrors: true, SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	docker.Flags().AddFlagSet(c.engine.Flags)

	root.Use = "ipam"
	// A command without a parent reports an unknown subcommand by itself.
	root.Args, root.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	docker.AddCommand(root, &cobra.Command{
		Use:    metadata.MetadataSubcommandName,
		Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			return json.NewEncoder(c.stdout).Encode(metadata.Metadata{
				SchemaVersion: "0.1.0", Vendor: "safe-ipam", Version: currentBuild().Version, ShortDescription: root.Short,
			})
		},
	})
	return docker
}
