package main

import (
	"errors"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"safe-ipam/internal/agent"
	"safe-ipam/internal/settings"
)

func (c *cli) agentCommand() *cobra.Command {
	var pluginSocket string
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Run the agent as a host process",
		Long: `Run the agent as a host process, as root. It repairs the driver's state by itself,
starts the containers that a leak kept down, logs doctor's findings, serves metrics,
gives the driver's answers to whoever may use the engine's socket, and can be the guard.

It waits for the engine and the driver, and outlasts their restarts.`,
		Example: "  safe-ipam agent --metrics 127.0.0.1:9477",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if c.socket == "" {
				return errors.New("--socket must not be empty")
			}
			signal.Ignore(syscall.SIGPIPE) // As in serve.
			ctx, stop := interruptible()
			defer stop()
			build := currentBuild()
			return agent.Run(ctx, agent.Config{
				Socket: c.socket, Engine: c.engine, Start: startSettings(cmd, settings.AgentNames()),
				PluginSocket: pluginSocket, Version: build.Version, Commit: build.Commit,
			}, c.logger(pluginSocket != ""))
		},
	}
	cmd.Flags().StringVar(&pluginSocket, "plugin-socket", "", "for the managed plugin: the socket that the engine waits for")
	_ = cmd.Flags().MarkHidden("plugin-socket")
	addInstallationFlag(cmd, new(string))
	addSettingFlags(cmd, settings.AgentNames())
	return cmd
}
