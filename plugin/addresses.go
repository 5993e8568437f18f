package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
)

// requestAddress gives out an address. It needs no snapshot, and so never waits for the kernel.
func (d *Driver) requestAddress(r protocol.RequestAddressRequest) (none protocol.RequestAddressResponse, _ error) {
	pool, err := state.ParseHandle(r.PoolID)
	if err != nil {
		return none, fmt.Errorf("%w; if another IPAM driver of this name made the network, create it again, or else run 'safe-ipam repair'", err)
	}
	req := ipam.AddressRequest{Pool: pool.PoolID, Gateway: r.Options[addressTypeOption] == gatewayType, Serial: r.Options[serialOption] == "true"}
	if r.Address != "" {
		if req.Addr, err = parseAddress(r.Address); err != nil {
			return none, err
		}
	}
	log := d.log.WithField("pool", pool.GrantID)
	if endpoint, named := r.Options[endpointOption]; named { // A name can change, so it serves only the log.
		req.Endpoint, log = true, log.WithField("endpoint", endpoint)
	}
	var addr netip.Addr
	switch pool.Space {
	case state.Cluster:
		addr, err = d.overlayAddress(req, log)
	case state.Node:
		addr, err = d.nodeAddress(pool, req, log)
	default:
		addr, err = d.localAddress(req, log)
	}
	return protocol.RequestAddressResponse{Address: netip.PrefixFrom(addr, pool.Subnet.Bits()).String()}, err
}

func (d *Driver) localAddress(req ipam.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	var reason string
	addr, err := transact(d, func(a *ipam.Allocator) (addr netip.Addr, err error) {
		addr, reason, err = a.RequestAddress(req)
		d.activity.given(addr)
		return addr, err
	})
	if log = log.WithFields(logrus.Fields{"address": addr, "reason": reason}); err == nil && req.Gateway {
		log.Info("gateway given out")
	} else if err == nil {
		log.Info("address given out")
	}
	return addr, err
}

func (d *Driver) overlayAddress(req ipam.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	addr, err := transact(d, func(a *ipam.Allocator) (netip.Addr, error) { return a.RequestOverlayAddress(req) })
	level := logrus.InfoLevel
	if req.Addr.IsValid() {
		level = logrus.DebugLevel // A replay would flood the log.
	}
	if err == nil {
		log.WithField("address", addr).Log(level, "overlay address given out")
	}
	return addr, err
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

// releaseAddress takes an address back. One that is unknown is no error.
func (d *Driver) releaseAddress(r protocol.ReleaseAddressRequest) error {
	pool, err := releasedPool(r.PoolID)
	if err != nil {
		return err
	}
	addr, err := parseAddress(r.Address)
	if err != nil {
		return err
	}
	return d.release("address", d.log.WithFields(logrus.Fields{"pool": pool.GrantID, "address": addr}), func(a *ipam.Allocator) bool {
		if pool.Space == state.Cluster {
			return a.ReleaseOverlayAddress(pool.PoolID, addr)
		}
		return !pool.Unrecorded() && a.ReleaseAddress(pool.PoolID, addr)
	})
}

func parseAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%s is not an IP address, such as 10.72.0.2", text.Quote(s))
	}
	return addr.Unmap(), nil
}
