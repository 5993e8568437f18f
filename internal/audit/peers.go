package audit

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/job"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// An evidence is a sign of a real machine inside a network's subnet.
type evidence struct {
	addr   netip.Addr
	source string
	weight weight
}

// A weight says how much an evidence shows.
type weight int

const (
	doubtful  weight = iota // It may have been a container.
	attempted               // It has tried to connect, which anyone can forge.
	sure
)

// traffic reads what the kernel knows of connections.
type traffic struct {
	sockets    func(routes.TCPState) ([]routes.Socket, error)
	flows      func(func(routes.Flow)) error
	neighbours func() ([]routes.Neighbour, error)
}

// readTraffic begins to read the tracked flows, since the reading takes the kernel longest. It keeps only the flows
// that could show a machine hidden in these subnets: answered from there, or still opening from there.
func readTraffic(subnets *cidr.Set) traffic {
	read := job.Go(func() (map[routes.Flow]bool, error) {
		kept := map[routes.Flow]bool{}
		if subnets.Empty() || routes.FlowCount() == 0 {
			return kept, nil
		}
		return kept, routes.Flows(func(f routes.Flow) {
			isAnswered := f.Replied && f.Dst == f.ReplySrc && subnets.Contains(f.Dst)
			isOpening := f.Opening && subnets.Contains(f.Src)
			if isAnswered || isOpening {
				f.ID = 0 // One stands for all between the same two ends.
				kept[f] = true
			}
		})
	})
	result := sync.OnceValue(func() job.Result[map[routes.Flow]bool] { return <-read })
	flows := func(yield func(routes.Flow)) error {
		kept := result()
		byEnds := func(f, g routes.Flow) int { return cmp.Or(f.Dst.Compare(g.Dst), f.Src.Compare(g.Src)) }
		for _, f := range slices.SortedFunc(maps.Keys(kept.Value), byEnds) {
			yield(f)
		}
		return kept.Err
	}
	return traffic{routes.Sockets, flows, routes.Neighbours}
}

// A search collects the weightiest evidence for each subnet.
type search struct {
	subnets []networkSubnet
	found   []evidence
	covered *cidr.Set
	own     map[netip.Addr]bool
}

// note has weigh judge an address for each subnet that it could be hidden by.
func (s search) note(addr netip.Addr, source string, weigh func(networkSubnet) (weight, bool)) {
	if !s.covered.Contains(addr) || s.own[addr] {
		return
	}
	for i, at := range s.subnets {
		if !at.Subnet.Contains(addr) || at.holds(addr) {
			continue
		}
		if w, counts := weigh(at); counts && (w > s.found[i].weight || !s.found[i].addr.IsValid()) {
			s.found[i] = evidence{addr, source, w}
		}
	}
}

// shadowedPeers finds, for each subnet, a machine outside the host that has an address in its
// subnet. No route shows a LAN behind the gateway. The connections that were made before the
// network existed still do, and so do the connections that such a machine fails to make now.
func (a *audit) shadowedPeers(all []networkSubnet, kernel traffic) []evidence {
	s := search{subnets: all, found: make([]evidence, len(all)), covered: &cidr.Set{}, own: a.snap.Own()}
	if a.docker == nil {
		return s.found // Without dockerd's records, every container would be one.
	}
	for _, at := range all {
		s.covered.Add(at.Subnet)
	}
	outward := map[netip.Addr]bool{}
	for _, at := range a.snap.Addresses {
		outward[at.Addr] = !at.Container && !at.Addr.IsLoopback() && !s.covered.Contains(at.Addr)
	}
	certain := func(networkSubnet) (weight, bool) { return sure, true }

	const socket = "an open TCP connection"
	for _, o := range a.status.Obstacles {
		if o.Kind == host.KindPeer { // The plugin saw it before there was a network.
			s.note(o.Prefix.Addr(), socket, certain)
		}
	}
	established, _ := kernel.sockets(routes.Established) // The snapshot has reported any failure.
	for _, conn := range established {
		if outward[conn.Local] {
			s.note(conn.Remote, socket, func(at networkSubnet) (weight, bool) {
				if at.wasLikelyGiven(conn.Remote) {
					return doubtful, true
				}
				return sure, true
			})
		}
	}

	var attempts []routes.Flow
	halfOpen, _ := kernel.sockets(routes.HalfOpen)
	for _, conn := range halfOpen {
		attempts = append(attempts, routes.Flow{Src: conn.Remote, Dst: conn.Local})
	}
	if err := kernel.flows(func(f routes.Flow) {
		if f.Left(outward) {
			s.note(f.Dst, "a tracked connection", certain)
		} else if f.Opening && s.covered.Contains(f.Src) {
			attempts = append(attempts, f)
		}
	}); err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("tracked flows: %v", err))
	}
	a.noteAttempts(s, slices.DeleteFunc(attempts, func(f routes.Flow) bool {
		return !outward[f.Dst] || !s.covered.Contains(f.Src)
	}), kernel)
	return s.found
}

// noteAttempts counts a half-open connection if its far end was looked for on the bridge in vain.
// Behind a published port of the same network it is the container that looks, unseen by the host.
func (a *audit) noteAttempts(s search, attempts []routes.Flow, kernel traffic) {
	if len(attempts) == 0 {
		return
	}
	neighbours, err := kernel.neighbours()
	if err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("neighbours: %v", err))
		return
	}
	type place struct {
		addr netip.Addr
		link string
	}
	names, answered := map[int]string{}, map[place]bool{}
	for _, l := range a.snap.Links {
		names[l.Index] = l.Name
	}
	for _, n := range neighbours {
		answered[place{n.Addr, names[n.Link]}] = n.Answered
	}
	for _, f := range attempts {
		s.note(f.Src, "", func(at networkSubnet) (weight, bool) {
			there, sought := answered[place{f.Src, at.Bridge}]
			return attempted, !there && (sought || at.Subnet.Contains(f.ReplySrc)) && !at.wasLikelyGiven(f.Src)
		})
	}
}
