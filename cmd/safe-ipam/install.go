package main

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
)

func (c *cli) installOptions() install.Options {
	return install.Options{Engine: c.engine, Socket: c.socket, Settings: settings.Raw{}, Waiting: func() { c.notef("waiting for another install to end") }}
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
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible()
			defer stop()
			opts := c.installOptions()
			opts.Binary, opts.NoAgent = cmp.Or(binary, "/proc/self/exe"), noAgent
			start := startSettings(cmd, settings.AllNames())
			for _, name := range start.Flagged {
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
			result, err := install.Install(ctx, opts)
			if err != nil {
				return err
			}
			return report(c, result, result.Driver.Problem == "" && (result.Guard == nil || result.Guard.Problem == ""), func() { c.printInstall(result) })
		},
	}
	cmd.Flags().BoolVar(&noAgent, "no-agent", false, "leave out the agent, or remove it")
	cmd.Flags().StringVar(&binary, "binary", "", "install this `FILE` and not this binary, as for an engine of another architecture")
	cmd.Flags().StringArrayVar(&fromMake, "from-make", nil, "for the Makefile: a variable on its command line, whose value is in the environment")
	_ = cmd.Flags().MarkHidden("from-make")
	for _, name := range settings.AllNames() {
		cmd.Flags().String(name.Flag(), "", name.Description())
	}
	c.addJSONFlag(cmd)
	return cmd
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

func (c *cli) printInstall(r install.Result) {
	c.printOutcomes(r)
	for _, v := range r.Set {
		c.printf("%s is %s", v.Name, cmp.Or(v.Value, "at its default"))
	}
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
	if r.Driver.Action == install.Installed {
		c.printf("Try: docker network create --ipam-driver safe-ipam demo")
	}
}

func (c *cli) printOutcomes(r install.Result) {
	for _, o := range []install.Outcome{r.Driver, r.Agent} {
		c.printf("%s is %s", o.Name, cmp.Or(map[install.Action]string{install.Absent: "not installed"}[o.Action], string(o.Action)))
	}
}

func (c *cli) uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "uninstall",
		Short:   "Remove the driver, its state and the agent",
		Long:    "Remove the driver, its state and the agent. It refuses while a network names the driver, or the guard is on.",
		Example: "  safe-ipam uninstall",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			ctx, stop := interruptible()
			defer stop()
			result, err := install.Uninstall(ctx, c.installOptions())
			if err != nil {
				return err
			}
			return report(c, result, true, func() { c.printOutcomes(result) })
		},
	}
	c.addJSONFlag(cmd)
	return cmd
}
