package routes

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// Sockets, and flows for up to five days, outlive the container network that
// they belong to, and then look like peers behind the gateway. So a connection
// is judged once, when a sample first sees it: it is a container's if its far
// end is in a network that existed at any time since the sample before. Ignoring
// the whole subnet instead would hide the real machines that turn up there later.

// A pass is what one look at all sockets, or at all flows, found. Its maps do not
// change once the tracker has it.
type pass struct {
	started time.Time
	granted *subnetIndex
	// subnets gives each connection's container subnet, invalid if it has none.
	subnets map[uint64]netip.Prefix
	// lingering holds those subnets, less the granted ones.
	lingering map[netip.Prefix]bool
}

func newPass(started time.Time, granted []netip.Prefix, connections int) pass {
	return pass{started, indexOf(granted), make(map[uint64]netip.Prefix, connections), map[netip.Prefix]bool{}}
}

func (p pass) note(connection uint64, subnet netip.Prefix) {
	if p.subnets[connection] = subnet; subnet.IsValid() && !p.granted.has[subnet] {
		p.lingering[subnet] = true
	}
}

// A subnetIndex finds the subnet around an address.
type subnetIndex struct {
	has     map[netip.Prefix]bool
	lengths []int
}

func indexOf(subnets []netip.Prefix) *subnetIndex {
	index := &subnetIndex{has: make(map[netip.Prefix]bool, len(subnets))}
	for _, p := range subnets {
		if index.has[p] = true; !slices.Contains(index.lengths, p.Bits()) {
			index.lengths = append(index.lengths, p.Bits())
		}
	}
	return index
}

// around returns the invalid prefix if there is none.
func (index *subnetIndex) around(addr netip.Addr) netip.Prefix {
	for _, bits := range index.lengths {
		if p, _ := addr.Prefix(bits); index.has[p] {
			return p
		}
	}
	return netip.Prefix{}
}

// networksSince returns the tracked networks that existed at any time since then.
func (t *Tracker) networksSince(then time.Time) (subnets []netip.Prefix) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for p, seen := range t.networks {
		if !seen.Before(then) {
			subnets = append(subnets, p)
		}
	}
	return subnets
}

// livePeers returns the remote ends of the sockets that lead off the host, and
// notes each socket in now.
func (t *Tracker) livePeers(sockets []Socket, snap *host.Snapshot, now pass) []netip.Addr {
	t.mu.Lock()
	before := t.sockets
	t.mu.Unlock()
	own, others := snap.Own(), indexOf(append(t.networksSince(before.started), snap.Networks()...))
	peers := make([]netip.Addr, 0, len(sockets))
	for _, s := range sockets {
		if !own[s.Local] || own[s.Remote] || s.Remote.IsLoopback() || host.LinkLocal6(s.Remote) {
			continue
		}
		subnet, judged := before.subnets[s.Cookie]
		if !judged {
			subnet = cmp.Or(now.granted.around(s.Remote), others.around(s.Remote))
		}
		if now.note(s.Cookie, subnet); !subnet.IsValid() {
			peers = append(peers, s.Remote)
		}
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	return slices.Compact(peers)
}

// SampleFlows returns the ranges in the query's areas that hold the outside end of a
// tracked flow. It calls read once, to stream the flows. Snap is the last that
// Sample returned, and need not be fresh.
func (t *Tracker) SampleFlows(snap *host.Snapshot, query host.Query, read func(func(Flow)) error) ([]netip.Prefix, error) {
	const maxFound = 4096 // near the pools, and as many again
	now, areas := newPass(time.Now(), query.Granted, 0), ranges.Of(query.Areas...)
	t.mu.Lock()
	before, sampled := t.flows, t.sockets.started
	t.mu.Unlock()
	// All of them count, since snap may lack some that are older than the last pass.
	others := indexOf(append(t.networksSince(time.Time{}), snap.Networks()...))

	own, networks := snap.Own(), ranges.Of(snap.Networks()...)
	found, pools, spent := map[netip.Prefix]netip.Addr{}, snap.Settings.Neighbourhoods(), map[bool]int{}
	err := read(func(f Flow) {
		end, ok := f.outsideEnd(own, networks)
		if !ok || !areas.Contains(end) {
			return
		}
		if subnet := cmp.Or(now.granted.around(end), others.around(end), before.subnets[uint64(f.ID)]); subnet.IsValid() {
			now.note(uint64(f.ID), subnet)
		} else if near := pools.Contains(end); spent[near] < maxFound && !found[host.PeerRange(end)].IsValid() {
			found[host.PeerRange(end)] = end
			spent[near]++
		}
	})
	meanwhile := indexOf(t.networksSince(now.started))
	maps.DeleteFunc(found, func(_ netip.Prefix, end netip.Addr) bool { return meanwhile.around(end).IsValid() })

	t.mu.Lock()
	defer t.mu.Unlock()
	// What was gone by that sample, both kinds of pass have now looked past.
	maps.DeleteFunc(t.networks, func(_ netip.Prefix, seen time.Time) bool { return seen.Before(sampled) })
	if err != nil {
		return nil, err
	}
	t.flows = now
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
