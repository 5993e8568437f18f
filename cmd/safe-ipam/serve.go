package main

import (
	"errors"
	"io"
	"os/signal"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/writer"
	"github.com/spf13/cobra"

	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin"
)

func (c *cli) serveCommand() *cobra.Command {
	var stateDir, alias string
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the IPAM driver as a host process",
		Long: `Run the IPAM driver as a host process, from a systemd unit or the entrypoint of
a Docker-in-Docker container. Start it before dockerd.

A bad setting does not stop it: existing networks keep working, and each new one
is refused with the reason.`,
		Example: "  safe-ipam serve --pools 10.200.0.0/16 --exclude 192.168.0.0/16",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if stateDir == "" || c.socket == "" {
				return errors.New("--socket and --state-dir must not be empty")
			}
			// The engine reads our output, and under live-restore we outlive it.
			signal.Ignore(syscall.SIGPIPE)
			ctx, stop := interruptible()
			defer stop()

			s := settings.Parse(rawSettings(cmd))
			log := c.logger(s.LogLevel, alias != "")
			if s.Err != nil {
				log.Errorf("%v; new networks are refused until that is mended", s.Err)
			}
			return plugin.Serve(ctx, service.New(s, stateDir, log), plugin.Sockets{Main: c.socket, Alias: alias}, log)
		},
	}
	cmd.Flags().StringVar(&stateDir, "state-dir", "/var/lib/safe-ipam", "where the state is kept")
	cmd.Flags().StringVar(&alias, "alias-socket", "", "for the managed plugin: a second socket, in the host's plugin directory")
	_ = cmd.Flags().MarkHidden("alias-socket")
	addSettingFlags(cmd)
	return cmd
}

func (c *cli) logger(level logrus.Level, managed bool) *logrus.Logger {
	log := logrus.New()
	log.SetLevel(level)
	// Without colours logrus quotes every value, so none can forge a line.
	log.SetFormatter(&logrus.TextFormatter{DisableColors: true, DisableTimestamp: managed})
	log.SetOutput(c.stderr)
	if managed {
		// The engine logs a plugin's stdout as info, and its stderr as error.
		log.SetOutput(io.Discard)
		log.AddHook(&writer.Hook{Writer: c.stderr, LogLevels: logrus.AllLevels[:logrus.InfoLevel]})
		log.AddHook(&writer.Hook{Writer: c.stdout, LogLevels: logrus.AllLevels[logrus.InfoLevel:]})
	}
	return log
}
