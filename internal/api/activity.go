package api

import (
	"net/netip"
	"strings"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/codes"
)

// AgentSocket returns the socket at which the agent lets in the users of a dockerd's
// socket. It is in the same directory, so that the same people can get to it.
func AgentSocket(engineSocket string) string {
	if engineSocket == "" {
		return ""
	}
	return strings.TrimSuffix(engineSocket, ".sock") + "-ipam.sock"
}

// AgentNews is what the agent knows, and the driver cannot.
type AgentNews struct {
	Start       settings.Start `json:"start"`
	NameServers []netip.Addr   `json:"name_servers,omitempty"`
	// BuiltInPools holds the pools of the built-in driver, if they are configured.
	BuiltInPools []netip.Prefix `json:"engine_pools,omitempty"`
	// ReadsFiles says that it follows the administrator's files, as no managed plugin can.
	ReadsFiles bool `json:"reads_files,omitempty"`
}

// An ActivityRequest asks what is new. It reads neither the host nor the disk.
type ActivityRequest struct {

	// After holds the answer back while it would have this cursor, for ActivityWait at most.
	After Cursor `json:"after,omitzero"`
}

// ActivityWait is the longest that an answer is held back.
const ActivityWait = 20 * time.Second

// A Cursor changes whenever the driver has done something.
type Cursor struct {
	// Instance is new at each start.
	Instance string `json:"instance"`
	Changes  uint64 `json:"changes"`
}

// An Activity says what a driver has done since it started.
type Activity struct {
	Cursor
	Version string `json:"version"`
	// Managed says that it is a managed plugin. Installation tells one that the
	// install command made from all others.
	Managed      bool   `json:"managed,omitempty"`
	Installation string `json:"installation,omitempty"`
	// Revision grows when the settings, the memory or the state's health change.
	Revision uint64                `json:"revision"`
	Refusals map[codes.Code]uint64 `json:"refusals"`
	// WouldRefuse counts the refusals that MODE=warn has overruled.
	WouldRefuse map[codes.Code]uint64 `json:"would_refuse"`
	// Repairs counts the changes that repairs have made.
	Repairs uint64 `json:"repairs"`
	// Freed holds the addresses that they freed, and that nothing has had since.
	Freed []netip.Addr `json:"freed,omitempty"`
	// Stored holds the settings, unless the driver has yet to read them.
	Stored *settings.Stored `json:"stored,omitempty"`
	// Files is the digest of the files that the driver has.
	Files string `json:"files,omitempty"`
}

// A ForeignSubnet belongs to a network of another IPAM driver, or of a Swarm.
type ForeignSubnet struct {
	Subnet netip.Prefix `json:"subnet"`
	// Network is its name, for a refusal to say.
	Network string `json:"network,omitempty"`
	Bridge  string `json:"bridge,omitempty"`
	// Overlay marks a Swarm's network, which may be this driver's on another node.
	Overlay bool `json:"overlay,omitempty"`
	// Serving holds the network's containers that are name servers of the host.
	Serving []netip.Addr `json:"serving,omitempty"`
}

// Deployment returns the driver's.
func (a Activity) Deployment() Deployment {
	if a.Managed {
		return ManagedPlugin
	}
	return HostProcess
}
