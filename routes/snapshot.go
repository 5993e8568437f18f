// Package routes takes snapshots of the host's network state, and watches it for
// changes. It changes nothing and sends no packet.
//
// The large dumps are parsed here from raw netlink messages. The library's own
// listings need gigabytes for a million routes, and omit nexthop objects and
// the action of a rule.
package routes

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// Snapshot reads the host afresh. It fails if addresses or routes cannot be read, for an
// empty table would make every subnet look free. Any other source is skipped, and the
// snapshot says so.
func (t *Tracker) Snapshot(query host.Query) (*host.Snapshot, error) {
	b, err := uninterrupted(func() (*builder, error) { return read(query) })
	if err != nil {
		return nil, err
	}
	return t.classify(b), nil
}

// Interfaces is a snapshot of the links and their addresses alone, which costs little however many routes there are.
func (t *Tracker) Interfaces() (*host.Snapshot, error) {
	b := newBuilder(host.Query{})
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	return t.classify(b), nil
}

func read(query host.Query) (*builder, error) {
	b := newBuilder(query)
	if err := readInterfaces(b); err != nil {
		return nil, err
	}
	rules, err := uninterrupted(listRules)
	b.Skip("policy rules", err)
	b.Rules(rules[unix.AF_INET])
	b.Rules(rules[unix.AF_INET6])
	if err := dumpRoutes(b.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	selectors, err := uninterrupted(listIPsec)
	b.Skip("IPsec policies", err)
	for _, remote := range selectors {
		b.destination(host.Obstacle{Prefix: remote, Kind: host.KindIPsec})
	}
	servers, err := NameServers()
	b.Skip("name servers", err)
	servers = append(servers, query.NameServers...)
	slices.SortFunc(servers, netip.Addr.Compare)
	for _, addr := range slices.Compact(servers) {
		b.Resolver(addr)
	}
	b.sockets, err = Sockets(Established)
	b.Skip("sockets", err)
	if query.Firewall {
		b.snap.Firewall = ReadFirewall()
	}
	return b, nil
}

func readInterfaces(b *builder) error {
	addrs, err := uninterrupted(listAddresses)
	if err != nil {
		return fmt.Errorf("cannot read the host's addresses: %w", err)
	}
	links, err := listLinks()
	if err != nil {
		return fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	b.Interfaces(links, addrs)
	return nil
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

const (
	maxPerSubnet = 16
	maxInAreas   = 4096
	maxBulk      = 1 << 14
)

// A filter applies a query to a stream of obstacles. Each purpose has a budget of
// its own, so that a flood of one sort never hides another.
type filter struct {
	query        host.Query
	areas, pools *cidr.Set
	open         *cidr.Set // the subnets whose budget is not spent
	wanted       *cidr.Set // areas, open and bridged
	tolerated    map[netip.Prefix]bool
	bridges      map[string]bool
	bridged      map[netip.Prefix]bool // the subnets of the bridges

	perSubnet                         []int
	perBridge                         map[subnetBridge]int
	hops, inPools, inAreas, elsewhere int

	obstacles []host.Obstacle
	omitted   int

	bulk4, bulk6 cover
}

type subnetBridge struct {
	subnet int
	bridge string
}

func newFilter(query host.Query) *filter {
	f := &filter{
		query:     query,
		areas:     cidr.SetOf(query.Areas...),
		pools:     cidr.Neighbourhoods(query.Pools),
		tolerated: map[netip.Prefix]bool{},
		bridges:   map[string]bool{},
		bridged:   map[netip.Prefix]bool{},
		perSubnet: make([]int, len(query.Subnets)),
		perBridge: map[subnetBridge]int{},
		bulk4:     cover{grain: 32},
		bulk6:     cover{grain: 128},
	}
	for _, p := range query.Tolerated {
		f.tolerated[p] = true
	}
	return f
}

// reindex follows a change of the bridges, or of which subnets are open.
func (f *filter) reindex() {
	var open []netip.Prefix
	for i, subnet := range f.query.Subnets {
		if f.perSubnet[i] < maxPerSubnet {
			open = append(open, subnet)
		}
	}
	f.open = cidr.SetOf(open...)
	f.wanted = cidr.SetOf(slices.AppendSeq(append(open, f.query.Areas...), maps.Keys(f.bridged))...)
}

func (f *filter) always(o host.Obstacle) {
	f.obstacles = append(f.obstacles, o)
}

// skips reports whether nothing wants an obstacle at p, and counts it if so.
func (f *filter) skips(p netip.Prefix) bool {
	if f.elsewhere < f.query.Elsewhere || f.wanted.Overlaps(p) {
		return false
	}
	f.omitted++
	return true
}

// spend takes one from a budget, if one is left.
func spend(spent *int, budget int) bool {
	if *spent >= budget {
		return false
	}
	*spent++
	return true
}

func (f *filter) offer(o host.Obstacle) {
	inAreas := f.areas.Overlaps(o.Prefix)
	switch {
	case f.bridged[o.Prefix]: // It may be a copy.
	case f.wantedBySubnet(o):
	case inAreas && o.Kind == host.KindNextHop && spend(&f.hops, maxInAreas):
	case inAreas && f.inPools < maxInAreas && f.pools.Overlaps(o.Prefix):
		f.inPools++
	case inAreas && spend(&f.inAreas, maxInAreas):
	case !inAreas && spend(&f.elsewhere, f.query.Elsewhere):
	default:
		f.omitted++
		if inAreas && o.Prefix.Addr().Is4() {
			f.bulk4.add(o.Prefix)
		} else if inAreas {
			f.bulk6.add(o.Prefix)
		}
		return
	}
	f.always(o)
}

// wantedBySubnet spends a subnet's budget only on what is sure to be in its way.
// Any bridge may turn out to be the network's own.
func (f *filter) wantedBySubnet(o host.Obstacle) (wanted bool) {
	if !f.open.Overlaps(o.Prefix) {
		return false
	}
	filled := false
	for i, subnet := range f.query.Subnets {
		switch key := (subnetBridge{i, o.Link}); {
		case f.perSubnet[i] == maxPerSubnet || !subnet.Overlaps(o.Prefix):
		case f.tolerated[o.Prefix] || o.HasRoomFor(subnet):
			wanted = true
		case !f.bridges[o.Link]:
			f.perSubnet[i]++
			wanted = true
			filled = filled || f.perSubnet[i] == maxPerSubnet
		case f.perBridge[key] < maxPerSubnet:
			f.perBridge[key]++
			wanted = true
		}
	}
	if filled {
		f.reindex()
	}
	return wanted
}

// A cover holds any number of prefixes of one family in bounded space, by
// growing coarser when it is full. At worst a free block is then passed over;
// a used one is never chosen.
type cover struct {
	prefixes []netip.Prefix
	grain    int // no prefix is longer
}

func (c *cover) add(p netip.Prefix) {
	p = cidr.Widen(p, c.grain)
	if n := len(c.prefixes); n > 0 && c.prefixes[n-1] == p {
		return // The kernel lists neighbours together.
	}
	c.prefixes = append(c.prefixes, p)
	if len(c.prefixes) < 2*maxBulk {
		return
	}
	slices.SortFunc(c.prefixes, func(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) })
	for c.prefixes = slices.Compact(c.prefixes); len(c.prefixes) > maxBulk; c.prefixes = slices.Compact(c.prefixes) {
		c.grain--
		for i, q := range c.prefixes {
			c.prefixes[i] = cidr.Widen(q, c.grain)
		}
	}
}
