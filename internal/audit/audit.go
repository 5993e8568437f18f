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
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Report is the outcome of an audit.
type Report struct {
	Protection
	Networks int           `json:"networks_checked"`
	Findings []api.Finding `json:"findings"`
	// Fix is the one command that cures several of the findings, if there is one.
	Fix string `json:"fix,omitempty"`
	// DockerPools is the room in the built-in driver's pools, if the pools are known.
	DockerPools DockerPools `json:"docker_pools,omitzero"`
	// States is there in a brief audit, with an entry for each subnet of each network.
	States []NetworkState `json:"docker_networks,omitempty"`
	// DriverProblems says why the driver is refusing requests, if it is.
	DriverProblems []string `json:"driver_problems,omitempty"`
	// Probe describes a probe that succeeded.
	Probe string `json:"probe,omitempty"`
	// Skipped says what could not be examined, and why.
	Skipped []string `json:"skipped"`
	// Complete says that nothing was, and Inconclusive that dockerd or the probe was.
	Complete     bool `json:"complete"`
	Inconclusive bool `json:"inconclusive,omitempty"`

	// Seen holds the networks, as of Time.
	Seen docker.Networks `json:"-"`
	Time time.Time       `json:"-"`
	// Resolvers holds the host's name servers.
	Resolvers []netip.Addr `json:"resolvers,omitempty"`
	// InForce holds the running dockerd's ranges, with no pools if the pools are its defaults or not known.
	InForce state.DockerdRanges `json:"-"`
	// InSwarm says that dockerd is a node of a Swarm, and SwarmPools holds a manager's address pools.
	InSwarm    bool           `json:"-"`
	SwarmPools []netip.Prefix `json:"-"`
	// Unsettled says that something may prove to be a leak or an unfinished move, once it is older.
	Unsettled bool `json:"-"`

	// The fields below are empty if the agent has made the audit.
	excluded     *cidr.Set
	builtInPools []cidr.Pool
	room         ipam.Room
}

// An audit holds all that is known, and what has been found.
type audit struct {
	Report
	sources Sources
	request Request
	// stored holds the driver's settings, and settings has the given ones too.
	stored, settings settings.Settings

	docker *docker.Client // nil if it cannot be reached
	// networks holds the networks that have addresses, and listed all.
	networks, listed docker.Networks
	counted          map[string]bool // the ids of the networks whose containers a brief audit has only counted
	installed        []docker.Plugin
	info             docker.Info
	infoErr          error

	plugin      *client.Client // nil if it cannot be reached
	unreachable error
	status      api.Status

	snap    *ipam.Snapshot
	traffic traffic
	// egress is read only if a network holds a gateway, or is isolated.
	egress *host.Egress
}

// Run examines the host. It does what it can without root, Docker or the plugin.
func (s Sources) Run(ctx context.Context, req Request) (Report, error) {
	if req.Brief {
		s.Sampled = true
		s.Leaks = NoLeaks
	}
	a := &audit{Report: Report{Skipped: []string{}}, sources: s, request: req}

	defer a.close()
	if err := a.read(ctx); err != nil {
		return Report{}, err
	}

	if !req.Brief {
		a.auditNetworks()
	} else if err := a.auditNetworksBriefly(ctx); err != nil {
		return Report{}, err
	}
	a.auditInstallation(ctx)
	a.auditProtection()
	if req.Probe != "" {
		if err := a.probe(ctx, req.Probe); err != nil {
			a.Skipped = append(a.Skipped, fmt.Sprintf("the probe: %v", err))
			a.Inconclusive = true
		}
	}
	if ctx.Err() != nil {
		return Report{}, errors.New("interrupted")
	}
	a.Seen = a.networks
	a.Time = time.Now()
	a.DriverProblems = a.status.Problems()
	report := a.finished()
	if req.Brief {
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
func (s Sources) Ask(ctx context.Context, agent *client.Client, req Request) (Report, error) {
	engine := docker.NewClient(s.Engine)
	defer engine.Close()
	list := engine.Networks
	if req.Brief {
		list = engine.ListNetworks
	}
	seen := job.Go(func() (docker.Networks, error) { return list(ctx) })
	report, err := client.Call(ctx, agent, Method, req)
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
	f.Network = s.Network
	f.Subnet = s.Subnet
	a.add(f, fix...)
}
