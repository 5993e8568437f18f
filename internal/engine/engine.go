// Package engine calls the Engine API for the command line and the agent.
package engine

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"

	"safe-ipam/internal/api"
)

// The names under which the plugin is meant to be installed and used.
const (
	DriverName = "safe-ipam"
	PluginName = "safe-ipam:v1"
	AgentName  = "safe-ipam-agent:v1"
	// HostAgentName is that of an agent that runs as a host process.
	HostAgentName = "safe-ipam-agent"
)

// BuiltInDriver is the name of Docker's own IPAM driver.
const BuiltInDriver = "default"

// NamesPlugin reports whether an IPAM driver's name is safe-ipam's, with or
// without a registry and a tag.
func NamesPlugin(driver string) bool {
	return bareName(driver) == DriverName
}

// NamesAgent is NamesPlugin for the agent.
func NamesAgent(plugin string) bool {
	return bareName(plugin) == HostAgentName
}

func bareName(plugin string) string {
	name, _, _ := strings.Cut(path.Base(plugin), ":")
	return name
}

// SocketOf returns where the engine looks for a plugin that is a host process.
func SocketOf(plugin string) string {
	return "/run/docker/plugins/" + plugin + ".sock"
}

// An Engine is a Docker daemon that has answered.
type Engine struct {
	api    *client.Client
	direct *Direct // for what that cannot ask
	// version is the newest of the API that it speaks.
	version string
}

// The API versions of the engines that changed something of note.
const (
	docker25 = "1.44"
	// From 28 a bridge can be isolated, or do without IPv4, and no gateway is asked for that
	// a network would not use.
	docker28 = "1.48"
)

func (e *Engine) since(version string) bool {
	return versions.GreaterThanOrEqualTo(e.version, version)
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
	ctx, cancel := context.WithTimeout(ctx, target.patience())
	defer cancel()
	ping, err := c.Ping(ctx, client.PingOptions{NegotiateAPIVersion: true})
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return &Engine{c, target.Direct(), ping.APIVersion}, nil
}

// TakesHostBits reports whether it accepts a subnet such as 10.1.0.5/24, as before Docker 25.
func (e *Engine) TakesHostBits() bool {
	return !e.since(docker25)
}

// Close drops the connection.
func (e *Engine) Close() {
	_ = e.api.Close()
	e.direct.Close()
}

// Host returns the engine's address.
func (e *Engine) Host() string {
	return e.api.DaemonHost()
}

// A Standing is what an engine says of itself.
type Standing struct {
	// Confinement names what keeps its networks in a namespace or a machine of their own, if anything does.
	Confinement string
	Swarm       Membership
}

// Standing asks the engine.
func (e *Engine) Standing(ctx context.Context) (s Standing, _ error) {
	result, err := e.api.Info(ctx, client.InfoOptions{})
	switch {
	case strings.Contains(result.Info.OperatingSystem, "Docker Desktop"):
		s.Confinement = "Docker Desktop"
	case slices.Contains(result.Info.SecurityOptions, "name=rootless"):
		s.Confinement = "rootless Docker"
	}
	s.Swarm = membershipOf(result.Info.Swarm)
	return s, err
}

// Identity returns the engine's id, and its architecture as Go names it.
func (e *Engine) Identity(ctx context.Context) (id, arch string, _ error) {
	info, err := e.api.Info(ctx, client.InfoOptions{})
	if err != nil {
		return "", "", err
	}
	version, err := e.api.ServerVersion(ctx, client.ServerVersionOptions{})
	return info.Info.ID, version.Arch, err
}

// Challenge reports whether the driver name leads to the plugin that issued
// token. It fails if the engine's answer does not say. See api.ChallengeOption.
func (e *Engine) Challenge(ctx context.Context, driver string, token api.Token) (bool, error) {
	created, err := e.api.NetworkCreate(ctx, "safe-ipam-check-"+string(token), client.NetworkCreateOptions{
		Driver: "bridge",
		IPAM:   &network.IPAM{Driver: driver, Options: map[string]string{api.ChallengeOption: string(token)}},
	})
	if err == nil { // Some other driver has this name.
		_, _ = e.api.NetworkRemove(context.WithoutCancel(ctx), created.ID, client.NetworkRemoveOptions{})
		return false, nil
	}
	says := func(words string) bool { return strings.Contains(err.Error(), words) }
	switch {
	case says(api.ChallengeAnswer):
		return true, nil
	case says(api.ChallengeStranger), says(fmt.Sprintf("plugin %q not found", driver)), says("invalid ipam driver"):
		return false, nil
	}
	return false, fmt.Errorf("asking Docker whether it uses this plugin: %w", err)
}

// MentionsIPAM reports whether a message of the engine's is about a call to an IPAM plugin.
func MentionsIPAM(message string) bool {
	return strings.Contains(message, "IpamDriver.")
}
