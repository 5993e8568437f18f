package cli

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/install"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/text"
)

func (c *cli) installCommand() *cobra.Command {
	var (
		binary               string
		noAgent, fromPackage bool
		fromMake             []string
	)
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install or upgrade the driver and the agent",
		Long: `Install the driver and the agent from this very binary. It needs Docker, but no
checkout or registry. The driver is a managed plugin. The agent is a service if
this runs as root under systemd, and otherwise a managed plugin too.

Run again, it upgrades or applies what differs, and otherwise changes nothing.
Settings that are not given stay as they are. Running containers are not
disturbed, and a failed upgrade leaves the old driver running. If it is interrupted,
run it again. With the service, or while the guard is on, an upgrade takes root.

The agent is granted the Engine API, which is as good as root. The driver is not.`,
		Example: `  safe-ipam install
  safe-ipam install --exclude 10.20.0.0/16 --metrics 127.0.0.1:9477 --json`,
		Args: cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			opts := install.Options{Engine: c.target, Socket: c.socket, Binary: binary, NoAgent: noAgent, OnlyUpgrade: fromPackage}
			opts.Settings = givenSettings(cmd, settings.AllNames())
			if err := c.addMakeVariables(opts.Settings, fromMake); err != nil {
				return err
			}
			c.keepBlankLists(opts.Settings)
			for _, name := range settings.AgentNames() {
				if noAgent && opts.Settings[name] != "" {
					return fmt.Errorf("it is the agent that serves %s, so leave out either that or --no-agent", name)
				}
			}
			progress := c.startProgress()
			opts.Progress = progress.say
			result, err := install.Run(cmd.Context(), opts)
			progress.end()
			if err != nil {
				return err
			}
			if fromPackage && !result.Changed && result.Guard == nil {
				return nil
			}
			return report(c, result, result.Driver.Problem == "" && (result.Guard == nil || result.Guard.Problem == ""),
				func() { c.printInstall(result) })
		}),
	}
	cmd.Flags().BoolVar(&noAgent, "no-agent", false, "leave out the agent, or remove it")
	cmd.Flags().StringVar(&binary, "binary", "", "install this `FILE` and not this binary, as for an engine of another architecture")
	cmd.Flags().
		StringArrayVar(&fromMake, "from-make", nil, "for the Makefile: a variable on its command line, whose value is in the environment")
	cmd.Flags().BoolVar(&fromPackage, "from-package", false,
		"for the .deb and the .rpm: upgrade the service and its driver, and install nothing new")
	_ = cmd.Flags().MarkHidden("from-make")
	_ = cmd.Flags().MarkHidden("from-package")
	for _, name := range settings.AllNames() {
		addSetting(cmd, name, "")
	}
	return c.withJSON(cmd)
}

// givenSettings returns the settings whose flags were given. The environment is not meant for the plugins.
func givenSettings(cmd *cobra.Command, names []settings.Name) settings.Raw {
	given := settings.ReadStart(names, cmd.Flags(), func(settings.Name) string { return "" }).Values
	maps.DeleteFunc(given, func(name settings.Name, _ string) bool { return !cmd.Flags().Changed(name.Flag()) })
	return given
}

// keepBlankLists keeps an unset shell variable from clearing a list. Clearing one takes the word none.
func (c *cli) keepBlankLists(given settings.Raw) {
	for _, name := range settings.Names() {
		switch value, has := given[name]; {
		case !has || !name.IsList() || !name.Same(value, ""):
		case value == settings.None:
			given[name] = ""
		default:
			delete(given, name)
			c.notef("%s is given as empty, and so stays as it is; to clear it, give --%s %s", name, name.Flag(), settings.None)
		}
	}
}

// addMakeVariables takes the settings among make's variables. The others may be meant
// for Go, for Docker or for a Makefile above, so only a likely slip is an error.
func (c *cli) addMakeVariables(given settings.Raw, variables []string) error {
	forTools := regexp.MustCompile(`^(C?GO|DOCKER_|PATH$|HOME$)`)
	for _, variable := range variables {
		switch meant, near := settings.Name(variable).Resembles(); {
		case string(meant) == variable:
			e, _ := settings.ParseEdit(variable + "=" + os.Getenv(variable)) // Install refuses a bad value.
			given[meant] = e.Value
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
	c.printSettings(r.Set)
	if r.Driver.Problem != "" {
		c.printf("The driver refuses requests: %s", r.Driver.Problem)
	}
	if r.Agent.Problem != "" {
		c.printf("The agent does not work, so nothing is healed or reported: %s", r.Agent.Problem)
	}
	if r.Guard != nil && r.Guard.Problem != "" {
		c.printf("The guard is not yet on with the new agent: %s", r.Guard.Problem)
	} else if r.Guard != nil {
		c.printf("The guard is on, with the new agent.")
	}
	if r.Agent.Grants != nil {
		c.printf("The agent is granted %s. --no-agent leaves it out.", strings.Join(r.Agent.Grants, "; "))
	}
	if r.Driver.Action == install.Installed {
		c.printf("Try: docker network create --ipam-driver safe-ipam demo")
		c.printf("That covers only the networks that name the driver. 'sudo safe-ipam protect' covers all.")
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
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			progress := c.startProgress()
			result, err := install.Uninstall(cmd.Context(), install.Options{Engine: c.target, Socket: c.socket, Progress: progress.say})
			progress.end()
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

A value is stored, and holds until that setting is next changed in the settings
file, or in its environment variable or flag.`,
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
			for _, e := range edits {
				if e.Name == settings.ExcludeFrom && e.Op != settings.Remove {
					if err := site.Check(e.Value); err != nil {
						return fmt.Errorf("%w; nothing was changed", err)
					}
				}
			}
			driver, err := c.dial()
			if err != nil {
				return fmt.Errorf("set needs the plugin, and %w; enable the plugin, and run this as root or with the agent running; "+
					"or use 'safe-ipam install' with the setting's flag", err)
			}
			result, err := driver.Set(cmd.Context(), edits)
			if err != nil {
				return err
			}
			for _, was := range result.Former {
				if was.Name.IsList() && slices.ContainsFunc(result.Settings, func(now settings.Value) bool {
					return now.Name == was.Name && now.Value == ""
				}) {
					c.notef("%s is cleared; to put it back, run: safe-ipam set %s", was.Name,
						text.ShellWord(string(was.Name)+"="+was.Value))
				}
			}
			filed, _ := site.ReadSettings(settings.File, nil)
			for _, now := range result.Settings {
				if _, has := filed[now.Name]; has && now.Source == settings.FromSet {
					c.notef("%s has %s too, and takes over again when that line changes or 'safe-ipam protect' runs",
						settings.File, now.Name)
				}
			}
			return report(c, result, true, func() { c.printSettings(result.Settings) })
		},
	}
	return c.withJSON(cmd)
}
