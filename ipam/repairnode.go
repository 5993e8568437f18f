package ipam

import (
	"cmp"
	"net/netip"
	"slices"

	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

// addPart takes a node's part of an overlay. It keeps what is on record from being freed, and
// restores nothing, since a node is given what it asks for with or without a record.
func (r *repairer) addPart(s NetworkSubnet) {
	id, _ := state.NewGrantID(s.Subnet, s.Range)
	c := cmp.Or(r.parts[id], &claim{inUse: map[netip.Addr]bool{}})
	for _, addr := range s.InUse {
		c.inUse[addr] = true
	}
	c.names = append(c.names, s.Network)
	c.unlisted += s.Unlisted
	r.parts[id] = c
}

func (r *repairer) isPart(e *entry) bool {
	return e.Overlay && r.parts[e.ID] != nil && r.claims[e.ID] == nil
}

// freeFormerHolders frees the holds on a node's part that a killed dockerd left. Its successor
// has asked again, so the latest holders are the live ones.
func (r *repairer) freeFormerHolders(e *entry, c *claim) {
	surplus := len(e.Holders) - len(c.names)
	switch {
	case surplus <= 0 || !r.isPart(e):
	case r.journal.Grants[e.ID] || r.journal.IsRecent(e.Since):
		r.steps = append(r.steps, repair.KeepYoungGrant(e.ID.Subnet))
	default:
		record := e.Grant
		record.Holders = slices.Clone(record.Holders[surplus:])
		assignGateways(record.Holders, e.Gateways())
		r.change.Put.Grants = append(r.change.Put.Grants, record)
		r.step(repair.Free, e.ID.Subnet, netip.Addr{}, overcounted(e.Grant, c))
	}
}
