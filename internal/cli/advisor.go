package cli

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"safe-ipam/internal/agent/replica"
	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/text"
	"safe-ipam/plugin"
)

// This file gives a command the plugin to ask, or its stand-in, and the settings to ask with.

// agentSocket returns the agent's, which stands for the usual driver only.
func (c *cli) agentSocket() string {
	if c.socket != client.DefaultSocket {
		return ""
	}
	return api.AgentSocket(c.target.Socket())
}

// hasAgent reports whether one listens beside dockerd's socket.
func (c *cli) hasAgent() bool {
	_, err := os.Stat(c.agentSocket())
	return err == nil
}

// isExpected reports whether a failure to reach the driver shows that there is meant to be one.
// Most commands work with nothing installed.
func (c *cli) isExpected(unreachable error) bool {
	return c.socket != client.DefaultSocket || !errors.Is(unreachable, client.ErrNoSocket) || c.hasAgent()
}

// dial reaches the driver: directly, or by way of the agent for someone who may use dockerd's socket but not the driver's.
func (c *cli) dial() (*client.Client, error) {
	driver, err := client.Dial(c.socket)
	if errors.Is(err, fs.ErrPermission) {
		if agent, err := client.Dial(c.agentSocket()); err == nil {
			return agent, nil
		}
	}
	return driver, err
}

// advisor returns the driver if it can be reached, and else a stand-in that runs the same decisions
// on this process's view of the host. The command's lists add to the driver's settings.
func (c *cli) advisor(cmd *cobra.Command) (_ api.Advisor, reached bool, _ error) {
	given, err := c.ownSettings(cmd)
	if err != nil {
		return nil, false, err
	}
	driver, unreachable := c.dial()
	if unreachable == nil {
		driver.Given = given
		return driver, true, nil
	}
	last, unseen := c.lastSettings(cmd.Context())
	isInstalled := last.Stored.Set != nil
	if c.socket != "" && (isInstalled || c.isExpected(unreachable)) {
		c.notef("the plugin cannot be reached (%v), so %sits memory and its networks without a bridge are not seen", unreachable, unseen)
	}
	now := site.Reread(last)
	now.Files.Ranges = slices.Concat(now.Files.Ranges, given.Files)
	start := settings.Start{Values: given.Lists.Over(now.InForce()), Flagged: c.start.Flagged}
	return plugin.StandIn(start, now.Files), false, nil
}

// lastSettings returns the settings of a driver that is off: the agent's copy, or else the plugin's environment.
// Unseen names what is then missing.
func (c *cli) lastSettings(ctx context.Context) (_ settings.Record, unseen string) {
	const agentPatience = 5 * time.Second
	agent := client.New(c.agentSocket()).Within(agentPatience)
	defer agent.Close()
	if values, err := client.Call(ctx, agent, api.LastSettingsMethod, api.None{}); err == nil {
		files, _ := client.Call(ctx, agent, api.LastFilesMethod, api.None{}) // They are read again in any case.
		return settings.RecordOf(values, files), ""
	}
	if c.socket == client.DefaultSocket && c.target.IsDefault() {
		if copied, _ := replica.Open(systemd.StateDir); copied.Last() != nil {
			return settings.RecordOf(copied.Last(), copied.Files()), ""
		}
	}
	return settings.RecordOf(c.pluginEnvironment(ctx), settings.Files{}), "its values from 'safe-ipam set', "
}

// pluginEnvironment returns the managed driver's, or nil if there is none to be seen.
func (c *cli) pluginEnvironment(ctx context.Context) settings.Raw {
	if c.socket == "" || c.target.Elsewhere() != nil || !dockerd.AnyRunning() { // A call would have systemd start dockerd.
		return nil
	}
	engine, err := docker.Connect(ctx, c.target)
	if err != nil {
		return nil
	}
	defer engine.Close()
	installed, _ := engine.Plugins(ctx)
	return docker.Environment(installed)
}

// chooser is advisor for a command that chooses or judges a subnet, and so must count what dockerd takes at its next start.
func (c *cli) chooser(cmd *cobra.Command) (_ api.Advisor, reached bool, _ error) {
	advisor, reached, err := c.advisor(cmd)
	if err == nil {
		c.tellDockerdRanges(advisor)
	}
	return advisor, reached, err
}

func (c *cli) tellDockerdRanges(advisor api.Advisor) {
	if next, err := dockerd.Tell(advisor, c.target); err != nil && next.Docker0 != nil {
		c.untold = next.Docker0
		c.notef("the plugin was not told that docker0 is to have %v: %v", next.Docker0, err)
	}
}

func withSettings(cmd *cobra.Command, names []settings.Name) *cobra.Command {
	for _, name := range names {
		addSetting(cmd, name, " [$"+string(name)+"]")
	}
	return cmd
}

// settingFlags returns the settings that a command was given, for another command to repeat.
func settingFlags(cmd *cobra.Command) (flags []string) {
	for _, name := range settings.Names() {
		if flag := cmd.Flags().Lookup(name.Flag()); flag.Changed {
			flags = append(flags, "--"+flag.Name, text.ShellWord(flag.Value.String()))
		}
	}
	return flags
}

func addSetting(cmd *cobra.Command, name settings.Name, usageEnd string) {
	usage := name.Description()
	if name.IsList() {
		usage += "; may be repeated"
	}
	cmd.Flags().Var(&settings.Flag{}, name.Flag(), usage+usageEnd)
}

// ownSettings returns the lists of a command that is no daemon. It reads their files once, since one may be a pipe.
func (c *cli) ownSettings(cmd *cobra.Command) (_ settings.Given, err error) {
	if c.start.Values == nil {
		c.start = c.sharedStart(cmd, slices.DeleteFunc(settings.Names(), func(name settings.Name) bool { return !name.IsList() }))
		c.given.Lists = maps.Clone(c.start.Values)
		maps.DeleteFunc(c.given.Lists, func(_ settings.Name, value string) bool { return value == "" || value == settings.None })
		if err = c.given.Lists.Check(); err == nil {
			c.given.Files, err = site.ReadGiven(c.given.Lists[settings.ExcludeFrom])
		}
		for _, f := range c.given.Files {
			for _, note := range f.Notes {
				c.notef("%s: %s", text.Plain(f.Path), note)
			}
		}
	}
	return c.given, err
}

// sharedStart reads settings where the environment may have been made for another program.
func (c *cli) sharedStart(cmd *cobra.Command, names []settings.Name) settings.Start {
	for _, name := range names {
		if value := settings.OwnEnv(name); value != settings.SharedEnv(name) {
			c.notef("%s=%s is taken for another program's variable, and not used; safe-ipam's own is %s", name, text.Quote(value),
				name.Variable())
		}
	}
	return settings.ReadStart(names, cmd.Flags(), settings.SharedEnv)
}
