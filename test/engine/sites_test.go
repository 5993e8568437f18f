package engine_test

import (
	"net/netip"
	"strings"

	"safe-ipam/test/lab"
)

// This file has what people put on their hosts: firewalls and VPNs.

// Each firewall is lines of shell. The host's echo server stands for its database. They reject
// where people would mostly drop, so that a test need not wait to learn that a port is closed.
var firewalls = map[string]string{
	"allow-list": `iptables -A INPUT -s 172.16.0.0/12 -p tcp --dport 7 -j ACCEPT
		iptables -A INPUT -p tcp --dport 7 -j REJECT`,
	"allow-list-legacy": `iptables-legacy -A INPUT -s 172.16.0.0/12 -p tcp --dport 7 -j ACCEPT
		iptables-legacy -A INPUT -p tcp --dport 7 -j REJECT`,
	"allow-list-nft": `nft 'add table inet site; add chain inet site input { type filter hook input priority 0; }
		add rule inet site input ip saddr { 172.16.0.0/12, 192.168.0.0/16 } tcp dport 7 accept; add rule inet site input tcp dport 7 reject'`,
	"allow-bridges": `for link in docker0 br-+; do iptables -A INPUT -i $link -p tcp --dport 7 -j ACCEPT; done
		iptables -A INPUT -p tcp --dport 7 -j REJECT`,
	"ufw-docker": `for range in 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16; do iptables -I DOCKER-USER -d $range -p tcp --syn -j REJECT; done
		for range in 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16; do iptables -I DOCKER-USER -s $range -j RETURN; done`,
	"shut-dockers-range": `iptables -I DOCKER-USER -i eth0 -d 172.16.0.0/12 -p tcp --syn -j REJECT`,
	"shut-uplink":        `iptables -I DOCKER-USER -i eth0 -p tcp --syn -j REJECT`,
}

// A vpn is the routes that a client adds.
type vpn struct {
	routes string
	// how ends each route, and rules are the policy rules that go with them.
	how   string
	rules []string
}

const (
	tunnelPeer = "100.64.0.1"
	viaTunnel  = "via " + tunnelPeer
	onTunnel   = "dev tun0"

	company    = "10.0.0.0/8 172.16.0.0/12"
	allPrivate = company + " 192.168.0.0/16"
	halves     = "0.0.0.0/1 128.0.0.0/1"
)

var vpns = map[string]vpn{
	"company-via":     {routes: company, how: viaTunnel},
	"company-on-link": {routes: company, how: onTunnel},
	"company-table":   {routes: company, how: onTunnel + " table 52", rules: []string{"pref 5270 lookup 52"}},
	"private-via":     {routes: allPrivate, how: viaTunnel},
	"private-on-link": {routes: allPrivate, how: onTunnel},
	"halves-via":      {routes: halves, how: viaTunnel},
	"halves-on-link":  {routes: halves, how: onTunnel},
	"offices":         {routes: "10.20.0.0/16 172.19.0.0/16 192.168.50.0/24", how: viaTunnel},
	"wg-quick": {
		routes: "0.0.0.0/0", how: onTunnel + " table 51820",
		rules: []string{"pref 100 lookup main suppress_prefixlength 0", "pref 101 not fwmark 51820 lookup 51820"},
	},
}

// layTunnel gives a host tun0, which ends at its router.
func layTunnel(h, router *lab.Host) {
	h.Cable("tun0", router, "tunnel")
	router.IP("addr add " + tunnelPeer + "/24 dev tunnel")
	h.IP("addr add 100.64.0.2/24 dev tun0")
}

// change adds or deletes the VPN's routes and rules.
func (v vpn) change(h *lab.Host, verb string) {
	for _, route := range strings.Fields(v.routes) {
		h.IP("route " + verb + " " + route + " " + v.how + " metric 50")
	}
	for _, rule := range v.rules {
		h.IP("rule " + verb + " " + rule)
	}
}

// claims returns the ranges that the VPN says are its own. A default route, whole or in halves, claims none.
func (v vpn) claims() (ranges []netip.Prefix) {
	for _, route := range strings.Fields(v.routes) {
		if p := netip.MustParsePrefix(route); p.Bits() >= 8 {
			ranges = append(ranges, p)
		}
	}
	return ranges
}

// A site is a host with Docker, a database and a tunnel, and the router behind which the internet lies.
type site struct {
	*lab.Docker
	router *lab.Host
	addr   string
}

func newSite(t lab.T, address string, flags ...string) site {
	h := lab.NewHost(t)
	router := h.ConnectAs(address)
	layTunnel(h, router)
	h.Echo()
	router.Echo()
	return site{h.StartDocker(flags...), router, strings.Split(address, "/")[0]}
}

func (s site) raise(firewall string) {
	s.Run("sh", "-ec", firewalls[firewall])
}
