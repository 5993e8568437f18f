package routes

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// noteTableRoute keeps a table's default and throw routes. With too many such routes, more
// looks captured than is, which costs a warning.
func (b *builder) noteTableRoute(route *Route, link int) {
	const maxThrows = 4096
	key := familyTable{route.Dst.Addr().Is6(), route.Table}
	throw := route.Action == Pass
	if b.ahead[key] != 0 && (isDefault(route.Dst) || throw && len(b.tableRoutes[key]) < maxThrows) {
		b.tableRoutes[key] = append(b.tableRoutes[key], tableRoute{
			host.Obstacle{Prefix: route.Dst, Kind: host.KindRoute, Link: b.linkName(link), Table: route.Table}, throw,
		})
	}
}

// captures returns the captures in the order of the rules. The copies in snap are marked.
func (b *builder) captures(snap *host.Snapshot) (found []host.Capture) {
	for _, o := range slices.Concat(snap.Waived, snap.Obstacles) {
		isWinningCopy := o.Copy && !o.Outranked
		isNoObstacle := o.Container || snap.IgnoreRoutes.Has(o.Prefix)
		decides := isWinningCopy || o.Ahead != 0 && isNoObstacle
		if key := (familyTable{o.Prefix.Addr().Is6(), o.Table}); decides && o.Kind == host.KindRoute {
			b.tableRoutes[key] = append(b.tableRoutes[key], tableRoute{Obstacle: o})
		}
	}
	for _, tableRoutes := range b.tableRoutes {
		slices.SortStableFunc(tableRoutes, func(a, b tableRoute) int { return cmp.Compare(b.Prefix.Bits(), a.Prefix.Bits()) })
	}
	for _, rules := range b.rules {
		found = append(found, b.follow(rules)...)
	}
	return found
}

// follow sends all addresses of one family through its rules.
func (b *builder) follow(rules []Rule) (found []host.Capture) {
	all := cidr.Widen(rules[0].To, 0)
	open, jumped := cidr.SetOf(all), map[uint32][]*cidr.Set{}
	for _, rule := range rules {
		for _, set := range jumped[rule.Priority] {
			open.Merge(set)
		}
		delete(jumped, rule.Priority)
		matched := rule.take(open, all)
		switch {
		case matched.Empty():
		case rule.Goto != 0:
			jumped[rule.Goto] = append(jumped[rule.Goto], matched)
		case rule.Action == Reject:
			found = append(found, host.Capture{
				Ranges: matched,
				By:     host.Obstacle{Prefix: rule.To, Kind: host.KindRule, Ahead: rule.Priority},
			})
		default:
			if rule.Action == Forward {
				found = append(found, lookUp(rule, b.tableRoutes[familyTable{all.Addr().Is6(), rule.Table}], matched, open)...)
			}
			if !rule.findsBridges() {
				open.Merge(matched)
			}
		}
	}
	return found
}

// A builder takes what the kernel reports, and keeps the obstacles that a query asks for.
// It takes links, addresses and rules first, then everything else in any order,
// and its memory stays bounded however many routes pass through.
//
// It does not know what is Docker's own. A Tracker makes a snapshot of it, once.
type builder struct {
	started time.Time
	kept    *filter
	snap    host.Snapshot

	links       map[int]host.Link
	unlisted    map[string]bool // links that came or went meanwhile
	connected   map[attachment]bool
	routed      map[netip.Prefix]bool // bridges' subnets whose own route has been seen
	rules       [][]Rule              // of each family
	ahead       map[familyTable]uint32
	tableRoutes map[familyTable][]tableRoute
	hops        map[Hop]bool
	defaults    []host.Obstacle // the way out of every default route
	sockets     []Socket
}

type attachment struct {
	subnet netip.Prefix
	link   int
}

type familyTable struct {
	v6    bool
	table uint32
}

func newBuilder(query host.Query) *builder {
	b := &builder{
		started:     time.Now(),
		kept:        newFilter(query),
		snap:        host.Snapshot{Pools: query.Pools, IgnoreRoutes: query.IgnoreRoutes},
		links:       map[int]host.Link{},
		unlisted:    map[string]bool{},
		connected:   map[attachment]bool{},
		routed:      map[netip.Prefix]bool{},
		ahead:       map[familyTable]uint32{},
		tableRoutes: map[familyTable][]tableRoute{},
		hops:        map[Hop]bool{},
	}
	b.kept.reindex()
	return b
}

