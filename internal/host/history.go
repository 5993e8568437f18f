package host

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
)

// History tells containers from the outside world across readings of the host.
//
// Sockets, and flows for up to five days, outlive the container network that
// they belong to, and then look like peers behind the gateway. So a connection
// is judged once, when it is first seen: it is a container's if its far end is
// in a network that existed at any time since the reading before. Ignoring the
// whole subnet instead would hide the real machines that turn up there later.
type History struct {
	mu    sync.Mutex // guards all below
	clock uint64
	links map[int]Link
	// docker holds the bridges that have had a container's port, or one of
	// safe-ipam's subnets.
	docker map[int]bool
	// networks maps container subnets to the last tick at which they existed.
	networks map[netip.Prefix]uint64
	held     map[netip.Prefix]bool // safe-ipam's own, which may have no bridge

	sockets, flows reading
}

// A reading is what the last pass over sockets, or over flows, found.
type reading struct {
	started  uint64
	verdicts map[uint64]bool // by connection: whether it is a container's
	// haunted holds the subnets in which containers' connections were found.
	haunted map[netip.Prefix]bool
}

// NewHistory returns a history with nothing in it.
func NewHistory() *History {
	return &History{
		links:    map[int]Link{},
		docker:   map[int]bool{},
		networks: map[netip.Prefix]uint64{},
		held:     map[netip.Prefix]bool{},
	}
}

func (h *History) tick() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	return h.clock
}

// Hold notes that safe-ipam has given out subnet, or has taken it back.
func (h *History) Hold(subnet netip.Prefix, held bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if held {
		h.held[subnet] = true
		delete(h.networks, subnet)
	} else {
		delete(h.held, subnet)
		h.networks[subnet] = h.clock
	}
}

// Haunted returns the subnets in which containers' connections linger, or may,
// apart from those held. Passing them to Recall after a restart keeps those
// connections from becoming hints.
func (h *History) Haunted() []netip.Prefix {
	h.mu.Lock()
	defer h.mu.Unlock()
	subnets := slices.AppendSeq(slices.Collect(maps.Keys(h.sockets.haunted)), maps.Keys(h.flows.haunted))
	for p, seen := range h.networks {
		if seen >= min(h.sockets.started, h.flows.started) {
			subnets = append(subnets, p)
		}
	}
	subnets = slices.DeleteFunc(subnets, func(p netip.Prefix) bool { return h.held[p] })
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// Recall takes what Haunted returned in an earlier run.
func (h *History) Recall(subnets []netip.Prefix) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets.haunted, h.flows.haunted = map[netip.Prefix]bool{}, map[netip.Prefix]bool{}
	for _, p := range subnets {
		h.networks[p], h.sockets.haunted[p], h.flows.haunted[p] = h.clock, true, true
	}
}

// Notice takes an event, because a network can come and go between two
// readings. It reports whether the event is worth a new reading, which those of
// a starting or stopping container are not.
func (h *History) Notice(e Event) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case e.Link != nil:
		l := *e.Link
		routine := isContainerPort(l.Name) || h.isDocker(l)
		if e.Removed {
			delete(h.links, l.Index)
			delete(h.docker, l.Index)
			return !routine
		}
		// A container's end of a veth pair is renamed as it leaves the host.
		routine = routine || isContainerPort(h.links[l.Index].Name)
		wasDocker := h.isDocker(h.links[l.Master])
		h.noteLink(l)
		return !routine || h.isDocker(h.links[l.Master]) != wasDocker
	case e.Address != nil:
		if linkLocal6(e.Address.Addr) {
			return false
		}
		h.noteAddress(*e.Address)
		if h.isDocker(h.links[e.Address.Link]) {
			h.networks[e.Address.Subnet] = h.clock
		}
	case e.Route != nil:
		return !e.Route.Implicit || e.Route.Action != Deliver && !linkLocal6(e.Route.Dst.Addr())
	}
	return true
}

func (h *History) noteLink(l Link) {
	h.links[l.Index] = l
	if l.Master != 0 && isContainerPort(l.Name) {
		h.docker[l.Master] = true
	}
}

func (h *History) noteAddress(a LinkAddress) {
	if h.held[a.Subnet] {
		h.docker[a.Link] = true
	}
}

func (h *History) isDocker(l Link) bool {
	return l.Bridge && (h.docker[l.Index] || hasDockerName(l.Name))
}

// dockerBridges names the bridges that are Docker's, and not a br0, vmbr0 or
// br-lan that joins the host to a real network.
func (h *History) dockerBridges(links []Link, addrs []LinkAddress) map[string]bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.links) > 2*len(links)+1024 {
		clear(h.links) // Their removals were lost with a broken subscription.
	}
	foreign := map[int]bool{}
	for _, l := range links {
		h.noteLink(l)
		if !isContainerPort(l.Name) {
			foreign[l.Master] = true
		}
	}
	for _, a := range addrs {
		h.noteAddress(a)
	}
	names := map[string]bool{}
	for _, l := range links {
		if h.isDocker(l) && !foreign[l.Index] {
			names[l.Name] = true
		}
	}
	return names
}

func isContainerPort(name string) bool {
	return hasHexSuffix(name, "veth", 7)
}

func hasDockerName(name string) bool {
	return name == "docker0" || name == "docker_gwbridge" || hasHexSuffix(name, "br-", 12)
}

func hasHexSuffix(name, prefix string, digits int) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	return ok && len(rest) == digits && strings.Trim(rest, "0123456789abcdef") == ""
}
