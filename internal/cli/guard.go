package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
)

func (c *cli) guardCommand() *cobra.Command {
	var search dockerd.Search
	guard := &cobra.Command{
		Use:   "guard",
		Short: "Protect the networks that name no driver",
		Long: `The guard makes the agent an authorization plugin of dockerd. It refuses harmful
pins, and steers Docker's own choice of a subnet, whoever makes the network.

Every API call then waits for the agent. If that hangs or is gone, Docker's API
stops and dockerd does not start. 'sudo safe-ipam guard off' brings both back.`,
		Example: "  sudo safe-ipam guard on",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say 'guard on', 'guard off' or 'guard status'")
		},
	}
	guard.PersistentFlags().StringVar(&search.ConfigFile, "config-file", "", "dockerd's daemon.json `FILE` (default the running daemon's)")
	guard.PersistentFlags().StringVar(&search.PIDFile, "pidfile", "", "dockerd's pid `FILE` (default the running daemon's)")
	add := func(name, short string, run func(context.Context, dockerd.Search) error) {
		cmd := &cobra.Command{Use: name, Short: short, Example: "  sudo safe-ipam guard " + name, Args: cobra.NoArgs, RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			search.Engine = c.target
			return run(cmd.Context(), search)
		})}
		guard.AddCommand(c.withJSON(cmd))
	}
	add("on", "Add the agent to daemon.json's authorization plugins, and reload dockerd", c.guardOn)
	add("off", "Take it out again, even if it is hung or gone", c.guardOff)
	add("status", "Say whether calls really pass through the guard", c.guardStatus)
	return guard
}

func daemonToChange(search dockerd.Search) (dockerd.Daemon, error) {
	if os.Geteuid() != 0 {
		return dockerd.Daemon{}, errors.New("this edits daemon.json and signals dockerd, so run it with sudo")
	}
	search.Sole = true
	return dockerd.Find(search)
}

func (c *cli) guardOn(ctx context.Context, search dockerd.Search) error {
	d, err := daemonToChange(search)
	if err != nil {
		return err
	}
	r, err := setup.GuardOn(ctx, d, c.installOptions().Waiting)
	if err != nil {
		return err
	}
	existing, err := audit.Run(ctx, audit.Options{Socket: c.socket, Engine: d.Engine, Leaks: audit.NoLeaks})
	if r.WouldRefuse, r.Skipped = existing.WouldRefuse(), existing.Skipped; err != nil {
		r.Skipped = append(r.Skipped, fmt.Sprintf("the existing networks: %v; run 'safe-ipam doctor'", err))
	}
	c.noteEach("could not examine ", r.Skipped...)
	return report(c, r, true, func() {
		c.printGuard(r)
		c.printf("If Docker's API ever stops, or dockerd does not start: sudo safe-ipam guard off")
		if r.Plugin == docker.HostAgentName {
			c.printf("From now on the agent must run whenever dockerd starts. For the .deb's service: sudo systemctl enable safe-ipam-agent")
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
	g, err := setup.GuardOff(ctx, d)
	if err != nil {
		return err
	}
	return report(c, g, true, func() {
		if c.printGuard(g); g.Stopped {
			c.printf("dockerd is not running, and %s no longer keeps it from starting: sudo systemctl reset-failed docker; sudo systemctl start docker", g.ConfigFile)
		}
	})
}

func (c *cli) guardStatus(ctx context.Context, search dockerd.Search) error {
	g, err := setup.GuardStatus(ctx, search)
	if err != nil {
		return err
	}
	return report(c, g, g.Active, func() { c.printGuard(g) })
}

func (c *cli) printGuard(g setup.Guard) {
	switch {
	case g.Blocked != "":
		c.printf("Docker's API is blocked: %s; if that is the guard, run 'sudo safe-ipam guard off'", g.Blocked)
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
		c.printf("Docker does not show its address pools until its next restart. Until then the guard steers around ranges in use, but not remembered ones.")
	}
}
