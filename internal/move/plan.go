package move

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A plan is a move that nothing is known to stand in the way of.
type plan struct {
	record
	req     Request
	advisor api.Advisor
	taken   []netip.Prefix
	// references are from the whole host.
	references references.List
	// needRenumber holds the reasons, if the move is refused for want of that flag alone.
	needRenumber []string
	// Both are told to the user. A cautious move takes no risk.
	notes, risks []string
	routers      []netip.Addr // of the host's routes through the bridge
}

// plan gathers what dockerd and the host say of a network, and decides on the move.
func (m *Mover) plan(ctx context.Context, req Request, n docker.Network, all docker.Networks) (*plan, error) {
	if err := Movable(n); err != nil && !req.SwarmBridge {
		return nil, err
	}
	members, err := m.Docker.Members(ctx, n, all)
	if err != nil {
		return nil, err
	}
	current := record{Network: n, Members: members, IPAMDriver: n.IPAM.Driver}
	if _, err := current.connected(ctx, m.Docker, n); err != nil {
		return nil, err
	}
	snap, err := routes.NewTracker().Snapshot(host.Query{Pools: ipam.DefaultPools(), Subnets: n.Prefixes(), Bridges: []string{n.Bridge()}})
	if err != nil {
		return nil, err
	}
	others := all.Where(func(other docker.Network) bool { return other.ID != n.ID && !other.ConfigOnly }).Prefixes()
	others = slices.DeleteFunc(others, func(p netip.Prefix) bool { return p.Addr().IsUnspecified() })
	if m.references == nil {
		m.references = new(references.Find(ctx, m.Docker, all))
	}
	p := &plan{record: current, req: req, advisor: m.Advisor, taken: append(others, m.Taken...), references: *m.references}
	return p, p.decide(snap)
}

// decide says where the network goes, clear of the taken subnets, and whether it may.
func (p *plan) decide(snap *host.Snapshot) error {
	if p.req.Adopt && !p.Network.Ours() {
		p.IPAMDriver = docker.DriverName
	}
	if err := p.readHost(snap); err != nil {
		return err
	}
	if err := p.choose(); err != nil {
		return err
	}
	return p.checkEffects()
}

// Movable says why a network cannot be moved, if it cannot.
func Movable(n docker.Network) error {
	switch {
	case n.Name == "bridge":
		return codes.Refuse(codes.Declined, "only dockerd's settings move docker0; run 'sudo safe-ipam protect --restart'")
	case n.Driver != "bridge" || n.ConfigOnly:
		return codes.Refuse(codes.Declined,
			"only a bridge network can be moved; create this one again, on a subnet that 'safe-ipam check' accepts")
	case n.Scope == "swarm" || n.ConfigFrom.Network != "" || n.Name == host.SwarmBridge:
		return codes.Refuse(codes.Declined,
			"it belongs to a Swarm or a configuration network; create it again there, on a subnet that 'safe-ipam pick' prints")
	}
	return nil
}

// readHost finds the routers on the network, and the real subnet where Docker 20.10 shows the
// 0.0.0.0/26 that was asked for.
func (p *plan) readHost(snap *host.Snapshot) error {
	for _, o := range snap.Obstacles {
		if o.Kind.IsHop() && o.Link == p.Network.Bridge() {
			p.routers = append(p.routers, o.Prefix.Addr())
		}
	}
	for _, shown := range p.Network.Prefixes() {
		if !shown.Addr().IsUnspecified() {
			continue
		}
		actual := ipam.NetworkSubnet{Subnet: shown, Bridge: p.Network.Bridge()}.Completed(snap.Addresses).Subnet
		if actual == shown {
			return codes.Refuse(codes.Declined, "neither Docker nor the host shows which subnet it has; remove it, and create it again")
		}
		p.Network = p.Network.Shifted(cidr.Shift{From: shown, To: actual})
	}
	return nil
}

