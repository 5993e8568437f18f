package routes

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

const eth0, tun0 = 2, 3

// lan starts a snapshot of a host on 192.168.1.0/24. A further link has index 10,
// and the address 172.20.0.1/24; its ports follow it.
func lan(query host.Query, further ...host.Link) *builder {
	addrs := []linkAddress{{1, addr("127.0.0.1"), prefix("127.0.0.0/8")}, {eth0, addr("192.168.1.20"), prefix("192.168.1.0/24")}}
	if len(further) > 0 {
		addrs = append(addrs, bridgeAddress())
	}
	r := newBuilder(query)
	r.Interfaces(append([]host.Link{{Index: 1, Name: "lo"}, {Index: eth0, Name: "eth0"}, {Index: tun0, Name: "tun0"}}, further...), addrs)
	r.Route(&Route{Dst: prefix("192.168.1.0/24"), Hops: []Hop{{Link: eth0}}, Table: host.TableMain, Implicit: true})
	r.Route(via("0.0.0.0/0", "192.168.1.1", eth0))
	return r
}

func bridgeAddress() linkAddress {
	return linkAddress{10, addr("172.20.0.1"), prefix("172.20.0.0/24")}
}

func via(dst, hop string, link int) *Route {
	next, _ := netip.ParseAddr(hop)
	return &Route{Dst: prefix(dst), Hops: []Hop{{next, link}}, Table: host.TableMain}
}

func everything() host.Query {
	return host.Query{
		Areas:        host.Private(),
		Pools:        []cidr.Pool{cidr.NewPool(netip.MustParsePrefix("10.72.0.0/13"))},
		IgnoreRoutes: cidr.List{host.DockerRange()},
	}
}

func snapshot(r *builder) *host.Snapshot {
	return NewTracker().classified(r, host.Query{})
}

// beyondTheLAN names the obstacles that are not on eth0.
func beyondTheLAN(obstacles []host.Obstacle) string {
	var names []string
	for _, o := range slices.SortedFunc(slices.Values(obstacles), host.Compare) {
		if o.Link != "eth0" {
			names = append(names, o.String())
		}
	}
	return strings.Join(names, "; ")
}

