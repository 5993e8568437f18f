// Package audit examines Docker's networks, and the installation, against the
// host as it is now.
package audit

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Caller is what only the command line knows, and passes on if the agent audits for it.
type Caller struct {
	// Given adds to the plugin's settings.
	Given settings.Given `json:"given"`
	// Guarded says that the built-in driver is kept off all that is in use.
	Guarded bool `json:"guarded,omitempty"`
	// EnginePools holds those that are in force, for an engine that no longer shows its own.
	EnginePools []settings.Pool `json:"engine_pools,omitempty"`
	// Next is what dockerd takes at its next start, if its settings can be read.
	Next *state.EngineRanges `json:"next,omitempty"`
	// WrotePools says that protect has put pools in daemon.json, and counts on them.
	WrotePools bool `json:"wrote_pools,omitempty"`
	// Protecting says that the host is meant to be protected.
	Protecting bool `json:"protecting,omitempty"`
	// Brief is for status. It leaves out the search for leaks, reads as few containers as it can, and lists the networks.
	Brief bool `json:"brief,omitempty"`
}

// Method is the call by which the agent audits for the command line.
const Method api.Method[Caller, Report] = "/SafeIPAM.Doctor"

// Options say what to examine.
type Options struct {
	Caller
	Socket string
	Engine docker.Target
	// Probe names a network to make a connection from.
	Probe string
	// Stopped says that dockerd is not running. A call would have systemd start it.
	Stopped bool
	// SeesFiles says that this process sees the administrator's files, as no managed plugin does.
	SeesFiles bool
	// Wanted takes the place of the plugin's settings, if it is set.
	Wanted *settings.Settings

	// The rest is for those who audit again and again.

	// Docker is a connection to use in place of Engine. If it fails, so does the audit.
	Docker *docker.Client
	// Steered says that the caller keeps steering routes.
	Steered bool
	// Sampled spares the plugin a look at the routes.
	Sampled bool
	// LastKnown returns the settings of a driver that does not answer. By default they are its plugin's environment, and the files.
	LastKnown func(installed []docker.Plugin) settings.Settings
	// AddFiles adds a copy of the driver's to its settings, to spare it the call.
	AddFiles func(settings.Settings) settings.Settings
	// Leaks returns the steps that a repair would take. By default a dry run is made.
	Leaks func(context.Context) ([]api.Step, error)
}

// A Report is the outcome of an audit.
type Report struct {
	Protection
	Networks int           `json:"networks_checked"`
	Findings []api.Finding `json:"findings"`
	// Fix is the one command that cures several of the findings, if there is one.
	Fix string `json:"fix,omitempty"`
	// DockerPools is the room in the built-in driver's pools, if those are known.
	DockerPools DockerPools `json:"docker_pools,omitzero"`
	// States is there in a brief audit, with an entry for each subnet of each network.
	States []NetworkState `json:"docker_networks,omitempty"`
	// DriverProblems says why the driver is refusing requests, if it is.
	DriverProblems []string `json:"driver_problems,omitempty"`
	// Probe describes a probe that succeeded.
	Probe string `json:"probe,omitempty"`
	// Skipped says what could not be examined, and why.
	Skipped []string `json:"skipped"`
	// Complete says that nothing was, and Inconclusive that the engine or the probe was.
	Complete     bool `json:"complete"`
	Inconclusive bool `json:"inconclusive,omitempty"`

	// Seen holds the networks, as of Time.
	Seen docker.Networks `json:"-"`
	Time time.Time       `json:"-"`
	// Resolvers holds the host's name servers.
	Resolvers []netip.Addr `json:"resolvers,omitempty"`
	// InForce holds the running engine's ranges, with no pools if those are its defaults or not known.
	InForce state.EngineRanges `json:"-"`
	// InSwarm says that the engine is a node of one, and SwarmPools holds those of a manager's.
	InSwarm    bool           `json:"-"`
	SwarmPools []netip.Prefix `json:"-"`
	// Unsettled says that something may prove to be a leak or an unfinished move, once it is older.
	Unsettled bool `json:"-"`

	// These are empty if the agent has made the audit.
	excluded    *cidr.Set
	enginePools []settings.Pool
	room        ipam.Room
}

