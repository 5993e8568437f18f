// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"net/netip"

	"safe-ipam/internal/settings"
)

// The calls of the command line and the agent, beside Docker's on the driver's socket.
const (
	PickPath        = "/SafeIPAM.Pick"
	CheckPath       = "/SafeIPAM.Check"
	StatusPath      = "/SafeIPAM.Status"
	SampledPath     = "/SafeIPAM.Sampled"
	BeginRepairPath = "/SafeIPAM.BeginRepair"
	RepairPath      = "/SafeIPAM.Repair"
	SetPath         = "/SafeIPAM.Set"
	ActivityPath    = "/SafeIPAM.Activity"
	ForeignPath     = "/SafeIPAM.Foreign"
	AuthorizePath   = "/SafeIPAM.Authorize"

	// Only the agent answers these.
	DoctorPath  = "/SafeIPAM.Doctor"
	MetricsPath = "/SafeIPAM.Metrics"
)

// An Advisor answers questions about a host and reserves nothing. The plugin is
// one; a command that cannot reach it runs its own.
type Advisor interface {
	Pick(PickRequest) (Verdict, error)
	Check([]Pin) ([]Verdict, error)
	Status() (Status, error)
}

// A PickRequest asks for a free subnet.
type PickRequest struct {
	Size  int            `json:"size,omitempty"`
	IPv6  bool           `json:"ipv6,omitempty"`
	Avoid []netip.Prefix `json:"avoid,omitempty"`
	// Overlay asks for one from where overlays get theirs.
	Overlay bool `json:"overlay,omitempty"`
}

// A Pin is a subnet to be judged. With no subnet, only its options are.
type Pin struct {
	Subnet  string            `json:"subnet"`
	Range   string            `json:"range,omitempty"`
	Options map[string]string `json:"options,omitempty"`
	// Overlay says that it is for a Swarm's network, and Others holds the subnets of the rest of those.
	Overlay bool           `json:"overlay,omitempty"`
	Others  []netip.Prefix `json:"others,omitempty"`
	// Replaces holds the subnets of the networks that the pin would replace,
	// Bridges their interfaces and Fixed their addresses. They are not in its way.
	Replaces []netip.Prefix `json:"replaces,omitempty"`
	Bridges  []string       `json:"bridges,omitempty"`
	Fixed    []netip.Addr   `json:"fixed,omitzero"`
	// NameServers holds those that the asker can read, and the plugin may not. Planned holds the
	// addresses that the network's containers will ask for, which are none of those.
	NameServers []netip.Addr `json:"name_servers,omitempty"`
	Planned     []netip.Addr `json:"-"`
}

// A Verdict is a decision on a subnet.
type Verdict struct {
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Accepted bool         `json:"accepted"`
	Refusal  string       `json:"refusal,omitempty"`
	// Code is that of the conflict behind the refusal, if there is one.
	Code Code `json:"code,omitempty"`
	// Cause says what the subnet does that is refused, captured or hinted, with no advice.
	Cause    string   `json:"cause,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Hinted says that the subnet overlaps something remembered.
	Hinted bool `json:"hinted,omitempty"`
	// Captured says that its traffic would not reach its bridge.
	Captured bool `json:"captured,omitempty"`
	// Skipped lists the sources that could not be read.
	Skipped []string `json:"skipped,omitempty"`
	// Avoid holds, for the guard, the ranges to steer the built-in driver around.
	Avoid []netip.Prefix `json:"avoid,omitempty"`
}

// A ForeignRequest is the guard's question about one network of another IPAM driver.
type ForeignRequest struct {
	// Pins are judged as the driver's own are. One that replaces itself has been made already.
	Pins []Pin `json:"pins,omitempty"`
	// Automatic is there if the built-in driver is to choose an IPv4 subnet.
	Automatic *BuiltInRequest `json:"automatic,omitempty"`
}

// A BuiltInRequest is what the built-in driver is about to be asked for.
type BuiltInRequest struct {
	// Pools are the engine's. There are none if they cannot be known.
	Pools []settings.Pool `json:"pools,omitempty"`
	// Size is zero for each pool's own.
	Size int `json:"size,omitempty"`
	// Blocks counts those that are wanted, by this create and by all under way.
	Blocks int `json:"blocks"`
	// Taken holds the subnets that it has given out.
	Taken []netip.Prefix `json:"taken,omitempty"`
}
