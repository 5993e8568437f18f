package main

import (
	"context"
	"io"
	"os"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
)

func addSettingFlags(cmd *cobra.Command) {
	for _, name := range settings.Names() {
		cmd.Flags().String(name.Flag(), "", name.Description()+" [$"+string(name)+"]")
	}
}

// rawSettings takes each setting from its flag, or else from the environment.
func rawSettings(cmd *cobra.Command) settings.Raw {
	raw := settings.Raw{}
	for _, name := range settings.Names() {
		if raw[name] = os.Getenv(string(name)); cmd.Flags().Changed(name.Flag()) {
			raw[name] = cmd.Flags().Lookup(name.Flag()).Value.String()
		}
	}
	return raw
}

// ownSettings returns the settings for a command that reads the host itself.
func ownSettings(cmd *cobra.Command) (settings.Settings, error) {
	raw := rawSettings(cmd)
	delete(raw, settings.LogLevel) // Nothing is logged, and other programs use this name.
	s := settings.Parse(raw)
	return s, s.Err
}

// advisor returns the plugin if it can be reached, and else a stand-in that
// runs the same decisions on this process's view of the host.
func (c *cli) advisor(cmd *cobra.Command) (_ api.Advisor, reached bool, _ error) {
	client, unreachable := control.Dial(c.socket)
	if unreachable == nil {
		for _, name := range settings.Names() {
			if cmd.Flags().Changed(name.Flag()) {
				c.notef("--%s is not used, because the plugin answers with its own settings; add --socket '' to leave it out", name.Flag())
			}
		}
		return client, true, nil
	}
	s, err := ownSettings(cmd)
	if err != nil {
		return nil, false, err
	}
	c.notef("the plugin cannot be reached (%v), so its settings, its memory and its networks without a bridge are not seen", unreachable)
	log := logrus.New()
	log.SetOutput(io.Discard)
	return service.New(s, "", log), false, nil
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
