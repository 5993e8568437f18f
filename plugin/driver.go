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
	// tagged says that the calls come by a managed plugin's own name, and not by the bare one.
	tagged bool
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
	h, err := d.requestPool(r)
	if err != nil {
		return nil, err
	}
	return &protocol.RequestPoolResponse{PoolID: h.String(), Pool: h.Subnet.String()}, nil
}

func (d driver) requestPool(r *protocol.RequestPoolRequest) (none state.Handle, _ error) {
	if r.AddressSpace != localSpace && r.AddressSpace != globalSpace {
		return none, fmt.Errorf("address space %s is unknown; the request must name %s or %s", text.Quote(r.AddressSpace), localSpace, globalSpace)
	}
	if token, ok := r.Options[api.ChallengeOption]; ok {
		return none, quiet{d.svc.Challenge(api.Token(token))}
	}
	// Swarm keeps no options as null, and writes those of its address requests into any others.
	// The docker command sends an empty object.
	_, serial := r.Options[serialOption]
	swarmsWords := r.Options == nil || serial
	delete(r.Options, addressTypeOption)

	req, err := ipam.ParseRequest(r.Pool, r.SubPool, r.V6, r.Options)
	// Swarm may have granted a subnet that it names, so no option may stand in the way of that.
	bare, _ := ipam.ParseRequest(r.Pool, r.SubPool, r.V6, nil)
	global, pinned := r.AddressSpace == globalSpace, bare.Pin().Subnet.IsValid()
	switch {
	case pinned && global:
		return d.svc.RequestOverlay(bare)
	case pinned && swarmsWords && d.svc.MayBePart(bare, d.tagged):
		if err != nil {
			req = bare
		}
		return d.svc.RequestPart(req), nil
	case err != nil:
		return none, err
	case global:
		return d.svc.RequestOverlay(req)
	}
	return d.svc.RequestPool(req)
}

func (d driver) ReleasePool(r *protocol.ReleasePoolRequest) error {
	id, err := releasedPool(r.PoolID)
	if err != nil {
		return err
	}
	return d.svc.ReleasePool(id)
}

func (d driver) RequestAddress(r *protocol.RequestAddressRequest) (*protocol.RequestAddressResponse, error) {
	id, err := state.ParseHandle(r.PoolID)
	if err != nil {
		return nil, fmt.Errorf("%w; if another IPAM driver of this name made the network, create it again, or else run 'safe-ipam repair'", err)
	}
	endpoint, named := r.Options[endpointOption]
	req := ipam.AddressRequest{
		Pool:     id.PoolID,
		Gateway:  r.Options[addressTypeOption] == gatewayType,
		Serial:   r.Options[serialOption] == "true",
		Endpoint: named,
	}
	if r.Address != "" {
		if req.Addr, err = parseAddress(r.Address); err != nil {
			return nil, err
		}
	}
	addr, err := d.svc.RequestAddress(id.Space, req, endpoint)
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
func releasedPool(s string) (state.Handle, error) {
	if s == "" {
		return state.Handle{}, errors.New("the request has no PoolID, so nothing was released")
	}
	id, _ := state.ParseHandle(s)
	return id, nil
}

func parseAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%s is not an IP address, such as 10.72.0.2", text.Quote(s))
	}
	return addr.Unmap(), nil
}
