package api

import (
	"math/big"
	"net/netip"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// Status is the plugin's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool              `json:"agent"`
	Settings settings.Settings `json:"settings"`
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

// A SetResult is the outcome of changing settings.
type SetResult struct {
	Changed bool `json:"changed"`
	// Settings holds those that were named, as they now are.
	Settings []settings.Value `json:"settings"`
}
