package audit

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

// This file has the firewall rules that let a network's containers reach the host.

// bridgePrefix starts the name that Docker gives to a bridge.
// The rest is from the network's id, which is new after each 'compose down' and 'up'.
const bridgePrefix = "br-"

// A match picks out a network's packets: by their source if that is valid, and else by the interface.
type match struct {
	source netip.Prefix
	// link is the name of a bridge, or empty for all that Docker names.
	link string
}

// lastingMatch returns one that still holds when the network has been made again.
// An interface is better than a source, which can be forged.
func (a *audit) lastingMatch(s networkSubnet) match {
	if name := s.network.NamedBridge(); name != "" {
		return match{link: name}
	}
	dockers := a.networks.Occupied().Bridges
	isLookalike := func(l host.Link) bool {
		return strings.HasPrefix(l.Name, bridgePrefix) && !slices.Contains(dockers, l.Name)
	}
	if !slices.ContainsFunc(a.snap.Links, isLookalike) {
		return match{}
	}
	// A bridge such as br-lan must stay shut, and so must what the host uses.
	// Docker is most likely to choose near the present subnet again.
	source := s.Subnet
	for wider := source; wider.Bits() > 0; source = wider {
		wider = cidr.Widen(source, source.Bits()-1)
		isInUse := slices.ContainsFunc(host.Overlapping(a.snap.Obstacles, wider), func(o host.Obstacle) bool { return !o.Container })
		if isInUse || !cidr.Covers(host.PrivateRangeOf(s.Subnet), wider) {
			break
		}
	}
	return match{source: source}
}

// String says whose packets the match picks out, for use inside a sentence.
func (m match) String() string {
	switch {
	case m.source.IsValid():
		return "all of " + m.source.String()
	case m.link != "":
		return "this network"
	}
	return "all of Docker's networks, since the name of a bridge does not last"
}

// firewallFixes returns a line for each common firewall.
func (m match) firewallFixes(v6 bool) []string {
	family, iptables := "ip", "iptables"
	if v6 {
		family = "ip6"
		iptables = "ip6tables"
	}
	link := text.ShellWord(cmp.Or(m.link, bridgePrefix+"+"))
	var (
		inNftables  = "iifname " + text.ShellWord(`"`+cmp.Or(m.link, bridgePrefix+"*")+`"`)
		inIptables  = "-i " + link
		inUfw       = "in on " + link
		inFirewalld = "--add-interface=" + link
		inNixOS     = fmt.Sprintf("trustedInterfaces = [ %s ]",
			strings.ReplaceAll(strconv.Quote(cmp.Or(m.link, bridgePrefix+"+")), "${", `\${`))
	)
	if m.source.IsValid() {
		inNftables = fmt.Sprintf("%s saddr %s", family, m.source)
		inIptables = fmt.Sprintf("-s %s", m.source)
		inUfw = fmt.Sprintf("from %s", m.source)
		inFirewalld = fmt.Sprintf("--add-source=%s", m.source)
		inNixOS = fmt.Sprintf(`extraCommands = "%s -I nixos-fw -s %s -j nixos-fw-accept"`, iptables, m.source)
	}
	return []string{
		fmt.Sprintf("sudo nft insert rule inet filter input %s accept  # nftables", inNftables),
		fmt.Sprintf("sudo %s -I INPUT %s -j ACCEPT  # iptables", iptables, inIptables),
		fmt.Sprintf("sudo ufw allow %s  # ufw", inUfw),
		fmt.Sprintf("sudo firewall-cmd --permanent --zone=trusted %s && sudo firewall-cmd --reload  # firewalld", inFirewalld),
		fmt.Sprintf("networking.firewall.%s;  # NixOS", inNixOS),
	}
}
