package ipam

import (
	"net/netip"
	"slices"

	"safe-ipam/ipam/state"
)

// dockerd asks for a new network's gateway just after its subnet, and waits for a durable write each time. The gateway
// is nearly always the first address. So the subnet's write holds that address too, and the second request needs none.
//
// Only the disk has the guess. Every decision goes by the memory, where the network has no gateway until it asks for one.
// A wrong guess is overwritten by the network's next request, or else by DropGuesses. If the driver is killed before
// either, its successor takes the guess for the gateway, which is safe, until the network asks for one or a repair runs.

// commitWithGateway is commit for a change that gives out a subnet. It stores a guess at the gateway, where one can be made.
func (a *Allocator) commitWithGateway(change state.Change) {
	grant := change.Put.Grants[0]
	guess := grant.ID.Dynamic().From()
	isPlain := grant.Bridged() && !a.local.subnets.Overlaps(grant.ID.Subnet)
	if !isPlain || !grant.ID.Dynamic().IsValid() {
		a.commit(change)
		return
	}
	a.apply(change)
	a.local.grants[grant.ID].storedGateway = guess

	grant.Holders = slices.Clone(grant.Holders)
	grant.Holders[0].Gateway = guess
	change.Put.Grants = []state.Grant{grant}
	a.unstored = append(a.unstored, change)
}

// commitAddress is commit for a change that gives out an address of e. Gateway is that address, if it is for a gateway.
func (a *Allocator) commitAddress(e *entry, gateway netip.Addr, change state.Change) {
	onlyGrant := len(change.Put.Leases)+len(change.Delete.Leases) == 0
	if gateway.IsValid() && gateway == e.storedGateway && onlyGrant {
		a.apply(change)
		return
	}
	if change.Put.Grants == nil && e.storedGateway.IsValid() {
		change.Put.Grants = []state.Grant{e.Grant}
	}
	a.commit(change)
}

// DropGuesses overwrites each stored gateway that its network has not asked for.
func (a *Allocator) DropGuesses() {
	var change state.Change
	for _, e := range a.local.grants {
		if e.storedGateway.IsValid() {
			change.Put.Grants = append(change.Put.Grants, e.Grant)
		}
	}
	a.commit(change)
}

// reopenGuess turns a gateway that was loaded from the disk back into a guess. Its holder is asking for a gateway,
// and dockerd does that once for each subnet, so the holder cannot have had the address.
func (a *Allocator) reopenGuess(e *entry, tag state.Tag) {
	h := e.Holders[0]
	if !e.loaded || !e.Bridged() || !h.New || h.Tag != tag || h.Gateway != e.ID.Dynamic().From() {
		return
	}
	guess := h.Gateway
	h.Gateway = netip.Addr{}
	a.apply(state.Change{Put: state.Records{Grants: e.withHolder(0, h)}})
	e.storedGateway = guess
}
