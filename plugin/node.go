package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
)

// Each node that runs a task asks for the overlay's subnet and addresses again, by value, and none of
// that may be refused. It asks in the very words of a local pin from Compose, and only a leader's
// driver knows what Swarm has granted. This file answers such a pin so that either gets its due.

// mayBeOverlay reports whether a pin in Swarm's words can be a node's request for an overlay.
func (d *Driver) mayBeOverlay(req ipam.Request, tagged bool) bool {
	return d.leads(req) || tagged && routes.FollowsLeader()
}

func (d *Driver) leads(req ipam.Request) (leads bool) {
	_ = d.do(func(a *ipam.Allocator) { leads = a.Leads(req) })
	return leads
}

// grantOnNode serves it as a local pin where that works. Otherwise it is confirmed with no
// record, on terms that no bridge can meet: see prefixLength.
func (d *Driver) grantOnNode(req ipam.Request) (state.Handle, error) {
	pool, err := d.grant(state.Node, req.AsPart(), (*ipam.Allocator).RequestPool)
	if err == nil {
		return pool, nil
	}
	if last := d.confirmed.Swap(nil); last != nil && last.returned && last.id == req.Pin() {
		return pool, err // It is the same bridge again, and this time it is told why.
	}
	if api.CodeOf(err).IsCollision() && !d.hasBridge(req.Pin().Subnet) && !d.leads(req) {
		return pool, err
	}
	d.log.WithField("pool", req.Pin()).Infof("subnet confirmed for a Swarm overlay, and for nothing else, since: %v", err)
	return state.Handle{Space: state.Node, PoolID: state.PoolID{GrantID: req.Pin()}}, nil
}

// hasBridge reports whether the engine has a bridge network of a subnet's family, as docker0 is.
func (d *Driver) hasBridge(subnet netip.Prefix) bool {
	interfaces, err := d.tracker.Interfaces()
	return err == nil && slices.ContainsFunc(interfaces.Networks(), ranges.Widen(subnet, 0).Overlaps)
}

// A confirmation is a subnet that has got its gateway with no record, and no other address yet.
type confirmation struct {
	id state.GrantID
	// returned says that it was then released, as a bridge's is.
	returned bool
}

// prefixLength returns that for an address. The gateway of a subnet with no record gets zero. An overlay
// keeps its gateway in a namespace of its own, and has no use for its length. But a bridge would overlap
// every other bridge by it, so the engine refuses that network before it touches the host.
func (d *Driver) prefixLength(pool state.Handle, req ipam.AddressRequest) int {
	switch {
	case pool.Unrecorded() && req.Gateway:
		d.confirmed.Store(&confirmation{id: pool.GrantID})
		return 0
	case pool.Unrecorded():
		d.confirmed.Store(nil)
	}
	return pool.Subnet.Bits()
}

func (d *Driver) noteReturned(pool state.Handle) {
	if last := d.confirmed.Load(); pool.Unrecorded() && last != nil && last.id == pool.GrantID {
		d.confirmed.Store(&confirmation{pool.GrantID, true})
		d.log.WithField("pool", pool.GrantID).Warn("refused: the subnet is harmful to a bridge, and Docker has rejected it as overlapping; a second try names the cause")
	}
}

// nodeAddress answers for a subnet from grantOnNode.
func (d *Driver) nodeAddress(pool state.Handle, req ipam.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	byValue := pool.Subnet.Contains(req.Addr)
	switch {
	case pool.Unrecorded() && byValue:
		return req.Addr, nil
	case pool.Unrecorded():
		return netip.Addr{}, d.belatedRefusal(req)
	}
	addr, err := d.localAddress(req, log)
	if err == nil || !byValue || d.isLocal(req.Pool) {
		return addr, err
	}
	log.WithField("address", req.Addr).Infof("address taken for one that Swarm has given out, and so confirmed although: %v", err)
	return req.Addr, nil
}

func (d *Driver) isLocal(id state.PoolID) (local bool) {
	_ = d.do(func(a *ipam.Allocator) { local = a.IsLocal(id) })
	interfaces, err := d.tracker.Interfaces()
	return local || err == nil && slices.Contains(interfaces.Networks(), id.Subnet)
}

// belatedRefusal is what grantOnNode kept from a network that is no overlay after all.
func (d *Driver) belatedRefusal(req ipam.AddressRequest) error {
	if !req.Gateway {
		return fmt.Errorf("subnet %s was let through only because it looked like a Swarm overlay's, and so has no automatic addresses; "+
			"create the network again with the IPAM driver safe-ipam, without its tag, which says what is wrong with it", req.Pool.Subnet)
	}
	verdicts, err := d.Check([]api.Pin{{Subnet: req.Pool.Subnet.String(), Range: req.Pool.Range.String()}})
	if err != nil {
		return err
	}
	return api.Refusal{Code: verdicts[0].Code, Message: cmp.Or(verdicts[0].Refusal, "the subnet could not be given out a moment ago; try again")}
}
