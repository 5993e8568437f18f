package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
)

func (c *cli) guardCommand() *cobra.Command {
	var search dockerd.Search
	guard := &cobra.Command{
		Use:   "guard",
		Short: "Refuse a harmful pin of any network, before it does harm",
		Long: `The guard makes the agent an authorization plugin of dockerd. It refuses harmful
pins, and steers Docker's own choice of a subnet, whoever makes the network.

Every API call then passes through the agent. Under systemd or wrap the guard fails
open: if the agent hangs or is gone, Docker goes on without it within 10 seconds.
Elsewhere Docker would stop, so 'guard on' refuses unless given --unsupervised.`,
		Example: "  sudo safe-ipam guard on",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say 'guard on', 'guard off' or 'guard status'")
		},
	}
	addDaemonFlags(guard.PersistentFlags(), &search)
	add := func(name, short string, run func(context.Context, dockerd.Search) error) *cobra.Command {
		cmd := &cobra.Command{Use: name, Short: short, Example: "  sudo safe-ipam guard " + name, Args: cobra.NoArgs,
			RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
				search.Engine = c.target
				return run(cmd.Context(), search)
			})}
		guard.AddCommand(c.withJSON(cmd))
		return cmd
	}
	var unsupervised bool
	on := add("on", "Add the agent to daemon.json's authorization plugins, and reload dockerd",
		func(ctx context.Context, search dockerd.Search) error {
			return c.guardOn(ctx, search, unsupervised)
		})
	on.Flags().BoolVar(&unsupervised, "unsupervised", false, "do so even where nothing can make the guard fail open")
	add("off", "Take it out again, even if it is hung or gone", c.guardOff)
	add("status", "Say whether calls really pass through the guard", c.guardStatus)
	return guard
}

func addDaemonFlags(flags *pflag.FlagSet, search *dockerd.Search) {
	flags.StringVar(&search.ConfigFile, "config-file", "", "dockerd's daemon.json `FILE` (default the running daemon's)")
	flags.StringVar(&search.PIDFile, "pidfile", "", "dockerd's pid `FILE` (default the running daemon's)")
}

func daemonToChange(search dockerd.Search) (dockerd.Daemon, error) {
	if os.Geteuid() != 0 {
		return dockerd.Daemon{}, errors.New("this edits daemon.json and signals dockerd, so run it with sudo")
	}
	search.Sole = true
	d, err := dockerd.Find(search)
	if err != nil {
		return d, err
	}
	return d, d.CheckFile()
}

func (c *cli) guardOn(ctx context.Context, search dockerd.Search, unsupervised bool) error {
	d, err := daemonToChange(search)
	if err != nil {
		return err
	}
	progress := c.startProgress()
	r, err := install.GuardOn(ctx, d, unsupervised, progress.say)
	progress.end()
	if err != nil {
		return err
	}
	existing, err := audit.Sources{Socket: c.socket, Engine: d.Engine, Leaks: audit.NoLeaks}.Run(ctx, audit.Request{})
	r.WouldRefuse = existing.WouldRefuse()
	r.Skipped = existing.Skipped
	if err != nil {
		r.Skipped = append(r.Skipped, fmt.Sprintf("the existing networks: %v; run 'safe-ipam doctor'", err))
	}
	c.noteEach("could not examine ", r.Skipped...)
	return report(c, r, r.Active && r.Pending == "", func() {
		c.printGuard(r)
		if !r.Supervised {
			c.printf("If Docker's API ever stops, or dockerd does not start: sudo safe-ipam guard off")
		}
		if !r.Supervised && r.Plugin == docker.HostAgentName {
			c.printf("From now on the agent must run whenever dockerd starts.")
		}
		if len(r.WouldRefuse) > 0 {
			c.printf("These networks stay as they are, but the guard would refuse to make them again with the same subnet pinned:")
			c.printFindings(r.WouldRefuse)
		}
	})
}

func (c *cli) guardOff(ctx context.Context, search dockerd.Search) error {
	d, err := daemonToChange(search)
	if err != nil {
		return err
	}
	g, err := install.GuardOff(ctx, d, search.ConfigFile != "")
	if err != nil {
		return err
	}
	return report(c, g, g.Pending == "", func() {
		c.printGuard(g)
		if g.Pending != "" && g.Blocked != "" {
			c.printf("To have the API back at once, and at that cost: sudo kill -HUP %d", d.PID)
		} else if g.Stopped {
			c.printf("dockerd is not running, and %s no longer keeps it from starting: sudo systemctl reset-failed docker; "+
				"sudo systemctl start docker", g.ConfigFile)
		}
	})
}

func (c *cli) guardStatus(ctx context.Context, search dockerd.Search) error {
	g, err := install.GuardStatus(ctx, search)
	if err != nil {
		return err
	}
	return report(c, g, g.Active, func() { c.printGuard(g) })
}

func (c *cli) printGuard(g install.Guard) {
	switch {
	case g.Pending != "":
		c.printf("%s is ready, and the change waits for a restart of Docker, since %s: sudo systemctl restart docker",
			g.ConfigFile, g.Pending)
		return
	case g.Blocked != "":
		c.printf("Docker's API is blocked: %s; if that is the guard, run 'sudo safe-ipam guard off'", g.Blocked)
	case g.Active && g.Supervised:
		c.printf("The guard is on, and fails open: Docker's calls pass through %s.", g.Plugin)
	case g.Active:
		c.printf("The guard is on: Docker's calls pass through %s.", g.Plugin)
	case g.Configured:
		c.printf("The guard is configured, but calls do not pass through it; run 'sudo safe-ipam guard on'")
	default:
		c.printf("The guard is off.")
	}
	if g.Active && !g.Configured && g.ConfigFile != "" {
		c.printf("%s is not seen to name it, so it may be off after a restart; run 'sudo safe-ipam guard on'", g.ConfigFile)
	}
	if g.PoolsUnknown {
		c.printf("Docker does not show its address pools until its next restart. " +
			"Until then the guard steers around ranges in use, but not remembered ones.")
	}
}
