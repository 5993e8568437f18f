package host

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/ranges"
)

// A Reading takes what the kernel reports, and keeps the obstacles in its focus.
// It takes links, addresses and rules first, then everything else in any order,
// and its memory stays bounded however many routes pass through.
//
// It does not know what is Docker's own. A Tracker makes a Snapshot of it, once.
type Reading struct {
	started time.Time
	kept    *filter
	snap    Snapshot

	links     map[int]Link
	unlisted  map[string]bool // links that came or went during the reading
	connected map[attachment]bool
	routed    map[netip.Prefix]bool // bridges' subnets whose own route has been seen
	rules     [][]Rule              // of each family
	ahead     map[familyTable]uint32
	turns     map[familyTable][]turn
	hops      map[Hop]bool
	defaults  []Obstacle // the way out of every default route
	sockets   []Socket
}

type attachment struct {
	subnet netip.Prefix
	link   int
}

type familyTable struct {
	v6    bool
	table uint32
}

// NewReading starts a reading.
func NewReading(focus Focus) *Reading {
	r := &Reading{
		started:   time.Now(),
		kept:      newFilter(focus),
		snap:      Snapshot{Settings: focus.Settings},
		links:     map[int]Link{},
		unlisted:  map[string]bool{},
		connected: map[attachment]bool{},
		routed:    map[netip.Prefix]bool{},
		ahead:     map[familyTable]uint32{},
		turns:     map[familyTable][]turn{},
		hops:      map[Hop]bool{},
	}
	r.kept.refocus()
	return r
}

// Interfaces takes the links and their addresses.
func (r *Reading) Interfaces(links []Link, addrs []LinkAddress) {
	for _, l := range links {
		if r.links[l.Index] = l; l.Bridge {
			r.kept.bridges[l.Name] = true
		}
	}
	r.snap.Links = links
	seen := map[Obstacle]bool{}
	for _, a := range addrs {
		name := r.linkName(a.Link)
		r.snap.Addresses = append(r.snap.Addresses, Address{Addr: a.Addr, Subnet: a.Subnet, Link: name})
		r.connected[attachment{a.Subnet, a.Link}] = true
		if linkLocal6(a.Addr) {
			name = "" // Every link has the same one.
		} else if r.kept.bridges[name] {
			r.kept.bridged[a.Subnet] = true
		}
		found := []Obstacle{{Prefix: a.Subnet, Kind: KindInterface, Link: name}}
		if !a.Subnet.Contains(a.Addr) {
			found = append(found, Obstacle{Prefix: ranges.Single(a.Addr), Kind: KindInterface, Link: name})
		} else if name != "" && a.Addr.Is6() && !a.Subnet.IsSingleIP() && (a.Subnet.Bits() >= 64 || !a.Addr.IsPrivate()) {
			// A wider private subnet is a VPN's, whose other sites lie in it.
			found[0].Sparse = true
			found = append(found, Obstacle{Prefix: ranges.Single(a.Addr), Kind: KindAddress, Link: name})
		}
		for _, o := range found {
			if !a.Addr.IsLoopback() && !seen[o] {
				seen[o] = true
				r.kept.always(o)
			}
		}
	}
	r.kept.refocus()
}

func (r *Reading) linkName(index int) string {
	if l, ok := r.links[index]; ok || index == 0 {
		return l.Name
	}
	name := fmt.Sprintf("interface %d", index)
	r.unlisted[name] = true
	return name
}

// Rules takes the policy rules of one address family.
func (r *Reading) Rules(rules []Rule) {
	if len(rules) > 0 {
		r.rules = append(r.rules, rules)
	}
	main := uint32(math.MaxUint32)
	for _, rule := range rules {
		if rule.findsBridges() && rule.To.Bits() == 0 && !rule.Selective && !rule.Inverted {
			main = min(main, rule.Priority)
		}
	}
	for _, rule := range rules {
		if rule.Action == Pass || rule.Action == Forward && rule.Table == TableMain {
			continue
		}
		o := Obstacle{Prefix: rule.To, Kind: KindRule, Table: rule.Table}
		if rule.Priority < main && rule.Table != TableLocal {
			o.Ahead = rule.Priority
			r.snap.Detours = append(r.snap.Detours, o)
			if key := (familyTable{rule.To.Addr().Is6(), rule.Table}); r.ahead[key] == 0 {
				r.ahead[key] = rule.Priority
			}
		}
		// Unlike a route, a rejecting rule ahead of main beats a narrower bridge.
		if guard := rule.Action == Reject && o.Ahead == 0 && guardsLeaks(rule.To); !guard && !rule.Inverted {
			r.destination(o)
		}
	}
}

// Route takes one route. It keeps no reference to route.
func (r *Reading) Route(route *Route) {
	var link int
	if len(route.Hops) > 0 {
		link = route.Hops[0].Link
	}
	if route.Routine() || route.Implicit && r.connected[attachment{route.Dst, link}] {
		r.noteOwnRoute(route, link)
		return // The address stands for it.
	}
	r.nextHops(route)
	if route.Table != TableMain {
		r.noteTurn(route, link)
	}
	if route.Action == Pass || route.Action == Reject && route.Table == TableMain && guardsLeaks(route.Dst) {
		return
	}
	if len(r.snap.Settings.IgnoreRoutes) == 0 && !isDefault(route.Dst) && r.kept.skips(route.Dst) {
		return // Most of a full internet table ends here.
	}
	o := Obstacle{
		Prefix: route.Dst,
		Kind:   KindRoute,
		Link:   r.linkName(link),
		Table:  route.Table,
		OnLink: route.LinkScope && route.Table == TableMain && route.Dst.Addr().Is4(),
	}
	if route.Table != TableMain {
		o.Ahead = r.ahead[familyTable{route.Dst.Addr().Is6(), route.Table}]
	} else {
		o.Sparse, o.Outranked = route.Dst.Addr().Is6() && r.isSparse(route, o.Link), r.routed[route.Dst]
		r.noteOwnRoute(route, link)
	}
	r.destination(o)
}

