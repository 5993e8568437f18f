package host

import (
	"net/netip"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/ranges"
)

// SwarmBridge is the way out for the containers on a Swarm's overlays.
const SwarmBridge = "docker_gwbridge"

// An Address is an address of one of the host's interfaces.
type Address struct {
	Addr netip.Addr `json:"address"`
	// Subnet is the on-link range, or the far end of a point-to-point link.
	Subnet    netip.Prefix `json:"subnet"`
	Link      string       `json:"link"`
	Container bool         `json:"container,omitempty"`
}

// A Link is a network interface.
type Link struct {
	Index, Master int
	Name          string
	Bridge        bool
}

// A Capture is space in which a network would be dead, although it hides nothing:
// its traffic is sent elsewhere before the kernel comes to its bridge's route.
type Capture struct {
	Ranges *ranges.Set
	// By is the route or the rule that takes the traffic.
	By Obstacle
}

// A Query says which routes and peers a snapshot must hold. A router can have a
// million, and one wide pin can overlap most of them.
type Query struct {
	// Settings pass into the snapshot, and a decision takes them from there. So
	// none can rest on a snapshot that was taken for other pools.
	Settings settings.Settings
	// Subnets are about to be judged. For each, the snapshot holds enough of what
	// overlaps it to refuse it and to say why.
	Subnets []netip.Prefix
	// Tolerated obstacles refuse nothing, so they are never what is enough.
	Tolerated []netip.Prefix
	// Areas are where blocks come from. Everything in them is accounted for.
	Areas []netip.Prefix
	// Elsewhere is how many other obstacles to keep, for display.
	Elsewhere int

	// Granted subnets, which may have no bridge, and Bridges are known to be Docker's.
	// The names of bridges decide the rest.
	Granted []netip.Prefix
	Bridges []string
	// NameServers count as well as those that this process can read.
	NameServers []netip.Addr
}

// A Snapshot is what the host was using at one moment.
type Snapshot struct {
	// Settings are those that it was taken for.
	Settings settings.Settings
	// Taken is when the reading began.
	Taken     time.Time
	Obstacles []Obstacle
	// Bulk covers the obstacles in the focus's areas that were too many to keep
	// one by one. It may cover more than they do, so it never refuses a pin.
	Bulk []netip.Prefix
	// Overlays holds the subnets of a Swarm's networks, as far as the agent has told of them.
	Overlays []netip.Prefix
	// Omitted counts the obstacles that are not in Obstacles.
	Omitted int
	// Waived holds what is no obstacle but still matters: whatever
	// IGNORE_ROUTES matched, and pieces of a default route.
	Waived   []Obstacle
	Captures []Capture
	// Detours are the policy rules that come before the main table.
	Detours   []Obstacle
	Links     []Link
	Addresses []Address
	// Uplinks are the subnets of the interfaces with a default route.
	Uplinks []netip.Prefix
	// Skipped says which sources could not be read, and why.
	Skipped []string
}

// Networks returns the subnets of the container bridges.
func (s *Snapshot) Networks() []netip.Prefix {
	var subnets []netip.Prefix
	for _, a := range s.Addresses {
		if a.Container && !LinkLocal6(a.Addr) {
			subnets = append(subnets, a.Subnet)
		}
	}
	return subnets
}

// Own returns the host's addresses.
func (s *Snapshot) Own() map[netip.Addr]bool {
	own := make(map[netip.Addr]bool, len(s.Addresses))
	for _, a := range s.Addresses {
		own[a.Addr] = true
	}
	return own
}

// BareBridges counts the bridges that have no address of a family, as that of an
// isolated network has none.
func (s *Snapshot) BareBridges(v6 bool) (n int) {
	addressed := map[string]bool{}
	for _, a := range s.Addresses {
		if a.Addr.Is6() == v6 && !LinkLocal6(a.Addr) {
			addressed[a.Link] = true
		}
	}
	for _, l := range s.Links {
		if l.Bridge && !addressed[l.Name] {
			n++
		}
	}
	return n
}