// Interfaces takes the links and their addresses.
func (b *builder) Interfaces(links []host.Link, addrs []linkAddress) {
	for _, l := range links {
		b.links[l.Index] = l
		if l.Bridge {
			b.kept.bridges[l.Name] = true
		}
	}
	b.snap.Links = links
	seen := map[host.Obstacle]bool{}
	for _, a := range addrs {
		name := b.linkName(a.Link)
		b.snap.Addresses = append(b.snap.Addresses, host.Address{Addr: a.Addr, Subnet: a.Subnet, Link: name})
		b.connected[attachment{a.Subnet, a.Link}] = true
		if host.LinkLocal6(a.Addr) {
			name = "" // Every link has the same one.
		} else if b.kept.bridges[name] {
			b.kept.bridged[a.Subnet] = true
		}
		found := []host.Obstacle{{Prefix: a.Subnet, Kind: host.KindInterface, Link: name}}
		if !a.Subnet.Contains(a.Addr) {
			found = append(found, host.Obstacle{Prefix: cidr.Single(a.Addr), Kind: host.KindInterface, Link: name})
		} else if host.AllLinkLocal4(a.Subnet) ||
			name != "" && a.Addr.Is6() && !a.Subnet.IsSingleIP() && (a.Subnet.Bits() >= 64 || !a.Addr.IsPrivate()) {
			// A wider private subnet is a VPN's, whose other sites lie in it.
			found[0].Sparse = true
			found = append(found, host.Obstacle{Prefix: cidr.Single(a.Addr), Kind: host.KindAddress, Link: name})
		}
		for _, o := range found {
			if !a.Addr.IsLoopback() && !seen[o] {
				seen[o] = true
				b.kept.always(o)
			}
		}
	}
	b.kept.reindex()
}

func (b *builder) linkName(index int) string {
	if l, ok := b.links[index]; ok || index == 0 {
		return l.Name
	}
	name := fmt.Sprintf("interface %d", index)
	b.unlisted[name] = true
	return name
}

// Rules takes the policy rules of one address family.
func (b *builder) Rules(rules []Rule) {
	if len(rules) > 0 {
		b.rules = append(b.rules, rules)
	}
	main := uint32(math.MaxUint32)
	for _, rule := range rules {
		if rule.findsBridges() && rule.To.Bits() == 0 && !rule.Selective && !rule.Inverted {
			main = min(main, rule.Priority)
		}
	}
	for _, rule := range rules {
		if rule.Action == Pass || rule.Action == Forward && rule.Table == host.TableMain {
			continue
		}
		o := host.Obstacle{Prefix: rule.To, Kind: host.KindRule, Table: rule.Table}
		if rule.Priority < main && rule.Table != host.TableLocal {
			o.Ahead = rule.Priority
			b.snap.Detours = append(b.snap.Detours, o)
			if key := (familyTable{rule.To.Addr().Is6(), rule.Table}); b.ahead[key] == 0 {
				b.ahead[key] = rule.Priority
			}
		}
		// Unlike a route, a rejecting rule ahead of main beats a narrower bridge.
		if guard := rule.Action == Reject && o.Ahead == 0 && host.CoversPrivateRange(rule.To); !guard && !rule.Inverted {
			b.destination(o)
		}
	}
}

// Route takes one route. It keeps no reference to route.
func (b *builder) Route(route *Route) {
	var link int
	if len(route.Hops) > 0 {
		link = route.Hops[0].Link
	}
	if route.steering {
		b.snap.Steering = append(b.snap.Steering, route.Dst)
	}
	if route.Routine() || route.Implicit && b.connected[attachment{route.Dst, link}] {
		b.noteOwnRoute(route, link)
		return // The address stands for it.
	}
	b.nextHops(route)
	if route.Table != host.TableMain {
		b.noteTableRoute(route, link)
	}
	// Rejecting a whole private range only keeps private addresses off the internet.
	// Anything narrower is a claim on the range.
	if route.Action == Pass || route.Action == Reject && route.Table == host.TableMain && host.CoversPrivateRange(route.Dst) {
		return
	}
	if len(b.snap.IgnoreRoutes) == 0 && !isDefault(route.Dst) && b.kept.skips(route.Dst) {
		return // Most of a full internet table ends here.
	}
	o := host.Obstacle{
		Prefix: route.Dst,
		Kind:   host.KindRoute,
		Link:   b.linkName(link),
		Table:  route.Table,
		OnLink: route.LinkScope && route.Table == host.TableMain && route.Dst.Addr().Is4(),
	}
	if route.Table != host.TableMain {
		o.Ahead = b.ahead[familyTable{route.Dst.Addr().Is6(), route.Table}]
	} else {
		o.Sparse = o.OnLink && host.AllLinkLocal4(route.Dst) || route.Dst.Addr().Is6() && b.isSparse(route, o.Link)
		o.Outranked = b.routed[route.Dst]
		b.noteOwnRoute(route, link)
	}
	b.destination(o)
}

// noteOwnRoute notes a bridge's route to its subnet. Of a table's routes to one
// range, the kernel lists the one that it uses first.
func (b *builder) noteOwnRoute(route *Route, link int) {
	if route.Table == host.TableMain && b.kept.bridged[route.Dst] && b.connected[attachment{route.Dst, link}] && b.links[link].Bridge {
		b.routed[route.Dst] = true
	}
}

// isSparse reports whether an IPv6 route of the main table only holds space in
// reserve, or gives the subnet of one of the host's addresses, as a router's
// advertisement does.
func (b *builder) isSparse(route *Route, link string) bool {
	isDirect := route.Action == Forward && len(route.Hops) == 1 && !route.Hops[0].Addr.IsValid()
	liesInside := func(own host.Address) bool { return own.Link == link && route.Dst.Contains(own.Addr) }
	return route.Action == Reject || isDirect && route.Dst.Bits() >= 64 && slices.ContainsFunc(b.snap.Addresses, liesInside)
}

