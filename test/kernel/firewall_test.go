package kernel_test

import (
	"testing"

	"safe-ipam/test/lab"
)

// With 10.0.0.0/8 and 172.16.0.0/12 routed, the driver's choice shows what it makes of the firewall.
func TestTheFirewallIsReadInEveryForm(t *testing.T) {
	const table = "nft add table inet site; nft add chain inet site input; "
	for name, c := range map[string]struct{ rules, found string }{
		"none": {},
		"iptables": {"iptables -A INPUT -p tcp -j ACCEPT; iptables -A INPUT -s 172.16.0.0/12 -j ACCEPT",
			"rule 2 of the firewall's chain INPUT (table filter) names 172.16.0.0/12"},
		"whole bytes": {"iptables -A FORWARD ! -d 10.0.0.0/8 -j DROP", "chain FORWARD (table filter) names 10.0.0.0/8"},
		"iprange":     {"iptables -A INPUT -m iprange --dst-range 172.16.0.0-172.31.255.255 -j DROP", "names 172.16.0.0/12"},
		"ipset": {
			"ipset create inside hash:net; ipset add inside 192.168.0.0/16; iptables -A INPUT -m set --match-set inside src -j ACCEPT",
			"the ipset inside names 192.168.0.0/16",
		},
		"legacy": {
			"iptables-legacy -A OUTPUT -j ACCEPT; iptables-legacy -A OUTPUT -d 172.16.0.0/12 -m comment --comment x -j DROP",
			"rule 2 of the firewall's chain OUTPUT",
		},
		"legacy chain": {
			"ip6tables-legacy -A INPUT -s fd00::/8; iptables-legacy -t mangle -N site; iptables-legacy -t mangle -A site -s 10.0.0.0/8",
			"rule 1 of the firewall's chain site (table mangle)",
		},
		"nft": {
			table + "nft add rule inet site input ip daddr 172.16.0.0/12 drop", "chain input (table site) names 172.16.0.0/12",
		},
		"nft range": {table + "nft add rule inet site input ip saddr 172.18.0.0-172.20.255.255 drop", "names 172.18.0.0/15"},
		"nft set": {
			table + "nft add rule inet site input ip saddr '{ 8.8.8.8, 172.16.0.0/12, 203.0.113.0/24 }' drop",
			"names 172.16.0.0/12",
		},
		"own NAT": {"iptables -t nat -A POSTROUTING -s 172.16.0.0/12 ! -o docker0 -j MASQUERADE", "chain POSTROUTING"},

		"one office": {rules: "iptables -A INPUT -s 192.168.5.0/24 -j ACCEPT"},
		"IPv6": {
			rules: table +
				"nft add rule inet site input ip6 saddr fd00::/8 ip6 daddr a00::/8 drop; nft add rule inet site input ip ttl 10 drop",
		},
		"Docker's rules": {
			rules: "iptables -t nat -A POSTROUTING -s 172.18.0.0/16 ! -o br0 -j MASQUERADE; iptables -N DOCKER-INTERNAL; " +
				"iptables -A DOCKER-INTERNAL ! -d 172.19.0.0/16 -j DROP",
		},
		"legacy Docker": {rules: "iptables-legacy -t nat -A POSTROUTING -s 172.18.0.0/16 ! -o br0 -j MASQUERADE"},
	} {
		t.Run(name, func(t *testing.T) {
			h := lanHost(t)
			h.IP("route add 10.0.0.0/8 via "+lab.RouterAddr, "route add 172.16.0.0/12 via "+lab.RouterAddr)
			h.Run("sh", "-ec", c.rules)
			id, err := h.Serve().Pin("")
			if c.found != "" {
				refused(t, err, c.found, "name it with POOLS=198.18.0.0/15")
				h.CLI("pick", "--pools", "198.18.0.0/15").Expect(t, 0, "198.18.0.0/24")
				return
			}
			lab.Must(t, err)
			lab.Equal(t, "the block", subnetOf(id), "198.18.0.0/24")
			h.CLIAsNobody("pick", "--socket", "").Expect(t, 1, "cannot read the firewall")
		})
	}
}
