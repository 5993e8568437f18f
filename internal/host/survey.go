package host

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
)

// A Survey turns what the kernel reports into a Snapshot. It takes links,
// addresses and rules first, then everything else in any order, and its memory
// stays bounded however many routes pass through.
type Survey struct {
	history *History
	ignore  []netip.Prefix
	kept    *keeper
	snap    Snapshot

	links     map[int]Link
	bridges   map[string]bool // Docker's, by name
	connected map[attachment]bool
	ahead     map[familyTable]uint32
	hops      map[Hop]bool
	defaults  []Obstacle // the way out of every default route
	sockets   []Socket
	started   uint64
}

type attachment struct {
	subnet netip.Prefix
	link   int
}

type familyTable struct {
	v6    bool
	table uint32
}

// NewSurvey starts a survey. History carries what one reading cannot show.
func NewSurvey(focus Focus, history *History) *Survey {
	return &Survey{
		history:   history,
		ignore:    focus.Ignore,
		kept:      newKeeper(focus),
		links:     map[int]Link{},
		connected: map[attachment]bool{},
		ahead:     map[familyTable]uint32{},
		hops:      map[Hop]bool{},
		started:   history.tick(),
	}
}

// Interfaces takes the links and their addresses.
func (s *Survey) Interfaces(links []Link, addrs []LinkAddress) {
	for _, l := range links {
		s.links[l.Index] = l
	}
	s.bridges = s.history.dockerBridges(links, addrs)
	seen := map[Obstacle]bool{}
	for _, a := range addrs {
		name := s.linkName(a.Link)
		s.snap.Addresses = append(s.snap.Addresses, Address{Addr: a.Addr, Subnet: a.Subnet, Link: name})
		s.connected[attachment{a.Subnet, a.Link}] = true
		if linkLocal6(a.Addr) {
			name = "" // Every link has the same one.
		}
		subnets := []netip.Prefix{a.Subnet}
		if !a.Subnet.Contains(a.Addr) {
			subnets = append(subnets, ranges.Single(a.Addr))
		}
		for _, subnet := range subnets {
			if o := (Obstacle{Prefix: subnet, Kind: KindInterface, Link: name}); !a.Addr.IsLoopback() && !seen[o] {
				seen[o] = true
				s.kept.always(o)
			}
		}
	}
}

// linkName names a link. One that came or went during the survey is far more
// likely Docker's than a VPN's, so it is an obstacle but no hint.
func (s *Survey) linkName(index int) string {
	if l, ok := s.links[index]; ok || index == 0 {
		return l.Name
	}
	name := fmt.Sprintf("interface %d", index)
	s.bridges[name] = true
	return name
}

// Rules takes the policy rules of one address family.
func (s *Survey) Rules(rules []Rule) {
	main := uint32(math.MaxUint32)
	for _, r := range rules {
		if r.Action == Forward && r.Table == TableMain && r.To.Bits() == 0 && !r.Selective && !r.Inverted {
			main = min(main, r.Priority)
		}
	}
	for _, r := range rules {
		if r.Action == Pass || r.Action == Forward && r.Table == TableMain {
			continue
		}
		o := Obstacle{Prefix: r.To, Kind: KindRule, Table: r.Table}
		if r.Priority < main && r.Table != TableLocal {
			o.Ahead = r.Priority
			s.snap.Detours = append(s.snap.Detours, o)
			if key := (familyTable{r.To.Addr().Is6(), r.Table}); s.ahead[key] == 0 {
				s.ahead[key] = r.Priority
			}
		}
		// Unlike a route, a rejecting rule ahead of main beats a narrower bridge.
		if guard := r.Action == Reject && o.Ahead == 0 && guardsLeaks(r.To); !guard && !r.Inverted {
			s.destination(o)
		}
	}
}

// Route takes one route. It keeps no reference to r.
func (s *Survey) Route(r *Route) {
	var link int
	if len(r.Hops) > 0 {
		link = r.Hops[0].Link
	}
	if r.Implicit && (r.Action == Deliver || s.connected[attachment{r.Dst, link}]) {
		return // The address stands for it.
	}
	s.nextHops(r)
	if r.Action == Pass || r.Action == Reject && r.Table == TableMain && guardsLeaks(r.Dst) {
		return
	}
	if r.Implicit && linkLocal6(r.Dst.Addr()) {
		return
	}
	if len(s.ignore) == 0 && !isDefault(r.Dst) && s.kept.skips(r.Dst) {
		return // Most of a full internet table ends here.
	}
	o := Obstacle{
		Prefix: r.Dst,
		Kind:   KindRoute,
		Link:   s.linkName(link),
		Table:  r.Table,
		OnLink: r.LinkScope && r.Table == TableMain && r.Dst.Addr().Is4(),
	}
	if r.Table != TableMain {
		o.Ahead = s.ahead[familyTable{r.Dst.Addr().Is6(), r.Table}]
	}
	s.destination(o)
}

