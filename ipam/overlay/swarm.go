package overlay

import (
	"net/netip"
	"time"
)

// Swarm say what a Swarm holds of this driver's global address space.
type Swarm struct {
	// Leader says that this dockerd leads one. Otherwise it holds nothing.
	Leader   bool      `json:"leader"`
	Overlays []Network `json:"overlays,omitempty"`
	// NodesReplayed says that since the repair began, Swarm has asked for each node's address that it had not.
	NodesReplayed bool `json:"nodes_replayed,omitempty"`
}

// A Network is one subnet of one of a Swarm's networks.
type Network struct {
	Network string       `json:"network"`
	Subnet  netip.Prefix `json:"subnet"`
	Range   netip.Prefix `json:"range,omitzero"`
	// InUse covers the addresses of its services, and of its tasks that have not ended.
	InUse []netip.Prefix `json:"in_use,omitempty"`
	// Doubled holds the addresses that it has twice.
	Doubled []netip.Addr `json:"doubled,omitempty"`
	// Partial says that they were too many to send.
	Partial bool `json:"partial,omitempty"`
	// Unsure says that its IPAM driver may be another.
	Unsure bool `json:"unsure,omitempty"`
	// Nodes is how many have an address of their own in it, which the Engine API does not show.
	Nodes int `json:"nodes,omitempty"`
	// Joined is a time by which each of the nodes had its address, if one is known.
	Joined time.Time `json:"joined,omitzero"`
}