// An audit holds all that is known, and what has been found.
type audit struct {
	Report
	// stored holds the driver's settings, and settings has the given ones too.
	stored, settings settings.Settings
	given            settings.Given

	docker *docker.Client // nil if it cannot be reached
	// networks holds those that have addresses, and listed all.
	networks, listed docker.Networks
	counted          map[string]bool // the ids of those whose containers a brief audit has only counted
	installed        []docker.Plugin
	info             docker.Info
	infoErr          error

	plugin      *plugin.Client // nil if it cannot be reached
	unreachable error
	status      api.Status

	snap    *host.Snapshot
	traffic traffic
	// egress is read only if a network holds a gateway, or is isolated.
	egress *host.Egress
}

// Run examines the host. It does what it can without root, Docker or the plugin.
func Run(ctx context.Context, opts Options) (Report, error) {
	a := &audit{Report: Report{Skipped: []string{}}, given: opts.Given}
	if opts.Brief {
		opts.Sampled, opts.Leaks = true, NoLeaks
	}

	defer a.close(opts)
	if err := a.read(ctx, opts); err != nil {
		return Report{}, err
	}

	if !opts.Brief {
		a.auditNetworks()
	} else if err := a.auditNetworksBriefly(ctx); err != nil {
		return Report{}, err
	}
	a.auditInstallation(ctx, opts)
	a.auditProtection(opts)
	if opts.Probe != "" {
		if err := a.probe(ctx, opts.Probe); err != nil {
			a.Skipped, a.Inconclusive = append(a.Skipped, fmt.Sprintf("the probe: %v", err)), true
		}
	}
	if ctx.Err() != nil {
		return Report{}, errors.New("interrupted")
	}
	a.Seen, a.Time, a.DriverProblems = a.networks, time.Now(), a.status.Problems()
	report := a.finished()
	if opts.Brief {
		report.States = report.networkStates()
	}
	return report, nil
}

// finished returns the report with each cause once, in the words that a person knows, and with its summary.
func (r Report) finished() Report {
	nameNetworks := r.Seen.BridgeNamer()
	for i, f := range r.Findings {
		r.Findings[i].Message = nameNetworks(f.Message)
	}
	r.Findings = finding.Fold(r.Findings)
	r.Complete = len(r.Skipped) == 0
	r.Summary = r.summary()
	return r
}

// Ask has the agent make the audit, for someone who is not root and so could not see all.
func Ask(ctx context.Context, agent *plugin.Client, opts Options) (Report, error) {
	engine := docker.NewClient(opts.Engine)
	defer engine.Close()
	list := engine.Networks
	if opts.Brief {
		list = engine.ListNetworks
	}
	seen := job.Go(func() (docker.Networks, error) { return list(ctx) })
	report, err := plugin.Call(ctx, agent, Method, opts.Caller)
	if err != nil {
		return report, err
	}
	if report.Summary == "" {
		return report, errors.New("the agent is of another version")
	}
	networks := <-seen
	interfaces, err := routes.NewTracker().Interfaces()
	if err = errors.Join(err, networks.Err); err != nil {
		return report, err
	}
	networks.Value.Complete(interfaces.Addresses)
	report.Seen = networks.Value
	return report, nil
}

// add notes a finding about the host or the installation.
func (a *audit) add(f api.Finding, fix ...string) {
	f.Fix = fix
	a.Findings = append(a.Findings, f)
}

// addAt notes a finding about a subnet.
func (a *audit) addAt(s networkSubnet, f api.Finding, fix ...string) {
	f.Network, f.Subnet = s.Network, s.Subnet
	a.add(f, fix...)
}