// noteOwnRoute notes a bridge's route to its subnet. Of a table's routes to one
// range, the kernel lists the one that it uses first.
func (r *Reading) noteOwnRoute(route *Route, link int) {
	if route.Table == TableMain && r.kept.bridged[route.Dst] && r.connected[attachment{route.Dst, link}] && r.links[link].Bridge {
		r.routed[route.Dst] = true
	}
}

// isSparse reports whether an IPv6 route of the main table only holds space in
// reserve, or gives the subnet of one of the host's addresses, as a router's
// advertisement does.
func (r *Reading) isSparse(route *Route, link string) bool {
	return route.Action == Reject || route.Action == Forward && len(route.Hops) == 1 && !route.Hops[0].Addr.IsValid() && route.Dst.Bits() >= 64 &&
		slices.ContainsFunc(r.snap.Addresses, func(own Address) bool { return own.Link == link && route.Dst.Contains(own.Addr) })
}

func (r *Reading) nextHops(route *Route) {
	const maxRemembered = 1 << 14 // Beyond it a hop is offered again, which costs only time.
	for _, hop := range route.Hops {
		switch {
		case isDefault(route.Dst) && route.Action == Forward:
			way := Obstacle{Prefix: ranges.Single(hop.Addr), Kind: KindGateway, Link: r.linkName(hop.Link), Table: route.Table}
			if !slices.Contains(r.defaults, way) {
				r.defaults = append(r.defaults, way)
			}
		case hop.Addr.IsValid() && !r.hops[hop]:
			if len(r.hops) < maxRemembered {
				r.hops[hop] = true
			}
			r.kept.offer(Obstacle{Prefix: ranges.Single(hop.Addr), Kind: KindNextHop, Link: r.linkName(hop.Link), Table: route.Table})
		}
	}
}

// destination applies the exceptions that routes, rules and IPsec share.
func (r *Reading) destination(o Obstacle) {
	switch {
	case o.Prefix.Bits() == 0:
	case isDefault(o.Prefix) && !o.OnLink:
	case isDefault(o.Prefix) || slices.Contains(r.snap.Settings.IgnoreRoutes, o.Prefix):
		r.snap.Waived = append(r.snap.Waived, o)
	default:
		r.kept.offer(o)
	}
}

// IPsec takes the remote selector of a policy that is no bypass.
func (r *Reading) IPsec(remote netip.Prefix) {
	r.destination(Obstacle{Prefix: remote, Kind: KindIPsec})
}

// Resolver takes a name server. One that runs on this host has a link.
func (r *Reading) Resolver(addr netip.Addr) {
	o := Obstacle{Prefix: ranges.Single(addr), Kind: KindResolver}
	if i := slices.IndexFunc(r.snap.Addresses, func(own Address) bool { return own.Addr == addr }); i >= 0 {
		o.Link = r.snap.Addresses[i].Link
	}
	if !addr.IsLoopback() && !addr.IsUnspecified() {
		r.kept.always(o)
	}
}

// Sockets takes all of the host's established sockets, or why they cannot be read.
func (r *Reading) Sockets(sockets []Socket, err error) {
	r.sockets = sockets
	r.Skip("sockets", err)
}

// Skip notes that an optional source could not be read, if there is an error.
func (r *Reading) Skip(source string, err error) {
	if err != nil {
		r.snap.Skipped = append(r.snap.Skipped, fmt.Sprintf("%s: %v", source, err))
	}
}

// finish returns the snapshot, given Docker's bridges by name and a function
// that tells which sockets lead to live peers.
func (r *Reading) finish(bridges map[string]bool, peers func(*Snapshot) []netip.Addr) *Snapshot {
	snap := r.snap
	snap.Taken = r.started
	for _, way := range r.defaults {
		if way.Prefix.IsValid() {
			r.kept.always(way)
		}
	}
	for i, a := range snap.Addresses {
		snap.Addresses[i].Container = bridges[a.Link]
	}
	snap.Uplinks = r.uplinks(snap.Addresses)
	for _, peer := range peers(&snap) {
		r.kept.offer(Obstacle{Prefix: ranges.Single(peer), Kind: KindPeer})
	}
	snap.Obstacles, snap.Omitted = r.kept.obstacles, r.kept.omitted
	snap.Bulk = slices.Concat(r.kept.bulk4.prefixes, r.kept.bulk6.prefixes)

	networks := ranges.Of(snap.Networks()...)
	for i, o := range snap.Obstacles {
		// A resolver or a next hop inside a container network is a container.
		snap.Obstacles[i].Container = bridges[o.Link] || o.Kind == KindResolver && networks.Covers(o.Prefix)
		snap.Obstacles[i].Sparse = o.Sparse && !bridges[o.Link] // The engine lets no two bridges overlap.
	}
	return &snap
}

// uplinks lists the subnets that hold a default gateway, then the other subnets
// of the links with a default route.
func (r *Reading) uplinks(addrs []Address) []netip.Prefix {
	var holding, others []netip.Prefix
	for _, way := range r.defaults {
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
