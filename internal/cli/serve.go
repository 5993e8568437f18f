package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/writer"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/agent"
	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/wrap"
	"safe-ipam/plugin"
	"safe-ipam/plugin/arp"
)

func (c *cli) serveCommand() *cobra.Command {
	var cfg plugin.Config

	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the IPAM driver as a host process",
		Long: `Run the IPAM driver as a host process, as from a systemd unit. Start it before
dockerd. For Docker-in-Docker, see wrap.

A bad setting does not stop it: existing networks keep working, and each new one
is refused with the reason.`,
		Example: "  safe-ipam serve --pools 10.200.0.0/16 --exclude 192.168.0.0/16",
		Args:    cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			if cfg.StateDir == "" || c.socket == "" {
				return errors.New("--socket and --state-dir must not be empty")
			}
			// dockerd reads our output, and under live-restore we outlive it.
			signal.Ignore(syscall.SIGPIPE)

			cfg.Start = settings.ReadStart(settings.Names(), cmd.Flags(), settings.OwnEnv)
			cfg.Version = c.build.Version
			cfg.Socket = c.socket
			cfg.Deployment = api.HostProcess
			if cfg.Alias != "" {
				cfg.Deployment = api.ManagedPlugin
			}
			if cfg.Installation != "" && cfg.Deployment == api.ManagedPlugin {
				cfg.Inherited = install.InheritedDir
				cfg.Former = install.FormerSocket(cfg.Alias)
			}
			group, ctx := errgroup.WithContext(cmd.Context())
			if cfg.Installation != "" {
				group.Go(func() error { return install.HoldCalls(ctx) })
			}
			log := c.logger(cfg.Deployment)
			cfg.Announce = arp.NewAnnouncer(func(err error) {
				log.Warnf("cannot send ARP, so from Docker 28 a restarted container may be out of reach for a minute: %v; "+
					"give the driver CAP_NET_RAW", err)
			}).Announce
			group.Go(func() error { return plugin.New(cfg, log).Serve(ctx) })
			return group.Wait()
		}),
	}
	addStateDirFlag(cmd, &cfg.StateDir)
	addManagedFlag(cmd, &cfg.Alias, "alias-socket")
	addManagedFlag(cmd, &cfg.Installation, install.IDFlag)
	return withSettings(cmd, settings.Names())
}

func addStateDirFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "state-dir", "/var/lib/safe-ipam", "where the state is kept")
}

func addManagedFlag(cmd *cobra.Command, value *string, name string) {
	cmd.Flags().StringVar(value, name, "", "for the entrypoint of a managed plugin")
	_ = cmd.Flags().MarkHidden(name)
}

func (c *cli) logger(deployment api.Deployment) *logrus.Logger {
	managed := deployment == api.ManagedPlugin
	log := logrus.New()
	// Without colours logrus quotes every value, so none can forge a line.
	log.SetFormatter(&logrus.TextFormatter{DisableColors: true, DisableTimestamp: managed})
	log.SetOutput(c.stderr)
	if managed {
		// dockerd logs a plugin's stdout as info, and its stderr as error.
		log.SetOutput(io.Discard)
		log.AddHook(&writer.Hook{Writer: c.stderr, LogLevels: logrus.AllLevels[:logrus.InfoLevel]})
		log.AddHook(&writer.Hook{Writer: c.stdout, LogLevels: logrus.AllLevels[logrus.InfoLevel:]})
	}
	return log
}

func (c *cli) agentCommand() *cobra.Command {
	var pluginSocket, stateDir string
	var keepDriver, wrapped bool
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Run the agent as a host process",
		Long: `Run the agent as a host process, as root. It repairs the driver's state by itself,
starts the containers that a leak kept down, logs doctor's findings, serves metrics,
gives the driver's answers to whoever may use Docker's socket, and can be the guard.

It waits for Docker and the driver, and outlasts their restarts.`,
		Example: "  safe-ipam agent --metrics 127.0.0.1:9477",
		Args:    cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			if c.socket == "" {
				return errors.New("--socket must not be empty")
			}
			signal.Ignore(syscall.SIGPIPE) // As in serve.

			deployment := api.HostProcess
			switch {
			case pluginSocket != "":
				deployment = api.ManagedPlugin
			case wrapped:
				deployment = api.Wrapped
			case keepDriver:
				deployment = api.Service
			}
			return agent.Run(cmd.Context(), agent.Config{
				Deployment:  deployment,
				Socket:      c.socket,
				Engine:      c.target,
				Start:       settings.ReadStart(settings.AgentNames(), cmd.Flags(), settings.OwnEnv),
				StateDir:    stateDir,
				GuardSocket: cmp.Or(pluginSocket, os.Getenv(fallback.Variable)),
				Reinstall:   c.reinstall,
				Version:     c.build.Version,
				Commit:      c.build.Commit,
			}, c.logger(deployment))
		}),
	}
	cmd.Flags().StringVar(&stateDir, "state-dir", "/run/safe-ipam-agent", "where a copy of the driver's settings is kept")
	cmd.Flags().BoolVar(&keepDriver, "keep-driver", false, "put the managed driver back if it is removed, and end it if it hangs")
	cmd.Flags().BoolVar(&wrapped, wrap.AgentFlag, false, "")
	cmd.Flags().Lookup(wrap.AgentFlag).Hidden = true
	addManagedFlag(cmd, &pluginSocket, "plugin-socket")
	addManagedFlag(cmd, new(string), install.IDFlag)
	return withSettings(cmd, settings.AgentNames())
}

// reinstall is an agent.Reinstall.
func (c *cli) reinstall(ctx context.Context, engine *docker.Client, kept agent.KeptDriver) (done string, _ error) {
	keeper := install.Keeper{Engine: c.target, Settings: kept.Settings, Started: kept.Started, Gone: kept.Gone}
	action, err := keeper.Keep(ctx, engine)
	if action == install.Unchanged {
		return "", err
	}
	return string(action), err
}

func (c *cli) wrapCommand() *cobra.Command {
	opts := wrap.Options{Engine: c.target, Notef: c.notef}
	cmd := &cobra.Command{
		Use:   "wrap [flags] -- COMMAND [ARG...]",
		Short: "Run dockerd with the driver, the agent and the guard, for Docker-in-Docker",
		Long: `Start the driver and the agent, and then run the command with flags for the guard and
safe pools added. It is dockerd, or an entrypoint that passes its arguments on to
dockerd. What the arguments or daemon.json set already is left out.

Signals and the exit status are passed on. If it cannot protect, it exits with 2
before dockerd starts.`,
		Example: `  safe-ipam wrap -- dockerd
  safe-ipam wrap --exclude 10.20.0.0/16 -- dockerd-entrypoint.sh`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 || opts.StateDir == "" || c.socket == "" {
				return errors.New("it needs a command, and --socket and --state-dir must not be empty")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			opts.Command = args
			opts.Socket = c.socket
			opts.Settings = c.sharedStart(cmd, settings.AllNames()).Values
			status, err := wrap.Run(opts)
			if err != nil {
				return fmt.Errorf("cannot protect dockerd: %w", err)
			}
			return exit(status)
		},
	}
	cmd.Flags().SetInterspersed(false)
	addStateDirFlag(cmd, &opts.StateDir)
	return withSettings(cmd, settings.AllNames())
}
