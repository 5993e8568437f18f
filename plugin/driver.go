package plugin

import (
	"errors"
	"fmt"
	"net/netip"

	protocol "github.com/docker/go-plugins-helpers/ipam"

	"safe-ipam/internal/api"
	"safe-ipam/internal/service"
	"safe-ipam/internal/state"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
)

// The engine's names for things.
const (
	localSpace  = "LocalDefault"
	globalSpace = "GlobalDefault"

	addressTypeOption = "RequestAddressType"
	gatewayType       = "com.docker.network.gateway"
	serialOption      = "com.docker.network.ipam.serial"
	endpointOption    = "com.docker.network.endpoint.name"
)

// A driver translates between the engine's protocol and the service.
type driver struct {
	svc *service.Service
}

var _ protocol.Ipam = driver{}

// GetCapabilities does not ask for a replay at daemon start. A replayed network
// looks like a new pin, and would be refused for overlapping its own bridge.
func (d driver) GetCapabilities() (*protocol.CapabilitiesResponse, error) {
	d.svc.EngineStarted()
	return &protocol.CapabilitiesResponse{}, nil
}

func (driver) GetDefaultAddressSpaces() (*protocol.AddressSpacesResponse, error) {
	return &protocol.AddressSpacesResponse{LocalDefaultAddressSpace: localSpace, GlobalDefaultAddressSpace: globalSpace}, nil
}

func (d driver) RequestPool(r *protocol.RequestPoolRequest) (*protocol.RequestPoolResponse, error) {
	if r.AddressSpace == globalSpace {
		return nil, errors.New("swarm-scoped networks are not supported, because safe-ipam sees only one host; use the default IPAM driver for this network")
	}
	if r.AddressSpace != localSpace {
		return nil, fmt.Errorf("address space %s is unknown; the request must name %s", text.Quote(r.AddressSpace), localSpace)
	}
	if token, ok := r.Options[api.ChallengeOption]; ok {
		return nil, quiet{d.svc.Challenge(api.Token(token))}
	}
	req, err := ipam.ParseRequest(r.Pool, r.SubPool, r.V6, r.Options)
	if err != nil {
		return nil, err
	}
	id, err := d.svc.RequestPool(req)
	if err != nil {
		return nil, err
	}
	return &protocol.RequestPoolResponse{PoolID: id.String(), Pool: id.Subnet.String()}, nil
}

func (d driver) ReleasePool(r *protocol.ReleasePoolRequest) error {
	id, err := releasedPool(r.PoolID)
	if err != nil {
		return err
	}
	return d.svc.ReleasePool(id)
}

func (d driver) RequestAddress(r *protocol.RequestAddressRequest) (*protocol.RequestAddressResponse, error) {
	id, err := state.ParsePoolID(r.PoolID)
	if err != nil {
		return nil, fmt.Errorf("%w; if another IPAM driver of this name made the network, create it again, or else run 'safe-ipam repair'", err)
	}
	endpoint, named := r.Options[endpointOption]
	req := ipam.AddressRequest{
		Pool:     id,
		Gateway:  r.Options[addressTypeOption] == gatewayType,
		Serial:   r.Options[serialOption] == "true",
		Endpoint: named,
	}
	if r.Address != "" {
		if req.Addr, err = parseAddress(r.Address); err != nil {
			return nil, err
		}
	}
	addr, err := d.svc.RequestAddress(req, endpoint)
	if err != nil {
		return nil, err
	}
	return &protocol.RequestAddressResponse{Address: netip.PrefixFrom(addr, id.Subnet.Bits()).String()}, nil
}

func (d driver) ReleaseAddress(r *protocol.ReleaseAddressRequest) error {
	id, err := releasedPool(r.PoolID)
	if err != nil {
		return err
	}
	addr, err := parseAddress(r.Address)
	if err != nil {
		return err
	}
	return d.svc.ReleaseAddress(id, addr)
}

// releasedPool reads the id in a release. One that was never ours is merely
// unknown, and releasing something unknown succeeds.
func releasedPool(s string) (state.PoolID, error) {
	if s == "" {
		return state.PoolID{}, errors.New("the request has no PoolID, so nothing was released")
	}
	id, _ := state.ParsePoolID(s)
	return id, nil
}

func parseAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%s is not an IP address, such as 10.72.0.2", text.Quote(s))
	}
	return addr.Unmap(), nil
}