// checkEffects finds what the move would break. Some of that stops it, and the rest is noted.
func (p *plan) checkEffects() error {
	if p.changesNothing() {
		return nil
	}
	for _, m := range p.Members {
		if m.Needs.ID {
			return codes.Refuse(codes.Declined,
				"container %s names the network by its id, and could never start again; create it again with --network %s", m.Name,
				text.ShellWord(p.Network.Name))
		}
		if m.Needs.MAC {
			return codes.Refuse(codes.Declined, "container %s has the chosen MAC address %s, which Docker 25 to 29.2 cannot give back; "+
				"remove that container for the move, or upgrade Docker",
				m.Name, m.Endpoint.MacAddress)
		}
		if m.Needs.RandomPorts && m.Running {
			p.risks = append(p.risks, fmt.Sprintf(
				"container %s leaves the choice of a port to Docker, which chooses anew as at a restart; see 'docker port %[1]s'", m.Name))
		}
		if i := slices.IndexFunc(p.req.Resolvers, m.Has); i >= 0 {
			p.risks = append(p.risks, fmt.Sprintf("container %s is this host's name server at %s; see that the host follows its address",
				m.Name, p.req.Resolvers[i]))
		}
	}
	if p.req.Cautious && len(p.risks) > 0 {
		return codes.Refuse(codes.Declined, "it takes a person to run 'safe-ipam move %s', since %s",
			text.ShellWord(p.Network.Name), p.risks[0])
	}
	for _, shift := range p.Shifts {
		if err := p.keepsBindings(shift); err != nil {
			return err
		}
	}
	return p.checkWrittenAddresses()
}

// checkWrittenAddresses lists the fixed addresses and the references that the move leaves behind. Either takes --renumber.
func (p *plan) checkWrittenAddresses() error {
	var refusals []string
	for _, shift := range p.Shifts {
		for _, f := range p.fixedAddresses(shift.From) {
			refusals = append(refusals, fmt.Sprintf("%s %s; add --renumber to make that %s, and change it wherever it is written", f.what,
				f.addr, shift.Addr(f.addr)))
			p.notes = append(p.notes,
				fmt.Sprintf("%s %s, which becomes %s; change it wherever it is written", f.what, f.addr, shift.Addr(f.addr)))
		}
		for _, m := range p.references.LeftBehindBy(references.Change{Old: p.addresses(shift.From), New: []netip.Prefix{shift.To}}) {
			refusals = append(refusals,
				fmt.Sprintf("%s, and not the new subnet %s; add --renumber to go ahead, and then change it", m, shift.To))
			p.notes = append(p.notes, fmt.Sprintf("%s, and not the new subnet %s; change it", m, shift.To))
			p.LeftBehind = append(p.LeftBehind, m.Old.Addr())
		}
	}
	for _, why := range p.references.Unread {
		p.notes = append(p.notes, "not all places that may name the old subnet were looked at: "+why)
	}
	if len(refusals) > 0 && !p.req.Renumber {
		p.needRenumber = refusals
		return codes.Refuse(codes.Declined, "%s", refusals[0])
	}
	return nil
}

// addresses returns the addresses that the host and the containers have in a subnet.
func (p *plan) addresses(subnet netip.Prefix) []netip.Prefix {
	own := []netip.Addr{p.gateway(subnet)}
	for _, m := range p.Members {
		own = append(append(own, m.Endpoint.IPAddress, m.Endpoint.GlobalIPv6Address), m.Fixed()...)
	}
	return references.Singles(slices.DeleteFunc(own, func(addr netip.Addr) bool { return !subnet.Contains(addr) })...)
}

// gateway returns the host's address in a subnet. Docker 20.10 does not show it for a pin.
func (p *plan) gateway(subnet netip.Prefix) netip.Addr {
	for _, config := range p.Network.IPAM.Config {
		if config.Subnet.Masked() == subnet {
			return config.HostAddress()
		}
	}
	return netip.Addr{}
}

func (p *plan) keepsBindings(shift cidr.Shift) error {
	gateway := p.gateway(shift.From)
	for _, m := range p.Members {
		if slices.Contains(m.Needs.Bindings, gateway) || len(m.Needs.Bindings) > 0 && p.Network.Binding() == gateway {
			return codes.Refuse(codes.Declined,
				"container %s publishes a port on %s, which the host would no longer have; create it again with another address",
				m.Name, gateway)
		}
	}
	return nil
}

// A fixedAddress is an address of the network that someone has written down.
type fixedAddress struct {
	what string
	addr netip.Addr
}

