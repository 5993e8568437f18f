// Package state defines the records that outlive the process. The allocator
// makes them and the store keeps them; plugin/store/README.md gives their format.
package state

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

// A Grant is a subnet that has been given out.
type Grant struct {
	ID GrantID `json:"-"`
	// Holders has an entry for each network that shares it.
	Holders []Holder `json:"holders"`
	// Released holds the latest tags to have let go, so that a repeat is not taken
	// for the release of a holder that has none.
	Released []Tag `json:"released,omitempty"`
	// Since is the time of the latest grant.
	Since time.Time `json:"since"`
	// LAN marks a macvlan or ipvlan network, which joins an existing LAN.
	LAN bool `json:"lan,omitempty"`
	// Overlay marks what is taken for this node's part of a Swarm's overlay, until it shows otherwise.
	Overlay bool `json:"overlay,omitempty"`
	// Router is the host's next hop on that LAN.
	Router netip.Addr `json:"router,omitzero"`
	// Reserved holds the host's addresses and next hops seen on that LAN.
	Reserved []netip.Addr `json:"reserved,omitempty"`
	// Tolerated holds the obstacles that allow-overlap lifted.
	Tolerated []netip.Prefix `json:"tolerated,omitempty"`
}

// Bridged reports whether the host has a way to its containers, as far as is known.
func (g Grant) Bridged() bool {
	return !g.LAN && !g.Overlay
}

// Gateways returns the gateway of each holder that has one.
func (g Grant) Gateways() (gateways []netip.Addr) {
	for _, h := range g.Holders {
		if h.Gateway.IsValid() {
			gateways = append(gateways, h.Gateway)
		}
	}
	return gateways
}

// A Holder is one network's share of a grant.
type Holder struct {
	// Tag is zero if the network's id has none, or if the holder was restored from
	// dockerd's records, which do not show ids.
	Tag     Tag        `json:"tag,omitempty"`
	Gateway netip.Addr `json:"gateway,omitzero"`
	// New says that the network is not known to have had a container.
	New bool `json:"new,omitempty"`
}

// A Boot identifies one run of the kernel. Zero means unknown.
type Boot uint64

// Predates reports whether b is known to be an earlier boot than now.
func (b Boot) Predates(now Boot) bool {
	return b != 0 && now != 0 && b != now
}

// A Use says what has an address, as far as that is known.
type Use uint8

// The uses. The state file stores their numbers.
const (
	// UseContainer ends with the boot.
	UseContainer Use = iota
	// UseUnsure was asked for by value with no container's name, as an auxiliary
	// address is, and before Docker 29 also --ip. Its release shows it to be the latter.
	UseUnsure
	// UseKept may be auxiliary although a container has had it, so it is never
	// given out unasked.
	UseKept
	// UseAuxiliary is certain, from dockerd's records.
	UseAuxiliary
	// UseDoubled has two users, after lost state. So no release frees it.
	UseDoubled
)

