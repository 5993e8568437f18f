package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// Each node that runs a task asks for the overlay's subnet and addresses again, by value, and none of
// that may be refused. It asks in the very words of a local pin from Compose, and only a leader's
// driver knows what Swarm has granted. This file answers such a pin so that either gets its due.

// mayBeOverlay reports whether a pin in Swarm's words can be a node's request for an overlay.
func (d *Driver) mayBeOverlay(req ipam.Request, tagged bool) (leads bool) {
	_ = d.do(func(a *ipam.Allocator) { leads = a.Leads(req) })
	return leads || tagged && routes.FollowsLeader()
}

// grantOnNode serves it as a local pin where that works. Otherwise it is confirmed with no
// record, on terms that do a host no harm: see standInGateway.
func (d *Driver) grantOnNode(req ipam.Request) (state.Handle, error) {
	pool, err := d.grant(state.Node, req.AsPart(), (*ipam.Allocator).RequestPool)
	if err == nil {
		return pool, nil
	}
	if last := d.confirmed.Swap(nil); last != nil && last.returned && last.id == req.Pin() {
		return pool, err // It is the same bridge again, and this time it is told why.
	}

	d.log.WithField("pool", req.Pin()).Infof("subnet confirmed for a Swarm overlay, and for nothing else, since: %v", err)
	return state.Handle{Space: state.Node, PoolID: state.PoolID{GrantID: req.Pin()}}, nil
}

// A confirmation is a subnet that has got its gateway with no record, and no other address yet.
type confirmation struct {
	id state.GrantID
	// returned says that it was then released, as a bridge's is.
	returned bool
}

// standInGateway answers for the gateway of a subnet with no record. A bridge takes its address and its route from
// that answer, while an overlay only keeps it in a namespace of its own. So it is docker_gwbridge's address, for which
// dockerd refuses a second bridge; or with no such bridge, one that the RFCs give to no machine.
//
// It must never overlap docker0. Docker 20.10 takes such an overlap for a stale default network, and deletes it.
// That code was removed by https://github.com/moby/moby/pull/47022.
func (d *Driver) standInGateway(id state.GrantID) netip.Prefix {
	d.confirmed.Store(&confirmation{id: id})
	if id.Subnet.Addr().Is6() {
		return netip.MustParsePrefix("100::1/128")
	}
	interfaces, _ := d.tracker.Interfaces()
	for _, own := range cmp.Or(interfaces, &host.Snapshot{}).Addresses {
		if own.Link == host.SwarmBridge && own.Addr.Is4() {
			return cidr.Single(own.Addr)
		}
	}
	return netip.MustParsePrefix("192.0.0.8/32")
}

func (d *Driver) noteReturned(pool state.Handle) {
	if last := d.confirmed.Load(); pool.Unrecorded() && last != nil && last.id == pool.GrantID {
		d.confirmed.Store(&confirmation{pool.GrantID, true})
		d.log.WithField("pool", pool.GrantID).
			Warn("refused: the subnet is harmful to a bridge, and Docker has rejected it as overlapping; a second try names the cause")
	}
}

// nodeAddress answers for a subnet from grantOnNode.
func (d *Driver) nodeAddress(pool state.Handle, req state.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	byValue := pool.Subnet.Contains(req.Addr)
	switch {
	case pool.Unrecorded() && byValue:
		d.confirmed.Store(nil)
		return req.Addr, nil
	case pool.Unrecorded():
		return netip.Addr{}, d.belatedRefusal(req)
	}
	addr, err := d.localAddress(req, log)
	if err == nil || !byValue || d.isLocal(req.Pool) {
		return addr, err
	}
	log.WithField("address", req.Addr).Infof("address taken for one that Swarm has given out, and so confirmed although: %v", err)
	_ = d.do(func(a *ipam.Allocator) { a.ConfirmAddress(req) }) // The task must start even if this cannot be stored.
	return req.Addr, nil
}

func (d *Driver) isLocal(id state.PoolID) (local bool) {
	_ = d.do(func(a *ipam.Allocator) { local = a.IsLocal(id) })
	interfaces, err := d.tracker.Interfaces()
	return local || err == nil && slices.Contains(interfaces.Networks(), id.Subnet)
}

// belatedRefusal is what grantOnNode kept from a network that is no overlay after all.
func (d *Driver) belatedRefusal(req state.AddressRequest) error {
	if !req.Gateway {
		return fmt.Errorf("subnet %s was confirmed only in case it was a Swarm overlay's, "+
			"and so has no gateway and no automatic addresses; "+
			"create the network again with the IPAM driver safe-ipam, without its tag, which says what is wrong with it", req.Pool.Subnet)
	}
	verdicts, err := d.Check([]ipam.Pin{{Subnet: req.Pool.Subnet.String(), Range: req.Pool.Range.String()}})
	if err != nil {
		return err
	}
	return codes.Refusal{
		Code:    verdicts[0].Code,
		Message: cmp.Or(verdicts[0].Refusal, "the subnet could not be given out a moment ago; try again"),
	}
}
