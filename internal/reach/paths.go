package reach

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file asks the kernel where packets go, and puts that in words.

// fromHost describes each way that the host's packets for a target take.
func (q *inquiry) fromHost(a Answer) (ways []string, entersNetwork bool, _ error) {
	for _, to := range q.samples(a) {
		path, err := routes.PathTo(q.snap.Links, routes.Origin{}, to)
		if err != nil {
			return nil, false, err
		}
		entersNetwork = entersNetwork || q.networkOn(path.Link) != nil || path.Local
		if way := q.describe(a, path); !slices.Contains(ways, way) {
			ways = append(ways, way)
		}
	}
	return ways, entersNetwork, nil
}

// samples returns an address for each part of a target that may have a way of its own, up to a few.
func (q *inquiry) samples(a Answer) (samples []netip.Addr) {
	const mostParts = 4
	if a.Range.IsSingleIP() {
		return []netip.Addr{a.Range.Addr()}
	}
	parts := host.Prefixes(host.Overlapping(q.snap.Obstacles, a.Range))
	slices.SortStableFunc(parts, func(p, other netip.Prefix) int { return other.Bits() - p.Bits() })
	rest := cidr.SetOf(a.Range)
	for own := range q.snap.Own() {
		rest.Remove(cidr.Single(own))
	}
	for i, part := range append(parts, a.Range) {
		pieces := rest.Take(part).Prefixes()
		if len(pieces) == 0 || part.IsSingleIP() || len(samples) >= mostParts && i < len(parts) {
			continue
		}
		widest := slices.MinFunc(pieces, func(p, other netip.Prefix) int { return p.Bits() - other.Bits() })
		if sample := widest.Addr().Next(); widest.Contains(sample) && sample != netipx.PrefixLastIP(part) {
			samples = append(samples, sample)
		} else {
			samples = append(samples, widest.Addr())
		}
	}
	return samples
}

// describe says where a packet goes, as the end of the sentence "they go".
func (q *inquiry) describe(a Answer, path routes.Path) string {
	network := q.networkOn(path.Link)
	switch {
	case path.Link == "":
		return "nowhere: there is no route, or one that rejects them"
	case path.Local:
		return "to this host itself"
	case network != nil && path.Via.IsValid():
		return fmt.Sprintf("by %s, to the router %s in %s", describeRoute(path), path.Via, q.title(*network))
	case network != nil:
		return q.describeDelivery(a, *network, path.Route)
	case path.Via.IsValid():
		return fmt.Sprintf("by %s, to the router %s on %s", describeRoute(path), path.Via, path.Link)
	}
	return fmt.Sprintf("by %s, straight out on %s", describeRoute(path), path.Link)
}

func describeRoute(path routes.Path) string {
	route := fmt.Sprint("the route ", path.Route)
	if path.Route.Bits() == 0 {
		route = "the default route"
	}
	if path.Table != host.TableMain {
		route += fmt.Sprint(" of table ", path.Table)
	}
	return route
}

func (q *inquiry) describeDelivery(a Answer, n docker.Network, subnet netip.Prefix) string {
	into := fmt.Sprintf("into %s (%s)", q.shortTitle(n), subnet)
	for _, h := range a.Networks {
		if h.Name == n.Name && h.Container != "" {
			return fmt.Sprintf("%s, to container %s", into, h.Container)
		}
	}
	if a.Range.IsSingleIP() && n.ID != "" {
		return into + ", where no container has that address"
	}
	return into
}

// fromContainers describes the ways of their packets.
// A container takes its own subnet for its link, and sends all else to the host.
func (q *inquiry) fromContainers(a Answer) (ways []string, _ error) {
	if a.Range.Addr().IsLoopback() {
		return []string{"to the container itself"}, nil
	}
	var onLAN, inside []Holder
	for _, h := range a.Networks {
		if q.isOnLAN(h.network) {
			onLAN = append(onLAN, h)
		} else if !q.isStray(h.network) {
			inside = append(inside, h)
		}
	}
	if len(onLAN) > 0 {
		ways = append(ways, fmt.Sprintf("straight out on the LAN, for those on %s", text.Some(namesOf(onLAN))))
	}
	if len(inside) > 0 {
		ways = append(ways, fmt.Sprintf("no further than their own network, for those on %s", text.Some(namesOf(inside))))
	}
	others := q.networks.Where(func(n docker.Network) bool {
		return n.Routes(a.Range.Addr().Is6()) && !slices.Contains(namesOf(a.Networks), n.Name)
	})
	exceptions, usual, err := q.exceptions(a, others)
	ways = append(ways, exceptions...)
	if err != nil || usual == 0 {
		return ways, err
	}
	way := "the same way"
	if a.Hidden && a.entersNetwork && a.Range.IsSingleIP() {
		way = "to this host, which does not send them out either"
	} else if a.entersNetwork {
		way = "to this host, and on as its own do if Docker's firewall lets them"
	}
	if len(ways) > 0 {
		way += ", for the others"
	}
	return append(ways, way), nil
}

// exceptions describes the networks whose packets do not get where the host's do, and counts the rest.
func (q *inquiry) exceptions(a Answer, networks docker.Networks) (ways []string, usual int, _ error) {
	names := map[string][]string{}
	for _, n := range networks {
		way, err := q.exception(a, n)
		switch {
		case err != nil:
			return nil, 0, err
		case way == "":
			usual++
			continue
		case names[way] == nil:
			ways = append(ways, way)
		}
		names[way] = append(names[way], n.Name)
	}
	for i, way := range ways {
		ways[i] = fmt.Sprintf("%s, for those on %s", way, text.Some(names[way]))
	}
	return ways, usual, nil
}

// exception returns nothing for a network that is like the host. Only a policy rule can tell their packets apart.
func (q *inquiry) exception(a Answer, n docker.Network) (string, error) {
	if n.Internal {
		return "no further than their internal network", nil
	}
	if len(q.snap.Detours) == 0 {
		return "", nil
	}
	to := cmp.Or(q.samples(a)...)
	i := slices.IndexFunc(q.snap.Addresses, func(own host.Address) bool {
		return own.Link == n.Bridge() && own.Addr.Is6() == to.Is6() && !host.LinkLocal6(own.Addr)
	})
	link := slices.IndexFunc(q.snap.Links, func(l host.Link) bool { return l.Name == n.Bridge() })
	if i < 0 || link < 0 || !to.IsValid() {
		return "", nil
	}
	container := routes.Origin{Addr: netipx.PrefixLastIP(q.snap.Addresses[i].Subnet).Prev(), Link: q.snap.Links[link].Index}

	reply, err := routes.PathTo(q.snap.Links, routes.Origin{}, container.Addr)
	if err != nil {
		return "", err
	}
	if reply.Link != n.Bridge() && !reply.Local {
		return "unanswered, since this host sends the replies elsewhere (see 'safe-ipam doctor')", nil
	}
	own, err := routes.PathTo(q.snap.Links, routes.Origin{}, to)
	if err != nil {
		return "", err
	}
	forwarded, err := routes.PathTo(q.snap.Links, container, to)
	if err != nil || forwarded.Link == own.Link && forwarded.Via == own.Via {
		return "", err
	}
	return q.describe(a, forwarded), nil
}