func (s *Survey) nextHops(r *Route) {
	const maxRemembered = 1 << 14 // Beyond it a hop is offered again, which costs only time.
	for _, hop := range r.Hops {
		switch {
		case isDefault(r.Dst) && r.Action == Forward:
			way := Obstacle{Prefix: ranges.Single(hop.Addr), Kind: KindGateway, Link: s.linkName(hop.Link), Table: r.Table}
			if !slices.Contains(s.defaults, way) {
				s.defaults = append(s.defaults, way)
			}
		case hop.Addr.IsValid() && !s.hops[hop]:
			if len(s.hops) < maxRemembered {
				s.hops[hop] = true
			}
			s.kept.offer(Obstacle{Prefix: ranges.Single(hop.Addr), Kind: KindNextHop, Link: s.linkName(hop.Link), Table: r.Table})
		}
	}
}

// destination applies the exceptions that routes, rules and IPsec share.
func (s *Survey) destination(o Obstacle) {
	switch {
	case o.Prefix.Bits() == 0:
	case isDefault(o.Prefix) && !o.OnLink:
	case isDefault(o.Prefix) || slices.Contains(s.ignore, o.Prefix):
		s.snap.Waived = append(s.snap.Waived, o)
	default:
		s.kept.offer(o)
	}
}

// IPsec takes the remote selector of a policy that is no bypass.
func (s *Survey) IPsec(remote netip.Prefix) {
	s.destination(Obstacle{Prefix: remote, Kind: KindIPsec})
}

// Resolver takes a name server.
func (s *Survey) Resolver(addr netip.Addr) {
	if !addr.IsLoopback() && !addr.IsUnspecified() {
		s.kept.always(Obstacle{Prefix: ranges.Single(addr), Kind: KindResolver})
	}
}

// Sockets takes all of the host's established sockets, as a non-nil slice.
func (s *Survey) Sockets(sockets []Socket) {
	s.sockets = sockets
}

// Skip notes that an optional source could not be read.
func (s *Survey) Skip(source string, err error) {
	s.snap.Skipped = append(s.snap.Skipped, fmt.Sprintf("%s: %v", source, err))
}

// Snapshot ends the survey.
func (s *Survey) Snapshot() *Snapshot {
	snap := s.snap
	for _, way := range s.defaults {
		if way.Table == TableMain {
			delete(s.bridges, way.Link)
		}
		if way.Prefix.IsValid() {
			s.kept.always(way)
		}
	}
	for i, a := range snap.Addresses {
		snap.Addresses[i].Container = s.bridges[a.Link]
	}
	snap.Uplinks = s.uplinks(snap.Addresses)
	if s.sockets != nil {
		for _, peer := range s.history.livePeers(s.started, s.sockets, &snap) {
			s.kept.offer(Obstacle{Prefix: ranges.Single(peer), Kind: KindPeer})
		}
	}
	snap.Obstacles, snap.Bulk, snap.Omitted = s.kept.result()

	networks := ranges.Of(snap.Networks()...)
	for i, o := range snap.Obstacles {
		// A resolver or a next hop inside a container network is a container.
		snap.Obstacles[i].Container = s.bridges[o.Link] || o.Kind == KindResolver && networks.Covers(o.Prefix)
	}
	return &snap
}

// uplinks lists the subnets that hold a default gateway, then the other subnets
// of the links with a default route.
func (s *Survey) uplinks(addrs []Address) []netip.Prefix {
	var holding, others []netip.Prefix
	for _, way := range s.defaults {
		for _, a := range addrs {
			switch {
			case a.Link != way.Link || a.Container || linkLocal6(a.Addr):
			case a.Subnet.Contains(way.Prefix.Addr()):
				holding = append(holding, a.Subnet)
			default:
				others = append(others, a.Subnet)
			}
		}
	}
	return append(holding, others...)
}
