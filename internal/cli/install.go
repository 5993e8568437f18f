package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/plugin"
)

func (c *cli) installOptions() setup.Options {
	return setup.Options{Engine: c.target, Socket: c.socket, Settings: settings.Raw{}, Waiting: func() { c.notef("waiting for another install to end") }}
}

func (c *cli) installCommand() *cobra.Command {
	var (
		binary   string
		noAgent  bool
		fromMake []string
	)
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install or upgrade the driver and the agent, as managed plugins",
		Long: `Install the driver and the agent as managed plugins, from this very binary. It
needs Docker, but no checkout, registry or root.

Run again, it upgrades or applies what differs, and otherwise changes nothing.
Settings that are not given stay as they are. Running containers are not
disturbed. If it is interrupted, run it again. While the guard is on, an upgrade
takes root.

The agent is granted the Engine API, which is as good as root. The driver is not.`,
		Example: `  safe-ipam install
  safe-ipam install --exclude 10.20.0.0/16 --metrics 127.0.0.1:9477 --json`,
		Args: cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			opts := c.installOptions()
			opts.Binary, opts.NoAgent = cmp.Or(binary, "/proc/self/exe"), noAgent
			start := settings.ReadStart(settings.AllNames(), cmd.Flags(), os.Getenv)
			for _, name := range start.Flagged { // The environment is not meant for the plugins.
				opts.Settings[name] = start.Values[name]
			}
			if err := c.addMakeVariables(opts.Settings, fromMake); err != nil {
				return err
			}
			for _, name := range settings.AgentNames() {
				if noAgent && opts.Settings[name] != "" {
					return fmt.Errorf("it is the agent that serves %s, so leave out either that or --no-agent", name)
				}
			}
			result, err := setup.Install(cmd.Context(), opts)
			if err != nil {
				return err
			}
			return report(c, result, result.Driver.Problem == "" && (result.Guard == nil || result.Guard.Problem == ""), func() { c.printInstall(result) })
		}),
	}
	cmd.Flags().BoolVar(&noAgent, "no-agent", false, "leave out the agent, or remove it")
	cmd.Flags().StringVar(&binary, "binary", "", "install this `FILE` and not this binary, as for an engine of another architecture")
	cmd.Flags().StringArrayVar(&fromMake, "from-make", nil, "for the Makefile: a variable on its command line, whose value is in the environment")
	_ = cmd.Flags().MarkHidden("from-make")
	for _, name := range settings.AllNames() {
		cmd.Flags().String(name.Flag(), "", name.Description())
	}
	return c.withJSON(cmd)
}

// addMakeVariables takes the settings among make's variables. The others may be meant
// for Go, for Docker or for a Makefile above, so only a likely slip is an error.
func (c *cli) addMakeVariables(given settings.Raw, variables []string) error {
	forTools := regexp.MustCompile(`^(C?GO|DOCKER_|PATH$|HOME$)`)
	for _, variable := range variables {
		switch meant, near := settings.Name(variable).Resembles(); {
		case string(meant) == variable:
			given[meant] = os.Getenv(variable)
		case forTools.MatchString(variable):
		case near:
			return fmt.Errorf("%w Nothing was changed", settings.Name(variable).Check(""))
		default:
			c.notef("%s is not a setting, and is not used here; the settings are %v", variable, settings.AllNames())
		}
	}
	return nil
}

func (c *cli) printInstall(r setup.Result) {
	c.printOutcomes(r)
	c.printSettings(r.Set)
	if r.Driver.Problem != "" {
		c.printf("The driver refuses requests: %s", r.Driver.Problem)
	}
	if r.Agent.Problem != "" {
		c.printf("The agent does not work, so nothing is healed or reported: %s", r.Agent.Problem)
	}
	if r.Guard != nil && r.Guard.Problem != "" {
		c.printf("The guard was turned off for an upgrade, and is still off: %s", r.Guard.Problem)
	} else if r.Guard != nil {
		c.printf("The guard was off for the upgrade, and is on again.")
	}
	if r.Agent.Grants != nil {
		c.printf("The agent is granted %s. --no-agent leaves it out.", strings.Join(r.Agent.Grants, "; "))
	}
	if r.Driver.Action == setup.Installed {
		c.printf("Try: docker network create --ipam-driver safe-ipam demo")
	}
}

func (c *cli) printOutcomes(r setup.Result) {
	for _, o := range []setup.Outcome{r.Driver, r.Agent} {
		c.printf("%s is %s", o.Name, cmp.Or(map[setup.Action]string{setup.Absent: "not installed"}[o.Action], string(o.Action)))
	}
}

func (c *cli) uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "uninstall",
		Short:   "Remove the driver, its state and the agent",
		Long:    "Remove the driver, its state and the agent. It refuses while a network names the driver, or the guard is on.",
		Example: "  safe-ipam uninstall",
		Args:    cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			result, err := setup.Uninstall(cmd.Context(), c.installOptions())
			if err != nil {
				return err
			}
			return report(c, result, true, func() { c.printOutcomes(result) })
		}),
	}
	return c.withJSON(cmd)
}

func (c *cli) setCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "set NAME=VALUE...",
		Short: "Change settings, with no restart",
		Long: `Change settings of the driver and the agent, with no restart. NAME+=VALUE and
NAME-=VALUE edit a list, and NAME= restores the default. A bad value changes nothing.

A value is stored, and holds until that setting's environment variable or flag is
next changed.`,
		Example: `  safe-ipam set EXCLUDE+=10.20.0.0/16
  safe-ipam set POOLS=10.200.0.0/16 METRICS=127.0.0.1:9477`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			edits := make([]settings.Edit, len(args))
			for i, arg := range args {
				var err error
				if edits[i], err = settings.ParseEdit(arg); err != nil {
					return err
				}
			}
			client, err := c.dial()
			if err != nil {
				return fmt.Errorf("set needs the plugin, and %w; enable the plugin, and run this as root or with the agent running; or use 'safe-ipam install' with the setting's flag", err)
			}
			result, err := plugin.Call(cmd.Context(), client, api.SetMethod, edits)
			if err != nil {
				return err
			}
			return report(c, result, true, func() { c.printSettings(result.Settings) })
		},
	}
	return c.withJSON(cmd)
}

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
