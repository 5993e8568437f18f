package service

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/host"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
	"safe-ipam/routes"
)

// RequestPool gives a local network its subnet.
func (s *Service) RequestPool(req ipam.Request) (state.Handle, error) {
	grant, err := onHost(s, focusOn(req), func(a *ipam.Allocator, snap *host.Snapshot) (ipam.Grant, error) { return a.RequestPool(req, snap) })
	if err != nil {
		return state.Handle{}, err
	}
	s.logGrant(grant)
	return state.Handle{PoolID: grant.ID}, nil
}

func (s *Service) logGrant(grant ipam.Grant) {
	log := s.log.WithFields(logrus.Fields{"pool": grant.ID.GrantID, "reason": grant.Reason})
	if len(grant.Warnings) > 0 {
		log.Warn("subnet given out, but " + strings.Join(grant.Warnings, "; "))
	} else {
		log.Info("subnet given out")
	}
}

// ReleasePool takes a subnet back. One that is unknown is no error.
func (s *Service) ReleasePool(h state.Handle) error {
	var addrs []host.LinkAddress
	if unused, _ := ask(s, func(a *ipam.Allocator) (bool, error) { return a.Unused(h.PoolID), nil }); unused {
		addrs, _ = routes.Addresses() // Without them, a good block is passed over for a while.
	}
	known, err := ask(s, func(a *ipam.Allocator) (bool, error) {
		if h.Space == state.Cluster {
			return a.ReleaseOverlay(h.PoolID)
		}
		if h.Unrecorded() {
			return false, nil
		}
		return a.ReleasePool(h.PoolID, addrs)
	})
	return s.released("subnet", logrus.Fields{"pool": h.GrantID}, known, err)
}

// RequestAddress gives out an address. Endpoint is the container's name, where
// the engine gives one; it can change, so it serves only the log.
func (s *Service) RequestAddress(space state.Space, req ipam.AddressRequest, endpoint string) (netip.Addr, error) {
	switch space {
	case state.Cluster:
		return s.requestOverlayAddress(req)
	case state.Node:
		return s.requestOnNode(req, endpoint)
	}
	return s.requestLocal(req, endpoint)
}

func (s *Service) requestLocal(req ipam.AddressRequest, endpoint string) (addr netip.Addr, err error) {
	var reason string
	err = s.with(func(a *ipam.Allocator) (err error) {
		addr, reason, err = a.RequestAddress(req)
		s.activity.given(addr)
		return err
	})
	if err != nil {
		return addr, err
	}
	fields, what := logrus.Fields{"pool": req.Pool.GrantID, "address": addr, "reason": reason}, "address"
	if endpoint != "" {
		fields["endpoint"] = endpoint
	}
	if req.Gateway {
		what = "gateway"
	}
	s.log.WithFields(fields).Info(what + " given out")
	return addr, nil
}

// ReleaseAddress takes an address back. One that is unknown is no error.
func (s *Service) ReleaseAddress(h state.Handle, addr netip.Addr) error {
	known, err := ask(s, func(a *ipam.Allocator) (bool, error) {
		if h.Space == state.Cluster {
			return a.ReleaseOverlayAddress(h.PoolID, addr)
		}
		if h.Unrecorded() {
			return false, nil
		}
		return a.ReleaseAddress(h.PoolID, addr)
	})
	return s.released("address", logrus.Fields{"pool": h.GrantID, "address": addr}, known, err)
}

func (s *Service) released(what string, fields logrus.Fields, known bool, err error) error {
	switch {
	case err != nil:
		// The engine does not ask twice.
		return fmt.Errorf("%w; the %s stays reserved until you run 'safe-ipam repair'", err, what)
	case known:
		s.log.WithFields(fields).Info(what + " released")
	default:
		s.log.WithFields(fields).Info(what + " was not held, so there is nothing to release")
	}
	return nil
}
