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

// RequestPool gives a network its subnet.
func (s *Service) RequestPool(req ipam.Request) (state.PoolID, error) {
	grant, err := onHost(s, focusOn(req), func(a *ipam.Allocator, snap *host.Snapshot) (ipam.Grant, error) { return a.RequestPool(req, snap) })
	if err != nil {
		return state.PoolID{}, err
	}
	log := s.log.WithFields(logrus.Fields{"pool": grant.ID.GrantID, "reason": grant.Reason})
	if len(grant.Warnings) > 0 {
		log.Warn("subnet given out, but " + strings.Join(grant.Warnings, "; "))
	} else {
		log.Info("subnet given out")
	}
	return grant.ID, nil
}

// ReleasePool takes a subnet back. One that is unknown is no error.
func (s *Service) ReleasePool(id state.PoolID) error {
	var addrs []host.LinkAddress
	if unused, _ := ask(s, func(a *ipam.Allocator) (bool, error) { return a.Unused(id), nil }); unused {
		addrs, _ = routes.Addresses() // Without them, a good block is passed over for a while.
	}
	known, err := ask(s, func(a *ipam.Allocator) (bool, error) { return a.ReleasePool(id, addrs) })
	return s.released("subnet", logrus.Fields{"pool": id.GrantID}, known, err)
}

// RequestAddress gives out an address. Endpoint is the container's name, where
// the engine gives one; it can change, so it serves only the log.
func (s *Service) RequestAddress(req ipam.AddressRequest, endpoint string) (addr netip.Addr, err error) {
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
func (s *Service) ReleaseAddress(id state.PoolID, addr netip.Addr) error {
	known, err := ask(s, func(a *ipam.Allocator) (bool, error) { return a.ReleaseAddress(id, addr) })
	return s.released("address", logrus.Fields{"pool": id.GrantID, "address": addr}, known, err)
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
