package state

import (
	"net/netip"
	"strings"
	"time"
)

// A Space says whose books a pool is in. Its text starts the id that the engine keeps.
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

// An Op is what happened to an overlay in the global address space.
type Op string

// The ops. The log stores their text.
const (
	OpHold    Op = "hold"    // It was given out, or has shown that it is still held.
	OpGateway Op = "gateway" // It was given Addr as its gateway.
	OpGive    Op = "give"
	OpList    Op = "list" // Swarm has shown Addr as a task's or a service's.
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
