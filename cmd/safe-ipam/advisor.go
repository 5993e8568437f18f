package main

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin"
)

// dial reaches the plugin: directly, or by way of the agent for someone who may use
// the engine's socket but not the plugin's.
func (c *cli) dial() (*control.Client, error) {
	client, err := control.Dial(c.socket)
	if door := c.door(err); door != "" {
		if client, err := control.Dial(door); err == nil {
			return client, nil
		}
	}
	return client, err
}

// door returns the agent's socket, if that could get round a failure to dial.
func (c *cli) door(dialErr error) string {
	if !errors.Is(dialErr, fs.ErrPermission) || c.socket != plugin.DefaultSocket {
		return ""
	}
	return api.DoorBeside(c.engine.Socket())
}

// advisor returns the plugin if it can be reached, and else a stand-in that
// runs the same decisions on this process's view of the host.
func (c *cli) advisor(cmd *cobra.Command) (_ api.Advisor, reached bool, _ error) {
	client, unreachable := c.dial()
	if unreachable == nil {
		for _, name := range settings.Names() {
			if cmd.Flags().Changed(name.Flag()) {
				c.notef("--%s is not used, because the plugin answers with its own settings; add --socket '' to leave it out", name.Flag())
			}
		}
		return widen(client), true, nil
	}
	start, err := ownSettings(cmd)
	if err != nil {
		return nil, false, err
	}
	c.notef("the plugin cannot be reached (%v), so its settings, its memory and its networks without a bridge are not seen", unreachable)
	log := logrus.New()
	log.SetOutput(io.Discard)
	return service.New(service.Config{Start: start}, log), false, nil
}

func (c *cli) noteSkipped(sources []string) {
	for _, source := range sources {
		c.notef("could not read %s", source)
	}
}

// noteVerdict prints all of a verdict on a picked subnet but the subnet.
func (c *cli) noteVerdict(verdict api.Verdict) {
	c.noteSkipped(verdict.Skipped)
	for _, warning := range verdict.Warnings {
		c.notef("%s", warning)
	}
	if !verdict.Accepted {
		c.notef("%s", verdict.Refusal)
	}
}

// existingNetworks returns Docker's networks, or says what follows from not
// knowing them.
func (c *cli) existingNetworks(ctx context.Context, consequence string) []engine.Network {
	docker, err := engine.Connect(ctx, c.engine)
	var networks []engine.Network
	if err == nil {
		defer docker.Close()
		networks, err = docker.Networks(ctx)
	}
	if err != nil {
		c.notef("Docker cannot be reached, so %s: %v", consequence, err)
	}
	return networks
}
