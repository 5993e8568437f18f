package audit

import (
	"context"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

// Method is the call by which the agent audits for the command line.
const Method api.Method[Request, Report] = "/SafeIPAM.Doctor"

// A Request says what to examine.
type Request struct {
	// Given adds to the driver's settings.
	Given settings.Given `json:"given"`
	// Brief is for status. It leaves out the search for leaks, reads as few containers as it can, and lists the networks.
	Brief bool `json:"brief,omitempty"`
	// Probe names a network to make a connection from. The agent makes none for a caller.
	Probe string `json:"-"`

	Dockerd
}

// Dockerd is what the caller knows of dockerd, and the Engine API does not show.
type Dockerd struct {
	// Stopped says that dockerd is not running. A call would have systemd start it.
	Stopped bool `json:"-"`
	// Guarded says that the guard keeps the built-in driver off all that is in use, and Steered that the caller's routes do.
	Guarded bool `json:"guarded,omitempty"`
	Steered bool `json:"-"`
	// Protecting says that the host is meant to be protected.
	Protecting bool `json:"protecting,omitempty"`

	// BuiltInPools holds the built-in driver's pools, for a dockerd that no longer shows them.
	BuiltInPools []cidr.Pool `json:"engine_pools,omitempty"`
	// Next is what dockerd takes at its next start, if its settings can be read.
	Next *state.DockerdRanges `json:"next,omitempty"`
	// WrotePools says that protect has put pools in daemon.json, and counts on them.
	WrotePools bool `json:"wrote_pools,omitempty"`
}

// Sources say where an audit reads. Only Socket is needed, with Engine or Docker.
type Sources struct {
	// Socket is the driver's.
	Socket string
	Engine docker.Target
	// Docker is a connection to use in place of Engine. If it fails, so does the audit.
	Docker *docker.Client
	// Sampled spares the driver a look at the routes.
	Sampled bool
	// ComparesFiles has the operator's files read, to find any that the driver has not loaded.
	ComparesFiles bool

	// Settings returns the settings to judge by. By default they are the driver's, or else its plugin's environment
	// and the files.
	Settings func(context.Context, Driver) (settings.Settings, error)
	// Leaks returns the steps that a repair would take. By default a dry run is made.
	Leaks func(context.Context) ([]repair.Step, error)
}

// A Driver is what an audit has found of safe-ipam's.
type Driver struct {
	// Client is nil, and Status is zero, if the driver cannot be reached.
	Client    *client.Client
	Status    api.Status
	Installed []docker.Plugin
}
