package api

import (
	"net/netip"

	"safe-ipam/internal/settings"
)

// A Vetting is the guard's question about one network of another IPAM driver.
type Vetting struct {
	// Pins are judged as the driver's own are. One that replaces itself has been made already.
	Pins []Pin `json:"pins,omitempty"`
	// Demand is there if the built-in driver is to choose an IPv4 subnet.
	Demand *Demand `json:"demand,omitempty"`
}

// A Demand is what the built-in driver is about to be asked for.
type Demand struct {
	// Pools are the engine's. There are none if they cannot be known.
	Pools []settings.Pool `json:"pools,omitempty"`
	// Size is zero for each pool's own.
	Size int `json:"size,omitempty"`
	// Blocks counts those that are wanted, by this create and by all under way.
	Blocks int `json:"blocks"`
	// Taken holds the subnets that it has given out.
	Taken []netip.Prefix `json:"taken,omitempty"`
}

// A Ruling answers a Vetting.
type Ruling struct {
	// Refusal is empty if the network may be made. Subnet is the pin that it is about.
	Refusal string `json:"refusal,omitempty"`
	Code    Code   `json:"code,omitempty"`
	// Cause is the part of the refusal that says what the pin does.
	Cause    string       `json:"cause,omitempty"`
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Warnings []string     `json:"warnings,omitempty"`
	// Avoid holds the ranges to steer the built-in driver around.
	Avoid []netip.Prefix `json:"avoid,omitempty"`
}

// GuardCounts says what a guard has done since it started.
type GuardCounts struct {
	// Active says that the engine's calls pass through it.
	Active            bool
	Steered, Unjudged uint64
}

// The call by which the guard shows itself, and the parts of its answer.
const (
	GuardProbe      = "/_ping?safe-ipam-guard"
	GuardAnswer     = "the guard is in force"
	GuardLacksPools = "does not know Docker's address pools"
)
