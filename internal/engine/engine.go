// Package engine reads the Engine API for the command line.
package engine

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
)

// The names under which the plugin is meant to be installed and used.
const (
	DriverName = "safe-ipam"
	PluginName = "safe-ipam:v1"
)

// BuiltInDriver is the name of Docker's own IPAM driver.
const BuiltInDriver = "default"

// NamesPlugin reports whether an IPAM driver's name is safe-ipam's, with or
// without a registry and a tag.
func NamesPlugin(driver string) bool {
	name, _, _ := strings.Cut(path.Base(driver), ":")
	return name == DriverName
}

// An Engine is a Docker daemon that has answered.
type Engine struct {
	api *client.Client
	// skipsGateways says that it asks for none that a network would not use, as from Docker 28.
	skipsGateways bool
}

// Connect reaches the engine that the docker command would.
func Connect(ctx context.Context, target Target) (*Engine, error) {
	options, err := target.clientOptions()
	if err != nil {
		return nil, err
	}
	c, err := newClient(options)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	ping, err := c.Ping(ctx, client.PingOptions{NegotiateAPIVersion: true})
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return &Engine{c, versions.GreaterThanOrEqualTo(ping.APIVersion, "1.48")}, nil
}

// Close drops the connection.
func (e *Engine) Close() {
	_ = e.api.Close()
}

// Host returns the engine's address.
func (e *Engine) Host() string {
	return e.api.DaemonHost()
}

// Confinement names what keeps the engine's networks in a namespace or a
// machine of their own, if anything does.
func (e *Engine) Confinement(ctx context.Context) (string, error) {
	result, err := e.api.Info(ctx, client.InfoOptions{})
	switch {
	case err != nil:
		return "", err
	case strings.Contains(result.Info.OperatingSystem, "Docker Desktop"):
		return "Docker Desktop", nil
	case slices.Contains(result.Info.SecurityOptions, "name=rootless"):
		return "rootless Docker", nil
	}
	return "", nil
}

// A Plugin is an installation of safe-ipam as a managed plugin.
type Plugin struct {
	Name string
	// Reference is where it was pulled from, if it was.
	Reference string
	Enabled   bool
	Settings  settings.Raw
}

// Plugins returns the installations of safe-ipam, under whatever name.
func (e *Engine) Plugins(ctx context.Context) ([]Plugin, error) {
	result, err := e.api.PluginList(ctx, client.PluginListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing Docker's plugins: %w", err)
	}
	var plugins []Plugin
	for _, p := range result.Items {
		if p.Config.Interface.Socket != DriverName+".sock" {
			continue
		}
		env := settings.Raw{}
		for _, entry := range p.Settings.Env {
			name, value, _ := strings.Cut(entry, "=")
			env[settings.Name(name)] = value
		}
		plugins = append(plugins, Plugin{p.Name, p.PluginReference, p.Enabled, env})
	}
	return plugins, nil
}

// Challenge reports whether the driver name leads to the plugin that issued
// token. See api.ChallengeOption.
func (e *Engine) Challenge(ctx context.Context, driver string, token api.Token) bool {
	created, err := e.api.NetworkCreate(ctx, "safe-ipam-check-"+string(token), client.NetworkCreateOptions{
		Driver: "bridge",
		IPAM:   &network.IPAM{Driver: driver, Options: map[string]string{api.ChallengeOption: string(token)}},
	})
	if err == nil { // Some other driver has this name.
		_, _ = e.api.NetworkRemove(context.WithoutCancel(ctx), created.ID, client.NetworkRemoveOptions{})
		return false
	}
	return strings.Contains(err.Error(), api.ChallengeAnswer)
}
