package main

import (
	"encoding/json"

	"github.com/spf13/cobra"
)

// dockerPluginName is the file name under which the docker command finds us.
const dockerPluginName = "docker-ipam"

// underDocker turns root into "docker ipam". The docker command runs a plugin
// with its own arguments, global flags included.
func (c *cli) underDocker(root *cobra.Command) *cobra.Command {
	docker := &cobra.Command{
		Use: "docker", TraverseChildren: true, SilenceErrors: true, SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	flags := docker.Flags()
	flags.StringVarP(&c.engine.Host, "host", "H", "", "")
	flags.StringVarP(&c.engine.Context, "context", "c", "", "")
	flags.StringVar(&c.engine.ConfigDir, "config", "", "")
	flags.StringP("log-level", "l", "", "")
	flags.BoolP("debug", "D", false, "")

	root.Use = "ipam"
	// A command without a parent reports an unknown subcommand by itself.
	root.Args, root.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	docker.AddCommand(root, &cobra.Command{
		Use:    "docker-cli-plugin-metadata",
		Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			return json.NewEncoder(c.stdout).Encode(struct{ SchemaVersion, Vendor, Version, ShortDescription string }{
				"0.1.0", "safe-ipam", currentBuild().Version, root.Short,
			})
		},
	})
	return docker
}
