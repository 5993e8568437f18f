package main

import (
	"errors"
	"io"
	"os/signal"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/writer"
	"github.com/spf13/cobra"

	"safe-ipam/internal/install"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin"
)

func (c *cli) serveCommand() *cobra.Command {
	var cfg service.Config
	var alias string
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the IPAM driver as a host process",
		Long: `Run the IPAM driver as a host process, as from a systemd unit. Start it before
dockerd. For Docker-in-Docker, see wrap.

A bad setting does not stop it: existing networks keep working, and each new one
is refused with the reason.`,
		Example: "  safe-ipam serve --pools 10.200.0.0/16 --exclude 192.168.0.0/16",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cfg.StateDir == "" || c.socket == "" {
				return errors.New("--socket and --state-dir must not be empty")
			}
			// The engine reads our output, and under live-restore we outlive it.
			signal.Ignore(syscall.SIGPIPE)
			ctx, stop := interruptible()
			defer stop()

			cfg.Start, cfg.Version, cfg.Managed = startSettings(cmd, settings.Names()), currentBuild().Version, alias != ""
			sockets := plugin.Sockets{Main: c.socket, Alias: alias}
			if cfg.Installation != "" {
				cfg.Inherited, sockets.Former = install.InheritedDir, install.FormerSocket(alias)
			}
			log := c.logger(cfg.Managed)
			return plugin.Serve(ctx, service.New(cfg, log), sockets, log)
		},
	}
	addStateDirFlag(cmd, &cfg.StateDir)
	cmd.Flags().StringVar(&alias, "alias-socket", "", "for the managed plugin: a second socket, in the host's plugin directory")
	_ = cmd.Flags().MarkHidden("alias-socket")
	addInstallationFlag(cmd, &cfg.Installation)
	addSettingFlags(cmd, settings.Names())
	return cmd
}

func addStateDirFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "state-dir", "/var/lib/safe-ipam", "where the state is kept")
}

func addInstallationFlag(cmd *cobra.Command, id *string) {
	cmd.Flags().StringVar(id, install.IDFlag, "", "for a managed plugin: the id that the install command gave it")
	_ = cmd.Flags().MarkHidden(install.IDFlag)
}

func (c *cli) logger(managed bool) *logrus.Logger {
	log := logrus.New()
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