// A Lease is an address of a container, or an auxiliary address.
type Lease struct {
	Addr netip.Addr
	Pool PoolID
	Use  Use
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

// A HistoryKind says what happened to a range.
type HistoryKind string

// The kinds of entry in the history.
const (
	WasPinned   HistoryKind = "pinned"   // a network asked for this subnet by value
	WasReturned HistoryKind = "returned" // dockerd gave this block back unused
	WasSuspect  HistoryKind = "suspect"  // what made it do so may be as wide as this
	WasFixed    HistoryKind = "fixed"    // a network that is gone had this fixed address
	WasServing  HistoryKind = "serving"  // a container here was the host's next hop or name server
)

// A HistoryEntry is a fact from the past of this host's own networks.
type HistoryEntry struct {
	Kind   HistoryKind  `json:"kind"`
	Prefix netip.Prefix `json:"prefix"`
	Time   time.Time    `json:"time"`
}

// Meta holds what exists once.
type Meta struct {
	// ULA is the default IPv6 pool.
	ULA netip.Prefix `json:"ula,omitzero"`
	// SetAside names a damaged state file, or is Deleted, until a repair makes up for it.
	SetAside string `json:"set_aside,omitempty"`
	// Reconciled says that a repair has shown dockerd to have no network that
	// this state lacks. Until then, a first install looks like a reinstall.
	Reconciled bool `json:"reconciled,omitempty"`
	// Former holds the container subnets whose connections may linger. It is the
	// tracker's, which the driver adds to every commit; the allocator ignores it. Its key is fixed by format 2.
	Former []netip.Prefix `json:"haunted,omitempty"`
	// Led holds the overlays that the Log of LedBoot has, so that their blocks outlast its loss.
	Led     []GrantID     `json:"led,omitempty"`
	LedBoot Boot          `json:"led_boot,omitempty"`
	Dockerd DockerdRanges `json:"engine,omitzero"`
}

// Deleted stands in Meta.SetAside for a state file that was gone.
const Deleted = "-"

// Loss says what became of the last state file, unless a repair has made up for it.
func (m Meta) Loss() string {
	switch m.SetAside {
	case "":
		return ""
	case Deleted:
		return "the state file was deleted"
	}
	return "the state file was damaged and set aside as " + m.SetAside
}

// DockerdRanges are the ranges that dockerd's settings give it at its next start.
type DockerdRanges struct {
	// Docker0 holds that bridge's subnets. dockerd does not start if a network overlaps one.
	Docker0 []netip.Prefix `json:"docker0,omitempty"`
	// Pools holds the bases of the built-in driver's pools, if they are configured.
	Pools []netip.Prefix `json:"pools,omitempty"`
}

// Less returns the ranges that are not in force yet, given the ranges that are.
func (e DockerdRanges) Less(inForce DockerdRanges) (pending DockerdRanges) {
	if !slices.Equal(e.Pools, inForce.Pools) {
		pending.Pools = e.Pools
	}
	for _, subnet := range e.Docker0 {
		if !cidr.SetOf(inForce.Docker0...).Covers(subnet) {
			pending.Docker0 = append(pending.Docker0, subnet)
		}
	}
	return pending
}

// Records is the whole state, or any part of it.
type Records struct {
	Meta    *Meta
	Grants  []Grant
	Leases  []Lease
	Keys    []Key
	Hints   []Hint
	History []HistoryEntry
	// Overlays is the global address space, as it was loaded.
	Overlays Log
}

// A Change is applied whole or not at all, deletions first. It has either records or Overlays.
type Change struct {
	Delete, Put Records
	Overlays    Log
}

// Empty reports whether the change does nothing.
func (c Change) Empty() bool {
	return c.Delete.empty() && c.Put.empty() && c.Overlays.Empty()
}

func (r Records) empty() bool {
	return r.Meta == nil && len(r.Grants)+len(r.Leases)+len(r.Keys)+len(r.Hints)+len(r.History) == 0
}

// An Op is what happened to an overlay in the global address space.
type Op string

// The ops. The log stores their text.
const (
	OpHold    Op = "hold"    // It was given out, or has shown that it is still held.
	OpGateway Op = "gateway" // It was given Addr as its gateway.
	OpGive    Op = "give"
	OpList    Op = "list"    // Swarm has shown Addr as a task's or a service's.
	OpReserve Op = "reserve" // It has done so, and has not asked this leader's driver for it.
	OpSuspend Op = "suspend" // Swarm may have other such addresses, so none is chosen.
	OpResume  Op = "resume"
	OpFree    Op = "free"
	OpRetire  Op = "retire" // Swarm seems to have it no more.
	OpDrop    Op = "drop"
)

// An Event is one step in the life of an overlay.
type Event struct {
	Op   Op
	ID   PoolID
	Addr netip.Addr
	// Chosen is when the driver chose Addr. It is zero for one that was asked for by value.
	Chosen time.Time
}

// A Log holds the events that make up the global address space, or the next few.
type Log struct {
	// Whole says that no earlier event counts. Only then is there a Boot.
	Whole  bool
	Boot   Boot
	Events []Event
}

// Empty reports whether writing the log would change nothing.
func (l Log) Empty() bool {
	return !l.Whole && len(l.Events) == 0
}

// A GrantID names a grant: a network's subnet, and the range within it that
// automatic addresses come from. It can be rebuilt from dockerd's records.
type GrantID struct {
	Subnet netip.Prefix `json:"subnet"`
	Range  netip.Prefix `json:"range"`
}

// NewGrantID returns the id for a subnet and an optional address range. As in
// the built-in driver, a range wider than the subnet means all of it.
func NewGrantID(subnet, addrRange netip.Prefix) (GrantID, error) {
	subnet = subnet.Masked()
	addrRange = addrRange.Masked()
	switch {
	case !addrRange.IsValid() || cidr.Covers(addrRange, subnet):
		return GrantID{subnet, subnet}, nil
	case cidr.Covers(subnet, addrRange):
		return GrantID{subnet, addrRange}, nil
	}
	return GrantID{}, fmt.Errorf("address range %s is outside subnet %s; give a range inside it", addrRange, subnet)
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

// A PoolID is what dockerd keeps for one subnet of one network. Because of its
// tag, a release that dockerd repeats cannot hit another network.
type PoolID struct {
	GrantID
	Tag Tag
}

// ParsePoolID reverses PoolID.String, and takes no other spelling.
func ParsePoolID(s string) (PoolID, error) {
	untagged, hex, _ := strings.Cut(s, "#")
	first, second, _ := strings.Cut(untagged, ",")
	subnet, _ := netip.ParsePrefix(first)
	addrRange, _ := netip.ParsePrefix(second)
	tag, _ := strconv.ParseUint(hex, 16, 32)
	grant, err := NewGrantID(subnet, addrRange)
	if id := (PoolID{grant, Tag(tag)}); err == nil && subnet.IsValid() && id.String() == s {
		return id, nil
	}
	return PoolID{}, fmt.Errorf("%s is not a safe-ipam pool id, which looks like 10.72.0.0/24#5f3a9c01", text.Quote(s))
}

// String returns the grant's id, and then "#TAG" if there is a tag.
func (id PoolID) String() string {
	if id.Tag == 0 {
		return id.GrantID.String()
	}
	return fmt.Sprintf("%s#%08x", id.GrantID, id.Tag)
}

// A Space says which address space a pool is in. Its text starts the id that dockerd keeps.
type Space string

// The spaces.
const (
	// Local is the space of this host's own networks.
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
