package host

import (
	"maps"
	"net/netip"
	"slices"

	"safe-ipam/internal/ranges"
)

// networkFinder finds the container network around an address.
type networkFinder struct {
	subnets map[netip.Prefix]bool
	lengths []int
}

func (f *networkFinder) add(p netip.Prefix) {
	f.subnets[p] = true
	if !slices.Contains(f.lengths, p.Bits()) {
		f.lengths = append(f.lengths, p.Bits())
	}
}

func (f *networkFinder) around(addr netip.Addr) (netip.Prefix, bool) {
	for _, bits := range f.lengths {
		if p, err := addr.Prefix(bits); err == nil && f.subnets[p] {
			return p, true
		}
	}
	return netip.Prefix{}, false
}

// networksSince returns the container networks that existed at any time since
// the given tick, and forgets those that no reading needs any more.
func (h *History) networksSince(tick uint64) *networkFinder {
	f := &networkFinder{subnets: map[netip.Prefix]bool{}}
	for p, seen := range h.networks {
		if seen >= tick {
			f.add(p)
		} else if seen < min(h.sockets.started, h.flows.started) {
			delete(h.networks, p)
		}
	}
	for p := range h.held {
		f.add(p)
	}
	return f
}

// sighted notes the networks that a snapshot shows.
func (h *History) sighted(snap *Snapshot) {
	for _, p := range snap.Networks() {
		h.networks[p] = h.clock
	}
}

// livePeers returns the remote ends of sockets that lead off the host.
func (h *History) livePeers(started uint64, sockets []Socket, snap *Snapshot) []netip.Addr {
	own := snap.Own()
	sockets = slices.DeleteFunc(sockets, func(s Socket) bool {
		return !own[s.Local] || own[s.Remote] || s.Remote.IsLoopback() || linkLocal6(s.Remote)
	})

	h.mu.Lock()
	defer h.mu.Unlock()
	h.sighted(snap)
	now := reading{started: started, verdicts: make(map[uint64]bool, len(sockets)), haunted: map[netip.Prefix]bool{}}
	var recent *networkFinder // Made only when there is a new socket to judge.
	peers := map[netip.Addr]bool{}
	for _, s := range sockets {
		container, known := h.sockets.verdicts[s.Cookie]
		if !known {
			if recent == nil {
				recent = h.networksSince(h.sockets.started)
			}
			var subnet netip.Prefix
			if subnet, container = recent.around(s.Remote); container {
				now.haunted[subnet] = true
			}
		} else if container {
			h.sockets.passOn(&now, s.Remote)
		}
		now.verdicts[s.Cookie] = container
		if !container {
			peers[s.Remote] = true
		}
	}
	// Of two surveys that overlap in time, the later one's findings stand.
	if started > h.sockets.started {
		h.sockets = now
	}
	return slices.SortedFunc(maps.Keys(peers), netip.Addr.Compare)
}

// passOn carries the haunted subnet around addr over to the next reading.
func (r *reading) passOn(next *reading, addr netip.Addr) {
	for bits := addr.BitLen(); bits > 0; bits-- {
		if p, _ := addr.Prefix(bits); r.haunted[p] {
			next.haunted[p] = true
			return
		}
	}
}

// PeerRange returns the range by which a peer is remembered, so that memory
// never says which machine it was.
func PeerRange(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return ranges.Widen(ranges.Single(addr), 24)
	}
	return ranges.Widen(ranges.Single(addr), 64)
}

// Outsiders returns the ranges inside areas that hold the outside end of a
// tracked flow. It calls read once, to stream the flows. Snap supplies the
// host's addresses, and need not be fresh.
func (h *History) Outsiders(snap *Snapshot, areas *ranges.Set, read func(func(Flow)) error) ([]netip.Prefix, error) {
	const maxFound = 4096
	now := reading{started: h.tick(), verdicts: map[uint64]bool{}, haunted: map[netip.Prefix]bool{}}
	h.mu.Lock()
	h.sighted(snap)
	before := h.flows
	recent := h.networksSince(before.started)
	h.mu.Unlock()

	own, networks := snap.Own(), ranges.Of(snap.Networks()...)
	found := map[netip.Prefix]netip.Addr{}
	err := read(func(f Flow) {
		end, ok := f.outsideEnd(own, networks)
		if !ok || !areas.Contains(end) {
			return
		}
		if subnet, ok := recent.around(end); ok {
			now.verdicts[uint64(f.ID)], now.haunted[subnet] = true, true
		} else if before.verdicts[uint64(f.ID)] {
			now.verdicts[uint64(f.ID)] = true
			before.passOn(&now, end)
		} else if len(found) < maxFound {
			found[PeerRange(end)] = end
		}
	})

	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.flows.started = now.started // Or networks would pile up where there is no conntrack.
		return nil, err
	}
	h.flows = now
	recent = h.networksSince(now.started) // A network may have appeared meanwhile.
	maps.DeleteFunc(found, func(_ netip.Prefix, end netip.Addr) bool {
		_, container := recent.around(end)
		return container
	})
	return slices.Collect(maps.Keys(found)), nil
}

// outsideEnd returns the end of the flow that is not this host or behind its
// NAT, if the flow proves that it exists.
//
// A responder proves that by replying. An initiator can be spoofed, and the
// host's own answer marks the flow as replied, so it needs a TCP handshake.
func (f Flow) outsideEnd(own map[netip.Addr]bool, networks *ranges.Set) (netip.Addr, bool) {
	fromHere, toHere := own[f.ReplyDst], own[f.Dst]
	switch {
	case toHere:
		return f.Src, f.Handshaken && !fromHere
	case fromHere || networks.Contains(f.Src):
		return f.ReplySrc, f.Replied && !own[f.ReplySrc]
	default:
		return f.Src, f.Handshaken && networks.Contains(f.ReplySrc)
	}
}

// Left reports whether the flow was answered from beyond one of the host's
// uplinks: it went out under one of their addresses, to where it was sent.
func (f Flow) Left(uplinkAddrs map[netip.Addr]bool) bool {
	return f.Replied && f.Dst == f.ReplySrc && uplinkAddrs[f.ReplyDst]
}
