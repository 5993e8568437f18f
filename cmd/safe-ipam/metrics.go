package main

import (
	"time"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/metrics"
	"safe-ipam/plugin"
)

func (c *cli) metricsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "metrics",
		Short: "Print the Prometheus metrics once",
		Long: `Print the Prometheus metrics once: the agent's, or without an agent those of an
audit made now. To have them served, set METRICS=HOST:PORT.`,
		Example: "  safe-ipam metrics",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			ctx, stop := interruptible()
			defer stop()
			if c.socket == plugin.DefaultSocket {
				if text, err := control.New(api.DoorBeside(c.engine.Socket())).Metrics(ctx); err == nil {
					_, err = c.stdout.Write(text)
					return err
				}
			}

			driver, err := control.Dial(c.socket)
			if err != nil {
				c.notef("the plugin cannot be reached: %v", err)
			}
			result, err := doctor.Run(ctx, doctor.Options{Socket: c.socket, Engine: c.engine, Sampled: true})
			if err != nil {
				return err
			}
			c.noteUnexamined(result)
			audit, build := metrics.Audit{Time: time.Now(), Findings: result.Findings, Subnets: engine.PluginSubnets(result.Seen)}, currentBuild()
			return metrics.Source{
				Version: build.Version, Commit: build.Commit, Driver: driver,
				Latest: func() (metrics.Audit, bool) { return audit, result.Complete },
			}.Write(c.stdout)
		},
	}
}
