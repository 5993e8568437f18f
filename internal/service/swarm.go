package service

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// RequestOverlay gives a subnet to a Swarm's leader.
func (s *Service) RequestOverlay(req ipam.Request) (state.Handle, error) {
	var (
		grant = ipam.Grant{Reason: "an overlay's, asked for by value"}
		err   error
	)
	if req = req.AsOverlay(); req.Pin().Subnet.IsValid() {
		grant.ID, err = ask(s, func(a *ipam.Allocator) (state.PoolID, error) { return a.PinOverlay(req) })
	} else {
		grant, err = onHost(s, focusOn(req), func(a *ipam.Allocator, snap *host.Snapshot) (ipam.Grant, error) { return a.ChooseOverlay(req, snap) })
	}
	if err != nil {
		return state.Handle{}, err
	}
	s.logGrant(grant)
	s.sampler.host.Kick() // An overlay changes nothing on the host, and may collide all the same.
	return state.Handle{Space: state.Cluster, PoolID: grant.ID}, nil
}

func (s *Service) requestOverlayAddress(req ipam.AddressRequest) (netip.Addr, error) {
	addr, err := ask(s, func(a *ipam.Allocator) (netip.Addr, error) { return a.RequestOverlayAddress(req) })
	if level := logrus.InfoLevel; err == nil {
		if req.Addr.IsValid() {
			level = logrus.DebugLevel // A replay would flood the log.
		}
		s.log.WithFields(logrus.Fields{"pool": req.Pool.GrantID, "address": addr}).Log(level, "overlay address given out")
	}
	return addr, err
}

// Each node that runs a task asks for the overlay's subnet and addresses again, by value, in the
// words of a local pin. None of that may be refused. So a pin that could be such a request is
// served as a local one where that works, and else is confirmed with no record, until it shows
// itself to be local: by asking for an address of the driver's choice, or by having a bridge.

// MayBePart reports whether a pin that is worded as Swarm's are can be one. Tagged says that it
// came by the managed plugin's own name, the only one that Swarm takes.
func (s *Service) MayBePart(req ipam.Request, tagged bool) bool {
	leads, _ := ask(s, func(a *ipam.Allocator) (bool, error) { return a.Leads(req), nil })
	return leads || tagged && routes.InSwarm()
}

// RequestPart is RequestPool for such a pin.
func (s *Service) RequestPart(req ipam.Request) state.Handle {
	h, err := s.RequestPool(req.AsPart())
	if h.Space = state.Node; err != nil {
		h.PoolID = state.PoolID{GrantID: req.Pin()}
		s.log.WithField("pool", h.GrantID).Infof("subnet taken for a Swarm overlay's, and so confirmed although: %v", err)
	}
	return h
}

// requestOnNode answers for a subnet from RequestPart.
func (s *Service) requestOnNode(req ipam.AddressRequest, endpoint string) (netip.Addr, error) {
	byValue := req.Pool.Subnet.Contains(req.Addr)
	if (state.Handle{Space: state.Node, PoolID: req.Pool}).Unrecorded() {
		if byValue {
			return req.Addr, nil
		}
		return netip.Addr{}, s.belatedRefusal(req)
	}
	addr, err := s.requestLocal(req, endpoint)
	if err == nil || !byValue || s.isLocal(req.Pool) {
		return addr, err
	}
	s.log.WithFields(logrus.Fields{"pool": req.Pool.GrantID, "address": req.Addr}).Infof("address taken for one that Swarm has given out, and so confirmed although: %v", err)
	return req.Addr, nil
}

func (s *Service) isLocal(id state.PoolID) bool {
	local, _ := ask(s, func(a *ipam.Allocator) (bool, error) { return a.IsLocal(id), nil })
	interfaces, err := s.interfaces()
	return local || err == nil && slices.Contains(interfaces.Networks(), id.Subnet)
}

// belatedRefusal is what RequestPart kept from a network that is no overlay after all.
func (s *Service) belatedRefusal(req ipam.AddressRequest) error {
	if !req.Gateway {
		return api.Refusal{Code: api.BadRequest, Err: fmt.Errorf("subnet %s was let through only because it looked like a Swarm overlay's, and so has no automatic addresses; "+
			"create the network again with the IPAM driver safe-ipam, without its tag, which says what is wrong with it", req.Pool.Subnet)}
	}
	verdicts, err := s.Check([]api.Pin{{Subnet: req.Pool.Subnet.String(), Range: req.Pool.Range.String()}})
	if err != nil {
		return err
	}
	return api.Refusal{Code: cmp.Or(verdicts[0].Code, api.BadRequest), Err: errors.New(cmp.Or(verdicts[0].Refusal, "the subnet could not be given out a moment ago; try again"))}
}
