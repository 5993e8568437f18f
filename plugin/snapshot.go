package plugin

import (
	"fmt"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
)

// A queryFunc says what a snapshot must hold. The policy goes into the query, and
// from there into the snapshot, so one request has one policy.
type queryFunc func(*ipam.Allocator, ipam.Policy) ipam.Query

func queryFor(requests ...ipam.Request) queryFunc {
	return func(a *ipam.Allocator, policy ipam.Policy) ipam.Query { return a.Query(policy, requests...) }
}

// withFirewall has the firewall read too, if wanted is set.
func (f queryFunc) withFirewall(wanted bool) queryFunc {
	return func(a *ipam.Allocator, policy ipam.Policy) ipam.Query {
		query := f(a, policy)
		query.Firewall = wanted
		return query
	}
}

// query makes one under the settings in force, with what its asker brings.
func (d *Driver) query(asker api.Asker, f queryFunc) (query ipam.Query, _ error) {
	err := d.do(func(a *ipam.Allocator) { query = f(a, d.config.Load().Plus(asker.Given).Policy()) })
	query.Policy.Excluded.Sort() // No address request waits for the sort here.
	query.NameServers = slices.Concat(asker.NameServers, d.agent.latest().NameServers)
	return query, err
}

// snapshot reads the host afresh. It does so without the lock, so that no address
// request waits behind a route dump.
func (d *Driver) snapshot(asker api.Asker, f queryFunc) (*ipam.Snapshot, error) {
	query, err := d.query(asker, f)
	if err != nil {
		return nil, err
	}
	snap, err := query.Take(d.tracker.Snapshot)
	if err != nil {
		return nil, fmt.Errorf("%w, and safe-ipam does not guess; try again", err)
	}
	d.agent.addForeign(&snap.Snapshot)
	return snap, nil
}

// onHost runs decide under the lock, on a fresh snapshot.
func onHost[T any](d *Driver, asker api.Asker, f queryFunc, decide func(*ipam.Allocator, *ipam.Snapshot) T) (answer T, _ error) {
	snap, err := d.snapshot(asker, f)
	if err != nil {
		return answer, err
	}
	err = d.do(func(a *ipam.Allocator) { answer = decide(a, snap) })
	return answer, err
}
