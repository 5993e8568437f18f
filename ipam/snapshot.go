package ipam

import (
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// A Query says what a snapshot must hold for some decisions under a policy.
type Query struct {
	host.Query
	Policy Policy
}

// Query returns the query for no decision in particular.
func (p Policy) Query() Query {
	return Query{Query: host.Query{Pools: p.Pools, IgnoreRoutes: p.IgnoreRoutes}, Policy: p}
}

// A Snapshot is the host's, with the policy that it was taken for. A decision takes its policy from
// here, so none can rest on a snapshot that was taken for other pools.
type Snapshot struct {
	host.Snapshot
	Policy Policy
}

// Take has read take the snapshot.
func (q Query) Take(read func(host.Query) (*host.Snapshot, error)) (*Snapshot, error) {
	snap, err := read(q.Query)
	if err != nil {
		return nil, err
	}
	return &Snapshot{*snap, q.Policy}, nil
}

// Lenient returns a snapshot of only what the built-in driver knows: the other networks, and the host's own links.
// A decision on it refuses only what any IPAM driver must.
func (s Snapshot) Lenient() *Snapshot {
	s.Bulk = nil
	s.Obstacles = slices.DeleteFunc(slices.Clone(s.Obstacles), func(o host.Obstacle) bool {
		return o.Kind != host.KindInterface && !o.OnLink
	})
	s.Policy.Excluded = Exclusions{}
	s.Policy.Fault = nil
	s.Policy.lenient = true
	if len(s.Policy.ipv4Pools()) == 0 { // POOLS is bad.
		s.Policy.Pools = slices.Concat[[]cidr.Pool](DefaultPools(), s.Policy.Pools)
	}
	return &s
}
