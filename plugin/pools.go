package plugin

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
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

// capabilities does not ask for a replay at daemon start. A replayed network
// looks like a new pin, and would be refused for overlapping its own bridge.
func (d *Driver) capabilities() (protocol.CapabilitiesResponse, error) {
	_ = d.do((*ipam.Allocator).EngineStarted) // The engine must get its answer, whatever the state.
	return protocol.CapabilitiesResponse{}, nil
}

func addressSpaces() (protocol.AddressSpacesResponse, error) {
	return protocol.AddressSpacesResponse{LocalDefaultAddressSpace: localSpace, GlobalDefaultAddressSpace: globalSpace}, nil
}

// requestPool finds out what kind of network asks. Tagged says that the call came by
// a managed plugin's own name, the only one that Swarm takes.
func (d *Driver) requestPool(r protocol.RequestPoolRequest, tagged bool) (none state.Handle, _ error) {
	if r.AddressSpace != localSpace && r.AddressSpace != globalSpace {
		return none, fmt.Errorf("address space %s is unknown; the request must name %s or %s", text.Quote(r.AddressSpace), localSpace, globalSpace)
	}
	if token, ok := r.Options[api.ChallengeOption]; ok {
		return none, d.challenge(api.Token(token))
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
		return d.pinOverlay(bare)
	case pinned && swarmsWords && d.mayBeOverlay(bare, tagged):
		if err != nil {
			req = bare
		}
		return d.grantOnNode(req), nil
	case err != nil:
		return none, err
	case global:
		return d.grant(state.Cluster, req.AsOverlay(), (*ipam.Allocator).ChooseOverlay)
	}
	return d.grant(state.Local, req, (*ipam.Allocator).RequestPool)
}

// grant takes a snapshot of the host, has the allocator decide on it, and stores the result.
func (d *Driver) grant(space state.Space, req ipam.Request, decide func(*ipam.Allocator, ipam.Request, *host.Snapshot) (ipam.Grant, error)) (state.Handle, error) {
	snap, err := d.snapshot(queryFor(req))
	if err != nil {
		return state.Handle{}, err
	}
	grant, err := transact(d, func(a *ipam.Allocator) (ipam.Grant, error) { return decide(a, req, snap) })
	if err != nil {
		return state.Handle{}, err
	}
	return d.granted(space, grant), nil
}

func (d *Driver) granted(space state.Space, grant ipam.Grant) state.Handle {
	log := d.log.WithFields(logrus.Fields{"pool": grant.ID.GrantID, "reason": grant.Reason})
	if len(grant.Warnings) > 0 {
		log.Warn("subnet given out, but " + strings.Join(grant.Warnings, "; "))
	} else {
		log.Info("subnet given out")
	}
	if space == state.Cluster {
		d.sampler.Kick() // An overlay changes nothing on the host, and may collide all the same.
	}
	return state.Handle{Space: space, PoolID: grant.ID}
}

// pinOverlay needs no snapshot, since a new leader's replay must never be refused.
func (d *Driver) pinOverlay(req ipam.Request) (state.Handle, error) {
	id, err := transact(d, func(a *ipam.Allocator) (state.PoolID, error) { return a.PinOverlay(req) })
	if err != nil {
		return state.Handle{}, err
	}
	return d.granted(state.Cluster, ipam.Grant{ID: id, Reason: "an overlay's, asked for by value"}), nil
}

// mayBeOverlay reports whether a pin in Swarm's words can be a node's request for an overlay.
func (d *Driver) mayBeOverlay(req ipam.Request, tagged bool) (leads bool) {
	_ = d.do(func(a *ipam.Allocator) { leads = a.Leads(req) })
	return leads || tagged && routes.InSwarm()
}

// grantOnNode answers such a pin. Each node that runs a task asks for the overlay's subnet and
// addresses again, by value, and none of that may be refused. So it is served as a local pin where
// that works, and else is confirmed with no record, until it shows itself to be local: by asking
// for an address of the driver's choice, or by having a bridge.
func (d *Driver) grantOnNode(req ipam.Request) state.Handle {
	pool, err := d.grant(state.Node, req.AsPart(), (*ipam.Allocator).RequestPool)
	if err != nil {
		pool = state.Handle{Space: state.Node, PoolID: state.PoolID{GrantID: req.Pin()}}
		d.log.WithField("pool", pool.GrantID).Infof("subnet taken for a Swarm overlay's, and so confirmed although: %v", err)
	}
	return pool
}

// releasePool takes a subnet back. One that is unknown is no error.
func (d *Driver) releasePool(r protocol.ReleasePoolRequest) error {
	pool, err := releasedPool(r.PoolID)
	if err != nil {
		return err
	}
	var unused bool
	var onHost []netip.Prefix
	if _ = d.do(func(a *ipam.Allocator) { unused = a.Unused(pool.PoolID) }); unused {
		onHost, _ = routes.Subnets() // Without them, a good block is passed over for a while.
	}
	return d.release("subnet", d.log.WithField("pool", pool.GrantID), func(a *ipam.Allocator) bool {
		if pool.Space == state.Cluster {
			return a.ReleaseOverlay(pool.PoolID)
		}
		return !pool.Unrecorded() && a.ReleasePool(pool.PoolID, onHost)
	})
}

func (d *Driver) release(what string, log logrus.FieldLogger, release func(*ipam.Allocator) bool) error {
	var known bool
	switch err := d.do(func(a *ipam.Allocator) { known = release(a) }); {
	case err != nil:
		// The engine does not ask twice.
		return fmt.Errorf("%w; the %s stays reserved until you run 'safe-ipam repair'", err, what)
	case known:
		log.Info(what + " released")
	default:
		log.Info(what + " was not held, so there is nothing to release")
	}
	return nil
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
