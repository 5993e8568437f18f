package reach

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// This file decides whether a target is hidden, and says so.

func (q *inquiry) answer(ctx context.Context, t Target) (a Answer, err error) {
	a.Target = t
	if a.Networks, err = q.holders(ctx, t); err != nil {
		return a, err
	}
	signs := q.signsOfMachine(t)
	for i, h := range a.Networks {
		// Where the network itself has the address, it takes a sign to say that another machine has it too.
		isNetworksOwn := h.Container != "" || q.isGateway(t, h)
		a.Networks[i].Hides = !q.isOnLAN(h.network) && q.ownLink(t) == "" && (!isNetworksOwn || len(signs) > 0)
		a.Hidden = a.Hidden || a.Networks[i].Hides
	}
	if a.FromHost, a.entersNetwork, err = q.fromHost(a); err != nil {
		return a, err
	}
	if a.FromContainers, err = q.fromContainers(a); err != nil {
		return a, err
	}
	a.Summary, a.Notes = q.summary(a), q.notes(a, signs)
	return a, nil
}

// signsOfMachine returns what shows that a target is outside Docker.
// A VPN's route for a whole private range shows nothing of one address.
func (q *inquiry) signsOfMachine(t Target) (signs []string) {
	for _, o := range host.Overlapping(q.snap.Obstacles, t.Range) {
		// One snapshot cannot tell a peer from what a container has left.
		if !q.isDockers(o) && !o.Copy && o.Kind != host.KindPeer && !host.CoversPrivateRange(o.Prefix) {
			signs = append(signs, o.String())
		}
	}
	if o, excluded := q.settings.Excluded.Find(t.Range); excluded {
		signs = append(signs, o.String())
	}
	return signs
}

func (q *inquiry) isDockers(o host.Obstacle) bool {
	return o.Container || q.networkOn(o.Link) != nil
}

// networkOn returns the network whose bridge a link is, unless that bridge is the host's own way to a LAN.
func (q *inquiry) networkOn(link string) *docker.Network {
	i := slices.IndexFunc(q.networks, func(n docker.Network) bool { return link != "" && n.Bridge() == link })
	if i < 0 || routes.JoinsLAN(q.snap, link) {
		return nil
	}
	return &q.networks[i]
}

// isOnLAN reports whether a network puts its containers on a real LAN, beside the machines that share its subnet.
func (q *inquiry) isOnLAN(n docker.Network) bool {
	if !n.IsBridge() {
		return ipam.Network{Driver: n.Driver}.OnLAN()
	}
	isRouted := n.Routes(false) || n.Routes(true)
	return !isRouted || routes.JoinsLAN(q.snap, n.Bridge())
}

// isGateway reports whether a target is the host's own address on a network.
func (q *inquiry) isGateway(t Target, h Holder) bool {
	return t.Range.IsSingleIP() && slices.ContainsFunc(q.snap.Addresses, func(own host.Address) bool {
		return own.Addr == t.Range.Addr() && own.Link == h.network.Bridge()
	})
}

// ownLink returns the interface that has a target's address, if the interface is no network's bridge.
func (q *inquiry) ownLink(t Target) string {
	for _, own := range q.snap.Addresses {
		if t.Range.IsSingleIP() && own.Addr == t.Range.Addr() && q.networkOn(own.Link) == nil {
			return own.Link
		}
	}
	return ""
}

func (q *inquiry) summary(a Answer) string {
	hiders := a.hiders()
	switch {
	case len(hiders) > 0 && q.Inconclusive && a.Range.IsSingleIP():
		return fmt.Sprintf("%s hides %s, unless one of its containers has that address.", capitalised(q.title(hiders[0].network)), a.Target)
	case len(hiders) == 1 && hiders[0].Subnet.Bits() > a.Range.Bits():
		return fmt.Sprintf("%s hides %s, a part of %s.", capitalised(q.title(hiders[0].network)), hiders[0].Subnet, a.Target)
	case len(hiders) == 1 && !a.entersNetwork:
		return fmt.Sprintf("%s hides %s from its containers.", capitalised(q.title(hiders[0].network)), a.Target)
	case len(hiders) == 1:
		return fmt.Sprintf("%s hides %s.", capitalised(q.title(hiders[0].network)), a.Target)
	case len(hiders) > 1 && a.Range.IsSingleIP():
		return fmt.Sprintf("Networks %s hide %s.", text.Some(namesOf(hiders)), a.Target)
	case len(hiders) > 1:
		return fmt.Sprintf("Networks %s hide parts of %s.", text.Some(namesOf(hiders)), a.Target)
	case q.ownLink(a.Target) != "":
		return fmt.Sprintf("%s is this host's own address, on %s.", a.Target, q.ownLink(a.Target))
	}
	for _, h := range a.Networks {
		if h.Container != "" {
			return fmt.Sprintf("%s is the address of container %s, on %s.", a.Target, h.Container, q.title(h.network))
		}
		if q.isGateway(a.Target, h) {
			return fmt.Sprintf("%s is this host's own address on %s.", a.Target, q.title(h.network))
		}
	}
	return fmt.Sprintf("No Docker network hides %s.", a.Target)
}

func (q *inquiry) notes(a Answer, signs []string) (notes []string) {
	if a.Hidden && len(signs) > 0 {
		notes = append(notes, "Outside Docker, this host knows it from "+text.Some(signs)+".")
	}
	for _, h := range a.Networks {
		isStopped := func(e docker.Endpoint) bool { return e.Container == h.Container && !e.Running }
		if slices.ContainsFunc(q.endpoints[h.network.ID], isStopped) {
			notes = append(notes, fmt.Sprintf("Container %s is not running.", h.Container))
		}
		switch onMacvlan := (ipam.Network{Driver: h.network.Driver}).OnLAN(); {
		case onMacvlan && h.Container != "":
			notes = append(notes,
				fmt.Sprintf("The kernel lets no host reach its own %s containers by way of their parent interface.", h.network.Driver))
		case !h.Hides && !q.isOnLAN(h.network) && q.ownLink(a.Target) == "":
			notes = append(notes,
				fmt.Sprintf(
					"If you mean another machine with that address, the network hides it, and 'safe-ipam doctor %s' prints the cure.",
					host.PeerRange(a.Range.Addr())))
		}
	}
	return notes
}

func (a Answer) hiders() []Holder {
	return slices.DeleteFunc(slices.Clone(a.Networks), func(h Holder) bool { return !h.Hides })
}

func namesOf(holders []Holder) (names []string) {
	for _, h := range holders {
		names = append(names, h.Name)
	}
	return slices.Compact(names)
}

func capitalised(s string) string {
	return strings.ToUpper(s[:1]) + s[1:]
}
