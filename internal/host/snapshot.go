package host

import (
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/settings"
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

// With returns a snapshot that also has those of another observer's obstacles that are new to it.
func (s *Snapshot) With(seen []Obstacle) *Snapshot {
	more := *s
	for _, o := range seen {
		known := slices.ContainsFunc(s.Obstacles, func(own Obstacle) bool { return own.Prefix == o.Prefix && own.Kind == o.Kind })
		if o.Prefix.IsValid() && !known && (!o.Kind.Ignorable() || !slices.Contains(s.Settings.IgnoreRoutes, o.Prefix)) {
			more.Obstacles = append(slices.Clip(more.Obstacles), o)
		}
	}
	return &more
}

// Networks returns the subnets of the container bridges.
func (s *Snapshot) Networks() []netip.Prefix {
	var subnets []netip.Prefix
	for _, a := range s.Addresses {
		if a.Container && !linkLocal6(a.Addr) {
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
		if a.Addr.Is6() == v6 && !linkLocal6(a.Addr) {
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
