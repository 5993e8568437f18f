package host

import "net/netip"

// A Link is a network interface.
type Link struct {
	Index, Master int
	Name          string
	Bridge        bool
}

// A LinkAddress is an interface address as the kernel reports it.
type LinkAddress struct {
	Link   int
	Addr   netip.Addr
	Subnet netip.Prefix
}

// An Action is what a route or a rule does with a packet.
type Action uint8

// The actions that the rules for obstacles tell apart.
const (
	Forward Action = iota // send it on, or look it up in a table
	Deliver               // local, broadcast, anycast or multicast
	Reject                // unreachable, blackhole or prohibit
	Pass                  // throw, goto or nop: leave it to a later rule
)

// A Hop is one way out for a route. Addr is invalid for an on-link route.
type Hop struct {
	Addr netip.Addr
	Link int
}

// A Route is an entry of any routing table.
type Route struct {
	Dst       netip.Prefix
	Hops      []Hop
	Table     uint32
	Action    Action
	LinkScope bool
	// Implicit marks a route that the kernel added for an interface address.
	Implicit bool
}

// The marks of a steering route, which the guard adds for the built-in IPAM driver to see.
// It matches no packet, because the kernel masks the high bits of a packet's TOS before it
// compares that with a route's. So no reading includes one.
const (
	SteeringTOS      = 0xe0
	SteeringProtocol = 213
)

// Routine reports whether the route is one that comes and goes with every
// container's port, or that only repeats an address.
func (r *Route) Routine() bool {
	return r.Implicit && (r.Action == Deliver || linkLocal6(r.Dst.Addr()))
}

// A Way is where the kernel would send a packet. Link is empty if it would not.
type Way struct {
	Link  string
	Table uint32
}

// A Rule is a routing policy rule.
type Rule struct {
	To              netip.Prefix // zero-length if the rule has no "to"
	Priority, Table uint32
	Action          Action
	Inverted        bool
	// Selective marks a rule that also matches on a source, mark or the like.
	Selective bool
	// MinBits is the shortest route that it takes from its table.
	MinBits int
	// Goto is the priority that it jumps to, if it does.
	Goto uint32
}

// A Socket is an established TCP socket of the host.
type Socket struct {
	Cookie        uint64
	Local, Remote netip.Addr
}

// A Flow is a tracked connection. Under NAT the reply's addresses differ from
// the original's.
type Flow struct {
	ID                 uint32
	Src, Dst           netip.Addr
	ReplySrc, ReplyDst netip.Addr
	Replied            bool
	Handshaken         bool // a TCP handshake was completed
	Opening            bool // one was begun, and has been neither completed nor refused
}

// A Neighbour is an address that the host has looked for on a link.
type Neighbour struct {
	Addr     netip.Addr
	Link     int
	Answered bool
}

// An Event is a change of a link or of an address, as the kernel announces it.
// At most one of the pointers is set.
type Event struct {
	Link    *Link
	Address *LinkAddress
	Removed bool
}
