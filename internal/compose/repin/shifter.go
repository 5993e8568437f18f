package repin

import (
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
)

// A shifter rewrites the mentions of what is a moved network's own: its subnet, range, gateway and fixed addresses.
// The old subnet is most often a real LAN too, so any other address in it may be a real machine, and stays.
type shifter []owner

// An owner is a moved subnet, with what is its own.
type owner struct {
	Move
	within  netip.Prefix // its range, if it has one
	gateway netip.Addr
	fixed   []netip.Addr
}

func newShifter(moves []Move, model compose.Model) (s shifter) {
	for _, m := range moves {
		o := owner{Move: m}
		for v := range valuesIn(model.Settings) {
			isConfig := v.path.startsWith("networks", m.Network, "ipam", "config")
			if !isConfig && !v.path.startsWith("services", "*", "networks", m.Network) {
				continue
			}
			key := v.path[len(v.path)-1]
			if within, err := netip.ParsePrefix(v.text); err == nil && key == "ip_range" && m.From.Overlaps(within) {
				o.within = within
			}
			switch addr, _ := netip.ParseAddr(v.text); {
			case !m.From.Contains(addr):
			case isConfig && key == "gateway":
				o.gateway = addr
			default:
				o.fixed = append(o.fixed, addr)
			}
		}
		o.gateway = docker.IPAMConfig{Subnet: m.From, IPRange: o.within, Gateway: o.gateway}.HostAddress()
		s = append(s, o)
	}
	return s
}

// addresses returns the addresses whose offsets the new subnets must have room for.
func (s shifter) addresses() (all []netip.Addr) {
	for _, o := range s {
		all = append(append(all, o.gateway), o.fixed...)
		if o.within.IsValid() && o.within.Masked() != o.From {
			all = append(all, netipx.PrefixLastIP(o.within).Prev())
		}
	}
	return all
}

// at returns the part of the shifter that may touch a setting.
// Paths, images and volumes' options are left alone: a change there could lose data.
func (s shifter) at(p path) shifter {
	only := func(network string) shifter {
		return slices.DeleteFunc(slices.Clone(s), func(o owner) bool { return o.Network != network })
	}
	switch {
	case p.startsWith("networks", "*", "ipam"), p.startsWith("networks", "*", "driver_opts"):
		return only(p[1])
	case p.startsWith("services", "*", "networks", "*"):
		return only(p[3])
	case p.startsWith("services", "*", "ports"):
		// A port is published on an address of the host's, which in a network has only the gateway.
		gateways := slices.Clone(s)
		for i := range gateways {
			gateways[i].fixed = nil
		}
		return gateways
	case p.startsWith("configs", "*", "content"), p.startsWith("services", "*", "build", "args"):
		return s
	case p.startsWith("services", "*", "*") && slices.Contains([]string{
		"environment", "dns", "extra_hosts", "command", "entrypoint", "healthcheck", "labels",
	}, p[2]):
		return s
	}
	return nil
}

// replacement returns what a mention becomes, if it is a network's own.
func (s shifter) replacement(m references.Mention) (_ string, isOwn bool) {
	addr := m.Written.Addr()
	for _, o := range s {
		switch {
		case m.HasLength && m.Written == o.From:
			return o.To.String(), true
		case m.HasLength && m.Written == o.within:
			return o.Prefix(o.within).String(), true
		case m.HasLength && m.Written.Masked() == o.From: // It has host bits, as an interface's address does.
			return netip.PrefixFrom(o.Addr(addr), o.To.Bits()).String(), addr == o.gateway || slices.Contains(o.fixed, addr)
		case !m.Written.IsSingleIP() || addr != o.gateway && addr != o.From.Addr() && !slices.Contains(o.fixed, addr):
		case m.HasLength:
			return cidr.Single(o.Addr(addr)).String(), true
		default:
			return o.Addr(addr).String(), true
		}
	}
	return "", false
}

// mentionsNew reports whether a text has an address of a new subnet.
func (s shifter) mentionsNew(text string) bool {
	return slices.ContainsFunc(references.MentionsIn(text), func(m references.Mention) bool {
		return slices.ContainsFunc(s, func(o owner) bool { return o.To.Contains(m.Written.Addr()) })
	})
}

// shift returns a text with the mentions replaced, and the changes that it has made at a place.
func (s shifter) shift(text, place string) (_ string, changes []Change) {
	var shifted strings.Builder
	copied := 0
	for _, m := range references.MentionsIn(text) {
		if replacement, isOwn := s.replacement(m); isOwn {
			shifted.WriteString(text[copied:m.Start] + replacement)
			changes = append(changes, Change{place, text[m.Start:m.End], replacement})
			copied = m.End
		}
	}
	return shifted.String() + text[copied:], changes
}
