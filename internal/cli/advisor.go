package cli

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin"
)

// This file says which driver a command asks, and with which settings.

// agentSocket returns the agent's, which stands for the usual driver only.
func (c *cli) agentSocket() string {
	if c.socket != plugin.DefaultSocket {
		return ""
	}
	return api.AgentSocket(c.target.Socket())
}

// dial reaches the plugin: directly, or by way of the agent for someone who may use
// the engine's socket but not the plugin's.
func (c *cli) dial() (*plugin.Client, error) {
	client, err := plugin.Dial(c.socket)
	if errors.Is(err, fs.ErrPermission) {
		if client, err := plugin.Dial(c.agentSocket()); err == nil {
			return client, nil
		}
	}
	return client, err
}

// advisor returns the plugin if it can be reached, and else a stand-in that
// runs the same decisions on this process's view of the host.
func (c *cli) advisor(cmd *cobra.Command) (_ api.Advisor, reached bool, _ error) {
	start, bad := ownSettings(cmd)
	client, unreachable := c.dial()
	if unreachable == nil {
		for _, name := range start.Flagged {
			c.notef("--%s is not used, because the plugin answers with its own settings; add --socket '' to leave it out", name.Flag())
		}
		return client, true, nil
	}
	if bad != nil {
		return nil, false, bad
	}
	c.notef("the plugin cannot be reached (%v), so its settings, its memory and its networks without a bridge are not seen", unreachable)
	return plugin.StandIn(start), false, nil
}

// networks returns those of the engine.
func (c *cli) networks(ctx context.Context) (docker.Networks, error) {
	engine, err := docker.Connect(ctx, c.target)
	if err != nil {
		return nil, err
	}
	defer engine.Close()
	return engine.Networks(ctx)
}

func withSettings(cmd *cobra.Command, names []settings.Name) *cobra.Command {
	for _, name := range names {
		cmd.Flags().String(name.Flag(), "", name.Description()+" [$"+string(name)+"]")
	}
	return cmd
}

// ownSettings returns the settings for a command that reads the host itself.
func ownSettings(cmd *cobra.Command) (settings.Start, error) {
	start := settings.ReadStart(settings.Names(), cmd.Flags(), os.Getenv)
	delete(start.Values, settings.LogLevel) // Nothing is logged, and other programs use this name.
	return start, settings.Parse(start.Values).Err
}
