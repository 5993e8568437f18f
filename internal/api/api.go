// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"math/big"
	"net/netip"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/state"
)

// The calls of the command line and the agent, beside Docker's on the plugin's socket.
const (
	PickPath        = "/SafeIPAM.Pick"
	CheckPath       = "/SafeIPAM.Check"
	StatusPath      = "/SafeIPAM.Status"
	BeginRepairPath = "/SafeIPAM.BeginRepair"
	RepairPath      = "/SafeIPAM.Repair"
	SetPath         = "/SafeIPAM.Set"
	SampledPath     = "/SafeIPAM.Sampled"
	PulsePath       = "/SafeIPAM.Pulse"
	ForeignPath     = "/SafeIPAM.Foreign"
	VetPath         = "/SafeIPAM.Vet"
)

// The calls that only the agent answers.
const (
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
	// Seen holds obstacles that the asker sees, and the plugin may not. Planned holds the addresses
	// that the network's containers will ask for, which are none of those.
	Seen    []host.Obstacle `json:"seen,omitempty"`
	Planned []netip.Addr    `json:"-"`
}

// A Verdict is a decision on a subnet.
type Verdict struct {
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Accepted bool         `json:"accepted"`
	Refusal  string       `json:"refusal,omitempty"`
	// Code is that of the conflict behind the refusal, if there is one.
	Code     Code     `json:"code,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Hinted says that the subnet overlaps something remembered.
	Hinted bool `json:"hinted,omitempty"`
	// Captured says that its traffic would not reach its bridge.
	Captured bool `json:"captured,omitempty"`
	// Skipped lists the sources that could not be read.
	Skipped []string `json:"skipped,omitempty"`
}

// Status is the plugin's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool     `json:"agent"`
	Settings Settings `json:"settings"`
	// Values has each setting as it was given, the agent's too, and its source.
	Values []settings.Value `json:"setting_values,omitempty"`
	// BadSetting and BadState say why requests are being refused, if they are.
	BadSetting string `json:"bad_setting,omitempty"`
	BadState   string `json:"bad_state,omitempty"`
	// BadNames lists the settings that BadSetting is about.
	BadNames  []settings.Name `json:"bad_setting_names,omitempty"`
	Pools     []PoolUse       `json:"pools"`
	Networks  []NetworkUse    `json:"networks"`
	Obstacles []host.Obstacle `json:"obstacles"`
	// Omitted counts the obstacles that were too many to list.
	Omitted int          `json:"obstacles_omitted"`
	Hints   []state.Hint `json:"hints"`
	Skipped []string     `json:"skipped"`
}

// NameNetworks fills in the names of the networks from the engine's subnets.
func (s Status) NameNetworks(subnets []EngineSubnet) {
	names := map[state.GrantID][]string{}
	for _, subnet := range subnets {
		id, _ := state.NewGrantID(subnet.Subnet, subnet.Range)
		names[id] = append(names[id], subnet.Network)
	}
	for i, use := range s.Networks {
		s.Networks[i].Names = append([]string{}, names[state.GrantID{Subnet: use.Subnet, Range: use.Range}]...)
	}
}

// Settings are the settings in force.
type Settings struct {
	Pools        []settings.Pool `json:"pools"`
	Exclude      []netip.Prefix  `json:"exclude"`
	IgnoreRoutes []netip.Prefix  `json:"ignore_routes"`
	AllowOverlap []netip.Prefix  `json:"allow_overlap"`
	LogLevel     string          `json:"log_level"`
}

// The marks in a pool's map.
const (
	MarkGiven      = '#'
	MarkRouted     = 'r'
	MarkExcluded   = 'x'
	MarkRemembered = 'm'
	MarkFree       = '.'
)

// PoolUse counts a pool's blocks. Each counts once, in the first field that
// applies to it.
type PoolUse struct {
	settings.Pool
	Blocks     *big.Int `json:"blocks"`
	Given      *big.Int `json:"given_out"`
	Routed     *big.Int `json:"routed"`
	Excluded   *big.Int `json:"excluded"`
	Remembered *big.Int `json:"remembered"`
	Free       *big.Int `json:"free"`
	// Map has one mark for each of up to 64 equal parts of the pool.
	Map string `json:"map"`
}

// NetworkUse describes a subnet that has been given out.
type NetworkUse struct {
	Subnet netip.Prefix `json:"subnet"`
	Range  netip.Prefix `json:"range"`
	// Names come from the engine. The plugin never learns them.
	Names    []string  `json:"names"`
	Networks int       `json:"networks"`
	Used     int       `json:"addresses_used"`
	Capacity *big.Int  `json:"addresses"`
	LAN      bool      `json:"lan"`
	Since    time.Time `json:"since"`
	// Overlay marks a Swarm's network. Used then counts this node's addresses, or with ClusterWide, on the leader, all.
	Overlay     bool `json:"overlay"`
	ClusterWide bool `json:"cluster_wide,omitempty"`
	// Draining marks a subnet outside the current pools.
	Draining bool `json:"draining"`
}