func (p *plan) fixedAddresses(subnet netip.Prefix) (found []fixedAddress) {
	for _, m := range p.Members {
		for _, addr := range m.Fixed() {
			found = append(found, fixedAddress{"container " + m.Name + " has the fixed address", addr})
		}
	}
	for _, addr := range p.routers {
		if slices.ContainsFunc(p.Members, func(m docker.Member) bool { return m.Has(addr) }) {
			found = append(found, fixedAddress{"this host has a route, which goes with the bridge, by way of", addr})
		}
	}
	for _, config := range p.Network.IPAM.Config {
		for _, name := range slices.Sorted(maps.Keys(config.AuxAddress)) {
			found = append(found, fixedAddress{"the auxiliary address " + name + " is", config.AuxAddress[name]})
		}
	}
	return slices.DeleteFunc(found, func(f fixedAddress) bool { return !subnet.Contains(f.addr) })
}

// choose shifts the families that were asked for or collide, and IPv4 if there are none.
// What stays is asked for anew, so it must be acceptable too.
func (p *plan) choose() error {
	current := p.Network.Prefixes()
	for _, given := range p.req.Subnets {
		if !slices.ContainsFunc(current, sameFamily(given)) {
			return codes.Refuse(codes.Declined, "it has no subnet of the same family as %s; leave that one out", given)
		}
	}
	leaving := slices.Clone(p.req.Leave)
	for _, subnet := range current {
		verdict, err := p.check(subnet)
		if err != nil {
			return err
		}
		if !verdict.Accepted || len(p.req.Subnets) == 0 && p.isNearlyFull(subnet) {
			leaving = append(leaving, subnet)
		}
	}
	if len(p.req.Subnets) == 0 && !slices.ContainsFunc(current, func(subnet netip.Prefix) bool {
		return slices.Contains(leaving, subnet)
	}) {
		if len(current) == 0 || len(p.req.Leave) > 0 {
			return nil // It has changed since it was found to collide.
		}
		leaving = []netip.Prefix{slices.MinFunc(current, netipx.ComparePrefix)}
	}

	for _, from := range current {
		var verdict ipam.Verdict
		var err error
		if i := slices.IndexFunc(p.req.Subnets, sameFamily(from)); i >= 0 {
			verdict, err = p.judgeGiven(from, p.req.Subnets[i])
		} else if slices.Contains(leaving, from) {
			verdict, err = p.pick(from)
		} else {
			continue
		}
		switch {
		case err != nil:
			return err
		case !verdict.Accepted:
			return codes.Refuse(codes.Declined, "%s", verdict.Refusal)
		case verdict.Subnet != from:
			p.Shifts = append(p.Shifts, cidr.Shift{From: from, To: verdict.Subnet})
			p.widenRange(from, verdict.Subnet)
			if verdict.Captured {
				p.risks = append(p.risks, verdict.Warnings...)
			} else {
				p.notes = append(p.notes, verdict.Warnings...)
			}
		}
	}
	return nil
}

func sameFamily(p netip.Prefix) func(netip.Prefix) bool {
	return func(other netip.Prefix) bool { return other.Addr().Is4() == p.Addr().Is4() }
}

// check judges a subnet as the network's next one.
func (p *plan) check(subnet netip.Prefix) (ipam.Verdict, error) {
	n := p.Network
	n.IPAM.Driver = p.IPAMDriver
	verdicts, err := p.advisor.Check([]ipam.Pin{
		{Subnet: subnet.String(), Options: n.PinOptions(), Replaces: n.Prefixes(), Bridges: []string{n.Bridge()}},
	})
	if err != nil {
		return ipam.Verdict{}, err
	}
	return verdicts[0], nil
}

// judgeGiven judges the user's choice.
func (p *plan) judgeGiven(from, to netip.Prefix) (ipam.Verdict, error) {
	if room := p.room(from, 1); to.Bits() > room {
		return ipam.Verdict{}, codes.Refuse(codes.Declined,
			"%s is too small for its containers, or for the offsets of its gateway, range and fixed addresses; give a /%d or larger",
			to, room)
	}
	if i := slices.IndexFunc(p.taken, to.Overlaps); i >= 0 {
		return ipam.Verdict{}, codes.Refuse(codes.Declined,
			"%s overlaps %s, which another network has; give another, or leave out --subnet", to, p.taken[i])
	}
	return p.check(to)
}