func TestWhatIsAnObstacle(t *testing.T) {
	main := Rule{To: prefix("0.0.0.0/0"), Priority: 32766, Table: host.TableMain}
	route := func(r Route) func(*builder) { return func(b *builder) { b.Route(&r) } }
	rule := func(r Rule) func(*builder) { return func(b *builder) { b.Rules([]Rule{r, main}) } }
	for name, c := range map[string]struct {
		read func(*builder)
		want string
	}{
		"vpn-route":      {route(*via("10.0.0.0/8", "10.8.0.1", tun0)), "the route 10.0.0.0/8 (tun0); the next hop 10.8.0.1 (tun0)"},
		"openvpn-def1":   {route(*via("0.0.0.0/1", "10.8.0.1", tun0)), "this host's default gateway 10.8.0.1 (tun0)"},
		"ignored-route":  {route(*via("172.16.0.0/12", "10.8.0.1", tun0)), "the next hop 10.8.0.1 (tun0)"},
		"inside-ignored": {route(*via("172.16.0.0/16", "", tun0)), "the route 172.16.0.0/16 (tun0)"},
		"not-asked-for":  {route(*via("198.51.100.0/24", "", tun0)), ""},
		"leak-guard":     {route(Route{Dst: prefix("10.0.0.0/8"), Table: host.TableMain, Action: Reject}), ""},
		"narrow-reject":  {route(Route{Dst: prefix("10.0.0.0/9"), Table: host.TableMain, Action: Reject}), "the route 10.0.0.0/9"},
		"other-table":    {route(Route{Dst: prefix("10.0.0.0/8"), Table: 7, Action: Reject}), "the route 10.0.0.0/8 (table 7)"},
		"throw":          {route(Route{Dst: prefix("10.1.0.0/16"), Table: 52, Action: Pass}), ""},
		"broadcast":      {route(Route{Dst: prefix("10.1.0.255/32"), Table: host.TableLocal, Action: Deliver, Implicit: true}), ""},

		"rule-to-a-table": {
			rule(Rule{To: prefix("10.1.0.0/16"), Priority: 100, Table: 200}), "the policy rule to 10.1.0.0/16 (table 200)",
		},
		"rule-to-main":      {rule(Rule{To: prefix("10.1.0.0/16"), Priority: 100, Table: host.TableMain}), ""},
		"inverted-rule":     {rule(Rule{To: prefix("10.1.0.0/16"), Priority: 100, Table: 200, Inverted: true}), ""},
		"reject-after-main": {rule(Rule{To: prefix("10.0.0.0/8"), Priority: 40000, Action: Reject}), ""},
		"reject-ahead":      {rule(Rule{To: prefix("10.0.0.0/8"), Priority: 100, Action: Reject}), "the policy rule to 10.0.0.0/8"},

		"ipsec":         {func(r *builder) { ipsec(r, prefix("10.40.0.0/16")) }, "the IPsec policy for 10.40.0.0/16"},
		"resolver":      {func(r *builder) { r.Resolver(addr("10.0.0.2")) }, "the name server 10.0.0.2 (resolv.conf)"},
		"stub-resolver": {func(r *builder) { r.Resolver(addr("127.0.0.53")) }, ""},
		"own-resolver":  {func(r *builder) { r.Resolver(addr("192.168.1.20")) }, ""}, // It is on eth0.
	} {
		r := lan(everything())
		c.read(r)
		if got := beyondTheLAN(snapshot(r).Obstacles); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestTableAheadOfMainNeedsARule(t *testing.T) {
	r := lan(everything())
	r.Rules([]Rule{{To: prefix("0.0.0.0/0"), Priority: 5270, Table: 52}, {To: prefix("0.0.0.0/0"), Priority: 32766, Table: host.TableMain}})
	r.Route(&Route{Dst: prefix("10.0.0.0/8"), Hops: []Hop{{Link: tun0}}, Table: 52})
	subnet := prefix("10.72.0.0/24")
	if command := host.Overlapping(snapshot(r).
		Obstacles, subnet)[0].Bypass(subnet)[0]; command != "ip rule add to 10.72.0.0/24 lookup main pref 5269" {
		t.Errorf("got %q", command)
	}
}

func TestAHugeTableIsKeptWithinBounds(t *testing.T) {
	const routes = 1 << 16
	nth := func(i int) netip.Prefix { return prefix(fmt.Sprintf("10.%d.%d.8/30", i>>8, i&255)) }
	pin := prefix("10.255.255.0/24")
	r := lan(host.Query{Areas: []netip.Prefix{prefix("10.0.0.0/8")}, Subnets: []netip.Prefix{pin}})
	for i := range routes {
		r.Route(&Route{Dst: nth(i), Table: host.TableMain})
	}
	snap := snapshot(r)
	if len(snap.Obstacles) > maxInAreas+maxPerSubnet || len(snap.Bulk) > 2*maxBulk || len(snap.Obstacles)+snap.Omitted != routes+2 {
		t.Errorf("%d obstacles, %d omitted and %d in bulk", len(snap.Obstacles), snap.Omitted, len(snap.Bulk))
	}
	covered := cidr.SetOf(append(host.Prefixes(snap.Obstacles), snap.Bulk...)...)
	for i := range routes {
		if !covered.Covers(nth(i)) {
			t.Fatalf("%s looks free", nth(i))
		}
	}
	if got := beyondTheLAN(host.Overlapping(snap.Obstacles, pin)); got != "the route 10.255.255.8/30" {
		t.Errorf("in the pin's way: %q", got)
	}
}

func TestNoFloodHidesAnotherSortOfObstacle(t *testing.T) {
	const flood = 2 * maxInAreas
	pin := prefix("198.51.0.0/16")
	query := everything()
	query.Subnets = []netip.Prefix{pin}
	for i := range 100 {
		query.Tolerated = append(query.Tolerated, prefix(fmt.Sprintf("198.51.%d.0/24", i)))
	}
	r := lan(query, host.Link{Index: 10, Name: "br-app", Bridge: true})
	for _, p := range query.Tolerated {
		r.Route(via(p.String(), "", tun0))
	}
	for i := range flood {
		r.Route(via(fmt.Sprintf("10.0.%d.%d/32", i>>8, i&255), "", tun0))
		r.Route(via(fmt.Sprintf("198.51.%d.%d/32", 100+i>>8, i&255), "", 10))
	}
	r.Route(via("10.72.9.0/24", "", tun0))
	r.Route(via("198.51.255.0/24", "", tun0))
	r.Route(via("203.0.113.0/24", "192.168.1.7", eth0))

	snap := snapshot(r)
	for _, want := range []string{"10.72.9.0/24", "198.51.255.0/24", "192.168.1.7/32"} {
		if !slices.Contains(host.Prefixes(snap.Obstacles), prefix(want)) {
			t.Errorf("%s is missing", want)
		}
	}
	if len(snap.Obstacles) > maxInAreas+200 {
		t.Errorf("%d obstacles", len(snap.Obstacles))
	}
}

// classified classifies what a builder has read, given what is known to be Docker's.
func (t *Tracker) classified(b *builder, known host.Query) *host.Snapshot {
	b.kept.query.Granted = known.Granted
	b.kept.query.Bridges = known.Bridges
	return t.classify(b)
}

func (t *Tracker) learnt(b *builder, known host.Query) *host.Snapshot {
	b.kept.query.Sample = true
	return t.classified(b, known)
}

func ipsec(b *builder, remote netip.Prefix) {
	b.destination(host.Obstacle{Prefix: remote, Kind: host.KindIPsec})
}
