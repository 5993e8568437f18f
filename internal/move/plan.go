package move

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/routes"
)

// A plan is a move that nothing is known to stand in the way of.
type plan struct {
	record
	// Both are told to the user. A cautious move takes no risk.
	notes, risks []string
	routers      []netip.Addr // of the host's routes through the bridge
}

func (p *plan) describe(result *Result) {
	result.Network, result.IPAMDriver, result.Containers, result.Notes = p.Network.Name, p.IPAMDriver, len(p.Members), slices.Concat(p.risks, p.notes)
	result.Subnets, result.Labels = append(result.Subnets, p.Shifts...), []map[string]string{p.Network.Labels}
	result.adopted = p.IPAMDriver != p.Network.IPAM.Driver
	for _, m := range p.Members {
		result.Labels = append(result.Labels, m.Needs.Labels)
	}
}

func (m *Mover) plan(ctx context.Context, req Request, n engine.Blueprint, all []engine.Blueprint) (*plan, error) {
	if err := movable(n); err != nil {
		return nil, err
	}
	members, err := m.Docker.Members(ctx, n, all)
	if err != nil {
		return nil, err
	}
	p := &plan{record: record{Network: n, Members: members, IPAMDriver: n.IPAM.Driver}}
	if req.Adopt && !engine.NamesPlugin(p.IPAMDriver) {
		p.IPAMDriver = engine.DriverName
	}
	if err := p.readHost(); err != nil {
		return nil, err
	}
	if _, err := p.connected(ctx, m.Docker, n); err != nil {
		return nil, err
	}
	var others []netip.Prefix
	for _, other := range all {
		if other.ID != n.ID && !other.ConfigOnly {
			others = append(others, slices.DeleteFunc(other.Subnets(), func(p netip.Prefix) bool { return p.Addr().IsUnspecified() })...)
		}
	}
	if err := (chooser{p, req, m.Advisor, slices.Concat(others, m.used)}).choose(); err != nil {
		return nil, err
	}
	return p, p.weigh(req)
}

func movable(n engine.Blueprint) error {
	switch {
	case n.Name == "bridge":
		return refuse("only dockerd's settings move docker0; run 'sudo safe-ipam daemon-config --merge /etc/docker/daemon.json --write', and restart Docker")
	case n.Driver != "bridge" || n.ConfigOnly:
		return refuse("only a bridge network can be moved; create this one again, on a subnet that 'safe-ipam check' accepts")
	case !n.Standalone():
		return refuse("it belongs to a Swarm or a configuration network; create it again there, on a subnet that 'safe-ipam pick' prints")
	}
	return nil
}

// readHost finds the routers on the network, and the real subnet where Docker 20.10 shows the
// 0.0.0.0/26 that was asked for.
func (p *plan) readHost() error {
	snap, err := routes.Snapshot(host.Focus{Settings: settings.Parse(nil), Subnets: p.Network.Subnets()}, host.Known{Bridges: []string{p.Network.Bridge()}})
	if err != nil {
		return err
	}
	for _, o := range snap.Obstacles {
		if o.Kind.IsHop() && o.Link == p.Network.Bridge() {
			p.routers = append(p.routers, o.Prefix.Addr())
		}
	}
	for _, shown := range p.Network.Subnets() {
		if !shown.Addr().IsUnspecified() {
			continue
		}
		actual := api.EngineSubnet{Subnet: shown, Bridge: p.Network.Bridge()}.Completed(snap.Addresses).Subnet
		if actual == shown {
			return refuse("neither Docker nor the host shows which subnet it has; remove it, and create it again")
		}
		p.Network = p.Network.Shifted(ranges.Shift{From: shown, To: actual})
	}
	return nil
}

// weigh finds what the move would break. Some of that stops it, and the rest is noted.
func (p *plan) weigh(req Request) error {
	if p.changesNothing() {
		return nil
	}
	for _, m := range p.Members {
		if m.Needs.ID {
			return refuse("container %s names the network by its id, and could never start again; create it again with --network %s", m.Name, text.ShellWord(p.Network.Name))
		}
		if m.Needs.RandomPorts && m.Running {
			p.risks = append(p.risks, fmt.Sprintf("container %s leaves the choice of a port to Docker, which chooses anew as at a restart; see 'docker port %[1]s'", m.Name))
		}
		if i := slices.IndexFunc(req.Resolvers, m.Has); i >= 0 {
			p.risks = append(p.risks, fmt.Sprintf("container %s is this host's name server at %s; see that the host follows its address", m.Name, req.Resolvers[i]))
		}
	}
	if req.Cautious && len(p.risks) > 0 {
		return refuse("it takes a person to run 'safe-ipam move %s', since %s", text.ShellWord(p.Network.Name), p.risks[0])
	}
	for _, shift := range p.Shifts {
		if err := p.keepsBindings(shift); err != nil {
			return err
		}
		for _, f := range p.fixtures(shift.From) {
			if !req.Renumber {
				return refuse("%s %s; add --renumber to make that %s, and change it wherever it is written", f.what, f.addr, shift.Addr(f.addr))
			}
			p.notes = append(p.notes, fmt.Sprintf("%s %s, which becomes %s; change it wherever it is written", f.what, f.addr, shift.Addr(f.addr)))
		}
	}
	return nil
}

// gateway returns the host's address in a subnet. Docker 20.10 does not show it for a pin.
func (p *plan) gateway(subnet netip.Prefix) netip.Addr {
	for _, config := range p.Network.IPAM.Config {
		if config.Subnet.Masked() == subnet {
			first := cmp.Or(config.IPRange.Masked(), subnet).Addr()
			if first == subnet.Addr() {
				first = first.Next()
			}
			return cmp.Or(config.Gateway, first)
		}
	}
	return netip.Addr{}
}

func (p *plan) keepsBindings(shift ranges.Shift) error {
	gateway := p.gateway(shift.From)
	for _, m := range p.Members {
		if slices.Contains(m.Needs.Bindings, gateway) || len(m.Needs.Bindings) > 0 && p.Network.Binding() == gateway {
			return refuse("container %s publishes a port on %s, which the host would no longer have; create it again with another address", m.Name, gateway)
		}
	}
	return nil
}

// A fixture is an address of the network that someone has written down.
type fixture struct {
	what string
	addr netip.Addr
}

func (p *plan) fixtures(subnet netip.Prefix) (found []fixture) {
	own := []netip.Addr{p.gateway(subnet)}
	for _, m := range p.Members {
		own = append(own, m.Endpoint.IPAddress, m.Endpoint.GlobalIPv6Address)
		for _, addr := range m.Fixed() {
			found = append(found, fixture{"container " + m.Name + " has the fixed address", addr})
		}
	}
	for _, addr := range p.routers {
		if slices.ContainsFunc(p.Members, func(m engine.Member) bool { return m.Has(addr) }) {
			found = append(found, fixture{"this host has a route, which goes with the bridge, by way of", addr})
		}
	}
	for _, config := range p.Network.IPAM.Config {
		for _, name := range slices.Sorted(maps.Keys(config.AuxAddress)) {
			found = append(found, fixture{"the auxiliary address " + name + " is", config.AuxAddress[name]})
		}
	}
	for _, m := range p.Members {
		for _, addr := range m.Needs.Hosts {
			if slices.Contains(own, addr) {
				found = append(found, fixture{"container " + m.Name + " has, in --dns or --add-host, the address", addr})
			}
		}
	}
	return slices.DeleteFunc(found, func(f fixture) bool { return !subnet.Contains(f.addr) })
}
