package state

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
)

// A GrantID names a grant: a network's subnet, and the range within it that
// automatic addresses come from. It can be rebuilt from the engine's records.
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
		return GrantID{}, notAnID(s)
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

// A Tag tells a network from all others that have, or ever had, the same grant.
// Zero means that there is none.
type Tag uint32

// A PoolID is what the engine keeps for one subnet of one network. Because of its
// tag, a release that the engine repeats cannot hit another network.
type PoolID struct {
	GrantID
	Tag Tag
}

// ParsePoolID reverses PoolID.String, and takes no other spelling.
func ParsePoolID(s string) (PoolID, error) {
	first, second, _ := strings.Cut(s, "#")
	grant, err := ParseGrantID(first)
	tag, _ := strconv.ParseUint(second, 16, 32)
	if id := (PoolID{grant, Tag(tag)}); err == nil && id.String() == s {
		return id, nil
	}
	return PoolID{}, notAnID(s)
}

// String returns the grant's id, and then "#TAG" if there is a tag.
func (id PoolID) String() string {
	if id.Tag == 0 {
		return id.GrantID.String()
	}
	return fmt.Sprintf("%s#%08x", id.GrantID, id.Tag)
}

func notAnID(s string) error {
	return fmt.Errorf("%s is not a safe-ipam pool id, which looks like 10.72.0.0/24#5f3a9c01", text.Quote(s))
}

// A Space says which address space a pool is in. Its text starts the id that the engine keeps.
type Space string

// The spaces.
const (
	// Local is that of this host's own networks.
	Local Space = ""
	// Cluster is the global address space, in which a Swarm's leader gives out overlays.
	Cluster Space = "swarm/"
	// Node is Local for what may be a node's part of an overlay.
	Node Space = "node/"
)

// A Handle is a PoolID with its space.
type Handle struct {
	Space Space
	PoolID
}

// ParseHandle reverses Handle.String.
func ParseHandle(s string) (h Handle, err error) {
	for _, space := range []Space{Cluster, Node} {
		if strings.HasPrefix(s, string(space)) {
			h.Space = space
		}
	}
	h.PoolID, err = ParsePoolID(s[len(h.Space):])
	return h, err
}

func (h Handle) String() string {
	return string(h.Space) + h.PoolID.String()
}

// Unrecorded reports whether the subnet was only confirmed to a node, and is in no ledger.
func (h Handle) Unrecorded() bool {
	return h.Space == Node && h.Tag == 0
}
