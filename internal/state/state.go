// Package state defines the records that outlive the process. The allocator
// makes them and the store keeps them; docs/state.md gives their format.
package state

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/text"
)

// A GrantID names a grant: a network's subnet, and the range within it that
// automatic addresses come from. It is the PoolID of Docker's protocol, and
// holds nothing else, so that it can be rebuilt from the engine's records.
type GrantID struct {
	Subnet, Range netip.Prefix
}

// NewGrantID returns the id for a subnet and an optional address range. As in
// the built-in driver, a range wider than the subnet means all of it.
func NewGrantID(subnet, addrRange netip.Prefix) (GrantID, error) {
	subnet, addrRange = subnet.Masked(), addrRange.Masked()
	switch {
	case !addrRange.IsValid() || ranges.Covers(addrRange, subnet):
		return GrantID{subnet, subnet}, nil
	case ranges.Covers(subnet, addrRange):
		return GrantID{subnet, addrRange}, nil
	}
	return GrantID{}, fmt.Errorf("address range %s is outside subnet %s; give a range inside it", addrRange, subnet)
}

// ParseGrantID reverses GrantID.String, and takes no other spelling.
func ParseGrantID(s string) (GrantID, error) {
	first, second, _ := strings.Cut(s, ",")
	subnet, _ := netip.ParsePrefix(first)
	addrRange, _ := netip.ParsePrefix(second)
	id, err := NewGrantID(subnet, addrRange)
	if err != nil || !subnet.IsValid() || id.String() != s {
		return GrantID{}, fmt.Errorf("%s is not a safe-ipam pool id, which looks like 10.72.0.0/24", text.Quote(s))
	}
	return id, nil
}

// String returns "SUBNET", or "SUBNET,RANGE".
func (id GrantID) String() string {
	if id.Range == id.Subnet {
		return id.Subnet.String()
	}
	return id.Subnet.String() + "," + id.Range.String()
}

// Compare orders ids by address.
func (id GrantID) Compare(other GrantID) int {
	return cmp.Or(id.Subnet.Compare(other.Subnet), id.Range.Compare(other.Range))
}

// A Grant is a subnet that has been given out.
type Grant struct {
	ID GrantID `json:"-"`
	// Networks counts the networks that share it.
	Networks int `json:"networks"`
	// Gateways has an entry for each network that asked for one.
	Gateways []netip.Addr `json:"gateways,omitempty"`
	// Since is the time of the latest grant.
	Since time.Time `json:"since"`
	// LAN marks a macvlan or ipvlan network, which joins an existing LAN.
	LAN bool `json:"lan,omitempty"`
	// Router is the host's next hop on that LAN.
	Router netip.Addr `json:"router,omitzero"`
	// Reserved holds the host's addresses and next hops seen on that LAN.
	Reserved []netip.Addr `json:"reserved,omitempty"`
	// Tolerated holds the obstacles that allow-overlap lifted.
	Tolerated []netip.Prefix `json:"tolerated,omitempty"`
}

// A Boot identifies one run of the kernel. Zero means unknown.
type Boot uint64

// A Lease is an address of a container, or an auxiliary address.
type Lease struct {
	Addr  netip.Addr
	Grant GrantID
	// Held is false for a fixed address that has been released. Its record stays
	// so that the address is the last to be given out.
	Held bool
	// Fixed marks an address that has been asked for by value.
	Fixed bool
	Boot  Boot
	Since time.Time
}

// A Key is the subnet that a named network had last.
type Key struct {
	Name   string       `json:"name"`
	Subnet netip.Prefix `json:"subnet"`
	Used   time.Time    `json:"used"`
}

// A Hint is a range that the host was seen to use.
type Hint struct {
	Prefix netip.Prefix `json:"prefix"`
	Kind   host.Kind    `json:"kind"`
	Link   string       `json:"link,omitempty"`
	// Seen is renewed once a day at most, to spare the disk.
	Seen time.Time `json:"seen"`
}

// Obstacle returns what was seen.
func (h Hint) Obstacle() host.Obstacle {
	return host.Obstacle{Prefix: h.Prefix, Kind: h.Kind, Link: h.Link, Seen: h.Seen}
}

// Meta holds what exists once.
type Meta struct {
	// ULA is the default IPv6 pool.
	ULA netip.Prefix `json:"ula,omitzero"`
	// SetAside names a damaged state file, until a repair makes up for it.
	SetAside string `json:"set_aside,omitempty"`
	// Former holds the container subnets whose connections may linger. It is the
	// tracker's, which the service adds to every commit; the allocator ignores it.
	Former []netip.Prefix `json:"haunted,omitempty"`
}

// Records is the whole state, or any part of it.
type Records struct {
	Meta   *Meta
	Grants []Grant
	Leases []Lease
	Keys   []Key
	Hints  []Hint
}

// A Change is applied whole or not at all, deletions first.
type Change struct {
	Delete, Put Records
}

// Empty reports whether the change does nothing.
func (c Change) Empty() bool {
	return c.Delete.empty() && c.Put.empty()
}

func (r Records) empty() bool {
	return r.Meta == nil && len(r.Grants)+len(r.Leases)+len(r.Keys)+len(r.Hints) == 0
}
