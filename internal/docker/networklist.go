package docker

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// Networks are the networks of one dockerd.
type Networks []Network

// On returns the networks whose bridge has this name.
func (ns Networks) On(bridge string) Networks {
	return ns.Where(func(n Network) bool { return n.Bridge() == bridge })
}

// Bridges stands in for the list of a dockerd that does not answer, by the host's addresses.
func Bridges(addresses []host.Address) (networks Networks) {
	for _, own := range addresses {
		if own.Container && !own.Addr.IsLinkLocalUnicast() {
			// The docker command takes the start of an id, which is in the bridge's name.
			name := strings.NewReplacer("br-", "", "docker0", "bridge").Replace(own.Link)
			networks = append(networks, Network{
				Name:    name,
				Driver:  "bridge",
				Options: map[string]string{bridgeOption + "name": own.Link},
				Subnets: []ipam.NetworkSubnet{{Network: name, Bridge: own.Link, Subnet: own.Subnet, Gateway: own.Addr}},
			})
		}
	}
	return networks
}

// Where returns the networks for which keep is true.
func (ns Networks) Where(keep func(Network) bool) Networks {
	return slices.DeleteFunc(slices.Clone(ns), func(n Network) bool { return !keep(n) })
}

// Addressed returns the networks that hold addresses, sorted by name.
func (ns Networks) Addressed() Networks {
	addressed := ns.Where(func(n Network) bool { return !n.ConfigOnly && n.Driver != "host" && n.Driver != "null" })
	slices.SortFunc(addressed, func(a, b Network) int { return cmp.Compare(a.Name, b.Name) })
	return addressed
}

// Named returns the networks with a name. Docker 20.10 may have several.
func (ns Networks) Named(name string) Networks {
	return ns.Where(func(n Network) bool { return n.Name == name })
}

// Names returns their names, sorted.
func (ns Networks) Names() (names []string) {
	for _, n := range ns {
		names = append(names, n.Name)
	}
	slices.Sort(names)
	return names
}

// Prefixes returns the subnets of all.
func (ns Networks) Prefixes() (subnets []netip.Prefix) {
	for _, n := range ns {
		subnets = append(subnets, n.Prefixes()...)
	}
	return subnets
}

// Overlays returns the subnets that a Swarm's leader has given out.
func (ns Networks) Overlays() (subnets []netip.Prefix) {
	for _, n := range ns {
		subnets = append(subnets, prefixes(n.granted)...)
	}
	return subnets
}

// BuiltIn returns the networks whose subnets come from the built-in driver's pools on this host.
func (ns Networks) BuiltIn() Networks {
	return ns.Where(func(n Network) bool { return n.IPAMDriver() == BuiltInDriver && !n.ConfigOnly && !n.IsOverlay() })
}

// PluginSubnets returns the subnets of the networks that are not the built-in driver's.
func (ns Networks) PluginSubnets() (subnets []ipam.NetworkSubnet) {
	for _, n := range ns {
		if n.IPAMDriver() != BuiltInDriver {
			subnets = append(subnets, n.Subnets...)
		}
	}
	return subnets
}

// Occupied returns a pin on which these networks are in nobody's way, as for a pool of dockerd's.
func (ns Networks) Occupied() (pin ipam.Pin) {
	for _, n := range ns {
		pin.Bridges = append(pin.Bridges, n.Bridge())
		for _, s := range n.Subnets {
			pin.Replaces = append(pin.Replaces, s.Subnet)
		}
	}
	return pin
}

// AreHere reports whether their bridges are among a host's links. One may come or
// go meanwhile, so it takes more than half of them to say no.
func (ns Networks) AreHere(links []host.Link) bool {
	has := map[string]bool{}
	for _, l := range links {
		has[l.Name] = true
	}
	return 2*len(ns.Where(func(n Network) bool { return has[n.Bridge()] })) >= len(ns.Where(func(n Network) bool { return n.Bridge() != "" }))
}

// Resolve returns a request as their dockerd will take it, and whether the result is sure to be all
// of it. Docker 29 does not show the subnets of a configuration network.
func (ns Networks) Resolve(n Network) (_ Network, whole bool) {
	n.old = len(ns) > 0 && ns[0].old
	if n.ConfigFrom.Network == "" {
		return n, true
	}
	for _, config := range ns.Named(n.ConfigFrom.Network) {
		if config.ConfigOnly {
			config.ID = ""
			config.Name = n.Name
			config.Driver = n.Driver
			config.Scope = n.Scope
			config.ConfigOnly = false
			return config, n.old || len(config.IPAM.Config) > 0
		}
	}
	return n, false
}

// Complete fills in, from the host's addresses, what dockerd does not show of their subnets.
func (ns Networks) Complete(addresses []host.Address) {
	byLink := map[string][]host.Address{}
	for _, own := range addresses {
		byLink[own.Link] = append(byLink[own.Link], own)
	}
	for _, n := range ns {
		for i, s := range n.Subnets {
			n.Subnets[i] = s.Completed(byLink[s.Bridge])
		}
	}
}

// BridgeNamer returns a function that puts the networks' names in a message, in place of the names that Docker has made
// up for their bridges.
func (ns Networks) BridgeNamer() func(message string) string {
	madeUp := regexp.MustCompile(`\bbr-[0-9a-f]{12}\b`)
	return func(message string) string {
		return madeUp.ReplaceAllStringFunc(message, func(bridge string) string {
			if on := ns.On(bridge); len(on) > 0 && on[0].ID != "" {
				return "network " + on[0].Name
			}
			return bridge
		})
	}
}

// TakenBlocks returns the IPv4 subnets that the built-in driver has given out.
func (ns Networks) TakenBlocks() []netip.Prefix {
	return slices.DeleteFunc(ns.BuiltIn().Prefixes(), func(p netip.Prefix) bool { return p.Addr().Is6() })
}