func (b *builder) nextHops(route *Route) {
	const maxRemembered = 1 << 14 // Beyond it a hop is offered again, which costs only time.
	for _, hop := range route.Hops {
		switch {
		case isDefault(route.Dst) && route.Action == Forward:
			way := host.Obstacle{Prefix: cidr.Single(hop.Addr), Kind: host.KindGateway, Link: b.linkName(hop.Link), Table: route.Table}
			if !slices.Contains(b.defaults, way) {
				b.defaults = append(b.defaults, way)
			}
			b.snap.Defaults = append(b.snap.Defaults, host.DefaultRoute{
				Dst:     route.Dst,
				Gateway: hop.Addr,
				Link:    way.Link,
				Table:   route.Table,
				Metric:  route.metric,
			})
		case hop.Addr.IsValid() && !b.hops[hop]:
			if len(b.hops) < maxRemembered {
				b.hops[hop] = true
			}
			b.kept.offer(host.Obstacle{
				Prefix: cidr.Single(hop.Addr),
				Kind:   host.KindNextHop,
				Link:   b.linkName(hop.Link),
				Table:  route.Table,
			})
		}
	}
}

// destination applies the exceptions that routes, rules and IPsec share.
func (b *builder) destination(o host.Obstacle) {
	switch {
	case o.Prefix.Bits() == 0:
	case isDefault(o.Prefix) && !o.OnLink:
	case isDefault(o.Prefix) || b.snap.IgnoreRoutes.Has(o.Prefix):
		b.snap.Waived = append(b.snap.Waived, o)
	default:
		b.kept.offer(o)
	}
}

// Resolver takes a name server. One that runs on this host has a link.
func (b *builder) Resolver(addr netip.Addr) {
	o := host.Obstacle{Prefix: cidr.Single(addr), Kind: host.KindResolver}
	if i := slices.IndexFunc(b.snap.Addresses, func(own host.Address) bool { return own.Addr == addr }); i >= 0 {
		o.Link = b.snap.Addresses[i].Link
	}
	if !addr.IsLoopback() && !addr.IsUnspecified() {
		b.kept.always(o)
	}
}

// Skip notes that an optional source could not be read, if there is an error.
func (b *builder) Skip(source string, err error) {
	if err != nil {
		b.snap.Skipped = append(b.snap.Skipped, fmt.Sprintf("%s: %v", source, err))
	}
}

// finish returns the snapshot, given Docker's bridges by name and a function
// that tells which sockets lead to live peers.
func (b *builder) finish(bridges map[string]bool, peers func(*host.Snapshot) []netip.Addr) *host.Snapshot {
	snap := b.snap
	snap.Taken = b.started
	for _, way := range b.defaults {
		if way.Prefix.IsValid() {
			b.kept.always(way)
		}
	}
	for i, a := range snap.Addresses {
		snap.Addresses[i].Container = bridges[a.Link]
	}
	snap.Uplinks = b.uplinks(snap.Addresses)
	for _, peer := range peers(&snap) {
		b.kept.offer(host.Obstacle{Prefix: cidr.Single(peer), Kind: host.KindPeer})
	}
	snap.Obstacles = b.kept.obstacles
	snap.Omitted = b.kept.omitted
	snap.Bulk = slices.Concat(b.kept.bulk4.prefixes, b.kept.bulk6.prefixes)

	networks := cidr.SetOf(snap.Networks()...)
	for i, o := range snap.Obstacles {
		// A route for all link-local space is the host's, even where avahi has put it on docker0.
		belongsToBridge := bridges[o.Link] && (o.Kind != host.KindRoute || !host.AllLinkLocal4(o.Prefix))
		// A resolver or a next hop inside a container network is a container.
		snap.Obstacles[i].Container = belongsToBridge || o.Kind == host.KindResolver && networks.Covers(o.Prefix)
		snap.Obstacles[i].Sparse = o.Sparse && !belongsToBridge // dockerd lets no two bridges overlap.
	}
	return &snap
}

// uplinks lists the subnets that hold a default gateway, then the other subnets
// of the links with a default route.
func (b *builder) uplinks(addrs []host.Address) []netip.Prefix {
	var holding, others []netip.Prefix
	for _, way := range b.defaults {
		for _, a := range addrs {
			switch {
			case a.Link != way.Link || a.Container || host.LinkLocal6(a.Addr):
			case a.Subnet.Contains(way.Prefix.Addr()):
				holding = append(holding, a.Subnet)
			default:
				others = append(others, a.Subnet)
			}
		}
	}
	return append(holding, others...)
}

// isDefault reports whether dst is a default route, or one of the pieces into
// which a VPN cuts one.
func isDefault(dst netip.Prefix) bool {
	if dst.Addr().Is4() {
		return dst.Bits() < 8
	}
	return dst.Bits() < 7
}
